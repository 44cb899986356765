"""Attempts that are at the same call of `once` at the same time."""

import asyncio
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from langgraph.graph import START, StateGraph
from sqlalchemy.ext.asyncio import create_async_engine
from temporalio import activity, workflow
from temporalio.common import RetryPolicy

import stepstore
from stepstore.checkpoints import lease_repository
from stepstore.checkpoints.call_records import CallRecords
from stepstore.database.pool import SHORT, Connection
from stepstore.errors import ConfigurationError
from tests.checkpoints.scenarios import Log
from tests.checkpoints.workflows import thread
from tests.support.agents import serving
from tests.support.commands import ROOT
from tests.support.servers import eventually

LEASES = "SELECT * FROM stepstore._call_lease"


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr("stepstore.checkpoints.leases.LENGTH", timedelta(seconds=2))


async def attempt(store, fn, name="t"):
    """Run the one task of a thread. Every attempt goes on from the same checkpoint."""
    results = []

    async def pay(state):
        results.append(await stepstore.once("a", fn))
        raise InterruptedError  # The task stays pending.

    builder = StateGraph(Log).add_node(pay).add_edge(START, "pay")
    app = builder.compile(checkpointer=store.checkpointer())
    is_new = not (await app.aget_state(thread(name))).next
    with pytest.raises(InterruptedError):
        await app.ainvoke({"log": []} if is_new else None, thread(name), durability="sync")
    return results[0]


@pytest.fixture
async def overlap(open_store, monkeypatch):
    """Starts an attempt that ends as the given future does, and another that waits for it."""

    async def start():
        inside, refused, outcome = asyncio.Event(), asyncio.Event(), asyncio.Future()
        take = lease_repository.take

        async def noting_refusals(*arguments):
            return await take(*arguments) or bool(refused.set())

        monkeypatch.setattr(lease_repository, "take", noting_refusals)
        holder = asyncio.create_task(attempt(await open_store(), lambda: inside.set() or outcome))
        await inside.wait()
        waiter = asyncio.create_task(attempt(await open_store(), lambda: "second"))
        await asyncio.wait_for(refused.wait(), 10)
        return holder, waiter, outcome

    return start


async def test_a_waiter_gets_the_holders_result(overlap, store, sql):
    holder, waiter, outcome = await overlap()
    assert await attempt(store, lambda: "own", "another thread") == "own"
    outcome.set_result("first")
    assert await asyncio.gather(holder, waiter) == ["first", "first"]
    assert await sql(LEASES) == []


@pytest.mark.parametrize("how", ["fails", "is cancelled", "cannot be recorded"])
async def test_a_call_without_a_result_releases_at_once(overlap, sql, how):
    holder, waiter, outcome = await overlap()
    if how == "fails":
        outcome.set_exception(ValueError())
    elif how == "is cancelled":
        holder.cancel()
    else:
        outcome.set_result(threading.Lock())
    assert await asyncio.wait_for(waiter, 5) == "second"
    await asyncio.gather(holder, return_exceptions=True)
    assert await sql(LEASES) == []


async def test_a_holder_that_is_cancelled_as_it_records_keeps_its_lease(overlap, monkeypatch):
    holder, waiter, outcome = await overlap()
    record = CallRecords.record

    async def slowly(*arguments):
        holder.cancel()
        await asyncio.sleep(2)
        await record(*arguments)

    monkeypatch.setattr(CallRecords, "record", slowly)
    outcome.set_result("first")
    assert await waiter == "first"


async def test_a_waiter_looks_again_once_it_has_the_lease(overlap, sql, monkeypatch):
    holder, waiter, outcome = await overlap()
    take = lease_repository.take

    async def just_after_the_holder(*arguments):
        outcome.set_result("first")
        await holder
        return await take(*arguments)

    monkeypatch.setattr(lease_repository, "take", just_after_the_holder)
    assert await waiter == "first"
    assert await sql(LEASES) == []


@pytest.mark.parametrize("own_engine", [False, True])
async def test_a_lease_outlasts_a_blocked_loop(database_url, store, sql, short_leases, own_engine):
    inside = threading.Event()

    def blocks():
        inside.set()
        time.sleep(5)
        return "first"

    async def hold():
        engine = create_async_engine(database_url.replace("postgresql:", "postgresql+asyncpg:"))
        async with stepstore.Stepstore(engine if own_engine else database_url) as other:
            await attempt(other, blocks)
        await engine.dispose()

    holder = asyncio.create_task(asyncio.to_thread(asyncio.run, hold()))
    await asyncio.to_thread(inside.wait, 30)
    assert await attempt(store, lambda: "second") == "first"
    await holder
    await store.close()

    async def all_have_left():
        named = "application_name IN ('', 'stepstore') AND datname = current_database()"
        return await sql.value(f"SELECT count(*) = 1 FROM pg_stat_activity WHERE {named}")

    await eventually(all_have_left, 10)


