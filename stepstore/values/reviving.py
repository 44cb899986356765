"""Reads the `fields` format, and LangGraph's msgpack format, which is a part of it."""

import datetime
import decimal
import importlib
import inspect
import ipaddress
import pathlib
import re
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, Flag
from typing import Any
from zoneinfo import ZoneInfo

import ormsgpack
from langchain_core import documents, messages
from langgraph import types
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import GetOp, Item, SearchItem
from pydantic import BaseModel, SecretBytes, SecretStr

from stepstore._util.text import printable
from stepstore.errors import StepstoreError, UnlistedTypeError
from stepstore.values import nesting, plain
from stepstore.values.classes import Name, find_class, module_name, name_of
from stepstore.values.layouts import Layout, layout_of
from stepstore.values.packing import FACTORIES, SNAPSHOT
from stepstore.values.pydantic_types import form_of

_MESSAGES = ("Base", "Human", "AI", "System", "Chat", "Tool", "Function")
_SAFE_TYPES: tuple[Any, ...] = (
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
    *(ZoneInfo, uuid.UUID, decimal.Decimal, set, frozenset, deque, re.compile),
    *(getattr(ipaddress, f"IPv{v}{k}") for v in "46" for k in ("Address", "Interface", "Network")),
    *(pathlib.Path, pathlib.PosixPath, pathlib.WindowsPath, SecretStr, SecretBytes),
    *(getattr(messages, f"{role}Message{end}") for role in _MESSAGES for end in ("", "Chunk")),
    *(messages.RemoveMessage, documents.Document, Item, SearchItem, GetOp),
    *(types.Send, types.TimeoutPolicy, types.Interrupt, types.Command, types.Overwrite),
    *(types.StateSnapshot, types.PregelTask),
)
# Python 3.13 has pathlib's classes in a private module.
_SAFE = {name_of(each): each for each in _SAFE_TYPES} | {
    (module, name): getattr(pathlib, name)
    for module in ("pathlib", "pathlib._local")
    for name in ("Path", "PosixPath", "WindowsPath")
}
_MAPPINGS = {"OrderedDict": OrderedDict, "Counter": Counter}
_TRANSCRIPT_REFERENCE = 8
_langgraph = JsonPlusSerializer(allowed_msgpack_modules=None)


