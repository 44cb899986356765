"""Reads a response alike, whether it is a client's object or the JSON that it becomes."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from stepstore._util.states import fields_of


def dict_of(value: Any) -> Mapping[str, Any]:
    """The fields of a dict, a Pydantic model or a dataclass. Anything else has none."""
    return fields if isinstance(fields := fields_of(value), dict) else {}


def values_at(value: Any, paths: str) -> Iterator[Any]:
    """Those that are set, of paths like `a.b c`. A path through a list goes through each item."""
    fields = dict_of(value)
    for first, rest in _split(paths):
        if (found := fields.get(first)) is None:
            continue
        if not rest:
            yield found
            continue
        for item in found if isinstance(found, list) else [found]:
            yield from values_at(item, rest)


def first_at(value: Any, paths: str) -> Any:
    return next(values_at(value, paths), None)


def items_at(value: Any, paths: str) -> Iterator[Any]:
    for found in values_at(value, paths):
        yield from found if isinstance(found, list) else [found]


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**40


def count_at(value: Any, paths: str) -> int:
    return max(filter(is_count, values_at(value, paths)), default=0)


@cache
def _split(paths: str) -> list[tuple[str, str]]:
    return [path.partition(".")[::2] for path in paths.split()]
