"""The templates and static files, and how the templates write values and addresses."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import FileResponse

from stepstore._util.text import escape_id, printable
from stepstore._util.times import human_duration
from stepstore.web.parameters import DATE

# Besides line breaks, the spaces and joiners that ordinary text and emoji need.
_HARMLESS = "\n\r\t\u00a0\u200c\u200d\u202f\u3000"
_DEFAULTS = (("page", 1), ("from", 1))


def _visible(value: Any) -> Any:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value, keep=_HARMLESS)
    return "" if value is None else value


def _ago(moment: datetime) -> str:
    passed = datetime.now(UTC) - moment
    return f"{human_duration(passed)} ago" if passed.total_seconds() >= 60 else "just now"


def static_file(name: str) -> FileResponse:
    path = Path(__file__).with_name("static") / name
    return FileResponse(path, headers={"Cache-Control": "private, max-age=300"})


def urls(request: Request) -> Callable[..., str]:
    """Makes addresses under the path where the app is mounted."""
    root = quote(request.scope.get("root_path", "").rstrip("/"))

    def url(path: str = "", id: str | None = None, **query: Any) -> str:
        fields = {} if id is None else {"id": escape_id(id)}
        fields |= {k: v for k, v in query.items() if v and (k, v) not in _DEFAULTS}
        return f"{root}/{path}?{urlencode(fields, True, errors='replace')}".removesuffix("?")

    return url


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
    environment.tests["date"] = DATE.fullmatch
    return environment
