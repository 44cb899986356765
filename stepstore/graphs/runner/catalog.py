"""The graphs of a worker, with each node that it may have to run."""

import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import Runnable
from langchain_core.runnables.config import ensure_config
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import END, START
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.types import RetryPolicy

from stepstore._util.settings import MAINTENANCE
from stepstore.checkpoints.base import RecordSaver
from stepstore.errors import ConfigurationError
from stepstore.graphs.runner import options
from stepstore.graphs.runner.options import Options
from stepstore.graphs.values import Values
from stepstore.upstream import pregel
from stepstore.upstream.channels import PREVIOUS, SENDS
from stepstore.upstream.langgraph import types_of
from stepstore.values.serializer import AllowedTypes, StrictSerializer

Graph = Pregel[Any, Any, Any, Any]
ActivityPer = Literal["node", "run"]


@dataclass(frozen=True, slots=True)
class Settings:
    """The arguments of `store.graphs` that hold for all its graphs."""

    activity_per: ActivityPer
    for_all: Options
    named: Mapping[str, Options]
    allowed_types: list[Any]


@dataclass(eq=False)
class Level:
    """A graph where it stands: at the top, or as a node."""

    graph: Graph
    # What `with_config` bound to it and to the graphs around it. Every worker has these already.
    configurable: dict[str, Any]
    metadata: dict[str, Any]
    callbacks: list[Any]
    targets: dict[str, "Target"] = field(default_factory=dict)

    @property
    def is_entrypoint(self) -> bool:
        return self.graph.channels.keys() == {START, END, PREVIOUS, SENDS}


@dataclass(eq=False)
class Target:
    """A node."""

    level: Level
    name: str
    key: tuple[str, ...]
    node: pregel.PregelNode
    options: Options
    own_options: Options
    """Those that were given for this node alone."""
    metadata: dict[str, Any]
    retry_policies: Sequence[RetryPolicy]
    inner: Level | None = None
    """Set if it is a subgraph."""

    @property
    def is_plumbing(self) -> bool:
        """Whether it only passes its input on, as START does."""
        return self.node.bound is pregel.DEFAULT_BOUND

    @property
    def has_routers(self) -> bool:
        return not all(isinstance(writer, pregel.ChannelWrite) for writer in self.node.writers)

    @property
    def is_inline(self) -> bool:
        """Whether its code is to run beside the loop, and not in an activity of its own."""
        return self.options.get("execute_in") == "workflow" and not self.holds_tasks

    @property
    def holds_tasks(self) -> bool:
        """Whether it is an entrypoint, or the one node of an entrypoint."""
        return (self.inner or self.level).is_entrypoint

    def is_hosted(self, activity_per: ActivityPer) -> bool:
        """Whether it is a subgraph whose loop runs beside its parent's, and not as one step."""
        # Only the process that runs a node can see whether it is making progress.
        watches_progress = self.node.timeout and self.node.timeout.idle_timeout is not None
        if self.inner is None or watches_progress:
            return False
        as_one = self.holds_tasks or self.own_options.get("execute_in") == "activity"
        return activity_per == "run" or not as_one


class RegisteredGraph:
    def __init__(self, name: str, graph: Any, settings: Settings) -> None:
        graph = graph.compile() if isinstance(graph, StateGraph) else graph
        if not isinstance(graph, Pregel):
            raise ConfigurationError(
                f"The graph {name!r} is a {type(graph).__name__}. Give a StateGraph, a compiled "
                "graph, an @entrypoint or a function that makes one; make any other runnable a node."
            )
        if not isinstance(graph.checkpointer, InMemorySaver | RecordSaver | bool | None):
            raise ConfigurationError(
                f"The graph {name!r} has a {type(graph.checkpointer).__name__}, but store.graphs "
                "keeps checkpoints itself, so its threads would start empty. Copy them with "
                "`stepstore import-checkpoints`, and compile the graph without that saver. If the "
                "saver encrypts, first give stepstore a payload codec."
            )
        self.name = name
        self.settings = settings
        self.targets: dict[tuple[str, ...], Target] = {}
        self._types: set[Any] = set()
        self.root = self._add_level(graph, None, (), settings.for_all)
        # Nothing can tell when an entrypoint's body is idle, so its tasks cannot be handed out.
        self.activity_per: ActivityPer = "run" if self.root.is_entrypoint else settings.activity_per
        for activity in self.activity_names:
            options.check_length(activity, f"The activity name that starts {activity[:60]!r}")
        self.types = [*self._types, *settings.allowed_types]
        self.values = self.new_values()

    def new_values(self) -> Values:
        return Values(StrictSerializer(self.types))

    def activity_of(self, target: Target) -> str:
        return f"{self.name}.{target.name}"

    @property
    def activity_names(self) -> set[str]:
        """Also with `activity_per="run"`, since a run ends in the way in which it began."""
        own = (each for each in self.targets.values() if each.has_routers or not each.is_plumbing)
        return set(map(self.activity_of, own))

    @property
    def entrypoint(self) -> Target | None:
        return next(iter(self.root.targets.values())) if self.root.is_entrypoint else None

    @property
    def run_options(self) -> Options:
        """Those of the activity that has a whole run inside it."""
        return self.entrypoint.options if self.entrypoint else self.settings.for_all

    @asynccontextmanager
    async def opened(self, config: Mapping[str, Any]) -> AsyncIterator["RegisteredGraph"]:
        yield self

    def _add_level(
        self, graph: Graph, parent: Level | None, key: tuple[str, ...], inherited: Options
    ) -> Level:
        for name, channel in graph.channels.items():
            if isinstance(channel, TranscriptChannel):
                raise ConfigurationError(
                    f"The key {name!r} of the graph {self.name!r} is a TranscriptChannel, which "
                    "stepstore cannot store. Use add_messages or a DeltaChannel."
                )
        bound: Any = graph.config or {}
        callbacks = bound.get("callbacks") or []
        level = Level(
            graph,
            {**bound.get("configurable", {}), **(parent.configurable if parent else {})},
            {**bound.get("metadata", {}), **(parent.metadata if parent else {})},
            [
                *(parent.callbacks if parent else ()),
                *(callbacks.handlers if isinstance(callbacks, BaseCallbackManager) else callbacks),
            ],
        )
        self._types |= types_of(graph)
        for name, node in graph.nodes.items():
            level.targets[name] = self._add_node(level, name, node, (*key, name), inherited)
        return level

    def _add_node(
        self,
        level: Level,
        name: str,
        node: pregel.PregelNode,
        key: tuple[str, ...],
        inherited: Options,
    ) -> Target:
        named, activity = self.settings.named, f"{self.name}.{name}"
        in_metadata = options.in_metadata(node.metadata or {}, activity)
        metadata = {k: v for k, v in (node.metadata or {}).items() if k not in in_metadata}
        own = named.get(name, {}) | named.get(activity, {}) | in_metadata
        if self.settings.activity_per == "run" and (unusable := own.keys() - {"execute_in"}):
            raise ConfigurationError(
                f"The node {activity} has the activity option {min(unusable)!r}, but its whole run "
                'is one activity. Give the option for all nodes, or use activity_per="node".'
            )
        policies = node.retry_policy or level.graph.retry_policy
        target = Target(
            level, name, key, node, inherited | own, own, level.metadata | metadata, policies
        )
        self.targets[key] = target
        if isinstance(node.bound, Pregel):
            # A subgraph's options are defaults for its nodes.
            target.inner = self._add_level(node.bound, level, key, target.options)
        return target


