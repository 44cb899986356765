"""Finds the claims that Temporal holds, and records each as a mark.

A holder is anything in Temporal that can contain a claim. Its marks stay until Temporal says that
it is gone, so a closed run's history is read only once.
"""

import json
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from datetime import UTC, timedelta
from typing import Any
from uuid import UUID

import temporalio.api.workflowservice.v1 as api
from google.protobuf.message import Message
from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from stepstore._util.concurrency import Progress, concurrently
from stepstore._util.temporal import DeniedError, Namespace
from stepstore.database import Database
from stepstore.errors import ClaimError
from stepstore.history_sink.events import read_segment
from stepstore.retention import claim_holders, repository
from stepstore.retention.records import ClaimHolder, ScanPosition, StoredClaimHolder

# Temporal's default limit. A longer thread id cannot be a workflow's, and asking about one can break
# the gRPC stream, because the error repeats the id.
_LONGEST_WORKFLOW_ID = 1000


def _stamp(event: HistoryEvent) -> str:
    """Tells an event from another that has the same id after a restore or a failover."""
    return f"{event.version}/{event.task_id}/{event.event_time.ToNanoseconds()}"


def _is_fully_read(read: ScanPosition | None, info: WorkflowExecutionInfo | None) -> bool:
    """Whether a run was read to its end, and Temporal still shows the same length and close time."""
    if not (read and read.closed_at and info and info.HasField("close_time")):
        return False
    # A visibility store may keep only milliseconds.
    same_time = abs(info.close_time.ToDatetime(UTC) - read.closed_at) < timedelta(milliseconds=1)
    return bool(same_time and info.history_length == read.event)


