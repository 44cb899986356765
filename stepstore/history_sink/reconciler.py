"""Makes a run's rows agree with Temporal's history, from where the last pass stopped."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.converter import DataConverter

from stepstore.database import Connection, Row
from stepstore.errors import ConfigurationError, ErasedError, StepstoreError
from stepstore.history_sink import rows
from stepstore.history_sink.events import Activity, Stretch, read_stretch, time_of
from stepstore.history_sink.places import RunRef
from stepstore.history_sink.rebuild import Rebuilder, status_of
from stepstore.history_sink.sink import Sink
from stepstore.storage_driver import identity
from stepstore.storage_driver.scopes import exact_name
from stepstore.storage_driver.sealing import CODEC_SETTING
from stepstore.temporal import Namespace
from stepstore.work import Progress, chunks, concurrently, silent

_CONCURRENCY = 4
_VISIBILITY_LAG = timedelta(minutes=10)

_RUN = """
SELECT r.*, s.name, s.exact_name FROM stepstore._run r JOIN stepstore._scope s ON s.id = r.session
WHERE r.id = :run
"""
_RECORDED = """
SELECT key, attempt, status, started_at, pass, rejected FROM stepstore._attempt
WHERE run = :run AND key = ANY (:keys)
"""
_OPEN_RUNS = """
SELECT r.id, r.workflow_type, w.name, w.exact_name
FROM stepstore._run r JOIN stepstore._scope w ON w.id = r.workflow
WHERE r.due_at IS NOT NULL AND w.namespace = :namespace
"""
_CORRECT = f"""
INSERT INTO stepstore._attempt AS old ({rows.COLUMNS}, pass) SELECT {rows.COLUMNS}, :pass
FROM {rows.GIVEN} ON CONFLICT (run, key, attempt) DO UPDATE SET {rows.REPLACE}, pass = :pass
"""
_FILL = f"""
INSERT INTO stepstore._attempt ({rows.COLUMNS}, pass) SELECT {rows.COLUMNS}, :pass
FROM {rows.GIVEN} ON CONFLICT DO NOTHING
"""
# An attempt that did not fail by itself was given up on, and `cause` is why.
_REJECT = """
UPDATE stepstore._attempt a SET rejected = true, pass = :pass,
    status = CASE WHEN a.status = 'failed' THEN 'failed'
        WHEN a.attempt = v.attempt - 1 THEN v.cause ELSE 'timed_out' END
FROM unnest(CAST(:keys AS text[]), CAST(:accepted AS int[]), CAST(:causes AS text[]))
    v (key, attempt, cause)
WHERE a.run = :run AND a.key = v.key AND a.attempt <> v.attempt
"""
# Counting `passes` up settles every row, so those still in doubt move up with it.
_DEFER = """
UPDATE stepstore._attempt SET pass = pass + 1,
    status = CASE WHEN :closed AND status = 'running' THEN 'cancelled' ELSE status END
WHERE run = :run AND pass = :pass AND key <> ALL (:keys)
"""
# Each look is a call to Temporal, so a busy run gets one each time its age has doubled, up to a
# minute apart. Its end prompts the last one.
_ADVANCE = """
UPDATE stepstore._run SET passes = passes + 1, reconciled_at = now(), leased_until = NULL,
    status = :status,
    reconciled_event = :last_event, reconciled_event_at = :last_event_at,
    resume_event = :resume_event, closed_at = :closed_at,
    started_at = coalesce(:started_at, started_at),
    due_at = CASE WHEN :status = 'running' THEN now()
        + least(interval '1 minute', greatest(interval '5 seconds', now() - started_at)) END
WHERE id = :run
"""
# After a restore or a failover, no verdict on the run stands, and its history is read afresh.
_REOPEN = """
WITH reopened AS (
    UPDATE stepstore._run SET passes = passes + 1, status = 'running', closed_at = NULL,
        due_at = now(), reconciled_event = 0, reconciled_event_at = NULL, resume_event = 1
    WHERE id = :run AND passes = :pass RETURNING passes
)
UPDATE stepstore._attempt SET pass = reopened.passes, rejected = false FROM reopened
WHERE run = :run AND kind = 'activity'
"""
_UNACCOUNTED = """
FROM stepstore._attempt a WHERE run = :run AND kind = 'activity' AND pass = :pass
    AND key <> ALL (:scheduled) AND NOT EXISTS (
        SELECT FROM stepstore._attempt settled
        WHERE (settled.run, settled.key) = (a.run, a.key) AND settled.pass < :pass)
