"""Commands that read history."""

import csv
import sys
from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stepstore._util.json_text import public_fields, to_json
from stepstore._util.text import escape_id, human_bytes, printable
from stepstore._util.times import parse_time
from stepstore.cli.context import Json, Local, Namespace, asynchronous, open_store
from stepstore.cli.output import note, print_json, print_table, print_value, say
from stepstore.errors import ConfigurationError

if TYPE_CHECKING:
    from stepstore.history_sink.records import Step
    from stepstore.store import Stepstore

app = typer.Typer()

Graph = Annotated[str | None, typer.Option(help="Only this graph.")]
Status = Annotated[str | None, typer.Option(help="Only this status.")]
_TIME_HELP = "A date, a time (UTC unless it has an offset), or a duration ago such as 36h."


class Format(StrEnum):
    jsonl = "jsonl"
    csv = "csv"


@app.command()
@asynchronous
async def sessions(
    search: Annotated[str | None, typer.Argument(help="Any part of an id.")] = None,
    status: Status = None,
    graph: Graph = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000)] = 50,
    offset: Annotated[int, typer.Option(min=0, max=2**31)] = 0,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List sessions, the most recently active first."""
    from stepstore.history_sink.reads import SESSION_STATUSES

    status = _one_of(SESSION_STATUSES, status)
    async with open_store(namespace=namespace) as opened:
        found = await opened.store.history.sessions(
            search=search, status=status, graph=graph, limit=limit + 1, offset=offset
        )
    if as_json:
        print_json(found[:limit])
    elif found:
        print_table(
            ["session", "status", "graphs", "runs", "steps", "failed", "last active (UTC)"],
            [
                (
                    escape_id(s.session_id),
                    s.status,
                    ", ".join(s.graphs),
                    s.runs,
                    s.steps,
                    s.failed_steps,
                    s.last_active_at,
                )
                for s in found[:limit]
            ],
        )
    else:
        note(f"No sessions found in namespace {opened.store.namespace!r}.")
    if len(found) > limit:
        note(f"There are more: add --offset {offset + limit}.")


@app.command()
@asynchronous
async def show(
    session: Annotated[str, typer.Argument(help="Its id, as `sessions` lists it.")],
    step: Annotated[
        int | None, typer.Option(help="A step's # in the list: show its input, delta and state.")
    ] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List a session's steps, or show one of them exactly."""
    async with open_store(namespace=namespace) as opened:
        history = opened.store.history
        session = await history.resolve(session)
        if step is not None:
            await _show_step(opened.store, await history.step(session, step), as_json)
            return
        steps = [each async for each in history.stream(session)]
    (print_json if as_json else print_steps)(steps)


async def _show_step(store: "Stepstore", step: "Step", as_json: bool) -> None:
    history = store.history
    attempts = await history.attempts(step)
    exact = {
        "input": await history.input(step),
        "delta": await history.delta(step),
        "interrupts": await history.interrupts(step),
        "state": await store.state_at(step),
    }
    if as_json:
        error = await history.error(step)
        print_json(public_fields(step) | exact | {"error": error, "attempts": attempts})
        return
    print_steps([step])
    if len(attempts) > 1 or step.error:
        say()
        print_table(
            ["attempt", "status", "started (UTC)", "error"],
            [(each.attempt, each.status, each.started_at, each.error) for each in attempts],
        )
    titles = {"state": "State after this superstep"}
    for name, value in exact.items():
        if name == "delta" or value not in (None, []):
            print_value(titles.get(name, name.capitalize()), value)


def print_steps(steps: Sequence["Step"]) -> None:
    def outcome(step: "Step") -> str:
        text = step.error or (", ".join(step.delta) if isinstance(step.delta, dict) else "")
        return text if len(text) <= 60 else text[:59] + "\N{HORIZONTAL ELLIPSIS}"

    print_table(
        ["#", "step", "node", "kind", "attempt", "status", "time", "updated"],
        [
            (s.number, s.step, s.node, s.kind, s.attempt, s.status, s.duration, outcome(s))
            for s in steps
        ],
    )


@app.command()
@asynchronous
async def stats(namespace: Namespace = None, as_json: Json = False) -> None:
    """Summarise nodes, tokens and storage."""
    async with open_store(namespace=namespace) as opened:
        found = await opened.store.history.stats()
    if as_json:
        print_json(found)
        return
    for rows in (found.nodes, found.tokens):
        if rows:
            print_table(
                [name.replace("_", " ") for name in rows[0]],
                [
                    [round(v, 4) if isinstance(v, float) else v for v in row.values()]
                    for row in rows
                ],
            )
            say()
    storage = found.storage
    say(
        f"{human_bytes(storage['payload_bytes'])} handed over in {storage['blobs']:,} blobs; "
        f"{human_bytes(storage['stored_bytes'])} stored, "
        f"{human_bytes(storage['s3_bytes'])} of it in S3."
    )


@app.command()
@asynchronous
async def export(
    session: Annotated[str | None, typer.Argument(help="Default: every session.")] = None,
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.jsonl,
    since: Annotated[str | None, typer.Option(help=_TIME_HELP)] = None,
    until: Annotated[str | None, typer.Option(help="The same; not included.")] = None,
    graph: Graph = None,
    status: Status = None,
    namespace: Namespace = None,
    local: Local = False,
) -> None:
    """Write one line for each step to standard output, with the exact value in `delta`."""
    from stepstore.history_sink.reads import STEP_STATUSES
    from stepstore.history_sink.records import Step

    filters: dict[str, Any] = {
        "since": since and parse_time(since),
        "until": until and parse_time(until),
        "graph": graph,
        "status": _one_of(STEP_STATUSES, status),
    }
    table = csv.writer(sys.stdout, lineterminator="\n")
    # A small cache: each value is read once.
    async with open_store(namespace=namespace, local=local, cache_size=8 * 1024 * 1024) as opened:
        history = opened.store.history
        if session is not None:
            session = (await history.session(await history.resolve(session))).session_id
        if format is Format.csv:
            table.writerow(name for name in Step.__slots__ if not name.startswith("_"))
        async for step in history.stream(session, **filters):
            row = public_fields(step)
            row["delta"], row["error"] = await history.delta(step), await history.error(step)
            row["delta_complete"] = step.delta_complete or row["delta"] is not None
            if format is Format.jsonl:
                print(to_json(row))
            else:
                table.writerow(_csv_cell(name, value) for name, value in row.items())


def _csv_cell(name: str, value: Any) -> Any:
    if value is None:
        return ""
    if name == "delta":
        return to_json(value)  # JSON starts no formula: a string starts with a quote.
    if not isinstance(value, str):
        return value.isoformat() if hasattr(value, "isoformat") else value
    text = escape_id(value) if name.endswith("_id") else printable(value)
    # A spreadsheet would run these as formulas.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _one_of(known: Sequence[str], typed: str | None) -> str | None:
    if typed is None:
        return None
    status = typed.strip().lower().replace("-", "_").replace(" ", "_")
    status = status.replace("canceled", "cancelled")
    if status not in known:
        raise ConfigurationError(f"Unknown status {typed!r}. Use one of: {', '.join(known)}.")
    return status
