"""Any stored value as JSON that every parser accepts."""

import base64
import dataclasses
import json
from datetime import timedelta
from typing import Any


def public_fields(record: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(record))
    return {name: getattr(record, name) for name in names if not name.startswith("_")}


def as_text(value: Any) -> str:
    """What stands for a value, or a key, that JSON has no form for."""
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def parsed_json(value: Any) -> Any:
    """The data in a string of JSON. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return str(value)


def to_json(value: Any, **options: Any) -> str:
    """JSON has no NaN or Infinity, so those become strings. `options` are for `json.dumps`."""
    try:
        return json.dumps(value, default=_plain, allow_nan=False, **options)
    except (ValueError, TypeError):
        lenient = json.dumps(_with_text_keys(value), default=_plain)
        return json.dumps(json.loads(lenient, parse_constant=str), **options)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return public_fields(value)
    return value.total_seconds() if isinstance(value, timedelta) else as_text(value)


def _key(key: Any) -> Any:
    """A checkpoint can hold keys such as tuples and bytes."""
    return key if isinstance(key, str | int | float | None) else as_text(key)


def _with_text_keys(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = public_fields(value)
    if isinstance(value, dict):
        return {_key(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list | tuple) else value
