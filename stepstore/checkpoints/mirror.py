"""Carries a workflow's checkpoint operations out to the store, through a local activity."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import groupby
from typing import Any
from uuid import UUID

from langgraph.runtime import get_runtime
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, ApplicationErrorCategory
from temporalio.worker import (
    Interceptor,
    StartActivityInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from stepstore import upstream
from stepstore.checkpoints.memory import ThreadMemory
from stepstore.checkpoints.own_runs import ThreadInUseError, require_own
from stepstore.checkpoints.reader import Query, ThreadReader
from stepstore.checkpoints.records import Put, Saved, Writes, pack_saved, unpack_saved
from stepstore.checkpoints.stable_ids import StableIds
from stepstore.checkpoints.writer import Fence, SupersededError, ThreadWriter
from stepstore.errors import ConfigurationError, ErasedError, TooLargeError
from stepstore.history_sink.nodes import node_of
from stepstore.history_sink.places import RunRef
from stepstore.history_sink.sink import Sink

ACTIVITY = "stepstore_checkpoint"

_ATTEMPT = timedelta(seconds=60)
_RETRIES = RetryPolicy(
    initial_interval=timedelta(seconds=0.2), maximum_interval=timedelta(seconds=5)
)


@dataclass(eq=False)
class _Operation:
    run: workflow.Info
    work: Query | list[Put | Writes]
    only_own: bool


# A local activity runs in its workflow's process, and no history keeps its input. So it is given
# only a number, and finds its work here: nothing is converted, encrypted or stored on the way.
# After an eviction, replay puts the work back before the activity can run again.
_operations: "weakref.WeakValueDictionary[tuple[str, int], _Operation]" = (
    weakref.WeakValueDictionary()
)
_runs: "weakref.WeakValueDictionary[int, RunMirror]" = weakref.WeakValueDictionary()


def current_run() -> "RunMirror | None":
    return _runs.get(id(workflow.info())) if workflow.in_workflow() else None


class RunMirror(WorkflowOutboundInterceptor):
    """The workflow's side, one for each run."""

    def __init__(self, next: WorkflowOutboundInterceptor, available: bool) -> None:
        super().__init__(next)
        self.available = available
        self.ids = StableIds()
        self.memory = ThreadMemory()
        self.kinds: dict[str, str | None] = {}
        """The kind of each unfinished task that is not workflow-side. None for an activity."""
        self.in_use = False
        self.began_on_first_release = False
        """Such a run continues any thread, and must replay the reads that it made."""
        self._named_threads: set[str | None] = set()
        self._info = next.info()
        self._number = 0
        self._turn = asyncio.Lock()
        self._queued: list[Put | Writes] = []
        self._flush: asyncio.Task[None] | None = None
        _runs[id(self._info)] = self

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        if self.in_use and len(input.args) == 1:
            node = node_of(input.activity, input.args[0])
            if node and node.task_id:
                self.kinds[node.task_id] = None
        return super().start_activity(input)

    async def write(self, change: Put | Writes) -> None:
        self._queued.append(change)
        if self._flush is None:
            self._flush = asyncio.create_task(self._write_queued())
        await asyncio.shield(self._flush)

    async def read(self, query: Query, *, memory: bool) -> list[Saved]:
        """Other runs' checkpoints take `memory`, or one of them having been asked for by id."""
        if self._flush:
            await asyncio.shield(self._flush)
        async with self._turn:
            chosen = memory or query.id or query.thread in self._named_threads
            only_own = not (chosen or self.began_on_first_release)
            version, found = unpack_saved(await self._perform(query, only_own))
        self.began_on_first_release |= version == 1
        if query.id and any(saved.saved_by != self._info.run_id for saved in found):
            self._named_threads.add(query.thread)
        return found

    async def _write_queued(self) -> None:
        async with self._turn:
            # Conditions are checked once every other task has blocked, so a superstep's writes
            # and its checkpoint share one activity.
            await workflow.wait_condition(lambda: True)
            queued, self._queued, self._flush = self._queued, [], None
            by_thread = sorted(queued, key=lambda change: change.address.thread)
            for _, changes in groupby(by_thread, key=lambda change: change.address.thread):
                await self._perform(list(changes))

    async def _perform(self, work: Query | list[Put | Writes], only_own: bool = False) -> bytes:
        self._number += 1
        operation = _Operation(self._info, work, only_own)
        _operations[self._info.run_id, self._number] = operation
        try:
            result: bytes | None = await workflow.execute_local_activity(
                ACTIVITY, self._number, start_to_close_timeout=_ATTEMPT, retry_policy=_RETRIES
            )
        except (ActivityError, ApplicationError) as error:
            cause = error.cause if isinstance(error, ActivityError) else error
            if isinstance(cause, ApplicationError) and cause.type == ThreadInUseError.__name__:
                # A failed task leaves no trace of this activity, so the next one asks again.
                upstream.fail_workflow_task(ConfigurationError(cause.message))
            raise
        del operation
        return result or b""


