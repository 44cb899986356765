"""The savers' serializer. It revives an application's own data classes, and imports nothing."""

import copy
from collections.abc import Iterable
from typing import Any, Self

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from stepstore.errors import UnlistedTypeError
from stepstore.values import plain
from stepstore.values.classes import Name, module_name, name_of
from stepstore.values.packing import Packer
from stepstore.values.plain import FIELDS_FORMAT, Typed
from stepstore.values.reviving import Reviver

AllowedTypes = Iterable[type | tuple[str, ...]]
FORMATS = (FIELDS_FORMAT, "msgpack", "json", "null", "bytes", "bytearray")


class StrictSerializer(JsonPlusSerializer):
    """Where its base class hands back a dict for an object that it cannot revive, this raises."""

    def __init__(self, allowed_types: AllowedTypes) -> None:
        super().__init__(allowed_msgpack_modules=None)
        self._listed = _by_name(allowed_types)
        # A function defines its classes anew on each call, so a name alone may not tell them apart.
        self._seen: dict[Name, type] = {}

    def with_msgpack_allowlist(self, extra_allowlist: AllowedTypes) -> Self:
        clone = copy.copy(self)
        extra = _by_name(extra_allowlist)
        clone._listed = extra | {name: cls or extra.get(name) for name, cls in self._listed.items()}
        clone._seen = {}
        return clone

    def dumps_typed(self, obj: Any) -> Typed:
        if obj is None or isinstance(obj, bytes | bytearray):
            return super().dumps_typed(obj)
        return FIELDS_FORMAT, Packer(self._seen).pack(obj)

    def left_out(self, obj: Any) -> list[tuple[Name, str]]:
        """The class and the name of each attribute that `dumps_typed` would leave out."""
        packer = Packer(self._seen)
        packer.pack(obj)
        return packer.left_out

    def is_listed(self, name: Name) -> bool:
        return name in self._listed or (name[0], name[1].rpartition(".")[2]) in self._listed

    def loads_typed(self, data: Typed) -> Any:
        kind, content = data
        if kind not in FORMATS:
            raise UnlistedTypeError(f"A value is stored as {kind!r}, which stepstore never reads.")
        reviver = Reviver(self._listed, self._seen)
        if kind in (FIELDS_FORMAT, "msgpack"):
            return reviver.unpack(content)
        value = super().loads_typed(data)
        return _open_envelopes(value, reviver) if kind == "json" else value


def _by_name(allowed_types: AllowedTypes) -> dict[Name, type | None]:
    listed: dict[Name, type | None] = {}
    for each in allowed_types:
        if isinstance(each, type):
            module, name = name_of(each)
            listed[module, name] = listed[module, each.__name__] = each
        else:
            listed.setdefault((module_name(".".join(each[:-1])), each[-1]), None)
    return listed


def _open_envelopes(value: Any, reviver: Reviver) -> Any:
    """LangGraph's older JSON format leaves an envelope in the place of an application's object."""
    if isinstance(value, list):
        return [_open_envelopes(item, reviver) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: _open_envelopes(item, reviver) for key, item in value.items()}
    if not ("lc" in value and value.get("type") == "constructor" and value.get("id")):
        return value
    *module, name = map(str, value["id"])
    if len(arguments := list(value.get("args") or ())) == 1:
        return reviver.from_arguments(plain.ONE_ARGUMENT, ".".join(module), name, arguments[0])
    code, given = (
        (plain.ARGUMENTS, arguments) if arguments else (plain.PYDANTIC, value.get("kwargs"))
    )
    return reviver.from_arguments(code, ".".join(module), name, given or {})
