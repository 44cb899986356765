"""Runs reconcile, prune and gc as a Temporal Schedule."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception

with workflow.unsafe.imports_passed_through():
    from temporalio import client as temporal
    from temporalio.service import RPCError, RPCStatusCode
    from temporalio.worker import Worker

    from stepstore._util.concurrency import Progress
    from stepstore._util.settings import MAINTENANCE
    from stepstore._util.temporal import Namespace
    from stepstore._util.text import first_line
    from stepstore._util.times import parse_duration
    from stepstore.errors import ConfigurationError, NotFoundError, StepstoreError, UnavailableError
    from stepstore.retention.lease import BusyError
    from stepstore.retention.prune import PrunePlan, PrunePolicy, UnknownNamespaceError

if TYPE_CHECKING:
    from stepstore.store import Stepstore

T = TypeVar("T")

_HEARTBEAT_SECONDS = 5
# Long enough in all to outlast the lease of a sweep whose worker was killed.
_RETRIES = RetryPolicy(maximum_interval=timedelta(minutes=1), maximum_attempts=10)


@dataclass(frozen=True)
class Chores:
    grace: str = "24h"
    prune_older_than: str | None = None
    """Without this, nothing is pruned."""
    graph: str | None = None
    keep_checkpoints: int | None = None
    content_only: bool = False
    include_waiting: bool = False

    def check(self) -> None:
        parse_duration(self.grace)
        if self.prune_older_than is not None:
            age = parse_duration(self.prune_older_than)
            PrunePolicy(age, None, self.graph, self.keep_checkpoints, self.content_only)
        elif self != Chores(self.grace):
            raise ConfigurationError("A prune policy needs an age. Add --prune-older-than.")


@workflow.defn(name=MAINTENANCE)
class Maintenance:
    @workflow.run
    async def run(self, chores: Chores) -> dict[str, Any]:
        reports, failures = {}, []
        for job in ("reconcile", "prune", "gc"):
            if job == "prune" and chores.prune_older_than is None:
                continue
            try:
                reports[job] = await workflow.execute_activity(
                    f"{MAINTENANCE}-{job}",
                    chores,
                    start_to_close_timeout=timedelta(days=1),
                    heartbeat_timeout=timedelta(seconds=6 * _HEARTBEAT_SECONDS),
                    retry_policy=_RETRIES,
                )
            except ActivityError as error:
                if is_cancelled_exception(error):
                    raise
                # Each job is safe without the one before it, so one fault does not stop them all.
                failures.append(f"{job}: {error.cause or error}")
        if failures:
            raise ApplicationError(" ".join(failures), reports, non_retryable=True)
        return reports


class _Activities:
    """Each job commits in batches and keeps its place in Postgres, so any worker can resume it.
    Reports hold only counts: Temporal would keep a session's id after its erasure."""

    def __init__(self, store: "Stepstore", client: temporal.Client) -> None:
        self._store = store
        self._client = client

    @activity.defn(name=f"{MAINTENANCE}-reconcile")
    async def reconcile(self, chores: Chores) -> dict[str, Any]:
        report = await _attempt(lambda told: self._store.reconcile(self._client, progress=told))
        return _complete(asdict(report), "runs could not be read")

    @activity.defn(name=f"{MAINTENANCE}-prune")
    async def prune(self, chores: Chores) -> dict[str, Any]:
        async def prune(told: Progress) -> PrunePlan:
            try:
                return await self._store.prune(
                    older_than=str(chores.prune_older_than),
                    namespace=self._client.namespace,
                    graph=chores.graph,
                    keep_checkpoints=chores.keep_checkpoints,
                    content_only=chores.content_only,
                    include_waiting=chores.include_waiting,
                    apply=True,
                    progress=told,
                )
            except UnknownNamespaceError:  # It is no typo, since this job runs in it.
                return PrunePlan(applied=True)

        plan = await _attempt(prune)
        report = {name: value for name, value in asdict(plan).items() if name != "examples"}
        if plan.kept_unreadable:
            message = "Sessions with a damaged checkpoint were kept. Run `stepstore verify --deep`."
            raise ApplicationError(message, report, non_retryable=True)
        return report

    @activity.defn(name=f"{MAINTENANCE}-gc")
    async def gc(self, chores: Chores) -> dict[str, Any]:
        plan = await _attempt(
            lambda told: self._store.gc(self._client, grace=chores.grace, apply=True, progress=told)
        )
        return _complete(asdict(plan), "objects or blobs could not be deleted")


