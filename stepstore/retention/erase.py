"""Removes sessions entirely: their rows, their blobs, and on request their workflows."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from stepstore.database import Connection, Row
from stepstore.errors import NotFoundError, RefusedError, UnavailableError
from stepstore.retention import sessions
from stepstore.retention.job import Job
from stepstore.retention.marks import Holder, Marker
from stepstore.retention.rewrite import TRASH_OBJECTS, Rewriter, empty_trash
from stepstore.retention.survey import mark_all
from stepstore.storage_driver.scopes import exact_name
from stepstore.temporal import quoted
from stepstore.text import escape_id, name_digest

_DELETION_SECONDS = 300

_SERVED = "ARRAY(SELECT run FROM stepstore._session_run WHERE session = ANY (:sessions))"
_SCOPES = f"""
SELECT * FROM stepstore._scope WHERE id = ANY (
    :sessions || ARRAY(SELECT workflow FROM stepstore._run WHERE id = ANY ({_SERVED}))
    || ARRAY(SELECT workflow FROM stepstore._pruned_workflow WHERE session = ANY (:sessions)))
"""
_RUNS = """
SELECT r.id, w.name, w.exact_name FROM stepstore._run r JOIN stepstore._scope w ON w.id = r.workflow
WHERE r.workflow = ANY (:scopes)
"""
_SHARED = """
SELECT s.name, s.exact_name, w.name AS workflow, r.id AS run
FROM stepstore._run r JOIN stepstore._scope w ON w.id = r.workflow,
    LATERAL (SELECT session FROM stepstore._session_run WHERE run = r.id OFFSET 0) served
    JOIN stepstore._scope s ON s.id = served.session
WHERE r.workflow = ANY (:scopes) AND s.id <> ALL (:sessions)
UNION SELECT name, exact_name, name, NULL FROM stepstore._scope
WHERE id = ANY (:scopes) AND id <> ALL (:sessions) AND active_at IS NOT NULL
UNION SELECT s.name, s.exact_name, w.name, NULL FROM stepstore._pruned_workflow pruned
    JOIN stepstore._scope s ON s.id = pruned.session JOIN stepstore._scope w ON w.id = pruned.workflow
WHERE w.id = ANY (:scopes) AND s.id <> ALL (:sessions)
"""
_OWNED = "ARRAY(SELECT id FROM stepstore._blob WHERE scope = ANY (:scopes))"
_HOLDERS = f"""
SELECT * FROM stepstore._holder
WHERE id IN (SELECT holder FROM stepstore._mark WHERE blob = ANY ({_OWNED}))
"""
_SURVIVORS = f"""
SELECT DISTINCT b.id FROM stepstore._lean lean JOIN stepstore._blob b ON b.id = lean.blob
WHERE lean.base = ANY ({_OWNED}) AND b.scope <> ALL (:scopes)
"""
_BORROWERS = f"""
SELECT name, exact_name FROM stepstore._scope WHERE id <> ALL (:scopes)
    AND id IN (SELECT session FROM stepstore._pin WHERE blob = ANY ({_OWNED}))
"""
_UNFINISHED = """
SELECT FROM stepstore._trash
WHERE CAST(:digests AS uuid[]) <@ ARRAY(
        SELECT digest FROM stepstore._tombstone WHERE digest = ANY (:digests))
    AND NOT EXISTS (SELECT FROM stepstore._scope WHERE digest = ANY (:digests))
LIMIT 1
"""
_MEASURE = """
SELECT count(*) AS blobs, coalesce(sum(stored_size), 0) AS bytes,
    (SELECT count(*) FROM stepstore._judged WHERE session = ANY (:sessions) AND counts) AS steps,
    (SELECT count(*) FROM stepstore._checkpoint WHERE session = ANY (:sessions)) AS checkpoints
