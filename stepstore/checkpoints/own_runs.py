"""Tells a workflow run's own checkpoints from those of other runs."""

from temporalio import activity, workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest

from stepstore._util.temporal import Namespace
from stepstore._util.text import escape_id
from stepstore.checkpoints.records import Saved
from stepstore.errors import StepstoreError


class ThreadInUseError(StepstoreError):
    """A run found checkpoints that it has not chosen to continue."""


async def require_own(found: list[Saved], run: workflow.Info) -> None:
    """A retry or a reset repeats a run, so what the earlier tries wrote is its own."""
    others = {saved.saved_by: saved for saved in found if saved.saved_by != run.run_id}
    is_repeat = run.attempt > 1 or run.original_execution_run_id != run.run_id
    first_try = await _first_try(run, run.run_id) if others and is_repeat else None
    for other, saved in others.items():
        if not (first_try and other and await _first_try(run, other) == first_try):
            raise ThreadInUseError(
                f"Thread {escape_id(saved.address.thread)} has checkpoints that this run did not "
                "write. To continue that thread, use stepstore.WorkflowSaver(memory=True). To "
                "start afresh, give the run a thread id of its own, such as "
                "workflow.info().run_id. The run goes on when you deploy either."
            )


async def _first_try(run: workflow.Info, run_id: str) -> str:
    """The run that `run_id` repeats, as far back as Temporal remembers."""
    namespace = Namespace(activity.client().service_client, run.namespace)
    while first_page := await namespace.call(
        namespace.service.get_workflow_execution_history,
        GetWorkflowExecutionHistoryRequest(
            namespace=run.namespace,
            execution=WorkflowExecution(workflow_id=run.workflow_id, run_id=run_id),
            maximum_page_size=1,
            skip_archival=True,
        ),
    ):
        started = first_page.history.events[0].workflow_execution_started_event_attributes
        if started.attempt <= 1:
            return started.original_execution_run_id
        run_id = started.continued_execution_run_id
    return run_id
