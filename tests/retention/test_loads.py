"""Loading a thread through a checkpointer counts as using it."""

from uuid import uuid4

import pytest
from sqlalchemy import make_url
from temporalio.api.common.v1 import Payload

from stepstore.database.pool import Connection
from stepstore.errors import ErasedError
from stepstore.sessions.records import RunRef
from tests.retention.support import backdate, save, saved, session_ids, start_holding, sweep, talk
from tests.support.agents import chat, chat_graph
from tests.support.servers import delete_run

PROFILE = {"configurable": {"thread_id": "profile"}}


async def test_a_checkpointers_load_counts_and_a_look_at_the_history_does_not(
    store, open_store, sql
):
    for thread in ("profile", "viewed"):
        await talk(store, thread)
    await backdate(sql)
    reader = await open_store()
    await chat_graph().compile(checkpointer=reader.checkpointer()).aget_state(PROFILE)
    (step,) = await reader.history.steps("viewed")
    assert await reader.state_at(step)

    plan = await store.prune(older_than="90d", apply=True)
    assert (plan.examples, plan.kept_active) == (["viewed"], 1)
    await backdate(sql)
    assert (await store.prune(older_than="90d")).examples == ["profile"]


async def test_a_load_that_gets_in_first_saves_its_thread(store, barrier_before):
    await save(store, "profile", "text")
    barrier = barrier_before("BIGINT FOR UPDATE")
    pruning = await barrier.behind(store.prune(older_than="0s", apply=True))
    await saved(store, "profile")
    barrier.opened.set()
    assert (await pruning).kept_active == 1


async def test_a_thread_stays_while_a_run_that_only_loaded_it_is_open(
    send_courier, client, store, sql
):
    await talk(store, "profile")
    run = await send_courier("reader", loads=["profile"], then="wait")
    await backdate(sql)
    assert (await store.prune(older_than="90d", apply=True)).kept_open == 1
    assert await sql("SELECT session_id, runs FROM stepstore.sessions") == [
        {"session_id": "profile", "runs": 0}
    ]
    assert await sql("SELECT * FROM stepstore.runs") == []

    await run.terminate()
    await store.reconcile()
    assert (await store.prune(older_than="0s", apply=True)).examples == ["profile"]
    await sweep(store)
    assert len((await store.erase("profile", delete_workflows=True)).workflows) == 1
    await delete_run(client, "reader", run.result_run_id)
    await sweep(store)
    assert await sql("SELECT name FROM stepstore._scope") == []


async def test_a_run_belongs_to_the_thread_that_it_writes(send_courier, store, sql):
    await talk(store, "profile")
    await send_courier("turn", loads=["profile"], job=chat(1, 9, thread="chat", saver="workflow"))
    assert await sql.column("SELECT session_id FROM stepstore.runs") == ["chat"]
    assert await sql.column("SELECT runs FROM stepstore.sessions ORDER BY session_id") == [1, 0]


async def test_a_load_of_an_empty_thread_makes_no_session_and_can_be_erased(client, store, sql):
    run_id = await start_holding(client, "turn", Payload(data=b"The first message"))
    await store._parts.sessions.note_load(client.namespace, "chat", RunRef("turn", run_id))
    await store.reconcile()
    assert await session_ids(sql) == []
    plan = await store.erase("chat", delete_workflows=True, apply=True)
    assert plan.workflows == [f"workflow turn (run {run_id})"]


async def test_noting_a_load_adds_no_statement_to_a_turn(store, open_store, monkeypatch):
    statements, send = [], Connection.send

    async def counting(self, sql, values):
        statements.append(sql)
        return await send(self, sql, values)

    async def count(thread, *, noting):
        await talk(store, thread)
        cold = await open_store()
        if not noting:
            cold._parts.sessions._read_only_until = float("inf")
        cold._parts.sessions._loaded = {}  # It must not expire on a slow machine.
        statements.clear()
        head = await cold.checkpointer().aget_tuple({"configurable": {"thread_id": thread}})
        await save(cold, thread, "text", head.config)
        return len(statements)

    monkeypatch.setattr(Connection, "send", counting)
    assert await count("one", noting=True) == await count("two", noting=False)


async def test_a_write_after_a_load_does_not_revive_a_pruned_thread(store, open_store, sql):
    await save(store, "profile", "text")
    other = await open_store()
    head = await other.checkpointer().aget_tuple(PROFILE)
    await store.prune(older_than="0s", apply=True)
    with pytest.raises(ErasedError):
        await save(other, "profile", "late", head.config)
    assert await session_ids(sql) == []


@pytest.mark.parametrize("rights", ["SELECT", "ALL"])
async def test_a_connection_that_cannot_write_still_loads(store, open_store, sql, rights):
    await save(store, "profile", "text")
    role = f"reader_{uuid4().hex}"
    await sql(f"CREATE ROLE {role} LOGIN PASSWORD 'reader'")
    await sql(f"GRANT USAGE ON SCHEMA stepstore TO {role}")
    await sql(f"GRANT {rights} ON ALL TABLES IN SCHEMA stepstore TO {role}")
    if rights == "ALL":  # As on a replica.
        await sql(f"ALTER ROLE {role} SET default_transaction_read_only = on")
    url = make_url(sql.url).set(username=role, password="reader").render_as_string(False)
    assert await saved(await open_store(url), "profile") == ["text"]
