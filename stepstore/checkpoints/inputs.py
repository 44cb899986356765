"""Notes of what a graph was given, from a running graph or from a stored checkpoint."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from stepstore.checkpoints.records import Address, Saved, StepNote
from stepstore.conversations.forms import message_lists
from stepstore.conversations.node_input import NodeInput
from stepstore.conversations.rows import Author, agent_in
from stepstore.history_sink.copy_policy import contained
from stepstore.history_sink.nodes import Node, as_uuid
from stepstore.history_sink.recorder import input_key
from stepstore.sessions.records import InputKind
from stepstore.upstream.saver_hooks import GraphRun
from stepstore.values.plain import Typed, typed_value

START = "__start__"
_WHOLE = "__return__"
Dump = Callable[[Any], Typed]


def input_of_run(run: GraphRun | None) -> NodeInput:
    return NodeInput(run.state, run.appended) if run else NodeInput()


def input_of_checkpoint(saved: Saved, *, without: str = "") -> NodeInput:
    hidden = ("branch:", "join:", "__pregel")
    names = (name for name in saved.values if name != without and not name.startswith(hidden))
    return NodeInput({name: typed_value(saved.values[name]) for name in names})


def author_of(address: Address, run: GraphRun | None) -> Author:
    return run.author if run and run.author else Author(agent_in(address.ns))


def input_notes(
    address: Address, at: datetime, value: Typed | None, run: GraphRun | None
) -> list[StepNote]:
    """A subgraph's input is its parent's state, of which little or nothing is new."""
    kind: InputKind = "carried" if address.ns else "input"
    return [_note(kind, address, at, [(_WHOLE, value)], run)] if value else []


def stored_input_notes(saved: Saved, at: datetime) -> list[StepNote]:
    if typed_value(saved.metadata).get("source") != "input":
        return []
    run = GraphRun(input_of_checkpoint(saved, without=START).state, None)
    return input_notes(saved.address, at, saved.values.get(START), run)


def stored_state_notes(saved: Saved, at: datetime) -> list[StepNote]:
    """For a checkpoint whose steps are not on record."""
    lists = {
        listed.path[0] for listed in message_lists(input_of_checkpoint(saved).state) if listed.path
    }
    writes = [(name, value) for name, value in saved.values.items() if name in lists]
    return [_note("carried", saved.address, at, writes, None)] if writes else []


def run_notes(address: Address, at: datetime, run: GraphRun | None, dump: Dump) -> list[StepNote]:
    """A Command goes with the first thing that its run writes."""
    if run is None or run.command is None:
        return []
    command, run.command, notes = run.command, None, []
    update = command.update
    if isinstance(update, list | tuple) and all(_is_pair(each) for each in update):
        update = [{key: value} for key, value in update]
    given: Mapping[InputKind, Any] = {"input": update, "resume": command.resume}
    for kind, value in given.items():
        with contained():
            if value is not None:
                note = _note(kind, address, at, [(_WHOLE, dump(value))], run)
                # A node can ask again, and get the same answer, at one checkpoint.
                note.key = input_key(kind, note.key, at.isoformat())
                notes.append(note)
    return notes


def exit_notes(address: Address, at: datetime, run: GraphRun | None, dump: Dump) -> list[StepNote]:
    """With `durability="exit"`, a saver learns only the last state."""
    with contained():
        state = run.at_exit() if run and run.at_exit else {}
        names = dict.fromkeys(listed.path[0] for listed in message_lists(state) if listed.path)
        if names:
            value = dump({name: state[name] for name in names})
            note = _note("carried", address, at, [(_WHOLE, value)], run)
            note.node_input = NodeInput(state)
            return [note]
    return []


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str)


def _note(
    kind: InputKind,
    address: Address,
    at: datetime,
    writes: list[tuple[str, Typed]],
    run: GraphRun | None,
) -> StepNote:
    author = author_of(address, run)
    node = Node(
        None,
        "",
        checkpoint_ns=address.ns or None,
        checkpoint_id=as_uuid(address.id),
        agent=author.agent,
        tool_call_id=author.tool_call_id,
    )
    key = input_key(kind, address.ns, address.id)
    return StepNote(key, kind, node, "completed", at, at, writes, node_input=input_of_run(run))
