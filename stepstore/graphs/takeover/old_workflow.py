"""The workflow that release 0.2's `store.remote` started, as Temporal has it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self
from uuid import UUID

from temporalio.api.common.v1 import Payload
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
)
from temporalio.converter import (
    ActivitySerializationContext,
    SerializationContext,
    WorkflowSerializationContext,
)
from temporalio.exceptions import CancelledError, TerminatedError

from stepstore._util.temporal import Namespace, attributes
from stepstore._util.text import escape_id, first_line
from stepstore.errors import (
    ConfigurationError,
    RunCancelledError,
    StepstoreError,
    UnavailableError,
)
from stepstore.graph_runs.payloads import Answer, Request, TaskInput, TaskResult
from stepstore.graph_runs.records import Streamed
from stepstore.graphs.run_workflows import MEMO, as_own_errors, unless_closed
from stepstore.graphs.takeover import opaque
from stepstore.history_sink.events import Activity, read_segment

WORKFLOW_TYPE = "stepstore.graph"


@dataclass(frozen=True, slots=True)
class OldTask:
    """One of its activities. `result` is None unless the node has returned or failed for good."""

    given: TaskInput
    setting: dict[str, Any]
    result: bytes | None


@dataclass(frozen=True, slots=True)
class OldHistory:
    arguments: dict[str, Any]
    """Those of the call. After continue-as-new they have `carried`, and no `input`."""
    tasks: list[OldTask]
    is_cancelled: bool
    previous_run: str
    """The run that continued as this one. Empty for the first."""


@dataclass(frozen=True, slots=True)
class OldWorkflow:
    client: Client
    described: WorkflowExecutionDescription
    memo: dict[str, Any]

    @classmethod
    async def find(cls, client: Client, workflow_id: str) -> Self | None:
        """The latest workflow of that id, if it is one of these."""
        with as_own_errors("describe the run"), unless_closed():
            described = await client.get_workflow_handle(workflow_id).describe()
            if described.workflow_type == WORKFLOW_TYPE:
                try:
                    return cls(client, described, await described.memo_value(MEMO))
                except Exception as error:
                    raise _unreadable(workflow_id, error) from error
        return None

    @property
    def id(self) -> UUID:
        """That of its graph run. Its readers' cursors name its stream."""
        return UUID(self.memo.get("stream") or self.described.raw_info.first_run_id)

    @property
    def is_open(self) -> bool:
        return self.described.status == WorkflowExecutionStatus.RUNNING

    @property
    def streamed(self) -> Streamed:
        if self.memo["method"] != "run":
            return Streamed([])
        return Streamed(*(self.memo[key] for key in ("modes", "tagged", "subgraphs", "version")))

    @property
    def keep(self) -> timedelta:
        return timedelta(seconds=self.memo.get("keep", 0))

    async def terminate(self, reason: str) -> None:
        handle = self.client.get_workflow_handle(self.described.id, run_id=self.described.run_id)
        with as_own_errors("stop a run of release 0.2"), unless_closed():
            await handle.terminate(reason=reason)

    async def answer(self) -> Answer:
        """What it returned or raised, once it has closed."""
        handle = self.client.get_workflow_handle(self.described.id, run_id=self.described.run_id)
        try:
            with as_own_errors("give the run's output"):
                return Answer.unpack(await handle.result())
        except WorkflowFailureError as failure:
            if isinstance(failure.cause, CancelledError | TerminatedError):
                raise RunCancelledError("The run was stopped before it had ended.") from failure
            for detail in getattr(failure.cause, "details", ()):
                if answer := Answer.read(detail):
                    return answer
            raise StepstoreError(f"The run's workflow failed: {failure.cause}") from failure

    async def history(self) -> OldHistory:
        name, workflow_id = self.client.namespace, self.described.id
        temporal = Namespace(self.client.service_client, name)
        if not (events := await temporal.events(workflow_id, self.described.run_id, 1)):
            raise UnavailableError(f"The workflow {escape_id(workflow_id)} has just been deleted.")
        context = WorkflowSerializationContext(name, workflow_id)
        request = Request.unpack(await self._decode(context, attributes(events[0]).input.payloads))
        assert request.arguments
        cancellation = "workflow_execution_cancel_requested_event_attributes"
        return OldHistory(
            opaque.load(request.arguments),
            [await self._task(each) for each in read_segment(events).activities],
            any(event.HasField(cancellation) for event in events),  # type: ignore[arg-type]
            attributes(events[0]).continued_execution_run_id,
        )

    async def _task(self, activity: Activity) -> OldTask:
        scheduled = activity.scheduled
        context = ActivitySerializationContext(
            namespace=self.client.namespace,
            activity_id=scheduled.activity_id,
            activity_type=scheduled.activity_type.name,
            activity_task_queue=scheduled.task_queue.name,
            workflow_id=self.described.id,
            workflow_type=WORKFLOW_TYPE,
            is_local=False,
        )
        given, ended = TaskInput.unpack(await self._decode(context, scheduled.input.payloads)), []
        if activity.status == "completed":
            ended = activity.ended.result.payloads
        elif activity.status == "failed":
            ended = activity.ended.failure.application_failure_info.details.payloads
        result = await self._decode(context, ended)
        setting = opaque.load(given.setting) if given.setting else {}
        return OldTask(given, setting, result if TaskResult.read(result) else None)

    async def _decode(self, context: SerializationContext, payloads: Sequence[Payload]) -> Any:
        converter = self.client.data_converter.with_context(context)
        try:
            return (await converter.decode(payloads[:1]))[0] if payloads else None
        except Exception as error:
            if isinstance(error.__cause__, StepstoreError):  # The SDK wraps a driver's errors.
                raise error.__cause__ from None
            raise _unreadable(self.described.id, error) from error


def _unreadable(workflow_id: str, error: Exception) -> ConfigurationError:
    return ConfigurationError(
        f"The workflow {escape_id(workflow_id)} is from release 0.2, and this client cannot decode "
        f"it ({first_line(error)}). Give the client the data converter that its caller had."
    )
