"""LangGraph's format turns the objects inside a model into dicts. Annotations say what they were."""

import types
import typing
from collections import abc
from collections.abc import Callable
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, PlainSerializer, RootModel, WrapSerializer

from stepstore.values.layouts import Layout, TupleLayout, layout_of

Build = Callable[[Layout, dict[str, Any]], Any]


class UnclearError(Exception):
    """Only the class's validators could tell what was stored."""


def restore(layout: Layout, dumped: Any, build: Build) -> Any:
    """An object from its dump."""
    cls = layout.cls
    if issubclass(cls, RootModel):
        dumped = {"root": dumped}
    if _has_serializers(cls) or not isinstance(dumped, dict):
        raise UnclearError("it was written by its own serializers")
    if issubclass(cls, BaseModel) and cls.model_config.get("serialize_by_alias"):
        names = {field.serialization_alias: name for name, field in cls.model_fields.items()}
        dumped = {names.get(key, key): item for key, item in dumped.items()}
    hints = _hints(cls)
    return build(layout, {k: _nested(hints.get(k), item, build) for k, item in dumped.items()})


def _has_serializers(cls: Any) -> bool:
    if not issubclass(cls, BaseModel):
        return False
    own = cls.__pydantic_decorators__
    marks = [mark for field in cls.model_fields.values() for mark in field.metadata]
    found = [
        each.info for each in (*own.field_serializers.values(), *own.model_serializers.values())
    ]
    found += [mark for mark in marks if isinstance(mark, PlainSerializer | WrapSerializer)]
    return any(not each.when_used.startswith("json") for each in found)


def _hints(cls: Any) -> dict[str, Any]:
    if issubclass(cls, BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    try:
        return typing.get_type_hints(cls)
    except NameError as error:
        raise UnclearError("its annotations cannot be resolved") from error


def _nested(hint: Any, value: Any, build: Build) -> Any:
    hint = _bare(hint)
    origin, args = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, types.UnionType):
        return _nested(_choose(args, value), value, build)
    if not isinstance(origin, type):
        return value
    layout = layout_of(origin)
    if isinstance(layout, TupleLayout) and type(value) is list:
        value = dict(zip(layout.defaults, value, strict=False))
    if layout and (type(value) is dict or (issubclass(origin, RootModel) and value is not None)):
        return restore(layout, value, build)
    if type(value) is dict and issubclass(origin, abc.Mapping):
        hints = _hints(origin) if hasattr(origin, "__required_keys__") else {}
        other = args[-1] if args else None
        return {key: _nested(hints.get(key, other), item, build) for key, item in value.items()}
    if type(value) is list and origin is tuple:
        each = (
            args if len(args) == len(value) and ... not in args else [*args, None][:1] * len(value)
        )
        return tuple(_nested(*pair, build) for pair in zip(each, value, strict=True))
    if isinstance(value, list | abc.MutableSequence) and args:
        return type(value)(_nested(args[0], item, build) for item in value)  # type: ignore[call-arg]
    return value


def _bare(hint: Any) -> Any:
    while get_origin(hint) is Annotated or type(hint).__name__ == "TypeAliasType":
        hint = get_args(hint)[0] if get_origin(hint) is Annotated else hint.__value__
    return hint


def _choose(options: tuple[Any, ...], value: Any) -> Any:
    """The member of a union that a dump came from."""
    present = [_bare(option) for option in options if option is not type(None)]
    if len(present) == 1 or not isinstance(value, dict | list):
        return present[0] if len(present) == 1 else None
    objects, containers = [], []
    for option in present:
        origin = get_origin(option) or option
        if origin in (Union, types.UnionType):
            return _choose((*get_args(option), *(o for o in present if o is not option)), value)
        if not isinstance(origin, type) or origin in (str, bytes):
            continue
        if layout := layout_of(origin):
            objects.append(layout)
        elif issubclass(origin, abc.Mapping if isinstance(value, dict) else abc.Sequence):
            containers.append(option)
    if isinstance(value, list):
        objects = [layout for layout in objects if isinstance(layout, TupleLayout)]
    fitting = [layout.cls for layout in objects if _fits(layout, value)]
    candidates = fitting or containers or [layout.cls for layout in objects]
    if len(candidates) > 1 and (not containers or fitting or any(map(_names_object, containers))):
        raise UnclearError("a field of it could be of several types")
    return candidates[0] if candidates else None


def _names_object(hint: Any) -> bool:
    is_object = isinstance(hint, type) and layout_of(hint) is not None
    return is_object or any(map(_names_object, get_args(hint)))


def _fits(layout: Layout, value: Any) -> bool:
    if not isinstance(value, dict):
        return len(value) == len(layout.defaults)
    computed = getattr(layout.cls, "model_computed_fields", {})
    tags = {name: hint for name, hint in _hints(layout.cls).items() if get_origin(hint) is Literal}
    return value.keys() - computed.keys() == layout.defaults.keys() and all(
        value.get(name) in get_args(hint) for name, hint in tags.items()
    )
