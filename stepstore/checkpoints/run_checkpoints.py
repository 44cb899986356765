"""The workflow's side of checkpoints: it queues a run's operations for the local activity."""

import asyncio
import weakref
from itertools import groupby
from typing import Any, NoReturn
from uuid import UUID

from temporalio import workflow
from temporalio.worker import (
    ContinueAsNewInput,
    ExecuteWorkflowInput,
    Interceptor,
    StartActivityInput,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
    WorkflowOutboundInterceptor,
)

from stepstore.checkpoints.activity import HANDOVER, Operation, operations
from stepstore.checkpoints.memory import ThreadMemory
from stepstore.checkpoints.records import Change, Query, Saved, unpack_saved
from stepstore.checkpoints.stable_ids import StableIds
from stepstore.checkpoints.write_queue import WriteQueue
from stepstore.history_sink.nodes import node_of
from stepstore.sessions.records import StepKind
from stepstore.upstream import plugin_hooks
from stepstore.values.plain import json_payload

_WAITS_FOR_WRITES = "stepstore-waits-for-writes"
_runs: "weakref.WeakValueDictionary[int, RunCheckpoints]" = weakref.WeakValueDictionary()


def current_checkpoints() -> "RunCheckpoints | None":
    return _runs.get(id(workflow.info())) if workflow.in_workflow() else None


def saves_checkpoints(workflow_id: str | None) -> bool:
    """Whether this process is running a workflow of that id which keeps checkpoints."""
    runs = (reference() for reference in _runs.valuerefs())
    return any(
        run.uses_store or run.calls_graphs for run in runs if run and run.workflow_id == workflow_id
    )


class RunCheckpoints(WorkflowOutboundInterceptor):
    """The workflow's side, one for each run."""

    def __init__(
        self, next: WorkflowOutboundInterceptor, has_activity: bool, has_stable_ids: bool
    ) -> None:
        super().__init__(next)
        self.has_activity = has_activity
        self.has_stable_ids = has_stable_ids
        """Whether LangGraph draws its ids from `self.ids`. Under Temporal's LangGraph plugin it
        always does, and elsewhere once this run has made a saver. It must not depend on whether
        another run has had LangGraph patched, or a replay would draw other ids."""
        self.ids = StableIds()
        self.memory = ThreadMemory()
        self.kinds: dict[str, StepKind | None] = {}
        """The kind of each unfinished task that is not workflow-side. None for an activity."""
        self.in_use = False
        self.calls_graphs = False
        """Whether the run uses `store.graphs`, which keeps checkpoints without this class."""
        self.began_on_first_release = False
        """A run from release 0.1 continues any thread, and replays its commands in the old order."""
        self.continuation: ContinueAsNewInput
        self._named_threads: set[str | None] = set()
        self._info = next.info()
        self.workflow_id = self._info.workflow_id
        self._number = 0
        # A condition is checked once every other task has blocked, so a superstep's writes and
        # its checkpoint share one activity.
        self._queue = WriteQueue(self._commit, lambda: workflow.wait_condition(lambda: True))
        _runs[id(self._info)] = self

    @property
    def uses_store(self) -> bool:
        return self.in_use or self._number > 0

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        if self.in_use and len(input.args) == 1:
            node = node_of(input.activity, input.args[0])
            if node and node.task_id:
                self.kinds[node.task_id] = None
        return super().start_activity(input)

    def continue_as_new(self, input: ContinueAsNewInput) -> NoReturn:
        # After a restore of Temporal, a run may end sooner than it once did. The header tells the
        # next run where this one ended, so that it can undo the later writes.
        if self.uses_store or HANDOVER in self._info.headers:
            handover = json_payload([self._info.run_id, self._number])
            input.headers = {**input.headers, HANDOVER: handover}
        self.continuation = input
        super().continue_as_new(input)

    async def finish_writing(self) -> bool:
        """Wait for the writes of a stream that was left early. True if there were any."""

        def is_idle() -> bool:
            return not (self._queue.open_commit or self._queue.turn.locked())

        if not self.in_use:
            return False
        await workflow.wait_condition(lambda: True)  # Lets LangGraph's queued puts arrive.
        if is_idle() or not workflow.patched(_WAITS_FOR_WRITES):
            return False
        await workflow.wait_condition(is_idle)
        return True

    async def write(self, change: Change) -> None:
        await asyncio.shield(self._queue.add(change))

    async def read(self, query: Query, *, memory: bool) -> list[Saved]:
        """Other runs' checkpoints are an error, unless `memory` is set or one was asked for by id."""
        if self._queue.open_commit:
            await asyncio.shield(self._queue.open_commit)
        async with self._queue.turn:
            chosen = memory or query.id or query.thread in self._named_threads
            only_own = not (chosen or self.began_on_first_release)
            version, found = unpack_saved(await self._perform(query, only_own=only_own))
        if version == 1:
            self.began_on_first_release = self.memory.keeps_all = True
        for saved in found:
            self.ids.order.follow(saved.newest_id)
        if query.id and any(saved.saved_by != self._info.run_id for saved in found):
            self._named_threads.add(query.thread)
        return found

    async def _commit(self, group: list[Change]) -> None:
        group.sort(key=lambda change: change.address.thread)
        for _, changes in groupby(group, key=lambda change: change.address.thread):
            await self._perform(list(changes))

    async def _perform(self, work: Query | list[Change], only_own: bool = False) -> bytes:
        self._number += 1
        operation = Operation(self._info, work, only_own, self.ids.replayed)
        return await operations.call(self._number, operation)


class CheckpointInterceptor(Interceptor):
    """Gives each run its RunCheckpoints. It imports no LangGraph, and adds no command by itself."""

    def __init__(self, *, has_activity: bool, has_stable_ids: bool) -> None:
        self._settings = has_activity, has_stable_ids

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        settings = self._settings

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound: WorkflowOutboundInterceptor) -> None:
                self._run = RunCheckpoints(outbound, *settings)
                super().init(self._run)

            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                try:
                    result = await super().execute_workflow(input)
                except workflow.ContinueAsNewError:
                    if await self._run.finish_writing():
                        # Again, since its header counts the run's operations.
                        self._run.continue_as_new(self._run.continuation)
                    raise
                await self._run.finish_writing()
                return result

        return Inbound


def _stable_ids() -> StableIds | None:
    run = current_checkpoints()
    return run.ids if run and run.has_stable_ids and not workflow.unsafe.is_read_only() else None


def _random_id() -> UUID | None:
    ids = _stable_ids()
    return ids.random_id() if ids else None


def _checkpoint_id() -> UUID | None:
    ids = _stable_ids()
    return ids.checkpoint_id() if ids else None


def _note_cache_hit(task_id: str) -> None:
    if (run := current_checkpoints()) and run.in_use:
        run.kinds[task_id] = "cached"


def prepare_langgraph() -> None:
    """Patch LangGraph for WorkflowSaver. This may be called inside a workflow's sandbox."""
    with workflow.unsafe.imports_passed_through():
        plugin_hooks.prepare_workflows(_random_id, _checkpoint_id, _note_cache_hit)
