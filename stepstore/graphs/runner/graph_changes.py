"""Notices that a deploy has taken away a node at which a thread was to go on.

LangGraph would pass over it, and end the run as if it had succeeded.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from stepstore.errors import GraphChangedError
from stepstore.graphs.runner.catalog import Level
from stepstore.upstream import pregel

_TO_NODE, _JOIN = "branch:to:", "join:"

Write = tuple[str, Any]


def check_resumable(loop: Any) -> None:
    """For a loop that has loaded its checkpoint, and has written nothing yet."""
    if pregel.would_resume(loop):
        _check_checkpoint(loop.nodes, loop.specs, loop.checkpoint, loop.checkpoint_pending_writes)


async def _check_subgraph(level: Level, config: Any) -> None:
    """For a subgraph that is about to go on from its last checkpoint, and for those in it."""
    graph = level.graph
    if saved := await config["configurable"][pregel.CHECKPOINTER].aget_tuple(config):
        _check_checkpoint(graph.nodes, graph.channels, saved.checkpoint, saved.pending_writes or ())
        if any(target.inner for target in level.targets.values()):
            for task in (await graph.aget_state(config)).tasks:
                if task.result is None:
                    await check_task(level, config, task)


async def check_task(level: Level, config: Any, task: Any) -> None:
    """`config` names the thread, the namespace and the checkpointer of the task's own graph."""
    if (target := level.targets.get(task.name)) and target.inner:
        around = config["configurable"]["checkpoint_ns"]
        ns = f"{around}|{task.name}:{task.id}" if around else f"{task.name}:{task.id}"
        if target.inner.graph.checkpointer is True:  # Its namespace has no task ids.
            ns = "|".join(part.partition(":")[0] for part in ns.split("|"))
        inner = {"configurable": config["configurable"] | {"checkpoint_ns": ns}}
        await _check_subgraph(target.inner, inner)


def _check_checkpoint(nodes: Any, specs: Any, checkpoint: Any, pending: Iterable[Any]) -> None:
    values, updated = checkpoint["channel_values"], checkpoint.get("updated_channels")
    stored = [(name, value) for name, value in values.items() if _is_due(name, value, updated)]
    stored += [(pregel.TASKS, send) for send in values.get(pregel.TASKS) or ()]
    stored += [write[1:] for write in pending if write[0] != pregel.NULL_TASK_ID]
    check_writes(nodes, specs, stored)


def check_writes(nodes: Any, specs: Any, writes: Iterable[Write]) -> None:
    for write in writes:
        if missing := _missing(nodes, specs, *write):
            raise GraphChangedError(
                f"This thread is to go on at {missing}, which the graph no longer has. Nothing is "
                "lost. Deploy a graph that has it, or move the thread on with aupdate_state or with "
                "a new input."
            )


def leading_somewhere(nodes: Any, specs: Any, writes: Iterable[Write]) -> Iterator[Write]:
    """LangGraph ignores a `goto` to an unknown node. Stored, it would look like a removed one."""
    return (write for write in writes if not _missing(nodes, specs, *write))


def _missing(nodes: Any, specs: Any, channel: str, value: Any) -> str | None:
    if channel == pregel.TASKS:
        node = getattr(value, "node", None)
        return f"the node {node!r}" if node is not None and node not in nodes else None
    if channel in specs:
        return None
    if channel.startswith(_TO_NODE):
        return f"the node {channel.removeprefix(_TO_NODE)!r}"
    if channel.startswith(_JOIN):
        sources, _, node = channel.removeprefix(_JOIN).partition(":")
        return f"the join from {', '.join(map(repr, sources.split('+')))} to the node {node!r}"
    return None


def _is_due(channel: str, value: Any, updated: list[str] | None) -> bool:
    # A deferred node's channel has its value and a flag.
    is_deferred = isinstance(value, tuple | list) and bool(value) and isinstance(value[-1], bool)
    if channel.startswith(_JOIN):
        return bool(value[0] if is_deferred else value)
    return channel.startswith(_TO_NODE) and (is_deferred or not updated or channel in updated)
