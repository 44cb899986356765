"""Looks into a graph's state, whose values may be plain data or live objects."""

from collections.abc import Mapping
from copy import copy
from typing import Any

_LAST_MESSAGES = 4


def fields_of(value: Any) -> Any:
    """An object as the dict of its fields, and anything else as it is."""
    if type(value) is dict or isinstance(value, str | list | tuple | Mapping):
        return value
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    return vars(value) if hasattr(value, "__pydantic_fields_set__") else value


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


def outer_copy(value: Any, levels: int) -> Any:
    """It does not go into a long list's items, so it costs little however much they hold."""
    if type(value) not in (list, dict) or not levels:
        return value
    if len(value) > (64 if type(value) is dict else 8):
        return value.copy()
    if type(value) is dict:
        return {key: outer_copy(item, levels - 1) for key, item in value.items()}
    return [outer_copy(item, levels - 1) for item in value]


def state_copy(state: Mapping[str, Any]) -> dict[str, Any]:
    """Enough of a copy that a node which appends to a list of its state does not change it."""
    return {key: outer_copy(value, 1) for key, value in state.items()}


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
    fields = fields_of(item := copy(item))
    for key in ("content", "tool_calls"):
        if type(fields.get(key)) is list:
            fields[key] = _containers_copy(fields[key], 6)
    return item


def _containers_copy(value: Any, levels: int) -> Any:
    if levels and type(value) is list:
        return [_containers_copy(item, levels - 1) for item in value]
    if levels and type(value) is dict:
        return {key: _containers_copy(item, levels - 1) for key, item in value.items()}
    return value
