"""A history that goes back in time, by a restore or a failover, and one that is reset."""

import asyncio
import os
import re
import shutil
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client

from stepstore.history_sink.reconciler_loop import ReconcilerLoop
from stepstore.local import LocalStack, programs
from tests.history.turns import Signalled, improvise
from tests.support.agents import chain, serving
from tests.support.commands import ROOT
from tests.support.restoring import back_up_temporal, restore_temporal
from tests.support.servers import eventually, query_at_rest


@pytest.fixture
def cluster(monkeypatch):
    """A Temporal server that a test may restore."""
    home = Path(tempfile.mkdtemp(prefix="stepstore-restore-"))
    with LocalStack(home, usual_ports=False) as own:
        own.temporal.stop_seconds = 0  # Otherwise it waits for open polls.
        own.start_temporal()
        monkeypatch.setenv("TEMPORAL_ADDRESS", own.temporal_address)
        yield own
    shutil.rmtree(home)


def worker(client):
    options = {"task_queue": "q", "max_cached_workflows": 0}
    return serving(client, chain(improvise), workflows=[Signalled], **options)


async def start(client, name, saved=False):
    options = {"id": name, "task_queue": "q", "task_timeout": timedelta(seconds=3)}
    await client.start_workflow(Signalled.run, saved, **options)
    await order(client, name, 1)


async def order(client, name, turns, *, end=False):
    handle = client.get_workflow_handle(name)
    goal = await query_at_rest(handle, "count") + turns
    for _ in range(turns):
        await handle.signal("order", "turn")

    async def done():
        return await query_at_rest(handle, "count") == goal

    await eventually(done)
    if end:
        await handle.signal("order", "end")
        return await handle.result()
    return None


async def recorded(store, name):
    steps = await store.history.steps(name)
    assert {step.status for step in steps} == {"completed"}
    return [(await store.history.delta(step))["messages"][0] for step in steps]


async def run_documented(heading, url, folder, at_temporal):
    """Run the commands under a heading of the backup guide, but those for a bucket or a schedule."""
    page = (ROOT / "docs/guides/backup.md").read_text()
    lines = re.search(rf"## {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1].splitlines()
    path = [Path(sys.executable).parent, programs.install(programs.POSTGRES), os.environ["PATH"]]
    given = {"STEPSTORE_DATABASE_URL": url, "PATH": ":".join(map(str, path)), "PYTHONPATH": ROOT}
    for line in lines:
        if "Temporal's database" in line:
            await at_temporal()
        elif not line.startswith(("aws ", "temporal ")):
            process = await asyncio.create_subprocess_shell(
                line, cwd=folder, env=os.environ | given
            )
            assert await process.wait() == 0, line


async def test_the_documented_backup_and_restore(
    cluster, store, database_url, new_database, open_store, tmp_path
):
    names = {"closed": False, "open": False, "closed saved": True, "open saved": True}
    client = await Client.connect(cluster.temporal_address, plugins=[store.plugin()])
    async with worker(client):
        await asyncio.gather(*(start(client, name, saved) for name, saved in names.items()))

        async def back_up_while_agents_run():
            back_up_temporal(cluster)
            await asyncio.gather(*(order(client, n, 3, end="closed" in n) for n in names))
            await store.reconcile(client)
            await store.gc(client, apply=True)

        await run_documented("Backing up", database_url, tmp_path, back_up_while_agents_run)

    url = await new_database("template0")
    await run_documented("Restoring", url, tmp_path, lambda: restore_temporal(cluster))
    restored = await open_store(url)
    assert (await restored.prune(older_than="0s")).sessions == 0

    client = await Client.connect(cluster.temporal_address, plugins=[restored.plugin()])
    async with worker(client):
        results = await asyncio.gather(*(order(client, name, 1, end=True) for name in names))
    for (name, saved), messages in zip(names.items(), results, strict=True):
        assert len(messages) == 2
        assert await recorded(restored, name) == messages
        (run,) = await restored.history.runs(name)
        assert (run.status, run.history_complete) == ("completed", True)
        if saved:
            head = await restored.checkpointer().aget_tuple({"configurable": {"thread_id": name}})
            assert head.checkpoint["channel_values"]["messages"] == messages
            assert (await restored.history.session(name)).forks == 0
    assert (await restored.verify(client, deep=True)).ok


async def test_workers_notice_by_themselves(cluster, store, open_store, sql):
    lost_turns = {"longer": 3, "shorter": 1, "idle": 1, "unread": 3}
    client = await Client.connect(cluster.temporal_address, plugins=[store.plugin()])
    async with worker(client):
        await asyncio.gather(*(start(client, name) for name in lost_turns))
        await store.reconcile(client)
        read = await sql(
            "SELECT r.* FROM stepstore._run r JOIN stepstore.runs v ON v.run_id = r.id::text "
            "WHERE v.workflow_id = 'unread'"
        )
        back_up_temporal(cluster)
        await asyncio.gather(
            *(order(client, n, t, end=n != "unread") for n, t in lost_turns.items())
        )
    # As if no reconciler had come to this run since the backup.
    columns = ["passes", "reconciled_event", "reconciled_event_at", "resume_event"]
    settings = ", ".join(f"{name} = ${number}" for number, name in enumerate(columns, 2))
    await sql(
        f"UPDATE stepstore._run SET {settings} WHERE id = $1", *map(read[0].get, ["id", *columns])
    )
    await sql(
        "UPDATE stepstore._attempt SET pass = $2 WHERE run = $1 AND key <> '1'",
        *map(read[0].get, ["id", "passes"]),
    )
    await sql("UPDATE stepstore._namespace SET compared_at = now() - interval '1 minute'")
    await restore_temporal(cluster)

    client = await Client.connect(cluster.temporal_address, plugins=[(await open_store()).plugin()])
    turns = {"longer": 1, "shorter": 3, "unread": 1}
    async with worker(client):
        results = await asyncio.gather(*(order(client, n, t, end=True) for n, t in turns.items()))
        await eventually(
            lambda: sql(
                "SELECT FROM stepstore.runs WHERE workflow_id = 'idle' AND status = 'running'"
            )
        )
    assert [await recorded(store, name) for name in turns] == results


@pytest.mark.parametrize("by_workers", [False, True], ids=["another process", "its own workers"])
async def test_a_run_that_is_reset_after_a_prune_is_reconciled(
    store, client, open_store, monkeypatch, by_workers
):
    async with worker(client):
        await start(client, "w")
        await order(client, "w", 1, end=True)
    assert (await store.prune(older_than="0s", apply=True)).sessions == 1
    events = (await client.get_workflow_handle("w").fetch_history()).events
    second = [e for e in events if e.HasField("activity_task_scheduled_event_attributes")][1]

    with monkeypatch.context() as patch:
        if not by_workers:
            patch.setattr(ReconcilerLoop, "_reconcile", lambda *_: asyncio.sleep(0))
        async with worker(client):
            await client.workflow_service.reset_workflow_execution(
                ResetWorkflowExecutionRequest(
                    namespace=client.namespace,
                    workflow_execution=WorkflowExecution(workflow_id="w"),
                    workflow_task_finish_event_id=second.event_id - 1,
                    request_id="reset",
                )
            )
            messages = await client.get_workflow_handle("w").result()
    assert not (await (await open_store()).reconcile()).failures

    (run,) = await store.history.runs("w")
    assert (run.status, run.history_complete) == ("completed", True)
    assert await recorded(store, "w") == messages[1:]
