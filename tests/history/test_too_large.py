"""Whatever a node takes, returns or raises that is too large fails it once."""

import asyncio
import re
from datetime import timedelta

import pytest
from langgraph.types import Command, interrupt
from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError
from temporalio.langgraph import LangGraphPlugin
from temporalio.worker import Replayer, Worker

from tests.support.agents import IN_WORKFLOW, Agent, Job, chain, run_agent
from tests.support.codecs import AesCodec, ContextCodec

LIMIT = 50_000
LARGE = "x" * 60_000
NAMES_BOTH = (
    r"too large\. A payload of 6[\d,]+ bytes is above the limit of 50,000.*max_payload_size"
)
calls = []


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


async def misbehave(state):
    calls.append(how := state["salt"])
    if how == "command":
        return Command(update={"messages": [LARGE]})
    if how == "interrupt":
        interrupt(LARGE)
    if how == "details":
        raise ApplicationError("no", LARGE)
    if how == "message":
        raise ValueError(LARGE)
    if how == "cause":
        raise ValueError("no") from ApplicationError("inner", LARGE)
    if how == "heartbeat":
        activity.heartbeat(LARGE)
        await asyncio.Event().wait()
    if how == "huge message":
        raise ValueError("x" * 5_000_000)
    return {"messages": ["x" * state.get("size", len(LARGE))]}


async def inflate(state):
    return {"messages": [LARGE]}


async def failure_of(store, client, agent, how):
    """The message that the workflow failed with, which its one step must show too."""
    with pytest.raises(WorkflowFailureError) as caught:
        await run_agent(client, agent, Job({"messages": [], "salt": how}, thread="t"))
    error = caught.value.cause.cause
    assert (error.type, error.non_retryable) == ("TooLargeError", True)
    (step,) = await store.history.steps("t")
    assert (step.node, step.status, step.attempt) == ("misbehave", "failed", 1)
    assert await store.history.error(step) == f"TooLargeError: {error.message}"
    return error.message


@pytest.mark.parametrize(
    "how", ["result", "command", "interrupt", "details", "message", "cause", "heartbeat"]
)
async def test_what_a_node_gives(open_store, connect, how):
    store = await open_store(max_payload_size=LIMIT)
    assert re.search(
        NAMES_BOTH, await failure_of(store, await connect(store), chain(misbehave), how)
    )
    assert calls == [how]


async def test_an_error_whose_text_temporal_would_refuse(store, client):
    message = await failure_of(store, client, chain(misbehave), "huge message")
    assert re.search(
        r"5,00[\d,]+ bytes is above Temporal's limit.*It began: ValueError: x", message
    )
    assert len(calls) == 1


@pytest.mark.parametrize(
    "codec", [None, AesCodec(), ContextCodec()], ids=lambda c: type(c).__name__
)
async def test_what_a_node_takes(open_store, connect, codec):
    store = await open_store(max_payload_size=LIMIT)
    client = await connect(store, data_converter=DataConverter(payload_codec=codec))

    def agent():
        return chain((inflate, IN_WORKFLOW), misbehave)

    assert re.search("input is " + NAMES_BOTH, await failure_of(store, client, agent(), "input"))
    assert calls == []

    options = {"start_to_close_timeout": timedelta(seconds=60)}
    plugins = [
        (await open_store()).plugin(),
        LangGraphPlugin({"agent": agent()}, default_activity_options=options),
    ]
    await Replayer(
        workflows=[Agent],
        plugins=plugins,
        namespace=client.namespace,
        data_converter=DataConverter(payload_codec=codec),
    ).replay_workflow(await client.get_workflow_handle("run").fetch_history())


@activity.defn
async def produce(size: int) -> bytes:
    calls.append(size)
    return bytes(size)


@workflow.defn(sandboxed=False)
class Measuring:
    @workflow.run
    async def run(self, size: int, local: bool) -> int:
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        return len(await execute(produce, size, start_to_close_timeout=timedelta(seconds=60)))


@pytest.mark.parametrize(
    "codec", [None, AesCodec(), ContextCodec()], ids=lambda c: type(c).__name__
)
@pytest.mark.parametrize("local", [False, True])
async def test_the_limit_is_exact_for_any_activity(open_store, connect, local, codec):
    store = await open_store(max_payload_size=LIMIT)
    client = await connect(store, data_converter=DataConverter(payload_codec=codec))
    envelope = DataConverter.default.payload_converter.to_payload(bytes(LIMIT)).ByteSize() - LIMIT
    largest = LIMIT - envelope

    async def run(size):
        return await client.execute_workflow(
            Measuring.run, args=[size, local], id=str(size), task_queue="q"
        )

    async with Worker(client, task_queue="q", workflows=[Measuring], activities=[produce]):
        assert await run(largest) == largest
        with pytest.raises(WorkflowFailureError):
            await run(largest + 1)
    assert calls == [largest, largest + 1]
