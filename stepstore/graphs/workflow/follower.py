"""Follows a run's plans: starts the activities that each names, and reports how they ended."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import UUID

from temporalio import workflow

from stepstore.errors import StepstoreError
from stepstore.graph_runs.payloads import Plan
from stepstore.graphs.workflow.contract import (
    WHOLE_RUN,
    ActivityArguments,
    ActivityResult,
    Advance,
    NewCall,
    Stop,
)
from stepstore.graphs.workflow.interceptor import WorkerLink
from stepstore.upstream.temporal import fail_workflow_task

# Temporal allows a run 2,000 open activities, and a workflow task 4 MB of new inputs.
MOST_ACTIVITIES = 500
_SECONDS_TO_STOP = 5
_ANY_TIMEOUT = timedelta(days=1)


class PlanFollower:
    def __init__(
        self,
        link: WorkerLink,
        run: UUID,
        new: NewCall | None = None,
        *,
        wants_chunks: bool = False,
    ) -> None:
        self.run = run
        self.plan: Plan | None = None
        self.starts_more = True
        self.has_started = False
        """Whether it has started any activity."""
        self._link = link
        self._new = new
        self._position = 0 if wants_chunks else None
        self._running: dict[str, workflow.ActivityHandle[Any]] = {}
        self._cancelled: set[str] = set()
        self._results: dict[str, ActivityResult] = {}
        self._advancing: asyncio.Task[None] | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.plan and self.plan.status)

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._results)

    async def next_plan(self) -> Plan:
        """Wait until there is something to report, and report it. A cancellation stops the run."""
        try:
            if self.plan and self.plan.wait != 0:
                with suppress(TimeoutError):
                    await workflow.wait_condition(self._has_news, timeout=self.plan.wait)
            # An activity that has ended a remote run returns the last plan, which saves asking.
            if (whole := self._results.get(WHOLE_RUN)) and whole.data and not self._running:
                self.plan = Plan.unpack(whole.data)
                return self.plan
            self._advancing = asyncio.create_task(self._advance())
            await asyncio.shield(self._advancing)
        except asyncio.CancelledError:
            await self.stop()
            raise
        assert self.plan
        if self.plan.is_stopping:
            await self.stop()
        return self.plan

    async def stop(self) -> None:
        """Cancel the run, and give its nodes a few seconds to end."""
        if self._advancing and not self._advancing.done():
            await workflow.wait([self._advancing])
        if self.has_ended:
            return
        if self.plan and self.plan.only_follows:
            self._cancel(list(self._running))
            return
        if self._running:
            await self._link.perform(Stop(self.run, have_ended=False))
            self._cancel(list(self._running))
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: not self._running, timeout=_SECONDS_TO_STOP)
        self.plan = Plan.unpack(await self._link.perform(Stop(self.run, have_ended=True)))

    def _has_news(self) -> bool:
        # A run with no activity running is waiting until this workflow's other runs leave it room.
        is_held_up = self.plan is not None and self.plan.wait is None and not self._running
        return bool(self._results) or (is_held_up and self._link.open_activities < MOST_ACTIVITIES)

    async def _advance(self) -> None:
        results, self._results = self._results, {}
        room = MOST_ACTIVITIES - self._link.open_activities if self.starts_more else 0
        request = Advance(
            self.run,
            None if self.plan else self._new,
            self.plan,
            frozenset(self._running),
            results,
            max(room, 0),
            self._position,
            wants_output=self._new is not None,
            now=workflow.now(),
        )
        plan = self.plan = Plan.unpack(await self._link.perform(request))
        self.run = UUID(bytes=plan.run)
        self._link.runs.add(self.run)
        self._position = plan.position or self._position
        self._cancel(list(self._running) if plan.status else plan.drop or [])
        for key, name, cancellation in plan.start or ():
            self._start(key, name, cancellation, request.activities.get(key), plan.number)

    def _start(
        self, key: str, name: str, cancellation: int, activity: ActivityArguments | None, plan: int
    ) -> None:
        if activity is None and not workflow.unsafe.is_replaying():
            fail_workflow_task(StepstoreError("A plan has come without its activities' inputs."))
        activity = activity or ActivityArguments(b"", {"start_to_close_timeout": _ANY_TIMEOUT})
        kind = workflow.ActivityCancellationType(cancellation)
        options: Any = {**activity.options, "cancellation_type": kind}
        handle = self._running[key] = workflow.start_activity(name, activity.input, **options)
        self._link.open_activities += 1
        self.has_started = True
        handle.add_done_callback(partial(self._ended, key, plan))

    def _ended(self, key: str, plan: int, handle: "asyncio.Future[Any]") -> None:
        self._link.open_activities -= 1
        del self._running[key]
        self._cancelled.discard(key)
        error = asyncio.CancelledError() if handle.cancelled() else handle.exception()
        self._results[key] = ActivityResult(plan, None if error else handle.result(), error)

    def _cancel(self, keys: list[str]) -> None:
        for key in keys:
            if key in self._running and key not in self._cancelled:
                self._cancelled.add(key)
                self._running[key].cancel()
