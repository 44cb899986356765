"""A step stores about what it adds, also beyond the cache, and a replay stores nothing."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, StateGraph
from temporalio import workflow
from temporalio.converter import DataConverter
from temporalio.langgraph import _task_cache, graph
from temporalio.langgraph._activity import ActivityInput

from stepstore.database import Connection
from stepstore.history_sink.input_payload import to_payload
from stepstore.upstream.plugin_hooks import speed_up_cache_keys
from stepstore.values.serializer import StrictSerializer
from tests.retention.support import get, put
from tests.support.agents import chat, chat_graph, config_for, prose, serving

STORED = "SELECT sum(stored_size) FROM stepstore._sized_blob"


@pytest.mark.parametrize("cache_size", [0, 100_000, 700_000], ids=["none", "small", "crowded"])
async def test_states_beyond_the_cache_are_still_diffs(new_database, open_store, sql, cache_size):
    stored = []
    for options in ({}, {"cache_size": cache_size}):
        url = await new_database()
        store = await open_store(url, **options)
        states = {name: prose(name, 200_000) for name in "abcd"}
        for step in range(6):
            for name in states:
                claim = await put(store, states[name], name)
                result = prose(f"{name}{step}", 40_000)
                await put(store, result, name)
                states[name] += result
        assert await get(store, claim) == states["d"][:-40_000]
        stored.append(await type(sql)(url).value(STORED))
    assert stored[1] <= 1.2 * stored[0]


def looping(channel, node, steps):
    class State(TypedDict):
        log: channel

    builder = StateGraph(State).add_node("node", node(State)).add_edge(START, "node")
    return builder.add_conditional_edges("node", lambda s: "node" if len(s["log"]) < steps else END)


def appending(state):
    return lambda given: {"log": [prose(len(given["log"]), 1000)]}


def whole(state):
    return lambda given: {"log": [*given["log"], prose(len(given["log"]), 1000)]}


def delegating(state):
    return StateGraph(state).add_node("work", whole(state)).add_edge(START, "work").compile()


def extend(log, updates):
    return [*(log or ()), *(item for update in updates for item in update)]


@pytest.mark.parametrize(
    ("channel", "node"),
    [
        (Annotated[list, operator.add], appending),
        (Annotated[list, DeltaChannel(extend, snapshot_frequency=3)], appending),
        (list, whole),
        (list, delegating),
    ],
    ids=["appending", "snapshots", "whole list", "subgraph"],
)
async def test_twice_the_steps_store_about_twice_the_blobs(store, sql, channel, node):
    totals = []
    for steps in (30, 60):
        app = looping(channel, node, steps).compile(store.checkpointer())
        config = {"recursion_limit": 99, "configurable": {"thread_id": str(steps)}}
        await app.ainvoke({"log": []}, config)
        totals.append(await sql.value(STORED))
    assert totals[1] - totals[0] <= 2.4 * totals[0]


@workflow.defn
class Lingering:
    done = False

    @workflow.run
    async def run(self, job: dict) -> None:
        await graph("agent").compile().ainvoke(job, config_for(chat(0, 0)))
        self.done = True
        await workflow.wait_condition(lambda: False)

    @workflow.update
    async def finished(self) -> None:
        await workflow.wait_condition(lambda: self.done)


async def test_a_replay_writes_nothing_and_reads_its_results_together(
    client, open_store, connect, monkeypatch
):
    options = {"workflows": [Lingering], "task_queue": "q"}
    async with serving(client, chat_graph(), **options):
        run = await client.start_workflow(
            Lingering.run, chat(20, 5000).input, id="w", task_queue="q"
        )
        await run.execute_update(Lingering.finished)
    sent, send = [], Connection.send
    async with serving(await connect(await open_store()), chat_graph(), **options):
        monkeypatch.setattr(Connection, "send", lambda *args: sent.append(args[1]) or send(*args))
        await run.execute_update(Lingering.finished)
    on_blobs = [sql for sql in sent if "._blob " in sql]
    assert not [sql for sql in on_blobs if "INSERT" in sql or "UPDATE" in sql]
    assert 0 < len(on_blobs) < 10


def test_what_is_remembered_of_a_message_follows_its_changes():
    call = {"name": "look", "args": {"for": ["a"]}, "id": "1"}
    messages = [
        HumanMessage("é"),
        AIMessage("", tool_calls=[call]),
        ToolMessage("b", tool_call_id="1"),
    ]
    given = ActivityInput(args=({"messages": messages, "n": 1},), kwargs={}, langgraph_config={})
    converter, serde = DataConverter.default.payload_converter, StrictSerializer(())
    speed_up_cache_keys()

    def check():
        assert to_payload(converter, given, True) == converter.to_payloads([given])[0]
        assert serde.loads_typed(serde.dumps_typed(messages)) == messages
        fresh = [message.model_copy(deep=True) for message in messages]
        assert _task_cache.cache_key("n", (messages,), {}) == _task_cache.cache_key(
            "n", (fresh,), {}
        )

    check()
    for change in (
        lambda: setattr(messages[0], "content", "other"),
        lambda: messages[1].tool_calls[0]["args"]["for"].append("c"),
        lambda: messages[2].additional_kwargs.update(seen={1}),
        lambda: messages[2].additional_kwargs["seen"].add(2),
        lambda: setattr(messages[0], "note", "an extra field"),
    ):
        change()
        check()
