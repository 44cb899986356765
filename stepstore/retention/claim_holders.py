"""The calls to Temporal that find and describe each kind of thing that can hold a claim."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from shlex import quote
from typing import Any
from uuid import uuid4

import temporalio.api.workflowservice.v1 as api
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from stepstore._util.temporal import DeniedError, Namespace, attributes
from stepstore.errors import UnavailableError
from stepstore.retention.records import ClaimHolder

KINDS = {"schedules": "schedule", "activities": "activity", "nexus-operations": "operation"}
"""The kinds of holder that have no history, by their name in `stepstore namespace --unused`."""
WORDS = {kind: word for word, kind in KINDS.items()}


async def listed(temporal: Namespace, kind: str) -> AsyncIterator[list[tuple[str, str]]]:
    """Pages of the id and run id of each holder of a kind."""
    service, namespace = temporal.service, temporal.name
    if kind == "schedule":
        schedules = api.ListSchedulesRequest(namespace=namespace)
        async for page in temporal.pages(service.list_schedules, schedules):
            yield [(each.schedule_id, "") for each in page.schedules]
    elif kind == "activity":
        activities = api.ListActivityExecutionsRequest(namespace=namespace)
        async for page in temporal.pages(service.list_activity_executions, activities):
            yield [(each.activity_id, each.run_id) for each in page.executions]
    else:
        operations = api.ListNexusOperationExecutionsRequest(namespace=namespace)
        async for page in temporal.pages(service.list_nexus_operation_executions, operations):
            yield [(each.operation_id, each.run_id) for each in page.operations]


async def describe(temporal: Namespace, kind: str, name: str, run_id: str) -> Any:
    """A holder's description with all its payloads, or None if it does not exist."""
    service, namespace = temporal.service, temporal.name
    whole: Any = {"run_id": run_id, "include_input": True, "include_outcome": True}
    if kind == "schedule":
        schedule = api.DescribeScheduleRequest(namespace=namespace, schedule_id=name)
        return await temporal.call(service.describe_schedule, schedule)
    if kind == "activity":
        activity = api.DescribeActivityExecutionRequest(
            namespace=namespace,
            activity_id=name,
            include_heartbeat_details=True,
            include_last_failure=True,
            **whole,
        )
        return await temporal.call(service.describe_activity_execution, activity)
    operation = api.DescribeNexusOperationExecutionRequest(
        namespace=namespace, operation_id=name, **whole
    )
    return await temporal.call(service.describe_nexus_operation_execution, operation)


def children_in(events: Iterable[HistoryEvent]) -> Iterator[ClaimHolder]:
    """The child workflows that these events have started."""
    for event in events:
        if event.event_type == EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED:
            child = attributes(event).workflow_execution
            yield ClaimHolder("run", child.workflow_id, child.run_id)


def denial(temporal: Namespace, kind: str, error: DeniedError) -> DeniedError:
    return DeniedError(
        f"{error} Allow the call, or if you do not use these, run "
        f"`stepstore namespace -n {quote(temporal.name)} --unused {WORDS[kind]}`."
    )


async def denied_calls(temporal: Namespace, unused: Collection[str]) -> list[str]:
    """Try each call that finds claims, and say what is wrong with those that Temporal denies."""
    # Temporal checks a login's rights first, so a call about a made-up id shows a denial too.
    made_up = f"stepstore-doctor-{uuid4()}", str(uuid4())
    faults = []
    for call in (
        lambda: anext(temporal.runs(), None),
        lambda: temporal.describe_run(*made_up),
        lambda: temporal.events(*made_up, 1),
        lambda: temporal.events(*made_up, 2),
    ):
        if error := await _denied(call):
            faults.append(str(error))
    for kind in KINDS.values():
        visible: list[tuple[str, str]] = []
        try:
            visible = await anext(listed(temporal, kind), [])
        except DeniedError as error:
            if kind not in unused:
                faults.append(str(denial(temporal, kind, error)))
            continue
        # A server that lacks the feature fails this call. That is no fault if it lists no such
        # holder, since gc then describes none.
        with suppress(*[] if visible else [UnavailableError]):
            refusal = await _denied(partial(describe, temporal, kind, *(visible or [made_up])[0]))
            if refusal and (visible or kind not in unused):
                faults.append(str(refusal if visible else denial(temporal, kind, refusal)))
    return list(dict.fromkeys(faults))


async def _denied(call: Callable[[], Awaitable[object]]) -> DeniedError | None:
    try:
        await call()
    except DeniedError as error:
        return error
    return None
