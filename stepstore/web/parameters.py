"""Reads a page's parameters from its address. A bad one gives a page that says why."""

import re
from datetime import datetime, timedelta

from starlette.exceptions import HTTPException
from starlette.requests import Request

from stepstore._util.text import unescape_id
from stepstore._util.times import parse_time

DATE = re.compile(r"\d{4}-\d\d-\d\d")


def texts(request: Request, *names: str) -> dict[str, str]:
    return {name: request.query_params.get(name, "").strip() for name in names}


def session_id(request: Request) -> str:
    if "id" not in request.query_params:
        raise HTTPException(400, "The address names no session. Add ?id=SESSION.")
    return unescape_id(request.query_params["id"])


def number(request: Request, name: str, default: int | None = None) -> int:
    typed = request.query_params.get(name, str(default))
    if not re.fullmatch("[1-9][0-9]{0,8}", typed):
        raise HTTPException(400, f"`{name}` is a whole number from 1.")
    return int(typed)


def optional_number(request: Request, name: str) -> int | None:
    return number(request, name) if name in request.query_params else None


def time_range(since: str, until: str) -> tuple[datetime | None, datetime | None]:
    """A date as `until` includes that day."""
    start, end = (parse_time(typed) if typed else None for typed in (since, until))
    if any(moment and not 1 < moment.year < 9999 for moment in (start, end)):
        raise HTTPException(400, "A date's year is from 2 to 9998.")
    return start, end + timedelta(days=1) if end and DATE.fullmatch(until) else end
