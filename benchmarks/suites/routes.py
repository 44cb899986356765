"""The API's routes, through the SDK: beside `langgraph dev`, and on a small and a large store."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable
from statistics import median
from typing import TypeVar

from langgraph_sdk import get_client
from langgraph_sdk.client import LangGraphClient

from benchmarks import agent_servers, fill
from benchmarks.lab import Lab
from benchmarks.report import at_most, number, table, targets
from benchmarks.suites.turn import AGENT

T = TypeVar("T")

_QUESTION = {"messages": [{"role": "user", "content": "Where is my order?"}]}
_AT_ONCE = 10
_TRIES = 5


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)

    async def __call__(self, name: str, call: Awaitable[T]) -> T:
        began = time.perf_counter()
        result = await call
        self.seconds[name].append(time.perf_counter() - began)
        return result

    @property
    def milliseconds(self) -> dict[str, float]:
        return {name: 1000 * median(times) for name, times in self.seconds.items()}


async def _chat(api: LangGraphClient, turns: int) -> str:
    thread = (await api.threads.create(metadata={"owner": "ann"}))["thread_id"]
    for _ in range(turns):
        await api.runs.wait(thread, "agent", input=_QUESTION)
    return thread


async def _chats(api: LangGraphClient, count: int, turns: int) -> None:
    for done in range(0, count, _AT_ONCE):
        await asyncio.gather(*(_chat(api, turns) for _ in range(min(_AT_ONCE, count - done))))


async def reads(lab: Lab) -> None:
    """100 threads with their values, and a thread's last 10 states, beside `langgraph dev`"""
    found = []
    for contender in ("stepstore", "langgraph-dev"):
        async with lab.arena(contender) as arena:
            with agent_servers.serving(arena, AGENT) as address:
                api, timed = get_client(url=address, api_key=None), Stopwatch()
                _, thread = await asyncio.gather(
                    _chats(api, lab.scaled(100) - 1, 3), _chat(api, lab.scaled(50))
                )
                for when in ("the first time", *["again"] * _TRIES):
                    threads = await timed(f"100 threads, {when}", api.threads.search(limit=100))
                    states = await timed(f"10 states, {when}", api.threads.get_history(thread))
                    if not all(each["values"]["messages"] for each in (*threads, states[9])):
                        raise RuntimeError(f"{contender} left out values.")
                found.append(timed.milliseconds)
    ours, theirs = found
    rows = ([name, number(ours[name]), number(theirs[name])] for name in ours)
    table("Reads over HTTP", ["Read", "stepstore api, ms", "langgraph dev, ms"], rows)
    targets("Over langgraph dev", [at_most(name, ours[name] / theirs[name], 1) for name in ours])


async def routes(lab: Lab) -> None:
    """each route, on a new store and on one with 100,000 steps, 3,000 threads and a long chat"""
    async with lab.arena("stepstore") as arena:
        with agent_servers.serving(arena, AGENT) as address:
            api = get_client(url=address, api_key=None)
            small = await _time_all(api, await _chat(api, 3))
            await fill.record_original(arena, workload="replies")
            await fill.copy_session(arena, range(10_000, 10_000 + lab.scaled(2000)))
            await _chats(api, lab.scaled(3000), 0)
            long = await _chat(api, lab.scaled(200))
            await arena.sql("ANALYZE")
            large = await _time_all(api, long)
    rows = ([name, number(small[name]), number(large[name])] for name in small)
    table("Routes", ["The SDK's call", "Small, ms", "Large, ms"], rows)


async def _time_all(api: LangGraphClient, thread: str) -> dict[str, float]:
    timed = Stopwatch()
    for _ in range(_TRIES):
        await _time_threads(api, timed, thread)
        await _time_runs(api, timed, thread)
        await _time_assistants(api, timed)
        await _time_crons_and_items(api, timed)
    return timed.milliseconds


async def _time_threads(api: LangGraphClient, timed: Stopwatch, thread: str) -> None:
    threads, owned = api.threads, {"owner": "ann"}
    await timed("threads.create", threads.create())
    await timed("threads.get", threads.get(thread))
    await timed("threads.update", threads.update(thread, metadata={"at": time.time()}))
    await timed("threads.search", threads.search(metadata=owned))
    await timed("threads.search(status=)", threads.search(status="interrupted"))
    await timed("threads.search(values=)", threads.search(values={"topic": "none"}))
    await timed("threads.count", threads.count(metadata=owned))
    await timed("threads.get_state", threads.get_state(thread))
    await timed("threads.get_history", threads.get_history(thread))
    copy = (await timed("threads.copy", threads.copy(thread)))["thread_id"]
    await timed("threads.update_state", threads.update_state(copy, _QUESTION, as_node="tools"))
    await timed("threads.delete", threads.delete(copy))


async def _time_runs(api: LangGraphClient, timed: Stopwatch, thread: str) -> None:
    async def read(stream) -> None:
        async for _ in stream:
            pass

    runs = api.runs
    await timed("runs.wait", runs.wait(thread, "agent", input=_QUESTION))
    await timed("runs.wait, with no thread", runs.wait(None, "agent", input=_QUESTION))
    await timed("runs.stream of values", read(runs.stream(thread, "agent", input=_QUESTION)))
    run = (await timed("runs.create", runs.create(thread, "agent", input=_QUESTION)))["run_id"]
    await timed("runs.join", runs.join(thread, run))
    await timed("runs.join_stream", read(runs.join_stream(thread, run)))
    await timed("runs.get", runs.get(thread, run))
    await timed("runs.list", runs.list(thread))
    await timed("runs.delete", runs.delete(thread, run))
    delayed = await runs.create(thread, "agent", input=_QUESTION, after_seconds=600)
    await timed("runs.cancel", runs.cancel(thread, delayed["run_id"]))


async def _time_assistants(api: LangGraphClient, timed: Stopwatch) -> None:
    assistants = api.assistants
    id = (await timed("assistants.create", assistants.create("agent")))["assistant_id"]
    await timed("assistants.update", assistants.update(id, name="Support"))
    await timed("assistants.set_latest", assistants.set_latest(id, 1))
    for name in ("search", "count"):
        await timed(f"assistants.{name}", getattr(assistants, name)())
    for name in ("get", "get_versions", "get_graph", "get_schemas", "get_subgraphs", "delete"):
        await timed(f"assistants.{name}", getattr(assistants, name)(id))


async def _time_crons_and_items(api: LangGraphClient, timed: Stopwatch) -> None:
    crons, store = api.crons, api.store
    id = (await timed("crons.create", crons.create("agent", schedule="0 0 29 2 *")))["cron_id"]
    await timed("crons.update", crons.update(id, enabled=False))
    await timed("crons.search", crons.search())
    await timed("crons.count", crons.count())
    await timed("crons.delete", crons.delete(id))
    await timed("store.put_item", store.put_item(["ann"], "drink", {"likes": "tea"}))
    await timed("store.get_item", store.get_item(["ann"], "drink"))
    await timed("store.search_items", store.search_items(["ann"]))
    await timed("store.list_namespaces", store.list_namespaces())
    await timed("store.delete_item", store.delete_item(["ann"], "drink"))
