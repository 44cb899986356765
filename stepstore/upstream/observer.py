"""How a running graph tells one of our savers what LangGraph's saver interface leaves out.

LangGraph's public callbacks cannot do this: only a graph's caller can add one, and they name
neither a write's task nor a checkpoint's next nodes. Importing this imports no LangGraph.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from stepstore.upstream import channels, keys, module, require, table

if TYPE_CHECKING:
    from langchain_core.runnables import RunnableConfig
    from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata
    from langgraph.types import Command, PregelExecutableTask

I = TypeVar("I")  # noqa: E741
Write = tuple[str, Any]
PendingWrite = tuple[str, str, Any]
"""The task id, the channel and the value."""

QUEUED_KEY = "__stepstore_queued"
"""At the top of the config of a `put` or a `put_writes`: what the saver made of it when queued."""


class LoopView:
    """What code outside this package may know of LangGraph's loop, which runs one call of a graph."""

    def __init__(self, loop: Any) -> None:
        self._pregel = loop
        self.ns: str = "|".join(loop.checkpoint_ns)
        """Its checkpoint namespace, which is empty for a root graph."""
        self.nodes: Mapping[str, Any] = loop.nodes
        self.specs: Mapping[str, Any] = loop.specs
        """The graph's declared channels and managed values."""
        self.has_saver: bool = loop.checkpointer is not None
        self.saves_only_at_exit: bool = loop.durability == "exit"

    @property
    def config(self) -> Any:
        return self._pregel.config

    @property
    def checkpoint(self) -> Any:
        return self._pregel.checkpoint

    @property
    def channels(self) -> dict[str, Any]:
        return self._pregel.channels  # type: ignore[no-any-return]

    @property
    def tasks(self) -> Mapping[str, "PregelExecutableTask"]:
        """Those of the current superstep, by id."""
        return getattr(self._pregel, "tasks", {})

    @property
    def pending_writes(self) -> list[PendingWrite]:
        return self._pregel.checkpoint_pending_writes  # type: ignore[no-any-return]

    @property
    def command(self) -> "Command[Any] | None":
        """Its input, if that is a Command."""
        given = self._pregel.input
        return given if isinstance(given, module("langgraph.types").Command) else None

    @property
    def would_resume(self) -> bool:
        """Before its start: whether it goes on with the tasks of the loaded checkpoint."""
        resumes = self._pregel.input is None or self.command is not None
        return bool(self.config["configurable"].get(keys.RESUMING, resumes))

    @property
    def is_done(self) -> bool:
        return bool(self._pregel.status == "done")

    @property
    def is_out_of_steps(self) -> bool:
        return bool(self._pregel.status == "out_of_steps")

    @property
    def loaded_at(self) -> datetime | None:
        """When the root graph loaded its thread. Its tasks and subgraphs inherit this."""
        return self.config["configurable"].get(keys.LOADED_AT)  # type: ignore[no-any-return]

    @loaded_at.setter
    def loaded_at(self, at: datetime) -> None:
        configurable = {**self.config["configurable"], keys.LOADED_AT: at}
        self._pregel.config = {**self.config, "configurable": configurable}

    @property
    def last_put(self) -> Any:
        """The future of its latest put, if any. It is asyncio's, or from a thread pool."""
        return next(reversed(self._pregel.queued_puts), None)

    def state(self) -> dict[str, Any]:
        """The channels' own objects, which the next nodes may change."""
        values = {name: getattr(each, "value", None) for name, each in self.channels.items()}
        return {
            name: value
            for name, value in values.items()
            if not channels.is_trigger(name) and type(value) is not object  # That is no value.
        }

    def next_nodes(self, checkpoint: Mapping[str, Any]) -> set[str]:
        """Those that the checkpoint which it has just made will start."""
        return _next_nodes(checkpoint, self._pregel.trigger_to_nodes, self.channels)

    def stops_at_breakpoint(self, next_nodes: Collection[str]) -> bool:
        """Whether a breakpoint ends it at the checkpoint that it has just made."""
        loop = self._pregel

        def among(breakpoints: Any, nodes: Iterable[str]) -> bool:
            named = (node for node in nodes if node != channels.START)
            return any(breakpoints == "*" or node in (breakpoints or ()) for node in named)

        if self.saves_only_at_exit:
            return loop.status in ("interrupt_before", "interrupt_after")
        ran = (task.name for task in self.tasks.values())
        return among(loop.interrupt_before, next_nodes) or among(loop.interrupt_after, ran)


