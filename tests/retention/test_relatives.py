"""Erase follows a session's content into workflows that ran none of its steps."""

import pytest
from temporalio.service import RPCError

from stepstore.database.pool import Connection, Database
from stepstore.errors import RefusedError, UnavailableError
from tests.retention.support import blob_ids, session_ids
from tests.support.agents import chat, prose
from tests.support.servers import appears_in


def turn(thread="patient-7", size=5000):
    return chat(1, size, thread=thread, saver="workflow")


async def histories(client):
    """The raw history of each run that Temporal has, by workflow id."""
    found = {}
    async for run in client.list_workflows():
        try:
            history = await client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
        except RPCError:  # Visibility lags behind a deletion.
            continue
        raw = b"".join(event.SerializeToString() for event in history.events)
        found[run.id] = found.get(run.id, b"") + raw
    return found


@pytest.mark.parametrize("size", [500, 5000])
async def test_relatives_and_readers_go_too(send_courier, client, store, sql, size):
    graph = {"job": turn(size=size), "children": {"mailer-7": {}}}
    parent = {"children": {"graph-7": graph, "sibling-7": {}}, "then": "continue"}
    await send_courier("parent-7")  # Other work under the same id.
    await send_courier("grandparent-7", children={"parent-7": parent})
    await send_courier("reader-7", loads=["patient-7"])
    await send_courier("failed-7", loads=["patient-7"], then="fail")
    await send_courier("stranger")
    before = await histories(client)
    secret = prose("0", size)[:60].encode()
    assert sum(secret in raw for raw in before.values()) == (7 if size == 500 else 0)

    plan = await store.erase("patient-7", delete_workflows=True, apply=True)

    assert len(plan.workflows) == 8
    after = await histories(client)
    assert set(after) == {"parent-7", "stranger"}
    assert not any(secret in raw for raw in after.values())
    assert await blob_ids(sql) == set()
    dump = sql.dump()
    assert [name for name in (*before, "patient-7") if appears_in(dump, name)] == []


async def test_a_parent_that_is_open_or_served_another_session_is_named(send_courier, store, sql):
    children = {"first": {"job": turn("one", 50)}, "second": {"job": turn("two", 50)}}
    parent = await send_courier("parent", children=children, then="wait")
    with pytest.raises(RefusedError, match=r"workflow parent.*session two.*parent \(.*is open"):
        await store.erase("one", delete_workflows=True, apply=True)
    # This parent has nothing in the store, and Temporal's histories were not asked for.
    plan = await store.erase("one")
    assert (plan.obstacles, len(plan.kept_workflows)) == ([], 1)

    await parent.terminate()
    plan = await store.erase("one", also=["two"], delete_workflows=True, apply=True)
    assert (len(plan.workflows), await session_ids(sql)) == (3, [])


async def test_a_parents_blobs_are_never_left_behind(send_courier, store):
    await send_courier("parent", children={"child": {"job": turn()}})
    with pytest.raises(RefusedError, match=r"workflow parent \(.*add --delete-workflows"):
        await store.erase("patient-7", apply=True)


async def test_a_reader_that_has_other_sessions_is_named(send_courier, store, sql):
    for thread in ("profile", "other"):
        await send_courier(f"{thread}-writer", job=turn(thread, 50))
    await send_courier("turn", loads=["profile"], job=turn("chat", 50))
    await send_courier("report", loads=["profile", "other"])
    with pytest.raises(RefusedError, match=r"turn \(.*session chat.*report also loaded.* other"):
        await store.erase("profile", delete_workflows=True, apply=True)

    await store.erase("chat", delete_workflows=True, apply=True)
    assert await session_ids(sql) == ["other", "profile"]


@pytest.mark.parametrize("fault", [UnavailableError, RefusedError])
async def test_a_failure_says_what_was_done_and_a_second_try_finishes(
    send_courier, store, sql, monkeypatch, fault
):
    await send_courier("parent", children={"child": {"job": turn()}})
    send = Connection.send

    async def failing(self, sql, values):
        if "DELETE FROM stepstore._blob" in sql:
            raise fault("It failed.")
        return await send(self, sql, values)

    async def once(self, work, seconds=0):
        return await work()

    with monkeypatch.context() as outage:
        outage.setattr(Connection, "send", failing)
        outage.setattr(Database, "with_retries", once)
        with pytest.raises(fault, match=r"to delete workflow parent.*child.*may all remain"):
            await store.erase("patient-7", delete_workflows=True, apply=True)
    (entry,) = await sql("SELECT outcome, details FROM stepstore.retention_log")
    assert (entry["outcome"], entry["details"]["workflows"]) == ("failed", 2)

    await store.erase("patient-7", delete_workflows=True, apply=True)
    assert await blob_ids(sql) == set()


async def test_a_hold_that_comes_too_late_for_the_workflows_says_so(
    send_courier, store, barrier_before
):
    await send_courier("turn", job=turn())
    barrier = barrier_before("BIGINT FOR UPDATE")
    erasing = await barrier.behind(store.erase("patient-7", delete_workflows=True, apply=True))
    await store.hold("patient-7")
    barrier.opened.set()
    with pytest.raises(RefusedError, match=r"^It stopped partway.*to delete workflow turn"):
        await erasing
