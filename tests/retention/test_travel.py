"""A claim outlives the run that stored it, wherever Temporal has copied it."""

from datetime import timedelta

import pytest
import temporalio.api.workflowservice.v1 as api
from temporalio import activity, workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history.v1 import History
from temporalio.client import Schedule, ScheduleActionStartWorkflow, ScheduleSpec
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from stepstore._util.temporal import Namespace
from stepstore.errors import RefusedError
from tests.retention.support import (
    blob_ids,
    claims_in,
    get,
    listed,
    put,
    reference,
    start_holding,
    sweep,
)
from tests.support.agents import prose
from tests.support.servers import create_namespace, delete_run, eventually

TEXT = prose("travelling", 20_000)
QUEUE = "carriers"
RETRY_ONCE = RetryPolicy(initial_interval=timedelta(milliseconds=1), maximum_attempts=2)


@activity.defn
async def beat_and_fail() -> None:
    activity.heartbeat(TEXT)
    raise ApplicationError("Later.")


@workflow.defn
class Carrier:
    @workflow.run
    async def run(self, action: str, text: str) -> str:
        match action:
            case "continue":
                workflow.continue_as_new(args=["stop", TEXT])
            case "fail once" if workflow.info().attempt == 1:
                raise ApplicationError("Again.")
            case "give to child":
                return await workflow.execute_child_workflow(
                    Carrier.run, args=["stop", TEXT], id="child"
                )
            case "take from child":
                await workflow.execute_child_workflow(Carrier.run, args=["produce", ""], id="child")
            case "produce" if workflow.has_last_completion_result():
                return f"was given the text: {workflow.get_last_completion_result(str) == TEXT}"
            case "produce":
                return TEXT
            case "heartbeat":
                await workflow.execute_activity(
                    beat_and_fail,
                    start_to_close_timeout=timedelta(minutes=1),
                    retry_policy=RetryPolicy(initial_interval=timedelta(hours=1)),
                )
        return "done"


@pytest.fixture
async def carrier(client):
    """Starts the workflow `first` on a running worker."""

    def start(action, text="", **options):
        return client.start_workflow(
            Carrier.run, args=[action, text], id="first", task_queue=QUEUE, **options
        )

    async with Worker(
        client,
        task_queue=QUEUE,
        workflows=[Carrier],
        activities=[beat_and_fail],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        yield start


@pytest.fixture
def survives(store, open_store, sql):
    """Sweeps, and checks that garbage went and that the claims in a message still give TEXT."""

    async def check(message):
        garbage = await put(store, "garbage")
        # An open workflow's young blobs are spared anyway, which would hide a missing mark.
        await sql("UPDATE stepstore._blob SET stored_at = stored_at - interval '1 day'")
        await sweep(await open_store())
        assert garbage["blob"] not in await blob_ids(sql)
        cold, claims = await open_store(), claims_in(message)
        assert claims
        for claim in claims:
            assert TEXT in await get(cold, claim)

    return check


async def history(client, workflow_id, run_id=""):
    raw = Namespace(client.service_client, client.namespace)
    return History(events=await raw.events(workflow_id, run_id, 1))


async def successor(client, first):
    """Deletes a workflow's first run, and returns the history of its latest."""
    latest = (await client.get_workflow_handle(first.id).describe()).run_id
    assert latest != first.result_run_id
    await listed(client, latest)
    await delete_run(client, first.id, first.result_run_id)
    return await history(client, first.id, latest)


async def test_continue_as_new(client, carrier, survives):
    first = await carrier("continue")
    await first.result()
    await survives(await successor(client, first))


async def test_retry_after_the_first_run_was_marked(client, store, carrier, survives):
    first = await carrier("fail once", TEXT, retry_policy=RETRY_ONCE)
    await first.result()
    await sweep(store, 1)
    await survives(await successor(client, first))


async def test_memo(client, carrier, survives):
    first = await carrier("fail once", retry_policy=RETRY_ONCE, memo={"note": TEXT})
    await first.result()
    await survives(await successor(client, first))


async def test_cron(client, carrier, survives):
    first = await carrier("stop", TEXT, cron_schedule="@every 1s")
    latest = client.get_workflow_handle("first")

    async def fired():
        return (await latest.describe()).run_id != first.result_run_id

    await eventually(fired)
    await latest.terminate()
    await survives(await successor(client, first))


async def test_reset(client, carrier, survives):
    first = await carrier("stop", TEXT)
    await first.result()
    await client.workflow_service.reset_workflow_execution(
        api.ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=WorkflowExecution(workflow_id="first", run_id=first.result_run_id),
            workflow_task_finish_event_id=4,
            request_id="reset",
        )
    )
    await client.get_workflow_handle("first").result()
    await survives(await successor(client, first))