class Mirror:
    """The worker's side."""

    def __init__(self, sink: Sink) -> None:
        upstream.prepare_workflows(_random_id, _checkpoint_id, _note_cache_hit)
        self._blobs = sink.blobs
        self._places = sink.places
        self._reader = ThreadReader(sink.blobs)
        self._writer = ThreadWriter(sink)

    def interceptor(self, available: bool) -> Interceptor:
        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                super().init(RunMirror(outbound, available))

        class MirrorInterceptor(Interceptor):
            def workflow_interceptor_class(
                self, input: WorkflowInterceptorClassInput
            ) -> type[WorkflowInboundInterceptor]:
                return Inbound

        return MirrorInterceptor()

    @activity.defn(name=ACTIVITY)
    async def serve(self, number: int) -> bytes | None:
        info = activity.info()
        run = RunRef(info.workflow_id or "", info.workflow_run_id or "", info.workflow_type)
        operation = _operations.get((run.run_id, number))
        if operation is None:
            raise ApplicationError("The workflow that asked for this has left the worker.")
        fence = Fence(run, number, upstream.workflow_task_order(info))
        work: Callable[[], Awaitable[bytes | None]]
        if isinstance(operation.work, Query):
            work = partial(self._read, operation, operation.work, fence)
        else:
            work = partial(self._writer.write, info.namespace, operation.work, run, fence)
        try:
            return await self._blobs.persist(work, _ATTEMPT.total_seconds() / 2)
        except SupersededError as error:
            raise ApplicationError(str(error), category=ApplicationErrorCategory.BENIGN) from None
        except (ErasedError, ThreadInUseError, TooLargeError) as error:
            raise ApplicationError(
                str(error), type=type(error).__name__, non_retryable=True
            ) from None

    async def _read(self, operation: _Operation, query: Query, fence: Fence) -> bytes:
        namespace = operation.run.namespace
        # A repeated workflow task must not read what its failed attempt went on to write.
        await self._writer.rewind(fence)
        found = await self._reader.page(namespace, query)
        if operation.only_own:
            await require_own(found, operation.run)
        if query.thread:
            self._blobs.hint(namespace, fence.run.workflow_id, query.thread)
        if found and query.thread is not None:
            await self._places.note_load(namespace, query.thread, fence.run)
        return pack_saved(found)


def _stable_ids() -> StableIds | None:
    run = current_run()
    return run.ids if run and not workflow.unsafe.is_read_only() else None


def _random_id() -> UUID | None:
    ids = _stable_ids()
    return ids.random_id() if ids else None


def _checkpoint_id() -> UUID | None:
    ids = _stable_ids()
    return ids.checkpoint_id() if ids else None


def _note_cache_hit() -> None:
    if (run := current_run()) and run.in_use and (execution := get_runtime().execution_info):
        run.kinds[execution.task_id] = "cached"
