"""Offload under real workflows, with and without LangGraph."""

import dataclasses
import subprocess
import sys
from datetime import timedelta

import aioboto3
import pytest
from pydantic import BaseModel
from temporalio import activity, workflow
from temporalio.client import WorkflowHistory
from temporalio.contrib.aws.s3driver import S3StorageDriver
from temporalio.contrib.aws.s3driver.aioboto3 import new_aioboto3_client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter, ExternalStorage
from temporalio.langgraph import LangGraphPlugin
from temporalio.plugin import SimplePlugin
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner, Worker

from stepstore.errors import ConfigurationError
from tests.support.agents import (
    IN_WORKFLOW,
    Agent,
    Job,
    chain,
    chat,
    chat_graph,
    prose,
    run_agent,
    serving,
    talk,
)
from tests.support.codecs import ENCRYPTING, AesCodec, ContextCodec
from tests.support.commands import ROOT
from tests.support.servers import appears_in, eventually


class Document(BaseModel):
    text: str


@activity.defn
async def double(document: Document, times: int) -> Document:
    activity.heartbeat(document)
    return Document(text=document.text * times)


@workflow.defn(sandboxed=False)
class Doubling:
    @workflow.run
    async def run(self, document: Document) -> Document:
        return await workflow.execute_activity(
            double, args=[document, 2], start_to_close_timeout=timedelta(seconds=30)
        )


async def run_doubling(client, text, workflow_id="doubling"):
    async with Worker(client, task_queue="q", workflows=[Doubling], activities=[double]):
        return await client.execute_workflow(
            Doubling.run, Document(text=text), id=workflow_id, task_queue="q"
        )


@pytest.mark.parametrize(
    "codec", [None, AesCodec(), ContextCodec()], ids=lambda c: type(c).__name__
)
async def test_a_plain_workflow_passes_models_far_beyond_the_limit(store, connect, sql, codec):
    converter = dataclasses.replace(pydantic_data_converter, payload_codec=codec)
    text = "needle " + prose(0, 2_500_000)

    result = await run_doubling(await connect(store, data_converter=converter), text)

    assert result == Document(text=text * 2)
    assert await sql("SELECT FROM stepstore.steps") == []
    assert await sql.column("SELECT scope FROM stepstore.storage_usage") == ["doubling"]


async def test_ordinary_activities_are_recorded_on_request(open_store, connect):
    store = await open_store(record_activities=True)
    await run_doubling(await connect(store, data_converter=pydantic_data_converter), "ab")

    (step,) = await store.history.steps("doubling")

    assert (step.graph, step.node, step.status) == ("Doubling", "double", "completed")
    assert await store.history.input(step) == [{"text": "ab"}, 2]
    assert await store.history.delta(step) == step.delta == {"text": "abab"}


@activity.defn(name="double")
async def lazily(document: dict, times: int):
    return {"text": (word for word in ["used", "once"])}


@workflow.defn(sandboxed=False)
class Untyped:
    @workflow.run
    async def run(self) -> dict:
        timeout = timedelta(seconds=30)
        return await workflow.execute_activity(
            "double", args=[{}, 2], start_to_close_timeout=timeout
        )


async def test_a_result_is_converted_only_once(client):
    async with Worker(client, task_queue="q", workflows=[Untyped], activities=[lazily]):
        result = await client.execute_workflow(Untyped.run, id="untyped", task_queue="q")
    assert result == {"text": ["used", "once"]}


def grow(state):
    return {"messages": [prose(len(state["messages"]), 105_000)]}


async def measure(state):
    return {"size": sum(map(len, state["messages"]))}


async def failing_once(state):
    if activity.info().attempt == 1:
        raise ValueError("patient Doe")
    return await talk(state)


def large_state_graph():
    """29 nodes build 3 MB of state in the workflow, and then one activity takes all of it."""
    builder, previous = chain(measure), "__start__"
    builder.edges.clear()
    for number in range(29):
        builder.add_node(f"grow{number}", grow, metadata=dict(IN_WORKFLOW))
        builder.add_edge(previous, previous := f"grow{number}")
    builder.add_edge(previous, "measure")
    return builder


async def test_a_3_mb_input_sticks_without_stepstore_and_completes_with_it(connect, client):
    without = await connect()
    async with serving(without, large_state_graph()) as queue:
        handle = await without.start_workflow(
            Agent.run, Job({"messages": []}), id="stuck", task_queue=queue
        )

        async def refused():
            return "TMPRL1103" in (await handle.fetch_history()).to_json()

        await eventually(refused)
    assert (await handle.describe()).status.name == "RUNNING"

    async with serving(client, large_state_graph(), task_queue=queue):
        assert (await client.get_workflow_handle("stuck").result())["size"] == 29 * 105_000


