"""Keeps the table of claims that Temporal holds up to date."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

import temporalio.api.workflowservice.v1 as api
from google.protobuf.message import Message
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import History

from stepstore.database import Row
from stepstore.errors import ClaimError
from stepstore.history_sink.events import read_stretch
from stepstore.retention.job import NIL, Job
from stepstore.retention.scan import claims_in
from stepstore.temporal import Namespace, attributes
from stepstore.text import escape_id, name_digest, sql_safe
from stepstore.work import concurrently

# Temporal's default limit. A far longer name, repeated in NOT_FOUND, breaks the gRPC stream.
_LONGEST_WORKFLOW_ID = 1000

_SAVE = """
WITH saved AS (
    INSERT INTO stepstore._holder AS old
        (id, namespace, kind, name_digest, name, run_id, schedule, status, closed_at, read_event)
    VALUES (:id, :namespace, :kind, :name_digest,
        CASE WHEN cardinality(CAST(:blobs AS uuid[])) > 0 THEN CAST(:name AS bytea) END,
        :run_id, :schedule, :status, :closed_at, :read_event)
    ON CONFLICT (id) DO UPDATE SET name = coalesce(old.name, excluded.name),
        schedule = coalesce(old.schedule, excluded.schedule), status = excluded.status,
        closed_at = excluded.closed_at, read_event = excluded.read_event
    RETURNING id, xmax = 0 AS is_new
), replaced AS (
    DELETE FROM stepstore._mark WHERE holder = :id AND :kind <> 'run' AND blob <> ALL (:blobs)
), added AS (
    INSERT INTO stepstore._mark SELECT :id, unnest(:blobs) ON CONFLICT DO NOTHING
)
SELECT is_new FROM saved
"""
# A schedule hands its last result and last failure to its next run, and shows neither.
_FORGET = """
DELETE FROM stepstore._holder gone WHERE id = :id AND NOT (
    gone.closed_at IS NOT NULL
    AND EXISTS (SELECT FROM stepstore._holder WHERE id = gone.schedule)
    AND NOT EXISTS (
        SELECT FROM stepstore._holder later WHERE later.schedule = gone.schedule
            AND later.status = gone.status AND later.closed_at > gone.closed_at
    )
)
"""


@dataclass(frozen=True, slots=True)
class Holder:
    kind: str
    name: str
    run_id: str = ""

    def __str__(self) -> str:
        if self.kind == "run":
            return f"workflow {escape_id(self.name)} (run {self.run_id})"
        return f"{self.kind} {escape_id(self.name)}"

    @classmethod
    def from_row(cls, row: Row) -> "Holder":
        return cls(row["kind"], row["name"].decode(), row["run_id"])


class Marker:
    """One look at one namespace."""

    def __init__(self, job: Job, temporal: Namespace) -> None:
        self.temporal = temporal
        self.histories_read = 0
        self.unread_schedules: list[str] = []
        """Schedules whose last run Temporal dropped before its result was read."""
        self._job = job
        self._seen: set[int] = set()

    async def mark_everything(self) -> None:
        schedules = await self._mark_schedules()
        await self._mark_standalone()
        async for page in self.temporal.runs():
            await self.mark_runs(
                Holder("run", info.execution.workflow_id, info.execution.run_id) for info in page
            )
            self._job.progress(f"Marking {self.temporal.name}: {len(self._seen):,} runs")
        for schedule in schedules:
            await self._check_last_run(*schedule)
        # Schedules first, so that a deleted one no longer keeps the marks of its last run.
        for runs in (False, True):
            async for rows in self._job.pages(
                "SELECT * FROM stepstore._holder WHERE id > :after AND namespace = :namespace "
                "AND (kind = 'run') = :runs ORDER BY id LIMIT 2000",
                NIL,
                namespace=self.temporal.name,
                runs=runs,
            ):
                await concurrently(self.recheck, (r for r in rows if r["id"].int not in self._seen))

    async def mark_runs(self, runs: Iterable[Holder]) -> None:
        """Read what is new in these runs, and in the runs that they lead to."""
        pending = list(runs)

        async def read(item: tuple[Holder, int]) -> None:
            pending.extend(await self._read_run(*item))

        while pending:
            fresh = {key: run for run in pending if (key := self._id(run)).int not in self._seen}
            pending.clear()
            self._seen.update(key.int for key in fresh)
            read_to = dict.fromkeys(fresh, 0)
            for row in await self._job.fetch(
                "SELECT id, closed_at, read_event FROM stepstore._holder WHERE id = ANY (:ids)",
                ids=list(fresh),
            ):
                read_to[row["id"]] = row["read_event"]
                if row["closed_at"] and row["read_event"]:
                    del fresh[row["id"]]
            await concurrently(read, [(run, read_to[key]) for key, run in fresh.items()])

    async def mark_latest(self, workflow_id: str) -> bool:
        """Read a workflow's latest run, which visibility may not list yet. True if it is open."""
        if not 0 < len(workflow_id.encode()) <= _LONGEST_WORKFLOW_ID:
            return False
        described = await self.temporal.describe_run(workflow_id)
        if not described:
            return False
        info = described.workflow_execution_info
        await self.mark_runs([Holder("run", workflow_id, info.execution.run_id)])
        return not info.HasField("close_time")

    async def recheck(self, row: Row) -> None:
        """Drop a holder's marks if Temporal says that it is gone."""
        if row["name"] is not None:
            holder = Holder.from_row(row)
            if holder.kind != "run":
                if await self._read_described(holder):
                    return
            elif await self.temporal.describe_run(holder.name, holder.run_id):
                await self.mark_runs([holder])
                return
        await self._job.fetch(_FORGET, id=row["id"])

    async def forget(self, holder: Holder) -> None:
        """For a holder that Temporal has just said is gone."""
        await self._job.fetch(_FORGET, id=self._id(holder))

    async def _read_run(self, run: Holder, read_to: int) -> list[Holder]:
        # Described first: details that leave the description meanwhile turn up in the history.
        described = await self.temporal.describe_run(run.name, run.run_id)
        events = described and await self.temporal.events(run.name, run.run_id, read_to + 1)
        if described is None or events is None:
            self._seen.discard(self._id(run).int)
            return []
        self.histories_read += bool(events)
        stretch = read_stretch(events)
        fields = described.workflow_execution_info.search_attributes.indexed_fields
        schedule = None
        if "TemporalScheduledById" in fields:
            name = json.loads(fields["TemporalScheduledById"].data)
            schedule = self._id(Holder("schedule", name))
        is_new = await self._save(
            run,
            [described, History(events=events)],
            schedule=schedule,
            status=stretch.status,
            closed_at=stretch.closed_at,
            read_event=events[-1].event_id if events else read_to,
        )
        if is_new and read_to:  # Another job forgot it meanwhile, and the earlier marks with it.
            await self._job.fetch("DELETE FROM stepstore._holder WHERE id = :id", id=self._id(run))
            return await self._read_run(run, 0)
        followers = [Holder("run", run.name, stretch.next_run_id)] if stretch.next_run_id else []
        for event in events:
            if event.event_type == EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED:
                child = attributes(event).workflow_execution
                followers.append(Holder("run", child.workflow_id, child.run_id))
        return followers

    async def _mark_schedules(self) -> list[tuple[Holder, api.DescribeScheduleResponse]]:
        found = []
        request = api.ListSchedulesRequest(namespace=self.temporal.name)
        async for page in self.temporal.pages(self.temporal.service.list_schedules, request):
            for entry in page.schedules:
                holder = Holder("schedule", entry.schedule_id)
                if described := await self._read_described(holder):
                    found.append((holder, described))
        return found

    async def _check_last_run(
        self, schedule: Holder, described: api.DescribeScheduleResponse
    ) -> None:
        if not described.info.recent_actions:
            return
        last = described.info.recent_actions[-1].start_workflow_result
        if await self.mark_latest(last.workflow_id):
            return
        # A run's result is stored under its own workflow id, which starts with the schedule's.
        if await self._job.fetch(
            """
            SELECT WHERE NOT EXISTS (
                SELECT FROM stepstore._holder WHERE name_digest = :last
                    AND closed_at IS NOT NULL AND status <> 'continued_as_new'
            ) AND EXISTS (
                SELECT FROM stepstore._scope s JOIN stepstore._blob b ON b.scope = s.id
                WHERE s.namespace = :namespace AND starts_with(s.name, :prefix)
            )
            """,
            last=name_digest(self.temporal.name, last.workflow_id),
            namespace=self.temporal.name,
            prefix=sql_safe(described.schedule.action.start_workflow.workflow_id + "-"),
        ):
            self.unread_schedules.append(schedule.name)

    async def _mark_standalone(self) -> None:
        service, namespace = self.temporal.service, self.temporal.name
        activities = api.ListActivityExecutionsRequest(namespace=namespace)
        async for page in self.temporal.pages(service.list_activity_executions, activities):
            found = [Holder("activity", each.activity_id, each.run_id) for each in page.executions]
            await concurrently(self._read_described, found)
        operations = api.ListNexusOperationExecutionsRequest(namespace=namespace)
        async for page in self.temporal.pages(service.list_nexus_operation_executions, operations):
            found = [
                Holder("operation", each.operation_id, each.run_id) for each in page.operations
            ]
            await concurrently(self._read_described, found)

    async def _read_described(self, holder: Holder) -> Any:
        """Mark a holder that has no history, and return its description if it exists."""
        service, namespace = self.temporal.service, self.temporal.name
        whole: Any = {"run_id": holder.run_id, "include_input": True, "include_outcome": True}
        method: Any
        request: Message
        if holder.kind == "schedule":
            method = service.describe_schedule
            request = api.DescribeScheduleRequest(namespace=namespace, schedule_id=holder.name)
        elif holder.kind == "activity":
            method = service.describe_activity_execution
            request = api.DescribeActivityExecutionRequest(
                namespace=namespace,
                activity_id=holder.name,
                include_heartbeat_details=True,
                include_last_failure=True,
                **whole,
            )
        else:
            method = service.describe_nexus_operation_execution
            request = api.DescribeNexusOperationExecutionRequest(
                namespace=namespace, operation_id=holder.name, **whole
            )
        described = await self.temporal.call(method, request)
        if described:
            self._seen.add(self._id(holder).int)
            await self._save(holder, [described])
        return described

    async def _save(
        self,
        holder: Holder,
        messages: list[Message],
        *,
        schedule: UUID | None = None,
        status: str = "running",
        closed_at: datetime | None = None,
        read_event: int = 0,
    ) -> bool:
        blobs, namespace = self._job.blobs, self.temporal.name
        store_id, codec = await blobs.bodies.store_id(), blobs.converters.codec(namespace)
        try:
            claimed = set().union(*[await claims_in(each, store_id, codec) for each in messages])
        except ClaimError as error:
            raise ClaimError(f"In {holder}: {error}") from error
        (saved,) = await self._job.fetch(
            _SAVE,
            id=self._id(holder),
            namespace=namespace,
            kind=holder.kind,
            name_digest=name_digest(namespace, holder.name),
            name=holder.name.encode(),
            run_id=holder.run_id,
            schedule=schedule,
            status=status,
            closed_at=closed_at,
            read_event=read_event,
            blobs=list(claimed),
        )
        return bool(saved["is_new"])

    def _id(self, holder: Holder) -> UUID:
        return name_digest(self.temporal.name, holder.kind, holder.name, holder.run_id)
