"""The graphs of a worker, with each node and task that it may have to run."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import Runnable
from langgraph.channels.transcript import TranscriptChannel
from langgraph.constants import END, START
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.types import RetryPolicy

from stepstore._util.settings import MAINTENANCE
from stepstore.checkpoints.serde import AllowedTypes, StrictSerializer
from stepstore.errors import ConfigurationError
from stepstore.graphs import options
from stepstore.graphs.discovery import callees_of
from stepstore.graphs.options import Options
from stepstore.graphs.values import Values
from stepstore.upstream import pregel
from stepstore.upstream.langgraph import types_of

Graph = Pregel[Any, Any, Any, Any]


@dataclass(eq=False)
class Level:
    """A graph where it stands: at the top, as a node, or called from an entrypoint."""

    graph: Graph
    parent: "Level | None"
    # What `with_config` bound to it and to the graphs around it. Every worker has these already.
    configurable: dict[str, Any]
    metadata: dict[str, Any]
    callbacks: list[Any]
    targets: dict[str, "Target"] = field(default_factory=dict)


@dataclass(eq=False)
class Target:
    """A node, or a Functional API task."""

    level: Level
    name: str
    key: tuple[str, ...]
    options: Options
    metadata: dict[str, Any]
    retry_policies: Sequence[RetryPolicy]
    node: pregel.PregelNode | None = None
    task: Any = None
    metadata_options: Options = field(default_factory=dict)
    """The part of the node's metadata that is for Temporal."""
    wants_previous: bool = True
    in_workflow: bool = False
    # The rest is for those in the workflow.
    runnable: Runnable[Any, Any] | None = None
    """What to run there in place of the node, if it differs."""
    has_routers: bool = False
    """Its conditional edges run in an activity."""
    tasks: list["Target"] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)

    @property
    def is_subgraph(self) -> bool:
        return bool(self.node and isinstance(self.node.bound, Pregel))

    def level_of(self, nodes: Mapping[str, Any]) -> Level:
        """`with_config` copies a graph, but not its nodes."""
        for level in self.levels:
            if level.graph.nodes == nodes:
                return level
        raise ConfigurationError(
            f"{self.name!r} runs in the workflow, and calls a graph that the worker did not find "
            "at start-up. Compile that graph once, outside the function, or call it in a @task."
        )

    def target_of(self, call: Any) -> "Target":
        alike = [each for each in self.tasks if each.task.func is call.func]
        for target in alike:
            if target.task.retry_policy is call.retry_policy or target is alike[-1]:
                return target
        raise ConfigurationError(
            f"{self.name!r} calls the task {getattr(call.func, '__name__', '')!r}, which the "
            "worker did not find at start-up. Define the task outside the entrypoint, and refer "
            "to it by name."
        )


