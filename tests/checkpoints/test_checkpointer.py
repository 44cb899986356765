"""`store.checkpointer()` on a plain graph."""

import asyncio
import enum
import operator
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypedDict

import ormsgpack
import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.capabilities import Capability
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import END, START, StateGraph
from langgraph.types import CachePolicy, Command
from pydantic import BaseModel
from temporalio import activity
from temporalio.testing import ActivityEnvironment

from stepstore import Stepstore
from stepstore.errors import (
    ConfigurationError,
    NotFoundError,
    RefusedError,
    TooLargeError,
    UnlistedTypeError,
)
from stepstore.values.serializer import StrictSerializer
from tests.checkpoints import scenarios
from tests.checkpoints.scenarios import DeltaLog, Log, ask_left, count, count_again
from tests.checkpoints.workflows import OneActivity, thread
from tests.support.agents import chain, chat, chat_graph, serving
from tests.support.codecs import ENCRYPTING
from tests.support.servers import create_namespace

T = thread("t")


@pytest.mark.parametrize("converter", [None, ENCRYPTING], ids=["plain", "codec"])
async def test_conformance(open_store, converter):
    store = await open_store(data_converter=converter)

    @checkpointer_test(name="stepstore")
    async def saver():
        yield store.checkpointer()

    results = (await validate(saver)).results
    assert [failure for result in results.values() for failure in result.failures] == []
    passed = {name for name, r in results.items() if r.detected and r.passed and r.tests_passed}
    assert passed == {capability.value for capability in Capability}


@pytest.mark.parametrize("name", ["interrupts", "send", "delta", "fork"])
async def test_a_cold_reader_sees_what_in_memory_saver_does(store, open_store, name):
    builder = scenarios.plugin_options()["graphs"][name]
    reference = builder.compile(checkpointer=InMemorySaver())
    for app in (reference, builder.compile(checkpointer=store.checkpointer())):
        await scenarios.SCRIPTS[name](app, T)
    cold = builder.compile(checkpointer=(await open_store()).checkpointer())
    found, expected = [await scenarios.history_of(app, T) for app in (cold, reference)]
    assert scenarios.without_ids(found) == scenarios.without_ids(expected)


async def test_plain_runs_are_sessions_with_steps(store):
    builder = chain(count, ask_left, state=Log)
    app = builder.compile(checkpointer=store.checkpointer(graph="asker"))
    await app.ainvoke({"log": []}, T)
    assert (await store.history.session("t")).status == "waiting"
    await app.ainvoke(Command(resume="yes"), T)
    await app.aupdate_state(T, {"log": ["edited"]}, as_node="count")
    steps = await store.history.steps("t")
    assert [(s.kind, s.node, s.status, s.delta) for s in steps if s.status != "interrupted"] == [
        ("graph", "count", "completed", {"log": ["count 0"]}),
        ("graph", "ask_left", "completed", {"log": ["left yes"]}),
        ("update", "count", "completed", {"log": ["edited"]}),
    ]
    assert [asked["value"] for asked in await store.history.interrupts(steps[1])] == ["left?"]
    assert {(step.graph, step.workflow_id) for step in steps} == {("asker", None)}
    assert (await store.history.session("t")).status == "idle"
    assert [(await store.state_at(step))["log"][-1] for step in steps] == [
        *("count 0", "count 0", "left yes", "edited")
    ]


async def test_a_failed_node_is_a_second_attempt_when_resumed(store):
    failures = [ValueError("not yet")]

    async def flaky(state):
        if failures:
            raise failures.pop()
        return {"log": ["done"]}

    app = chain(count, flaky, state=Log).compile(checkpointer=store.checkpointer())
    with pytest.raises(ValueError, match="not yet"):
        await app.ainvoke({"log": []}, T)
    assert (await store.history.steps("t"))[-1].error == "ValueError: not yet"
    assert await app.ainvoke(None, T) == {"log": ["count 0", "done"]}
    steps = await store.history.steps("t")
    assert [(s.node, s.attempt, s.status) for s in steps] == [
        ("count", 1, "completed"),
        ("flaky", 2, "completed"),
    ]


async def test_sync_methods_work_from_other_threads(store):
    def add(state):
        return {"log": [len(state["log"])]}

    saver = store.checkpointer()
    app = chain(add, state=DeltaLog).compile(checkpointer=saver)

    def converse(name):
        app.invoke({"log": [name]}, thread(name))
        app.update_state(thread(name), {"log": ["edited"]})
        app.invoke({"log": []}, thread(name))
        saver.copy_thread(name, f"{name} copy")
        saver.delete_thread(name)
        saver.prune([f"{name} copy"])
        assert list(app.get_state_history(thread(name))) == []
        return app.get_state(thread(f"{name} copy")).values["log"]

    logs = await asyncio.gather(*(asyncio.to_thread(converse, name) for name in "abc"))
    assert logs == [[name, 1, "edited", 3] for name in "abc"]
    assert [s.kind for s in await store.history.steps("a")] == ["graph", "update", "graph"]


