"""Printing. Stored text is never read as markup, and its control characters are spelled out."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepstore._util.concurrency import Progress
from stepstore._util.json_text import to_json
from stepstore._util.text import printable
from stepstore._util.times import human_duration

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


def print_json(value: Any) -> None:
    print(to_json(value, indent=2))


def print_value(title: str, value: Any) -> None:
    say(f"\n{title}\n{to_json(value, indent=2, ensure_ascii=False)}")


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
def progress() -> Iterator[Progress]:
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