class GraphObserver(Generic[I]):
    """A saver that inherits from this is told these things. Any other saver is left alone.

    `I` is the saver's own record of one invocation of a graph or a subgraph.
    """

    watches_tasks = False
    """Whether it has an `around_task`."""

    @property
    def records_inputs(self) -> bool:
        """Whether it stores a graph's input, so that the first node's step need not."""
        return True

    def for_graph(self, graph: Any) -> Self:
        """The saver for one call of a graph's method, such as `invoke` or `update_state`."""
        raise NotImplementedError

    def on_update(self, tasks: Sequence[Any], state: dict[str, Any], appended: list[str]) -> None:
        """The next `put` is that of an `update_state`. Each task has a `name` and `writes`."""
        raise NotImplementedError

    def on_loaded(self, loop: LoopView) -> I:
        """A loop has loaded its checkpoint, and has yet to apply its input."""
        raise NotImplementedError

    def on_superstep(self, invocation: I) -> int | None:
        """Nodes are about to run. Returns how many puts may still be unfinished when they do."""
        raise NotImplementedError

    def ordered_id(self, config: "RunnableConfig", new_id: str) -> str:
        """The id that a new checkpoint is to have in place of LangGraph's own."""
        raise NotImplementedError

    def on_queued_put(
        self,
        invocation: I | None,
        config: "RunnableConfig",
        checkpoint: "Checkpoint",
        metadata: "CheckpointMetadata",
        new_versions: "ChannelVersions",
    ) -> object:
        """LangGraph queues a put with the channels' own lists, and goes on to change them.

        So the saver serializes them now. The put gets the result, or the error, under QUEUED_KEY.
        """
        raise NotImplementedError

    def on_queued_writes(
        self,
        invocation: I | None,
        task: "PregelExecutableTask | None",
        is_from_cache: bool,
        config: "RunnableConfig",
        writes: Sequence[Write],
        task_id: str,
        task_path: str = "",
    ) -> object:
        """The same for a `put_writes`."""
        raise NotImplementedError

    def around_task(self, task: "PregelExecutableTask") -> AbstractContextManager[None]:
        """Each try at a task runs within this."""
        raise NotImplementedError

    def on_state_read(self, state: Any) -> None:
        """Within `around_task`: a task whose input came from a Send has asked for the state."""

    def reporting_reads(self, config: Any) -> Any:
        """A task's config, with which `on_state_read` is called."""
        if not (read := config["configurable"].get(keys.READ_STATE)):
            return config

        def read_and_report() -> Any:
            self.on_state_read(state := read())
            return state

        return config | {
            "configurable": config["configurable"] | {keys.READ_STATE: read_and_report}
        }

    def on_started(self, invocation: I) -> None:
        """A root graph has applied its input."""

    def on_ended(self, invocation: I, error: BaseException | None) -> None:
        """A root graph has ended, and all its puts have too."""

    async def aon_started(self, invocation: I) -> None:
        """An async graph calls this in place of `on_started`."""

    async def aon_ended(self, invocation: I, error: BaseException | None) -> None:
        """An async graph calls this in place of `on_ended`."""


def observe_graphs() -> None:
    """Patch LangGraph, so that a GraphObserver is told what happens."""
    require(table.SAVERS)  # First, since importing `loops` needs these names.
    module("stepstore.upstream.loops").install()


def next_nodes_in(graph: Any, checkpoint: Mapping[str, Any]) -> set[str]:
    """The nodes that a checkpoint will start, where no loop is running."""
    values, triggers = checkpoint["channel_values"], graph.trigger_to_nodes
    set_channels = {
        name: graph.channels[name].from_checkpoint(values[name])
        for name in triggers.keys() & values.keys()
    }
    return _next_nodes(checkpoint, triggers, set_channels)


def _next_nodes(
    checkpoint: Mapping[str, Any],
    nodes_by_trigger: Mapping[str, Sequence[str]],
    by_name: Mapping[str, Any],
) -> set[str]:
    versions = checkpoint["channel_versions"]
    found = {send.node for send in checkpoint["channel_values"].get(channels.SENDS) or ()}
    for name, nodes in nodes_by_trigger.items():
        if name in versions and name in by_name and by_name[name].is_available():
            for node in nodes:
                seen = checkpoint["versions_seen"].get(node, {}).get(name)
                if seen is None or versions[name] > seen:
                    found.add(node)
    return found