async def test_sync_methods_refuse_to_block_the_loop(store, database_url):
    with pytest.raises(ConfigurationError, match="Use the async method"):
        store.checkpointer().get_tuple(T)
    with pytest.raises(ConfigurationError, match="async with Stepstore"):
        Stepstore(database_url).checkpointer().get_tuple(T)


async def test_an_unknown_checkpoint_id_names_the_fix(store):
    app = chain(count, state=Log).compile(checkpointer=store.checkpointer())
    await app.ainvoke({"log": []}, T)
    missing = thread("t", checkpoint_id="missing")
    for call in (app.aget_state(missing), app.ainvoke({"log": []}, missing)):
        with pytest.raises(NotFoundError, match=r"no checkpoint missing.*aget_state_history"):
            await call
    assert (await app.aget_state(T)).values == {"log": ["count 0"]}


@pytest.mark.parametrize(
    "name", ["", "a\0b", "\ud800", "x" * 10_000, 7], ids=lambda n: ascii(n)[:9]
)
async def test_awkward_thread_ids(store, open_store, name):
    builder = chain(count, state=Log)
    await builder.compile(checkpointer=store.checkpointer()).ainvoke({"log": ["\0"]}, thread(name))
    cold = builder.compile(checkpointer=(await open_store()).checkpointer())
    assert (await cold.aget_state(thread(name))).values == {"log": ["\0", "count 1"]}


async def test_namespaces_keep_threads_apart(store):
    builder = chain(count, state=Log)
    await builder.compile(checkpointer=store.checkpointer(namespace="a")).ainvoke({"log": []}, T)
    assert await store.checkpointer(namespace="a").aget_tuple(T)
    assert await store.checkpointer(namespace="b").aget_tuple(T) is None


async def test_pruning_keeps_what_a_delta_channel_needs(store, open_store):
    builder = chain(count, count_again, state=DeltaLog)
    app = builder.compile(checkpointer=store.checkpointer())
    for turn in range(5):
        expected = await app.ainvoke({"log": [turn]}, T)
    await store.checkpointer().aprune(["t"])
    assert (await store.history.session("t")).checkpoints < 10
    cold = builder.compile(checkpointer=(await open_store()).checkpointer())
    assert (await cold.aget_state(T)).values == expected


async def test_a_held_thread_is_not_deleted(store):
    saver = store.checkpointer()
    await chain(count, state=Log).compile(checkpointer=saver).ainvoke({"log": []}, T)
    await store.hold("t")
    with pytest.raises(RefusedError, match="held"):
        await saver.adelete_thread("t")
    assert await saver.aget_tuple(T)


async def test_a_growing_thread_is_stored_about_once(store, sql):
    app = chat_graph().compile(checkpointer=store.checkpointer())
    await app.ainvoke(chat(40, 5000).input, T | {"recursion_limit": 100})
    assert await sql.value("SELECT sum(stored_bytes) FROM stepstore.storage_usage") < 40 * 5000


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: int


class Shape(BaseModel):
    colour: Colour
    corners: list[Point]


class Drawing(TypedDict, total=False):
    shape: Shape
    anything: Any


class Stranger(BaseModel):
    name: str


SHAPE = Shape(colour=Colour.RED, corners=[Point(1)])


async def keep(state):
    return {}


async def draw(state):
    return {"shape": SHAPE}


# Both are built on import, before any saver exists.
DRAWER = chain(draw, keep, state=Drawing).compile(interrupt_before=["keep"])


@entrypoint()
async def remember(shape: Shape, *, previous=None) -> Shape:
    return previous or shape


async def test_types_of_the_state_schema_are_revived(store):
    app = chain(keep, state=Drawing).compile(checkpointer=store.checkpointer())
    await app.ainvoke({"shape": SHAPE}, T)
    assert (await app.aget_state(T)).values == {"shape": SHAPE}


async def test_types_of_an_entrypoint_are_revived(store):
    app = remember.copy({"checkpointer": store.checkpointer()})
    await app.ainvoke(SHAPE, T)
    assert await app.ainvoke(Shape(colour=Colour.RED, corners=[]), T) == SHAPE


async def test_types_of_a_subgraph_are_revived(store):
    builder = StateGraph(Log).add_node("child", DRAWER).add_edge(START, "child")
    app = builder.compile(checkpointer=store.checkpointer())
    await app.ainvoke({"log": []}, T)
    (task,) = (await app.aget_state(T, subgraphs=True)).tasks
    assert task.state.values == {"shape": SHAPE}


class Notes(TypedDict):
    notes: Sequence[Stranger]
    anything: Any


async def test_types_that_no_schema_gives_away_are_revived(store, open_store):
    builder = chain(keep, state=Notes)
    state = {"notes": [Stranger(name="x")], "anything": {Colour.RED: (Point(1), SHAPE)}}
    await builder.compile(checkpointer=store.checkpointer()).ainvoke(state, T)
    cold = builder.compile(checkpointer=(await open_store()).checkpointer())
    assert (await cold.aget_state(T)).values == state


