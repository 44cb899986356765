"""The checkpointer of a graph that runs in a workflow."""

import builtins
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial
from typing import Any, NoReturn, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata
from temporalio import workflow

from stepstore.checkpoints import statuses
from stepstore.checkpoints.base import RecordSaver, config_of, next_version
from stepstore.checkpoints.records import Address, Put, Query, Saved, StatusChange, Writes
from stepstore.errors import ConfigurationError
from stepstore.graphs.outbox import Outbox
from stepstore.graphs.values import Values
from stepstore.history_sink.records import StepKind
from stepstore.upstream import saver_hooks

_queued_as: ContextVar[tuple[datetime, StepKind | None]] = ContextVar("queued_as")
"""While a change is serialized: the workflow's time when it was queued, and its step's kind."""


@dataclass(frozen=True, slots=True)
class _Moment:
    """What a change needs of the loop, which will have moved on when the change is serialized."""

    status: StatusChange | None
    run: saver_hooks.GraphRun | None

    @classmethod
    def now(cls, status: StatusChange | None) -> Self:
        run = saver_hooks.current_writer().run
        moment = cls(status, run and replace(run))
        if run:
            run.command = None  # It is recorded with one change only.
        return moment


class GraphSaver(RecordSaver):
    """It only queues its changes. The graph's loop waits for them where it has to."""

    wants_graph_types = False

    def __init__(self, graph: str, outbox: Outbox, values: Values) -> None:
        super().__init__(())
        self.serde = values.serde
        self._serves_graph = True
        self._graph = graph
        self._outbox = outbox
        self._values = values
        self.in_activities: set[str] = set()
        """The unfinished tasks whose steps their activities record."""
        self.known_empty: set[str] = set()
        """The checkpoint namespaces that there is no need to load."""

    def id_order(self, thread: str) -> None:
        """A workflow draws its ids in order already."""

    def most_queued_puts(self) -> None:
        return None

    def freeze_put(self, *arguments: Any) -> Any:
        """The values need no copy, since the loop changes none until the outbox is flushed."""
        _, checkpoint, metadata, _ = arguments
        return _Moment.now(statuses.at_checkpoint(checkpoint, metadata.get("source")))

    def freeze_writes(self, *arguments: Any) -> Any:
        _, writes, task_id, *_ = arguments
        return _Moment.now(statuses.at_writes(task_id, dict(writes)))

    def get_next_version(self, current: str | None, channel: None) -> str:
        return next_version(current, f"{workflow.time_ns() // 1000:x}")

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        address = Address(*self.thread_of(config), checkpoint["id"])
        self.known_empty.discard(address.ns)
        values = checkpoint["channel_values"]
        changed = {name: values[name] for name in new_versions if name in values}
        put = partial(self._put_of, config, checkpoint, metadata, new_versions)
        self._queue(put, changed, None)
        return config_of(address)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        kind: StepKind | None = None if task_id in self.in_activities else "workflow"
        self.in_activities.discard(task_id)
        writes = list(writes)

        def build() -> Writes:
            change = self._writes_of(config, writes, task_id, task_path)
            change.repeats_result = kind is None
            return change

        self._queue(build, dict(writes), kind)

    def _queue(
        self, build: Callable[[], Put | Writes], values: dict[str, Any], kind: StepKind | None
    ) -> None:
        moment = saver_hooks.queued_change.get() or _Moment.now(None)
        context = copy_context()  # It says which task the writes are from.
        context.run(_queued_as.set, (workflow.now(), kind))
        writer = replace(saver_hooks.current_writer(), loop=None, channels=None, run=moment.run)
        context.run(saver_hooks.checkpoint_writer.set, writer)

        @cache
        def serialize() -> Put | Writes:
            try:
                change = context.copy().run(build)
            except TypeError as error:
                state = values.get("__start__", values)
                raise self._values.refusal(state, "The graph's state", error) from error
            change.status = moment.status
            return change

        self._outbox.add_change(serialize)

    def _only_async(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError("In a workflow, use a graph's async methods, such as aget_state.")

    get_tuple = list = put = put_writes = delete_thread = get_delta_channel_history = _only_async

    def _now(self) -> datetime:
        queued = _queued_as.get(None)
        return queued[0] if queued else workflow.now()

    def _kind_of(self, task_id: str) -> StepKind | None:
        return _queued_as.get()[1]

    def _graph_of(self, node: str, task: Any) -> str:
        return self._graph

    async def _page(self, query: Query) -> builtins.list[Saved]:
        return [] if query.ns in self.known_empty else await self._outbox.read(query)
