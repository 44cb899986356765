"""Finds where a session's turns failed, were cancelled or still wait in the queue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from stepstore.graph_runs.records import GraphRun
from stepstore.history.records import EarlyEnd, Run, Step
from stepstore.web.outline import Node, Outliner

_UNFINISHED = ("failed", "cancelled", "rolled_back", "terminated", "timed_out")


@dataclass(frozen=True, slots=True)
class FailedStep:
    step: Step
    tools: list[str]
    error: str | None


@dataclass(slots=True)
class Stop:
    """A mark in the conversation."""

    created_at: datetime
    status: str
    error: str | None = None
    steps: list[FailedStep] = field(default_factory=list)
    is_of_run: bool = True
    """False where only a step failed, and the run may have gone on."""
    input: Node | None = None
    """That of a run which never started, and so added no message."""
    queued_at: datetime | None = None
    matches: int = 0


def find(
    graph_runs: Sequence[GraphRun],
    runs: Sequence[Run],
    early_ends: Sequence[EarlyEnd],
    failures: Sequence[FailedStep],
    inputs: Mapping[str, Any],
) -> list[Stop]:
    """Each way of running a graph has its own record of how a call ended."""
    spans: list[tuple[datetime | None, Stop]] = []
    for call in graph_runs:
        if call.status == "queued" or call.status in _UNFINISHED:
            stop = Stop(call.ended_at or datetime.now(UTC), call.status, call.error)
            stop.queued_at = None if call.started_at else call.created_at
            if call.graph_run_id in inputs:
                stop.input = Outliner(2000, 50).node(inputs[call.graph_run_id], 0)
            spans.append((call.started_at, stop))
    told = {call.workflow_id for call in graph_runs if call.status in _UNFINISHED}
    for run in runs:
        if run.status in _UNFINISHED and run.closed_at and run.workflow_id not in told:
            spans.append((run.started_at, Stop(run.closed_at, run.status, run.error)))
    stops = [stop for _, stop in spans]
    stops += [Stop(end.ended_at, end.status, end.error_type) for end in early_ends]
    for failure in failures:
        step = failure.step
        ended_at = step.ended_at or step.started_at
        # An activity can go on after its run has ended.
        for start, stop in spans:
            if start and start <= step.started_at <= stop.created_at:
                ended_at = min(ended_at, stop.created_at)
        stops.append(Stop(ended_at, step.status, steps=[failure], is_of_run=False))
    return sorted(stops, key=lambda stop: (stop.created_at, stop.is_of_run))


def merged(earlier: Stop, later: Stop) -> Stop | None:
    """One mark for two that no message parts, if they are of one failure."""
    if earlier.is_of_run or later.queued_at:
        return None
    steps = [*earlier.steps, *later.steps]
    # A failure cancels the steps that run beside it.
    later.steps = [each for each in steps if each.step.status != "cancelled"] or steps
    if not later.is_of_run:
        later.status = later.steps[0].step.status
    return later