class Answering(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


async def test_an_agents_structured_response_survives_a_turn(store, open_store):
    for name, opened in (("first", store), ("second", await open_store())):
        call = {"name": "Stranger", "args": {"name": name}, "id": name}
        agent = create_agent(
            Answering(messages=iter([AIMessage("", tool_calls=[call])])),
            response_format=ToolStrategy(Stranger),
            checkpointer=opened.checkpointer(),
        )
        await agent.ainvoke({"messages": ["Who?"]}, T)
    state = (await agent.aget_state(T)).values
    assert (state["structured_response"], len(state["messages"])) == (Stranger(name="second"), 6)


async def test_one_checkpointer_serves_the_activities_of_two_namespaces(stack, store, connect):
    def add(state):
        return {"log": [activity.info().namespace]}

    app = chain(add, state=Log).compile(checkpointer=store.checkpointer())
    together = asyncio.Barrier(2)

    @activity.defn
    async def on_the_loop() -> int:
        await together.wait()
        await app.ainvoke({"log": []}, T)
        return len(await store.history.steps("t"))

    @activity.defn
    def in_a_thread() -> list:
        return app.invoke({"log": []}, T)["log"]

    async def converse(client):
        options = {"activities": [on_the_loop, in_a_thread], "activity_executor": threads}
        async with serving(client, workflows=[OneActivity], **options) as queue:
            return [
                await client.execute_workflow(OneActivity.run, name, id=name, task_queue=queue)
                for name in ("on_the_loop", "in_a_thread")
            ]

    other = await create_namespace(stack.temporal_address)
    clients = [await connect(store), await connect(store, namespace=other)]
    with ThreadPoolExecutor() as threads:
        results = await asyncio.gather(*map(converse, clients))
    assert results == [[1, [client.namespace] * 2] for client in clients]


async def test_writes_of_two_namespaces_share_no_commit(store):
    saver = store.checkpointer()

    async def put(namespace):
        environment = ActivityEnvironment()
        environment.info = replace(environment.info, namespace=namespace, workflow_id=None)
        await environment.run(saver.aput, T, empty_checkpoint(), {}, {})

    await asyncio.gather(put("a"), put("b"))
    assert [(await store.history.session("t", namespace=n)).checkpoints for n in "ab"] == [1, 1]


@pytest.mark.parametrize("extension", range(6))
def test_a_stored_value_imports_nothing(tmp_path, monkeypatch, extension):
    (tmp_path / "never_imported.py").write_text("class Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    named = ormsgpack.packb(["never_imported", "Thing", {}, "parse"])
    with pytest.raises(UnlistedTypeError, match="never_imported"):
        StrictSerializer(()).loads_typed(
            ("msgpack", ormsgpack.packb(ormsgpack.Ext(extension, named)))
        )
    assert "never_imported" not in sys.modules


def test_older_formats_import_nothing_either(tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("class Thing: ...")
    monkeypatch.syspath_prepend(tmp_path)
    named = b'{"lc": 2, "type": "constructor", "id": ["never_imported", "Thing"], "kwargs": {}}'
    for stored in (("json", named), ("pickle", b"cnever_imported\nThing\n.")):
        with pytest.raises(UnlistedTypeError):
            StrictSerializer(()).loads_typed(stored)
    assert "never_imported" not in sys.modules


async def test_a_transcript_channel_is_refused(store):
    app = chain(scenarios.reply, state=scenarios.Transcript).compile(store.checkpointer())
    with pytest.raises(TypeError, match="does not store transcripts"):
        await app.ainvoke({"messages": ["hello"]}, T)


async def test_a_hit_in_langgraphs_node_cache_is_a_cached_step(store):
    builder = StateGraph(Log).add_node(count, cache_policy=CachePolicy()).add_edge(START, "count")
    app = builder.compile(checkpointer=store.checkpointer(), cache=InMemoryCache())
    for name, kind in (("first", "graph"), ("second", "cached")):
        await app.ainvoke({"log": []}, thread(name))
        steps = await store.history.steps(name)
        assert [(step.kind, step.delta) for step in steps] == [(kind, {"log": ["count 0"]})]


@pytest.mark.parametrize("bad", [object(), "x" * 300_000], ids=["unserializable", "too large"])
@pytest.mark.parametrize("is_delta", [False, True])
async def test_a_lost_write_keeps_what_came_before_it_and_nothing_after(open_store, bad, is_delta):
    def extend(log, updates):
        return [*(log or ()), *(item for update in updates for item in update)]

    reducer = DeltaChannel(extend) if is_delta else operator.add

    class State(TypedDict):
        log: Annotated[list, reducer]

    async def add(state):
        return {"log": [bad if len(state["log"]) == 4 else len(state["log"])]}

    async def again(state):
        return "add" if len(state["log"]) < 20 else END

    store = await open_store(max_payload_size=200_000)
    builder = StateGraph(State).add_node(add).add_edge(START, "add")
    app = builder.add_conditional_edges("add", again).compile(store.checkpointer())
    with pytest.raises((TypeError, TooLargeError)):
        await app.ainvoke({"log": []}, T)
    logs = [each.values["log"] async for each in app.aget_state_history(T)]
    assert logs == [[0, 1, 2, 3], [0, 1, 2], [0, 1], [0], [], []]
