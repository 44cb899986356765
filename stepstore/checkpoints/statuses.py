"""Works out whether a thread is running, waiting or done.

A status is written only when it changes, in the same statement as the checkpoint or the writes that
change it. A separate write would cost a workflow another local activity. So the status is predicted
from the checkpoint, before the loop has acted on that.
"""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from stepstore.checkpoints.invocation import Invocation
from stepstore.checkpoints.records import Put, RunStatuses, StatusChange, ThreadStatus, Writes
from stepstore.history_sink.content import describe_error
from stepstore.upstream.channels import ERROR, INTERRUPT, SENDS, TO_NODE, is_trigger
from stepstore.upstream.langgraph import is_interrupt
from stepstore.upstream.observer import next_nodes_in
from stepstore.values.plain import Typed, typed_value


def at_checkpoint(
    invocation: Invocation, checkpoint: Mapping[str, Any], source: object
) -> StatusChange | None:
    """What the checkpoint that a loop is now putting means for its thread."""
    loop = invocation.loop
    next_nodes = loop.next_nodes(checkpoint)
    # An input or a fork comes before any node has run, except with durability="exit".
    has_run = source == "loop" or loop.saves_only_at_exit
    stops = bool(next_nodes) and has_run and loop.stops_at_breakpoint(next_nodes)
    if loop.ns:
        # The root graph writes nothing when a subgraph stops at a breakpoint.
        parent = loop.ns.partition("|")[0].partition(":")[0]
        return RunStatuses().change("waiting", [parent]) if stops else None
    # With durability="exit", the one checkpoint comes after its interrupts.
    if stops or (has_run and any(name == INTERRUPT for _, name, _ in loop.pending_writes)):
        return invocation.statuses.change("waiting", next_nodes)
    return invocation.statuses.change("running" if next_nodes else "completed")


def at_update(graph: Any, checkpoint: Mapping[str, Any]) -> StatusChange | None:
    """The same for an update_state. A thread goes on waiting if the same node is still next."""
    next_nodes = next_nodes_in(graph, checkpoint)
    return RunStatuses().change("idle" if next_nodes else "completed", next_nodes)


def at_writes(invocation: Invocation, node: str | None, asks: bool) -> StatusChange | None:
    """The same for a node's writes, or with None for those of a Command."""
    if invocation.loop.ns:
        return None
    if asks and node:
        return invocation.statuses.change("waiting", {*invocation.statuses.next_nodes, node})
    return at_start(invocation)


def at_start(invocation: Invocation) -> StatusChange | None:
    return None if invocation.statuses.status else invocation.statuses.change("running")


def at_end(invocation: Invocation, error: BaseException | None) -> StatusChange | None:
    """How a root graph has ended, unless its last write said so already."""
    run, loop = invocation.statuses, invocation.loop
    if is_interrupt(error):
        names = run.next_nodes or {task.name for task in loop.tasks.values()}
        # A breakpoint after the last node leaves nothing to resume.
        return run.change("waiting" if names else "completed", names)
    if isinstance(error, Exception):
        return run.change("failed", error=describe_error(error))
    if isinstance(error, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt | SystemExit):
        return run.change("cancelled") if run.status == "running" else None
    if loop.is_out_of_steps:
        message = f"The recursion limit of {loop.config['recursion_limit']} was reached."
        return run.change("failed", error=("GraphRecursionError", message))
    return run.change("completed" if loop.is_done else "idle")


def newest(changes: Sequence[Put | Writes]) -> StatusChange | None:
    """The status to write with these. LangGraph can deliver a run's changes out of order."""
    found = None
    for change in changes:
        if (status := change.status) and status.number >= status.run.written:
            status.run.written, found = status.number, status
    return found


def of_stored(
    head: Typed, values: Mapping[str, Typed], written: Iterable[tuple[str, Collection[str]]]
) -> ThreadStatus:
    """The status at a root checkpoint whose graph is not at hand.

    Of `values`, only those that `is_trigger` picks are read. `written` has each task's channels.
    """
    channels = set().union(*dict(written).values())
    if INTERRUPT in channels:
        return "waiting"
    if ERROR in channels:
        return "failed"
    if not any(_is_due(name, value) for name, value in values.items() if is_trigger(name)):
        return "completed"
    # update_state on a new thread also names a next node, but no graph has run there to pause.
    return "waiting" if any(typed_value(head).get("versions_seen", {}).values()) else "idle"


def _is_due(channel: str, stored: Typed) -> bool:
    if channel.startswith(TO_NODE):
        return True
    value = typed_value(stored)
    if channel == SENDS or not value:
        return bool(value)
    # The channel `join:a+b:c` holds the names of the nodes that have arrived.
    arrived = value[0] if isinstance(value[-1], bool) else value  # A deferred node's has a flag.
    return len("+".join(arrived)) == len(channel.split(":")[1])
