"""Where a worker's row and Temporal's history disagree, the history wins."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy

from stepstore.errors import ConfigurationError, UnavailableError
from stepstore.storage_driver.writer import BlobBatch
from tests.support.agents import Agent, Job, chain, chat, chat_graph, prose, run_agent, serving
from tests.support.codecs import ENCRYPTING
from tests.support.payloads import put, text_payload
from tests.support.servers import delete_run, eventually

EMPTY = Job({"messages": []})
ATTEMPTS = "SELECT attempt, status, is_final FROM stepstore.attempts ORDER BY attempt"
control = {}


@pytest.fixture(autouse=True)
async def fresh_control():
    control.update(release=asyncio.Event(), returned=asyncio.Event(), calls=0)


def retries(attempts):
    return RetryPolicy(maximum_attempts=attempts, initial_interval=timedelta(milliseconds=10))


async def rows_of(sql, query):
    return [tuple(row.values()) for row in await sql(query)]


async def late(state):
    """Its first attempt ignores every cancellation, and returns when the test says so."""
    attempt = activity.info().attempt
    while attempt == 1 and not control["release"].is_set():
        with suppress(asyncio.CancelledError):
            await control["release"].wait()
    return {"messages": [f"attempt {attempt}"]}


async def flaky(state):
    if activity.info().attempt < 3:
        raise ValueError(f"bad\x00luck {activity.info().attempt}")
    return {"messages": ["done"]}


async def counted(state):
    control["calls"] += 1
    return {"messages": [prose(control["calls"], state["size"])]}


@pytest.mark.parametrize("reconciled_first", [False, True])
async def test_a_late_first_attempt_never_replaces_the_accepted_one(
    client, store, sql, reconciled_first
):
    agent = chain(late, start_to_close_timeout=timedelta(seconds=1), retry_policy=retries(2))
    async with serving(client, agent) as queue:
        await client.execute_workflow(Agent.run, EMPTY, id="run", task_queue=queue)
        if reconciled_first:
            await store.reconcile()
        control["release"].set()

    (step,) = await store.history.steps("run")
    assert (step.attempt, step.status, step.delta) == (2, "completed", {"messages": ["attempt 2"]})
    assert await rows_of(sql, ATTEMPTS) == [(1, "timed_out", False), (2, "completed", True)]
    assert await sql.column("SELECT text FROM stepstore.messages") == ["attempt 2"]
    assert await store.history.sessions(search="attempt 1") == []


@pytest.mark.parametrize("reconciled_first", [False, True])
async def test_a_late_attempt_with_no_retry_left_is_timed_out(client, store, reconciled_first):
    agent = chain(late, start_to_close_timeout=timedelta(seconds=1), retry_policy=retries(1))
    async with serving(client, agent) as queue:
        with pytest.raises(WorkflowFailureError):
            await client.execute_workflow(Agent.run, EMPTY, id="run", task_queue=queue)
        if reconciled_first:
            await store.reconcile()
        control["release"].set()

    (step,) = await store.history.steps("run")
    assert (step.status, step.delta, await store.history.delta(step)) == ("timed_out", None, None)


@pytest.mark.parametrize(
    ("end", "run_status"), [("cancel", "cancelled"), ("terminate", "terminated")]
)
async def test_a_running_step_is_shown_and_then_cancelled_with_its_run(
    client, store, sql, end, run_status
):
    async with serving(client, chain(late)) as queue:
        handle = await client.start_workflow(Agent.run, EMPTY, id="run", task_queue=queue)
        await eventually(lambda: sql("SELECT FROM stepstore.steps WHERE status = 'running'"))
        await getattr(handle, end)()
        with pytest.raises(WorkflowFailureError):
            await handle.result()
        control["release"].set()

    assert await rows_of(sql, "SELECT status, delta FROM stepstore.steps") == [("cancelled", None)]
    assert [run.status for run in await store.history.runs("run")] == [run_status]


@pytest.mark.parametrize(("attempts", "status"), [(3, "completed"), (2, "failed")])
async def test_every_attempt_is_logged_with_its_exact_error(client, store, attempts, status):
    with suppress(WorkflowFailureError):
        await run_agent(client, chain(flaky, retry_policy=retries(attempts)), EMPTY)

    (step,) = await store.history.steps("run")
    assert (step.attempt, step.status) == (attempts, status)
    assert step.error == (None if status == "completed" else "ValueError: bad␀luck 2")
    errors = [attempt.error for attempt in await store.history.attempts(step)]
    assert errors == ["ValueError: bad\x00luck 1", "ValueError: bad\x00luck 2", None][:attempts]


async def test_the_background_reconciler_settles_a_run_that_is_still_open(client, store, sql):
    async with serving(client, chain(counted, late)) as queue:
        job = Job({"messages": [], "size": 10})
        handle = await client.start_workflow(Agent.run, job, id="run", task_queue=queue)
        await eventually(lambda: sql("SELECT FROM stepstore.steps WHERE status = 'completed'"))
        assert [step.status for step in await store.history.steps("run")] == [
            "completed",
            "running",
        ]
        control["release"].set()
        await handle.result()
        await eventually(lambda: sql("SELECT FROM stepstore.runs WHERE history_complete"))
        assert [step.status for step in await store.history.steps("run")] == ["completed"] * 2


async def test_an_old_busy_run_is_read_once_a_minute_and_still_at_its_end(client, store, sql):
    async with serving(client, chain(counted, late)) as queue:
        job = Job({"messages": [], "size": 10})
        handle = await client.start_workflow(Agent.run, job, id="run", task_queue=queue)
        await eventually(lambda: sql("SELECT FROM stepstore.steps WHERE status = 'running'"))
        await sql(
            "UPDATE stepstore._run SET started_at = now() - interval '1 day', reconciled_event = 0, "
            "due_at = now() + interval '1 day'"
        )
        await store.reconcile(client)
        pause = await sql.value("SELECT due_at - reconciled_at FROM stepstore._run")
        assert pause == timedelta(minutes=1)

        await sql("UPDATE stepstore._run SET due_at = now() + interval '1 day'")
        control["release"].set()
        await handle.result()
        await eventually(lambda: sql("SELECT FROM stepstore.runs WHERE history_complete"))


async def test_a_failed_step_write_neither_fails_the_node_nor_runs_it_twice(
    client, store, sql, monkeypatch
):
    commit = BlobBatch.commit

    async def down_for_activities(*args):
        if activity.in_activity():
            raise UnavailableError("Postgres is down.")
        return await commit(*args)

    monkeypatch.setattr(BlobBatch, "commit", down_for_activities)
    timeout = timedelta(seconds=4)
    agent = chain(counted, flaky, retry_policy=retries(3), start_to_close_timeout=timeout)
    result = await run_agent(client, agent, Job({"messages": [], "size": 100_000}))

    first, second = await store.history.steps("run")
    assert (control["calls"], first.attempt, first.status) == (1, 1, "completed")
    assert await store.history.delta(first) == {"messages": result["messages"][:1]}
    assert [each.status for each in await store.history.attempts(second)] == [
        "failed",
        "failed",
        "completed",
    ]


async def test_reconcile_fills_in_runs_from_before_the_plugin(connect, store):
    result = await run_agent(await connect(), chat_graph(), chat(3, 3000, thread="old"))

    await eventually(lambda: _corrected(store))

    steps = await store.history.steps("old")
    assert [step.delta["messages"][0] for step in steps] == result["messages"]
    assert (await store.history.input(steps[2]))["messages"] == result["messages"][:2]
    assert (await store.reconcile(everything=True)).corrected == 0


async def _corrected(store):
    return (await store.reconcile()).corrected


async def test_reconcile_without_the_codec_names_the_setting(connect, store, sql):
    client = await connect(data_converter=ENCRYPTING)
    await run_agent(client, chat_graph(), chat(1, 10))

    async def failures():
        return (await store.reconcile()).failures

    (problem,) = (await eventually(failures)).values()
    assert "STEPSTORE_DATA_CONVERTER" in problem
    assert await sql("SELECT FROM stepstore.steps") == []


async def test_a_job_with_a_stray_codec_does_not_lock_the_workers_out(client, open_store):
    await run_agent(client, chat_graph(), chat(1, 10))

    with pytest.raises(ConfigurationError, match="have no payload codec"):
        await (await open_store(data_converter=ENCRYPTING)).reconcile()

    assert await put(await open_store(), text_payload("plain"), namespace=client.namespace)


async def test_a_run_that_temporal_dropped_unread_is_marked_incomplete(client, store, sql):
    await run_agent(client, chat_graph(), chat(2, 10))
    (run,) = await store.history.runs("run")
    await sql("UPDATE stepstore._run SET status = 'running', due_at = now(), closed_at = NULL")
    await delete_run(client, "run", run.run_id)

    await store.reconcile()

    (run,) = await store.history.runs("run")
    assert (run.status, run.history_complete, run.steps) == ("unknown", False, 2)
    assert run.closed_at


async def test_reconcilers_side_by_side_agree(connect, open_store, sql):
    await run_agent(await connect(), chat_graph(), chat(10, 100))
    stores = [await open_store() for _ in range(3)]

    async def all_at_once():
        reports = await asyncio.gather(*(store.reconcile() for store in stores))
        assert not any(report.failures for report in reports)
        return await sql.column("SELECT step FROM stepstore.steps ORDER BY step")

    assert await eventually(all_at_once) == list(range(1, 11))
