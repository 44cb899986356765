"""Exports that follow one another give every step's final form."""

import asyncio
import json
from datetime import UTC, datetime

import asyncpg
import pytest
from langchain_core.messages import AIMessage

from stepstore.errors import ConfigurationError
from tests.conversations.graphs import Added, chat, thread, user
from tests.support.agents import Agent, Job, chain, serving
from tests.support.commands import stepstore_command
from tests.support.servers import eventually

USAGE = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
gates = {}


@pytest.fixture(autouse=True)
async def fresh_gates():
    gates.update(slow=asyncio.Event(), last=asyncio.Event())


async def slow(state):
    await gates["slow"].wait()
    return {"messages": [AIMessage("Done", id="m", usage_metadata=USAGE).model_dump()]}


async def last(state):
    await gates["last"].wait()


@pytest.fixture
def export(database_url):
    async def lines(*options):
        finished = await stepstore_command(database_url, "export", *options)
        assert finished.code == 0, finished.err
        return list(map(json.loads, finished.out.splitlines()))

    return lines


def has_status(sql, node, status):
    query = "SELECT 1 FROM stepstore.steps WHERE node = $1 AND status = ANY ($2)"
    return eventually(lambda: sql(query, node, status))


async def test_a_step_that_runs_across_the_boundary_is_in_the_later_export(client, sql, export):
    async with serving(client, chain(slow)) as queue:
        run = await client.start_workflow(
            Agent.run, Job({"messages": []}), id="w", task_queue=queue
        )
        await has_status(sql, "slow", ["running"])
        boundary = datetime.now(UTC).isoformat()
        assert [line["tokens"] for line in await export("--until", boundary)] == [None]
        gates["slow"].set()
        await run.result()
    (line,) = await export("--since", boundary)
    assert (line["delta"]["messages"][0]["content"], line["tokens"]) == ("Done", 10)
    assert await export("--since", datetime.now(UTC).isoformat()) == []


async def test_a_cursor_gives_what_was_added_ended_or_confirmed(
    store, client, sql, export, tmp_path
):
    async def changes():
        lines = await export("--cursor", tmp_path / "cursor")
        return {line["key"]: (line["node"], line["status"], line["tokens"]) for line in lines}

    await chat(store, "earlier", user("Hi"))
    async with serving(client, chain(slow, last)) as queue:
        run = await client.start_workflow(
            Agent.run, Job({"messages": []}), id="w", task_queue=queue
        )
        await has_status(sql, "slow", ["running"])
        table = await changes()
        assert sorted(table.values()) == [("say_ok", "completed", None), ("slow", "running", None)]
        gates["slow"].set()
        await has_status(sql, "last", ["running"])
        table |= await changes()
        gates["last"].set()
        await run.result()
    await store.reconcile(client)
    table |= (final := await changes())
    assert sorted(table.values()) == [
        ("last", "completed", None),
        ("say_ok", "completed", None),
        ("slow", "completed", 10),
    ]
    assert "say_ok" not in [node for node, _, _ in final.values()]
    assert await changes() == {}
    assert [path.name for path in tmp_path.iterdir()] == ["cursor"]


async def test_settling_a_step_counts_as_a_change_though_its_row_stays(store, sql):
    await chat(store, "t", user("Hi"))
    await sql("UPDATE stepstore._run SET due_at = now() + interval '1 day'")
    await sql("UPDATE stepstore._attempt SET pass = 0")
    first = await store.history.changes()
    assert [step.status async for step in first] == ["reported"]
    await sql("UPDATE stepstore._run SET passes = 1")
    assert [step.status async for step in await store.history.changes(first.cursor)] == [
        "completed"
    ]


async def test_a_write_that_commits_after_the_export_is_in_the_next(store, database_url):
    await chat(store, "t", user("Hi"))
    writer = await asyncpg.connect(database_url)
    await writer.execute("BEGIN; UPDATE stepstore._attempt SET status = 'cancelled'")
    first = await store.history.changes()
    assert [step.status async for step in first] == ["completed"]
    await writer.execute("COMMIT")
    await writer.close()
    assert [step.status async for step in await store.history.changes(first.cursor)] == [
        "cancelled"
    ]


async def test_a_session_that_gets_a_label_later_comes_whole(store):
    for name in ("t", "other"):
        await (
            chain(last, state=Added)
            .compile(store.checkpointer())
            .aupdate_state(thread(name), {}, "last")
        )
    first = await store.history.changes(labels={"team": "a"})
    assert [step async for step in first] == []
    await store.label("t", team="a")
    later = await store.history.changes(first.cursor, labels={"team": "a"})
    assert [step.session_id async for step in later] == ["t"]
    with pytest.raises(ConfigurationError, match="another store, namespace, session or filter"):
        await store.history.changes(first.cursor)


async def test_a_cursor_that_cannot_be_used_stays_and_gets_one_line(store, database_url, tmp_path):
    await chat(store, "t", user("Hi"))
    (notes := tmp_path / "notes").write_text("My notes")
    for options, complaint in [
        ([notes], "not the cursor of an export"),
        ([tmp_path], "Is a directory"),
        ([tmp_path / "missing/cursor"], "No such file"),
        ([tmp_path / "new", "--until", "1h"], "Leave out --since, --until"),
    ]:
        refused = await stepstore_command(database_url, "export", "--cursor", *options)
        assert (refused.code, refused.out, len(refused.err.splitlines())) == (1, "", 1)
        assert complaint in refused.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["My notes"]
