"""Keeps the table of claims that Temporal holds up to date."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import temporalio.api.workflowservice.v1 as api
from google.protobuf.message import Message
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import History, HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from stepstore.database import Row
from stepstore.errors import ClaimError
from stepstore.history_sink.events import read_stretch
from stepstore.retention import holders
from stepstore.retention.job import NIL, Job
from stepstore.retention.scan import claims_in
from stepstore.temporal import DeniedError, Namespace, attributes
from stepstore.text import escape_id, name_digest, sql_safe
from stepstore.work import concurrently

# Temporal's default limit. A far longer name, repeated in NOT_FOUND, breaks the gRPC stream.
_LONGEST_WORKFLOW_ID = 1000

_SAVE = """
WITH saved AS (
    INSERT INTO stepstore._holder AS old
        (id, namespace, kind, name_digest, name, run_id, schedule, status, closed_at, read_event,
        read_event_stamp)
    VALUES (:id, :namespace, :kind, :name_digest,
        CASE WHEN cardinality(CAST(:blobs AS uuid[])) > 0 THEN CAST(:name AS bytea) END,
        :run_id, :schedule, :status, :closed_at, :read_event, :stamp)
    ON CONFLICT (id) DO UPDATE SET name = coalesce(old.name, excluded.name),
        schedule = coalesce(old.schedule, excluded.schedule), status = excluded.status,
        closed_at = excluded.closed_at, read_event = excluded.read_event,
        read_event_stamp = excluded.read_event_stamp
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


def _stamp(event: HistoryEvent) -> str:
    """After a restore or a failover, another event can have this one's id, but not its stamp."""
    return f"{event.version}/{event.task_id}/{event.event_time.ToNanoseconds()}"


def _ends_as_read(read: Row, info: WorkflowExecutionInfo | None) -> bool:
    """Whether a run was read to its end, and Temporal still shows that very end."""
    if not (read and read["closed_at"] and info and info.HasField("close_time")):
        return False
    # A visibility store may keep only milliseconds.
    same_time = abs(info.close_time.ToDatetime(UTC) - read["closed_at"]) < timedelta(milliseconds=1)
    return bool(same_time and info.history_length == read["read_event"])


class Marker:
    """One look at one namespace."""

    def __init__(
        self, job: Job, temporal: Namespace, unused: Collection[str] = (), lags: bool = False
    ) -> None:
        """Temporal may deny the `unused` kinds of holder. If it `lags`, no mark is dropped."""
        self.temporal = temporal
        self.histories_read = 0
        self.unread_schedules: list[str] = []
        """Schedules whose last run Temporal dropped before its result was read."""
        self._job = job
        self._unused = unused
        self._lags = lags
        self._unlisted: set[str] = set()
        self._seen: set[int] = set()

    async def mark_everything(self) -> None:
        schedules = await self._mark_listed("schedule")
        for kind in ("activity", "operation"):
            await self._mark_listed(kind)
        async for page in self.temporal.runs():
            await self._mark_runs(
                {Holder("run", i.execution.workflow_id, i.execution.run_id): i for i in page}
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
        await self._mark_runs(dict.fromkeys(runs))

    async def _mark_runs(self, shown: Mapping[Holder, WorkflowExecutionInfo | None]) -> None:
        pending = list(shown)

        async def read(item: tuple[Holder, Row]) -> None:
            pending.extend(await self._read_run(*item))

        while pending:
            fresh = {key: run for run in pending if (key := self._id(run)).int not in self._seen}
            pending.clear()
            self._seen.update(key.int for key in fresh)
            known = await self._read_so_far(list(fresh))
            runs = [(run, known.get(key)) for key, run in fresh.items()]
            await concurrently(
                read, [(r, k) for r, k in runs if not _ends_as_read(k, shown.get(r))]
            )

    async def _read_so_far(self, ids: list[UUID]) -> dict[UUID, Row]:
        rows = await self._job.fetch(
            "SELECT id, closed_at, read_event, read_event_stamp FROM stepstore._holder "
            "WHERE id = ANY (:ids)",
            ids=ids,
        )
        return {row["id"]: row for row in rows}

    async def mark_latest(self, workflow_id: str) -> bool:
        """Read a workflow's latest run, which visibility may not list yet. True if it is open."""
        if not 0 < len(workflow_id.encode()) <= _LONGEST_WORKFLOW_ID:
            return False
        described = await self.temporal.describe_run(workflow_id)
        if not described:
            return False
        info = described.workflow_execution_info
        run = Holder("run", workflow_id, info.execution.run_id)
        # After a restore, visibility can go on showing an end that the run no longer has.
        for key, read in (await self._read_so_far([self._id(run)])).items():
            if read["closed_at"] and not _ends_as_read(read, info):
                self._seen.discard(key.int)
        await self._mark_runs({run: info})
        return not info.HasField("close_time")

    async def recheck(self, row: Row) -> None:
        """Drop a holder's marks if Temporal says that it is gone."""
        if row["name"] is None:
            if row["kind"] in self._unlisted:
                return
        elif (holder := Holder.from_row(row)).kind != "run":
            try:
                if await self._read_described(holder):
                    return
            except DeniedError:
                if holder.kind in self._unused:
                    return  # It may still exist, so its claims are kept.
                raise
        elif await self.temporal.describe_run(holder.name, holder.run_id):
            await self.mark_runs([holder])
            return
        if not self._lags:
            await self._job.fetch(_FORGET, id=row["id"])

    async def forget(self, holder: Holder) -> None:
        """For a holder that Temporal has just said is gone."""
        await self._job.fetch(_FORGET, id=self._id(holder))

    async def _read_run(self, run: Holder, read: Row) -> list[Holder]:
        # Described first: details that leave the description meanwhile turn up in the history.
        described = await self.temporal.describe_run(run.name, run.run_id)
        if described and _ends_as_read(read, described.workflow_execution_info):
            return []
        read_to = read["read_event"] if read else 0
        events = described and await self.temporal.events(run.name, run.run_id, max(read_to, 1))
        if described is None or events is None:
            self._seen.discard(self._id(run).int)
            return []
        if read_to and not (events and _stamp(events[0]) == read["read_event_stamp"]):
            # The history went back in time. Its earlier marks stay, since it may yet return.
            return await self._read_run(run, None)
        self.histories_read += events[-1].event_id > read_to
        stretch = read_stretch(events)
        fields = described.workflow_execution_info.search_attributes.indexed_fields
        schedule = None
        if "TemporalScheduledById" in fields:
            starter = Holder("schedule", json.loads(fields["TemporalScheduledById"].data))
            schedule = self._id(starter)
            if "schedule" in self._unlisted and schedule.int not in self._seen:
                await self._read_visible(starter)
        is_new = await self._save(
            run,
            [described, History(events=events)],
            schedule=schedule,
            status=stretch.status,
            closed_at=stretch.closed_at,
            last_event=events[-1],
        )
        if is_new and read_to:  # Another job forgot it meanwhile, and the earlier marks with it.
            await self._job.fetch("DELETE FROM stepstore._holder WHERE id = :id", id=self._id(run))
            return await self._read_run(run, None)
        followers = [Holder("run", run.name, stretch.next_run_id)] if stretch.next_run_id else []
        for event in events:
            if event.event_type == EventType.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED:
                child = attributes(event).workflow_execution
                followers.append(Holder("run", child.workflow_id, child.run_id))
        return followers

    async def _mark_listed(self, kind: str) -> list[tuple[Holder, Any]]:
        """Mark every holder of a kind that has no history. Returns the schedules' descriptions."""
        listed: list[Holder] = []
        try:
            async for page in holders.listed(self.temporal, kind):
                listed += [Holder(kind, *entry) for entry in page]
        except DeniedError as error:
            if kind not in self._unused:
                raise holders.denial(self.temporal, kind, error) from error
            self._unlisted.add(kind)
        schedules = []

        async def read(holder: Holder) -> None:
            if (described := await self._read_visible(holder)) and kind == "schedule":
                schedules.append((holder, described))

        await concurrently(read, listed)
        return schedules

    async def _read_visible(self, holder: Holder) -> Any:
        try:
            return await self._read_described(holder)
        except DeniedError as error:
            raise DeniedError(
                f"{error} Temporal shows {holder}, which may hold claims, so the login needs "
                "that call whatever `stepstore namespace --unused` says."
            ) from error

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

    async def _read_described(self, holder: Holder) -> Any:
        """Mark a holder that has no history, and return its description if it exists."""
        described = await holders.describe(self.temporal, holder.kind, holder.name, holder.run_id)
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
        last_event: HistoryEvent | None = None,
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
            read_event=last_event.event_id if last_event else 0,
            stamp=last_event and _stamp(last_event),
            blobs=list(claimed),
        )
        return bool(saved["is_new"])

    def _id(self, holder: Holder) -> UUID:
        return name_digest(self.temporal.name, holder.kind, holder.name, holder.run_id)
