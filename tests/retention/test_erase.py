import asyncio
import json

import pytest
from temporalio.service import RPCError

from stepstore.errors import (
    ConfigurationError,
    NotFoundError,
    RefusedError,
    RunCancelledError,
    UnavailableError,
)
from stepstore.storage_driver.s3 import S3Bodies
from tests.retention.support import (
    blob_ids,
    get,
    listed,
    put,
    reference,
    save,
    saved,
    session_ids,
    start_holding,
    sweep,
)
from tests.support.agents import Agent, chat, chat_graph, prose, run_agent, serving
from tests.support.servers import appears_in, delete_run, eventually

TEXT = prose("erase", 20_000)


async def converse(client, thread, workflow_id, size=5000, salt=""):
    job = chat(2, size, salt, thread=thread, saver="workflow")
    result = await run_agent(client, chat_graph(), job, workflow_id)
    await listed(client, (await client.get_workflow_handle(workflow_id).describe()).run_id)
    return result["messages"]


async def test_nothing_of_the_session_remains(open_store, connect, sql, in_s3, objects):
    store = await open_store(**in_s3)
    client = await connect(store)
    secret = (await converse(client, "patient-7", "visit-7"))[0]["content"][:60]
    await sweep(store, 1)
    traces = ("patient-7", "visit-7", secret)
    before = sql.dump()
    assert all(appears_in(before, trace) for trace in traces)

    with pytest.raises(RefusedError, match=r"workflow visit-7 \(run .*--delete-workflows"):
        await store.erase("patient-7", apply=True)
    plan = await store.erase("patient-7", delete_workflows=True)
    assert (plan.steps, len(plan.workflows), plan.obstacles) == (2, 1, [])
    assert plan.blobs == len(objects()) > 0
    await client.get_workflow_handle("visit-7").describe()

    await store.erase("patient-7", delete_workflows=True, apply=True)
    with pytest.raises(RPCError):
        await client.get_workflow_handle("visit-7").describe()
    await store.reconcile(everything=True)
    await sweep(store, 1)
    after = sql.dump()
    assert [trace for trace in traces if appears_in(after, trace)] == []
    assert (objects(), await blob_ids(sql)) == ({}, set())


async def test_a_session_with_the_same_content_is_whole(client, store, open_store):
    messages = await converse(client, "one", "first")
    assert await converse(client, "two", "second") == messages
    await store.erase("one", delete_workflows=True, apply=True)
    await sweep(store)

    cold = await open_store()
    deltas = [await cold.history.delta(step) for step in await cold.history.steps("two")]
    assert deltas == [{"messages": [message]} for message in messages]
    state = await cold.checkpointer().aget({"configurable": {"thread_id": "two"}})
    assert state["channel_values"]["messages"] == messages
    assert (await cold.verify(deep=True)).ok


async def test_reconcile_does_not_bring_it_back_and_its_id_can_be_reused(
    client, store, open_store, sql
):
    await converse(client, "patient-7", "visit-7", size=50)  # Too small to leave a claim.
    other = await open_store()
    await other.erase("patient-7", apply=True)
    assert (await other.reconcile(everything=True)).runs == 1
    await sweep(other, 1)
    dump = sql.dump()
    assert not appears_in(dump, "patient-7") and not appears_in(dump, "visit-7")

    # On the store whose caches still hold the erased session.
    messages = await converse(client, "patient-7", "visit-7", salt="new")
    await other.reconcile(everything=True)
    deltas = [await other.history.delta(step) for step in await other.history.steps("patient-7")]
    assert deltas == [{"messages": [message]} for message in messages]


async def test_survivors_that_depended_on_it_are_stored_again(client, store, open_store, sql):
    await put(store, TEXT, "erased")
    store._parts.hints.add(client.namespace, "kept", "erased")
    survivor = await put(store, TEXT + "more", "kept")
    assert (await store.erase("erased", apply=True)).rewritten == 1
    assert await blob_ids(sql) == {survivor["blob"]}
    assert await get(await open_store(), survivor) == TEXT + "more"


