"""The templates, and how they write values."""

from datetime import UTC, datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from stepstore._util.text import escape_id, printable
from stepstore._util.times import human_duration

# Besides line breaks, the spaces and joiners that ordinary text and emoji need.
_HARMLESS = "\n\r\t\u00a0\u200c\u200d\u202f\u3000"


def _visible(value: Any) -> Any:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value, keep=_HARMLESS)
    return "" if value is None else value


def _ago(moment: datetime) -> str:
    passed = datetime.now(UTC) - moment
    return f"{human_duration(passed)} ago" if passed.total_seconds() >= 60 else "just now"


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("stepstore.web"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        listed=escape_id,
        ago=_ago,
        duration=lambda length: "" if length is None else human_duration(length),
        moment=lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
        number=lambda number: f"{number:,}",
        words=lambda status: status.replace("_", " "),
    )
    return environment