"""
"""Unsettled rows of activities other than those `scheduled`."""
# A run that is idle, perhaps waiting for a person, is looked at less and less often.
_POSTPONE = """
UPDATE stepstore._run SET reconciled_at = now(), leased_until = NULL, due_at = now()
    + least(interval '5 minutes', greatest(interval '5 seconds', (now() - reconciled_at) * 2))
WHERE id = :run AND due_at IS NOT NULL
"""


@dataclass
class ReconcileReport:
    runs: int = 0
    """How many runs were read."""
    corrected: int = 0
    """How many steps were added or corrected."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each run that is not up to date could not be read, by run id."""


@dataclass
class _Verdicts:
    accepted: dict[str, tuple[int, str]] = field(default_factory=dict)
    corrected: list[rows.AttemptRow] = field(default_factory=list)
    unrecorded: list[rows.AttemptRow] = field(default_factory=list)


class Reconciler:
    def __init__(
        self, sink: Sink, temporal: Namespace, converter: Callable[[], DataConverter]
    ) -> None:
        self.sink = sink
        self.temporal = temporal
        self._database = sink.blobs.database
        self.reopened = 0
        """How many runs it has found to have gone back in time."""
        self._rebuilder = Rebuilder(sink, temporal.name, converter)

    async def reconcile_all(
        self, *, everything: bool = False, progress: Progress = silent
    ) -> ReconcileReport:
        """Bring every run up to date, including those that no worker has recorded."""
        report = ReconcileReport()
        name = {"namespace": self.temporal.name}
        await self.temporal.describe()  # A wrong namespace would only look empty.
        blobs = self.sink.blobs
        if blobs.converters.codec(self.temporal.name) and (
            await blobs.scopes.has_codec(self.temporal.name) is False
        ):
            # Writing would mark the namespace as having one, and lock its workers out.
            raise ConfigurationError(
                f"The workers of namespace {self.temporal.name!r} have no payload codec, but this "
                f"process has. Take it out of {CODEC_SETTING}, or give it to the workers first."
            )
        started = await self._database.one(
            "SELECT now(), (SELECT backfilled_at FROM stepstore._namespace WHERE name = :namespace)",
            name,
        )
        query = ""
        if started["backfilled_at"] and not everything:
            since = (started["backfilled_at"] - _VISIBILITY_LAG).isoformat()
            query = f"ExecutionStatus = 'Running' OR CloseTime > '{since}'"
        async for page in self.temporal.runs(query):
            missing, changed = await self._compare(page)
            await self.reconcile_each(missing + changed, report, progress)
        done: set[str] = set()
        # A second round takes the runs that those of the first continued as.
        for _ in range(2):
            runs = [run_ref(row) for row in await self._database.fetch(_OPEN_RUNS, name, 60)]
            await self.reconcile_each([r for r in runs if r.run_id not in done], report, progress)
            done.update(run.run_id for run in runs)
        if not report.failures:
            await self._database.fetch(
                "UPDATE stepstore._namespace SET backfilled_at = :now WHERE name = :namespace",
                {**name, "now": started["now"]},
            )
        return report

    async def runs_open_again(self) -> list[RunRef]:
        """The runs that are closed here, but that Temporal lists as open."""
        pages = self.temporal.runs("ExecutionStatus = 'Running'")
        return [run async for page in pages for run in (await self._compare(page))[1]]

    async def _compare(
        self, listed: Sequence[WorkflowExecutionInfo]
    ) -> tuple[list[RunRef], list[RunRef]]:
        """The runs that have no row, and those whose row has an end that Temporal does not list."""
        found = await self._database.fetch(
            "SELECT id, closed_at FROM stepstore._run WHERE id = ANY (:ids)",
            {"ids": [info.execution.run_id for info in listed]},
        )
        ends = {str(row["id"]): row["closed_at"] for row in found}
        missing, changed = [], []
        for info in listed:
            run = RunRef(info.execution.workflow_id, info.execution.run_id, info.type.name)
            if run.run_id not in ends:
                missing.append(run)
            elif ends[run.run_id] and not _ended_at(info, ends[run.run_id]):
                changed.append(run)
        return missing, changed

    async def reconcile_each(
        self, runs: Sequence[RunRef], report: ReconcileReport, progress: Progress = silent
    ) -> set[str]:
        """Returns the ids of the runs that need no further pass."""
        finished = set()

        async def reconcile(run: RunRef) -> None:
            try:
                if await self.sink.blobs.persist(partial(self._pass, run, report), 0):
                    finished.add(run.run_id)
                report.failures.pop(run.run_id, None)
            except ErasedError:
                finished.add(run.run_id)
            except StepstoreError as error:
                report.failures[run.run_id] = str(error)
            report.runs += 1
            progress(f"Read {report.runs:,} runs")

        await concurrently(reconcile, runs, _CONCURRENCY)
        return finished

    async def _pass(self, run: RunRef, report: ReconcileReport) -> bool:
        while True:
            known = await self._database.one(_RUN, {"run": run.run_id})
            if known and known["due_at"] is None:
                described = await self.temporal.describe_run(run.workflow_id, run.run_id)
                if not described or _ended_at(
                    described.workflow_execution_info, known["closed_at"]
                ):
                    return True
                await self._reopen(known)
                continue
            # The last event that was read is read again, to see that it is still the same.
            first = max(1, min(known["resume_event"], known["reconciled_event"])) if known else 1
            events = await self.temporal.events(run.workflow_id, run.run_id, first)
            if known and events is not None and _went_back(known, events):
                await self._reopen(known)
                continue
            if events is None:
                if not known:
                    return True
                await identity.confirm(self._database, self.temporal)
                now = (await self._database.one("SELECT now()"))[0]
                stretch = Stretch(status="unknown", closed_at=now)
            elif known and (not events or events[-1].event_id <= known["reconciled_event"]):
                await self._database.fetch(_POSTPONE, {"run": run.run_id})
                return False
            else:
                stretch = read_stretch(events)
            if not known:
                if not await self._register(run, stretch):
                    return stretch.closed_at is not None
                known = await self._database.one(_RUN, {"run": run.run_id})
                if not known or known["passes"]:
                    continue

            if (
                events
                and stretch.closed_at
                and first > 1
                and await self._has_strays(known, stretch)
            ):
                await self._reopen(known)
                continue
            verdicts = await self._judge(run, known, stretch.activities)
            if stretch.next_run_id and stretch.closed_at and not known["only_loaded"]:
                # So that the session has an open run even before the next one's first step.
                with suppress(ErasedError):
                    await self.sink.places.enter(
                        self.temporal.name,
                        exact_name(known),
                        RunRef(run.workflow_id, stretch.next_run_id, run.workflow_type),
                        begun=stretch.closed_at,
                        at=stretch.closed_at,
                    )
            if await self._settle(known, stretch, verdicts, events or []):
                report.corrected += len(verdicts.corrected)
                return stretch.closed_at is not None

    async def _reopen(self, known: Row) -> None:
        await self._database.fetch(_REOPEN, {"run": known["id"], "pass": known["passes"]}, 60)
        self.reopened += 1

    async def _has_strays(self, known: Row, stretch: Stretch) -> bool:
        """Such rows can be from a lost timeline, which only the whole history shows."""
        scheduled = [activity.key for activity in stretch.activities]
        params = {"run": known["id"], "pass": known["passes"], "scheduled": scheduled}
        return bool(await self._database.fetch(f"SELECT {_UNACCOUNTED} LIMIT 1", params))

    async def _register(self, run: RunRef, stretch: Stretch) -> bool:
        """Register a run that no worker has, if it has any step."""
        for activity in stretch.activities:
            if step := await self._rebuilder.identify(run, activity, self.sink.record_activities):
                self.sink.places.forget()
                with suppress(ErasedError):  # A reset run can go on after its session was pruned.
                    await self._rebuilder.enter(run, step[0], activity.scheduled_at)
                    return True
        return False

    async def _judge(self, run: RunRef, known: Row, activities: Sequence[Activity]) -> _Verdicts:
        ended = [activity for activity in activities if activity.status]
        recorded: dict[str, dict[int, Row]] = defaultdict(dict)
        keys = [activity.key for activity in ended]
        for row in await self._database.fetch(_RECORDED, {"run": run.run_id, "keys": keys}):
            recorded[row["key"]][row["attempt"]] = row
        verdicts = _Verdicts()
        for activity in ended:
            attempts = recorded[activity.key]
            if any(row["pass"] < known["passes"] for row in attempts.values()):
                continue
            number = activity.started.attempt if activity.started else max(attempts, default=1)
            own = attempts.get(number)
            if not (_agrees(own, activity) and all(n in attempts for n in range(1, number))):
                all_activities = known["all_activities"] or self.sink.record_activities
                step = await self._rebuilder.identify(
                    run, activity, all_activities or bool(attempts)
                )
                if step is None or await self._rebuilder.was_removed(run, activity, step[0]):
                    continue
                row = await self._rebuilder.accepted(run, activity, number, *step)
                if own and not activity.started:
                    row.started_at = own["started_at"]
                verdicts.corrected.append(row)
                verdicts.unrecorded += await self._rebuilder.unrecorded(
                    run, activity, row, attempts
                )
            cause = status_of(activity.started.last_failure) if activity.started else "timed_out"
            verdicts.accepted[activity.key] = number, cause
        return verdicts

    async def _settle(
        self, known: Row, stretch: Stretch, verdicts: _Verdicts, events: Sequence[HistoryEvent]
    ) -> bool:
        """False if another reconciler's pass came between, and this one must start again."""
        pending = [activity.event_id for activity in stretch.activities if not activity.status]
        last_event = events[-1].event_id if events else known["reconciled_event"]
        params = {
            "scheduled": [activity.key for activity in stretch.activities],
            "last_event_at": time_of(events[-1]) if events else known["reconciled_event_at"],
            "run": known["id"],
            "pass": known["passes"],
            "keys": list(verdicts.accepted),
            "accepted": [number for number, _ in verdicts.accepted.values()],
            "causes": [cause for _, cause in verdicts.accepted.values()],
            "closed": stretch.closed_at is not None,
            "status": stretch.status,
            "started_at": stretch.started_at,
            "closed_at": stretch.closed_at,
            "last_event": last_event,
            "resume_event": min(pending, default=last_event + 1),
        }

        async def settle(connection: Connection) -> bool:
            if not await connection.fetch(
                "SELECT FROM stepstore._run WHERE id = :run AND passes = :pass FOR NO KEY UPDATE",
                params,
            ):
                return False
            for statement, made in ((_CORRECT, verdicts.corrected), (_FILL, verdicts.unrecorded)):
                for batch in chunks(made, 200):
                    await connection.fetch(statement, {**params, "attempts": rows.as_json(batch)})
            # The whole history shows which rows are from a timeline that a restore has undone.
            # In an open run, such a row may instead be newer than the events that were read.
            if events and events[0].event_id == 1 and stretch.closed_at:
                await connection.fetch(f"DELETE {_UNACCOUNTED}", params)
            for statement in (_REJECT, _DEFER, _ADVANCE):
                await connection.fetch(statement, params)
            return True

        return await self._database.transact(settle, 60)


def run_ref(row: Row) -> RunRef:
    return RunRef(exact_name(row), str(row["id"]), row["workflow_type"])


def _ended_at(info: WorkflowExecutionInfo, moment: datetime) -> bool:
    # Visibility stores round the time.
    difference = info.close_time.ToDatetime(UTC) - moment
    return info.HasField("close_time") and abs(difference) < timedelta(milliseconds=2)


def _went_back(known: Row, events: Sequence[HistoryEvent]) -> bool:
    """Whether the last event that was read is gone, or another one now has its id."""
    times = [time_of(event) for event in events if event.event_id == known["reconciled_event"]]
    if not times:
        return bool(known["reconciled_event"])
    # Revision 0001 did not keep the event's time, so such a run is read afresh, once.
    return bool(known["reconciled_event_at"] != times[0])


def _agrees(row: Row | None, activity: Activity) -> bool:
    """Whether a worker's row is of the very execution that Temporal accepted, and ended alike."""
    if row is None or activity.started_at is None or activity.inherited_from:
        return False
    status = "completed" if row["status"] == "interrupted" else row["status"]
    same_start = abs(row["started_at"] - activity.started_at) < timedelta(milliseconds=1)
    return bool(same_start and status == activity.status)
