"""`once` and `StepCache`."""

import asyncio
import itertools
import threading
from datetime import timedelta

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph import types
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetActivityRequest
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.langgraph import graph
from temporalio.testing import ActivityEnvironment

import stepstore
from stepstore._util.text import name_digest
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.errors import ConfigurationError, UnavailableError
from stepstore.history_sink.attempt import current_attempt
from stepstore.storage_driver.writer import BlobBatch
from tests.checkpoints.scenarios import Log
from tests.checkpoints.workflows import OneActivity, thread
from tests.support.agents import Agent, Job, chain, run_agent, serving
from tests.support.codecs import ENCRYPTING
from tests.support.servers import appears_in, eventually

TWICE = RetryPolicy(initial_interval=timedelta(milliseconds=10), maximum_attempts=2)
QUICKLY = types.RetryPolicy(initial_interval=0.01, jitter=False)
calls = []


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


def pay():
    calls.append(f"receipt-{len(calls)}")
    return calls[-1]


async def pay_async():
    await asyncio.sleep(0)
    return pay()


def fail_first_attempt():
    if activity.info().attempt == 1:
        raise RuntimeError("after the call")


async def run(client, *nodes, workflow_id="run"):
    builder = chain(*nodes, state=Log, retry_policy=TWICE)
    return (await run_agent(client, builder, Job({"log": []}), workflow_id))["log"]


async def pays(state):
    receipts = await asyncio.gather(*(stepstore.once(key, pay_async) for key in "aab"))
    fail_first_attempt()
    return {"log": receipts}


def pays_in_a_thread(state):
    receipt = stepstore.once("a", pay)
    fail_first_attempt()
    return {"log": [receipt]}


async def test_a_retry_reuses_results_of_its_own_step_only(client):
    first = await run(client, pays, pays_in_a_thread)
    # The two keys are paid for at once, so in either order.
    assert first == [f"receipt-{n}" for n in ("0012" if first[0] == "receipt-0" else "1102")]
    assert await run(client, pays_in_a_thread) == ["receipt-3"]
    assert len(calls) == 4


async def fails_inside(state):
    return {"log": [await stepstore.once("a", lambda: [pay(), fail_first_attempt()][0])]}


async def test_a_call_that_raised_runs_again(client):
    assert await run(client, fails_inside) == ["receipt-1"]


class Receipt(BaseModel):
    number: str


async def typed_receipt() -> Receipt:
    return Receipt(number=pay())


async def pays_for_objects(state):
    annotated = await stepstore.once("a", typed_receipt)
    unlisted = await stepstore.once("b", lambda: Receipt(number=pay()))
    fail_first_attempt()
    return {"log": [annotated.number, unlisted.number]}


async def test_objects_are_revived(client):
    assert await run(client, pays_for_objects) == calls == ["receipt-0", "receipt-1"]


async def gets_a_lock(state):
    await stepstore.once("a", lambda: [pay(), threading.Lock()])


def gets_too_much(state):
    stepstore.once("a", lambda: pay() * 20_000)


@pytest.mark.parametrize("node", [gets_a_lock, gets_too_much])
async def test_a_result_that_cannot_be_stored_fails_without_retries(open_store, connect, node):
    store = await open_store(max_payload_size=100_000)
    with pytest.raises(WorkflowFailureError) as failure:
        await run(await connect(store), node)
    assert "cannot be recorded" in failure.value.cause.cause.message
    builder = StateGraph(Log).add_node("n", node, retry_policy=QUICKLY).add_edge(START, "n")
    with pytest.raises(stepstore.StepstoreError, match="cannot be recorded"):
        await builder.compile(store.checkpointer()).ainvoke({"log": []}, thread("t"))
    assert len(calls) == 2


async def test_results_obey_the_codec(open_store, connect, sql):
    client = await connect(await open_store(data_converter=ENCRYPTING))
    assert await run(client, pays_in_a_thread) == calls == ["receipt-0"]
    body = await sql.value("SELECT body FROM stepstore._blob JOIN stepstore._call ON blob = id")
    assert b"binary/encrypted" in body
    assert not appears_in(sql.dump(), "receipt-0")


async def test_a_result_that_cannot_be_recorded_does_not_fail_the_node(client, monkeypatch, caplog):
    commit = BlobBatch.commit

    async def refuse_calls(self, work=None):
        if work and "recorded" in work._parts:
            raise UnavailableError("Postgres is down.")
        return await commit(self, work)

    monkeypatch.setattr(BlobBatch, "commit", refuse_calls)
    monkeypatch.setattr("stepstore.checkpoints.calls._RECORD_SECONDS", 0.1)
    assert await run(client, pays_in_a_thread) == ["receipt-1"]
    assert "a retry repeats it" in caplog.text


class Model(BaseChatModel):
    @property
    def _llm_type(self):
        return "counting"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        message = AIMessage(pay(), tool_calls=[{"name": "look", "args": {"q": 1}, "id": "call"}])
        return ChatResult(generations=[ChatGeneration(message=message)])


