"""Steps, checkpoints, retention and the codec server hold for compiled graphs too."""

import asyncio
import zlib
from contextlib import aclosing
from datetime import timedelta

import pytest
from langchain_core.messages import AIMessage
from langgraph.func import entrypoint
from langgraph.graph import MessagesState
from langgraph.types import Command, Send, interrupt
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter
from temporalio.langgraph import LangGraphPlugin
from temporalio.langgraph import graph as plugins_graph
from temporalio.worker import Replayer

import stepstore
from stepstore.graph_runs.payloads import MAGIC
from stepstore.graphs.runner.lists import RevivedLists
from stepstore.values.serializer import StrictSerializer
from tests.graphs.patterns.functional import double
from tests.graphs.patterns.parts import EMPTY, chain, says
from tests.graphs.support import THREAD, events, repeating
from tests.graphs.workflows import Script
from tests.retention.support import listed
from tests.support.agents import prose
from tests.support.codecs import ENCRYPTING, ContextCodec
from tests.support.rebuilding import lose_rows, lose_rows_and_model_calls
from tests.support.servers import delete_run
from tests.web.conftest import ask  # noqa: F401
from tests.web.test_codec_server import post, values_of

LARGE = prose("large", 20_000)
CODECS = {"plain": None, "aes": ENCRYPTING, "context": DataConverter(payload_codec=ContextCodec())}


@entrypoint()
async def calculate(sent):
    return {"log": [await double(sent["n"], plus=1)]}


def every_kind_of_step():
    builder = chain(
        read=lambda state: Command(update={"log": [LARGE]}, goto=Send("calculate", {"n": 2}))
    )
    inner = chain(ask=lambda state: {"log": [interrupt("ok?")]}).compile()
    builder.add_node("calculate", calculate).add_node("inner", inner).add_edge("calculate", "inner")
    return builder.add_conditional_edges("inner", lambda state: [])


@pytest.mark.parametrize(
    ("codec", "rebuilt"), [("plain", False), ("plain", True), ("aes", False), ("context", True)]
)
async def test_steps_have_their_exact_values_after_checkpoints_are_gone(
    serve, monkeypatch, codec, rebuilt
):
    if rebuilt:
        lose_rows(monkeypatch)
    async with serve(every_kind_of_step(), settings={"data_converter": CODECS[codec]}) as served:
        await served.remote().ainvoke({"log": ["in"]}, THREAD)
        await served.remote().ainvoke(Command(resume="yes"), THREAD)
    store, history, state = served.store, served.store.history, ["in", LARGE, 5]
    await store.reconcile(served.client)
    steps = [step for step in await history.steps("thread") if step.kind == "activity"]
    assert await store.state_at(steps[0]) == {"log": ["in", LARGE]}
    await store.checkpointer().aprune(["thread"])
    for _ in range(2):
        await store.gc(served.client, grace="0s", apply=True)
    assert not (await store.verify(served.client, deep=True)).problems
    assert [
        (step.graph, step.node, step.status, await history.input(step), await history.delta(step))
        for step in steps
    ] == [
        ("app", "read", "completed", {"log": ["in"]}, {"log": [LARGE]}),
        ("app", "calculate", "completed", {"n": 2}, {"log": [5]}),
        ("app", "ask", "interrupted", {"log": state}, None),
        ("app", "ask", "completed", {"log": state}, {"log": ["yes"]}),
    ]
    assert [each["value"] for each in await history.interrupts(steps[2])] == ["ok?"]
    others = [(s.kind, s.node, s.status) for s in await history.steps("thread") if s not in steps]
    assert sorted(others) == [
        *[("graph", "calculate", "completed"), ("graph", "double", "completed")],
        *[("workflow", "inner", "completed"), ("workflow", "inner", "interrupted")],
    ]


async def test_a_rebuilt_step_counts_only_the_responses_that_it_was_not_given(
    serve, sql, monkeypatch
):
    def reply(tokens):
        usage = {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1}
        return AIMessage(LARGE, id=f"reply-{tokens}", usage_metadata=usage)

    def answer(state):
        return {"messages": [*state["messages"], reply(len(state["messages"]) + 1)]}

    lose_rows_and_model_calls(monkeypatch)
    async with serve(chain(MessagesState, a=answer, b=answer)) as served:
        await served.remote().ainvoke({"messages": [reply(100)]}, THREAD)
    await served.store.reconcile(served.client)
    counted = "SELECT array_agg(node || input_tokens ORDER BY node) FROM stepstore.model_calls"
    assert await sql.value(counted) == ["a2", "b3"]