class Marker:
    """Marks the claims in one namespace. Each job makes its own, which reads a holder at most once."""

    def __init__(
        self,
        database: Database,
        temporal: Namespace,
        claims_in: Callable[[Message], Awaitable[set[UUID]]],
        progress: Progress,
        unused: Collection[str] = (),
        is_standby: bool = False,
    ) -> None:
        """Temporal may deny calls about the `unused` kinds of holder.

        A standby cluster may lack a run that exists, so with `is_standby` no mark is dropped.
        """
        self._temporal = temporal
        self.histories_read = 0
        self.unread_schedules: list[str] = []
        """Schedules whose last run Temporal dropped before its result was read."""
        self._database = database
        self._claims_in = claims_in
        self._progress = progress
        self._unused = unused
        self._is_standby = is_standby
        self._denied_kinds: set[str] = set()
        self._seen: set[int] = set()

    async def mark_everything(self) -> None:
        schedules = await self._mark_listed("schedule")
        for kind in ("activity", "operation"):
            await self._mark_listed(kind)
        async for page in self._temporal.runs():
            await self._mark_runs(
                {ClaimHolder("run", i.execution.workflow_id, i.execution.run_id): i for i in page}
            )
            self._progress(f"Marking {self._temporal.name}: {len(self._seen):,} runs")
        for schedule in schedules:
            await self._check_last_run(*schedule)
        # Holders that were marked earlier and are not listed now may be gone. Schedules go first,
        # since the marks of a schedule's last run are kept for as long as the schedule is.
        for runs in (False, True):
            async for stored in repository.holders_in(self._database, self._temporal.name, runs):
                await concurrently(self.recheck, (h for h in stored if h.id.int not in self._seen))

    async def mark_runs(self, runs: Iterable[ClaimHolder]) -> None:
        """Read what is new in these runs, in those that continue them, and in their children."""
        await self._mark_runs(dict.fromkeys(runs))

    async def _mark_runs(self, shown: Mapping[ClaimHolder, WorkflowExecutionInfo | None]) -> None:
        pending = list(shown)

        async def read(item: tuple[ClaimHolder, ScanPosition | None]) -> None:
            pending.extend(await self._read_run(*item, shown.get(item[0])))

        while pending:
            fresh = {key: run for run in pending if (key := self._id(run)).int not in self._seen}
            pending.clear()
            self._seen.update(key.int for key in fresh)
            known = await repository.positions(self._database, list(fresh))
            runs = [(run, known.get(key)) for key, run in fresh.items()]
            await concurrently(
                read, [(r, k) for r, k in runs if not _is_fully_read(k, shown.get(r))]
            )

    async def mark_latest(self, workflow_id: str) -> bool:
        """Read a workflow's latest run, which visibility may not list yet. True if it is open."""
        if not 0 < len(workflow_id.encode()) <= _LONGEST_WORKFLOW_ID:
            return False
        described = await self._temporal.describe_run(workflow_id)
        if not described:
            return False
        info = described.workflow_execution_info
        run = ClaimHolder("run", workflow_id, info.execution.run_id)
        # After a restore, the list of runs can show as closed one that is open again. If that made
        # us skip it, read it now.
        for key, read in (await repository.positions(self._database, [self._id(run)])).items():
            if read.closed_at and not _is_fully_read(read, info):
                self._seen.discard(key.int)
        await self._mark_runs({run: info})
        return not info.HasField("close_time")

    async def recheck(self, stored: StoredClaimHolder) -> None:
        """Drop a holder's marks if Temporal says that it is gone."""
        if (holder := stored.holder) is None:
            if stored.kind in self._denied_kinds:
                return
        elif holder.kind != "run":
            try:
                if await self._mark_description(holder):
                    return
            except DeniedError:
                if holder.kind in self._unused:
                    return  # It may still exist, so its claims are kept.
                raise
        elif await self._temporal.describe_run(holder.name, holder.run_id):
            await self.mark_runs([holder])
            return
        if not self._is_standby:
            await repository.forget_holder(self._database, stored.id)

    async def forget(self, holder: ClaimHolder) -> None:
        """Drop the marks of a holder that Temporal has just said is gone."""
        await repository.forget_holder(self._database, self._id(holder))

    async def _read_run(
        self,
        run: ClaimHolder,
        read: ScanPosition | None,
        listed: WorkflowExecutionInfo | None = None,
    ) -> list[ClaimHolder]:
        if read and read.is_idle and not read.closed_at and await self._is_unchanged(run, read):
            return []
        if listed and listed.HasField("close_time") and not (read and read.closed_at):
            # All that a closed run holds is in its history, which also shows if it has ended.
            described = api.DescribeWorkflowExecutionResponse(workflow_execution_info=listed)
            if (next_runs := await self._read_history(run, read, described, True)) is not None:
                return next_runs
        # Describe before reading the history. A claim in a pending activity's details can move from
        # the description to the history, and in the other order it could be missed in both.
        current = await self._temporal.describe_run(run.name, run.run_id)
        if current and _is_fully_read(read, current.workflow_execution_info):
            return []
        return await self._read_history(run, read, current, False) or []

    async def _is_unchanged(self, run: ClaimHolder, read: ScanPosition) -> bool:
        events = await self._temporal.events(run.name, run.run_id, max(read.event, 1))
        return [_stamp(event) for event in events or ()] == [read.event_stamp] and bool(read.event)

    async def _read_history(
        self,
        run: ClaimHolder,
        read: ScanPosition | None,
        described: api.DescribeWorkflowExecutionResponse | None,
        only_if_closed: bool,
    ) -> list[ClaimHolder] | None:
        """Mark what is new in a run, and return the runs that it leads to."""
        read_to = read.event if read else 0
        events = described and await self._temporal.events(run.name, run.run_id, max(read_to, 1))
        if described is None or events is None:
            self._seen.discard(self._id(run).int)
            return []
        if read and read_to and not (events and _stamp(events[0]) == read.event_stamp):
            # The history went back in time, so read it from the start. Its earlier marks stay,
            # since a failover back can restore those events.
            return await self._read_run(run, None)
        segment = read_segment(events)
        if only_if_closed and not segment.closed_at:
            return None
        self.histories_read += events[-1].event_id > read_to
        fields = described.workflow_execution_info.search_attributes.indexed_fields
        schedule = None
        if "TemporalScheduledById" in fields:
            starter = ClaimHolder("schedule", json.loads(fields["TemporalScheduledById"].data))
            schedule = self._id(starter)
            if "schedule" in self._denied_kinds and schedule.int not in self._seen:
                await self._mark_known_holder(starter)
        last = events[-1]
        is_idle = not (described.pending_activities or described.pending_nexus_operations)
        position = ScanPosition(
            segment.status, segment.closed_at, last.event_id, _stamp(last), schedule, is_idle
        )
        is_new = await self._save(run, [described, History(events=events)], position)
        if is_new and read_to:
            # Another job has dropped this run meanwhile, with the marks of the events that we skipped.
            await repository.delete_holder(self._database, self._id(run))
            return await self._read_run(run, None)
        next_runs = (
            [ClaimHolder("run", run.name, segment.next_run_id)] if segment.next_run_id else []
        )
        return [*next_runs, *claim_holders.children_in(events)]

    async def _mark_listed(self, kind: str) -> list[tuple[ClaimHolder, Any]]:
        """Mark every holder of a kind that has no history. Returns the schedules' descriptions."""
        listed: list[ClaimHolder] = []
        try:
            async for page in claim_holders.listed(self._temporal, kind):
                listed += [ClaimHolder(kind, *entry) for entry in page]
        except DeniedError as error:
            if kind not in self._unused:
                raise claim_holders.denial(self._temporal, kind, error) from error
            self._denied_kinds.add(kind)
        schedules = []

        async def read(holder: ClaimHolder) -> None:
            if (described := await self._mark_known_holder(holder)) and kind == "schedule":
                schedules.append((holder, described))

        await concurrently(read, listed)
        return schedules

    async def _mark_known_holder(self, holder: ClaimHolder) -> Any:
        """Mark a holder that Temporal has shown. A denial is then an error, even for an unused kind."""
        try:
            return await self._mark_description(holder)
        except DeniedError as error:
            raise DeniedError(
                f"{error} Temporal shows {holder}, which may hold claims, so the login needs "
                "that call whatever `stepstore namespace --unused` says."
            ) from error

    async def _check_last_run(
        self, schedule: ClaimHolder, described: api.DescribeScheduleResponse
    ) -> None:
        """A schedule hands its last run's result to the next, but does not show that result.

        So the claim in it must be read from the run, before Temporal drops that.
        """
        if not described.info.recent_actions:
            return
        last = described.info.recent_actions[-1].start_workflow_result
        if await self.mark_latest(last.workflow_id):
            return
        # A run's result is stored under its own workflow id, which starts with the schedule's.
        prefix = described.schedule.action.start_workflow.workflow_id + "-"
        if await repository.has_unread_result(
            self._database, self._temporal.name, last.workflow_id, prefix
        ):
            self.unread_schedules.append(schedule.name)

    async def _mark_description(self, holder: ClaimHolder) -> Any:
        """Mark a holder that has no history, and return its description if it exists."""
        described = await claim_holders.describe(
            self._temporal, holder.kind, holder.name, holder.run_id
        )
        if described:
            self._seen.add(self._id(holder).int)
            await self._save(holder, [described], ScanPosition())
        return described

    async def _save(
        self, holder: ClaimHolder, messages: list[Message], position: ScanPosition
    ) -> bool:
        try:
            claimed = set().union(*[await self._claims_in(each) for each in messages])
        except ClaimError as error:
            raise ClaimError(f"In {holder}: {error}") from error
        name = self._temporal.name
        return await repository.save_holder(self._database, name, holder, position, claimed)

    def _id(self, holder: ClaimHolder) -> UUID:
        return repository.holder_id(self._temporal.name, holder)
