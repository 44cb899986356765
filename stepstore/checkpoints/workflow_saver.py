"""`WorkflowSaver`: the checkpointer for use inside a workflow."""

import builtins
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.memory import InMemorySaver
from temporalio import workflow

from stepstore.checkpoints.base import RecordSaver, next_version
from stepstore.checkpoints.commit_queue import Pending
from stepstore.checkpoints.invocation import Invocation
from stepstore.checkpoints.records import Change, Put, Query, Saved
from stepstore.checkpoints.run_checkpoints import (
    RunCheckpoints,
    current_checkpoints,
    prepare_langgraph,
)
from stepstore.errors import ConfigurationError
from stepstore.sessions.records import StepKind
from stepstore.upstream import plugin_hooks
from stepstore.values.serializer import AllowedTypes

PATCH_ID = "stepstore-workflow-saver"


class WorkflowSaver(RecordSaver):
    """Use it in place of `InMemorySaver()`. It shares threads with `store.checkpointer()`.

    With `memory=True` a run continues a thread that others have written. Without it, a run that
    finds their checkpoints fails its workflow task.

    `allowed_types` lists classes whose own constructor may be called on a stored value.
    """

    def __init__(self, *, memory: bool = False, allowed_types: AllowedTypes = ()) -> None:
        prepare_langgraph()
        if workflow.in_workflow():
            _run()
        super().__init__(allowed_types)
        self._continues_threads = memory
        self._in_memory = InMemorySaver()

    def _saver(self) -> BaseCheckpointSaver[str]:
        """A run that began with InMemorySaver keeps it, since its history has no local activities."""
        run = _run()
        run.in_use = run.in_use or workflow.patched(PATCH_ID)
        return cast(RecordSaver, super()) if run.in_use else self._in_memory

    @property
    def records_inputs(self) -> bool:
        return _run().in_use

    def ordered_id(self, config: RunnableConfig, new_id: str) -> str:
        """A workflow draws its ids in order already, from `StableIds`."""
        return new_id

    def on_superstep(self, invocation: Invocation) -> int | None:
        most_queued, run = super().on_superstep(invocation), _run()
        return most_queued if run.in_use and not run.began_on_first_release else None

    def _loaded_at(self, thread: str) -> datetime:
        """A run keeps a thread in memory, so a later call of its graph starts from an old read."""
        return _run().memory.loaded_at.get(thread) or self._now()

    def _queued(
        self, invocation: Invocation | None, serialize: Callable[[], Change]
    ) -> Pending | None:
        return super()._queued(invocation, serialize) if _run().in_use else None

    def _accept(self, pending: Pending) -> None:
        if isinstance(put := pending.change, Put):
            parent = replace(put.address, id=put.parent_id or "")
            if parent not in self._unwritten and not _run().memory.holds(parent):
                # Memory lacks the parent, so serialize the unchanged values before nodes change them.
                unchanged = (name for name in put.versions if name not in put.changed)
                put.unchanged = {name: put.unchanged(name) for name in unchanged}.get

    def get_next_version(self, current: str | None, channel: None) -> str:
        return next_version(current, f"{workflow.time_ns() // 1000:x}")

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._saver().aget_tuple(config)

    def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        return self._saver().alist(config, **options)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._saver().aget_delta_channel_history(config=config, channels=channels)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._saver().aput(config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await self._saver().aput_writes(config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        raise ConfigurationError(
            "A workflow cannot delete a thread. Call store.checkpointer().adelete_thread() or "
            "store.erase() from an activity or from outside."
        )

    def _only_async(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError(
            "WorkflowSaver has only async methods. Use ainvoke, astream, aget_state, "
            "aget_state_history or aupdate_state; in a query handler, return a saved copy."
        )

    get_tuple = list = put = put_writes = delete_thread = get_delta_channel_history = _only_async

    def _now(self) -> datetime:
        return workflow.now()

    def _kind_of(self, task_id: str) -> StepKind | None:
        return _run().kinds.get(task_id, "workflow")

    def _graph_of(self, node: str, task: Any) -> str | None:
        graphs = plugin_hooks.registered_graphs(workflow.info().run_id)
        holding = [name for name, graph in graphs.items() if node in graph.nodes]
        steps = getattr(task and task.proc, "steps", ())
        exact = [
            name for name in holding if any(graphs[name].nodes[node].runnable is s for s in steps)
        ]
        return next(iter(exact or holding), None)

    async def _get(self, query: Query) -> builtins.list[Saved]:
        run = _run()
        found = run.memory.find(query)
        if not (found or query.ns or query.id):
            run.memory.loaded_at[query.thread] = workflow.now()
        if found is None:
            missed = run.memory.missed
            found = await self._page(query)
            if run.memory.missed == missed:  # Otherwise the head may have moved since the read.
                run.memory.loaded(query, found)
        for saved in found[:1]:
            run.ids.order.follow(saved.address.id)
        return found

    async def _page(self, query: Query) -> builtins.list[Saved]:
        return await _run().read(query, memory=self._continues_threads)

    async def _write(self, pending: Pending) -> None:
        run = _run()
        run.memory.apply(pending.change)
        await run.write(pending.change)


def _run() -> RunCheckpoints:
    if not workflow.in_workflow():
        raise ConfigurationError(
            "WorkflowSaver works only inside a workflow. Elsewhere, use store.checkpointer()."
        )
    run = current_checkpoints()
    if run is None:
        raise ConfigurationError(
            "WorkflowSaver needs stepstore's plugin: Client.connect(..., plugins=[store.plugin()])."
        )
    if not run.has_activity:
        raise ConfigurationError(
            "WorkflowSaver needs a local activity, which stepstore could not add to this worker. "
            "Pass the Worker any activity, with no_remote_activities=True if it is to run none."
        )
    run.has_stable_ids = True
    return run
