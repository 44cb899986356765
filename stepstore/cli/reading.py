"""Commands that read history."""

import csv
import sys
from collections.abc import AsyncIterable, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stepstore._util.json_text import public_fields, to_json
from stepstore._util.text import escape_id, printable
from stepstore._util.times import parse_time
from stepstore.cli.context import Json, Label, Local, Namespace, asynchronous, labels_of, open_store
from stepstore.cli.cursor_file import CursorFile
from stepstore.cli.output import note, print_json, print_table, print_value, say
from stepstore.errors import ConfigurationError, NotFoundError

if TYPE_CHECKING:
    from stepstore.history.reads import History
    from stepstore.history.records import Step
    from stepstore.store import Stepstore

app = typer.Typer()

Graph = Annotated[str | None, typer.Option(help="Only this graph.")]
Status = Annotated[str | None, typer.Option(help="Only this status.")]
_TIME_HELP = "A date, a time (UTC unless it has an offset), or a duration ago such as 36h."
Since = Annotated[str | None, typer.Option(help=_TIME_HELP)]
Until = Annotated[str | None, typer.Option(help="The same; not included.")]


class Format(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    conversations = "conversations"


@app.command()
@asynchronous
async def sessions(
    search: Annotated[
        str | None,
        typer.Argument(
            help="Words in messages, any part of a session's or workflow's id, or a label."
        ),
    ] = None,
    search_option: Annotated[str | None, typer.Option("--search", hidden=True)] = None,
    label: Label = None,
    since: Since = None,
    until: Until = None,
    status: Status = None,
    graph: Graph = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000)] = 50,
    offset: Annotated[int, typer.Option(min=0, max=2**31)] = 0,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List sessions, the most recently active first."""
    from stepstore.history.reads import SESSION_STATUSES
    from stepstore.sessions.labels import describe

    status, search = _one_of(SESSION_STATUSES, status), search or search_option
    async with open_store(namespace=namespace) as opened:
        found = await opened.store.history.sessions(
            search=search,
            labels=labels_of(label),
            since=since,
            until=until,
            status=status,
            graph=graph,
            limit=limit + 1,
            offset=offset,
        )
        if search and not await opened.store.history.searches_messages():
            note("Content is encoded here, so only ids and labels were searched.")
        elif search and await opened.store.history.awaits_backfill():
            note("Messages from before the upgrade were not searched. Run `stepstore backfill`.")
    if as_json:
        print_json(found[:limit])
    elif found:
        labelled = any(s.labels for s in found[:limit])
        print_table(
            ["session", "status", "graphs", "runs", "steps", "failed", "last active (UTC)"]
            + ["labels"] * labelled,
            [
                (
                    escape_id(s.session_id),
                    "running, task failing" if s.status == "running" and s.error else s.status,
                    ", ".join(s.graphs),
                    s.runs,
                    s.steps,
                    s.failed_steps,
                    s.last_active_at,
                    *[describe(s.labels)] * labelled,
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
        error = (await history.session(session)).error
    (print_json if as_json else print_steps)(steps)
    if error and not as_json:
        print_value("Error", error)


async def _show_step(store: "Stepstore", step: "Step", as_json: bool) -> None:
    from stepstore.errors import NeedsGraphError

    history = store.history
    attempts = await history.attempts(step)
    exact = {
        "input": await history.input(step),
        "delta": await history.delta(step),
        "interrupts": await history.interrupts(step),
        "state": None,
    }
    try:
        exact["state"] = await store.state_at(step)
    except NeedsGraphError as problem:
        note(str(problem))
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
async def export(
    session: Annotated[str | None, typer.Argument(help="Default: every session.")] = None,
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.jsonl,
    label: Label = None,
    since: Since = None,
    until: Until = None,
    graph: Graph = None,
    status: Status = None,
    cursor: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write only the steps that are new or corrected since the last export with this file.",
        ),
    ] = None,
    namespace: Namespace = None,
    local: Local = False,
) -> None:
    """Write one line for each step, with the exact value in `delta`, or for each conversation."""
    from stepstore.history.reads import SESSION_STATUSES, STEP_STATUSES

    of_sessions = format is Format.conversations
    if cursor and (of_sessions or since or until):
        raise ConfigurationError(
            "--cursor exports steps, from wherever it last stopped. Leave out --since, --until "
            "and --format conversations."
        )
    filters: dict[str, Any] = {
        "labels": labels_of(label),
        "since": since and parse_time(since),
        "until": until and parse_time(until),
        "graph": graph,
        "status": _one_of(SESSION_STATUSES if of_sessions else STEP_STATUSES, status),
    }
    # A small cache: each value is read once.
    async with open_store(namespace=namespace, local=local, cache_size=8 * 1024 * 1024) as opened:
        history = opened.store.history
        if session is not None:
            session = (await history.session(await history.resolve(session))).session_id
        if of_sessions:
            await _export_conversations(history, session, filters)
        elif cursor:
            del filters["since"], filters["until"]
            with CursorFile(cursor) as file:
                changes = await history.changes(file.read(), session_id=session, **filters)
                await _export_steps(history, changes, format, with_keys=True)
                sys.stdout.flush()  # If the reader is gone, this raises and the cursor stays.
                file.write(changes.cursor)
        else:
            await _export_steps(history, history.stream(session, **filters), format)


async def _export_conversations(
    history: "History", only: str | None, filters: dict[str, Any]
) -> None:
    from stepstore.conversations.openai_format import to_openai

    # One list, since pages would shift as sessions become active.
    for session in await history.sessions(search=only, limit=None, **filters):
        if only not in (None, session.session_id):
            continue
        with suppress(NotFoundError):
            if messages := to_openai(await history.conversation(session.session_id)):
                line = {"id": session.session_id, "labels": session.labels, "messages": messages}
                print(to_json(line))


async def _export_steps(
    history: "History", steps: AsyncIterable["Step"], format: Format, *, with_keys: bool = False
) -> None:
    from stepstore.history.records import Step

    table = csv.writer(sys.stdout, lineterminator="\n")
    if format is Format.csv:
        names = (name for name in Step.__slots__ if not name.startswith("_"))
        table.writerow([*names, "labels", *["key"] * with_keys])
    session = None
    async for step in steps:
        if session is None or session.session_id != step.session_id:
            session = await history.session(step.session_id)
        row = (
            public_fields(step)
            | {"labels": session.labels}
            | ({"key": step.key} if with_keys else {})
        )
        row["delta"], row["error"] = await history.delta(step), await history.error(step)
        row["delta_complete"] = step.delta_complete or row["delta"] is not None
        if format is Format.jsonl:
            print(to_json(row))
        else:
            table.writerow(_csv_cell(name, value) for name, value in row.items())


def _csv_cell(name: str, value: Any) -> Any:
    if value is None:
        return ""
    if name in ("delta", "labels"):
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
