"""Tells what is new in a node's update from what its input already held."""

from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from typing import Any, Self

import ormsgpack

from stepstore.history_sink.messages.forms import (
    MessageList,
    Path,
    fields_of,
    id_of,
    message_lists,
    read,
)
from stepstore.history_sink.sql_copy import changed_text

Selection = Sequence[tuple[MessageList, Sequence[int]]]
"""Each list of messages in a value, with the indexes of its new items."""

_OVERWRITE = "__overwrite__"
_LONGEST_SMALL = 256
_MOST_ALIKE = 8


@dataclass(frozen=True)
class Held:
    """The state that a node was given, as live objects or as plain data."""

    state: Any = None
    appended: Collection[str] | None = None
    """The keys whose reducer adds an update to what is there. None where that is unknown."""
    lists_messages: bool = True
    """False for a tool of another agent plugin, whose result is read from the model's next input."""

    @classmethod
    def copy_of(cls, state: Any, appended: Collection[str] | None = None) -> Self:
        """For a node that is yet to run, and may change its lists and dicts in place."""
        return cls(_outer_copy(fields_of(state), 3), appended)

    @cached_property
    def _lists(self) -> list[MessageList]:
        return message_lists(self.state)

    def select(self, update: Any, *, is_input: bool = False) -> Selection:
        selection = []
        for listed in message_lists(update) if self.lists_messages else ():
            new, last = list(self._new_indexes(listed)), len(listed.items) - 1
            if is_input and last not in new[-1:] and self._asks_again(listed):
                new.append(last)
            selection.append((listed, new))
        return _once_across_keys(selection)

    def _asks_again(self, listed: MessageList) -> bool:
        """A user may repeat their words. Only a state that is handed back ends with old ones."""
        last = listed.read(len(listed.items) - 1)
        if not last or last[-1].role != "user" or last[-1].id:
            return False
        ends = (held.items[-1] for held in self._lists)
        return len(listed.items) == 1 or not any(_same(listed.items[-1], end) for end in ends)

    def _new_indexes(self, listed: MessageList) -> Sequence[int]:
        items, key = listed.items, _key_of(listed.path)
        own = [held for held in self._lists if _key_of(held.path) == key and key is not None]
        before = own[0].items if own else ()
        appends = None if self.appended is None else key in self.appended
        if listed.path[-1:] in ((_OVERWRITE,), ("value",)):
            appends = False
        if 0 < len(before) < len(items) and all(map(_same, items, before)):
            return range(len(before), len(items))
        if appends is None:
            appends = not any(_runs_on(items, held.items) for held in self._lists)
        # A message with no id can be said twice. It is old only where it is not being added.
        by_content = not appends and (len(items) > 1 or bool(own))
        new: Sequence[int] = range(len(items))
        for held in sorted(self._lists, key=lambda held: _key_of(held.path) != key):
            new = list(_unmatched(listed, new, held, by_content)) if new else new
        return new

    def leave_out(self, update: Any, selection: Selection, *, keep_small: bool = False) -> Any:
        """The update without what the state held. `redact` may go by its flags, so it keeps those."""
        lists = {listed.path: new for listed, new in selection if not listed.alone}
        # The way to each new message stays as it is, so that its path holds.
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
                # `redact` might not know a secret by the part of it that has changed.
                return _changes(value, before, cuts_text=not keep_small)
            before = before if isinstance(before, Mapping) else {}
            return {
                key: reduced(item, before.get(key), (*path, key))
                for key, item in value.items()
                if (*path, key) in ways
                or is_kept(item)
                or not (key in before and equal(item, before[key]))
            }

        return reduced(update, self.state, ())


def _once_across_keys(selection: Selection) -> Selection:
    """A node may put one message under several keys, such as `messages` and `last_reply`."""
    if len({_key_of(listed.path) for listed, new in selection if new}) < 2:
        return selection
    first_keys: dict[tuple[str | None, str], Any] = {}

    def is_first(listed: MessageList, index: int) -> bool:
        key = _key_of(listed.path)
        return bool(first_keys.setdefault(_identity(listed.items[index]), key) == key)

    return [(listed, [i for i in new if is_first(listed, i)]) for listed, new in selection]


