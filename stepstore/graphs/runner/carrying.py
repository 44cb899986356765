"""What a loop needs besides its checkpoint to go on in another process.

A run's row and its plans in Temporal's history hold this, so it is a stored format.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from langgraph.channels.untracked_value import UntrackedValue
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Send

from stepstore.checkpoints import graph_changes
from stepstore.errors import StepstoreError
from stepstore.graphs.runner.catalog import Graph
from stepstore.graphs.runner.channels import value_of
from stepstore.graphs.runner.superstep import Superstep
from stepstore.graphs.values import Values
from stepstore.upstream import keys, pregel
from stepstore.upstream.channels import ERROR, NULL_TASK_ID, RESUME, SENDS
from stepstore.values.plain import Typed

if TYPE_CHECKING:
    from stepstore.graphs.runner.loop import RunLoop

Carried = dict[str, Any]

_PLAIN = (
    *("started_at", "began", "replays", "failures", "deadlines", "pausing", "attempts", "reissued"),
    "stored_outputs",
)
"""The fields of a Superstep that are carried as they are."""
_NULL_RESUME = (NULL_TASK_ID, RESUME)
_FLAGS = (keys.RESUMING, keys.RESUME_MAP)


def carry(loop: "RunLoop") -> Carried | None:
    """None for a subgraph with no saver whose state cannot be serialized. A reload starts it anew."""
    values = loop.run.graph.values
    step, configurable = loop.superstep, loop.config["configurable"]
    untracked = _untracked(loop)
    replay = configurable.get(keys.REPLAY_STATE)
    carried = {
        "checkpoint_id": loop.checkpoint["id"],
        "stop": loop.last_step,
        **{name: getattr(step, name) for name in _PLAIN},
        "flags": {key: configurable[key] for key in _FLAGS if key in configurable},
        "replay": replay and (replay.checkpoint_id, sorted(pregel.visited_by(replay))),
        "snapshots": sorted(loop.forced_snapshots),
        "has_values": loop.last_values is not pregel.MISSING,
        "mutated_by_nodes": sorted(loop.values.mutated_by_nodes),
        "ended": _each(step.ended, lambda error: _dump_ending(values, error)),
        "handled": _each(step.handled, values.dump_error),
        "routing": _each(_unstored_outputs(step), lambda output: values.dump(output, "")),
        "values": _each(_unstored_values(loop, untracked), lambda value: _whole(values, value)),
        "sent": _each(_untracked_in_sends(loop, untracked), lambda part: _whole(values, part)),
        "writes": _each(_unstored_writes(loop, untracked), lambda writes: _whole(values, writes)),
    }
    if step.replays or not loop.has_saver:
        pads = {
            key: task.config["configurable"][keys.SCRATCHPAD] for key, task in loop.tasks.items()
        }
        carried["answers"] = {key: pad.resume for key, pad in pads.items() if pad.resume}
    if not loop.has_saver:
        if _unstored_values(loop, untracked).keys() - untracked - carried["values"].keys():
            return None
        checkpoint = {**loop.checkpoint, "channel_values": {}}
        carried["unsaved"] = checkpoint, loop.metadata, loop.step
    # An empty field would cost bytes in each plan.
    carried = {key: value for key, value in carried.items() if value} | {"stop": loop.last_step}
    return carried if (resume := untaken_resume(loop)) is None else carried | {"resume": resume}


def restore(loop: "RunLoop", carried: Carried, proceed: Callable[[], None]) -> None:
    """For a loop that has loaded the carried checkpoint. `proceed` is LangGraph's own start."""
    values = loop.run.graph.values
    kept = {name: values.load(typed) for name, typed in carried.get("values", {}).items()}
    if unsaved := carried.get("unsaved"):
        checkpoint, metadata, step = unsaved
        loop.replace_checkpoint(checkpoint | {"channel_values": dict(kept)}, metadata, step)
    loop.config["configurable"][keys.RESUMING] = True
    graph_changes.check_resumable(loop)
    loop.resume_in_place(proceed, carried["stop"])
    loop.forced_snapshots.update(carried.get("snapshots", ()))
    for name in kept.keys() & loop.channels.keys():
        loop.values.set(name, kept[name])
    loop.values.mutated_by_nodes.update(carried.get("mutated_by_nodes", ()))
    for index, typed in carried.get("sent", {}).items():
        loop.channels[SENDS].get()[index].arg.update(values.load(typed))

    configurable = loop.config["configurable"]
    configurable.pop(keys.RESUMING)
    configurable |= carried.get("flags", {})
    if replay := carried.get("replay"):
        is_shared = keys.TASK_ID in configurable and configurable.get(keys.REPLAY_STATE)
        configurable[keys.REPLAY_STATE] = is_shared or pregel.replay_state(*replay)

    step = loop.superstep = Superstep(**{name: carried[name] for name in _PLAIN if name in carried})
    step.is_reloaded = True
    step.routing = {key: values.load(typed) for key, typed in carried.get("routing", {}).items()}
    step.handled = {
        key: values.load_error(each) for key, each in carried.get("handled", {}).items()
    }
    _restore_writes(loop, carried, values)
    asked = loop.pending_interrupts() if "ended" in carried else {}
    for task_id, ending in carried.get("ended", {}).items():
        step.ended[task_id] = _load_ending(values, ending, asked.get(task_id, ()))
    step.reloaded = set(step.ended)
    if carried.get("has_values"):
        # The graph's output is its last `values` chunk, and no further node may write one.
        loop.repeat_last_values()


