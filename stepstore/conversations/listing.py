"""Makes the rows of a step's new messages, and finds each again in the step's exact value."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepstore._util.json_text import to_json
from stepstore._util.states import equal
from stepstore._util.text import to_bytes
from stepstore.conversations.approvals import with_edited_calls
from stepstore.conversations.forms import Parsed, Path, read, state_key, takes_shorthand
from stepstore.conversations.node_input import NodeInput, Selection
from stepstore.conversations.records import ToolCall
from stepstore.conversations.rows import MentionKind, MessageRow, StepRow, ToolRow
from stepstore.storage_driver.records import Scope

_USUAL_PLACE = "0.0.0"


@dataclass(frozen=True, slots=True)
class NewMessage:
    message: Parsed
    item: Any
    """What it was read from, and `part` says which of that item's messages it is."""
    part: int
    path: Path
    reduced_path: Path
    """Its path once the old messages are left out."""


def new_messages(selection: Selection) -> list[NewMessage]:
    return [
        NewMessage(message, listed.items[index], part, listed.path_of(index), listed.path_of(rank))
        for listed, indexes in selection
        for rank, index in enumerate(indexes)
        for part, message in enumerate(listed.read(index))
    ]


def rows_of(
    step: StepRow, session: Scope, value: Any, found: Sequence[NewMessage], node_input: NodeInput
) -> list[MessageRow]:
    """With no content. `copies.fill` adds what SQL may see."""
    rows = []
    for number, (new, answered) in enumerate(zip(found, _answered(found, node_input), strict=True)):
        row = mention(step, session, number, "said", new.message)
        place = ".".join(map(str, [*_ranks(value, new.path), new.part]))
        row.place = None if place == _USUAL_PLACE else place
        # Any other key may be content.
        row.state_key = "messages" if state_key(new.path) == "messages" else None
        row.tools = tool_rows(session, new.message, answered)
        if earlier := node_input.with_id(new.message.id):
            row.earlier = fingerprint(session, earlier.message), earlier.equals_after
            blocks = new.message.other_blocks
            if row.fingerprint == row.earlier[0] and not equal(
                blocks, earlier.message.other_blocks
            ):
                # A fingerprint leaves out such blocks as images, but an edit needs one of its own.
                row.fingerprint = digest(session, f"{row.fingerprint}\0{to_json(blocks)}")
        rows.append(row)
    for each in node_input.withdrawn(value, {new.path for new in found}):
        rows.append(row := mention(step, session, len(rows), "withdrawn", each.message))
        row.earlier = row.fingerprint, each.equals_after
    return rows


def mention(
    step: StepRow, session: Scope, number: int, kind: MentionKind, message: Parsed
) -> MessageRow:
    id, author = id_digest(session, message), step.author
    return MessageRow(
        number,
        kind,
        message.role,
        fingerprint(session, message),
        id,
        identity=id or digest(session, f"{step.run}\0{step.key}\0{number}"),
        agent=author.agent,
        parent_call=digest(session, author.tool_call_id) if author.tool_call_id else None,
        in_task=author.is_task,
    )


def tool_rows(session: Scope, message: Parsed, answered: str | None) -> list[ToolRow]:
    """Its calls, its own result and its provider's events. `calls_by_place` has the same order."""
    rows: list[ToolRow] = []
    for call in message.calls.values():
        rows.append(ToolRow(len(rows), "call", digest(session, call.id or call.name)))
    if answered:
        rows.append(ToolRow(len(rows), "result", digest(session, answered), message.failed))
    for place, event in enumerate(message.provider_events, len(message.calls) + 1):
        name = digest(session, event.id or event.name or "")
        if isinstance(event, ToolCall):
            rows.append(ToolRow(place, "call", name))
        else:
            rows.append(ToolRow(place, "result", name, event.failed))
    return rows


def calls_by_place(message: Parsed) -> dict[int, ToolCall]:
    events = enumerate([*message.calls.values(), None, *message.provider_events])
    return {place: event for place, event in events if isinstance(event, ToolCall)}


def _answered(found: Sequence[NewMessage], node_input: NodeInput) -> Iterator[str | None]:
    """For each result, the id of its call. Without one, its tool's name, or else the next call's."""
    waiting: list[str] = []

    def take(message: Parsed) -> str | None:
        if message.role != "tool" or message.provider_events:
            waiting[:] = [call.name for call in message.calls.values() if not call.id]
            return None
        name = message.tool_call_id or message.name or next(iter(waiting), None)
        if name in waiting:
            waiting.remove(name)
        return name

    if found and found[0].message.role == "tool" and not found[0].message.tool_call_id:
        for earlier in node_input.last_turn(state_key(found[0].path)):
            take(earlier)
    return (take(new.message) for new in found)


def fingerprint(session: Scope, message: Parsed) -> int:
    return digest(session, message.gist())


def id_digest(session: Scope, message: Parsed) -> int | None:
    return digest(session, f"{message.role}\0{message.id}") if message.id else None


def digest(session: Scope, text: str) -> int:
    return int.from_bytes(session.digest(to_bytes(text)).bytes[:6])


def locate(value: Any, place: str | None) -> NewMessage:
    """The message at a row's `place`."""
    *ranks, part = map(int, (place or _USUAL_PLACE).split("."))
    path: Path = ()
    value = with_edited_calls(value)
    for rank in ranks:
        path += (_sorted_keys(value)[rank] if isinstance(value, Mapping) else rank,)
        value = value[path[-1]]
    return NewMessage(read(value, shorthand=takes_shorthand(path))[part], value, part, path, path)


def part_of(item: Any, place: str | None) -> NewMessage:
    """The same, from the item itself."""
    part = int((place or _USUAL_PLACE).rpartition(".")[2])
    return NewMessage(read(item, shorthand=True)[part], item, part, (), ())


def _sorted_keys(value: Mapping[Any, Any]) -> list[Any]:
    return sorted(value, key=lambda key: (key != "messages", str(key)))


def _ranks(value: Any, path: Path) -> Iterator[int]:
    """A key may be content, and jsonb reorders them. So a key is named by its sorted place."""
    for key in path:
        if isinstance(value, Mapping):
            yield 0 if key == "messages" else _sorted_keys(value).index(key)
        else:
            yield key
        value = value[key]
