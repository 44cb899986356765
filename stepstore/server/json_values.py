"""Graphs' values as the protocol's JSON.

A chat sends all its messages again with each state, so a message is converted only once.
"""

import base64
import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any

import meteorjson
import ormsgpack
from langgraph.types import Interrupt, Send
from meteorjson import Fragment
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from stepstore._util.message_memo import MessageMemo, is_message
from stepstore._util.text import sql_safe
from stepstore.errors import UnlistedTypeError
from stepstore.values import plain
from stepstore.values.plain import FIELDS_FORMAT, Typed, typed_value
from stepstore.values.serializer import StrictSerializer

_OPTIONS = (
    meteorjson.OPT_NON_STR_KEYS
    | meteorjson.OPT_PASSTHROUGH_DATACLASS
    | meteorjson.OPT_SERIALIZE_NUMPY
)
_MESSAGES = b"langchain_core.messages."
_MEMO_BYTES = 32 * 1024 * 1024
_dumped_messages: MessageMemo[Fragment] = MessageMemo()


def dumps(value: Any) -> bytes:
    return meteorjson.dumps(value, default=_as_data, option=_OPTIONS)


def as_plain(value: Any) -> Any:
    """With nothing but JSON's own types."""
    return meteorjson.loads(dumps(value))


def error_of(name: str, message: str | None) -> dict[str, str]:
    return {"error": name.rpartition(".")[2], "message": sql_safe(message or "")}


def stored_error(typed: Typed) -> dict[str, str]:
    described = typed_value(typed)
    return error_of(described["name"], described["message"])


def _as_data(value: Any) -> Any:
    if is_message(value):
        return _dumped_messages.get(_message, value)
    if isinstance(value, BaseModel):
        return value.model_dump(warnings=False)
    if isinstance(value, Interrupt):
        schema = value.response_schema
        return {"id": value.id, "value": value.value} | (
            {"response_schema": schema} if schema else {}
        )
    if isinstance(value, Send):
        return {"node": value.node, "input": value.arg}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, tuple | set | frozenset | deque):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    return to_jsonable_python(value, fallback=str)


def _message(message: Any) -> Fragment:
    return Fragment(dumps(dict(message)))


class _Memo(dict[bytes, Any]):
    """By a message's stored bytes. It is emptied when it is full, so that a hit costs little."""

    size = 0

    def keep(self, stored: bytes, value: Any) -> Any:
        if self.size > _MEMO_BYTES:
            self.clear()
        self.size += len(stored)
        self[stored] = value
        return value

    def clear(self) -> None:
        self.size = 0
        super().clear()


class StoredValues:
    """Reads values that nothing will change, and so may share their messages."""

    def __init__(self) -> None:
        self._as_json, self._as_objects = _Memo(), _Memo()

    def clear(self) -> None:
        self._as_json.clear()
        self._as_objects.clear()

    def for_dumps(self, serde: StrictSerializer, typed: Typed) -> Any:
        """Its dicts and lists are plain, and its messages are JSON already."""
        known = self._as_json.get

        def read(code: int, data: bytes) -> Any:
            if found := known(data):
                return found
            if code == plain.PACKED:
                return _unpack(data, read)
            if code == plain.CONTAINER:
                return _unpack(data, read)[1]
            if not _is_message(code, data):
                return _revived(serde, code, data)
            _, name, fields, *_ = _unpack(data, read)
            made = Fragment(dumps(fields))
            return made if name.endswith("Chunk") else self._as_json.keep(data, made)

        return _unpack(typed[1], read) if typed[0] == FIELDS_FORMAT else serde.loads_typed(typed)

    def revive(self, serde: StrictSerializer, typed: Typed) -> Any:
        known = self._as_objects.get

        def read(code: int, data: bytes) -> Any:
            if (found := known(data)) is not None:
                return found
            made = serde.loads_typed(_alone(code, data))
            return self._as_objects.keep(data, made) if _is_message(code, data) else made

        return _unpack(typed[1], read) if typed[0] == FIELDS_FORMAT else serde.loads_typed(typed)


def _is_message(code: int, data: bytes) -> bool:
    """An object starts with its module's name, after at most three bytes of msgpack's headers."""
    return code == plain.OBJECT and data.find(_MESSAGES, 2, 3 + len(_MESSAGES)) > 0


def _unpack(data: bytes, read: Any) -> Any:
    return ormsgpack.unpackb(data, ext_hook=read, option=ormsgpack.OPT_NON_STR_KEYS)


def _alone(code: int, data: bytes) -> Typed:
    return FIELDS_FORMAT, ormsgpack.packb(ormsgpack.Ext(code, data))


def _revived(serde: StrictSerializer, code: int, data: bytes) -> Any:
    try:
        return serde.loads_typed(_alone(code, data))
    except UnlistedTypeError:  # Only the worker has imported its class.
        return typed_value(_alone(code, data))