class RegisteredGraph:
    def __init__(
        self,
        name: str,
        graph: Any,
        for_all: Options,
        named: Mapping[str, Options],
        allowed_types: AllowedTypes,
    ) -> None:
        if not (isinstance(name, str) and name.isprintable() and name):
            raise ConfigurationError(f"A graph's name must be printable text, not {name!r}.")
        if f"{name}.".startswith((MAINTENANCE, "__temporal")):
            raise ConfigurationError(f"The name {name!r} is reserved. Give the graph another.")
        graph = graph.compile() if isinstance(graph, StateGraph) else graph
        if not isinstance(graph, Pregel):
            raise ConfigurationError(
                f"The graph {name!r} is a {type(graph).__name__}. Give a StateGraph, a compiled "
                "graph or an @entrypoint; make any other runnable a node of one."
            )
        self.name = name
        self.targets: dict[tuple[str, ...], Target] = {}
        self._named = named
        self._types: set[Any] = set()
        self.root = self._add_level(graph, None, (), for_all)
        for activity in self.activity_names:
            options.check_length(activity, f"The activity name that starts {activity[:60]!r}")
        self.types = [*self._types, *allowed_types]
        self.values = self.new_values()

    def new_values(self) -> Values:
        """A workflow needs its own, since its sandbox has its own copies of classes."""
        return Values(StrictSerializer(self.types))

    def activity_of(self, target: Target) -> str:
        return f"{self.name}.{target.name}"

    @property
    def activity_names(self) -> set[str]:
        remote = (
            each for each in self.targets.values() if each.has_routers or not each.in_workflow
        )
        return set(map(self.activity_of, remote))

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
            parent,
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
        in_metadata = options.in_metadata(node.metadata or {}, f"{self.name}.{name}")
        metadata = {k: v for k, v in (node.metadata or {}).items() if k not in in_metadata}
        own = self._options_for(name) | in_metadata
        policies = node.retry_policy or level.graph.retry_policy
        target = Target(
            level, name, key, inherited | own, level.metadata | metadata, policies, node
        )
        target.metadata_options = in_metadata
        self.targets[key] = target
        is_subgraph = target.is_subgraph
        is_plumbing = is_subgraph or node.bound is pregel.DEFAULT_BOUND
        # Only the process that runs a node can see whether it is making progress.
        watches_progress = node.timeout and node.timeout.idle_timeout is not None
        chosen = target.options.get("execute_in")
        if is_plumbing or _is_entrypoint(level.graph):
            as_one = own.get("execute_in") == "activity" or (is_subgraph and watches_progress)
            target.in_workflow = name == START or not as_one
        else:
            target.in_workflow = chosen == "workflow"
        if not target.in_workflow:
            return target
        if watches_progress:
            raise ConfigurationError(
                f"{self.name}.{name} runs in the workflow, where an idle_timeout cannot work. "
                "Give it a run_timeout, or put the idle_timeout on its tasks."
            )
        if is_plumbing and chosen != "workflow":
            writers = node.writers
            target.has_routers = not all(isinstance(w, pregel.ChannelWrite) for w in writers)
        if is_subgraph or target.has_routers:
            steps: list[Any] = [without_callbacks(node.bound)] if is_subgraph else []
            steps += node.writers[:1] if target.has_routers else node.flat_writers
            target.runnable = pregel.in_sequence(steps, node)
        # A subgraph's options are defaults for its nodes.
        passed_on = target.options if is_plumbing else {**inherited, **_without_place(own)}
        if node.bound is not pregel.DEFAULT_BOUND:
            self._add_callees(target, node.bound, passed_on)
        return target

    def _add_callees(self, caller: Target, code: Any, inherited: Options) -> None:
        for callee in callees_of(code):
            if isinstance(callee, Pregel):
                self._add_called_graph(caller, callee, inherited)
            elif not any(each.task is callee for each in caller.tasks):
                self._add_task(caller, callee, inherited)

    def _add_called_graph(self, caller: Target, graph: Graph, inherited: Options) -> None:
        level: Level | None = caller.level
        while level and level.graph is not graph:
            level = level.parent  # A graph may call itself.
        if level is None:
            alike = sum(each.graph.name == graph.name for each in caller.levels)
            key = *caller.key, f"graph {graph.name} {alike}"
            level = self._add_level(graph, caller.level, key, inherited)
        caller.levels.append(level)

    def _add_task(self, caller: Target, task: Any, inherited: Options) -> None:
        name = pregel.get_runnable_for_task(task.func).get_name()
        key = *caller.key, f"task {name} {sum(each.name == name for each in caller.tasks)}"
        policies = task.retry_policy or caller.level.graph.retry_policy
        chosen = inherited | self._options_for(name)
        target = Target(caller.level, name, key, chosen, caller.metadata, policies, task=task)
        # An entrypoint's saved value may be large, and few of its tasks ask for it.
        accepted = pregel.get_runnable_for_task(task.func).steps[0].func_accepts  # type: ignore[attr-defined]
        target.wants_previous = not accepted.keys().isdisjoint(("previous", "runtime"))
        self.targets[key] = target
        caller.tasks.append(target)
        if chosen.get("execute_in") == "workflow":
            target.in_workflow, target.tasks, target.levels = True, caller.tasks, caller.levels
            self._add_callees(caller, task.func, inherited)

    def _options_for(self, name: str) -> Options:
        return self._named.get(name, {}) | self._named.get(f"{self.name}.{name}", {})


def register(
    graphs: Mapping[str, Any], activity_options: Mapping[str, Any], allowed_types: AllowedTypes
) -> dict[str, RegisteredGraph]:
    if not (isinstance(graphs, Mapping) and graphs):
        raise ConfigurationError('store.graphs takes graphs by name: store.graphs({"name": app}).')
    for_all, named = options.split(activity_options)
    types = list(allowed_types)
    found = {
        name: RegisteredGraph(name, graph, for_all, named, types) for name, graph in graphs.items()
    }
    known = {
        spelling
        for graph in found.values()
        for target in graph.targets.values()
        for spelling in (target.name, graph.activity_of(target))
    }
    if unknown := sorted(named.keys() - known):
        raise ConfigurationError(
            f"activity_options names {unknown[0]!r}, which is no node or task of these graphs."
        )
    return found


def without_callbacks(graph: Any) -> Graph:
    """A copy for the workflow. Callbacks do I/O, so they run only in the activities."""
    alike: Graph = copy.copy(graph)
    if alike.config:
        alike.config = {**alike.config, "callbacks": None}
    return alike


def _without_place(given: Options) -> Options:
    return {key: value for key, value in given.items() if key != "execute_in"}


def _is_entrypoint(graph: Graph) -> bool:
    return graph.channels.keys() == {START, END, pregel.PREVIOUS, pregel.TASKS}
