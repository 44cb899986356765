"""Notes of what a graph was given, from a running graph or from a stored checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from stepstore._util.states import state_copy, with_own_last_messages
from stepstore.checkpoints.invocation import Invocation
from stepstore.checkpoints.records import Address, Saved, StepNote
from stepstore.conversations.forms import message_lists
from stepstore.conversations.node_input import NodeInput
from stepstore.conversations.rows import Author, agent_in
from stepstore.history_sink.copy_policy import contained
from stepstore.history_sink.nodes import Node, as_uuid
from stepstore.history_sink.recorder import input_key
from stepstore.sessions.records import InputKind
from stepstore.upstream.channels import RETURN, START, is_trigger
from stepstore.values.plain import Typed, typed_value

Dump = Callable[[Any], Typed]


def input_of_checkpoint(saved: Saved, *, without: str = "") -> NodeInput:
    names = (name for name in saved.values if name != without and not is_trigger(name))
    return NodeInput({name: typed_value(saved.values[name]) for name in names})


def author_of(address: Address, invocation: Invocation | None) -> Author:
    return invocation.author if invocation else Author(agent_in(address.ns))


def input_notes(
    address: Address, at: datetime, value: Typed | None, invocation: Invocation | None
) -> list[StepNote]:
    """A subgraph's input is its parent's state, of which little or nothing is new."""
    kind: InputKind = "carried" if address.ns else "input"
    return [_note(kind, address, at, [(RETURN, value)], invocation)] if value else []


def stored_input_notes(saved: Saved, at: datetime) -> list[StepNote]:
    if typed_value(saved.metadata).get("source") != "input":
        return []
    notes = input_notes(saved.address, at, saved.values.get(START), None)
    return [replace(note, node_input=input_of_checkpoint(saved, without=START)) for note in notes]


def stored_state_notes(saved: Saved, at: datetime) -> list[StepNote]:
    """For a checkpoint whose steps are not on record."""
    lists = {
        listed.path[0] for listed in message_lists(input_of_checkpoint(saved).state) if listed.path
    }
    writes = [(name, value) for name, value in saved.values.items() if name in lists]
    return [_note("carried", saved.address, at, writes, None)] if writes else []


def command_notes(
    address: Address, at: datetime, invocation: Invocation, dump: Dump
) -> list[StepNote]:
    """The Command that a graph was called with goes with the first thing that the graph writes."""
    if invocation.command is None:
        return []
    command, invocation.command, notes = invocation.command, None, []
    update = command.update
    if isinstance(update, list | tuple) and all(_is_pair(each) for each in update):
        update = [{key: value} for key, value in update]
    given: Mapping[InputKind, Any] = {"input": update, "resume": command.resume}
    for kind, value in given.items():
        with contained():
            if value is not None:
                note = _note(kind, address, at, [(RETURN, dump(value))], invocation)
                # A node can ask again, and get the same answer, at one checkpoint.
                note.key = input_key(kind, note.key, at.isoformat())
                notes.append(note)
    return notes


def exit_notes(
    address: Address, at: datetime, invocation: Invocation, dump: Dump
) -> list[StepNote]:
    """With `durability="exit"`, a saver learns only the last state."""
    with contained():
        state = with_own_last_messages(state_copy(invocation.loop.state()))
        names = dict.fromkeys(listed.path[0] for listed in message_lists(state) if listed.path)
        if names:
            value = dump({name: state[name] for name in names})
            note = _note("carried", address, at, [(RETURN, value)], invocation)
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
    invocation: Invocation | None,
) -> StepNote:
    author = author_of(address, invocation)
    node = Node(
        None,
        "",
        checkpoint_ns=address.ns or None,
        checkpoint_id=as_uuid(address.id),
        agent=author.agent,
        tool_call_id=author.tool_call_id,
    )
    key = input_key(kind, address.ns, address.id)
    return StepNote(
        key,
        kind,
        node,
        "completed",
        at,
        at,
        writes,
        node_input=invocation.node_input if invocation else NodeInput(),
    )
