"""Printing. Stored text is never read as markup, and its control characters are spelled out."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepstore.text import printable
from stepstore.times import human_duration

_COLOURS = {
    "completed": "green",
    "ok": "green",
    "running": "cyan",
    "waiting": "yellow",
    "interrupted": "yellow",
    "failed": "red",
    "timed_out": "red",
}
_LOG_PROGRESS_SECONDS = 2


def say(text: str = "") -> None:
    print(printable(text, keep="\n"), flush=True)


def note(text: str) -> None:
    """To standard error, so that it stays out of pipes."""
    print(printable(text), file=sys.stderr, flush=True)


def _plain(value: Any) -> Any:
    from stepstore.history_sink.values import jsonable

    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if not name.startswith("_")}
    return value.total_seconds() if isinstance(value, timedelta) else jsonable(value)


def to_json(value: Any, indent: int | None = None) -> str:
    """Valid JSON in plain ASCII. JSON has no NaN or Infinity, so those become strings."""
    try:
        return json.dumps(value, default=_plain, indent=indent, allow_nan=False)
    except ValueError:
        finite = json.loads(json.dumps(value, default=_plain), parse_constant=str)
        return json.dumps(finite, indent=indent)


def print_json(value: Any) -> None:
    print(to_json(value, indent=2))


def print_value(title: str, value: Any) -> None:
    say(f"\n{title}\n{json.dumps(value, default=_plain, indent=2, ensure_ascii=False)}")


def _cell(value: Any) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, timedelta):
        return human_duration(value)
    return "" if value is None else f"{value:,}" if type(value) is int else printable(str(value))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        cells = [_cell(value) for value in row]
        colours = (
            _COLOURS.get(c, "") if h == "status" else ""
            for h, c in zip(headers, cells, strict=True)
        )
        table.add_row(*map(Text, cells, colours))
    # In a pipe nothing is folded, so that an id can be cut from its line.
    Console(width=None if sys.stdout.isatty() else 1_000_000).print(table)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A status line on a terminal, and an occasional line in a log."""
    if sys.stderr.isatty():
        with Console(stderr=True).status("") as status:
            yield lambda message: status.update(Text(printable(message)))
        return
    last = 0.0

    def log(message: str) -> None:
        nonlocal last
        if time.monotonic() - last > _LOG_PROGRESS_SECONDS:
            last = time.monotonic()
            note(message)

    yield log
