"""What a segment of a run's history says about its activities and its end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from temporalio.api.enums.v1 import TimeoutType, WorkflowTaskFailedCause
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent

from stepstore._util.temporal import attributes
from stepstore.history_sink.rows import activity_key
from stepstore.sessions.records import RunStatus, StepStatus

_ENDINGS: dict[str, Any] = {
    "completed": "completed",
    "failed": "failed",
    "timed_out": "timed_out",
    "canceled": "cancelled",
    "terminated": "terminated",
    "continued_as_new": "continued_as_new",
}
_ACTIVITY_ENDS = {f"activity_task_{name}_event_attributes": end for name, end in _ENDINGS.items()}
_RUN_ENDS = {f"workflow_execution_{name}_event_attributes": end for name, end in _ENDINGS.items()}
_TASK_ENDS = {
    f"workflow_task_{end}_event_attributes" for end in ("completed", "failed", "timed_out")
}
_RESET = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
# Temporal fails a workflow task for these reasons of its own, and the next try succeeds.
_PASSING_CAUSES = (
    _RESET,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_FORCE_CLOSE_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_FAILOVER_CLOSE_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_STICKY_TASK_QUEUE,
)


STOPPED = "stepstore.Stopped"
"""The type of the failure of an attempt that its graph run has cancelled, ahead of Temporal."""


def status_of(failure: Failure) -> StepStatus:
    if failure.application_failure_info.type == STOPPED:
        return "cancelled"
    return "timed_out" if failure.HasField("timeout_failure_info") else "failed"


def time_of(event: HistoryEvent) -> datetime:
    return event.event_time.ToDatetime(UTC)


@dataclass(slots=True)
class Activity:
    event_id: int
    scheduled: Any
    scheduled_at: datetime
    started: Any = None
    started_at: datetime | None = None
    status: StepStatus | None = None
    ended: Any = None
    ended_at: datetime | None = None
    inherited_from: str | None = None

    @property
    def key(self) -> str:
        return activity_key(self.scheduled.activity_id, self.scheduled_at)


@dataclass(slots=True)
class HistorySegment:
    activities: list[Activity] = field(default_factory=list)
    started_at: datetime | None = None
    workflow_type: str | None = None
    status: RunStatus = "running"
    closed_at: datetime | None = None
    next_run_id: str | None = None
    failure: Failure | None = None
    """Why the run failed or, if it is open, why its last workflow task did."""
    says_if_failing: bool = False
    """Whether a workflow task or the run ends in this segment, so that `failure` is up to date."""

    @property
    def keys(self) -> list[str]:
        return [activity.key for activity in self.activities]


def read_segment(events: Sequence[HistoryEvent]) -> HistorySegment:
    segment = HistorySegment()
    by_event: dict[int, Activity] = {}
    for event in events:
        kind = event.WhichOneof("attributes") or ""
        if kind in _TASK_ENDS or kind in _RUN_ENDS:
            segment.failure, segment.says_if_failing = _failure_in(event), True
        if kind == "activity_task_scheduled_event_attributes":
            by_event[event.event_id] = Activity(event.event_id, attributes(event), time_of(event))
        elif kind == "activity_task_started_event_attributes":
            # Temporal writes this only for the attempt that it accepts, with that one's start time.
            if activity := by_event.get(attributes(event).scheduled_event_id):
                activity.started, activity.started_at = attributes(event), time_of(event)
        elif kind in _ACTIVITY_ENDS:
            if activity := by_event.get(attributes(event).scheduled_event_id):
                activity.status = _ACTIVITY_ENDS[kind]
                if activity.status == "failed":
                    activity.status = status_of(attributes(event).failure)
                activity.ended, activity.ended_at = attributes(event), time_of(event)
        elif kind == "workflow_execution_started_event_attributes":
            segment.started_at = time_of(event)
            segment.workflow_type = attributes(event).workflow_type.name
        elif kind == "workflow_task_failed_event_attributes" and attributes(event).cause == _RESET:
            for activity in by_event.values():
                if activity.status and not activity.inherited_from:
                    activity.inherited_from = attributes(event).base_run_id
        elif kind in _RUN_ENDS:
            segment.status, segment.closed_at = _RUN_ENDS[kind], time_of(event)
            segment.next_run_id = getattr(attributes(event), "new_execution_run_id", None)
            for activity in by_event.values():
                if not activity.status:
                    activity.status, activity.ended_at = "cancelled", segment.closed_at
    segment.activities = list(by_event.values())
    return segment


def _failure_in(event: HistoryEvent) -> Failure | None:
    ended = attributes(event)
    if getattr(ended, "timeout_type", None) == TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE:
        return Failure(message="It took too long.", timeout_failure_info={})  # type: ignore[arg-type]
    if getattr(ended, "cause", None) in _PASSING_CAUSES or not hasattr(ended, "failure"):
        return None
    failure: Failure | None = ended.failure if ended.HasField("failure") else None
    return failure
