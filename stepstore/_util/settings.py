"""The `STEPSTORE_*` environment variables, and the defaults that several layers share."""

import os
import pkgutil
from collections.abc import Callable
from typing import Any

from stepstore._util.text import first_line
from stepstore.errors import ConfigurationError

MAINTENANCE = "stepstore-maintenance"
"""The maintenance workflow's type, its default queue and schedule id, and the start of the names
of its activities, which are never steps."""
API_QUEUE = "stepstore-api"
"""The default task queue of an app that has a `langgraph.json`."""


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def named_namespace(namespace: str | None) -> str | None:
    """Refuse an empty name, so that an unset variable does not stand for the default namespace."""
    if namespace == "":
        raise ConfigurationError("The namespace is empty. Name it or omit it.")
    return namespace


def _flag(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("write true or false")


_READERS: dict[str, Callable[[str], Any]] = {
    "database_url": str,
    "s3_url": str,
    "schema": str,
    "threshold": int,
    "s3_threshold": int,
    "max_payload_size": int,
    "cache_size": int,
    "pool_size": int,
    "temporal_rate": float,
    "plain_delta": _flag,
    "record_activities": _flag,
    "watch_clients": _flag,
    "labels": lambda text: [key.strip() for key in text.split(",") if key.strip()],
    "data_converter": pkgutil.resolve_name,
    "redact": pkgutil.resolve_name,
}


def from_environment() -> dict[str, Any]:
    """The keyword arguments of `Stepstore` that the environment sets."""
    settings = {}
    for setting, read in _READERS.items():
        name = f"STEPSTORE_{setting.upper()}"
        if text := variable(name):
            try:
                settings[setting] = read(text)
            except (ValueError, ImportError, AttributeError) as error:
                form = " Its form is module:object." if read is pkgutil.resolve_name else ""
                raise ConfigurationError(
                    f"Cannot use {name}={text}: {first_line(error)}.{form}"
                ) from error
    return settings


def require_list(ids: object, name: str) -> None:
    """A string is a sequence too, and "12" must not delete the threads "1" and "2"."""
    if isinstance(ids, str | bytes):
        raise ConfigurationError(f"`{name}` is a list of ids. For one, write [{ids[:100]!r}].")
