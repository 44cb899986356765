"""Wide fan-outs, many subgraph calls and large threads."""

import asyncio
import operator
import random
import re
import time
import tracemalloc
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from temporalio import workflow

import stepstore
from stepstore.checkpoints import activity
from stepstore.checkpoints.records import Put
from stepstore.checkpoints.run_checkpoints import current_checkpoints
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.values import sends
from tests.checkpoints.scenarios import Log, ask_left, count
from tests.checkpoints.test_memory import in_format_1
from tests.checkpoints.workflows import Asking, AskingOnTheWayOut, thread
from tests.support.agents import IN_WORKFLOW, Job, chain, prose, run_agent, serving
from tests.support.servers import eventually

T = thread("t")
SIZE = 300_000


def noise(seed, size=SIZE):
    """Text that compresses to half its size, so that a second stored copy shows."""
    return random.Random(seed).randbytes(size // 2).hex()


class Reading(TypedDict, total=False):
    document: str
    lengths: Annotated[list, operator.add]


async def scatter(state):
    nested = [{"pages": [state["document"]]}]
    return [Send("read", {"n": n, "deep": nested, "label": f"part {n}"}) for n in range(450)]


async def read(state):
    return {"lengths": [len(state["deep"][0]["pages"][0]) + state["n"]]}


def fan_out():
    builder = StateGraph(Reading).add_node("read", read, metadata=dict(IN_WORKFLOW))
    return builder.add_conditional_edges(START, scatter)


@pytest.mark.parametrize("finished_by", ["checkpointer", "workflow", "workflow alone"])
async def test_sends_that_share_a_document_store_it_about_once(store, client, sql, finished_by):
    given = {"document": noise(1)}
    app = fan_out().compile(store.checkpointer())
    if finished_by != "workflow alone":
        tracemalloc.start()
        await app.ainvoke(given, T, interrupt_before=["read"])
        assert len((await app.aget_state(T)).next) == 450
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 50 * SIZE
        given = None
    if finished_by == "checkpointer":
        result = await app.ainvoke(None, T)
    else:
        result = await run_agent(client, fan_out(), Job(given, "t", "workflow"))
    assert result["lengths"] == [SIZE + n for n in range(450)]
    first = [state async for state in app.aget_state_history(T)][-1]
    assert first.next == ("__start__",)
    stored = await sql.value(
        "SELECT sum(stored_size) FROM stepstore._sized_blob "
        "WHERE id IN (SELECT blob FROM stepstore._pin)"
    )
    assert stored < 2 * SIZE // 2


@pytest.mark.parametrize(
    ("argument", "copies"),
    [
        (lambda n, texts: texts[0], 1),
        (lambda n, texts: {"m": [HumanMessage(texts[0], id=str(n))]}, 1),
        (lambda n, texts: {"rows": [{"t": texts[0][i : i + 50]} for i in range(0, 20_000, 50)]}, 1),
        (lambda n, texts: {"own": "x" * 40 * n, "text": texts[0]}, 1),
        (lambda n, texts: {"n": n, "text": texts[n % 10]}, 10),
        (lambda n, texts: [texts[0], texts[1 + n % 4]], 5),
        (lambda n, texts: texts[0] if n % 2 else n, 1),
    ],
)
def test_sends_of_any_shape_shrink_and_come_back(argument, copies):
    serde, texts = JsonPlusSerializer(), [noise(seed, 20_000) for seed in range(10)]
    given = [Send("node", argument(n, texts)) for n in range(100)]
    kind, data = sends.dump_list(given, serde.dumps_typed)
    assert kind == sends.LIST and len(data) < 20_000 * (copies + 1.5)
    assert sends.load_list(data, serde.loads_typed) == given


async def test_saving_may_take_as_long_as_a_wide_fan_out_needs(client, monkeypatch):
    def slowly(given):
        sleep(pauses.pop() if pauses else 0)
        return shrink(given)

    shrink, sleep, pauses = sends.shrink, time.sleep, [2.5]
    monkeypatch.setattr(sends, "shrink", slowly)
    await run_agent(client, fan_out(), Job({"document": "short"}, "t", "workflow"))
    history = await client.get_workflow_handle("run").fetch_history()
    assert not pauses
    assert not any(e.HasField("workflow_task_failed_event_attributes") for e in history.events)


@pytest.mark.parametrize("style", ["async", "sync", "workflow"])
async def test_quick_nodes_stay_near_a_slow_store(store, client, monkeypatch, style):
    write, made, stored, ahead = ThreadWriter.write, [], [], []

    async def slowly(self, namespace, changes, *args, **options):
        await asyncio.sleep(0.02)
        if puts := [change for change in changes if isinstance(change, Put)]:
            ahead.append(len(made) - len(stored))
            stored.extend(puts)
        await write(self, namespace, changes, *args, **options)

    def step(state):
        made.append(None)
        return Command(update={"log": [0]}, goto="step" if len(state["log"]) < 30 else ())

    async def astep(state):
        return step(state)

    monkeypatch.setattr(ThreadWriter, "write", slowly)
    builder = StateGraph(Log).add_node("step", step if style == "sync" else astep)
    app = builder.add_edge(START, "step").compile(store.checkpointer())
    if style == "workflow":
        monkeypatch.setattr(Looping, "builder", builder)
        async with serving(client, workflows=[Looping]) as queue:
            await client.execute_workflow(Looping.run, id="w", task_queue=queue)
    elif style == "sync":
        await asyncio.to_thread(app.invoke, {"log": []}, T)
    else:
        await app.ainvoke({"log": []}, T)
    assert len((await app.aget_state(T)).values["log"]) == 31
    assert max(ahead) <= 8


@workflow.defn(sandboxed=False)
class Looping:
    builder = None

    @workflow.run
    async def run(self) -> None:
        await self.builder.compile(stepstore.WorkflowSaver()).ainvoke({"log": []}, T)


@workflow.defn(sandboxed=False)
class Delegating:
    """Calls a subgraph many times, and then resumes many calls that asked at once."""

    @workflow.run
    async def run(self) -> Any:
        async def asks(state):
            return {"log": [interrupt("?")]}

        quick, asking = (chain(node, state=Log).compile() for node in (count, asks))

        async def many(state):
            for _ in range(20):
                await quick.ainvoke({"log": []})
            return Command(goto=[Send("one", {"log": [n]}) for n in range(20)])

        builder = StateGraph(Log).add_node(many).add_node("one", asking).add_edge(START, "many")
        app = builder.compile(stepstore.WorkflowSaver())
        asked = (await app.ainvoke({"log": []}, T))["__interrupt__"]
        await workflow.sleep(0.001)
        result = await app.ainvoke(Command(resume={each.id: "yes" for each in asked}), T)
        return result["log"], len(current_checkpoints().memory._heads)


@pytest.mark.parametrize(("release", "heads"), [("this", 17), ("first", 41)])
async def test_a_run_keeps_few_subgraph_heads(client, monkeypatch, release, heads):
    if release == "first":  # A load that release 0.1 did not make would break replay.
        monkeypatch.setattr(activity, "pack_saved", in_format_1)
    async with serving(client, workflows=[Delegating], max_cached_workflows=0) as queue:
        log, kept = await client.execute_workflow(Delegating.run, id="w", task_queue=queue)
    assert log == [entry for n in range(20) for entry in (n, "yes")]
    assert kept == heads


async def test_leaving_works_with_a_thread_above_temporals_limit(store, open_store, connect):
    leaving = (
        (Path(__file__).parents[2] / "docs/guides/adopting.md").read_text().partition("## Leaving")
    )
    threshold = int(re.search(r"STEPSTORE_THRESHOLD=(\d+)", leaving[2])[1])
    big = prose(1, 100_000) * 30
    await chain(count, state=Log).compile(store.checkpointer()).ainvoke({"log": [big]}, T)
    client = await connect(await open_store(threshold=threshold))
    options = {"task_queue": "q", "max_cached_workflows": 0}

    async def start(name):
        handle = await client.start_workflow(
            "Asking", {"log": [name]}, id=name, task_queue="q", task_timeout=timedelta(seconds=5)
        )
        await eventually(lambda: handle.query("waiting"))
        return handle

    async with serving(client, chain(ask_left, state=Log), workflows=[Asking], **options):
        old = await start("old")
    async with serving(
        client, chain(ask_left, state=Log), workflows=[AskingOnTheWayOut], **options
    ):
        new = await start("new")
        for handle in (old, new):
            await handle.signal("reply", "yes")
        assert await old.result() == {"log": [big, "count 1", "old", "left yes"]}
        without_plugin = (await connect()).get_workflow_handle("new")
        assert await without_plugin.result() == {"log": ["new", "left yes"]}


async def test_the_rollouts_threshold_offloads_nothing_else(open_store, connect):
    converter = (await connect(await open_store(threshold=2_000_000_000))).data_converter
    (payload,) = await converter.encode([prose(1, 100_000) * 30])
    assert len(payload.data) > 3_000_000
