"""Turns a namespace's figures into the lengths of bars."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from stepstore._util.text import escape_id, human_bytes
from stepstore._util.times import human_duration
from stepstore.history_sink.records import Stats

_ROWS = 12
_DAYS = 30

Figures = tuple[str, float, float]


@dataclass(frozen=True, slots=True)
class Row:
    label: str
    widths: tuple[float, float]
    figures: tuple[str, str]


@dataclass(frozen=True, slots=True)
class Chart:
    name: str
    title: str
    legend: tuple[str, str]
    rows: list[Row]
    empty: str


def _rows(figures: Sequence[Figures], show: Callable[[float], str]) -> list[Row]:
    top = max((max(a, b) for _, a, b in figures), default=0) or 1
    return [
        Row(label, (round(100 * a / top, 2), round(100 * b / top, 2)), (show(a), show(b)))
        for label, a, b in figures
    ]


def _largest(figures: Sequence[Figures]) -> list[Figures]:
    return sorted(figures, key=lambda row: -row[1] - row[2])[:_ROWS]


def _count(number: float) -> str:
    return f"{number:,.0f}"


def _tokens(stats: Stats, label: Callable[[dict[str, Any]], str]) -> list[Figures]:
    read: Counter[str] = Counter()
    written: Counter[str] = Counter()
    for row in stats.tokens:
        read[label(row)] += row["input_tokens"]
        written[label(row)] += row["output_tokens"]
    return [(name, read[name], written[name]) for name in sorted(read)]


def charts(stats: Stats) -> list[Chart]:
    several = len({row["graph"] for row in stats.nodes}) > 1
    nodes = [
        (f"{row['graph']} / {row['node']}" if several and row["graph"] else row["node"], row)
        for row in stats.nodes
    ]
    durations = [(name, n["p50_seconds"] or 0, n["p95_seconds"] or 0) for name, n in nodes]
    trouble = [(name, n["failures"], n["retries"]) for name, n in nodes]
    sizes = [
        (escape_id(row["session_id"]), row["payload_bytes"], row["stored_bytes"])
        for row in stats.largest
    ]
    no_tokens = "No node has returned a message with token counts."
    return [
        Chart(
            "duration",
            "Slowest nodes",
            ("median", "95th percentile"),
            _rows(_largest(durations), lambda s: human_duration(timedelta(seconds=s))),
            "No node has finished yet.",
        ),
        Chart(
            "failures",
            "Failures and retries",
            ("failures", "retries"),
            _rows(_largest([row for row in trouble if row[1] or row[2]]), _count),
            "Nothing has failed or been retried.",
        ),
        Chart(
            "days",
            "Tokens by day",
            ("input", "output"),
            _rows(_tokens(stats, lambda row: str(row["day"]))[-_DAYS:], _count),
            no_tokens,
        ),
        Chart(
            "models",
            "Tokens by model",
            ("input", "output"),
            _rows(_largest(_tokens(stats, lambda row: row["model"] or "unnamed")), _count),
            no_tokens,
        ),
        Chart(
            "storage",
            "Largest sessions",
            ("handed over", "stored"),
            _rows(sizes, human_bytes),
            "Nothing is stored yet.",
        ),
    ]


def totals(stats: Stats) -> dict[str, str]:
    costs = [row["cost"] for row in stats.tokens if row["cost"] is not None]
    tokens = sum(row["input_tokens"] + row["output_tokens"] for row in stats.tokens)
    return {
        "Node runs": _count(sum(row["runs"] for row in stats.nodes)),
        "Failures": _count(sum(row["failures"] for row in stats.nodes)),
        "Tokens": _count(tokens),
        **({"Cost of priced models": f"{sum(costs):,.2f}"} if costs else {}),
        "Handed over": human_bytes(stats.storage["payload_bytes"]),
        "Stored": human_bytes(stats.storage["stored_bytes"]),
    }
