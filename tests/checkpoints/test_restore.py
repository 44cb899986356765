"""WorkflowSaver after Temporal's history has gone back in time."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client

import stepstore
from stepstore.checkpoints.fence import SupersededError
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.local import LocalStack
from tests.checkpoints.scenarios import Log, count, count_again, history_of
from tests.checkpoints.workflows import graph, thread
from tests.support.agents import IN_WORKFLOW, chain, serving
from tests.support.restoring import back_up_temporal, restore_temporal
from tests.support.servers import eventually, query_at_rest


@workflow.defn(sandboxed=False)
class Chat:
    """Takes a turn for each signal. At "new" it continues as new, and at "end" it ends."""

    def __init__(self) -> None:
        self.inbox: list[str] = []

    @workflow.signal
    def say(self, texts: list[str]) -> None:
        self.inbox += texts

    @workflow.query
    def idle(self) -> bool:
        return not self.inbox

    @workflow.run
    async def run(self, inbox: list[str]) -> Any:
        self.inbox[:0] = inbox
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver(memory=True))
        config = thread(workflow.info().workflow_id)
        while True:
            await workflow.wait_condition(lambda: bool(self.inbox))
            if self.inbox[0] == "new":
                workflow.continue_as_new(self.inbox[1:])
            if self.inbox[0] == "end":
                return (await app.aget_state(config)).values["log"]
            await app.ainvoke({"log": self.inbox[:1]}, config)
            del self.inbox[0]


def counting():
    return chain(count, (count_again, IN_WORKFLOW), state=Log)


def log_of(*texts):
    turns = [(text, f"count {3 * n + 1}", f"again {3 * n + 2}") for n, text in enumerate(texts)]
    return [entry for turn in turns for entry in turn]


async def say(client, name, texts):
    handle = client.get_workflow_handle(name)
    await handle.signal("say", texts)
    await eventually(lambda: query_at_rest(handle, "idle"))


# What each workflow is told before the backup, after it, and after the restore.
SCRIPTS = {
    "same run": (["a"], ["lost", "lost"], ["b"]),
    "from the first release": (["a"], ["lost", "lost"], ["b"]),
    "other successor": (["a"], ["new", "lost", "new", "lost"], ["new", "b"]),
    "ends sooner": (["a"], ["lost"], ["new", "b"]),
    "ends before it begins": (["a", "new"], ["lost"], ["new", "b"]),
    "first load": (["a", "new"], ["lost", "new", "lost"], ["b", "new"]),
    "successor of a run that only waited": (["a", "new"], ["new", "lost"], ["b"]),
}


async def test_runs_undo_the_lost_timeline_and_refuse_its_workers(
    open_store, sql, tmp_path, monkeypatch
):
    write, lost_writes = ThreadWriter.write, []

    async def noting(*args):
        await write(*args)
        if "lost" in repr(args[2]):
            lost_writes.append(args)

    monkeypatch.setattr(ThreadWriter, "write", noting)
    store = await open_store()
    with LocalStack(tmp_path, usual_ports=False) as private:
        private.temporal.stop_seconds = 0  # Otherwise it waits for open polls.
        await asyncio.to_thread(private.start_temporal)

        @asynccontextmanager
        async def worker():
            client = await Client.connect(private.temporal_address, plugins=[store.plugin()])
            options = {"workflows": [Chat], "task_queue": "q", "max_cached_workflows": 0}
            async with serving(client, counting(), **options):
                yield client

        async def tell(client, phase):
            await asyncio.gather(*(say(client, name, s[phase]) for name, s in SCRIPTS.items()))

        async with worker() as client:
            for name in SCRIPTS:
                await client.start_workflow(
                    Chat.run, [], id=name, task_queue="q", task_timeout=timedelta(seconds=5)
                )
            await tell(client, 0)
            back_up_temporal(private)
            await tell(client, 1)
        await restore_temporal(private)
        await sql(
            # As the migration leaves the fence of a run that the first release began.
            "UPDATE stepstore._fence f SET original_run = NULL, task_at = "
            "(SELECT max(written_at) FROM stepstore._checkpoint WHERE run = f.run) WHERE run IN "
            "(SELECT run FROM stepstore._checkpoint c JOIN stepstore._scope s ON s.id = c.session "
            "WHERE name = 'from the first release')"
        )
        async with worker() as client:
            await tell(client, 2)
            assert lost_writes
            for args in lost_writes:
                with pytest.raises(SupersededError):
                    await write(*args)
            for name in SCRIPTS:
                await client.get_workflow_handle(name).signal("say", ["end"])
                assert await client.get_workflow_handle(name).result() == log_of("a", "b"), name
            await store.reconcile(client)

    app = counting().compile(store.checkpointer(namespace="default"))
    for name in SCRIPTS:
        history = await history_of(app, thread(name))
        assert [state["parent"] for state in history] == [None, *(s["id"] for s in history[:-1])]
        assert (len(history), history[-1]["values"]) == (8, {"log": log_of("a", "b")})
        steps = await store.history.steps(name, namespace="default")
        assert [step.delta["log"][0] for step in steps] == [
            *("count 1", "again 2", "count 4", "again 5")
        ], name


@pytest.mark.parametrize("which", ["first", "second"])
async def test_a_reset_loses_no_successor(store, client, sql, which):
    async with serving(client, counting(), workflows=[Chat]) as queue:
        handle = await client.start_workflow(
            Chat.run, ["a", "new", "b", "end"], id="w", task_queue=queue
        )
        await handle.result()
        before = set(await sql.column("SELECT ref FROM stepstore._checkpoint"))
        run_id = handle.first_execution_run_id if which == "first" else ""
        await client.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace=client.namespace,
                workflow_execution=WorkflowExecution(workflow_id="w", run_id=run_id),
                workflow_task_finish_event_id=4,
                request_id="reset",
            )
        )
        await client.get_workflow_handle("w").result()
    assert before < set(await sql.column("SELECT ref FROM stepstore._checkpoint"))
