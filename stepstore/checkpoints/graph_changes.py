"""Notices that a deploy has taken away a node at which a thread was to go on.

LangGraph would pass over it, and end the run as if it had succeeded.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from stepstore.errors import GraphChangedError
from stepstore.upstream.channels import JOIN, NULL_TASK_ID, SENDS, TO_NODE
from stepstore.upstream.observer import LoopView, Write


def check_resumable(loop: LoopView) -> None:
    """For a loop that has loaded its checkpoint, and has written nothing yet."""
    if not loop.would_resume:
        return
    values = loop.checkpoint["channel_values"]
    updated = loop.checkpoint.get("updated_channels")
    stored = [(name, value) for name, value in values.items() if _is_due(name, value, updated)]
    stored += [(SENDS, send) for send in values.get(SENDS) or ()]
    pending = loop.pending_writes
    check_writes(loop, stored)
    check_writes(loop, (write[1:] for write in pending if write[0] != NULL_TASK_ID))


def check_writes(loop: LoopView, writes: Iterable[Write]) -> None:
    for write in writes:
        if missing := _missing(loop.nodes, loop.specs, *write):
            raise GraphChangedError(
                f"This thread is to go on at {missing}, which the graph no longer has. Nothing is "
                "lost. Deploy a graph that has it, or move the thread on with aupdate_state or with "
                "a new input."
            )


def without_unknown_nodes(nodes: Any, specs: Any, writes: Iterable[Write]) -> Iterator[Write]:
    """LangGraph ignores a `goto` to an unknown node. Stored, it would look like a removed one."""
    return (write for write in writes if not _missing(nodes, specs, *write))


def _missing(nodes: Any, specs: Any, channel: str, value: Any) -> str | None:
    if channel == SENDS:
        node = getattr(value, "node", None)
        return f"the node {node!r}" if node is not None and node not in nodes else None
    if channel in specs:
        return None
    if channel.startswith(TO_NODE):
        return f"the node {channel.removeprefix(TO_NODE)!r}"
    if channel.startswith(JOIN):
        sources, _, node = channel.removeprefix(JOIN).partition(":")
        return f"the join from {', '.join(map(repr, sources.split('+')))} to the node {node!r}"
    return None


def _is_due(channel: str, value: Any, updated: list[str] | None) -> bool:
    # A deferred node's channel has its value and a flag.
    is_deferred = isinstance(value, tuple | list) and bool(value) and isinstance(value[-1], bool)
    if channel.startswith(JOIN):
        return bool(value[0] if is_deferred else value)
    return channel.startswith(TO_NODE) and (is_deferred or not updated or channel in updated)
