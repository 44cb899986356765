import pytest
from temporalio.client import WorkflowFailureError

from stepstore._util.settings import MAINTENANCE
from stepstore.errors import ConfigurationError
from stepstore.workers.maintenance import (
    Chores,
    Maintenance,
    maintenance_worker,
    set_schedule,
)
from tests.retention.support import blob_ids, put, save, session_ids, sweep
from tests.support.agents import chat, chat_graph, run_agent
from tests.support.servers import eventually


def start(client, chores, workflow_id="maintenance"):
    return client.start_workflow(Maintenance.run, chores, id=workflow_id, task_queue=MAINTENANCE)


async def test_it_reconciles_and_prunes_only_when_asked(client, connect, store, sql):
    await run_agent(await connect(), chat_graph(), chat(2, 50), "patient-7")
    async with maintenance_worker(store, client):

        async def filled_in():
            reports = await (await start(client, Chores())).result()
            assert set(reports) == {"reconcile", "gc"}
            return await session_ids(sql)

        await eventually(filled_in)
        assert await session_ids(sql) == ["patient-7"]
        run = await start(client, Chores(prune_older_than="0s"))
        reports = await run.result()
    assert reports["prune"]["sessions"] == 1
    assert await session_ids(sql) == []
    assert "patient-7" not in str(reports)


async def test_it_heartbeats_and_outlasts_a_worker_and_its_lease(
    client, store, connect, open_store, sql, barrier_before
):
    await put(store, "garbage")
    await sweep(store, 1)
    barrier = barrier_before("FOR UPDATE SKIP LOCKED")

    async def pending():
        return (await run.describe()).raw_description.pending_activities

    async def beating():
        return any(each.heartbeat_details.payloads for each in await pending())

    async def turned_away():
        return any("Another gc" in each.last_failure.message for each in await pending())

    async with maintenance_worker(store, client):
        run = await start(client, Chores(grace="0s"))
        await barrier.reached.wait()
        await eventually(beating)
    # The lease that a killed worker would have left.
    await sql("DELETE FROM stepstore._lease")
    await sql("INSERT INTO stepstore._lease VALUES ('sweep', gen_random_uuid(), 'infinity')")
    async with (
        maintenance_worker(await open_store(), await connect()),
        maintenance_worker(await open_store(), await connect()),
    ):
        await eventually(turned_away)
        assert await blob_ids(sql)
        await sql("UPDATE stepstore._lease SET expires_at = now()")
        assert (await run.result())["gc"]["deleted"]["count"] == 1


async def test_a_refusal_fails_the_run_with_its_reason(client, store, sql):
    await put(store, "text", namespace="misspelt")
    await save(store, "here", "text")
    await save(store, "elsewhere", "text", namespace="other")
    async with maintenance_worker(store, client):
        run = await start(client, Chores(prune_older_than="0s"))
        with pytest.raises(WorkflowFailureError) as failure:
            await run.result()
    assert "no namespace 'misspelt'" in str(failure.value.cause)
    assert await session_ids(sql) == ["elsewhere"]


async def test_a_schedule_of_the_first_release_runs_in_a_namespace_that_is_empty(
    connect, store, sql
):
    await save(store, "elsewhere", "text", namespace="other")
    chores = {"grace": "24h", "prune_older_than": "0s", "graph": None}
    chores |= {"keep_checkpoints": None, "content_only": False}
    client = await connect()
    async with maintenance_worker(store, client):
        reports = await (await start(client, chores)).result()
    assert (reports["prune"]["sessions"], await session_ids(sql)) == (0, ["elsewhere"])


async def test_it_prunes_a_waiting_session_only_when_asked(client, store):
    app = chat_graph().compile(checkpointer=store.checkpointer(), interrupt_before=["talk"])
    await app.ainvoke(chat(1, 1).input, {"configurable": {"thread_id": "waiting"}})
    async with maintenance_worker(store, client):
        for asked in (False, True):
            run = await start(client, Chores(prune_older_than="0s", include_waiting=asked))
            assert (await run.result())["prune"]["sessions"] == asked


async def test_setting_the_schedule_again_replaces_it_and_keeps_a_pause(client):
    assert await set_schedule(client)
    handle = client.get_schedule_handle(MAINTENANCE)
    await handle.pause()
    assert not await set_schedule(client, every="2h")

    async def updated():
        schedule = (await handle.describe()).schedule
        return schedule.spec.intervals[0].every.seconds == 7200 and schedule

    assert (await eventually(updated)).state.paused


@pytest.mark.parametrize(
    "chores",
    [
        Chores(grace="24"),
        Chores(include_waiting=True),
        Chores(content_only=True),
        Chores("1h", "1d", keep_checkpoints=0),
    ],
)
def test_bad_chores_are_refused_before_they_are_scheduled(chores):
    with pytest.raises(ConfigurationError):
        chores.check()
