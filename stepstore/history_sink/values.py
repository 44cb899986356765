"""Stored values as plain data. Reading one this way revives no type and imports nothing."""

import json
from typing import Any

import ormsgpack
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.converter import PayloadConverter

from stepstore.errors import ConfigurationError
from stepstore.storage_driver.delta import LARGE
from stepstore.storage_driver.sealing import CODEC_SETTING
from stepstore.text import first_line

_ARGUMENTS = b"json/stepstore-arguments"
_LAST_OBJECT_CODE = 5  # Later codes are arrays and snapshots, which name no class.

Typed = tuple[str, bytes]
"""A value as LangGraph's serializer gives it: the name of a format, and the bytes."""


def join_arguments(payloads: list[Payload]) -> Payload:
    if len(payloads) == 1:
        return payloads[0]
    data = Payloads(payloads=payloads).SerializeToString(deterministic=True)
    return Payload(metadata={"encoding": _ARGUMENTS}, data=data)


def json_payload(value: Any) -> Payload:
    return Payload(metadata={"encoding": b"json/plain"}, data=json.dumps(value).encode())


def payload_value(payload: Payload, converter: PayloadConverter) -> Any:
    encoding = payload.metadata.get("encoding", b"")
    if encoding == _ARGUMENTS:
        return [payload_value(p, converter) for p in Payloads.FromString(payload.data).payloads]
    try:
        if encoding in (b"json/plain", b"json/protobuf"):
            return _parse_json(payload.data)
        return converter.from_payloads([payload])[0]
    except Exception as error:
        raise ConfigurationError(
            f"Cannot read a payload encoded as {encoding.decode(errors='replace')!r} "
            f"({first_line(error)}). Set {CODEC_SETTING} to the converter that wrote it."
        ) from error


def _parse_json(data: bytes) -> Any:
    # The parser holds the GIL, also in a thread. Each call of a hook lets the event loop have it.
    return json.loads(data, object_hook=(lambda fields: fields) if len(data) > LARGE else None)


def typed_value(typed: Typed) -> Any:
    """A checkpoint's value, with each object as its fields or constructor arguments."""
    kind, data = typed
    if kind == "msgpack":
        return _unpack(data)
    return json.loads(data) if kind == "json" else None if kind == "null" else data


def _unpack(data: bytes) -> Any:
    return ormsgpack.unpackb(data, ext_hook=_unpack_object, option=ormsgpack.OPT_NON_STR_KEYS)


def _unpack_object(code: int, data: bytes) -> Any:
    fields = _unpack(data)  # Usually the module, the class name and the arguments.
    return fields[2] if code <= _LAST_OBJECT_CODE else fields


def update_of(writes: list[tuple[str, Typed]]) -> Any:
    """The state update among a task's writes, without LangGraph's routing and bookkeeping."""
    update = {}
    for channel, value in writes:
        if channel in ("__return__", "__end__", "__root__"):
            return typed_value(value)
        if not channel.startswith(("__", "branch:", "join:")):
            update[channel] = typed_value(value)
    return update or None


def unpack_writes(content: bytes) -> tuple[str, str, list[tuple[str, Typed]]]:
    """The task id, task path and writes in a blob that `pack_writes` made."""
    _version, task_id, task_path, writes = ormsgpack.unpackb(content)
    return task_id, task_path, [(channel, (kind, data)) for channel, kind, data in writes]


def pack_writes(task_id: str, task_path: str, writes: list[tuple[str, Typed]]) -> bytes:
    return ormsgpack.packb([1, task_id, task_path, [(name, *value) for name, value in writes]])
