"""A run continues another's thread only if it chose to."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import ormsgpack
import pytest
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

import stepstore
from stepstore.checkpoints import activity as checkpoint_activity
from stepstore.checkpoints.records import pack_saved
from tests.checkpoints.scenarios import Log, count, history_of
from tests.checkpoints.workflows import graph, thread
from tests.support.agents import chain, serving
from tests.support.servers import eventually

SHORT = {"task_timeout": timedelta(seconds=3)}
deployed: dict[str, Any] = {}
"""Stands for the workflow's code, which a test changes."""


@dataclass
class Visit:
    text: str
    first: str = "invoke"
    checkpoint_id: str | None = None
    turns: int = 1
    fails: int = 0
    waits: bool = False


@workflow.defn(sandboxed=False, failure_exception_types=[Exception])
class Visitor:
    go = False

    @workflow.signal
    def proceed(self) -> None:
        self.go = True

    @workflow.run
    async def run(self, visit: Visit) -> Any:
        app = graph("agent").compile(stepstore.WorkflowSaver(memory=deployed["memory"]))
        config = thread(deployed["thread"])
        if workflow.info().attempt == 2 and visit.fails:
            raise ApplicationError("This attempt never reaches the saver.")
        try:
            if visit.first == "state":
                return (await app.aget_state(config)).values
            if visit.first == "history":
                return [state.values async for state in app.aget_state_history(config)][:1]
            if visit.first == "update":
                await app.aupdate_state(config, {"log": ["edit"]}, as_node="count")
            start = thread(deployed["thread"], checkpoint_id=visit.checkpoint_id)
            state = await app.ainvoke({"log": [visit.text]}, start)
        except Exception as error:
            return f"caught {error}"
        await workflow.wait_condition(lambda: self.go or not visit.waits)
        assert await history_of(app, config)
        if workflow.info().attempt <= visit.fails:
            raise ApplicationError("Try again.")
        if visit.turns > 1:
            workflow.continue_as_new(replace(visit, turns=visit.turns - 1))
        return state


@pytest.fixture
async def visit(client):
    deployed.update(memory=False, thread="1")
    options = {"workflows": [Visitor], "max_cached_workflows": 0}
    async with serving(client, chain(count, state=Log), **options) as queue:

        async def start(given, **options):
            options = {"id": given.text, "task_queue": queue} | SHORT | options
            return await client.start_workflow(Visitor.run, given, **options)

        yield start


@pytest.fixture
def app(store, client):
    return chain(count, state=Log).compile(store.checkpointer())


async def refused(handle):
    async def failure():
        for event in (await handle.fetch_history()).events:
            assert not event.HasField("workflow_execution_failed_event_attributes")
            assert not event.HasField("workflow_execution_completed_event_attributes")
            if message := event.workflow_task_failed_event_attributes.failure.message:
                return message
        return None

    message = await eventually(failure)
    assert "WorkflowSaver(memory=True)" in message and "thread id of its own" in message


THEIRS = ["a", "count 1"]


@pytest.mark.parametrize(
    ("first", "fix", "expected"),
    [
        ("invoke", {"memory": True}, {"log": [*THEIRS, "b", "count 3"]}),
        ("invoke", {"thread": "2"}, {"log": ["b", "count 1"]}),
        ("state", {"thread": "2"}, {}),
        ("history", {"memory": True}, [{"log": THEIRS}]),
        ("update", {"thread": "2"}, {"log": ["edit", "b", "count 2"]}),
    ],
)
async def test_a_second_caller_is_stopped_until_a_deploy(visit, app, first, fix, expected):
    await (await visit(Visit("a"))).result()
    handle = await visit(Visit("b", first))
    await refused(handle)
    assert (await app.aget_state(thread("1"))).values == {"log": THEIRS}
    deployed.update(fix)
    assert await handle.result() == expected


@pytest.mark.parametrize("earlier", ["continue-as-new", "same id", "cron", "checkpointer"])
async def test_what_counts_as_another_run(visit, app, earlier):
    if earlier == "same id":
        await (await visit(Visit("a"))).result()
    if earlier == "checkpointer":
        await app.ainvoke({"log": ["a"]}, thread("1"))
    handle = await visit(
        Visit("a", turns=2 if earlier == "continue-as-new" else 1),
        cron_schedule="@every 1s" if earlier == "cron" else "",
    )
    if earlier == "cron":

        async def first_has_ended():
            return (await handle.describe()).run_id != handle.first_execution_run_id

        await eventually(first_has_ended)
    await refused(handle)
    await handle.terminate()
    assert (await app.aget_state(thread("1"))).values == {"log": THEIRS}


async def test_a_caller_that_came_meanwhile_stays_out_of_the_history(visit, app):
    handle = await visit(Visit("a", waits=True))

    async def answered():
        return (await app.aget_state(thread("1"))).values == {"log": THEIRS}

    await eventually(answered)
    await app.ainvoke({"log": ["private"]}, thread("1"))
    await handle.signal("proceed")
    await refused(handle)
    await handle.terminate()


RETRIES = RetryPolicy(initial_interval=timedelta(milliseconds=10))


async def test_a_retry_is_not_another_run(visit):
    handle = await visit(Visit("a", fails=2), retry_policy=RETRIES)
    assert (await handle.result())["log"][:2] == THEIRS


async def test_a_run_after_retries_is_another_run(visit, client):
    handle = await visit(Visit("a", fails=2, turns=2), retry_policy=RETRIES)

    async def continued():
        return (await client.count_workflows()).count == 4

    await eventually(continued)
    await refused(handle)
    await handle.terminate()


async def test_a_reset_is_not_another_run(visit, client):
    await (await visit(Visit("a"))).result()
    for request in ("once", "twice"):
        await client.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace=client.namespace,
                workflow_execution=WorkflowExecution(workflow_id="a"),
                workflow_task_finish_event_id=4,
                request_id=request,
            )
        )
        assert (await client.get_workflow_handle("a").result())["log"][:2] == THEIRS


async def test_naming_a_checkpoint_needs_no_flag(visit, app):
    await app.ainvoke({"log": ["a"]}, thread("1"))
    named = (await app.aget_state(thread("1"))).config["configurable"]["checkpoint_id"]
    await app.ainvoke({"log": ["later"]}, thread("1"))
    handle = await visit(Visit("b", checkpoint_id=named))
    assert await handle.result() == {"log": [*THEIRS, "b", "count 3"]}


def in_format_1(found):
    _, *rows = ormsgpack.unpackb(pack_saved(found))
    return ormsgpack.packb([1, *(row[:8] for row in rows)])


async def test_a_run_begun_on_the_first_release_finishes(visit, app, monkeypatch):
    async def answered():
        return len((await app.aget_state(thread("1"))).values["log"]) == 4

    await app.ainvoke({"log": ["a"]}, thread("1"))
    with monkeypatch.context() as released:
        released.setattr(checkpoint_activity, "pack_saved", in_format_1)
        released.setitem(deployed, "memory", True)
        handle = await visit(Visit("b", waits=True))
        await eventually(answered)
    await handle.signal("proceed")
    assert await handle.result() == {"log": [*THEIRS, "b", "count 3"]}
