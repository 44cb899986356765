"""The copy of a value that goes into a jsonb column."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepstore._util.json_text import as_text
from stepstore._util.text import sql_safe, to_bytes

LONGEST_STRING = 16 * 1024
PREVIEW = 1024
LARGEST_COPY = 256 * 1024
DEEPEST = 64
_CUT = "\N{HORIZONTAL ELLIPSIS}"


@dataclass(slots=True)
class Copy:
    value: Any = None
    complete: bool = True
    """It equals the original."""
    exact: bool = True
    """It also comes back from jsonb with the same types."""


def copy_for_sql(value: Any) -> Copy:
    copy = Copy()
    room = LARGEST_COPY

    def changed(replacement: Any) -> Any:
        copy.complete = copy.exact = False
        return replacement

    def string(text: str) -> str:
        nonlocal room
        # A character takes up to four bytes.
        if len(text) > LONGEST_STRING // 4 and (
            len(text) > LONGEST_STRING or len(to_bytes(text)) > LONGEST_STRING
        ):
            text = changed(text[:PREVIEW] + _CUT)
        room -= len(text)
        cleaned = sql_safe(text)
        return text if cleaned == text else str(changed(cleaned))

    def walk(item: Any, depth: int) -> Any:
        nonlocal room
        room -= 8
        if isinstance(item, str):
            return string(item)
        if item is None or isinstance(item, int):
            return item
        if isinstance(item, float):
            if not math.isfinite(item):
                return changed({"nan": "NaN", "inf": "Infinity"}.get(str(item), "-Infinity"))
            # jsonb writes 1e20 as an integer, and has no negative zero.
            copy.exact = copy.exact and abs(item) < 1e16 and str(item) != "-0.0"
            return item
        if depth == DEEPEST:
            return changed(_CUT)
        if isinstance(item, Mapping):
            fields: dict[str, Any] = {}
            for key, child in item.items():
                if room < 0:
                    return changed({**fields, _CUT: _CUT})
                name = key if isinstance(key, str) else changed(as_text(key))
                fields[string(name)] = walk(child, depth + 1)
            return fields
        if isinstance(item, list | tuple):
            items: list[Any] = []
            for child in item:
                if room < 0:
                    return changed([*items, _CUT])
                items.append(walk(child, depth + 1))
            return items
        return changed(string(as_text(item)))

    copy.value = walk(value, 0)
    return copy
