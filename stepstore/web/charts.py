"""Reads the figures of the filtered sessions, and turns them into the lengths of bars."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from stepstore._util.text import escape_id, human_bytes
from stepstore._util.times import human_duration
from stepstore.history.reads import History
from stepstore.history.records import Stats
from stepstore.web.filters import Filters
from stepstore.web.rendering import money

_ROWS = 12
_PERIODS = 31
_MOST_NODES = 10_000
_SUMMED = ("input_tokens", "output_tokens", "cost", "unpriced_calls")

Figures = dict[str, Any]
Link = dict[str, Any]
"""The parameters of the list of sessions or, with an `id`, of one session's page."""


@dataclass(frozen=True, slots=True)
class Row:
    label: str
    link: Link | None
    values: tuple[float, float]
    figures: tuple[str, str]
    unpriced_calls: int = 0


@dataclass(frozen=True, slots=True)
class Chart:
    name: str
    title: str
    legend: tuple[str, str]
    """The second is empty in a chart of one series."""
    rows: list[Row]
    empty: str
    is_cut: bool = False
    shares_scale: bool = True

    def width(self, row: Row, series: int) -> float:
        scaled = (0, 1) if self.shares_scale else (series,)
        top = max(each.values[index] for each in self.rows for index in scaled)
        return round(100 * row.values[series] / (top or 1), 2)


async def read(
    history: History, filters: Filters, label: str
) -> tuple[dict[str, str], list[Chart]]:
    """The totals and the charts. Costs are also summed by the values of the `label`."""
    since, until, within = filters.since, filters.until, filters.typed
    by_hour = since and (until or datetime.now(UTC)) - since <= timedelta(hours=25)
    period = "hour" if by_hour else "day"
    selected: dict[str, Any] = {"since": since, "until": until, "labels": filters.labels}
    if filters.ask_about_steps:
        selected["among"] = await history.matching(**filters.arguments)
    elif search := filters.arguments["search"]:
        selected["among"] = await history.matching(search=search)

    async def costs(*by: str, limit: int | None = _ROWS + 1, **options: Any) -> list[Figures]:
        return await history.costs(by, limit=limit, **selected, **options)

    stats, periods, models, nodes, labels, sessions = await asyncio.gather(
        history.stats(**selected),
        costs(period, limit=None),
        costs("model"),
        costs("graph", "agent", "node", limit=_MOST_NODES),
        costs(label=label),
        costs("session_id"),
    )

    def chart(
        name: str,
        title: str,
        found: Sequence[Figures],
        describe: Callable[[Figures], tuple[str, Link | None]],
        most: int = _ROWS,
    ) -> Chart:
        rows = [_cost_row(*describe(each), each, stats.currency) for each in found[:most]]
        empty = "No model call in this time."
        return Chart(name, title, ("cost", "tokens"), rows, empty, len(found) > most, False)

    def of_label(row: Figures) -> tuple[str, Link | None]:
        if row["label"] is None:
            return f"No {label}", None
        others = [each for each in within["label"] if not each.startswith(f"{label}=")]
        return row["label"], within | {"label": [*others, f"{label}={row['label']}"]}

    def of_period(row: Figures) -> tuple[str, Link | None]:
        name, times = _period(row)
        return name, within | times

    def of_agent(row: Figures) -> tuple[str, Link | None]:
        name = _in_graph(row["agent"], row, stats) if row["agent"] else row["graph"]
        return name or "Root graph", _graph_link(row, within)

    def of_node(row: Figures) -> tuple[str, Link | None]:
        return _node_name(row, stats), _graph_link(row, within)

    return _totals(stats), [
        chart("periods", f"Cost by {period}", periods[::-1], of_period, _PERIODS),
        chart("models", "Cost by model", models, _of_model),
        chart("agents", "Cost by agent", _by_agent(nodes), of_agent),
        chart("nodes", "Cost by node", nodes, of_node),
        chart("labels", f"Cost by {label}", labels, of_label),
        chart("sessions", "Cost by session", sessions, _of_session),
        *_of_steps(stats, within),
    ]


def _by_agent(nodes: list[Figures]) -> list[Figures]:
    agents: dict[tuple[str | None, str | None], Figures] = {}
    for row in nodes:
        total = agents.setdefault((row["graph"], row["agent"]), row | dict.fromkeys(_SUMMED))
        for name in _SUMMED:
            if row[name] is not None:
                total[name] = (total[name] or 0) + row[name]
    return sorted(agents.values(), key=lambda each: (-(each["cost"] or 0), -each["input_tokens"]))