async def test_names_an_open_run_and_a_stranger_that_holds_a_claim(client, store, open_store):
    claim = await put(store, TEXT, "own")
    own = await start_holding(client, "own", reference(claim), close=False)
    stranger = await start_holding(client, "stranger", reference(claim))
    with pytest.raises(RefusedError, match=rf"{own}\) is open.*{stranger}\) still holds claims"):
        await store.erase("own", delete_workflows=True, apply=True)

    await client.get_workflow_handle("own").terminate()
    with pytest.raises(RefusedError, match=stranger):
        await store.erase("own", delete_workflows=True, apply=True)
    await client.get_workflow_handle("own").describe()
    assert await get(await open_store(), claim) == TEXT

    await delete_run(client, "stranger", stranger)
    assert (await store.erase("own", delete_workflows=True, apply=True)).blobs == 1


async def test_a_run_that_held_only_others_claims_leaves_no_id(client, store, sql):
    await put(store, "its own", "patient-7")
    await start_holding(client, "patient-7", reference(await put(store, TEXT, "parent")))
    await store.erase("patient-7", delete_workflows=True, apply=True)
    assert not appears_in(sql.dump(), "patient-7")


async def test_sessions_that_shared_a_workflow_go_together(client, store, sql):
    await converse(client, "one", "shared", size=50)
    await converse(client, "two", "shared", size=50)
    with pytest.raises(RefusedError, match="also served session two"):
        await store.erase("one", delete_workflows=True, apply=True)
    assert await session_ids(sql) == ["one", "two"]
    await store.erase("one", also=["two"], delete_workflows=True, apply=True)
    assert await session_ids(sql) == []


async def test_a_pruned_session_is_still_erased_with_its_workflows(client, store, sql):
    await converse(client, "patient-7", "visit-7")
    await store.prune(older_than="0s", apply=True)
    await sweep(store)
    assert await blob_ids(sql), "Temporal still holds claims."
    await store.erase("patient-7", delete_workflows=True, apply=True)
    assert not await blob_ids(sql)
    assert not appears_in(sql.dump(), "visit-7")


async def test_a_pruned_session_is_known_while_temporal_has_its_workflows(client, store, sql):
    """Its payloads are inline, so no blob keeps it known."""
    async with serving(client, chat_graph()) as queue:
        runs = {}
        for workflow, thread in [("visit-7", "patient-7"), ("own-id", None)]:
            runs[workflow] = run = await client.start_workflow(
                Agent.run, chat(1, 20, thread=thread), id=workflow, task_queue=queue
            )
            await run.result()
            await listed(client, run.result_run_id)
    for session in ("patient-7", "own-id"):
        await store.label(session, user_id="user-7")
    await store.prune(older_than="0s", apply=True)
    await sweep(store)
    assert not await blob_ids(sql)
    plan = await store.erase(labels={"user_id": "user-7"}, delete_workflows=True)
    assert (len(plan.workflows), plan.obstacles) == (2, [])

    await asyncio.gather(*(delete_run(client, id, run.result_run_id) for id, run in runs.items()))
    await sweep(store)
    assert await sql("SELECT FROM stepstore._scope") == []


async def test_a_reused_id_takes_its_pruned_workflows_along(client, store, sql):
    await converse(client, "patient-7", "visit-1")
    await store.prune(older_than="0s", apply=True)
    await converse(client, "patient-7", "visit-2")
    with pytest.raises(RefusedError, match="also served session patient-7"):
        await store.erase("visit-1", delete_workflows=True, apply=True)
    assert len((await store.erase("patient-7", delete_workflows=True, apply=True)).workflows) == 2
    assert not await blob_ids(sql)


async def test_an_unknown_session_spares_the_others_named_with_it(store):
    await save(store, "known", TEXT)
    with pytest.raises(NotFoundError, match="no session unknown"):
        await store.erase("known", also=["unknown"], apply=True)
    assert await saved(store, "known") == [TEXT]


async def test_erasing_again_finishes_after_an_s3_outage(open_store, in_s3, objects, monkeypatch):
    async def failing(self, urls):
        return dict.fromkeys(urls, "S3 is down")

    store = await open_store(**in_s3)
    for thread in ("one", "two"):
        await save(store, thread, TEXT)
    with monkeypatch.context() as outage:
        outage.setattr(S3Bodies, "delete", failing)
        with pytest.raises(UnavailableError, match=r"objects remain.*erase again"):
            await store.erase("one", also=["two"], apply=True)
    assert objects()
    await store.erase("one", also=["two"], apply=True)
    assert objects() == {}


