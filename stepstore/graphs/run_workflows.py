"""The Temporal workflows of graph runs, as seen from outside: starting, watching and ending them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import temporalio.api.workflowservice.v1 as api
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import HistoryEventFilterType, WorkflowExecutionStatus
from temporalio.client import Client
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from stepstore._util.temporal import Namespace
from stepstore._util.text import escape_id, first_line
from stepstore.errors import ConfigurationError, ThreadBusyError, UnavailableError
from stepstore.graph_runs.payloads import Request
from stepstore.graph_runs.records import RunRow
from stepstore.graphs.workflow.contract import WORKFLOW_TYPE

MEMO = "stepstore"
_SECONDS_TO_CLOSE = 10
_RUNNING = WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
_CONTINUED = WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW
_REFUSALS = (
    *(RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.NOT_FOUND),
    *(RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNAUTHENTICATED),
)


class OtherWorkflowError(ThreadBusyError):
    """A workflow of another type has the id that a thread's runs use."""

    def __init__(self, run: RunRow, workflow_type: str) -> None:
        super().__init__(
            f"Thread {escape_id(run.thread)} cannot start a run while the workflow "
            f"{escape_id(run.workflow_id)}, of the type {workflow_type!r}, is open."
        )
        self.workflow_type = workflow_type


@contextmanager
def as_own_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        kind = ConfigurationError if error.status in _REFUSALS else UnavailableError
        raise kind(
            f"Temporal did not {doing}: {first_line(error)}. Check the client and the task queue."
        ) from error


async def start(client: Client, run: RunRow) -> UUID:
    """Start the workflow of a run that has its thread. Returns Temporal's run id."""
    assert run.task_queue is not None
    with as_own_errors("start the run"):
        while True:
            try:
                handle = await client.start_workflow(
                    WORKFLOW_TYPE,
                    Request(run.graph, run.method, run=run.id.bytes).pack(),
                    id=run.workflow_id,
                    task_queue=run.task_queue,
                    memo={MEMO: {"v": 2, "graph": run.graph, "run": run.id.hex}},
                    # A worker on this very client then gets the first task with the answer.
                    request_eager_start=True,
                )
                return UUID(handle.result_run_id)
            except WorkflowAlreadyStartedError as busy:
                other = client.get_workflow_handle(run.workflow_id, run_id=busy.run_id)
            described = await other.describe()
            if described.workflow_type != WORKFLOW_TYPE:
                raise OtherWorkflowError(run, described.workflow_type)
            if (await described.memo_value(MEMO, {})).get("run") == run.id.hex:
                return UUID(other.run_id)
            # The thread's last run has ended, so its workflow has nothing left to do but close.
            if not await has_closed(client, run.workflow_id, other.run_id, _SECONDS_TO_CLOSE):
                with unless_closed():
                    await other.terminate(reason="Its graph run has ended.")


async def open_workflow(client: Client, run: RunRow) -> str | None:
    """The id of the Temporal run that works on a graph run. None if that has closed."""
    temporal = Namespace(client.service_client, client.namespace)
    known = await temporal.describe_run(run.workflow_id, str(run.workflow_run))
    if known is None:
        await temporal.describe()  # A wrong namespace would also say that there is no such run.
        return None
    info = known.workflow_execution_info
    # A workflow of the user's leaves its calls behind when it continues as new.
    has_successor = run.is_remote and info.status == _CONTINUED
    if has_successor or known.workflow_extended_info.reset_run_id:
        latest = await temporal.describe_run(run.workflow_id)
        if latest and latest.workflow_execution_info.first_run_id == info.first_run_id:
            info = latest.workflow_execution_info
    return info.execution.run_id if info.status == _RUNNING else None


async def cancel(client: Client, run: RunRow, *, by_force: bool) -> None:
    """A workflow of the user's is left alone. It learns from its next plan that the run is over."""
    if run.is_remote and run.workflow_run and (run_id := await open_workflow(client, run)):
        handle = client.get_workflow_handle(run.workflow_id, run_id=run_id)
        with as_own_errors("stop the run"), unless_closed():
            await (
                handle.terminate(reason="Its run was cancelled.") if by_force else handle.cancel()
            )


async def has_closed(client: Client, workflow_id: str, run_id: str | None, seconds: float) -> bool:
    """Wait for a workflow run to close. This fetches no payload."""
    request = api.GetWorkflowExecutionHistoryRequest(
        namespace=client.namespace,
        execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id or ""),
        wait_new_event=True,
        history_event_filter_type=HistoryEventFilterType.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT,
        skip_archival=True,
    )
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while True:
                try:
                    page = await client.workflow_service.get_workflow_execution_history(request)
                    if page.history.events:
                        return True
                except RPCError as error:
                    if error.status == RPCStatusCode.NOT_FOUND:
                        return True
                    await asyncio.sleep(1)
    return False


@contextmanager
def unless_closed() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