def _complete(report: dict[str, Any], problem: str) -> dict[str, Any]:
    if failures := report.pop("failures"):
        what, why = next(iter(failures.items()))
        message = f"{len(failures):,} {problem}, such as {what}: {why}"
        raise ApplicationError(message, report, non_retryable=True)
    return report


async def _attempt(job: Callable[[Progress], Awaitable[T]]) -> T:
    """Run a job under heartbeats. They follow a clock, since one statement can take minutes."""
    latest = "Starting"

    def progress(message: str) -> None:
        nonlocal latest
        latest = message

    async def beat() -> None:
        while True:
            activity.heartbeat(latest)
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    beating = asyncio.create_task(beat())
    try:
        return await job(progress)
    except StepstoreError as error:
        passing = isinstance(error, BusyError | UnavailableError) or isinstance(
            error.__cause__, UnavailableError
        )
        raise ApplicationError(
            str(error), type=type(error).__name__, non_retryable=not passing
        ) from None
    finally:
        beating.cancel()


def maintenance_worker(
    store: "Stepstore", client: temporal.Client, *, task_queue: str = MAINTENANCE
) -> Worker:
    """A worker for the schedule. Any number may run: a lease in Postgres keeps sweeps apart."""
    jobs = _Activities(store, client)
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[Maintenance],
        activities=[jobs.reconcile, jobs.prune, jobs.gc],
    )


async def set_schedule(
    client: temporal.Client,
    chores: Chores | None = None,
    *,
    every: str | timedelta = "1h",
    task_queue: str = MAINTENANCE,
    run_now: bool = False,
) -> bool:
    """Create the schedule, or replace its settings. True if it is new. Its id is `task_queue`."""
    chores = chores or Chores()
    chores.check()
    interval = parse_duration(every)
    if interval < timedelta(seconds=1):
        raise ConfigurationError("A schedule's interval must be at least 1s.")
    await Namespace(client.service_client, client.namespace).describe()
    schedule = temporal.Schedule(
        temporal.ScheduleActionStartWorkflow(
            Maintenance.run, chores, id=task_queue, task_queue=task_queue
        ),
        temporal.ScheduleSpec(intervals=[temporal.ScheduleIntervalSpec(interval)]),
        temporal.SchedulePolicy(overlap=temporal.ScheduleOverlapPolicy.SKIP),
    )

    def keeping_state(old: temporal.ScheduleUpdateInput) -> temporal.ScheduleUpdate:
        # A redeployment must not undo a pause, which may be protecting a restore.
        return temporal.ScheduleUpdate(replace(schedule, state=old.description.schedule.state))

    try:
        with suppress(temporal.ScheduleAlreadyRunningError):
            await client.create_schedule(task_queue, schedule, trigger_immediately=run_now)
            return True
        handle = client.get_schedule_handle(task_queue)
        await handle.update(keeping_state)
        if run_now:
            await handle.trigger()
    except RPCError as error:
        raise UnavailableError(f"Temporal refused the schedule: {first_line(error)}.") from error
    return False


async def delete_schedule(client: temporal.Client, *, task_queue: str = MAINTENANCE) -> None:
    try:
        await client.get_schedule_handle(task_queue).delete()
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise NotFoundError(
                f"There is no schedule {task_queue!r} in namespace {client.namespace!r}."
            ) from error
        raise UnavailableError(f"Temporal kept the schedule: {first_line(error)}.") from error