def restore_tasks(loop: "RunLoop", carried: Carried) -> None:
    """The part of `restore` that must wait until the loop has made its tasks again."""
    loop.keep_finished_handlers()
    if "answers" in carried:
        for task_id in carried["answers"].keys() & loop.tasks.keys():
            pad = loop.tasks[task_id].config["configurable"][keys.SCRATCHPAD]
            pad.resume[:] = carried["answers"][task_id]


def _restore_writes(loop: "RunLoop", carried: Carried, values: Values) -> None:
    step, own = loop.superstep, carried.get("writes", {})
    writes = [
        (task_id, name, step.handled.get(task_id, value) if name == ERROR else value)
        for task_id, name, value in loop.pending_writes
        if task_id not in own and (task_id == NULL_TASK_ID or not step.replays)
    ]
    writes = [write for write in writes if write[:2] != _NULL_RESUME]
    writes += [(key, *write) for key, typed in own.items() for write in values.load(typed)]
    if "resume" in carried:
        writes.append((*_NULL_RESUME, carried["resume"]))
    loop.replace_pending_writes(writes)
    loop.written_tasks.update(own)


def untaken_resume(loop: "RunLoop") -> Any:
    """The value of a `Command(resume=...)` that names no interrupt, until one has taken it."""
    return next((w[2] for w in loop.pending_writes if w[:2] == _NULL_RESUME), None)


def stored_output(loop: "RunLoop", output: Any) -> tuple[str, str, list[str]] | None:
    """Where an ended subgraph's output is stored. It is often a whole state, too large to carry."""
    in_state = loop.level.graph.stream_channels_asis
    if not (loop.has_saver and isinstance(output, dict)) or isinstance(in_state, str):
        return None
    names = (output.keys() & in_state) - _unstored_values(loop, _untracked(loop)).keys()
    channels = ((name, loop.channels[name]) for name in sorted(names))
    stored = [name for name, each in channels if each.is_available() and each.get() is output[name]]
    return loop.ns, loop.checkpoint["id"], [name for name in stored if _is_as_stored(loop, name)]


def _is_as_stored(loop: "RunLoop", name: str) -> bool:
    """A node that ran in this process may have changed a value in place, with no new version."""
    value = loop.channels[name].checkpoint()
    if value is pregel.MISSING:
        return True  # A DeltaChannel is stored as its updates, so there is nothing to compare with.
    with suppress(StepstoreError):
        return loop.run.graph.values.dump(value, "") == loop.stored_values.get(name)
    return False


