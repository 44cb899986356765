"""Remembers what a function made of a LangChain message, for as long as the message is unchanged.

A graph hands over all its messages at every step. Comparing one with a copy of its fields is some
twenty times quicker than printing or serializing it again.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def is_message(value: object) -> bool:
    """Only LangChain's own classes, since a subclass may have state outside its fields."""
    is_theirs = type(value).__module__.startswith("langchain_core.messages.")
    return is_theirs and hasattr(value, "__pydantic_extra__")


class MessageMemo(Generic[T]):
    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, object, T]] = {}

    def get(self, make: Callable[[Any], T], value: Any) -> T:
        """What `make` gives for a value, which need not be a message."""
        entry = self._entries.get(id(value))
        if entry and entry[1] == value.__dict__ and not value.__pydantic_extra__:
            return entry[2]
        made = make(value)
        if is_message(value) and not value.__pydantic_extra__:
            try:
                fields = comparable_copy(value.__dict__)
            except (TypeError, RecursionError):
                return made
            alive = weakref.ref(value, partial(self._entries.pop, id(value)))
            self._entries[id(value)] = alive, fields, made
        return made


def comparable_copy(value: Any) -> Any:
    """A copy of plain data that shares its strings. Raises TypeError for anything else."""
    kind = type(value)
    if kind is dict:
        return {key: comparable_copy(item) for key, item in value.items()}
    if kind is list:
        return [comparable_copy(item) for item in value]
    if kind not in _IMMUTABLE:
        raise TypeError("It could change without that showing.")
    return value