async def test_history_and_steps_each_keep_the_blobs_that_an_input_names(serve, open_store, sql):
    async def sweep():
        for _ in range(2):
            await store.gc(client, grace="0s", apply=True)
        return (await open_store()).history

    async with serve(chain(a=says(LARGE), b=says("b"), c=says("c"))) as served:
        for thread in ("thread", "deleted"):
            await served.remote().ainvoke(EMPTY, {"configurable": {"thread_id": thread}})
    store, client = served.store, served.client
    forgotten, kept = await served.history("thread"), await served.history("deleted")
    await listed(client, kept.run_id)
    await store.reconcile(client)
    await delete_run(client, forgotten.workflow_id, forgotten.run_id)
    await store.checkpointer().aprune(["thread"])
    await store.checkpointer().adelete_thread("deleted")

    cold = await sweep()
    assert await cold.input(await cold.step("thread", 2)) == {"log": [LARGE]}
    (given,) = await store.data_converter.decode(
        events(kept, "activity_task_scheduled")[1].input.payloads
    )
    assert (await cold.readable(given))["input"] == {"log": [LARGE]}

    await delete_run(client, kept.workflow_id, kept.run_id)
    await store.checkpointer().adelete_thread("thread")
    await sweep()
    assert await sql.value("SELECT count(*) FROM stepstore._blob") == 0


async def test_the_codec_server_shows_inputs_and_results(serve, ask):  # noqa: F811
    graph = chain(MessagesState, reply=lambda state: {"messages": [AIMessage("hello", id="1")]})
    async with serve(graph, settings={"data_converter": ENCRYPTING}) as served:
        await served.remote().ainvoke({"messages": LARGE}, THREAD, context={"user": "ann"})
    history, http = await served.history(), await ask(served.store, token="secret")
    payloads = [
        events(history, "workflow_execution_started")[0].input,
        events(history, "activity_task_scheduled")[0].input,
        events(history, "activity_task_completed")[0].result,
    ]
    call, given, result = values_of(await post(http, "/decode", [p.payloads[0] for p in payloads]))
    assert call == {"graph": "app", "method": "run"}
    assert given["node"] == "reply" and "'ann'" not in repr(given)
    assert [each["content"] for each in given["input"]["messages"]] == [LARGE]
    assert [each["content"] for each in result["update"]["messages"]] == ["hello"]
    broken = Payload(metadata={"encoding": b"binary/plain"}, data=MAGIC + b"\xc1")
    assert (await post(http, "/decode", [broken])).status_code == 400


async def add_one(state):
    return {"log": [len(state["log"])]}


async def test_a_thread_moves_between_a_plain_graph_the_plugin_and_this(serve):
    def build():
        return chain(add_one=(add_one, {"metadata": {"execute_in": "activity"}}))

    async def in_turns():
        under_plugin = plugins_graph("old").compile(
            checkpointer=stepstore.WorkflowSaver(memory=True)
        )
        for app in (under_plugin, stepstore.graph("app"), under_plugin):
            state = await app.ainvoke(EMPTY, THREAD)
        return state

    timeout = {"start_to_close_timeout": timedelta(seconds=30)}
    plugin = LangGraphPlugin(graphs={"old": build()}, default_activity_options=timeout)
    async with serve(build(), worker={"plugins": [plugin], "max_cached_workflows": 0}) as served:
        plain = build().compile(checkpointer=served.store.checkpointer())
        await plain.ainvoke(EMPTY, THREAD)
        await served.remote().ainvoke(EMPTY, THREAD)
        assert await served.in_workflow(in_turns) == {"log": [0, 1, 2, 3, 4]}
        assert await plain.ainvoke(EMPTY, THREAD) == {"log": [0, 1, 2, 3, 4, 5]}
        fork = await served.store.config_at(await served.store.history.step("thread", 2))
        assert await served.remote().ainvoke(EMPTY, fork) == {"log": [0, 1, 2]}
    assert (await served.store.history.session("thread")).forks == 1