def equal(plain: Any, live: Any, depth: int = 0) -> bool:
    """Whether some plain data is what a value would be stored as."""
    live = fields_of(live)
    try:
        if plain is live or plain == live:
            return True
    except Exception:  # Such as an array, which has no one answer.
        return False
    if depth == 16:
        return False
    if isinstance(plain, dict) and isinstance(live, Mapping):
        return plain.keys() == live.keys() and all(
            equal(item, live[key], depth + 1) for key, item in plain.items()
        )
    if isinstance(plain, list) and isinstance(live, list | tuple) and len(plain) == len(live):
        return all(equal(*pair, depth + 1) for pair in zip(plain, live, strict=True))
    return False


def _changes(value: Any, before: Any, cuts_text: bool, levels: int = 8) -> Any:
    """What is new in a value. A dict keeps its small fields, which say which one it is."""
    before = fields_of(before)
    if isinstance(value, str) and isinstance(before, str) and cuts_text:
        return changed_text(value, before)
    if levels and isinstance(value, list) and isinstance(before, list | tuple | set | deque):
        return [
            item if _is_small(item, 2) else _changes(item, old, cuts_text, levels - 1)
            for item, old in _new_items(value, list(before))
        ]
    if levels and isinstance(value, dict) and isinstance(before, Mapping):
        return {
            key: item if is_small else _changes(item, before.get(key), cuts_text, levels - 1)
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


def _outer_copy(value: Any, levels: int) -> Any:
    """It does not go into a long list's items, so it costs little however much they hold."""
    if type(value) not in (list, dict) or not levels:
        return value
    if len(value) > (64 if type(value) is dict else 8):
        return value.copy()
    if type(value) is dict:
        return {key: _outer_copy(item, levels - 1) for key, item in value.items()}
    return [_outer_copy(item, levels - 1) for item in value]


def _key_of(path: Path) -> Any:
    """The state's key. An update may be a list of updates."""
    return next((part for part in path if isinstance(part, str)), None)


def _identity(item: Any) -> tuple[str | None, str]:
    parsed = read(item, shorthand=True)
    return parsed[-1].id if parsed else None, "\0".join(each.gist() for each in parsed)


def _same(item: Any, held: Any) -> bool:
    if equal(item, held):
        return True
    (item_id, gist), (held_id, held_gist) = _identity(item), _identity(held)
    return bool(gist) and gist == held_gist and (item_id == held_id or not (item_id and held_id))


def _runs_on(items: Sequence[Any], held: Sequence[Any]) -> bool:
    """Whether a list looks like the held one, perhaps trimmed and with more at its end."""
    if len(held) == 1:
        is_question = [each.role for each in read(held[0], shorthand=True)] == ["user"]
        return is_question and any(_same(item, held[0]) for item in items)
    return any(
        _same(items[index], held[-1]) and _same(items[index - 1], held[-2])
        for index in range(1, len(items))
    )


def _unmatched(
    listed: MessageList, indexes: Sequence[int], held: MessageList, by_content: bool
) -> Iterator[int]:
    """It looks only as far back as the update is long, and at the start, which trimming keeps."""
    count = len(held.items)
    start = max(0, count - 2 * len(listed.items) - 2)
    window = [*range(min(2, start)), *range(start, count)]
    if not by_content:
        ids = {id_of(listed.items[index]) for index in indexes} - {None}
        window = [place for place in window if id_of(held.items[place]) in ids] if ids else []
    if not window:
        yield from indexes
        return
    places: dict[str, list[tuple[int, str | None]]] = {}
    for place in reversed(window):
        held_id, gist = _identity(held.items[place])
        places.setdefault(gist, []).append((place, held_id))
    matched = -1
    for index in indexes:
        item_id, gist = _identity(listed.items[index])
        alike = places.get(gist, []) if gist else []
        if item_id and any(held_id == item_id for _, held_id in alike):
            continue
        while by_content and alike and alike[-1][0] <= matched:
            alike.pop()
        if by_content and alike and not (item_id and alike[-1][1]):
            matched = alike.pop()[0]
        else:
            yield index
