"""A node that has finished waits for the store, and never floods Temporal's history."""

import asyncio
from collections import Counter
from datetime import timedelta

import asyncpg
import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from temporalio import activity
from temporalio.common import RetryPolicy

from stepstore.history_sink.delivery import HISTORY_BUDGET
from stepstore.history_sink.reconciler_loop import ReconcilerLoop
from tests.support.agents import ACTIVITY, Agent, Job, State, prose, serving
from tests.support.servers import eventually

TEXT = prose(0, 600_000)
control = {}


@pytest.fixture(autouse=True)
async def fresh_control():
    control.update(release=asyncio.Event(), calls=Counter())


async def scatter(state):
    return [Send("branch", {"n": n, "size": state["size"]}) for n in range(state["steps"])]


async def branch(state):
    control["calls"][state["n"]] += 1
    while not control["release"].is_set():
        activity.heartbeat("half way")
        await asyncio.sleep(0.2)
    return {"messages": [state["n"]], "ignored": f"{state['n']} {TEXT[: state['size']]}"}


def fan_out(**options):
    retries = RetryPolicy(initial_interval=timedelta(milliseconds=100), backoff_coefficient=1)
    metadata = ACTIVITY | {"retry_policy": retries} | options
    builder = StateGraph(State).add_node(branch, metadata=metadata)
    return builder.add_conditional_edges(START, scatter)


async def start(client, queue, branches, size):
    """Returns once every branch is at work."""
    job = Job({"messages": [], "steps": branches, "size": size})
    handle = await client.start_workflow(
        Agent.run, job, id="run", task_queue=queue, task_timeout=timedelta(seconds=60)
    )

    async def all_started():
        return len(control["calls"]) == branches

    await eventually(all_started)
    return handle


async def history_size(handle):
    return (await handle.describe()).raw_info.history_size_bytes


async def test_a_large_fan_out_outlasts_an_outage(open_store, connect, proxy):
    store = await open_store(proxy.url)
    client = await connect(store)
    async with serving(client, fan_out()) as queue:
        handle = await start(client, queue, 100, 600_000)
        with proxy.cut():
            control["release"].set()
            await asyncio.sleep(3)
        assert (await handle.result())["messages"] == list(range(100))

    assert set(control["calls"].values()) == {1}
    assert await history_size(handle) < 1_000_000
    await store.reconcile(client)
    steps = await store.history.steps("run")
    assert [(step.status, step.attempt) for step in steps] == [("completed", 1)] * 100


async def test_slow_step_writes_put_no_result_in_the_history(client, database_url):
    blocker = await asyncpg.connect(database_url)
    async with serving(client, fan_out()) as queue:
        handle = await start(client, queue, 4, 600_000)
        async with blocker.transaction():
            await blocker.execute("LOCK stepstore._attempt")
            control["release"].set()
            await handle.result()
    await blocker.close()

    assert set(control["calls"].values()) == {1}
    assert await history_size(handle) < 100_000


async def test_a_waiting_node_heartbeats_and_keeps_its_details(open_store, connect, proxy):
    client = await connect(await open_store(proxy.url))
    async with serving(client, fan_out(heartbeat_timeout=timedelta(seconds=2))) as queue:
        handle = await start(client, queue, 1, 100_000)
        with proxy.cut():
            control["release"].set()
            await asyncio.sleep(4)
            (pending,) = (await handle.describe()).raw_description.pending_activities
        await handle.result()

    assert control["calls"] == {0: 1}
    assert await client.data_converter.decode(pending.heartbeat_details.payloads) == ["half way"]


@pytest.mark.parametrize(("branches", "fits"), [(2, True), (30, False)])
async def test_at_its_deadline_a_result_goes_inline_only_within_the_budget(
    open_store, connect, proxy, branches, fits
):
    client = await connect(await open_store(proxy.url))
    agent = fan_out(start_to_close_timeout=timedelta(seconds=8))

    async def decided():
        pending = (await handle.describe()).raw_description.pending_activities
        return all(each.attempt > 1 for each in pending)

    async with serving(client, agent) as queue:
        handle = await start(client, queue, branches, 600_000)
        with proxy.cut():
            control["release"].set()
            await eventually(decided)
        assert (await handle.result())["messages"] == list(range(branches))

    assert (set(control["calls"].values()) == {1}) == fits
    assert await history_size(handle) < HISTORY_BUDGET


async def test_clients_of_one_namespace_share_one_reconciler(store, connect, monkeypatch):
    made, init = [], ReconcilerLoop.__init__
    monkeypatch.setattr(ReconcilerLoop, "__init__", lambda *args: made.append(init(*args)))
    for _ in range(20):
        await connect(store)
    await connect(store, namespace="default")
    assert len(made) == 2
