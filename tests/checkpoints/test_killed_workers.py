"""Workers that die by SIGKILL."""

import asyncio
import signal
import sys
from datetime import timedelta

import pytest

from tests.checkpoints import doomed, scenarios
from tests.checkpoints.workflows import OneActivity, thread
from tests.support.agents import Agent, Job
from tests.support.commands import ROOT

START = "import asyncio, tests.checkpoints.doomed as doomed; asyncio.run(doomed.main())"


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


async def run_doomed_worker(database_url, journal):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", START, database_url, journal, cwd=ROOT
    )
    try:
        assert await process.wait() == -signal.SIGKILL
    finally:
        if process.returncode is None:
            process.kill()


async def test_writes_of_an_uncommitted_task_are_replaced(store, client, database_url, journal):
    handle = await client.start_workflow(
        Agent.run,
        Job({"log": []}, thread="t", saver="workflow"),
        id="w",
        task_queue=doomed.QUEUE,
        task_timeout=timedelta(seconds=5),
    )
    await run_doomed_worker(database_url, journal)
    app = doomed.musing_graph().compile(checkpointer=store.checkpointer())
    assert "stale" in (await app.aget_state(thread("t"))).values["log"]

    async with doomed.worker(client, store, journal):
        assert await handle.result() == {"log": ["count 0", "fresh"]}
    history = await scenarios.history_of(app, thread("t"))
    assert [state["values"]["log"] for state in history] == [
        *([], [], ["count 0"], ["count 0", "fresh"])
    ]
    assert [state["parent"] for state in history] == [None, *(s["id"] for s in history[:-1])]
    assert "stale" not in str(await scenarios.checkpoints_of(store.checkpointer(), thread("t")))
    steps = await store.history.steps("t")
    assert [(s.kind, s.delta["log"]) for s in steps] == [
        ("activity", ["count 0"]),
        ("workflow", ["fresh"]),
    ]


async def test_a_graph_in_one_activity_resumes_at_its_node(store, client, database_url, journal):
    handle = await client.start_workflow(
        OneActivity.run, "whole_graph", id="w", task_queue=doomed.QUEUE
    )
    await run_doomed_worker(database_url, journal)
    async with doomed.worker(client, store, journal):
        assert await handle.result() == {"log": list(range(1, 31))}
    assert [int(n) for n in journal.read_text().split()] == [*range(1, 26), *range(25, 31)]
    steps = await store.history.steps("t")
    assert [(s.kind, s.node, s.workflow_id) for s in steps] == [
        ("graph", f"node{number}", "w") for number in range(1, 31)
    ]
