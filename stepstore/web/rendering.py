"""The templates and static files, and how the templates write values and addresses."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import FileResponse

from stepstore._util.text import escape_id, printable
from stepstore._util.times import human_duration
from stepstore.history.records import Session, Spend, Step
from stepstore.web.parameters import DATE

# Besides line breaks, the spaces and joiners that ordinary text and emoji need.
_HARMLESS = "\n\r\t\u00a0\u200c\u200d\u202f\u3000"
_LONGEST_PART = 24


def _visible(value: Any) -> Any:
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value, keep=_HARMLESS)
    return "" if value is None else value


def _ago(moment: datetime) -> str:
    passed = datetime.now(UTC) - moment
    return f"{human_duration(passed)} ago" if passed.total_seconds() >= 60 else "just now"


def money(cost: float | None, currency: str | None) -> str:
    if cost is None:
        return "no price"
    places = 6 if 0 < cost < 0.001 else 4 if 0 < cost < 1 else 2
    amount = f"{cost:,.{places}f}"
    return f"${amount}" if currency == "USD" else f"{amount} {currency or ''}".strip()


def spend_of(spender: Session | Step) -> Spend:
    unpriced = spender.unpriced_calls if isinstance(spender, Session) else 0
    return Spend(spender.tokens or 0, spender.cost, unpriced)


def _counted(names: list[str]) -> str:
    """Such as `search x2, refund`."""
    times = "\N{MULTIPLICATION SIGN}"
    listed = (name if n == 1 else f"{name} {times}{n}" for name, n in Counter(names).items())
    return ", ".join(listed)[:200]


def _name_parts(name: str) -> Iterator[str]:
    """A name may break after a dot or a slash and, where that is not enough, an underscore."""
    for part in re.split("(?<=[./])", name):
        yield from re.split("(?<=[^_]_)", part) if len(part) > _LONGEST_PART else [part]


def static_file(name: str) -> FileResponse:
    path = Path(__file__).with_name("static") / name
    return FileResponse(path, headers={"Cache-Control": "private, max-age=300"})


def urls(request: Request) -> Callable[..., str]:
    """Makes addresses under the path where the app is mounted."""
    root = quote(request.scope.get("root_path", "").rstrip("/"))

    def url(path: str = "", id: str | None = None, **query: Any) -> str:
        fields = {} if id is None else {"id": escape_id(id)}
        fields |= {k: v for k, v in query.items() if v}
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
        counted=_counted,
        kind=lambda row: type(row).__name__,
        money=money,
        name_parts=_name_parts,
        spend=spend_of,
        since=lambda moment: max(datetime.now(UTC) - moment, timedelta()),
        duration=lambda length: "" if length is None else human_duration(length),
        moment=lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
        number=lambda number: f"{number:,}",
        words=lambda status: status.replace("_", " "),
    )
    environment.tests["date"] = DATE.fullmatch
    return environment
