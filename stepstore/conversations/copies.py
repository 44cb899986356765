"""Gives the rows of a step's messages the content that SQL may see."""

import re
from collections.abc import Sequence
from typing import Any

from stepstore._util.sql_copy import copy_for_sql
from stepstore._util.text import sql_safe
from stepstore.conversations.forms import Parsed, Path, read, state_key, takes_shorthand, value_at
from stepstore.conversations.listing import NewMessage, calls_by_place
from stepstore.conversations.records import ToolCall
from stepstore.conversations.rows import MessageRow

_MOST_TEXT = 16 * 1024 * 1024
"""Characters for one step, so that its statement stays far below the limit of a jsonb value."""
_PLAIN_KEY = re.compile(r"(?!null$)[a-z_\d]+")


def fill(
    rows: Sequence[MessageRow], found: Sequence[NewMessage], shown: Sequence[Any]
) -> list[Any]:
    """`shown` has what `redact` made of each item, or None. Returns all that search may see."""
    searched, room = [], _MOST_TEXT
    for row, new, item in zip(rows, found, shown, strict=False):
        is_exact = item is new.item
        parts = [] if is_exact else read(item, shorthand=takes_shorthand(new.path))
        if not (is_exact or new.part < len(parts)):
            continue
        message = new.message if is_exact else parts[new.part]
        searched.append(searchable(message))
        text = copy_for_sql(message.text).value
        if (room := room - len(text)) > 0:
            row.text, row.text_complete = text, text == new.message.text
        row.state_key = _cut(state_key(new.path))
        row.message_id, row.name = _cut(message.id), _cut(message.name)
        row.tool_call_id = _cut(message.tool_call_id)
        calls = calls_by_place(message)
        for tool in row.tools:
            if call := calls.get(tool.place):
                tool.tool_call_id, tool.name = _cut(call.id), _cut(call.name)
                tool.arguments = copy_for_sql(call.arguments).value
    return searched


def point_at(
    rows: Sequence[MessageRow], found: Sequence[NewMessage], paths: Sequence[Path], delta: Any
) -> None:
    """Where the step's own copy has an item exactly, reading the message needs no blob."""
    for row, new, path in zip(rows, found, paths, strict=False):
        if value_at(delta, path) == new.item:
            row.copy_path = _array(path)
            if row.text_complete and row.text == value_at(new.item, ("content",)):
                row.text = None  # The view reads it from there.


def clear(rows: Sequence[MessageRow]) -> None:
    for row in rows:
        row.state_key = "messages" if row.state_key == "messages" else None
        row.copy_path = row.text = row.message_id = row.name = row.tool_call_id = None
        row.text_complete = None
        for tool in row.tools:
            tool.tool_call_id = tool.name = tool.arguments = None


def searchable(message: Parsed) -> list[Any]:
    events = [*message.calls.values(), *message.provider_events]
    tools = [[e.name, e.arguments] if isinstance(e, ToolCall) else e.output for e in events]
    return [*message.texts.values(), *tools]


def _cut(text: str | None) -> str | None:
    return text and str(copy_for_sql(text).value)


def _array(path: Path) -> str:
    """As Postgres writes a text[]."""
    keys = (sql_safe(str(key)).replace("\\", "\\\\").replace('"', '\\"') for key in path)
    return "{" + ",".join(key if _PLAIN_KEY.fullmatch(key) else f'"{key}"' for key in keys) + "}"