async def test_an_upload_that_s3_finishes_after_the_erase_goes_with_the_next_sweep(
    client, open_store, in_s3, objects, sql, monkeypatch
):
    async def give_up(*arguments):
        late.append(arguments)
        raise ConfigurationError("No answer")

    store, late = await open_store(**in_s3), []
    await save(store, "thread", "Hello")
    with monkeypatch.context() as slow, pytest.raises(ConfigurationError):
        slow.setattr(S3Bodies, "put", give_up)
        await save(store, "thread", TEXT)
    await store.erase("thread", apply=True)
    await S3Bodies.put(*late[0])
    assert objects()
    await sweep(store, 1, client=client)
    assert objects() == {}

    await sql("UPDATE stepstore._trash SET keep_until = now()")
    await sweep(store, 1, client=client)
    assert await sql("SELECT FROM stepstore._trash") == []


async def test_old_versions_go_from_a_versioned_bucket(stack, open_store, bucket, in_s3):
    s3 = stack.s3_client()
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    store = await open_store(**in_s3)
    await save(store, "thread", TEXT)
    assert s3.list_object_versions(Bucket=bucket).get("Versions")
    await store.erase("thread", apply=True)
    assert not s3.list_object_versions(Bucket=bucket).get("Versions")


@pytest.mark.parametrize("interruption", ["write", "hold"])
async def test_a_session_used_or_held_meanwhile_stays(store, barrier_before, interruption):
    head = await save(store, "thread", TEXT)
    barrier = barrier_before("BIGINT FOR UPDATE")
    erasing = await barrier.behind(store.erase("thread", apply=True))
    await (save(store, "thread", "late", head) if interruption == "write" else store.hold("thread"))
    barrier.opened.set()
    with pytest.raises(RefusedError, match="used or held meanwhile"):
        await erasing
    assert (await saved(store, "thread"))[0] == TEXT


async def test_a_hold_stops_erase_and_prune_and_all_is_logged(store, sql):
    await save(store, "patient-7", TEXT)
    await store.hold("patient-7", reason="audit")
    await store.hold("patient-7")
    assert [(hold.session_id, hold.reason) for hold in await store.holds()] == [
        ("patient-7", "audit")
    ]
    with pytest.raises(RefusedError, match="session patient-7 is held"):
        await store.erase("patient-7", apply=True)
    assert (await store.prune(older_than="0s", apply=True)).kept_held == 1
    await sweep(store, 2)
    assert await saved(store, "patient-7") == [TEXT]

    await store.release("patient-7")
    with pytest.raises(NotFoundError, match="is not held"):
        await store.release("patient-7")
    await store.erase("patient-7")
    plan = await store.erase("patient-7", apply=True)
    with pytest.raises(NotFoundError):
        await store.hold("patient-7")

    log = await sql("SELECT * FROM stepstore.retention_log ORDER BY started_at")
    assert [f"{row['action']} {row['outcome']}" for row in log] == [
        *("hold done", "hold done", "erase refused", "prune done"),
        *("gc done", "gc done", "release done", "erase done"),
    ]
    assert all(row["role"] and row["ended_at"] >= row["started_at"] for row in log)
    assert log[-1]["details"]["bytes"] == plan.bytes > 0
    assert "patient-7" not in json.dumps(log, default=str)


@pytest.mark.parametrize(
    ("thread", "has_steps", "size"),
    [("t", True, 10), ("t\n", True, 300_000), ("t", False, 300_000)],
)
async def test_a_remote_call_that_no_worker_took_up_goes_too(
    client, store, sql, thread, has_steps, size
):
    await put(store, TEXT, "bystander")
    others = await blob_ids(sql)
    if has_steps:
        await save(store, thread, "earlier")
    config = {"configurable": {"thread_id": thread}}
    app = store.remote("app", client, task_queue="nobody")
    call = asyncio.create_task(app.ainvoke(prose("input", size), config))
    run = await eventually(lambda: anext(client.list_workflows(), None))
    assert "is open" in (await store.erase(thread, delete_workflows=True)).obstacles[0]

    await client.get_workflow_handle(run.id).terminate()
    with pytest.raises(RunCancelledError):
        await call
    await store.erase(thread, delete_workflows=True, apply=True)
    with pytest.raises(RPCError):
        await client.get_workflow_handle(run.id).describe()
    assert await blob_ids(sql) == others
    assert await sql.column("SELECT name FROM stepstore._scope") == ["bystander"]


async def test_one_id_is_not_taken_for_a_list_of_its_characters(store):
    with pytest.raises(ConfigurationError, match=r"\['12'\]"):
        await store.erase("3", also="12", apply=True)