def _period(row: Figures) -> tuple[str, Link]:
    if "day" in row:
        return str(row["day"]), {"since": row["day"], "until": row["day"]}
    start, end = (f"{row['hour'] + timedelta(hours=n):%Y-%m-%d %H:%M}" for n in (0, 1))
    return f"{start} UTC", {"since": start, "until": end}


def _of_model(row: Figures) -> tuple[str, None]:
    return row["model"] or "No model named", None


def _of_session(row: Figures) -> tuple[str, Link | None]:
    name = row["session_id"]
    return ("Removed sessions", None) if name is None else (escape_id(name), {"id": name})


def _node_name(row: Figures, stats: Stats) -> str:
    return _in_graph(_of_agent(row["node"] or "No node", row), row, stats)


def _of_agent(name: str, row: Figures) -> str:
    return f"{row['agent']} / {name}" if row["agent"] else name


def _in_graph(name: str, row: Figures, stats: Stats) -> str:
    several = len({node["graph"] for node in stats.nodes}) > 1
    return f"{row['graph']} / {name}" if several and row["graph"] else name


def _graph_link(row: Figures, within: Link) -> Link:
    return within | {"graph": row["graph"]}


def _cost_row(label: str, link: Link | None, row: Figures, currency: str | None) -> Row:
    tokens = row["input_tokens"] + row["output_tokens"]
    figures = money(row["cost"], currency), f"{tokens:,}"
    return Row(label, link, (row["cost"] or 0, tokens), figures, row["unpriced_calls"])


def _of_steps(stats: Stats, within: Link) -> list[Chart]:
    def row(label: str, link: Link, a: Any, b: Any, show: Callable[[Any], str]) -> Row:
        return Row(label, link, (float(a or 0), float(b or 0)), (show(a or 0), show(b or 0)))

    def chart(name: str, title: str, legend: tuple[str, str], rows: list[Row], empty: str) -> Chart:
        largest = sorted(rows, key=lambda each: -sum(each.values))[:_ROWS]
        return Chart(name, title, legend, largest, empty, len(rows) > _ROWS)

    def seconds(value: float) -> str:
        return human_duration(timedelta(seconds=value))

    nodes = [(_node_name(n, stats), _graph_link(n, within), n) for n in stats.nodes]
    slow = [row(name, link, n["p50_seconds"], n["p95_seconds"], seconds) for name, link, n in nodes]
    failing = [
        row(name, link | {"failed": min(n["failures"], 1)}, n["failures"], n["retries"], _count)
        for name, link, n in nodes
        if n["failures"] or n["retries"]
    ]
    large = [
        row(escape_id(name), {"id": name}, s["payload_bytes"], s["stored_bytes"], human_bytes)
        for s in stats.largest
        for name in [s["session_id"]]
    ]
    tools = [
        Row(
            name, within | {"failed_tool": 1}, (each["failures"], 0), (_count(each["failures"]), "")
        )
        for each in stats.failed_tool_calls
        for name in [_of_agent(each["name"] or "A tool whose name is hidden", each)]
    ]
    untroubled = "Nothing has failed or been retried."
    return [
        chart(
            "duration", "Slowest nodes", ("median", "95th percentile"), slow, "No node has ended."
        ),
        chart("failures", "Failures and retries", ("failures", "retries"), failing, untroubled),
        chart("tools", "Failed tool calls", ("errors", ""), tools, "No tool call has failed."),
        chart(
            "storage",
            "Largest sessions",
            ("handed over", "stored"),
            large,
            "Nothing is stored yet.",
        ),
    ]


def _count(number: float) -> str:
    return f"{number:,.0f}"


def _totals(stats: Stats) -> dict[str, str]:
    costs = [row["cost"] for row in stats.tokens if row["cost"] is not None]
    unpriced = sum(row["unpriced_calls"] for row in stats.tokens)
    return {
        **({"Cost": money(sum(costs), stats.currency)} if costs else {}),
        "Model calls": _count(sum(row["calls"] for row in stats.tokens)),
        **({"Calls with no price": _count(unpriced)} if unpriced else {}),
        "Tokens": _count(sum(row["input_tokens"] + row["output_tokens"] for row in stats.tokens)),
        "Node runs": _count(sum(row["runs"] for row in stats.nodes)),
        "Failures": _count(sum(row["failures"] for row in stats.nodes)),
        "Failed tool calls": _count(sum(row["failures"] for row in stats.failed_tool_calls)),
        "Handed over": human_bytes(stats.storage["payload_bytes"]),
        "Stored": human_bytes(stats.storage["stored_bytes"]),
    }
