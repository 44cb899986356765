"""Looks into a graph's state, whose values may be plain data or live objects."""

import dataclasses
from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any

_LAST_MESSAGES = 4


def fields_of(value: Any) -> Any:
    """A dataclass or a Pydantic model as the dict of its fields, and anything else as it is."""
    if type(value) is dict or isinstance(value, str | list | tuple | Mapping):
        return value
    if hasattr(type(value), "__dataclass_fields__"):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if not hasattr(type(value), "__pydantic_fields__"):
        return value
    fields, extra = getattr(value, "__dict__", {}), getattr(value, "__pydantic_extra__", None)
    return fields | extra if extra else fields


def usual_id(item: Any) -> str | None:
    """The text in an item's own `id`. It is quick enough to run over a conversation at each step."""
    found = item.get("id") if type(item) is dict else getattr(item, "id", None)
    return found if type(found) is str else None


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


def outer_copy(value: Any, levels: int, *, of_long_ones: bool = False) -> Any:
    """A copy of the lists and dicts in the top `levels`, which shares all that is below them.

    By default it stops at the items of a long list or dict, so that it costs little in any state.
    """
    if type(value) not in (list, dict) or not levels:
        return value
    if not of_long_ones and len(value) > (64 if type(value) is dict else 8):
        return value.copy()
    inner = partial(outer_copy, levels=levels - 1, of_long_ones=of_long_ones)
    if type(value) is dict:
        return {key: inner(item) for key, item in value.items()}
    return list(map(inner, value))


def state_copy(state: Any) -> Any:
    """Enough of a copy that a node which appends to a list of its state does not change it."""
    if isinstance(fields := fields_of(state), dict):
        return {
            key: value.copy() if type(value) in (list, dict) else value
            for key, value in fields.items()
        }
    return outer_copy(state, 1)


class Unedited:
    """Keeps enough of a state to give its messages as they were, after edits in place.

    Copying every message would cost each step too much, so of the older ones it keeps the content.
    """

    def __init__(self, state: Any) -> None:
        self._state = with_own_last_messages({None: state} if type(state) is list else state)
        lists = self._state.items() if type(self._state) is dict else ()
        self._contents = {
            key: [_blocks(each) if type(each) is list else each for each in _contents(items)]
            for key, items in lists
            if type(items) is list and len(items) > _LAST_MESSAGES and _has_content(items[0])
        }

    def state(self) -> Any:
        if type(self._state) is not dict:
            return self._state
        state = self._state.copy()
        for key, contents in self._contents.items():
            if not equal(contents, _contents(state[key])):
                state[key] = list(map(_with_content, state[key], contents))
        return state.get(None, state)


def _has_content(item: Any) -> bool:
    return "content" in (item if type(item) is dict else getattr(item, "__dict__", ()))


def _contents(items: list[Any]) -> list[Any]:
    """It reads no property, since that could run any code."""
    return [
        (each if type(each) is dict else getattr(each, "__dict__", {})).get("content")
        for each in items
    ]


def _blocks(content: list[Any]) -> list[Any]:
    """It runs for each message at each step, where `outer_copy` takes several times as long."""
    return [each.copy() if type(each) is dict else each for each in content]


def _with_content(item: Any, content: Any) -> Any:
    """As plain data, if that is not the content that it has."""
    fields = fields_of(item)
    is_edited = isinstance(fields, Mapping) and not equal(content, fields.get("content"))
    return {**fields, "content": content} if is_edited else item


def with_own_last_messages(state: Any) -> Any:
    """A state with copies of each list's last messages, which a reviewer may edit in place."""
    if type(state) is list:
        return [*state[:-_LAST_MESSAGES], *map(_message_copy, state[-_LAST_MESSAGES:])]
    if type(state) is dict:
        return {k: with_own_last_messages(v) if type(v) is list else v for k, v in state.items()}
    return state


def _message_copy(item: Any) -> Any:
    if not (type(item) is dict or type(item).__module__.startswith("langchain_core.messages")):
        return item
    item = copy(item)
    fields = item if type(item) is dict else vars(item)
    for key in ("content", "tool_calls"):
        if type(fields.get(key)) is list:
            fields[key] = outer_copy(fields[key], 6, of_long_ones=True)
    return item
