"""Each way of running lists the same conversation."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.worker import UnsandboxedWorkflowRunner

from tests.conversations import graphs
from tests.conversations.graphs import CASES, Turn, rows, said, thread, user
from tests.conversations.ways import running
from tests.support.agents import serving
from tests.support.codecs import ENCRYPTING


@pytest.mark.parametrize("way", ["plain", "saver", "no saver", "graphs"])
async def test_each_message_is_listed_once(way, store, open_store, connect, sql):
    # These two share most of their code with the others.
    few = {name: CASES[name] for name in ("merged-whole", "in-place", "tools")}
    cases = few if way in ("saver", "graphs") else CASES
    async with running(way, store, connect) as take:

        async def two_turns(name):
            for _ in range(2):
                await take(Turn(name, {"messages": [user("yes")]}, thread(name, user_id=7)))

        await asyncio.gather(*map(two_turns, cases))
        approval = {"verdict": "approved"}
        await take(Turn("ask", {"messages": [user("May I?")]}, thread("ask"), resumes=[approval]))

    for name, (_, turn) in cases.items():
        # Without a saver the second turn reuses the first one's id, which makes it the same message.
        expected = turn + [m for m in turn if way != "no saver" or m != ("assistant", "")]
        assert await said(sql, name) == expected, name
        assert [(m.role, m.text) for m in await store.history.messages(name)] == expected, name
    assert {s.session_id for s in await store.history.sessions(labels={"user_id": 7})} == set(cases)

    calls = await rows(
        sql,
        "SELECT name, arguments, status, duration FROM stepstore.tool_calls ORDER BY position, 2",
    )
    once = [("look_up", {"code": "ZX1Q7"}, "success"), ("look_up", {"code": "ZX2Q7"}, "error")]
    assert [(name, given, status) for name, given, status, _ in calls] == once * (
        1 if way == "no saver" else 2
    )
    assert all(duration.total_seconds() >= 0 for *_, duration in calls)

    assert await said(sql, "ask") == [("user", "May I?"), ("assistant", "answered approved")]
    given = await store.history.inputs("ask")
    assert [each.kind for each in given] == ["input", "resume"]
    assert given[0].value["messages"][0]["content"] == "May I?"
    assert given[1].value == approval
    steps = await store.history.steps("ask")
    assert [(step.number, step.status) for step in steps] == [(1, "interrupted"), (2, "completed")]
    assert (await store.history.session("ask")).steps == 2
    assert [m.step_number for m in await store.history.messages("ask")] == [None, 2]

    # As the first release left them, the same sessions give the same messages to `backfill`.
    listed = {name: await said(sql, name) for name in cases}
    await sql("DELETE FROM stepstore._attempt WHERE kind IN ('input', 'resume', 'carried')")
    await sql("DELETE FROM stepstore._message")
    await sql(
        "UPDATE stepstore._session SET unread_before = now(), needs_backfill = true, labels = '{}'"
    )
    later = await open_store()
    assert (await later.backfill()).failures == {}
    assert {name: await said(sql, name) for name in cases} == listed
    assert len(await later.history.sessions(labels={"user_id": 7})) == len(cases)


async def test_a_history_that_is_sent_again_is_stored_once(open_store, connect, sql):
    """Two workers take turns, and neither has a saver."""
    stores = [await open_store(), await open_store()]
    async with (
        running("no saver", stores[0], connect) as first,
        running("no saver", stores[1], connect) as second,
    ):
        history = []
        for take in (first, second, first, first):
            state = await take(Turn("added", {"messages": [*history, user("yes")]}, thread("t")))
            history = state["messages"]
    assert await said(sql, "t") == graphs.YES_OK * 4
    stored = "".join(await sql.column("SELECT delta::text FROM stepstore._attempt"))
    assert await sql.value("SELECT count(*) FROM stepstore._message") == 8
    assert (stored.count('"yes"'), stored.count('"ok"')) == (4, 4)


@pytest.mark.parametrize("way", ["plain", "no saver"])
async def test_a_codec_hides_all_but_the_outline(way, open_store, connect, sql):
    store = await open_store(data_converter=ENCRYPTING, labels=["plan"])
    async with running(way, store, connect) as take:
        config = thread("t", user_id="secret-user", plan="gold")
        await take(Turn("tools", {"messages": [user("a secret")]}, config))
        await take(Turn("ask", {"messages": "why"}, thread("ask"), resumes=[{"verdict": "secret"}]))

    roles = ["user", "assistant", "tool", "tool", "assistant"]
    assert await said(sql, "t") == [(role, None) for role in roles]
    messages = await store.history.messages("t")
    assert [m.text for m in messages] == ["a secret", "", "about c1", "about c2", "ok"]
    assert [call.arguments["code"] for call in messages[1].tool_calls] == ["ZX1Q7", "ZX2Q7"]
    assert (await store.history.inputs("ask"))[1].value == {"verdict": "secret"}
    calls = await rows(sql, "SELECT name, arguments, status FROM stepstore.tool_calls ORDER BY 3")
    assert calls == [(None, None, "error"), (None, None, "success")]

    (session,) = await store.history.sessions(search="GOLD")
    assert (session.labels, session.preview) == ({"plan": "gold"}, None)
    assert await store.history.sessions(search="secret") == []
    assert not await store.history.searches_messages()
    kept = await graphs.all_copies(sql)
    assert not any(word in kept for word in ("secret", "ZX1Q7", "look_up"))


async def test_the_reconciler_fills_in_what_no_worker_recorded(store, connect, sql):
    async with running("no saver", None, connect) as take:
        config = {**thread("t"), "metadata": {"tenant_id": "acme"}}
        await take(Turn("tools", {"messages": [user("yes")]}, config))
    client = await connect(store)
    async with asyncio.timeout(20):
        while not await rows(sql, "SELECT FROM stepstore.runs WHERE history_complete"):
            await store.reconcile(client)  # Temporal lists a run a little after it has started.
    assert await said(sql, "t") == CASES["tools"][1]
    assert (await store.history.session("t")).labels == {"tenant_id": "acme"}


@dataclass
class Said:
    role: str
    content: str


@dataclass
class Request:
    model: str
    history: list[Said]


@activity.defn
async def complete(request: Request) -> Said:
    return Said("assistant", "ok")


@workflow.defn
class HandWritten:
    @workflow.run
    async def run(self) -> None:
        history, limit = [], timedelta(seconds=30)
        for _ in range(2):
            history.append(Said("user", "yes"))
            request = Request("m", history)
            reply = await workflow.execute_activity(complete, request, start_to_close_timeout=limit)
            history.append(reply)


async def test_an_ordinary_activity_with_typed_arguments(open_store, connect, sql):
    store = await open_store(record_activities=True, data_converter=ENCRYPTING, plain_delta=True)
    client = await connect(store)
    options = {"activities": [complete], "workflow_runner": UnsandboxedWorkflowRunner()}
    async with serving(client, workflows=[HandWritten], **options) as queue:
        await client.execute_workflow(HandWritten.run, id="run", task_queue=queue)
    assert await said(sql, "run") == graphs.YES_OK * 2
    await (await open_store(data_converter=ENCRYPTING)).rekey()
    assert {text for _, text in await said(sql, "run")} == {None}
    assert [(m.role, m.text) for m in await store.history.messages("run")] == graphs.YES_OK * 2
