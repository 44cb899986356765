"""Writes a value in the `fields` format: each object as its class's name and its fields."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

import ormsgpack
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import Item, SearchItem
from langgraph.types import Send
from ormsgpack import Ext

from stepstore._util.credentials import Credentials
from stepstore._util.message_memo import is_message
from stepstore.values import plain
from stepstore.values.classes import Name, name_of
from stepstore.values.layouts import Layout, ModelLayout, layout_of
from stepstore.values.plain import CONTAINER, FIELDS_FORMAT, PACKED, typed_value
from stepstore.values.pydantic_types import form_of

SNAPSHOT = "langgraph.checkpoint.serde.types", "_DeltaSnapshot"
FACTORIES = {kind.__name__: kind for kind in (list, set, dict, int, float, str)}
"""What a stored defaultdict may have as its factory."""

_OPTIONS = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_TUPLE
    | ormsgpack.OPT_PASSTHROUGH_UUID
    | ormsgpack.OPT_REPLACE_SURROGATES
)
_BASES: dict[type, Callable[[Any], Any]] = {str: str.__str__, int: int.__int__, list: list}
_message_layouts: dict[type, Layout] = {}
_langgraph = JsonPlusSerializer()


class Packer:
    """Packs one value, and notes in `seen` the class that each name stood for."""

    def __init__(self, seen: dict[Name, type]) -> None:
        self._seen = seen
        self._layouts: dict[type, Layout] = {}
        self._open: set[int] = set()
        self._error: Exception | None = None
        self.left_out: list[tuple[Name, str]] = []
        """The class and the name of each attribute that could not be stored."""

    def pack(self, value: Any, *, may_retry: bool = True) -> bytes:
        try:
            return ormsgpack.packb(value, default=self._extension, option=_OPTIONS)
        except TypeError as error:
            # ormsgpack drops what `default` raises.
            cause, self._error = self._error, None
            if cause or not may_retry or "key" not in str(error):
                raise cause or error from None
        return self.pack(self._with_pairs(value), may_retry=False)

    def _with_pairs(self, value: Any) -> Any:
        """ormsgpack would turn a key such as an enum or a UUID into its text."""
        if type(value) is list:
            return [self._with_pairs(item) for item in value]
        if type(value) is not dict:
            return value
        if all(type(key) is str for key in value):
            return {key: self._with_pairs(item) for key, item in value.items()}
        parts = [list(value), list(value.values()), [_plain_key(key) for key in value]]
        return Ext(plain.PAIRS, self.pack(parts))

    def _extension(self, value: Any) -> Any:
        try:
            if packed := _of_plain_data(value):
                return packed
        except TypeError:
            pass  # It holds another object.
        identity = id(value)
        if identity in self._open:
            self._error = TypeError(
                f"A {type(value).__name__} that contains itself is not serializable"
            )
            raise self._error
        self._open.add(identity)
        try:
            return self._convert(value)
        except Exception as error:
            self._error = error
            raise
        finally:
            self._open.remove(identity)

    def _convert(self, value: Any) -> Any:
        cls = value.__class__  # Unlike `type`, this sees through the sandbox's proxies.
        if layout := self._layouts.get(cls):
            return self._object(value, layout)
        if isinstance(value, BaseException):
            return Credentials(value).mask_text(repr(value))
        if isinstance(value, Enum):
            self._seen[name_of(cls)] = cls
            return self._ext(plain.ONE_ARGUMENT, *name_of(cls), value.value)
        if cls.__module__ == SNAPSHOT[0]:
            if cls.__name__ == SNAPSHOT[1]:
                return Ext(plain.SNAPSHOT, self.pack(value.value))
        elif layout := layout_of(cls):
            self._seen[layout.name] = cls
            if isinstance(layout, ModelLayout) and not layout.dumps_its_fields():
                return self._model_with_dump(value, layout)
            self._layouts[cls] = layout
            if is_message(value) and not cls.__private_attributes__:
                _message_layouts[cls] = layout
            return self._object(value, layout)
        elif cls is tuple or cls is deque:
            return self._ext(CONTAINER, cls.__name__, list(value), getattr(value, "maxlen", None))
        elif cls is set or cls is frozenset:
            return self._ext(plain.ONE_ARGUMENT, *name_of(cls), list(value))
        elif isinstance(value, dict):
            return self._mapping(value)
        elif isinstance(value, datetime):
            zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
            return self._ext(plain.DATETIME, value.isoformat(), zone, value.fold)
        elif isinstance(value, Send):
            timeout = [] if value.timeout is None else [value.timeout]
            return self._ext(plain.ARGUMENTS, *name_of(Send), [value.node, value.arg, *timeout])
        elif cls is Item or cls is SearchItem:
            fields = {name: getattr(value, name) for name in (*Item.__slots__, *cls.__slots__)}
            return self._ext(plain.KEYWORDS, *name_of(cls), fields)
        elif form := form_of(cls):
            self._seen[name_of(cls)] = cls
            return self._ext(form.code, *name_of(cls), form.argument(value), *form.marks)
        for base, convert in _BASES.items():
            if isinstance(value, base):
                return Ext(PACKED, self.pack(convert(value)))
        return Ext(PACKED, _langgraph.dumps_typed(value)[1])

    def _mapping(self, value: dict[Any, Any]) -> Ext:
        cls, contents = value.__class__, dict(value.items())
        factory = getattr(value.default_factory, "__name__", "") if cls is defaultdict else ""  # type: ignore[attr-defined]
        if cls in (OrderedDict, Counter) or factory in FACTORIES:
            return self._ext(CONTAINER, cls.__name__, contents, factory)
        return Ext(PACKED, self.pack(contents))

    def _object(self, value: Any, layout: Layout) -> Ext:
        fields = layout.fields(value)
        parts: list[Any] = [*layout.name, fields]
        if details := self._details(value, layout, fields):
            parts.append(details)
        return Ext(plain.OBJECT, self.pack(parts))

    def _details(self, value: Any, layout: Layout, fields: dict[str, Any]) -> dict[str, Any]:
        details: dict[str, Any] = {}
        if len(fields) < len(layout.defaults):
            details["absent"] = [name for name in layout.defaults if name not in fields]
        if hidden := layout.hidden(value):
            details["hidden"] = self._storable(layout, hidden, details)
        if layout.keeps_unset and (unset := fields.keys() - value.__pydantic_fields_set__):
            details["unset"] = sorted(unset)
        return details

    def _model_with_dump(self, model: Any, layout: ModelLayout) -> Ext:
        """Plain data is a model's `model_dump`, which may mask, add or leave out fields."""
        fields = layout.fields(model)
        details = self._details(model, layout, fields)
        excluded = {name: item for name, item in fields.items() if name in layout.excluded}
        if left_out := sorted(excluded.keys() - self._storable(layout, excluded, details).keys()):
            details["absent"] = [*details.get("absent", ()), *left_out]
        try:
            packed = self.pack({k: item for k, item in fields.items() if k not in left_out})
        except TypeError:
            # Its own serializers may cope with what is in its fields.
            return self._ext(plain.PYDANTIC, *layout.name, model.model_dump())
        with suppress(TypeError, ValueError):
            shown = self.pack(model.model_dump(warnings=False))
            if typed_value((FIELDS_FORMAT, shown)) != typed_value((FIELDS_FORMAT, packed)):
                details["shown"] = Ext(PACKED, shown)
        return self._ext(plain.OBJECT, *layout.name, Ext(PACKED, packed), details)

    def _storable(self, layout: Layout, attributes: Any, details: dict[str, Any]) -> dict[str, Ext]:
        """Attributes outside an object's data may hold a lock or a client, which are left out."""
        kept = {}
        for name, item in attributes.items():
            try:
                kept[name] = Ext(PACKED, self.pack(item))
            except TypeError:
                details["partial"] = True
                self.left_out.append((layout.name, name))
        return kept

    def _ext(self, code: int, *parts: Any) -> Ext:
        return Ext(code, self.pack(list(parts)))


def _of_plain_data(value: Any) -> Ext | None:
    """The bytes that `Packer` would give, several times sooner, for the commonest objects.

    A chat has all its messages packed at every step, and each token has two tuples.
    """
    if layout := _message_layouts.get(type(value)):
        fields = value.__dict__
        if len(fields) == len(layout.defaults) and not value.__pydantic_extra__:
            return Ext(plain.OBJECT, ormsgpack.packb([*layout.name, fields], option=_OPTIONS))
    elif type(value) is tuple:
        return Ext(CONTAINER, ormsgpack.packb(["tuple", list(value), None], option=_OPTIONS))
    return None


def _plain_key(key: Any) -> Ext:
    """The key as LangGraph's format gives it, in a dict of its own."""
    try:
        return Ext(PACKED, _langgraph.dumps_typed({key: None})[1])
    except TypeError:
        return Ext(PACKED, _langgraph.dumps_typed({repr(key): None})[1])
