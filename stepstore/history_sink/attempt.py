"""Records one attempt of one activity, without ever failing it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from datetime import timedelta
from uuid import UUID

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.converter import ActivitySerializationContext

from stepstore.errors import ErasedError, UnavailableError
from stepstore.history_sink import rows
from stepstore.history_sink.content import ActivityContent, describe_error
from stepstore.history_sink.nodes import Node
from stepstore.history_sink.places import Place, RunRef
from stepstore.history_sink.sink import Sink
from stepstore.storage_driver.handoff import Handoff, retrieved_here
from stepstore.text import first_line

logger = logging.getLogger("stepstore")

_WRITE_SECONDS = 2.0
_BYTES_PER_SECOND = 10e6

# The share lock waits for a reconciler pass, so the row is stamped with the pass that is still to
# judge it. A settled row has a lower stamp and stays as it is. A missing run fails the foreign key,
# which sends the writer back to look for a tombstone.
_UPSERT = f"""
INSERT INTO stepstore._attempt AS old ({rows.COLUMNS}, pass)
SELECT {rows.COLUMNS}, coalesce((SELECT passes FROM stepstore._run WHERE id = :run FOR SHARE), 0)
FROM {rows.GIVEN}
ON CONFLICT (run, key, attempt) DO UPDATE SET {rows.REPLACE}
WHERE old.pass = excluded.pass AND (old.started_at < excluded.started_at
    OR (old.started_at = excluded.started_at AND excluded.status <> 'running'))
"""


def seconds_allowed(info: activity.Info) -> float:
    """From Temporal's own times, so that the worker's clock does not matter."""
    limits = [info.start_to_close_timeout]
    if info.schedule_to_close_timeout:
        limits.append(info.scheduled_time + info.schedule_to_close_timeout - info.started_time)
    return min((limit.total_seconds() for limit in limits if limit), default=3600.0)


class Attempt:
    def __init__(self, sink: Sink, info: activity.Info, node: Node | None) -> None:
        assert info.workflow_id and info.workflow_run_id
        self.sink = sink
        self.info = info
        self.node = node
        self.is_step = node is not None or sink.record_activities
        self.run = RunRef(info.workflow_id, info.workflow_run_id, info.workflow_type)
        self.key = rows.activity_key(info.activity_id, info.scheduled_time)
        self.loop = asyncio.get_running_loop()
        self.input: Payload | UUID | None = None
        self._begun = retrieved_here().since  # Reading the input counts against the timeout.
        self.handoff = Handoff(info.workflow_id, self._begun + seconds_allowed(info))

    async def place(self, session: str | None = None) -> Place:
        return await self.sink.places.enter(
            self.info.namespace,
            session or (self.node.session(self.run.workflow_id) if self.node else None),
            self.run,
            begun=self.info.scheduled_time,
            at=self.info.started_time,
        )

    async def running(self) -> None:
        await self._write("running")

    async def failed(self, error: BaseException, status: str) -> None:
        await self._write(status, lambda content: content.set_error(*describe_error(error)))

    async def completed(self, payload: Payload, size: int) -> bool:
        """Write the row, with the result's blob if it needs one. False if that failed."""

        def fill(content: ActivityContent) -> Awaitable[None]:
            return content.set_result(payload, size, self.node is not None, self.sink.threshold)

        return await self._write("completed", fill, size)

    async def _write(
        self,
        status: str,
        fill: Callable[[ActivityContent], Awaitable[None]] | None = None,
        size: int = 0,
    ) -> bool:
        info = self.info
        ended_at = info.started_time + timedelta(seconds=time.monotonic() - self._begun)

        async def write() -> None:
            place = await self.place()
            row = rows.AttemptRow(
                run=place.run,
                key=self.key,
                attempt=info.attempt,
                session=place.session.id,
                kind="activity",
                status=status,
                started_at=info.started_time,
                ended_at=None if status == "running" else ended_at,
            ).of(self.node or Node(info.workflow_type, info.activity_type))
            content = self.sink.content(row, place, self._context())
            if self.input is not None:
                await content.set_input(self.input)
            if fill:
                await fill(content)
            await content.batch.commit(_UPSERT, {"run": place.run, "attempts": rows.as_json([row])})
            if row.result and content.result_content and not row.codec_context:
                self.handoff.committed = content.result_content, row.result

        with self.sink.blobs.metrics.timing("record"):
            return await self._try(write, size)

    async def _try(self, write: Callable[[], Awaitable[None]], size: int) -> bool:
        # Whatever is not written in time is left to the reconciler.
        seconds = min(
            _WRITE_SECONDS + size / _BYTES_PER_SECOND,
            (self.handoff.deadline - time.monotonic()) / 2,
        )
        if self.handoff.deadline < time.monotonic():
            seconds = _WRITE_SECONDS  # Temporal has given up on it; only the log can still gain.
        try:
            async with asyncio.timeout(seconds):
                await self.sink.blobs.persist(write, 0)
        except ErasedError:
            return False
        except Exception as error:
            self.sink.blobs.metrics.failed_step_writes.add(1)
            logger.warning(
                "Activity %s of run %s is left for the reconciler: %s.",
                self.info.activity_id,
                self.run.run_id,
                "no answer in time" if isinstance(error, TimeoutError) else first_line(error),
                exc_info=not isinstance(error, UnavailableError | TimeoutError),
            )
            return False
        return True

    def _context(self) -> ActivitySerializationContext:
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


current_attempt: ContextVar[Attempt | None] = ContextVar("stepstore_attempt", default=None)