class GraphFactory:
    """Makes a graph for each call. No other process could make the same, so it runs in one."""

    activity_per: ActivityPer = "run"
    activity_names: frozenset[str] = frozenset()
    entrypoint = None

    def __init__(self, name: str, make: Callable[..., Any], settings: Settings) -> None:
        self.name = name
        self.run_options = settings.for_all
        self.values = Values(StrictSerializer(settings.allowed_types))
        self._make = make
        self._settings = Settings("run", settings.for_all, {}, settings.allowed_types)

    def new_values(self) -> Values:
        return Values(StrictSerializer(self._settings.allowed_types))

    @asynccontextmanager
    async def opened(self, config: Mapping[str, Any]) -> AsyncIterator[RegisteredGraph]:
        given: Any = config
        takes_config = bool(inspect.signature(self._make).parameters)
        async with AsyncExitStack() as stack:
            made = self._make(ensure_config(given)) if takes_config else self._make()
            yield RegisteredGraph(self.name, await entered(stack, made), self._settings)


async def entered(stack: AsyncExitStack, made: Any) -> Any:
    """The graph in what a factory has returned, which may be awaitable or a context manager."""
    made = await made if inspect.isawaitable(made) else made
    if isinstance(made, AbstractAsyncContextManager):
        return await stack.enter_async_context(made)
    return stack.enter_context(made) if isinstance(made, AbstractContextManager) else made


Served = RegisteredGraph | GraphFactory


def register(
    graphs: Mapping[str, Any],
    activity_per: ActivityPer,
    activity_options: Mapping[str, Any],
    allowed_types: AllowedTypes,
) -> dict[str, Served]:
    if not (isinstance(graphs, Mapping) and graphs):
        raise ConfigurationError('store.graphs takes graphs by name: store.graphs({"name": app}).')
    if activity_per not in get_args(ActivityPer):
        raise ConfigurationError(f'activity_per is {activity_per!r}. Use "node" or "run".')
    settings = Settings(activity_per, *options.split(activity_options), list(allowed_types))
    found = {name: _served(name, graph, settings) for name, graph in graphs.items()}
    known = {
        spelling
        for graph in found.values()
        if isinstance(graph, RegisteredGraph)
        for target in graph.targets.values()
        for spelling in (target.name, graph.activity_of(target))
    }
    if unknown := sorted(settings.named.keys() - known):
        raise ConfigurationError(
            f"activity_options names {unknown[0]!r}, which is no node of these graphs. A task, or a "
            "node of a graph that a factory makes, has no activity and so no options of its own."
        )
    return found


def _served(name: str, graph: Any, settings: Settings) -> Served:
    if not (isinstance(name, str) and name.isprintable() and name):
        raise ConfigurationError(f"A graph's name must be printable text, not {name!r}.")
    if f"{name}.".startswith((MAINTENANCE, "stepstore.", "__temporal")):
        raise ConfigurationError(f"The name {name!r} is reserved. Give the graph another.")
    if callable(graph) and not isinstance(graph, Runnable):
        return GraphFactory(name, graph, settings)
    return RegisteredGraph(name, graph, settings)
