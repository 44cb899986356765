"""Each view, method, page and command, on a store and on one ten times its size."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median

import asyncpg
import httpx

from benchmarks import fill
from benchmarks.lab import Arena, Lab
from benchmarks.report import number, table
from stepstore import Stepstore
from stepstore.web import create_app
from tests.support.commands import stepstore_command

Question = Callable[[], Awaitable[object]]

_SESSION = "copy-7"
_USER = {"user_id": "user-7"}
_VIEWS = "sessions runs steps attempts messages tool_calls model_calls token_usage storage_usage"
_LAST_HOUR = "> now() - interval '1 hour'"
_PAGES = (
    "/",
    f"/session?id={_SESSION}",
    f"/step?id={fill.SESSION}&n=9",
    "/?status=waiting",
    "/charts",
)
_COMMANDS = "sessions", f"show {_SESSION}", f"export {fill.SESSION}", "hold --list"
_QUICK_SECONDS = 0.3


async def queries(lab: Lab) -> None:
    """every way of asking, at 100,000 steps and at a million"""
    sizes = [lab.scaled(steps) // fill.STEPS for steps in (100_000, 1_000_000)]
    found = []
    async with lab.arena("stepstore") as arena:
        await fill.record_original(arena, workload="replies")
        for first, last in zip([1, *sizes], sizes, strict=False):
            await fill.copy_session(arena, range(first, last))
            await lab.sql("CHECKPOINT")
            found.append(await _time_all(arena))
    head = [f"{sessions * fill.STEPS:,} steps, ms" for sessions in sizes]
    titles = "About one session, run, user or hour: at most twice the time", "About the whole store"
    for title, small, large in zip(titles, *found, strict=True):
        rows = ([n, *map(number, (small[n], large[n], large[n] / small[n]))] for n in small)
        table(title, ["Question", *head, "Ratio"], rows)


async def _time_all(arena: Arena) -> list[dict[str, float]]:
    sql = await asyncpg.connect(arena.url)
    async with Stepstore(arena.url) as store:
        transport = httpx.ASGITransport(create_app(store))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as browser:

            async def view(path: str) -> None:
                (await browser.get(path)).raise_for_status()

            narrow = await _narrow_sql(sql) | _narrow_methods(store)
            narrow |= {f"page {path}": partial(view, path) for path in _PAGES}
            narrow |= {f"stepstore {line}": partial(_command, arena, line) for line in _COMMANDS}
            whole = {
                "SELECT FROM node_stats": partial(sql.fetch, "SELECT * FROM stepstore.node_stats"),
                "stats()": store.history.stats,
                "prune, the plan": partial(store.prune, older_than="100000d"),
                "stepstore doctor": partial(stepstore_command, arena.url, "doctor"),
            }
            times = [
                {n: await _milliseconds(ask) for n, ask in each.items()} for each in (narrow, whole)
            ]
    await sql.close()
    return times


async def _narrow_sql(sql: asyncpg.Connection) -> dict[str, Question]:
    run_id = await sql.fetchval("SELECT run_id FROM stepstore.runs WHERE session_id = $1", _SESSION)
    user = f"""labels @> '{{"user_id": "{_USER["user_id"]}"}}'"""
    sources = [
        *(f"{view} WHERE session_id = '{_SESSION}'" for view in _VIEWS.split()),
        f"steps WHERE run_id = '{run_id}'",
        f"steps WHERE workflow_id = '{_SESSION}'",
        f"steps WHERE started_at {_LAST_HOUR}",
        "steps ORDER BY started_at DESC LIMIT 20",
        f"runs WHERE run_id = '{run_id}'",
        f"sessions WHERE {user}",
        "sessions WHERE status = 'waiting'",
        f"token_usage WHERE {user}",
        f"model_calls WHERE called_at {_LAST_HOUR}",
    ]
    return {
        source.replace(run_id, "…"): partial(sql.fetch, f"SELECT * FROM stepstore.{source}")
        for source in sources
    }


def _narrow_methods(store: Stepstore) -> dict[str, Question]:
    history, hour_ago = store.history, datetime.now(UTC) - timedelta(hours=1)

    async def stream() -> None:
        async for _ in history.stream(since=hour_ago):
            pass

    async def exact() -> None:
        step = await history.step(fill.SESSION, 9)
        for read in (history.input, history.delta, history.attempts, store.state_at):
            await read(step)

    of_session = history.session, history.runs, history.steps, history.messages, history.storage
    return {f"{ask.__name__}(id)": partial(ask, _SESSION) for ask in of_session} | {
        "sessions()": history.sessions,
        "sessions(status='waiting')": partial(history.sessions, status="waiting"),
        "sessions(labels=)": partial(history.sessions, labels=_USER),
        "sessions(since=)": partial(history.sessions, since=hour_ago),
        "sessions(search=a rare word)": partial(history.sessions, search="zyzzyva"),
        "sessions(search=part of an id)": partial(history.sessions, search="rigina"),
        "sessions(search=a label)": partial(history.sessions, search="user-7"),
        "stats(labels=)": partial(history.stats, labels=_USER),
        "stream(since=)": stream,
        "a step's exact values": exact,
        "hold(id)": partial(store.hold, "copy-8"),
        "prune(labels=), the plan": partial(store.prune, older_than="0s", labels=_USER),
    }


async def _command(arena: Arena, line: str) -> None:
    finished = await stepstore_command(arena.url, *line.split())
    if finished.code:
        raise RuntimeError(f"stepstore {line} failed: {finished}")


async def _milliseconds(ask: Question) -> float:
    """The median of nine tries, or the only one if that is slow."""
    times: list[float] = []
    while len(times) < 9 and sum(times) < _QUICK_SECONDS:
        began = time.perf_counter()
        await ask()
        times.append(time.perf_counter() - began)
    return median(times) * 1000