@pytest.mark.parametrize(
    ("action", "deleted", "kept"),
    [("give to child", "first", "child"), ("take from child", "child", "first")],
)
async def test_parent_and_child(client, carrier, survives, action, deleted, kept):
    await (await carrier(action)).result()
    runs = {n: (await client.get_workflow_handle(n).describe()).run_id for n in (deleted, kept)}
    await listed(client, runs[kept])
    await delete_run(client, deleted, runs[deleted])
    await survives(await history(client, kept))


async def test_heartbeat_details(client, carrier, survives):
    first = await carrier("heartbeat")

    async def beaten():
        described = await Namespace(client.service_client, client.namespace).describe_run("first")
        return described if claims_in(described) else None

    described = await eventually(beaten)
    await listed(client, first.result_run_id)
    assert not claims_in(await history(client, "first"))
    await survives(described)


async def test_a_standalone_activitys_input(client, survives):
    await client.start_activity(
        "unserved", TEXT, id="alone", task_queue=QUEUE, start_to_close_timeout=timedelta(minutes=1)
    )

    async def visible():
        return [entry async for entry in client.list_activities("")]

    await eventually(visible)
    request = api.DescribeActivityExecutionRequest(
        namespace=client.namespace, activity_id="alone", include_input=True
    )
    await survives(await client.workflow_service.describe_activity_execution(request))


async def idle_schedule(client, *arguments):
    action = ScheduleActionStartWorkflow(Carrier.run, args=arguments, id="fired", task_queue=QUEUE)
    schedule = await client.create_schedule("idle", Schedule(action, ScheduleSpec()))

    async def visible():
        return [entry async for entry in await client.list_schedules()]

    await eventually(visible)
    return schedule


async def describe_schedule(client):
    request = api.DescribeScheduleRequest(namespace=client.namespace, schedule_id="idle")
    return await client.workflow_service.describe_schedule(request)


async def fire(client, schedule):
    """Returns the new run once the schedule has seen it end."""
    before = (await describe_schedule(client)).info.action_count
    await schedule.trigger()

    async def ended():
        info = (await describe_schedule(client)).info
        return info.action_count > before and not info.running_workflows and info.recent_actions

    run = (await eventually(ended))[-1].start_workflow_result
    await listed(client, run.run_id)
    return run


async def test_an_idle_schedules_input(client, store, sql, carrier, survives):
    schedule = await idle_schedule(client, "stop", TEXT)
    run = await fire(client, schedule)
    await sweep(store, 1)
    await delete_run(client, run.workflow_id, run.run_id)
    await survives(await describe_schedule(client))

    await schedule.delete()

    async def freed():
        await sweep(store, 1)
        return not await blob_ids(sql)

    await eventually(freed)


async def test_a_schedules_last_result(client, store, carrier, survives):
    schedule = await idle_schedule(client, "produce", "")
    run = await fire(client, schedule)
    with_result = await history(client, run.workflow_id)
    await sweep(store, 1)
    await delete_run(client, run.workflow_id, run.run_id)
    await survives(with_result)

    following = await fire(client, schedule)
    handle = client.get_workflow_handle(following.workflow_id, run_id=following.run_id)
    assert await handle.result() == "was given the text: True"


async def test_a_schedules_result_that_was_never_read_stops_gc(client, store, sql, carrier):
    run = await fire(client, await idle_schedule(client, "produce", ""))
    await delete_run(client, run.workflow_id, run.run_id)
    before = await blob_ids(sql)
    for _ in range(2):
        with pytest.raises(RefusedError, match="dropped the last run of schedule 'idle'"):
            await sweep(store, 1)
    assert await blob_ids(sql) == before != set()


async def test_a_second_namespace(stack, client, connect, store, survives):
    other = await connect(store, namespace=await create_namespace(stack.temporal_address))
    payload = reference(await put(store, TEXT, "first"))
    first = await start_holding(client, "first", payload)
    await start_holding(other, "elsewhere", payload)
    await sweep(store, 1)
    await delete_run(client, "first", first)
    await survives(await history(other, "elsewhere"))


async def test_a_run_that_visibility_does_not_list_yet(client, store, survives, monkeypatch):
    await start_holding(client, "first", reference(await put(store, TEXT, "first")))

    async def lagging(self, query=""):
        yield []

    monkeypatch.setattr(Namespace, "runs", lagging)
    await survives(await history(client, "first"))