async def samples(state):
    model = Model(cache=stepstore.StepCache())
    answers = [await model.ainvoke("same") for _ in range(2)]
    fail_first_attempt()
    return {"log": [[answer.content, answer.tool_calls[0]["args"]] for answer in answers]}


def samples_in_a_thread(state):
    answer = Model(cache=stepstore.StepCache()).invoke("same")
    fail_first_attempt()
    return {"log": [answer.content]}


async def test_step_cache_repeats_each_sample_of_its_own_step(client):
    log = await run(client, samples, samples_in_a_thread)
    assert log == [["receipt-0", {"q": 1}], ["receipt-1", {"q": 1}], "receipt-2"]
    assert len(calls) == 3


async def test_each_node_of_a_graph_in_one_activity_is_a_step(store, client):
    entered = itertools.count()

    async def first(state):
        return {"log": [await stepstore.once("a", pay)]}

    async def second(state):
        receipt = await stepstore.once("a", pay)
        if next(entered) == 0:
            raise RuntimeError("after the call")
        return {"log": [receipt]}

    app = chain(first, second, state=Log).compile(checkpointer=store.checkpointer())

    @activity.defn
    async def whole_graph() -> dict:
        input = {"log": []} if activity.info().attempt == 1 else None
        return await app.ainvoke(input, thread("t"), durability="sync")

    async with serving(client, workflows=[OneActivity], activities=[whole_graph]) as queue:
        result = await client.execute_workflow(
            OneActivity.run, "whole_graph", id="w", task_queue=queue
        )
    assert result["log"] == calls == ["receipt-0", "receipt-1"]


async def test_outside_temporal_and_the_checkpointer_it_just_calls():
    assert [await stepstore.once("a", fn) for fn in (pay, pay_async)] == calls
    assert await asyncio.to_thread(stepstore.once, "a", pay) == "receipt-2"
    model = Model(cache=stepstore.StepCache())
    answers = [model.invoke("same"), await model.ainvoke("same")]
    assert [answer.content for answer in answers] == ["receipt-3", "receipt-4"]


def test_an_activity_without_the_plugin_is_refused():
    with pytest.raises(ConfigurationError, match=r"store\.plugin"):
        ActivityEnvironment().run(stepstore.once, "a", pay)
    assert calls == []


async def pays_and_asks(state):
    receipt = await stepstore.once("a", pay_async)
    answer = await Model(cache=stepstore.StepCache()).ainvoke("same")
    return {"log": [receipt, answer.content, interrupt("Go on?")]}


def pays_and_asks_in_a_thread(state):
    receipt = stepstore.once("a", pay)
    answer = Model(cache=stepstore.StepCache()).invoke("same")
    return {"log": [receipt, answer.content, interrupt("Go on?")]}


def twice_around(node):
    async def again(state):
        return node.__name__ if len(state["log"]) == 3 else END

    router = again if node is pays_and_asks else lambda state: asyncio.run(again(state))
    return chain(node, state=Log).add_conditional_edges(node.__name__, router)


INPUTS = [{"log": []}, Command(resume="a"), Command(resume="b"), {"log": []}, Command(resume="c")]
THREE_VISITS = [
    *("receipt-0", "receipt-1", "a", "receipt-2", "receipt-3", "b", "receipt-4", "receipt-5", "c")
]


async def calls_kept(store, sql, client=None):
    if client:
        await store.reconcile(client)
    await store.gc(client, grace="0s", apply=True)
    return await sql.value("SELECT count(*) FROM stepstore._call")


@pytest.mark.parametrize(
    ("node", "durability", "nested"),
    [
        (pays_and_asks, "async", False),
        (pays_and_asks, "exit", False),
        (pays_and_asks, "sync", True),
        (pays_and_asks_in_a_thread, "async", False),
    ],
)
async def test_a_plain_graph_resumes_without_calling_again(
    open_store, sql, namespace, node, durability, nested
):
    builder = twice_around(node)
    if nested:
        builder = StateGraph(Log).add_node("child", builder.compile()).add_edge(START, "child")
    kept = []
    for input in INPUTS[:3] if nested else INPUTS:
        store = await open_store()
        app = builder.compile(checkpointer=store.checkpointer())
        if node is pays_and_asks:
            state = await app.ainvoke(input, thread("t"), durability=durability)
        else:
            state = await asyncio.to_thread(app.invoke, input, thread("t"))
        kept.append(await calls_kept(store, sql))
    assert state["log"] == (THREE_VISITS[:6] if nested else THREE_VISITS)
    assert kept == ([2, 4, 0] if nested else [2, 2, 0, 2, 0])


async def test_a_langgraph_retry_reuses_calls_and_a_fork_does_not(store):
    failures = [ConnectionError()]

    async def flaky(state):
        answer = await Model(cache=stepstore.StepCache()).ainvoke("same")
        receipt = await stepstore.once("a", pay)
        if failures:
            raise failures.pop()
        return {"log": [answer.content, receipt]}

    builder = StateGraph(Log).add_node(flaky, retry_policy=QUICKLY).add_edge(START, "flaky")
    app = builder.compile(checkpointer=store.checkpointer())
    assert (await app.ainvoke({"log": []}, thread("t")))["log"] == ["receipt-0", "receipt-1"]
    before = (await app.aget_state(thread("t"))).parent_config
    assert (await app.ainvoke(None, before))["log"] == ["receipt-2", "receipt-3"]


