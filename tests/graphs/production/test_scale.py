"""Wide fan-outs, large states, and many readers of one run."""

import asyncio
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from stepstore.checkpoints.writer import ThreadWriter
from tests.graphs.patterns.parts import EMPTY, Log, chain
from tests.graphs.production.support import Gate, per_node, soon, until
from tests.graphs.support import THREAD

SENDS = 1100
READERS = 1500
PAUSE = 12
"""Temporal refuses long polls beyond 1,200, and its client tries them again for 10 seconds."""


class DeltaMessages(TypedDict):
    messages: Annotated[list, DeltaChannel(lambda held, updates: sum(updates, held))]


@pytest.mark.timeout(SENDS // 4)
async def test_a_wide_fan_out_runs_each_send_once(backend, sql):
    ran = []

    async def work(number):
        ran.append(number)
        return {"log": [number]}

    builder = StateGraph(Log).add_node("work", work)
    builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(SENDS)])
    async with backend.worker(builder, options={}):
        assert await backend.call(EMPTY, THREAD) == {"log": list(range(SENDS))}
    assert sorted(ran) == list(range(SENDS))
    assert await sql.value("SELECT count(*) FROM stepstore.steps WHERE node = 'work'") == SENDS


async def test_a_run_does_not_write_a_subgraph_s_state_again_for_its_router(backend, sql):
    async def route(state):
        return Send("size", await sql.value("SELECT length(state) FROM stepstore._graph_run"))

    builder = chain(inner=chain(x=lambda _: {"log": ["x" * 100_000]}).compile())
    builder.add_node("size", lambda size: {"log": [size]}).add_conditional_edges("inner", route)
    async with backend.worker(builder):
        text, size = (await backend.call(EMPTY, THREAD))["log"]
    assert text == "x" * 100_000
    assert 0 < size < 2000


@pytest.mark.parametrize("schema", [MessagesState, DeltaMessages])
async def test_a_resumed_subgraph_s_messages_are_not_written_again_for_its_router(
    backend, sql, schema
):
    sizes = []

    async def route(state):
        sizes.append(await sql.value("SELECT max(length(state)) FROM stepstore._graph_run"))
        return []

    inner = chain(
        schema,
        x=lambda _: {"messages": [AIMessage("x" * 100_000, id="x")]},
        ask=lambda _: interrupt("ok?") and None,
    )
    builder = chain(MessagesState, inner=inner.compile()).add_conditional_edges("inner", route)
    async with backend.worker(builder):
        await backend.call({"messages": "hi"}, THREAD)
        await backend.call(Command(resume="yes"), THREAD)
    assert 0 < sizes[0] < 2000


@per_node
async def test_large_commits_take_turns_and_hold_up_no_small_one(backend, monkeypatch):
    commit, held, release = ThreadWriter.commit, [], asyncio.Event()

    async def slow_if_large(writer, work, context, *arguments):
        if context.session.name.startswith("large"):
            held.append(context.session.name)
            await release.wait()
        await commit(writer, work, context, *arguments)

    def call(thread, size):
        config = {"configurable": {"thread_id": thread}}
        return backend.remote().ainvoke({"log": ["x" * size]}, config)

    monkeypatch.setattr(ThreadWriter, "commit", slow_if_large)
    async with backend.worker(chain(a=lambda _: {"log": ["a"]})):
        large = asyncio.gather(*(call(f"large-{n}", 600_000) for n in range(6)))
        try:
            await until(lambda: len(held) >= 4)
            assert await soon(call("small", 1)) == {"log": ["x", "a"]}
            assert len(held) == 4
        finally:
            release.set()
        assert await large == [{"log": ["x" * 600_000, "a"]}] * 6


@per_node
async def test_many_readers_each_get_the_whole_run(backend):
    gate, app, heard = Gate(), backend.remote(), []

    async def talk(state, writer):
        writer("before")
        await gate.wait()
        writer("after")

    async def read(chunks):
        async for chunk in chunks:
            heard.append(chunk)
        return await chunks

    async with backend.worker(chain(talk=talk), options={}):
        readers = [asyncio.ensure_future(read(app.astream(EMPTY, THREAD, stream_mode="custom")))]
        await gate.reached()
        readers += [asyncio.ensure_future(read(app.join(THREAD))) for _ in range(READERS - 1)]
        await until(lambda: len(heard) == READERS or any(each.done() for each in readers))
        await asyncio.wait(readers, timeout=PAUSE, return_when=asyncio.FIRST_COMPLETED)
        gate.open()
        outputs = await soon(asyncio.gather(*readers, return_exceptions=True))
    assert [each for each in outputs if each != EMPTY] == []
    assert heard == ["before"] * READERS + ["after"] * READERS
