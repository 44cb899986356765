"""Retention beside other workflows: how many calls it makes to Temporal, and how fast."""

import asyncio
from collections import Counter

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.service import RPCError, RPCStatusCode

from stepstore import Stepstore
from stepstore._util import pace
from stepstore._util.temporal import Namespace
from stepstore.database import Connection
from stepstore.errors import ConfigurationError
from tests.retention.support import blob_ids, put, reference, start_holding, sweep, talk
from tests.support.agents import chat, chat_graph, prose, run_agent
from tests.support.servers import eventually

TEXT = prose("pace", 9000)


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls about single runs, by workflow id."""
    made, call = Counter(), Namespace.call

    async def counting(self, method, request):
        if execution := getattr(request, "execution", None):
            made[execution.workflow_id] += 1
        return await call(self, method, request)

    monkeypatch.setattr(Namespace, "call", counting)
    return made


async def start_others(client):
    await start_holding(client, "open", Payload(), close=False)
    await start_holding(client, "closed", Payload())
    await eventually(lambda: has_closed(client, 1))


async def has_closed(client, count):
    return (await client.count_workflows("ExecutionStatus = 'Terminated'")).count == count


async def test_a_second_reconcile_asks_only_about_what_has_closed_since(client, store, calls):
    await start_others(client)
    await store.reconcile()
    assert calls == {"open": 1, "closed": 1}
    await store.reconcile()
    assert calls == {"open": 1, "closed": 1}

    await client.get_workflow_handle("open").terminate()
    await eventually(lambda: has_closed(client, 2))
    await store.reconcile()
    assert calls == {"open": 2, "closed": 1}
    await store.reconcile(everything=True)
    assert calls == {"open": 3, "closed": 2}


async def test_a_sweep_asks_once_about_an_idle_run_and_sees_its_new_claim(
    client, store, sql, calls
):
    await start_others(client)
    claim = await put(store, TEXT)
    await sweep(store, 1)
    assert (calls["open"], calls["closed"]) == (2, 1)
    await store.verify()
    assert (calls["open"], calls["closed"]) == (3, 1)

    await client.workflow_service.signal_workflow_execution(signal(client, reference(claim)))
    await sweep(store)
    assert await blob_ids(sql) == {claim["blob"]}


def signal(client, payload):
    from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest

    return SignalWorkflowExecutionRequest(
        namespace=client.namespace,
        workflow_execution={"workflow_id": "open"},
        signal_name="given",
        input={"payloads": [payload]},
    )


class Clock:
    """Stands in for both `time` and `asyncio`, so that no test waits."""

    now = 1000.0

    def monotonic(self):
        return self.now

    async def sleep(self, seconds):
        self.now += seconds


async def test_calls_keep_to_the_rate_and_back_off_when_refused(client, monkeypatch):
    clock, refusals = Clock(), []
    monkeypatch.setattr(pace, "time", clock)
    monkeypatch.setattr(pace, "asyncio", clock)
    namespace = Namespace(client.service_client, client.namespace, pace.Pace(10))

    async def method(request, retry, timeout):
        if refusals:
            raise refusals.pop()
        return "answer"

    async def seconds_for(count):
        began = clock.now
        assert [await namespace.call(method, None) for _ in range(count)] == ["answer"] * count
        return clock.now - began

    assert 9 < await seconds_for(100) <= 10
    refusals.append(RPCError("busy", RPCStatusCode.RESOURCE_EXHAUSTED, b""))
    assert await seconds_for(20) > 1 + 20 / 6
    clock.now += 60
    assert await seconds_for(100) <= 10


@pytest.mark.parametrize("rate", [0, -1, float("nan")])
def test_a_rate_is_positive(rate):
    with pytest.raises(ConfigurationError, match="temporal_rate"):
        Stepstore("postgresql://localhost/unused", temporal_rate=rate)


async def test_gc_runs_while_erase_waits_for_temporal(client, store, open_store, sql, monkeypatch):
    await run_agent(client, chat_graph(), chat(1, 5000, thread="thread", saver="workflow"))
    waiting, swept, delete = asyncio.Event(), asyncio.Event(), Namespace.delete_run

    async def slowly(*args):
        waiting.set()
        await swept.wait()
        await delete(*args)

    monkeypatch.setattr(Namespace, "delete_run", slowly)
    erasing = asyncio.create_task(store.erase("thread", delete_workflows=True, apply=True))
    await waiting.wait()
    await sweep(await open_store(), 1)
    swept.set()
    await erasing
    assert await blob_ids(sql) == set()


async def test_pruning_content_again_takes_no_statement_for_each_session(store, monkeypatch):
    sent, send = [], Connection.send
    monkeypatch.setattr(Connection, "send", lambda *args: sent.append(1) or send(*args))
    counts = []
    for threads in ("a", "bcdef"):
        for thread in threads:
            await talk(store, thread)
        plan = await store.prune(older_than="0s", content_only=True, apply=True)
        assert plan.sessions == len(threads)
        sent.clear()
        assert (await store.prune(older_than="0s", content_only=True, apply=True)).sessions == 0
        counts.append(len(sent))
    assert counts[0] == counts[1]
