"""Keeps a state's lists between activities and between runs, so that each revives only what is new.

A list is lent to one of them at a time, and only if its stored bytes begin with those it came from.
"""

import threading
from collections.abc import Callable, Hashable
from operator import is_
from typing import Any

from cachetools import TTLCache

from stepstore._util.message_memo import Snapshot, is_message
from stepstore.values.plain import FIELDS_FORMAT, Typed

_MOST_BYTES = 256 * 1024 * 1024
_BYTES_FOR_AN_ITEM = 1500
# After a longer pause, reviving the whole list is a small part of the step.
_SECONDS = 30
_SHORT, _MEDIUM, _LONG = 0x90, 0xDC, 0xDD
"""The first byte of a list in msgpack. A short one has its length in the low four bits."""

Load = Callable[[Typed], Any]


class RevivedList:
    """Messages or plain data, with a snapshot of their fields that shows any change quickly."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self._packed = memoryview(b"")
        self._snapshot: Snapshot | None = Snapshot()
        """None if the items hold other objects."""

    @property
    def size(self) -> int:
        return 2 * len(self._packed) + _BYTES_FOR_AN_ITEM * len(self.items)

    def is_unchanged(self, value: list[Any]) -> bool:
        """Whether a copy of `items` still holds what was stored. False is no proof of a change."""
        is_same = len(value) == len(self.items) and all(map(is_, value, self.items))
        return is_same and self._is_intact()

    def _is_intact(self) -> bool:
        return self._snapshot is not None and self._snapshot.is_unchanged()

    def begins(self, data: bytes, start: int, length: int) -> bool:
        is_start = length >= len(self.items) and data.startswith(self._packed, start)
        return is_start and self._is_intact()

    def extend(self, data: bytes, start: int, length: int, load: Load) -> None:
        header = _header_of(length - len(self.items))
        new = load((FIELDS_FORMAT, header + memoryview(data)[start + len(self._packed) :]))
        self.items += new
        self._packed = memoryview(data)[start:]
        if not self._snapshot:
            return
        try:
            for item in new:
                for part in (vars(item), item.model_extra) if is_message(item) else (item,):
                    self._snapshot.add(part)
        except (TypeError, RecursionError):
            self._snapshot = None

    def dump_longer(self, value: Any, dump: Callable[[Any], Typed]) -> Typed | None:
        """Serialize only what a list has after these items. None unless it begins with them."""
        count = len(self.items)
        if type(value) is not list or not self.is_unchanged(value[:count]):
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
