"""The order of a thread does not depend on the clocks of the hosts that wrote it."""

import asyncio
import time
from contextlib import contextmanager
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from langgraph.checkpoint.base import id as ids
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from stepstore.checkpoints import saver, writer
from stepstore.errors import ErasedError
from tests.checkpoints.scenarios import Log, count, history_of
from tests.checkpoints.workflows import thread
from tests.support.agents import Job, chain, run_agent

T = thread("t")


@pytest.fixture
def host(store, client, monkeypatch):
    """A saver in a process whose clock is off by some seconds."""

    @contextmanager
    def off_by(seconds):
        class Skewed(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.now(tz) + timedelta(seconds=seconds)

        with monkeypatch.context() as patch:
            clock = SimpleNamespace(time_ns=lambda: time.time_ns() + seconds * 10**9)
            patch.setattr(ids, "time", clock)
            patch.setattr(ids, "_last_v6_timestamp", None)
            patch.setattr(saver, "datetime", Skewed)
            patch.setattr(writer, "datetime", Skewed)
            yield store.checkpointer()

    return off_by


def counting():
    return chain(count, state=Log)


@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_turns_keep_their_order(store, host, durability):
    skews = [0, -30, 3600, 0, -30, 30, 0]
    for skew in skews:
        with host(skew) as checkpointer:
            app = counting().compile(checkpointer)
            result = await app.ainvoke({"log": [skew]}, T, durability=durability)
    assert result["log"][::2] == skews
    history = await history_of(app, T)
    assert [state["parent"] for state in history] == [None, *(s["id"] for s in history[:-1])]
    before = thread("t", checkpoint_id=history[-2]["id"])
    earlier = [state.values async for state in app.aget_state_history(T, before=before)]
    assert earlier[::-1] == [state["values"] for state in history[:-2]]
    await store.checkpointer().aprune(["t"])
    assert [state["values"] for state in await history_of(app, T)] == [result]


@pytest.mark.parametrize("how", ["update", "sync update", "invoke", "workflow"])
async def test_a_fork_becomes_the_head(store, client, host, how):
    with host(0) as checkpointer:
        app = counting().compile(checkpointer)
        await app.ainvoke({"log": ["a"]}, T)
        start = (await app.aget_state(T)).config
    with host(3600) as checkpointer:
        await counting().compile(checkpointer).ainvoke({"log": ["ahead"]}, T)
    with host(-30) as checkpointer:
        app, given = counting().compile(checkpointer), {"log": ["fork"]}
        if how == "update":
            await app.aupdate_state(start, given)
        elif how == "sync update":
            await asyncio.to_thread(app.update_state, start, given)
        elif how == "invoke":
            await app.ainvoke(given, start)
        else:
            job = Job(given, "t", "workflow", checkpoint_id=start["configurable"]["checkpoint_id"])
            await run_agent(client, counting(), job)
    assert (await app.aget_state(T)).values["log"][:3] == ["a", "count 1", "fork"]


async def test_a_subgraph_keeps_its_memory_and_its_place_in_time(host):
    def nested(checkpointer):
        child = counting().compile(checkpointer=True)

        async def call(state):
            return {"log": [len((await child.ainvoke({"log": []}))["log"])]}

        return StateGraph(Log).add_node(call).add_edge(START, "call").compile(checkpointer)

    for skew in (3600, -30, 0):
        with host(skew) as checkpointer:
            app = nested(checkpointer)
            result = await app.ainvoke({"log": []}, T)
    assert result == {"log": [1, 2, 3]}
    second = [state async for state in app.aget_state_history(T) if state.next == ("call",)][1]
    assert await app.ainvoke(None, second.config) == {"log": [1, 2]}


async def test_one_threads_fast_clock_stays_out_of_others(store, host):
    with host(3600) as checkpointer:
        await counting().compile(checkpointer).ainvoke({"log": []}, T)
    app = counting().compile(store.checkpointer())
    for name in ("t", "other"):
        await app.ainvoke({"log": []}, thread(name))
    ahead, other = [await history_of(app, thread(name)) for name in ("t", "other")]
    assert other[-1]["id"] < ahead[0]["id"]


@pytest.mark.parametrize(
    "given", [{"log": ["new"]}, Command(update={"log": ["new"]}, goto="count")]
)
async def test_a_slow_clock_can_start_an_erased_thread_afresh(store, client, host, given):
    await counting().compile(store.checkpointer()).ainvoke({"log": ["old"]}, T)
    await store.erase("t", client, apply=True)
    with host(-30) as checkpointer:
        app = counting().compile(checkpointer)
        await app.ainvoke(given, T)
    expected = await counting().compile(InMemorySaver()).ainvoke(given, T)
    assert (await app.aget_state(T)).values == expected


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_a_fast_clock_cannot_bring_an_erased_thread_back(store, client, host, durability):
    async def erase(state):
        await store.erase("t", client, apply=True)
        return {"log": ["secret"]}

    with host(3600) as checkpointer:
        await counting().compile(checkpointer).ainvoke({"log": ["old"]}, T)
        app = chain(erase, state=Log).compile(checkpointer)
        with pytest.raises(ErasedError):
            await app.ainvoke({"log": []}, T, durability=durability)
    assert await store.history.sessions() == []