@pytest.mark.parametrize("codec", [AesCodec(), ContextCodec()], ids=lambda c: type(c).__name__)
async def test_with_a_codec_a_dump_shows_nothing_plain(store, connect, open_store, sql, codec):
    converter = DataConverter(payload_codec=codec)
    client = await connect(store, data_converter=converter)
    job = Job({"messages": ["diagnosis"], "size": 20_000})
    result = await run_agent(client, chain(failing_once, talk), job)

    dump = sql.dump()
    for secret in ("patient Doe", "diagnosis", result["messages"][-1]["content"][:30]):
        assert not appears_in(dump, secret)
    # Compression hides text too, so the bodies must be seen to be the codec's.
    bodies = await sql.column("SELECT body FROM stepstore._blob")
    assert all(b"binary/encrypted" in body for body in bodies)
    history = (await open_store(data_converter=converter)).history
    first, last = await history.steps("run")
    assert (last.delta, last.delta_complete) == (None, False)
    assert await history.delta(last) == {"messages": result["messages"][-1:]}
    assert (await history.input(last))["messages"] == result["messages"][:-1]
    assert (await history.attempts(first))[0].error == "ValueError: patient Doe"


async def test_under_a_context_codec_a_result_is_stored_once(store, connect, sql):
    converter = dataclasses.replace(pydantic_data_converter, payload_codec=ContextCodec())
    await run_doubling(await connect(store, data_converter=converter), prose("text", 50_000))
    # One is the activity's result, and one the workflow's.
    assert await sql.value("SELECT count(*) FROM stepstore._blob WHERE size > 100000") == 2


async def test_a_codec_does_not_cost_the_diffs(store, connect, sql):
    await run_agent(await connect(store, data_converter=ENCRYPTING), chat_graph(), chat(10, 50_000))
    assert await sql.value("SELECT stored_bytes FROM stepstore.storage_usage") < 10 * 50_000 / 2


async def test_claims_of_the_stock_s3_driver_stay_readable(store, connect, bucket, sql):
    async with aioboto3.Session().client("s3") as s3:
        stock = S3StorageDriver(new_aioboto3_client(s3), bucket)
        storage = ExternalStorage(drivers=[stock], payload_size_threshold=1000)
        converter = DataConverter(external_storage=storage)
        old = await run_agent(await connect(data_converter=converter), chat_graph(), chat(2, 5000))

        client = await connect(store, data_converter=converter)

        assert await client.get_workflow_handle("run").result() == old
        assert (await store.reconcile(client)).corrected == 2
    step = await store.history.step("run", 2)
    assert await store.history.delta(step) == {"messages": old["messages"][1:]}


async def test_a_replayer_writes_nothing(client, open_store, sql):
    await run_agent(client, chat_graph(), chat(4, 5000, thread="t", saver="workflow"))
    history = await client.get_workflow_handle("run").fetch_history()
    before = await sql("SELECT id, stored_at FROM stepstore._blob ORDER BY id")
    langgraph = LangGraphPlugin(
        graphs={"agent": chat_graph()},
        default_activity_options={"start_to_close_timeout": timedelta(seconds=60)},
    )

    await Replayer(
        workflows=[Agent], namespace="mine", plugins=[(await open_store()).plugin(), langgraph]
    ).replay_workflow(WorkflowHistory.from_json("run", history.to_json()))

    assert await sql("SELECT id, stored_at FROM stepstore._blob ORDER BY id") == before


async def test_the_plugin_on_only_a_worker_stops_it(store, connect):
    with pytest.raises(ConfigurationError, match=r"only to the Worker.*Client\.connect"):
        Worker(await connect(), task_queue="q", activities=[double], plugins=[store.plugin()])


async def test_a_later_plugin_that_undoes_it_stops_the_worker(store, connect):
    later = SimplePlugin("later", data_converter=pydantic_data_converter)
    client = await connect(plugins=[store.plugin(), later])
    with pytest.raises(ConfigurationError, match=r"Put store\.plugin\(\) last"):
        Worker(client, task_queue="q", activities=[double])


async def test_a_workflow_only_worker_does_not_poll_for_activities(client):
    runner = UnsandboxedWorkflowRunner()
    worker = Worker(client, task_queue="q", workflows=[Doubling], workflow_runner=runner)
    assert worker.config(active_config=True)["no_remote_activities"]


def test_offload_needs_no_langgraph(database_url, namespace):
    program = f"""
import asyncio, sys
sys.modules.update(dict.fromkeys(["langgraph", "langchain_core", "temporalio.langgraph"]))
from temporalio import workflow
from temporalio.worker import Worker
from stepstore import Stepstore
from stepstore._util import temporal

@workflow.defn(sandboxed=False)
class Echo:
    @workflow.run
    async def run(self, text: str) -> str:
        return text

async def main():
    async with Stepstore({database_url!r}) as store:
        client = await temporal.connect([store.plugin()])
        async with Worker(client, task_queue="q", workflows=[Echo]):
            print(len(await client.execute_workflow(Echo.run, "x" * 3_000_000, id="e", task_queue="q")))

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "3000000\n", done.stderr
