"""Graphs' values as the protocol's JSON.

A chat sends all its messages again with each state, so a message is converted only once.
"""

import base64
import dataclasses
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, time
from enum import Enum
from typing import Any

import meteorjson
import ormsgpack
from langgraph.types import Interrupt, Send
from meteorjson import Fragment
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from stepstore._util.message_memo import is_message
from stepstore._util.text import sql_safe
from stepstore.errors import StepstoreError, UnlistedTypeError
from stepstore.values import plain
from stepstore.values.plain import FIELDS_FORMAT, Typed, typed_value
from stepstore.values.serializer import FORMATS, StrictSerializer

_OPTIONS = (
    meteorjson.OPT_NON_STR_KEYS
    | meteorjson.OPT_PASSTHROUGH_DATACLASS
    | meteorjson.OPT_SERIALIZE_NUMPY
)
_MESSAGES = b"langchain_core.messages."
_MEMO_BYTES = 32 * 1024 * 1024


def dumps(value: Any) -> bytes:
    try:
        return _dumps(value)
    except TypeError:
        return _dumps(_encodable(value))


def as_plain(value: Any) -> Any:
    """With nothing but JSON's own types."""
    return meteorjson.loads(dumps(value))


def error_of(name: str, message: str | None) -> dict[str, str]:
    return {"error": name.rpartition(".")[2], "message": sql_safe(message or "")}


def stored_error(typed: Typed) -> dict[str, str]:
    described = typed_value(typed)
    return error_of(described["name"], described["message"])


def _dumps(value: Any) -> bytes:
    return meteorjson.dumps(value, default=_as_data, option=_OPTIONS)


def _encodable(value: Any) -> Any:
    """Converts what the encoder refuses without asking `_as_data`, such as a tuple as a key."""
    with suppress(TypeError):
        return Fragment(_dumps(value))
    if isinstance(value, dict):
        return {_as_key(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encodable, value))
    if isinstance(value, Enum):
        return _encodable(value.value)
    if isinstance(value, datetime | time):
        return value.isoformat()
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return Fragment(str(value)) if isinstance(value, int) else _encodable(_as_data(value))


def _as_key(key: Any) -> str:
    text = dumps(key).decode()
    return meteorjson.loads(text) if text.startswith('"') else text


def _as_data(value: Any) -> Any:
    if is_message(value):
        return dict(value)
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


class _Memo(dict[bytes, Fragment]):
    """By a message's stored bytes. It is emptied when it is full, so that a hit costs little."""

    size = 0

    def keep(self, stored: bytes, value: Fragment) -> Fragment:
        if self.size > _MEMO_BYTES:
            self.clear()
        self.size += len(stored)
        self[stored] = value
        return value

    def clear(self) -> None:
        self.size = 0
        super().clear()


class StoredValues:
    """Shares messages among all readers, but only as JSON, which nothing can change."""

    def __init__(self) -> None:
        self._as_json = _Memo()

    def clear(self) -> None:
        self._as_json.clear()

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
                return revive(serde, _alone(code, data))
            _, name, fields, *_ = _unpack(data, read)
            made = Fragment(dumps(fields))
            return made if name.endswith("Chunk") else self._as_json.keep(data, made)

        return _unpack(typed[1], read) if typed[0] == FIELDS_FORMAT else revive(serde, typed)


def revive(serde: StrictSerializer, typed: Typed) -> Any:
    """New objects. One whose class only the worker has imported is plain data."""
    try:
        return serde.loads_typed(typed)
    except UnlistedTypeError:
        if typed[0] not in FORMATS:
            raise
    if typed[0] == "json":
        return typed_value(typed)
    return serde.loads_typed((typed[0], _revivable(serde, typed[1])))


def _revivable(serde: StrictSerializer, packed: bytes) -> bytes:
    """From the inside out, since LangGraph needs the Send or Interrupt around such an object."""

    def read(code: int, data: bytes) -> Any:
        inner = _revivable(serde, data)
        try:
            serde.loads_typed(_alone(code, inner))
        except StepstoreError:
            return typed_value(_alone(code, data))
        return ormsgpack.Ext(code, inner)

    return ormsgpack.packb(_unpack(packed, read), option=ormsgpack.OPT_NON_STR_KEYS)


def _is_message(code: int, data: bytes) -> bool:
    """An object starts with its module's name, after at most three bytes of msgpack's headers."""
    return code == plain.OBJECT and data.find(_MESSAGES, 2, 3 + len(_MESSAGES)) > 0


def _unpack(data: bytes, read: Any) -> Any:
    return ormsgpack.unpackb(data, ext_hook=read, option=ormsgpack.OPT_NON_STR_KEYS)


def _alone(code: int, data: bytes) -> Typed:
    return FIELDS_FORMAT, ormsgpack.packb(ormsgpack.Ext(code, data))
