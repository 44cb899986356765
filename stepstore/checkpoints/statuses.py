"""Works out whether a thread is running, waiting or done.

A status is written only when it changes, and in the statement of the checkpoint or the writes that
change it. So it is foreseen from the checkpoint, as a workflow could not afford another write.
"""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from stepstore.checkpoints.records import Put, RunStatuses, StatusChange, ThreadStatus, Writes
from stepstore.history_sink.content import describe_error
from stepstore.upstream import langgraph as upstream
from stepstore.upstream import saver_hooks
from stepstore.values.plain import Typed, typed_value

_ERROR, _INTERRUPT, _START = "__error__", "__interrupt__", "__start__"


def at_checkpoint(checkpoint: Mapping[str, Any], source: object) -> StatusChange | None:
    """What the checkpoint that LangGraph is now putting means for its thread."""
    writer = saver_hooks.current_writer()
    if writer.channels is None:
        return None
    next_nodes = writer.next_nodes(checkpoint)
    if (loop := writer.loop) is None:
        # An update_state. A thread that waited goes on waiting if the same node is still next.
        status: ThreadStatus = "idle" if next_nodes else "completed"
        return None if writer.is_subgraph else RunStatuses().change(status, next_nodes)
    # An input or a fork comes before the run, except with durability="exit".
    has_run = source == "loop" or loop.durability == "exit"
    stops = bool(next_nodes) and has_run and _at_breakpoint(loop, next_nodes)
    if writer.is_subgraph:
        # The root graph writes nothing when a subgraph stops at a breakpoint.
        parent = loop.checkpoint_ns[0].partition(":")[0]
        return RunStatuses().change("waiting", [parent]) if stops else None
    # With durability="exit", the one checkpoint comes after its interrupts.
    if stops or (has_run and _asks(c for _, c, _ in loop.checkpoint_pending_writes)):
        return _run_of(loop).change("waiting", next_nodes)
    return _run_of(loop).change("running" if next_nodes else "completed")


def at_writes(task_id: str, channels: Collection[str]) -> StatusChange | None:
    """The same for a task's writes."""
    writer = saver_hooks.current_writer()
    if writer.loop is None or writer.is_subgraph:
        return None
    run = _run_of(writer.loop)
    if _asks(channels) and (task := writer.loop.tasks.get(task_id)):
        return run.change("waiting", {*run.next_nodes, task.name})
    return at_start(writer.loop)


def at_start(loop: Any) -> StatusChange | None:
    run = _run_of(loop)
    return None if run.status else run.change("running")


def at_end(loop: Any, error: BaseException | None) -> StatusChange | None:
    """How a root graph has ended, unless its last write said so already."""
    run = _run_of(loop)
    if upstream.is_interrupt(error):
        names = run.next_nodes or {task.name for task in loop.tasks.values()}
        # A breakpoint after the last node leaves nothing to resume.
        return run.change("waiting" if names else "completed", names)
    if isinstance(error, Exception):
        return run.change("failed", error=describe_error(error))
    if isinstance(error, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt | SystemExit):
        return run.change("cancelled") if run.status == "running" else None
    if loop.status == "out_of_steps":
        message = f"The recursion limit of {loop.config['recursion_limit']} was reached."
        return run.change("failed", error=("GraphRecursionError", message))
    return run.change("completed" if loop.status == "done" else "idle")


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
    if _asks(channels):
        return "waiting"
    if _ERROR in channels:
        return "failed"
    if not any(_is_due(name, value) for name, value in values.items() if is_trigger(name)):
        return "completed"
    # update_state on a new thread also names a next node, but no graph has run there to pause.
    return "waiting" if any(typed_value(head).get("versions_seen", {}).values()) else "idle"


def is_trigger(channel: str) -> bool:
    return channel == upstream.SENDS_CHANNEL or channel.startswith(("branch:", "join:"))


def _is_due(channel: str, stored: Typed) -> bool:
    if channel.startswith("branch:"):
        return True
    value = typed_value(stored)
    if channel == upstream.SENDS_CHANNEL or not value:
        return bool(value)
    # The channel `join:a+b:c` holds the names of the nodes that have arrived.
    arrived = value[0] if isinstance(value[-1], bool) else value  # A deferred node's has a flag.
    return len("+".join(arrived)) == len(channel.split(":")[1])


def _asks(channels: Iterable[str]) -> bool:
    return _INTERRUPT in channels


def _at_breakpoint(loop: Any, next_nodes: Collection[str]) -> bool:
    def among(breakpoints: Any, nodes: Iterable[str]) -> bool:
        return any(node != _START and (breakpoints == "*" or node in breakpoints) for node in nodes)

    if loop.durability == "exit":
        return loop.status in ("interrupt_before", "interrupt_after")
    ran = (task.name for task in loop.tasks.values())
    return among(loop.interrupt_before or (), next_nodes) or among(loop.interrupt_after or (), ran)


def _run_of(loop: Any) -> RunStatuses:
    if not hasattr(loop, "stepstore_statuses"):
        loop.stepstore_statuses = RunStatuses()
    run: RunStatuses = loop.stepstore_statuses
    return run
