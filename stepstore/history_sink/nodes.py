"""What an activity's input and output say about a node, under the plugin or `store.graphs`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from stepstore._util.text import from_bytes
from stepstore.conversations.rows import agent_in
from stepstore.graph_runs.payloads import TaskInput, TaskResult
from stepstore.sessions.records import StepStatus
from stepstore.upstream.channels import ROOT
from stepstore.values.plain import as_update


@dataclass(frozen=True, slots=True)
class Node:
    graph: str | None
    name: str
    step: int | None = None
    path: str | None = None
    checkpoint_ns: str | None = None
    checkpoint_id: UUID | None = None
    task_id: str | None = None
    thread_id: str | None = None
    role: Literal["node", "model", "tool"] = "node"
    """A LangGraph node, or else an activity of another agent plugin."""
    input_blobs: tuple[UUID, ...] = ()
    """The blobs that its input names in place of large values."""
    graph_run: UUID | None = None
    agent: str | None = None
    """The subgraph or subagent that it belongs to."""
    tool_call_id: str | None = None
    """The call whose tool started that agent."""
    is_task: bool = False
    """It is a task of the Functional API."""

    def session(self, workflow_id: str) -> str | None:
        """None where the step has no thread, and so joins its workflow run's session."""
        return self.thread_id or (workflow_id if self.role == "node" else None)


def is_graph_node(node: Node | None) -> bool:
    return node is not None and node.role == "node"


def member(value: Any, name: str) -> Any:
    """A field of the plugin's dataclass, or of the dict that its JSON becomes."""
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def node_of(activity_type: str, argument: Any) -> Node | None:
    """The node that an activity runs, or None for an ordinary activity."""
    if given := TaskInput.read(argument):
        return None if given.role == "routers" else _node_of_task(given)
    config = member(argument, "langgraph_config")
    metadata = member(config, "metadata")
    name = member(metadata, "langgraph_node")
    if not isinstance(name, str):
        return None
    execution = member(config, "execution_info")
    thread_id = member(member(config, "configurable"), "thread_id")
    path = member(metadata, "langgraph_path") or ()
    checkpoint_ns = str(member(metadata, "langgraph_checkpoint_ns") or "").rpartition("|")[0]
    return Node(
        graph=entrypoint_of(path) or activity_type.removesuffix(f".{name}"),
        name=name,
        step=member(metadata, "langgraph_step"),
        path=path_text(path),
        checkpoint_ns=checkpoint_ns or None,
        checkpoint_id=as_uuid(member(execution, "checkpoint_id")),
        task_id=member(execution, "task_id"),
        thread_id=None if thread_id in (None, "") else str(thread_id),
        agent=agent_in(checkpoint_ns),
        is_task=is_task(path),
    )


def received_by(argument: Any) -> Any:
    """What a node is called with, from its activity's argument."""
    args = list(member(argument, "args"))
    kwargs = {key: item for key, item in member(argument, "kwargs").items() if key != "config"}
    return args[0] if len(args) == 1 and not kwargs else {"args": args, "kwargs": kwargs}


def _node_of_task(given: TaskInput) -> Node:
    run = UUID(bytes=given.run) if given.run else None
    return Node(
        graph=given.graph,
        name=given.node,
        step=given.step,
        path=given.path,
        checkpoint_ns=given.checkpoint_ns or None,
        checkpoint_id=as_uuid(given.checkpoint_id),
        task_id=given.task_id,
        thread_id=None if given.thread is None else from_bytes(given.thread),
        input_blobs=tuple(given.blobs.values()),
        graph_run=run,
        # A call without a thread has a namespace of its own, which is no subgraph's.
        agent=agent_in(given.checkpoint_ns.removeprefix(f"call:{run}")),
        is_task=given.role == "task",
    )


def outcome_of(output: Any) -> tuple[StepStatus, Any, bool]:
    """A node's status and update, and whether the update is all that it returned."""
    if written := TaskResult.read(output):
        return written.outcome()
    if member(output, "langgraph_interrupts") is not None:
        return "interrupted", None, False
    if (command := member(output, "langgraph_command")) is not None:
        update = member(command, "update")
        return "completed", as_update(update) if _is_pairs(update) else update, False
    result = member(output, "result")
    if isinstance(result, list) and any(map(_is_command, result)):
        return "completed", as_update([pair for item in result for pair in _pairs(item)]), False
    return "completed", result, True


def _is_command(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"graph", "update", "resume", "goto"}


def _is_pairs(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)
        for pair in value
    )


def _pairs(item: Any) -> list[tuple[str, Any]]:
    update = item["update"] if _is_command(item) else item
    if isinstance(update, dict):
        return list(update.items())
    if _is_pairs(update):
        return [(key, value) for key, value in update]
    return [] if update is None else [(ROOT, update)]


def is_task(path: Any) -> bool:
    """LangGraph ends the path of a Functional API task with True, and that of a Send with False."""
    return bool(path) and path[-1] is True


def entrypoint_of(path: Any) -> str | None:
    """A Functional API task's path holds that of its caller, and at the core the entrypoint's."""
    inner = path
    while len(inner) > 1 and isinstance(inner[1], list | tuple):
        inner = inner[1]
    return inner[1] if inner is not path and len(inner) > 1 and isinstance(inner[1], str) else None


def path_text(path: Any) -> str | None:
    """The indexes in a task's path, in a form that sorts."""

    def indexes(part: Any) -> Iterator[int]:
        if isinstance(part, list | tuple):
            for item in part:
                yield from indexes(item)
        elif type(part) is int:
            yield part

    return ".".join(f"{index:06d}" for index in indexes(path)) or None


def as_uuid(text: Any) -> UUID | None:
    try:
        return UUID(str(text))
    except ValueError:
        return None
