"""Remembers what a function made of a LangChain message, for as long as the message is unchanged.

A graph hands over all its messages at every step. Comparing one with a snapshot of its fields is
quicker than printing or serializing it again, however long its text is.
"""

import weakref
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain
from operator import is_
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def is_message(value: object) -> bool:
    """Only LangChain's own classes, since a subclass may have state outside its fields."""
    is_theirs = type(value).__module__.startswith("langchain_core.messages.")
    return is_theirs and hasattr(value, "__pydantic_extra__")


class Snapshot:
    """Tells whether any dict or list within some plain data has changed, with no loop in Python.

    It compares by identity, since `==` takes 0 for False and ignores the order of keys.
    """

    __slots__ = ("_contents", "_empty", "_filled", "_sizes")

    def __init__(self) -> None:
        self._empty: list[Collection[Any]] = []
        self._filled: list[Collection[Any]] = []
        """The lists, the dicts and live views of the dicts' values."""
        self._sizes: list[int] = []
        self._contents: list[Any] = []

    def add(self, value: Any) -> None:
        """Raises TypeError for anything but plain data."""
        kind = type(value)
        if kind is not dict and kind is not list:
            if kind not in _IMMUTABLE:
                raise TypeError("It could change without that showing.")
        elif not value:
            self._empty.append(value)
        else:
            items = value.values() if kind is dict else value
            for part in (value, items) if kind is dict else (value,):
                self._filled.append(part)
                self._sizes.append(len(part))
                self._contents += part
            for item in items:
                if type(item) not in _IMMUTABLE:
                    self.add(item)

    def is_unchanged(self) -> bool:
        return (
            not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and all(map(is_, chain.from_iterable(self._filled), self._contents))
        )


class MessageMemo(Generic[T]):
    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, object, Snapshot, T]] = {}

    def get(self, make: Callable[[Any], T], value: Any) -> T:
        """What `make` gives for a value, which need not be a message."""
        if entry := self._entries.get(id(value)):
            _, fields, snapshot, made = entry
            if (
                fields is value.__dict__
                and snapshot.is_unchanged()
                and not value.__pydantic_extra__
            ):
                return made
        made = make(value)
        if is_message(value) and not value.__pydantic_extra__:
            snapshot = Snapshot()
            try:
                snapshot.add(value.__dict__)
            except (TypeError, RecursionError):
                return made
            alive = weakref.ref(value, partial(self._entries.pop, id(value)))
            self._entries[id(value)] = alive, value.__dict__, snapshot, made
        return made
