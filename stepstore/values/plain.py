"""Stored values as plain data. Reading one this way revives no type and imports nothing."""

import json
from typing import Any

import ormsgpack
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.converter import PayloadConverter

from stepstore._util.concurrency import LARGE
from stepstore._util.text import first_line
from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.storage_driver.codecs import CODEC_SETTING
from stepstore.upstream.channels import END, RETURN, ROOT, is_state_key

_ARGUMENTS = b"json/stepstore-arguments"
_WRITES_FORMAT = 1
_SECRET_MODULES = ("pydantic.types", "pydantic.v1.types")
SECRET_MARK = "secret"
"""Follows the argument of one of pydantic's secrets, whose class may be a subclass of any name."""

FIELDS_FORMAT = "fields"
"""LangGraph's msgpack format, with the extension codes from 16 up added to it."""
# LangGraph's codes. Up to PYDANTIC, each holds a module, a class name and arguments.
ONE_ARGUMENT, ARGUMENTS, KEYWORDS, METHOD, PYDANTIC_V1, PYDANTIC, ARRAY, SNAPSHOT = range(8)
OBJECT = 16
"""[module, qualified name, fields], and then a map of details if there are any."""
CONTAINER = 17
"""[type name, contents, setting]: a tuple, a deque, or one of the standard kinds of dict."""
PAIRS = 18
"""[keys, values, keys as plain data]: a dict whose keys are not all strings."""
DATETIME = 19
"""[ISO text, time zone key, fold]."""
PACKED = 20
"""A value that was packed by itself."""

Typed = tuple[str, bytes]
"""A value as a serializer gives it: the name of a format, and the bytes."""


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
    if kind in (FIELDS_FORMAT, "msgpack"):
        return _unpack(data)
    return json.loads(data) if kind == "json" else None if kind == "null" else data


def _unpack(data: bytes) -> Any:
    return ormsgpack.unpackb(data, ext_hook=_unpack_object, option=ormsgpack.OPT_NON_STR_KEYS)


def _unpack_object(code: int, data: bytes) -> Any:
    parts = _unpack(data)
    if code == OBJECT and len(parts) > 3:
        return parts[3].get("shown", parts[2])
    if code == ONE_ARGUMENT and _is_secret(*parts):
        return "**********"  # As pydantic prints it.
    if code == OBJECT or code <= PYDANTIC:
        return parts[2]
    if code == CONTAINER:
        return parts[1]
    if code == PAIRS:
        return {key: value for (key,), value in zip(parts[2], parts[1], strict=True)}
    return parts[0] if code == DATETIME else parts


def _is_secret(module: str, name: str, argument: Any, *marks: Any) -> bool:
    # LangGraph's own format, and that of release 0.2, have no mark.
    return SECRET_MARK in marks or (module in _SECRET_MODULES and name.startswith("Secret"))


def update_of(writes: list[tuple[str, Typed]]) -> Any:
    """The state update among a task's writes, without LangGraph's routing and bookkeeping."""
    whole = [typed_value(v) for name, v in writes if name in (RETURN, END, ROOT)]
    if whole:
        return whole if sum(name == ROOT for name, _ in writes) > 1 else whole[0]
    return as_update([(name, typed_value(v)) for name, v in writes if is_state_key(name)])


def unpack_writes(content: bytes) -> tuple[str, str, list[tuple[str, Typed]]]:
    """The task id, task path and writes in a blob that `pack_writes` made."""
    version, *fields = ormsgpack.unpackb(content)
    if version != _WRITES_FORMAT:
        raise StepstoreError(
            f"A task's writes have the unknown format {version!r}. Upgrade stepstore."
        )
    task_id, task_path, writes = fields
    return task_id, task_path, [(channel, (kind, data)) for channel, kind, data in writes]


def pack_writes(task_id: str, task_path: str, writes: list[tuple[str, Typed]]) -> bytes:
    flat = [(name, *value) for name, value in writes]
    return ormsgpack.packb([_WRITES_FORMAT, task_id, task_path, flat])


def as_update(writes: list[tuple[str, Any]]) -> Any:
    """As in LangGraph's `updates` stream: one dict, or one for each write if a key repeats."""
    update = dict(writes)
    return [{key: value} for key, value in writes] if len(update) < len(writes) else update or None


def pack_value(value: Typed) -> bytes:
    return b"".join([value[0].encode(), b"\0", value[1]])


def unpack_value(content: bytes) -> Typed:
    kind, _, data = content.partition(b"\0")
    return kind.decode(), data