class Reviver:
    """Reads one value. Only a safe or a listed class is ever called."""

    def __init__(self, listed: Mapping[Name, type | None], seen: dict[Name, type]) -> None:
        self._listed = listed
        self._seen = seen
        self._error: Exception | None = None

    def unpack(self, data: bytes) -> Any:
        try:
            return ormsgpack.unpackb(data, ext_hook=self._hook, option=ormsgpack.OPT_NON_STR_KEYS)
        except ValueError as error:
            # ormsgpack drops what the hook raises.
            if isinstance(self._error, StepstoreError):
                raise self._error from self._error.__cause__
            raise StepstoreError("A stored value is malformed.") from self._error or error

    def _hook(self, code: int, data: bytes) -> Any:
        try:
            return self._extension(code, data)
        except Exception as error:
            self._error = self._error or error
            raise

    def _extension(self, code: int, data: bytes) -> Any:
        parts = self.unpack(data)
        if code == plain.OBJECT:
            return self._object(*parts)
        if code == plain.PACKED:
            return parts
        if code <= plain.PYDANTIC:
            return self.from_arguments(code, *parts[:3])
        if code == plain.CONTAINER:
            kind, contents, setting = parts
            if kind == "tuple":
                return tuple(contents)
            if kind == "defaultdict":
                return defaultdict(FACTORIES[setting], contents)
            return deque(contents, setting) if kind == "deque" else _MAPPINGS[kind](contents)
        if code == plain.PAIRS:
            return dict(zip(parts[0], parts[1], strict=True))
        if code == plain.DATETIME:
            moment = datetime.datetime.fromisoformat(parts[0]).replace(fold=parts[2])
            return moment.replace(tzinfo=ZoneInfo(parts[1])) if parts[1] else moment
        if code == plain.SNAPSHOT:
            return self._find(SNAPSHOT)(parts)
        if code == plain.ARRAY:
            self._find(("numpy", "ndarray"))
        elif code != _TRANSCRIPT_REFERENCE:
            raise StepstoreError(f"A stored value has the unknown code {code}. Upgrade stepstore.")
        return _langgraph.loads_typed(("msgpack", ormsgpack.packb(ormsgpack.Ext(code, data))))

    def _object(
        self, module: str, name: str, fields: dict[str, Any], details: Mapping[str, Any] = {}
    ) -> Any:
        cls = self._find((module, name))
        layout = self._layout(cls)
        changed = fields.keys() != layout.defaults.keys()
        lost = changed and not layout.allows_extra and fields.keys() - layout.defaults.keys()
        unusual = lost or "partial" in details or (changed and layout.lacking(fields))
        if unusual and self._is_listed(cls):
            # Its validators may convert an older form, and its constructor may make what is missing.
            with suppress(Exception):
                return _call(cls, plain.KEYWORDS, fields)
        return self._build(layout, fields, details) if changed else layout.build(fields, details)

    def from_arguments(self, code: int, module: str, name: str, given: Any) -> Any:
        """An object that is stored as the arguments of its class."""
        key = module_name(module), name
        cls = self._find(key)
        if key in _SAFE or self._is_listed(cls):
            try:
                return _call(cls, code, given)
            except Exception as error:
                if not (isinstance(cls, type) and (layout_of(cls) or issubclass(cls, Enum))):
                    raise _refusal(cls, f"calling it raised {type(error).__name__}") from error
        if issubclass(cls, Enum):
            return _member(cls, given)
        if (form := form_of(cls)) and not inspect.getattr_static(cls, "__del__", None):
            return form.build(cls, given)
        layout = self._layout(cls)
        if code == plain.KEYWORDS:
            return self._build(layout, given)
        try:
            return nesting.restore(layout, given, self._build)
        except nesting.UnclearError as error:
            raise _refusal(cls, str(error)) from None

    def _find(self, name: Name) -> Any:
        if found := _SAFE.get(name) or self._listed.get(name) or self._seen.get(name):
            return found
        try:
            found = find_class(*name)
        except UnlistedTypeError:
            if name not in self._listed:
                raise
            with suppress(ImportError):
                importlib.import_module(name[0])  # The application has named it too.
            found = find_class(*name)
        self._seen[name] = found
        return found

    def _is_listed(self, cls: type) -> bool:
        module, name = name_of(cls)
        return (module, name) in self._listed or (module, cls.__name__) in self._listed

    def _layout(self, cls: type) -> Layout:
        if not (layout := layout_of(cls)):
            raise _refusal(cls, "it is not a model, a dataclass, a named tuple or an enum")
        if layout.has_finalizer and not self._is_listed(cls):
            raise _refusal(cls, "its `__del__` would run on stored data")
        return layout

    def _build(
        self, layout: Layout, fields: dict[str, Any], details: Mapping[str, Any] = {}
    ) -> Any:
        if lacking := [n for n in layout.lacking(fields) if n not in details.get("absent", ())]:
            raise UnlistedTypeError(
                f"A stored {layout.cls.__qualname__} has no value for the field {lacking[0]!r}. "
                "Give the field a default."
            )
        return self._layout(layout.cls).build(fields, details)


def _call(cls: Any, code: int, given: Any) -> Any:
    if code == plain.METHOD:
        return cls.fromisoformat(given)
    if isinstance(cls, type) and issubclass(cls, BaseModel):
        # Called with a field's name, a model would drop the value of a field that has an alias.
        return cls.model_validate(given, by_name=True)
    if cls is types.Send:
        return cls(*given[:2], timeout=given[2] if given[2:] else None)
    if code == plain.ONE_ARGUMENT:
        return cls(given)
    return cls(*given) if code == plain.ARGUMENTS else cls(**given)


def _member(cls: type[Enum], value: Any) -> Enum:
    """Calling the class would run its `_missing_`."""
    for member in cls.__members__.values():
        held = member._value_
        if held == value or (isinstance(held, tuple) and list(held) == value):
            return member
    if issubclass(cls, Flag):
        with suppress(ValueError):
            combined: Enum = inspect.getattr_static(Flag, "_missing_").__func__(cls, value)
            return combined
    raise _refusal(cls, "it has no member with the stored value")


def _refusal(cls: Any, reason: str) -> UnlistedTypeError:
    return UnlistedTypeError(
        f"A stored value of the type {printable('.'.join(name_of(cls)))} cannot be read: {reason}. "
        "If you trust the class, list it in `allowed_types`, and it is called with the value."
    )