async def test_calls_without_a_thread_share_nothing(serve):
    inner = chain(add_one=lambda state: {"log": [len(state["log"])]}).compile(checkpointer=True)

    async def script():
        app, own = stepstore.graph("app"), {"configurable": {"thread_id": "job"}}
        first = await app.ainvoke({"log": ["mine"]}, own)
        states = await asyncio.gather(app.ainvoke(EMPTY), app.ainvoke(EMPTY))
        return [*states, await app.ainvoke(EMPTY), (await app.aget_state(own)).values == first]

    async with serve(chain(call=lambda state: inner.invoke(EMPTY))) as served:
        assert await served.in_workflow(script, "job") == [*[{"log": [0]}] * 3, True]
    steps = [s for s in await served.store.history.steps("job") if s.kind == "activity"]
    assert [await served.store.state_at(step) for step in steps[1:]] == [{"log": [0]}] * 3


async def test_a_workflow_may_leave_a_stream_or_time_a_graph_out(serve):
    async def slow(state):
        await asyncio.sleep(60)

    async def script():
        app = stepstore.graph("app")
        async for _ in app.astream(EMPTY, THREAD):
            break
        async with aclosing(app.astream(None, THREAD, stream_mode="values")) as chunks:
            async for state in chunks:
                if len(state["log"]) == 2:
                    break
        try:
            await asyncio.wait_for(app.ainvoke(None, THREAD), 0.5)
        except TimeoutError:
            await workflow.sleep(0.01)
            state = await app.aget_state(THREAD)
            return state.values, state.next

    graph = chain(a=says("a"), b=says("b"), slow=slow)
    async with serve(graph, worker={"max_cached_workflows": 0}) as served:
        assert await served.in_workflow(script) == [{"log": ["a", "b"]}, ["slow"]]


async def test_a_state_is_stored_once_and_a_replay_serializes_nothing(serve, sql, monkeypatch):
    texts = [prose(str(number), 50_000).replace("e ", 'e"\n') for number in range(12)]
    graph = repeating(lambda state: {"log": [texts[len(state["log"])]]}, len(texts))

    async def script():
        return await stepstore.graph("app").ainvoke(EMPTY, THREAD)

    async with serve(graph) as served:
        # Its result is the whole state again, as JSON.
        assert await served.in_workflow(script, "job") == {"log": texts}
    stored = await sql.value("SELECT sum(stored_size) FROM stepstore._sized_blob")
    assert stored < 1.25 * sum(len(zlib.compress(text.encode())) for text in texts)

    dumps, store = [], served.store
    monkeypatch.setattr(StrictSerializer, "dumps_typed", lambda _, value: dumps.append(value))
    replayer = Replayer(workflows=[Script], plugins=[store.plugin(), store.graphs({"app": graph})])
    await replayer.replay_workflow(await served.client.get_workflow_handle("job").fetch_history())
    assert not dumps


def test_a_list_is_revived_only_as_far_as_it_is_new_and_unchanged():
    serde, lists = StrictSerializer(()), RevivedLists()
    state = [AIMessage("", tool_calls=[{"name": "f", "args": {}, "id": "1"}]), {"plain": [1]}]

    def lend(value):
        borrowed = lists.borrow("key", serde.dumps_typed(value), serde.loads_typed)
        assert borrowed.items == value
        return borrowed

    changes = [
        lambda items: items[0].tool_calls[0]["args"].update(a=1),
        lambda items: setattr(items[0], "unknown", 1),
        lambda items: items[1]["plain"].append(2),
    ]
    for change in changes:
        lists.give_back("key", first := lend(state))
        longer = lend([*state, *range(20)])
        assert longer.items[0] is first.items[0] and longer.is_unchanged(list(longer.items))
        assert lend(state).items[0] is not first.items[0]  # It is lent to one node at a time.
        lists.give_back("key", longer)
        change(longer.items)
        assert not longer.is_unchanged(list(longer.items))
        lend([*state, *range(21)])
    for other in (state[:1], state[::-1], []):
        lists.give_back("key", lend(state))
        lend(other)
