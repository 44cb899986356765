"""Records one attempt of one activity, without ever failing it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Protocol, TypeVar
from uuid import UUID

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.converter import ActivitySerializationContext

from stepstore._util.metrics import Metrics
from stepstore._util.text import first_line
from stepstore.conversations.tool_runs import ToolRuns
from stepstore.database import Database, UnitOfWork
from stepstore.errors import ErasedError, UnavailableError
from stepstore.history_sink import repository, rows
from stepstore.history_sink.agent_plugins import named_after_model, requested_model
from stepstore.history_sink.content import ActivityContent, NewContent, describe_error
from stepstore.history_sink.details import StepDetails
from stepstore.history_sink.nodes import Node, is_graph_node
from stepstore.history_sink.recorded_input import RecordedInput
from stepstore.sessions.records import RunContext, RunRef, StepStatus
from stepstore.sessions.registry import SessionRegistry
from stepstore.storage_driver.handoff import Handoff, arrival
from stepstore.usage.ledger import Ledger
from stepstore.usage.meter import Caller
from stepstore.values.plain import Typed

T = TypeVar("T")
logger = logging.getLogger("stepstore")

_WRITE_SECONDS = 2.0
_BYTES_PER_SECOND = 10e6


class CallStore(Protocol):
    """Keeps what `once` records. A call has one name in its task and one in its activity."""

    async def recall(self, run: RunContext, in_task: UUID, in_activity: UUID) -> Typed | None: ...

    async def record(
        self, run: RunContext, name: UUID, value: Typed, in_task: bool, checkpoint: str | None
    ) -> None: ...

    async def with_retries(self, work: Callable[[], Awaitable[T]], seconds: float) -> T: ...


def seconds_allowed(info: activity.Info) -> float:
    """From Temporal's own times, so that the worker's clock does not matter."""
    limits = [info.start_to_close_timeout]
    if info.schedule_to_close_timeout:
        limits.append(info.scheduled_time + info.schedule_to_close_timeout - info.started_time)
    return min((limit.total_seconds() for limit in limits if limit), default=3600.0)


class RunningAttempt:
    def __init__(
        self,
        database: Database,
        sessions: SessionRegistry,
        new_content: NewContent,
        metrics: Metrics,
        calls: CallStore,
        ledger: Ledger,
        info: activity.Info,
        node: Node | None,
    ) -> None:
        assert info.workflow_id and info.workflow_run_id
        self._database = database
        self._sessions = sessions
        self._new_content = new_content
        self._metrics = metrics
        self.calls = calls
        self.info = info
        self.node = node
        self.is_step = node is not None
        self.run = RunRef(info.workflow_id, info.workflow_run_id, info.workflow_type)
        self.key = rows.activity_key(info.activity_id, info.scheduled_time)
        self.loop = asyncio.get_running_loop()
        self.input: Payload | UUID | None = None
        self.recorded_input = RecordedInput()
        self.tool_runs: ToolRuns = {}
        self._is_written = False
        self._begun = arrival().at  # Reading the input counts against the timeout.
        self.handoff = Handoff(info.workflow_id, self._begun + seconds_allowed(info))
        self._ledger = ledger
        self._step = node or Node(info.workflow_type, info.activity_type)
        origin = Caller(
            info.namespace,
            self._step.graph,
            self._step.name,
            f"local {self.key}" if info.is_local else self.key,  # They are numbered apart.
            info.attempt,
            self.now,
            self.run_context,
            requested_model(self._step),
            graph_run=self._step.graph_run,
            agent=self._step.agent,
        )
        self.meter = ledger.meter(origin, (), self.loop)

    def now(self) -> datetime:
        """By Temporal's clock, which the activity's own row bears."""
        return self.info.started_time + timedelta(seconds=time.monotonic() - self._begun)

    async def run_context(self, session: str | None = None) -> RunContext:
        return await self._sessions.enter(
            self.info.namespace,
            session or (self.node.session(self.run.workflow_id) if self.node else None),
            self.run,
            begun=self.info.scheduled_time,
            at=self.info.started_time,
        )

    async def end_calls(self, *, failed: bool) -> None:
        """A step's model calls go with its row. Any other activity writes them here."""
        self._step = named_after_model(self._step, self.meter)
        self.meter.end(failed=failed)
        if self.meter.calls:
            await self._ledger.prepare((self.handoff.deadline - time.monotonic()) / 4)
            if not self.is_step:
                await self._ledger.flush(self.meter, self._seconds_to_write(0))

    async def running(self) -> None:
        await self._write("running")

    async def failed(self, error: BaseException, status: StepStatus) -> None:
        await self._write(status, lambda content: content.set_error(*describe_error(error)))

    async def completed(self, payload: Payload, size: int) -> bool:
        """Write the row, with the result's blob if it needs one. False if that failed."""

        def fill(content: ActivityContent) -> Awaitable[None]:
            return content.set_result(payload, size, is_graph_node(self.node))

        return await self._write("completed", fill, size)

    async def _write(
        self,
        status: StepStatus,
        fill: Callable[[ActivityContent], Awaitable[None]] | None = None,
        size: int = 0,
    ) -> bool:
        info, ended_at = self.info, self.now()

        async def write() -> None:
            context = await self.run_context()
            row = rows.AttemptRow(
                run=context.run,
                key=self.key,
                attempt=info.attempt,
                session=context.session.id,
                kind="activity",
                status=status,
                started_at=info.started_time,
                ended_at=None if status == "running" else ended_at,
            ).of(self._step)
            content = self._new_content(row, context, self._codec_context())
            if self.input is not None:
                await content.set_input(self.input, self.node)
            await content.add_input(self.recorded_input, again=self._is_written)
            if fill:
                await fill(content)
                await content.set_tool_runs(self.tool_runs)
            await content.set_details(StepDetails.observed(self.meter.prompts, self.tool_runs))
            work = UnitOfWork()
            repository.report_attempt(work, row)
            self._ledger.add(work, [self.meter], context)
            await content.commit(work)
            self._is_written = True
            if row.result and content.result_content and not row.codec_context:
                self.handoff.committed = content.result_content, row.result

        with self._metrics.timing("record"):
            return await self._try(write, size)

    def _seconds_to_write(self, size: int) -> float:
        left = self.handoff.deadline - time.monotonic()
        if left < 0:
            return _WRITE_SECONDS  # Temporal has given up on it; only the log can still gain.
        return min(_WRITE_SECONDS + size / _BYTES_PER_SECOND, left / 2)

    async def _try(self, write: Callable[[], Awaitable[None]], size: int) -> bool:
        # Whatever is not written in time is left to the reconciler.
        try:
            async with asyncio.timeout(self._seconds_to_write(size)):
                await self._database.with_retries(write, 0)
        except ErasedError:
            return False
        except Exception as error:
            self._metrics.failed_step_writes.add(1)
            logger.warning(
                "Activity %s of run %s is left for the reconciler: %s.",
                self.info.activity_id,
                self.run.run_id,
                "no answer in time" if isinstance(error, TimeoutError) else first_line(error),
                exc_info=not isinstance(error, UnavailableError | TimeoutError),
            )
            return False
        return True

    def _codec_context(self) -> ActivitySerializationContext:
        info = self.info
        return ActivitySerializationContext(
            namespace=info.namespace,
            activity_id=info.activity_id,
            activity_type=info.activity_type,
            activity_task_queue=info.task_queue,
            workflow_id=info.workflow_id,
            workflow_type=info.workflow_type,
            is_local=False,
        )


current_attempt: ContextVar[RunningAttempt | None] = ContextVar("stepstore_attempt", default=None)
"""Lets `once`, which a node calls with no arguments of ours, find its activity."""