@workflow.defn(sandboxed=False)
class Turn:
    @workflow.run
    async def run(self, number: int) -> list:
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver(memory=True))
        return (await app.ainvoke(INPUTS[number], thread("t")))["log"]


async def test_another_workflow_resumes_without_calling_again(store, client, sql):
    kept = []
    async with serving(client, twice_around(pays_and_asks), workflows=[Turn]) as queue:
        for number in range(5):
            log = await client.execute_workflow(Turn.run, number, id=f"w{number}", task_queue=queue)
            kept.append(await calls_kept(store, sql, client))
    assert (log, kept) == (THREE_VISITS, [2, 2, 0, 2, 0])


async def test_a_workflow_resumes_from_memory_without_calling_again(store, client, sql):
    job = Job({"log": []}, "t", "memory", ["a", "b"])
    assert (await run_agent(client, twice_around(pays_and_asks), job))["log"] == THREE_VISITS[:6]
    assert await calls_kept(store, sql, client) == 0


@pytest.mark.parametrize("how", ["delete", "prune", "erase"])
async def test_results_go_with_their_thread(store, sql, namespace, how):
    app = chain(pays_and_asks, state=Log).compile(checkpointer=store.checkpointer())
    for name in ("t", "other"):
        await app.ainvoke({"log": []}, thread(name))
    await store.hold("other")
    if how == "delete":
        await store.checkpointer().adelete_thread("t")
    elif how == "prune":
        await store.prune(older_than="0s", include_waiting=True, apply=True)
    else:
        await store.erase("t", apply=True)
    assert await sql.value("SELECT count(*) FROM stepstore._call") == 2
    assert (await app.ainvoke(Command(resume="a"), thread("other")))["log"][0] == "receipt-2"


attempts = []


async def waits_for_a_reset(state):
    receipt = await stepstore.once("a", pay)
    attempts.append(activity.info())
    if len(attempts) == 1:
        raise ApplicationError("after the call", next_retry_delay=timedelta(hours=1))
    return {"log": [receipt]}


@activity.defn
async def ordinary() -> dict:
    return await waits_for_a_reset({})


@workflow.defn(sandboxed=False)
class Named:
    @workflow.run
    async def run(self, activity_id: str) -> dict:
        return await workflow.execute_activity(
            ordinary, activity_id=activity_id, start_to_close_timeout=timedelta(minutes=1)
        )


@pytest.mark.parametrize("activity_id", [None, "1", "chosen"], ids=["node", "numbered", "named"])
async def test_a_reset_activity_does_not_call_again(client, activity_id):
    attempts.clear()
    builder = chain(waits_for_a_reset, state=Log)
    async with serving(client, builder, workflows=[Agent, Named], activities=[ordinary]) as queue:
        start = (Named.run, activity_id) if activity_id else (Agent.run, Job({"log": []}))
        handle = await client.start_workflow(*start, id="w", task_queue=queue)

        async def has_failed():
            pending = (await handle.describe()).raw_description.pending_activities
            return pending and pending[0].attempt == 2

        await eventually(has_failed)
        await client.workflow_service.reset_activity(
            ResetActivityRequest(
                namespace=client.namespace,
                execution=WorkflowExecution(workflow_id="w"),
                id=attempts[0].activity_id,
            )
        )
        assert (await handle.result())["log"] == calls == ["receipt-0"]
    assert [info.attempt for info in attempts] == [1, 1]


async def was_begun_by_the_first_release(state):
    attempt = current_attempt.get()
    if attempt.info.attempt == 1:
        name, run = name_digest(attempt.key, "", "once", "a"), await attempt.run_context()
        await attempt.calls.record(run, name, ("msgpack", b"\xa3old"), False, None)
    fail_first_attempt()
    return {"log": [await stepstore.once("a", pay)]}


async def test_a_result_of_the_first_release_is_found(client):
    assert await run(client, was_begun_by_the_first_release) == ["old"]


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_call_waits_for_the_checkpoints_that_name_its_task(store, monkeypatch, is_async):
    write, stored = ThreadWriter.write, set()

    async def slowly(self, namespace, changes, *args, **options):
        await asyncio.sleep(0.1)
        await write(self, namespace, changes, *args, **options)
        stored.update(each.address.id for each in changes if hasattr(each, "head"))

    def buy(state, config):
        needed = set(config["configurable"]["checkpoint_map"].values())
        return {"log": [stepstore.once("buy", lambda: [len(needed), needed <= stored])]}

    monkeypatch.setattr(ThreadWriter, "write", slowly)
    inner = StateGraph(Log).add_node(buy).add_edge(START, "buy").compile()
    app = (
        StateGraph(Log)
        .add_node("inner", inner)
        .add_edge(START, "inner")
        .compile(store.checkpointer())
    )
    given = {"log": []}, thread("t")
    result = await (app.ainvoke(*given) if is_async else asyncio.to_thread(app.invoke, *given))
    assert result == {"log": [[2, True]]}
