"""Leaves out of an update's SQL copy the whole items and keys that the node's input held."""

from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any

import ormsgpack

from stepstore._util.states import equal, fields_of
from stepstore.conversations.forms import Path
from stepstore.conversations.node_input import Selection

_LONGEST_SMALL = 256
_MOST_ALIKE = 8


def leave_out(update: Any, state: Any, selection: Selection, *, keep_small: bool = False) -> Any:
    """With `keep_small`, small values stay even if they are old, since `redact` may go by them."""
    lists = {listed.path: new for listed, new in selection if not listed.alone}
    # Keep the containers above each new message, because its row points at it by path.
    ways = {
        listed.path[:length]
        for listed, new in selection
        for length in range(len(listed.path) + 1 if new else 0)
    }
    alone = {listed.path for listed, _ in selection if listed.alone}

    def is_kept(value: Any) -> bool:
        return keep_small and _is_small(value, 2)

    def reduced(value: Any, before: Any, path: Path) -> Any:
        before = fields_of(before)
        if path in lists:
            return [value[index] for index in lists[path]]
        if path in alone or len(path) > 8 or (path not in ways and is_kept(value)):
            return value
        if isinstance(value, list) and path in ways:
            return [reduced(item, None, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return _changes(value, before)
        before = before if isinstance(before, Mapping) else {}
        return {
            key: reduced(item, before.get(key), (*path, key))
            for key, item in value.items()
            if (*path, key) in ways
            or is_kept(item)
            or not (key in before and equal(item, before[key]))
        }

    return reduced(update, state, ())


def _changes(value: Any, before: Any, levels: int = 8) -> Any:
    """What is new in a value. A dict keeps its small fields, which say which one it is."""
    before = fields_of(before)
    if levels and isinstance(value, list) and isinstance(before, list | tuple | set | deque):
        return [
            item if _is_small(item, 2) else _changes(item, old, levels - 1)
            for item, old in _new_items(value, list(before))
        ]
    if levels and isinstance(value, dict) and isinstance(before, Mapping):
        return {
            key: item if is_small else _changes(item, before.get(key), levels - 1)
            for key, item in value.items()
            if (is_small := _is_small(item, 2)) or not equal(item, before.get(key))
        }
    return value


def _new_items(items: list[Any], before: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Those that a list did not hold, each with its earlier version or None.

    The list may have been sorted, trimmed or prepended to.
    """
    start = sum(takewhile(bool, map(equal, items, before)))
    places: Sequence[int] = range(start, len(items))
    moved: dict[Hashable, list[Any]] = {}
    # A short update is added by a reducer, and must not cost a look at the whole list.
    if len(items) > 1 and start < len(before) <= 4 * len(items):
        new, old = _by_bytes(items, start), _by_bytes(before, start)
        places = _only_in(new, old)
        for place in _only_in(old, new) if places else ():
            moved.setdefault(_mark(before[place]), []).append(before[place])
    for place in places:
        item = items[place]
        alike = moved.get(_mark(item), [])[:_MOST_ALIKE] if moved else []
        if not alike:
            yield item, before[place] if place < len(before) <= len(items) else None
        elif not any(equal(item, each) for each in alike):
            yield item, alike[0]


def _by_bytes(items: Sequence[Any], start: int) -> dict[object, list[int]]:
    """The places of the items from `start` on. Packing matches plain data far faster than `equal`."""
    places: dict[object, list[int]] = {}
    for place in range(start, len(items)):
        try:
            key: object = ormsgpack.packb(items[place])
        except TypeError:
            key = object()
        places.setdefault(key, []).append(place)
    return places


def _only_in(these: Mapping[object, list[int]], others: Collection[object]) -> list[int]:
    return sorted(place for key, places in these.items() if key not in others for place in places)


def _mark(item: Any, levels: int = 4) -> Hashable:
    """What an item is looked up by: its longest text if that is long, or else its first values."""
    item = fields_of(item)
    if isinstance(item, str | int | float):
        return item
    if not (levels and isinstance(item, Mapping | list | tuple)):
        return None
    values = list(islice(item.values() if isinstance(item, Mapping) else item, 16))
    longest = max((each for each in values if isinstance(each, str)), key=len, default="")
    if len(longest) > _LONGEST_SMALL:
        return longest
    return frozenset(_mark(each, levels - 1) for each in values)


def _is_small(value: Any, levels: int) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return levels > 0 and len(value) <= 32 and all(_is_small(i, levels - 1) for i in items)
    return not isinstance(value, str | bytes) or len(value) <= _LONGEST_SMALL
