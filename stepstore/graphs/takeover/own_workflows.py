"""Finds the user's open workflows that have called `stepstore.graph` under release 0.2."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.history.v1 import HistoryEvent
from temporalio.converter import DataConverter, WorkflowSerializationContext

from stepstore._util.concurrency import concurrently
from stepstore._util.temporal import FindNamespace, Namespace
from stepstore._util.text import escape_id
from stepstore.checkpoints.activity import operations
from stepstore.database import LONG, Database
from stepstore.errors import RefusedError, StepstoreError
from stepstore.graph_runs.payloads import MAGIC
from stepstore.graphs.takeover import repository
from stepstore.sessions import identity
from stepstore.sessions.records import RunRef

REVISION = "0002"
"""That of release 0.2."""
_SAVER_PATCH = "stepstore-workflow-saver"
_RUNNING = WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
_MOST_LISTED = 100
_FORCE = "`stepstore migrate --force`, or migrate(force=True)"


async def refuse_if_any(
    database: Database, find: FindNamespace, converter_of: Callable[[str], DataConverter]
) -> None:
    """It asks Temporal only about the open runs that have used a thread."""
    runs = await repository.open_runs_with_threads(database.with_timeout(LONG))
    namespaces: dict[str, Namespace] = {}
    found: list[str] = []

    async def check(each: tuple[str, RunRef]) -> None:
        name, run = each
        if await _has_called_a_graph(namespaces[name], run, converter_of(name)):
            found.append(f"{escape_id(run.workflow_id)} ({run.workflow_type}, namespace {name})")

    try:
        for name in dict(runs):
            namespaces[name] = await find(name)
            # Any other server would say that it has no such workflows.
            await identity.confirm(database, namespaces[name])
        await concurrently(check, runs)
    except StepstoreError as error:
        raise RefusedError(
            f"Nothing was changed. Only Temporal can tell whether any of {len(runs):,} open "
            "workflows has called stepstore.graph under release 0.2, which this release cannot "
            f"replay. {error} If none has, you can skip this check with {_FORCE}."
        ) from error
    if found:
        listed = sorted(found)[:_MOST_LISTED]
        listed += [f"and {len(found) - len(listed):,} more"] if found[_MOST_LISTED:] else []
        raise RefusedError(
            "Nothing was changed. These open workflows have called stepstore.graph under release "
            "0.2, which this release cannot replay:\n"
            + "".join(f"  {each}\n" for each in listed)
            + "They must first end, or continue as new, under 0.2. To go on and leave them stuck, "
            f"use {_FORCE}."
        )


async def _has_called_a_graph(temporal: Namespace, run: RunRef, converter: DataConverter) -> bool:
    """Graphs and WorkflowSaver share one local activity, and only the saver sets a patch.

    No codec hides that. A workflow that has the patch may have used both, which only the
    activity's results show.
    """
    described = await temporal.describe_run(run.workflow_id, run.run_id)
    if not described or described.workflow_execution_info.status != _RUNNING:
        return False
    results: list[Payload] = []
    uses_activity = uses_saver = False
    for event in await temporal.events(run.workflow_id, run.run_id, 1) or ():
        uses_saver = uses_saver or _detail(event, "patch-data").get("id") == _SAVER_PATCH
        if _detail(event, "data").get("activity_type") == operations.name:
            uses_activity = True
            results += event.marker_recorded_event_attributes.details["result"].payloads
    if not (uses_activity and uses_saver):
        return uses_activity
    context = WorkflowSerializationContext(temporal.name, run.workflow_id)
    return await _has_graph_payload(converter.with_context(context), results)


def _detail(event: HistoryEvent, name: str) -> dict[str, Any]:
    """One that the SDK's core has written in a marker."""
    details = event.marker_recorded_event_attributes.details
    return dict(json.loads(details[name].payloads[0].data)) if name in details else {}


async def _has_graph_payload(converter: DataConverter, payloads: Sequence[Payload]) -> bool:
    codec = converter.payload_codec
    for payload in payloads:
        with suppress(Exception):  # This process may lack the key.
            (decoded,) = await codec.decode([payload]) if codec else [payload]
            if decoded.data.startswith(MAGIC):
                return True
    return False
