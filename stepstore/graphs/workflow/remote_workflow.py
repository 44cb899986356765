"""The workflow behind `store.remote`."""

import asyncio
from uuid import UUID

from temporalio import workflow
from temporalio.common import VersioningBehavior
from temporalio.exceptions import ApplicationError

from stepstore.graph_runs.payloads import Request
from stepstore.graphs.workflow.contract import WORKFLOW_TYPE, Read
from stepstore.graphs.workflow.follower import PlanFollower
from stepstore.graphs.workflow.interceptor import current_link

_MOST_EVENTS = 4000
"""A run continues as new at about this length, where it still replays in a moment."""


@workflow.defn(name=WORKFLOW_TYPE, sandboxed=False)
class GraphWorkflow:
    @workflow.run
    async def run(self, data: bytes) -> bytes | None:
        return await _serve(data)


@workflow.defn(
    name=WORKFLOW_TYPE, sandboxed=False, versioning_behavior=VersioningBehavior.AUTO_UPGRADE
)
class UpgradingGraphWorkflow:
    """For a versioned worker with no default behaviour. Temporal refuses it on any other."""

    @workflow.run
    async def run(self, data: bytes) -> bytes | None:
        return await _serve(data)


async def _serve(data: bytes) -> bytes | None:
    try:
        request = Request.unpack(data)
    except Exception as error:
        raise ApplicationError(str(error), type=type(error).__name__) from None
    link = current_link(request.graph)
    if request.arguments:
        private = UUID(bytes=request.run) if request.run else None
        return await link.perform(Read(request.graph, request.method, request.arguments, private))
    follower = PlanFollower(link, UUID(bytes=request.run))
    try:
        await _follow(follower, data)
    except asyncio.CancelledError:
        # A run that had ended by itself before the cancellation came keeps its outcome.
        if not (follower.plan and follower.plan.status in ("completed", "interrupted", "failed")):
            raise
    assert follower.plan
    if follower.plan.failure:
        kind, message = follower.plan.failure
        raise ApplicationError(message, type=kind, non_retryable=True)
    return None


async def _follow(follower: PlanFollower, data: bytes) -> None:
    while not (await follower.next_plan()).status:
        info = workflow.info()
        is_long = info.get_current_history_length() >= _MOST_EVENTS
        if follower.has_started and (is_long or info.is_continue_as_new_suggested()):
            follower.starts_more = False
            if follower.is_idle:
                # The run's row has all that the next workflow needs.
                workflow.continue_as_new(data)
