"""A thread is a session: SQL, holds, retention and the codec cover it."""

import json
from datetime import timedelta
from uuid import uuid4

import pytest
from temporalio.converter import DataConverter

from stepstore.errors import ConfigurationError
from stepstore.server import chores
from tests.retention.support import talk
from tests.server.support import auth_of_names, new_thread, status_of, until
from tests.support.codecs import AesCodec

TABLES = ["_api_thread", "_api_run", "_api_cron", "_graph_run"]
YEARLY = "0 0 1 1 *"


async def counts(sql):
    return [(await sql.column(f"SELECT count(*) FROM stepstore.{table}"))[0] for table in TABLES]


async def test_reads_need_no_worker_and_retention_covers_a_thread(embed, store, client, sql):
    server = embed()
    api = server.client()
    thread, idle = await new_thread(api, metadata={"title": "Mine"}), await new_thread(api)
    async with server.worker(activity_per="node"):
        config = {"configurable": {"user_id": "u1"}}
        await api.runs.wait(thread, "chat", input={"messages": ["use shout"]}, config=config)
    workflows = await sql.column("SELECT count(*) FROM stepstore._run WHERE workflow IS NOT NULL")
    (found,) = await api.threads.search(metadata={"title": "Mine"})
    assert [each["type"] for each in found["values"]["messages"]] == ["human", "ai", "tool", "ai"]
    assert (await api.threads.get_history(thread))[0]["values"] == found["values"]
    assert (
        await sql.column("SELECT count(*) FROM stepstore._run WHERE workflow IS NOT NULL")
        == workflows
    )
    assert [each.node for each in await store.history.steps(thread)] == ["model", "tools", "model"]
    (run,) = await api.runs.list(thread)
    assert await sql.column("SELECT graph_run_id FROM stepstore.graph_runs") == [run["run_id"]]

    await api.crons.create_for_thread(thread, "steps", schedule=YEARLY)
    late = await api.runs.create(thread, "steps", input={}, after_seconds=3600)
    await store.hold(thread)
    for call in (
        api.threads.delete(thread),
        api.runs.delete(thread, run["run_id"]),
        api.runs.cancel(thread, late["run_id"], action="rollback"),
    ):
        assert await status_of(call) == 409
    await store.release(thread)
    await store.reconcile(client)
    pruned = await store.prune(older_than="0s", apply=True)
    assert (pruned.examples, pruned.kept_open) == ([idle], 1)
    assert await counts(sql) == [1, 2, 1, 1]
    await store.erase(labels={"user_id": "u1"}, client=client, delete_workflows=True, apply=True)
    assert await counts(sql) == [0, 0, 0, 0]
    assert await status_of(api.threads.get(thread)) == await status_of(api.threads.get(idle)) == 404


async def test_a_stateless_run_keeps_its_counts_but_not_its_content(embed, sql, monkeypatch):
    monkeypatch.setattr(chores, "TIME_TO_READ", timedelta())
    server = embed()
    api = server.client()
    async with server.worker():
        await api.runs.wait(None, "steps", input={})
        assert await sql.column("SELECT count(*) FROM stepstore._checkpoint") == [0]
        await api.runs.create(None, "steps", input={})

        async def is_gone():
            return await counts(sql) == [2, 0, 0, 2]

        await until(is_gone)
    assert await sql.column("SELECT count(*) FROM stepstore._checkpoint") == [0]
    assert await sql.column("SELECT delta FROM stepstore.steps") == [None] * 4
    assert await sql.column("SELECT status FROM stepstore.graph_runs") == ["completed"] * 2


async def test_without_auth_any_session_with_checkpoints_is_a_thread(embed, store):
    api, id = embed().client(), str(uuid4())
    await talk(store, id)
    await api.threads.update(id, metadata={"graph_id": "chat"})
    assert len((await api.threads.get_state(id))["values"]["messages"]) > 0
    assert await api.threads.count() == 1


async def test_what_the_api_keeps_passes_through_the_codec(embed, open_store, connect, sql):
    async def with_keys(*keys):
        converter = DataConverter(payload_codec=AesCodec(*keys))
        store = await open_store(data_converter=converter)
        return {"store": store, "client": await connect(store, data_converter=converter)}

    old, private = await with_keys("old"), {"title": "Diagnosis"}
    with pytest.raises(ConfigurationError, match="needs a token"):
        embed(**old)
    api = embed(token="t", **old).client(headers={"x-api-key": "t"})
    thread = await new_thread(api, metadata=private)
    await api.runs.create(thread, "steps", input={"log": [private]}, after_seconds=3600)
    await api.crons.create("steps", schedule=YEARLY, metadata=private)
    assistant = await api.assistants.create("steps", name="Diagnosis", metadata=private)
    await api.assistants.update(assistant["assistant_id"], description="Diagnosis")
    for table in [*TABLES, "_api_assistant", "_api_assistant_version"]:
        stored = json.dumps(await sql.column(f"SELECT CAST(t AS text) FROM stepstore.{table} t"))
        assert "Diagnosis" not in stored and b"Diagnosis".hex() not in stored

    await (await with_keys("new", "old"))["store"].rekey()
    api = embed(token="t", **await with_keys("new")).client(headers={"x-api-key": "t"})
    for kind in (api.threads, api.crons, api.assistants):
        assert [each["metadata"]["title"] for each in await kind.search(metadata=private)] == [
            "Diagnosis"
        ]
    assert len(await api.assistants.get_versions(assistant["assistant_id"])) == 2
    assert (await api.runs.list(thread))[0]["kwargs"]["input"] == {"log": [private]}
    assert await status_of(embed().client().threads.search()) == 403


async def test_erasing_a_user_takes_their_crons_and_names_their_assistants(embed, store, client):
    server = embed(auth=auth_of_names())
    ann, bob = (server.client(headers={"x-name": name}) for name in ("ann", "bob"))
    for user in (ann, bob):
        await user.threads.create()
        await user.crons.create("steps", schedule=YEARLY)
    assistant = await ann.assistants.create("steps")
    plan = await store.erase(labels={"user_id": "ann"}, client=client, apply=True)
    assert assistant["assistant_id"] in plan.not_reached[0]
    assert ([each["user_id"] for each in await bob.crons.search()], await bob.threads.count()) == (
        ["bob"],
        1,
    )
