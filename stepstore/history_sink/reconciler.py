"""Makes a run's rows agree with Temporal's history, from where the last pass stopped."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from stepstore._util.concurrency import Progress, concurrently, silent
from stepstore._util.temporal import Namespace
from stepstore.database import Connection, Database
from stepstore.errors import ErasedError, StepstoreError
from stepstore.history_sink import repository
from stepstore.history_sink.events import Activity, HistorySegment, read_segment, status_of, time_of
from stepstore.history_sink.rebuild import Rebuilder
from stepstore.history_sink.rows import RecordedAttempt, Verdicts
from stepstore.sessions import identity, namespace_repository, run_repository
from stepstore.sessions.records import RunProgress, RunRef, RunState
from stepstore.sessions.registry import SessionRegistry

_CONCURRENCY = 4
_VISIBILITY_LAG = timedelta(minutes=10)
_LOOK_AGAIN = timedelta(days=7)
"""How long an open run without steps goes unread. A worker with the plugin reports a step itself."""


@dataclass
class ReconcileReport:
    """What `store.reconcile` did."""

    runs: int = 0
    """How many runs were read."""
    corrected: int = 0
    """How many steps were added or corrected."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each run that is not up to date could not be read, by run id."""


class Reconciler:
    def __init__(
        self,
        database: Database,
        sessions: SessionRegistry,
        rebuilder: Rebuilder,
        temporal: Namespace,
        record_activities: bool,
    ) -> None:
        self._database = database.with_timeout(60)
        self._sessions = sessions
        self._rebuilder = rebuilder
        self._temporal = temporal
        self._record_activities = record_activities
        self.reopened = 0
        """How many runs it has found to have gone back in time."""

    async def reconcile_all(
        self, *, everything: bool = False, progress: Progress = silent
    ) -> ReconcileReport:
        """Bring every run up to date, including those that no worker has recorded."""
        report, name = ReconcileReport(), self._temporal.name
        await self._temporal.describe()  # A wrong namespace would only look empty.
        started = await self._database.now()
        known = await namespace_repository.get_namespace(self._database, name)
        query = ""
        if known and known.backfilled_at and not everything:
            since = (known.backfilled_at - _VISIBILITY_LAG).isoformat()
            query = f"ExecutionStatus = 'Running' OR CloseTime > '{since}'"
        async for page in self._temporal.runs(query):
            missing, changed = await self._compare(page)
            if not everything:
                missing = await self._worth_reading(missing, page)
            await self.reconcile_each(missing + changed, report, progress)
        done: set[str] = set()
        # A second round takes the runs that those of the first continued as.
        for _ in range(2):
            found = await run_repository.open_runs(self._database, name)
            await self.reconcile_each([r for r in found if r.run_id not in done], report, progress)
            done.update(run.run_id for run in found)
        if not report.failures:
            await namespace_repository.note_backfill(self._database, name, started)
            # The next listing leaves out what has closed by then.
            closed_before = started - 2 * _VISIBILITY_LAG
            await run_repository.expire_stepless_runs(
                self._database, closed_before, started - _LOOK_AGAIN
            )
        return report

    async def _worth_reading(
        self, unknown: Sequence[RunRef], listed: Sequence[WorkflowExecutionInfo]
    ) -> list[RunRef]:
        """Leave out those that had no steps, unless they have closed or opened since."""
        was_closed = await run_repository.stepless_runs(
            self._database, [run.run_id for run in unknown]
        )
        is_closed = {info.execution.run_id: info.HasField("close_time") for info in listed}
        return [run for run in unknown if was_closed.get(run.run_id) != is_closed[run.run_id]]

    async def runs_open_again(self) -> list[RunRef]:
        """The runs that are closed here, but that Temporal lists as open."""
        pages = self._temporal.runs("ExecutionStatus = 'Running'")
        return [run async for page in pages for run in (await self._compare(page))[1]]

    async def _compare(
        self, listed: Sequence[WorkflowExecutionInfo]
    ) -> tuple[list[RunRef], list[RunRef]]:
        """The runs that have no row, and those whose row has an end that Temporal does not list."""
        ends = await run_repository.run_ends(
            self._database, [info.execution.run_id for info in listed]
        )
        missing, changed = [], []
        for info in listed:
            run = RunRef(info.execution.workflow_id, info.execution.run_id, info.type.name)
            if run.run_id not in ends:
                missing.append(run)
            elif ends[run.run_id] and not _ended_at(info, ends[run.run_id]):
                changed.append(run)
        return missing, changed

    async def reconcile_each(
        self, listed: Sequence[RunRef], report: ReconcileReport, progress: Progress = silent
    ) -> set[str]:
        """Returns the ids of the runs that need no further pass."""
        finished = set()

        async def reconcile(run: RunRef) -> None:
            try:
                if await self._database.with_retries(partial(self._pass, run, report), 0):
                    finished.add(run.run_id)
                report.failures.pop(run.run_id, None)
            except ErasedError:
                finished.add(run.run_id)
            except StepstoreError as error:
                report.failures[run.run_id] = str(error)
            report.runs += 1
            progress(f"Read {report.runs:,} runs")

        await concurrently(reconcile, listed, _CONCURRENCY)
        return finished

    async def _pass(self, run: RunRef, report: ReconcileReport) -> bool:
        """Returns whether the run has ended. It starts again whenever the run's row has changed."""
        while True:
            known = await run_repository.get_run(self._database, run.run_id)
            if known and known.due_at is None:
                described = await self._temporal.describe_run(run.workflow_id, run.run_id)
                if not described or _ended_at(described.workflow_execution_info, known.closed_at):
                    return True
                await self._reopen(known)
                continue
            # The last event that was read is read again, to see that it is still the same.
            first = max(1, min(known.resume_event, known.reconciled_event)) if known else 1
            events = await self._temporal.events(run.workflow_id, run.run_id, first)
            if known and events is not None and _went_back(known, events):
                await self._reopen(known)
                continue
            if events is None:
                if not known:
                    return True
                await identity.confirm(self._database, self._temporal)
                segment = HistorySegment(status="unknown", closed_at=await self._database.now())
            elif known and (not events or events[-1].event_id <= known.reconciled_event):
                await run_repository.postpone(self._database, known.id)
                return False
            else:
                segment = read_segment(events)
            if not known:
                if not await self._register(run, segment):
                    closed = segment.closed_at is not None
                    await run_repository.note_stepless_run(self._database, run.run_id, closed)
                    return closed
                known = await run_repository.get_run(self._database, run.run_id)
                if not known or known.passes:
                    continue
            # Stray rows can be from before a restore, which only the whole history shows.
            read_in_part = events and segment.closed_at and first > 1
            if read_in_part and await repository.has_strays(self._database, known, segment.keys):
                await self._reopen(known)
                continue
            verdicts = await self._judge(run, known, segment.activities)
            await self._register_successor(run, known, segment)
            error = None if segment.says_if_failing else known.error
            if segment.failure:
                error = await self._rebuilder.run_error(run, segment.failure, not segment.closed_at)
            if await self._settle(known, segment, verdicts, events or [], error):
                report.corrected += len(verdicts.corrected)
                return segment.closed_at is not None

    async def _reopen(self, known: RunState) -> None:
        """After a restore or a failover, no verdict on the run stands."""

        async def reopen(connection: Connection) -> None:
            if await run_repository.lock_pass(connection, known):
                await run_repository.reopen(connection, known.id)
                await repository.unsettle(connection, known)

        await self._database.transact(reopen)
        self.reopened += 1

    async def _register_successor(
        self, run: RunRef, known: RunState, segment: HistorySegment
    ) -> None:
        """This gives the session an open run even before the next run's first step."""
        if segment.next_run_id and (at := segment.closed_at) and not known.only_loaded:
            successor = RunRef(run.workflow_id, segment.next_run_id, run.workflow_type)
            with suppress(ErasedError):
                name = self._temporal.name
                await self._sessions.enter(name, known.session, successor, begun=at, at=at)

    async def _register(self, run: RunRef, segment: HistorySegment) -> bool:
        """Register a run that no worker has, if it has any step."""
        for activity in segment.activities:
            if step := await self._rebuilder.identify(run, activity, self._record_activities):
                self._sessions.forget()
                with suppress(ErasedError):  # A reset run can go on after its session was pruned.
                    await self._rebuilder.enter(run, step[0], activity.scheduled_at)
                    return True
        return False

    async def _judge(
        self, run: RunRef, known: RunState, activities: Sequence[Activity]
    ) -> Verdicts:
        ended = [activity for activity in activities if activity.status]
        keys = [activity.key for activity in ended]
        recorded = await repository.recorded_attempts(self._database, known, keys)
        verdicts = Verdicts()
        for activity in ended:
            attempts = recorded[activity.key]
            if any(row.is_settled for row in attempts.values()):
                continue
            number = activity.started.attempt if activity.started else max(attempts, default=1)
            own = attempts.get(number)
            if not (_agrees(own, activity) and all(n in attempts for n in range(1, number))):
                all_activities = known.all_activities or self._record_activities
                step = await self._rebuilder.identify(
                    run, activity, all_activities or bool(attempts)
                )
                if step is None or await self._rebuilder.was_removed(run, activity, step[0]):
                    continue
                row = await self._rebuilder.accepted(run, activity, number, *step)
                if own and not activity.started:
                    row.started_at = own.started_at
                verdicts.corrected.append(row)
                verdicts.missing += await self._rebuilder.missing(run, activity, row, attempts)
            cause = status_of(activity.started.last_failure) if activity.started else "timed_out"
            verdicts.accepted[activity.key] = number, cause
        return verdicts

    async def _settle(
        self,
        known: RunState,
        segment: HistorySegment,
        verdicts: Verdicts,
        events: Sequence[HistoryEvent],
        error: str | None,
    ) -> bool:
        """False if another reconciler's pass came between, and this one must start again."""
        pending = [activity.event_id for activity in segment.activities if not activity.status]
        last_event = events[-1].event_id if events else known.reconciled_event
        progress = RunProgress(
            segment.status,
            segment.started_at,
            segment.closed_at,
            last_event,
            time_of(events[-1]) if events else known.reconciled_event_at,
            resume_event=min(pending, default=last_event + 1),
            error=error,
        )

        async def settle(connection: Connection) -> bool:
            if not await run_repository.lock_pass(connection, known):
                return False
            # The whole history shows which rows are from a timeline that a restore has undone.
            # In an open run, such a row may instead be newer than the events that were read.
            if events and events[0].event_id == 1 and segment.closed_at:
                await repository.delete_strays(connection, known, segment.keys)
            await repository.apply_verdicts(connection, known, verdicts, bool(segment.closed_at))
            await run_repository.finish_pass(connection, known.id, progress)
            if segment.closed_at:
                await run_repository.note_questions(connection, known.id)
            return True

        return await self._database.transact(settle)


def _ended_at(info: WorkflowExecutionInfo, moment: datetime | None) -> bool:
    if not (moment and info.HasField("close_time")):
        return False
    # Visibility stores round the time.
    difference = info.close_time.ToDatetime(UTC) - moment
    return abs(difference) < timedelta(milliseconds=2)


def _went_back(known: RunState, events: Sequence[HistoryEvent]) -> bool:
    """Whether the last event that was read is gone, or another one now has its id."""
    times = [time_of(event) for event in events if event.event_id == known.reconciled_event]
    if not times:
        return bool(known.reconciled_event)
    # Revision 0001 did not keep the event's time, so such a run is read afresh, once.
    return bool(known.reconciled_event_at != times[0])


def _agrees(row: RecordedAttempt | None, activity: Activity) -> bool:
    """Whether a worker's row is of the very execution that Temporal accepted, and ended alike."""
    if row is None or activity.started_at is None or activity.inherited_from:
        return False
    status = "completed" if row.status == "interrupted" else row.status
    same_start = abs(row.started_at - activity.started_at) < timedelta(milliseconds=1)
    return bool(same_start and status == activity.status)
