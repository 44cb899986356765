"""Takes a serialized value apart and puts it together, without reviving any object in it.

So a backend can take a run over although only the workers have the graph's classes.
"""

from typing import Any

import ormsgpack

from stepstore.values.plain import FIELDS_FORMAT, Typed, typed_value

Object = ormsgpack.Ext


def load(typed: Typed) -> Any:
    """Dicts, lists and scalars come as they are, and anything else as an `Object`."""
    if typed[0] != FIELDS_FORMAT:
        return typed_value(typed)
    return ormsgpack.unpackb(typed[1], ext_hook=Object)


def dump(value: Any) -> Typed:
    return FIELDS_FORMAT, ormsgpack.packb(value)


def plain(value: Any) -> Any:
    """With each object as its fields."""
    return typed_value(dump(value))
