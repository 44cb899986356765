"""How a row of `_attempt` lists its new messages, in two parallel arrays.

There is an entry for each message, so keys are one letter and usual values are left out.

`messages` has no content:
    r   the role
    p   its fingerprint: a keyed digest of its role, text and tool calls
    i   a keyed digest of its id
    l   where it is in the exact value; see `locate`
    c   a keyed digest of each tool call's id
    o   that of the call which it answers
    e   set if it is a tool's error
    k   set if it was only seen in a state: how many with its fingerprint were on record by then

`message_copies` is part of the SQL copy, and points into `delta`:
    a   the message's path in `delta`, unless that is {messages,0}
    m   the message itself, where `delta` lacks it. It is null if SQL may not see it.
    t   the paths of its text, unless that is {content}
    c   the paths of its tool calls, unless they are the items of `tool_calls`
    f   its `id`, `name` and `tool_call_id`, where its own keys do not give them
    x   set if the copy is not the exact message: true if its text differs, and otherwise false
    w   for search, the words of what was cut; of a tool's result, only the codes
"""

import json
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepstore._util.text import sql_safe, to_bytes
from stepstore.history_sink.messages.approvals import with_edited_calls
from stepstore.history_sink.messages.forms import Parsed, Path, read, takes_shorthand, value_at
from stepstore.history_sink.messages.held import Selection
from stepstore.history_sink.messages.redaction import Redacted
from stepstore.history_sink.messages.search_words import Vocabulary, codes_in
from stepstore.history_sink.rows import AttemptRow
from stepstore.history_sink.sql_copy import copy_for_sql
from stepstore.storage_driver.records import Scope

Entry = dict[str, Any]

_USUAL_PLACE = "0.0.0"
_MOST_INLINE = 4 * 1024 * 1024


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


def list_messages(
    row: AttemptRow, session: Scope, value: Any, selection: Selection
) -> list[NewMessage]:
    """Set the row's `messages` to the selected ones of a value."""
    found = new_messages(selection)
    row.messages = _entries(found, value, session) or None
    return found


def fingerprint(session: Scope, message: Parsed) -> str:
    return _digest(session, message.gist())


def id_digest(session: Scope, message: Parsed) -> str | None:
    return message.id and _digest(session, f"{message.role}\0{message.id}")


def _entries(found: Sequence[NewMessage], value: Any, session: Scope) -> list[Entry]:
    entries, answered = [], Counter[str]()
    for new in found:
        message = new.message
        if message.role != "tool":
            answered.clear()
        called = Counter[str]()
        place = ".".join(map(str, [*_ranks(value, new.path), new.part]))
        # Gemini's calls may have no id, and are then answered by name.
        answers = message.role == "tool" and (message.tool_call_id or message.name)
        entry = {
            "r": message.role,
            "p": fingerprint(session, message),
            "i": id_digest(session, message),
            "l": place != _USUAL_PLACE and place,
            "c": [_call_digest(session, c.id or c.name, called) for c in message.calls.values()],
            "o": answers and _call_digest(session, answers, answered),
            "e": message.failed,
        }
        entries.append({key: item for key, item in entry.items() if item})
    return entries


def _call_digest(session: Scope, id: str, earlier: Counter[str]) -> str:
    """Parallel calls may share an id or a name, and are then answered in their order."""
    earlier[id] += 1
    return _digest(session, id if earlier[id] == 1 else f"{id}\0{earlier[id]}")


def locate(value: Any, place: str | None) -> NewMessage:
    """The message that an entry's `l` names."""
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


def copies_of(found: Sequence[NewMessage], redacted: Redacted | None, delta: Any) -> list[Entry]:
    copies, room, vocabulary = [], _MOST_INLINE, Vocabulary()
    for new in found:
        path = new.path
        item = redacted.item(new.item, path) if redacted else new.item
        delta_item = value_at(delta, path)
        copy: Entry = {}
        copied = item if delta_item == item else copy_for_sql(item).value
        if delta_item is None or delta_item != copied:
            room -= len(json.dumps(copied))
            copy["m"] = copied = copied if room > 0 else None
        elif path != ("messages", 0):
            copy["a"] = _array(path)
        copies.append(copy | _parts(new, item, copied, path, vocabulary))
    return copies


def _parts(new: NewMessage, item: Any, copied: Any, path: Path, vocabulary: Vocabulary) -> Entry:
    message, own = new.message, copied if isinstance(copied, dict) else {}
    if copied is not new.item:
        messages = read(copied, shorthand=takes_shorthand(path))
        if new.part >= len(messages):
            return {"m": None}
        message = messages[new.part]
    parts: Entry = {}
    if list(message.texts) != ([] if own.get("content") is None else [("content",)]):
        parts["t"] = list(map(_array, message.texts))
    if list(message.calls) != [("tool_calls", index) for index in range(len(message.calls))]:
        parts["c"] = list(map(_array, message.calls))
    named = {"id": message.id, "name": message.name, "tool_call_id": message.tool_call_id}
    if fields := {key: item for key, item in named.items() if own.get(key) != item}:
        parts["f"] = fields
    if copied != new.item:
        parts["x"] = message.texts != new.message.texts
    if copied != item:
        whole = read(item, shorthand=takes_shorthand(path))[new.part]
        if words := _cut_words(whole, message, vocabulary):
            parts["w"] = words
    return parts


def _cut_words(whole: Parsed, copied: Parsed, vocabulary: Vocabulary) -> str:
    if whole.role == "tool":
        return codes_in(whole.text) if whole.texts != copied.texts else ""
    texts = [text for path, text in whole.texts.items() if copied.texts.get(path) != text]
    calls = [call.arguments for path, call in whole.calls.items() if copied.calls.get(path) != call]
    return vocabulary.add([texts, calls])


def copies_of_resume(shown: Any, delta: Any) -> list[Entry]:
    """A resume value lists no messages. Search reads its `delta`, and the words that this lacks."""
    words = Vocabulary().add(shown) if delta != shown else ""
    return [{"m": None, "w": words}] if words else []


def _digest(session: Scope, text: str) -> str:
    return b64encode(session.digest(to_bytes(text)).bytes[:6]).decode()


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


def _array(path: Path) -> str:
    """As Postgres writes a text[]."""
    keys = (sql_safe(str(key)).replace("\\", "\\\\").replace('"', '\\"') for key in path)
    plain = re.compile(r"(?!null$)[a-z_\d]+")
    return "{" + ",".join(key if plain.fullmatch(key) else f'"{key}"' for key in keys) + "}"