async def hold_for_ever(database_url):
    async with stepstore.Stepstore(database_url) as store:
        await asyncio.gather(*(attempt(store, asyncio.Event().wait, name) for name in "tu"))


async def test_a_dead_holders_leases_expire_and_are_deleted(database_url, store, sql):
    script = f"import asyncio, sys, {__name__} as m; asyncio.run(m.hold_for_ever(sys.argv[1]))"
    holder = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, database_url, cwd=ROOT
    )

    async def both_are_held():
        return len(await sql(LEASES)) == 2

    try:
        await eventually(both_are_held)
    finally:
        os.kill(holder.pid, signal.SIGKILL)
        await holder.wait()
    died = time.monotonic()
    assert await attempt(store, lambda: "second") == "second"
    assert 5 < time.monotonic() - died < 15
    await asyncio.sleep(1)
    await attempt(store, lambda: "other", "v")
    assert await sql(LEASES) == []


@workflow.defn(sandboxed=False)
class Impatient:
    @workflow.run
    async def run(self) -> str:
        return await workflow.execute_activity(
            "pay",
            start_to_close_timeout=timedelta(seconds=2),
            retry_policy=RetryPolicy(timedelta(milliseconds=10), backoff_coefficient=1),
        )


async def run_impatiently(client, pay):
    with ThreadPoolExecutor(20) as threads:
        options = {"activities": [activity.defn(name="pay")(pay)], "activity_executor": threads}
        async with serving(client, workflows=[Impatient], **options) as queue:
            return await client.execute_workflow(Impatient.run, id="w", task_queue=queue)


@pytest.mark.parametrize("kind", ["synchronous activity", "thread of an async one"])
async def test_a_thread_that_temporal_has_given_up_on_records_its_result(client, sql, kind):
    calls = []

    def until_cancelled():
        calls.append(activity.info().attempt)
        while len(calls) == 1 and not activity.is_cancelled():
            time.sleep(0.05)
        time.sleep(1)
        return "paid"

    def pay():
        return stepstore.once("a", until_cancelled)

    async def pay_in_a_thread():
        return await asyncio.to_thread(pay)

    chosen = pay if kind == "synchronous activity" else pay_in_a_thread
    assert await run_impatiently(client, chosen) == "paid"
    assert calls == [1]
    assert await sql(LEASES) == []


async def test_a_waiter_that_is_out_of_time_never_calls(client):
    calls, third_began = [], threading.Event()

    def first_fails():
        calls.append(activity.info().attempt)
        if calls == [1]:
            third_began.wait(30)
            raise ConnectionError
        return "paid"

    def pay():
        if activity.info().attempt >= 3:
            time.sleep(0.2)
            third_began.set()
            time.sleep(1)  # The second attempt has its chance.
        return stepstore.once("a", first_fails)

    assert await run_impatiently(client, pay) == "paid"
    assert 2 not in calls


async def test_a_call_inside_one_with_the_same_key_is_refused(store, sql):
    with pytest.raises(ConfigurationError, match="its own key"):
        await attempt(store, lambda: stepstore.once("a", int))
    assert await attempt(store, lambda: stepstore.once("b", int)) == 0
    assert await sql(LEASES) == []


async def test_a_result_is_recorded_after_another_node_has_blocked_the_loop(overlap, monkeypatch):
    holder, waiter, outcome = await overlap()
    send, blocks = Connection.send, [SHORT + 1]

    async def held_up(self, statement, values):
        if blocks and "recorded AS" in statement:
            time.sleep(blocks.pop())
            await asyncio.sleep(0.01)  # The statement times out before it is sent.
        return await send(self, statement, values)

    # As under a short heartbeat timeout: the node itself has no time for a second try.
    monkeypatch.setattr("stepstore.checkpoints.calls._seconds_to_record", lambda: 1)
    monkeypatch.setattr(Connection, "send", held_up)
    outcome.set_result("first")
    assert await asyncio.gather(holder, waiter) == ["first", "first"]
