"""`once` and `StepCache`."""

import asyncio
import itertools
from datetime import timedelta

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic import BaseModel
from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy

import stepstore
from stepstore.errors import ConfigurationError, UnavailableError
from stepstore.storage_driver.batch import BlobBatch
from tests.checkpoints.scenarios import Log
from tests.checkpoints.workflows import OneActivity, thread
from tests.support.agents import Job, chain, run_agent, serving
from tests.support.codecs import ENCRYPTING
from tests.support.servers import appears_in

TWICE = RetryPolicy(initial_interval=timedelta(milliseconds=10), maximum_attempts=2)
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
    assert first == ["receipt-0", "receipt-0", "receipt-1", "receipt-2"]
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
    listed = await stepstore.once("b", lambda: Receipt(number=pay()), allowed_types=[Receipt])
    fail_first_attempt()
    return {"log": [annotated.number, listed.number]}


async def pays_for_a_stranger(state):
    await stepstore.once("a", lambda: Receipt(number=pay()))


async def test_annotated_and_listed_types_are_revived_and_no_others(client):
    assert await run(client, pays_for_objects) == ["receipt-0", "receipt-1"]
    with pytest.raises(WorkflowFailureError) as failure:
        await run(client, pays_for_a_stranger)
    assert "allowed_types" in failure.value.cause.cause.message
    assert len(calls) == 3


async def test_results_obey_the_codec(open_store, connect, sql):
    client = await connect(await open_store(data_converter=ENCRYPTING))
    assert await run(client, pays_in_a_thread) == calls == ["receipt-0"]
    body = await sql.value("SELECT body FROM stepstore._blob JOIN stepstore._call ON blob = id")
    assert b"binary/encrypted" in body
    assert not appears_in(sql.dump(), "receipt-0")


async def test_a_result_that_cannot_be_recorded_does_not_fail_the_node(client, monkeypatch, caplog):
    commit = BlobBatch.commit

    async def refuse_calls(self, statement=None, *args, **kwargs):
        if "stepstore._call" in (statement or ""):
            raise UnavailableError("Postgres is down.")
        return await commit(self, statement, *args, **kwargs)

    monkeypatch.setattr(BlobBatch, "commit", refuse_calls)
    monkeypatch.setattr("stepstore.checkpoints.once._RECORD_SECONDS", 0.1)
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


async def test_outside_an_activity():
    with pytest.raises(ConfigurationError, match="execute_in='activity'"):
        stepstore.once("a", pay)
    model = Model(cache=stepstore.StepCache())
    answers = [model.invoke("same"), await model.ainvoke("same")]
    assert [answer.content for answer in answers] == ["receipt-0", "receipt-1"]