async def whole_output(loop: "RunLoop", task_id: str, subgraph: Graph) -> Any:
    """A subgraph's output after a reload: what was carried, with what its checkpoint holds."""
    step = loop.superstep
    if task_id not in step.stored_outputs:
        return step.routing[task_id]
    ns, checkpoint_id, stored = step.stored_outputs[task_id]
    place = {"thread_id": loop.address.thread, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
    state = await subgraph.aget_state({"configurable": place | {keys.CHECKPOINTER: loop.run.saver}})
    return {k: value for k, value in state.values.items() if k in stored} | step.routing[task_id]


def _unstored_outputs(step: Superstep) -> dict[str, Any]:
    outputs = dict(step.routing)
    for task_id, (_, _, stored) in step.stored_outputs.items():
        outputs[task_id] = {k: value for k, value in outputs[task_id].items() if k not in stored}
    return outputs


def _untracked(loop: "RunLoop") -> set[str]:
    return {name for name, spec in loop.specs.items() if isinstance(spec, UntrackedValue)}


def _unstored_values(loop: "RunLoop", untracked: set[str]) -> dict[str, Any]:
    saves = loop.has_saver
    names = (n for n in loop.channels if not saves or n in untracked or loop.values.is_mutated(n))
    found = {name: value_of(loop.channels[name]) for name in names}
    return {name: value for name, value in found.items() if value is not pregel.MISSING}


def _untracked_in_sends(loop: "RunLoop", untracked: set[str]) -> dict[int, dict[str, Any]]:
    """The UntrackedValues in each Send's argument, which LangGraph strips before saving a Send."""
    channel = loop.channels.get(SENDS)
    sends = channel.get() if untracked and channel and channel.is_available() else ()
    parts = ((at, _untracked_part(send, untracked)) for at, send in enumerate(sends))
    return {at: part for at, part in parts if part}


def _untracked_part(send: Any, untracked: set[str]) -> dict[str, Any]:
    argument = send.arg if isinstance(send, Send) and isinstance(send.arg, dict) else {}
    return {name: argument[name] for name in untracked & argument.keys()}


def _unstored_writes(loop: "RunLoop", untracked: set[str]) -> dict[str, list[tuple[str, Any]]]:
    """The pending writes of each task whose stored writes are incomplete, or from another run."""
    writes, saves = loop.pending_writes, loop.has_saver
    if loop.superstep.replays or not saves:
        tasks = loop.written_tasks - {NULL_TASK_ID}
    elif untracked:
        tasks = {w[0] for w in writes if w[1] in untracked or _untracked_part(w[2], untracked)}
    else:
        return {}
    found: dict[str, list[tuple[str, Any]]] = {}
    for task_id, name, value in writes:
        if task_id in tasks:
            found.setdefault(task_id, []).append((name, value))
    return found


def _each(given: Mapping[Any, Any], dump: Callable[[Any], Any]) -> dict[Any, Any]:
    """A live object cannot be carried. After a reload it is missing, as after a resume."""
    dumped = {}
    for key, value in given.items():
        with suppress(StepstoreError):
            dumped[key] = dump(value)
    return dumped


def _whole(values: Values, value: Any) -> Typed:
    values.check_whole(values.left_out(value))
    return values.dump(value, "")


def _dump_ending(values: Values, error: Exception) -> tuple[str, Typed | None]:
    if isinstance(error, GraphInterrupt):
        return "asked" if error.args[0] else "breakpoint", None  # The pending writes have the rest.
    if isinstance(error, ParentCommand):
        return "command", values.dump(error.args[0], "")
    return "error", values.dump_error(error)


def _load_ending(values: Values, ending: Any, interrupts: tuple[Any, ...]) -> Exception:
    kind, typed = ending
    if kind == "command":
        return ParentCommand(values.load(typed))
    if kind == "error":
        return values.load_error(typed)
    return GraphInterrupt(interrupts if kind == "asked" else ())
