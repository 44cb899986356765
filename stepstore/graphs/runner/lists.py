"""Keeps a state's lists between activities and between runs, so that each revives only what is new.

A list is lent to one of them at a time, and only if its stored bytes begin with those it came from.
"""

import threading
from collections.abc import Callable, Hashable
from operator import is_
from typing import Any

from cachetools import TTLCache

from stepstore._util.message_memo import comparable_copy, is_message
from stepstore.values.plain import FIELDS_FORMAT, Typed

_MOST_BYTES = 256 * 1024 * 1024
_BYTES_FOR_AN_ITEM = 1500
# After a longer pause, reviving the whole list is a small part of the step.
_SECONDS = 30
_SHORT, _MEDIUM, _LONG = 0x90, 0xDC, 0xDD
"""The first byte of a list in msgpack. A short one has its length in the low four bits."""

Load = Callable[[Typed], Any]


class RevivedList:
    """Messages or plain data, with a copy of their fields that shows any change quickly."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.is_comparable = True
        self._only_messages = True
        self._packed = memoryview(b"")
        self._fields: list[Any] = []
        self._copies: list[Any] = []

    @property
    def size(self) -> int:
        return 2 * len(self._packed) + _BYTES_FOR_AN_ITEM * len(self.items)

    def is_unchanged(self, value: list[Any]) -> bool:
        """Whether a copy of `items` still holds what was stored. False is no proof of a change."""
        try:
            return self.is_comparable and value == self.items and self._fields == self._copies
        except (
            Exception
        ):  # A node has put something there that has no one answer, such as an array.
            return False

    def begins(self, data: bytes, start: int, length: int) -> bool:
        is_start = length >= len(self.items) and data.startswith(self._packed, start)
        return is_start and self.is_unchanged(self.items)

    def extend(self, data: bytes, start: int, length: int, load: Load) -> None:
        header = _header_of(length - len(self.items))
        new = load((FIELDS_FORMAT, header + memoryview(data)[start + len(self._packed) :]))
        self.items += new
        self._only_messages &= all(map(is_message, new))
        self._packed = memoryview(data)[start:]
        fields = [[vars(each), each.model_extra] if is_message(each) else each for each in new]
        self._fields += fields
        try:
            self._copies += comparable_copy(fields)
        except (TypeError, RecursionError):
            self.is_comparable = False

    def dump_longer(self, value: Any, dump: Callable[[Any], Typed]) -> Typed | None:
        """Serialize only what a list has after these messages. None unless it begins with them."""
        count = len(self.items)
        # Equal is not enough: a list of plain data may have had a 1 replaced by True.
        if not (self._only_messages and type(value) is list and all(map(is_, value, self.items))):
            return None
        if not self.is_unchanged(value[:count]):
            return None
        kind, rest = dump(value[count:])
        if kind != FIELDS_FORMAT or not (header := _header(rest)):
            return None
        return kind, b"".join([_header_of(len(value)), self._packed, memoryview(rest)[header[0] :]])


class RevivedLists:
    def __init__(self) -> None:
        self._idle: TTLCache[Hashable, RevivedList] = TTLCache(
            _MOST_BYTES, _SECONDS, getsizeof=lambda each: each.size
        )
        self._lock = threading.Lock()

    def borrow(self, key: Hashable, typed: Typed, load: Load) -> RevivedList | None:
        """None if the value is no list."""
        kind, data = typed
        if kind != FIELDS_FORMAT or not (header := _header(data)):
            return None
        with self._lock:
            found = self._idle.pop(key, None)
        if not (found and found.begins(data, *header)):
            found = RevivedList()
        found.extend(data, *header, load)
        return found

    def give_back(self, key: Hashable, revived: RevivedList) -> None:
        if revived.size <= _MOST_BYTES:
            with self._lock:
                self._idle[key] = revived


def _header_of(length: int) -> bytes:
    if length < 16:
        return bytes([_SHORT | length])
    first, size = (_MEDIUM, 2) if length < 2**16 else (_LONG, 4)
    return bytes([first]) + length.to_bytes(size)


def _header(data: bytes) -> tuple[int, int] | None:
    """Where a list's items start, and how many they are."""
    if data[0] & 0xF0 == _SHORT:
        return 1, data[0] & 0x0F
    start = {_MEDIUM: 3, _LONG: 5}.get(data[0])
    return (start, int.from_bytes(data[1:start])) if start else None
