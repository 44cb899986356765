"""An item's value as JSON text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from stepstore._util.text import first_line, sql_safe
from stepstore.errors import InvalidItemError

_ESCAPE = re.compile(r"\\(u0000|.)")


def json_text(value: Any, what: str) -> str:
    """Dates, UUIDs, sets, dataclasses and Pydantic models become their usual JSON."""
    if not isinstance(value, Mapping):
        raise InvalidItemError(f"{what} is a dict, and not a {type(value).__name__}.")
    try:
        return json.dumps(
            dict(value),
            default=to_jsonable_python,
            allow_nan=False,
            ensure_ascii=False,
            separators=(",", ":"),
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidItemError(f"{what} cannot be written as JSON: {first_line(error)}.") from error


def copy_for_jsonb(text: str) -> str:
    """jsonb can hold neither NUL nor a lone surrogate, so each gets a stand-in."""
    if "\\u0000" in text:
        text = _ESCAPE.sub(lambda escape: "\0" if escape[1] == "u0000" else escape[0], text)
    return sql_safe(text)
