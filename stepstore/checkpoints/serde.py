"""LangGraph's serializer, reviving only the types that it has been told of."""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from langgraph.checkpoint.serde.event_hooks import SerdeEvent, register_serde_event_listener
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from stepstore.errors import UnlistedTypeError
from stepstore.text import printable

AllowedTypes = Iterable[type | tuple[str, ...]]
FORMATS = ("msgpack", "json", "null", "bytes", "bytearray")

_blocked: ContextVar[list[str] | None] = ContextVar("stepstore_blocked_types", default=None)


def _note_blocked(event: SerdeEvent) -> None:
    if event["kind"].endswith("_blocked") and (blocked := _blocked.get()) is not None:
        blocked.append(f"{event['module']}.{event['name']}")


register_serde_event_listener(_note_blocked)


class StrictSerializer(JsonPlusSerializer):
    """Where its base class hands back an unlisted object as a dict, this raises."""

    def __init__(self, allowed_types: AllowedTypes) -> None:
        super().__init__(allowed_msgpack_modules=list(allowed_types) or None)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] not in FORMATS:
            raise UnlistedTypeError(
                f"A value is stored as {data[0]!r}, which stepstore never reads."
            )
        blocked: list[str] = []
        token = _blocked.set(blocked)
        try:
            value = super().loads_typed(data)
        finally:
            _blocked.reset(token)
        if data[0] == "json":
            blocked += _unrevived(value)
        if blocked:
            raise UnlistedTypeError(
                f"A stored value is of the type {printable(blocked[0])}, which is not in the "
                "graph's state schema. If you trust it, list the class in `allowed_types`."
            )
        return value


def _unrevived(value: Any) -> Iterator[str]:
    """The older JSON format raises no event: it leaves an object's envelope in its place."""
    if isinstance(value, dict):
        if "lc" in value and value.get("type") == "constructor":
            yield ".".join(map(str, value.get("id") or ()))
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _unrevived(item)
