"""The fields of data classes of each kind, and how to set them without running the class's code."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from types import MemberDescriptorType
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from stepstore.values.classes import name_of

Default = Callable[[], Any] | None
_DUMP_SETTINGS = (
    *("serialization", "serialization_exclude", "serialization_exclude_if"),
    *("computed_fields", "serialize_by_alias", "root_model"),
)
_set = object.__setattr__


class Layout:
    """That of a dataclass or an attrs class. `defaults` has every field, in order."""

    allows_extra = False
    keeps_unset = False

    def __init__(self, cls: Any, defaults: dict[str, Default]) -> None:
        self.cls = cls
        self.name = name_of(cls)
        self.defaults = defaults
        self.has_finalizer = inspect.getattr_static(cls, "__del__", None) is not None

    def fields(self, value: Any) -> dict[str, Any]:
        return {name: getattr(value, name) for name in self.defaults if hasattr(value, name)}

    def hidden(self, value: Any) -> Mapping[str, Any]:
        """The attributes that are not fields, such as those that `__post_init__` sets."""
        return {
            name: item
            for name, item in sorted(getattr(value, "__dict__", {}).items())
            if name not in self.defaults
            and not name.startswith("__")
            and not isinstance(inspect.getattr_static(self.cls, name, None), cached_property)
        }

    def lacking(self, fields: Mapping[str, Any]) -> list[str]:
        """The fields that have neither a stored value nor a default."""
        return [name for name, make in self.defaults.items() if not make and name not in fields]

    def build(self, fields: dict[str, Any], details: Mapping[str, Any]) -> Any:
        base: Any = BaseException if issubclass(self.cls, BaseException) else object
        value = base.__new__(self.cls)
        for name, item in {**details.get("hidden", {}), **self._complete(fields)}.items():
            # `object.__setattr__` would run a property's setter.
            slot = inspect.getattr_static(self.cls, name, None)
            if type(slot) is MemberDescriptorType:
                slot.__set__(value, item)
            elif self.cls.__dictoffset__:
                object.__getattribute__(value, "__dict__")[name] = item
        return value

    def _complete(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """With the defaults of fields that the class has gained, and without those it has lost."""
        return {
            name: fields[name] if name in fields else make()  # type: ignore[misc]
            for name, make in self.defaults.items()
            if make or name in fields
        }


class TupleLayout(Layout):
    def build(self, fields: dict[str, Any], details: Mapping[str, Any]) -> Any:
        return tuple.__new__(self.cls, self._complete(fields).values())


class OldModelLayout(Layout):
    """That of a `pydantic.v1` model."""

    def fields(self, value: Any) -> dict[str, Any]:
        return dict(value.__dict__)

    def hidden(self, value: Any) -> Mapping[str, Any]:
        names = self.cls.__private_attributes__
        return {name: getattr(value, name) for name in names if hasattr(value, name)}

    def build(self, fields: dict[str, Any], details: Mapping[str, Any]) -> Any:
        extra = fields if self.cls.__config__.extra == "allow" else {}
        value = super().build(fields, {"hidden": {**details.get("hidden", {}), **extra}})
        _set(value, "__fields_set__", fields.keys() & value.__dict__.keys())
        return value


class ModelLayout(Layout):
    def __init__(self, cls: type[BaseModel]) -> None:
        super().__init__(cls, {name: _default(f) for name, f in cls.model_fields.items()})
        # Which of a message's fields were given means nothing, and would cost bytes.
        self.keeps_unset = not cls.__module__.startswith("langchain_core.")
        self.excluded = [name for name, field in cls.model_fields.items() if field.exclude]
        self.allows_extra = cls.model_config.get("extra") == "allow"
        self._private = {name: _default(a) for name, a in cls.__private_attributes__.items()}

    def dumps_its_fields(self) -> bool:
        """Whether `model_dump` is sure to give the fields as they are."""
        # Of a subclass in a field, it gives only the fields of the annotated class.
        nested = self._nested_classes
        return nested is not None and not any(map(type.__subclasses__, nested))

    @cached_property
    def _nested_classes(self) -> list[type] | None:
        """The classes that its fields are annotated with. None if it has serializers of its own."""
        cls = self.cls
        if cls.model_dump is not BaseModel.model_dump or not cls.__pydantic_complete__:
            return None
        parts = list(_parts(cls.__pydantic_core_schema__))
        if any(part.get("type") == "call" or any(map(part.get, _DUMP_SETTINGS)) for part in parts):
            return None
        nested = [part["cls"] for part in parts if part.get("type") in ("model", "dataclass")]
        if not any(part.get("type") == "definition-ref" for part in parts):
            nested.remove(cls)
        return nested

    def fields(self, value: Any) -> dict[str, Any]:
        fields: dict[str, Any] = value.__dict__
        if len(fields) != len(self.defaults):
            fields = {name: fields[name] for name in self.defaults if name in fields}
        return {**fields, **extra} if (extra := value.__pydantic_extra__) else fields

    def hidden(self, value: Any) -> Mapping[str, Any]:
        return value.__pydantic_private__ or {}

    def build(self, fields: dict[str, Any], details: Mapping[str, Any]) -> Any:
        value = object.__new__(self.cls)
        given, private = set(fields), None
        extra: dict[str, Any] | None = {} if self.allows_extra else None
        if fields.keys() != self.defaults.keys():
            if self.allows_extra:
                known = self.defaults.keys() | self.cls.model_computed_fields.keys()
                extra = {name: item for name, item in fields.items() if name not in known}
            given &= self.defaults.keys() | (extra or {}).keys()
            fields = self._complete(fields)
        if self._private:
            stored = details.get("hidden", {})
            private = {
                name: stored[name] if name in stored else make()  # type: ignore[misc]
                for name, make in self._private.items()
                if make or name in stored
            }
        given.difference_update(details.get("unset", ()))
        _set(value, "__dict__", fields)
        _set(value, "__pydantic_fields_set__", given)
        _set(value, "__pydantic_extra__", extra)
        _set(value, "__pydantic_private__", private)
        return value


# Bounded, since the sandbox defines an application's classes again for every run.
@lru_cache(512)
def layout_of(cls: Any) -> Layout | None:
    """None for a class that is not made of declared fields."""
    if issubclass(cls, BaseModel):
        return ModelLayout(cls)

    def declared(name: str) -> Any:
        return inspect.getattr_static(cls, name, None)

    if declared("__dataclass_fields__") is not None:
        return Layout(cls, {field.name: _default(field) for field in dataclasses.fields(cls)})
    if issubclass(cls, tuple) and (names := declared("_fields")) is not None:
        given = declared("_field_defaults") or {}
        return TupleLayout(cls, {n: _constant(given[n]) if n in given else None for n in names})
    if (attributes := declared("__attrs_attrs__")) is not None:
        return Layout(cls, {each.name: _attrs_default(each.default) for each in attributes})
    if declared("__fields_set__") and (fields := declared("__fields__")) is not None:
        return OldModelLayout(
            cls, {n: None if f.required else f.get_default for n, f in fields.items()}
        )
    return None


def _default(field: Any) -> Default:
    if field.default_factory not in (None, dataclasses.MISSING):
        # Such a factory would be the class's own code, run on stored data.
        takes_data = getattr(field, "default_factory_takes_validated_data", False)
        return None if takes_data else field.default_factory
    missing = field.default is dataclasses.MISSING or field.default is PydanticUndefined
    return None if missing else _constant(field.default)


def _attrs_default(default: Any) -> Default:
    if hasattr(default, "takes_self"):
        return None if default.takes_self else default.factory
    return None if type(default).__name__ == "_Nothing" else _constant(default)


def _constant(value: Any) -> Default:
    return partial(copy.deepcopy, value)


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _parts(part)