FROM stepstore._sized_blob WHERE scope = ANY (:scopes)
"""


@dataclass
class ErasePlan:
    applied: bool
    steps: int = 0
    checkpoints: int = 0
    blobs: int = 0
    bytes: int = 0
    rewritten: int = 0
    """Blobs of others that leaned on these, and are encoded again."""
    workflows: list[str] = field(default_factory=list)
    """The runs that are deleted from Temporal."""
    obstacles: list[str] = field(default_factory=list)
    """What stands in the way. With `apply`, any of these raises RefusedError."""


async def erase(
    job: Job, namespace: str, names: Sequence[str], delete_workflows: bool, apply: bool
) -> ErasePlan:
    plan, names = ErasePlan(apply), list(dict.fromkeys(names))
    async with job.logged("erase", apply) as details, job.lease():
        digests = details["sessions"] = [name_digest(namespace, name) for name in names]
        try:
            found = [await sessions.find(job, namespace, name) for name in names]
        except NotFoundError:
            # An earlier erase may have ended before its objects were gone.
            if not await job.fetch(_UNFINISHED, digests=digests):
                raise
        else:
            await _Erasure(job, plan, namespace, found).run(delete_workflows)
        details |= {name: value for name, value in vars(plan).items() if type(value) is int}
        details["workflows"] = len(plan.workflows)
        if apply and (failures := (await empty_trash(job))[1]):
            url, reason = next(iter(failures.items()))
            raise UnavailableError(
                f"The rows are gone, but {len(failures)} S3 objects remain, such as {url}: "
                f"{reason}. Fix that and erase again."
            )
    return plan


class _Erasure:
    def __init__(self, job: Job, plan: ErasePlan, namespace: str, found: Sequence[Row]) -> None:
        self._job = job
        self._plan = plan
        self._namespace = namespace
        self._sessions = found
        self._ids = {"sessions": [session["id"] for session in found]}
        self._scopes: list[Row] = []

    async def run(self, delete_workflows: bool) -> None:
        job, plan = self._job, self._plan
        self._scopes = await job.fetch(_SCOPES, **self._ids)
        self._ids["scopes"] = [scope["id"] for scope in self._scopes]
        (size,) = await job.fetch(_MEASURE, **self._ids)
        plan.blobs, plan.bytes, plan.steps, plan.checkpoints = size
        plan.rewritten = len(await job.fetch(_SURVIVORS, **self._ids))
        plan.obstacles += [
            f"session {escape_id(exact_name(session))} is held; release it with "
            "`stepstore hold --release`"
            for session in self._sessions
            if session["held"]
        ]
        self._refuse_if_blocked()
        for row in await job.fetch(_SHARED, **self._ids):
            plan.obstacles.append(
                f"{Holder('run', row['workflow'], str(row['run'] or 'any'))} also served session "
                f"{escape_id(exact_name(row))}; erase both in one command"
            )
        if not plan.obstacles:
            plan.obstacles += [
                f"session {escape_id(exact_name(row))} needs its blobs; erase both in one command"
                for row in await job.fetch(_BORROWERS, **self._ids)
            ]

        # Claims can travel anywhere, but only from a namespace that Temporal uses.
        if await job.fetch(
            "SELECT FROM stepstore._namespace WHERE name = :name AND in_temporal",
            name=self._namespace,
        ):
            markers = await mark_all(job, deleting=True)
            own = await self._own_runs(markers[self._namespace])
            deletable = own if delete_workflows else []
            plan.workflows = [str(run) for run in deletable]
            await self._check_claims(markers, own, deletable)
            self._refuse_if_blocked()
            if plan.applied and deletable:
                await self._delete_runs(markers[self._namespace], deletable)
                await self._check_claims(markers, own, [])
        self._refuse_if_blocked()
        if plan.applied:
            await job.blobs.persist(self._remove, 10)
            job.blobs.forget()

    def _refuse_if_blocked(self) -> None:
        if self._plan.obstacles and self._plan.applied:
            raise RefusedError(f"Nothing was erased: {'; '.join(self._plan.obstacles)}.")

    async def _own_runs(self, marker: Marker) -> list[Holder]:
        """The closed runs of these workflows that Temporal still has. Open ones are obstacles."""
        rows = await self._job.fetch(_RUNS, **self._ids)
        runs = {Holder("run", exact_name(row), str(row["id"])) for row in rows}
        # A scope that is no session was pruned, or never recorded: it may still be a workflow's.
        workflow_ids = {run.name for run in runs} | {
            scope["name"]
            for scope in self._scopes
            if scope["active_at"] is None and not scope["exact_name"]
        }
        for workflow_id in workflow_ids:
            runs.add(Holder("run", workflow_id))
            async for page in marker.temporal.runs(f"WorkflowId = {quoted(workflow_id)}"):
                runs.update(Holder("run", workflow_id, info.execution.run_id) for info in page)
        existing = {}
        for run in runs:
            if described := await marker.temporal.describe_run(run.name, run.run_id):
                info = described.workflow_execution_info
                existing[Holder("run", run.name, info.execution.run_id)] = info.HasField(
                    "close_time"
                )
        await marker.mark_runs(existing)
        self._plan.obstacles += [
            f"{run} is open; let it end, or terminate it"
            for run, closed in existing.items()
            if not closed
        ]
        return sorted((run for run, closed in existing.items() if closed), key=str)

    async def _check_claims(
        self, markers: dict[str, Marker], own: Sequence[Holder], excused: Sequence[Holder]
    ) -> None:
        for row in await self._job.fetch(_HOLDERS, **self._ids):
            await markers[row["namespace"]].recheck(row)  # Visibility may list a deleted run.
        for row in await self._job.fetch(_HOLDERS, **self._ids):
            holder = Holder.from_row(row)
            if holder in excused or any(str(holder) in each for each in self._plan.obstacles):
                continue
            remedy = "delete it from Temporal, or wait until it expires"
            if row["schedule"]:
                remedy += "; its schedule keeps its result until it has fired again"
            elif holder in own:
                remedy = "add --delete-workflows, or wait until it expires"
            self._plan.obstacles.append(f"{holder} still holds claims on its blobs; {remedy}")

    async def _delete_runs(self, marker: Marker, runs: Sequence[Holder]) -> None:
        for run in runs:
            await marker.temporal.delete_run(run.name, run.run_id)
        deadline = time.monotonic() + _DELETION_SECONDS
        for done, run in enumerate(runs):
            self._job.progress(f"Waiting for Temporal to delete {len(runs) - done:,} runs")
            while await marker.temporal.describe_run(run.name, run.run_id):
                if time.monotonic() > deadline:
                    raise RefusedError(f"Temporal has not yet deleted {run}. Erase again later.")
                await asyncio.sleep(0.25)
            # A run that held only others' claims would leave its workflow id among the marks.
            await marker.forget(run)

    async def _remove(self) -> None:
        """If a writer leans on one of these blobs meanwhile, a foreign key has this repeated."""
        job = self._job
        owned = {row[0] for row in await job.fetch(f"SELECT unnest({_OWNED})", **self._ids)}
        rewriter = Rewriter(job)
        for row in await job.fetch(_SURVIVORS, **self._ids):
            await rewriter.save(await rewriter.without(row["id"], owned))
        job.progress(f"Deleting {len(owned):,} blobs")
        await job.database.transact(self._delete, 600)

    async def _delete(self, connection: Connection) -> None:
        for scope in sorted(self._ids["scopes"]):
            await sessions.lock(connection, scope)
        scopes = {row["id"] for row in await connection.fetch(_SCOPES, self._ids)}
        (state,) = await connection.fetch(_MEASURE, self._ids)
        held = "SELECT FROM stepstore._hold WHERE session = ANY (:scopes)"
        if (
            not scopes.issubset(self._ids["scopes"])
            or state["blobs"] > self._plan.blobs
            or await connection.fetch(_SHARED, self._ids)
            or await connection.fetch(held, self._ids)
        ):
            raise RefusedError("Nothing was erased: the session was used or held meanwhile.")
        # The workflows get tombstones too, since their ids stand in for sessions.
        for scope_row in self._scopes:
            await sessions.delete_history(connection, scope_row["id"], scope_row["digest"])
        await connection.fetch("DELETE FROM stepstore._blob WHERE scope = ANY (:scopes)", self._ids)
        objects = await connection.fetch(
            "SELECT url FROM stepstore._object WHERE scope = ANY (:scopes)", self._ids
        )
        await connection.fetch(TRASH_OBJECTS, {"urls": [row["url"] for row in objects]})
        await connection.fetch("DELETE FROM stepstore._scope WHERE id = ANY (:scopes)", self._ids)
