"""Removes sessions entirely: their rows, their blobs, and on request their workflows."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stepstore.database import Connection, Row
from stepstore.errors import (
    ConfigurationError,
    NotFoundError,
    RefusedError,
    StepstoreError,
    UnavailableError,
)
from stepstore.retention import sessions
from stepstore.retention.job import Job, LogDetails
from stepstore.retention.marks import Holder, Marker
from stepstore.retention.relatives import Family
from stepstore.retention.rewrite import TRASH_OBJECTS, Rewriter, empty_trash
from stepstore.retention.survey import mark_all
from stepstore.storage_driver.scopes import exact_name
from stepstore.text import escape_id, name_digest

_DELETION_SECONDS = 300
_MOST_NAMED = 20
_FAILURES = (RefusedError, UnavailableError, ConfigurationError, StepstoreError)

_SERVED = "ARRAY(SELECT run FROM stepstore._session_run WHERE session = ANY (:sessions))"
_SCOPES = f"""
SELECT * FROM stepstore._scope WHERE id = ANY (
    :sessions || ARRAY(SELECT workflow FROM stepstore._run WHERE id = ANY ({_SERVED}))
    || ARRAY(SELECT workflow FROM stepstore._pruned_workflow WHERE session = ANY (:sessions))
    || ARRAY(SELECT workflow FROM stepstore._reader WHERE session = ANY (:digests)))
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
# A session's own workflow may load any thread. One that served no session belongs to all it loaded.
_LOADED_OTHERS = f"""
SELECT s.name, s.exact_name, w.name AS workflow FROM stepstore._reader reader
JOIN stepstore._scope s ON s.digest = reader.session JOIN stepstore._scope w ON w.id = reader.workflow
WHERE w.id = ANY (:scopes) AND s.id <> ALL (:sessions) AND s.active_at IS NOT NULL
    AND w.id <> ALL (:sessions)
    AND w.id NOT IN (SELECT workflow FROM stepstore._pruned_workflow WHERE session = ANY (:sessions))
    AND NOT EXISTS (SELECT FROM stepstore._run WHERE workflow = w.id AND id = ANY ({_SERVED}))
"""
_REMEMBER = """
INSERT INTO stepstore._reader
SELECT digest, workflow FROM unnest(CAST(:digests AS uuid[])) digest,
    unnest(CAST(:workflows AS bigint[])) workflow
ON CONFLICT DO NOTHING
"""
_HELD = """
SELECT name, exact_name FROM stepstore._hold h JOIN stepstore._scope s ON s.id = h.session
WHERE s.id = ANY (:scopes)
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
    namespace: str
    steps: int = 0
    checkpoints: int = 0
    blobs: int = 0
    bytes: int = 0
    rewritten: int = 0
    """Blobs of others that leaned on these, and are encoded again."""
    workflows: list[str] = field(default_factory=list)
    """The runs that are deleted from Temporal."""
    kept_workflows: list[str] = field(default_factory=list)
    """The runs that stay in Temporal, with their inline payloads, without `delete_workflows`."""
    obstacles: list[str] = field(default_factory=list)
    """What stands in the way. With `apply`, any of these raises RefusedError."""


async def erase(
    job: Job, namespace: str, names: Sequence[str], delete_workflows: bool, apply: bool
) -> ErasePlan:
    plan = ErasePlan(apply, namespace)
    async with job.logged("erase", apply) as details:
        erasure = _Erasure(job, plan, list(dict.fromkeys(names)), details)
        try:
            async with job.lease():
                await erasure.run(delete_workflows)
        except StepstoreError as error:
            if not details.get("partly_done"):
                raise
            kind = next(k for k in _FAILURES if isinstance(error, k))
            raise kind(f"{error} {erasure.what_was_done()} To finish, erase again.") from error
        details.pop("partly_done", None)
    return plan


class _Erasure:
    def __init__(self, job: Job, plan: ErasePlan, names: list[str], log: LogDetails) -> None:
        self._job = job
        self._plan = plan
        self._namespace = plan.namespace
        self._names = names
        self._log = log
        log["sessions"] = [name_digest(plan.namespace, name) for name in names]
        self._ids: dict[str, Any] = {"digests": log["sessions"]}
        self._scopes: list[Row] = []
        self._deleted: list[Holder] = []

    async def run(self, delete_workflows: bool) -> None:
        try:
            self._ids["sessions"] = await self._find_sessions()
        except NotFoundError:
            # An earlier erase may have ended before its objects were gone.
            if not await self._job.fetch(_UNFINISHED, **self._ids):
                raise
        else:
            await self._erase(delete_workflows)
        if self._plan.applied and (failures := (await empty_trash(self._job))[1]):
            self._log["partly_done"] = True
            url, reason = next(iter(failures.items()))
            raise UnavailableError(f"{len(failures)} S3 objects remain, such as {url}: {reason}.")

    def what_was_done(self) -> str:
        done = []
        if self._deleted:
            runs = ", ".join(map(str, self._deleted[:_MOST_NAMED]))
            more = len(self._deleted) - _MOST_NAMED
            done.append(f"Temporal was told to delete {runs}{f' and {more:,} more' * (more > 0)}.")
        if rewritten := self._log.get("rewritten"):
            done.append(f"Blobs of other sessions that were encoded again: {rewritten:,}.")
        rows_are_gone = "blobs" in self._log or not self._scopes
        done.append("The rows are gone." if rows_are_gone else "Its rows and blobs may all remain.")
        return " ".join(done)

    def _note_done(self, **counts: int) -> None:
        self._log.update(counts, partly_done=True)

    async def _find_sessions(self) -> list[int]:
        found = []
        for name, digest in zip(self._names, self._ids["digests"], strict=True):
            try:
                found.append((await sessions.find(self._job, self._namespace, name))["id"])
            except NotFoundError:
                # Nothing may be left of it but what the workflows that loaded it have.
                if not await self._job.fetch(
                    "SELECT FROM stepstore._reader WHERE session = :digest LIMIT 1", digest=digest
                ):
                    raise
        return found

    async def _erase(self, delete_workflows: bool) -> None:
        job, plan = self._job, self._plan
        await self._include(await job.fetch(_SCOPES, **self._ids))
        self._refuse_if_blocked()
        for row in await job.fetch(_SHARED, **self._ids):
            plan.obstacles.append(
                f"{Holder('run', row['workflow'], str(row['run'] or 'any'))} also served session "
                f"{escape_id(exact_name(row))}; erase both in one command"
            )
        # Claims can travel anywhere, but only from a namespace that Temporal uses.
        if await job.fetch(
            "SELECT FROM stepstore._namespace WHERE name = :name AND in_temporal",
            name=self._namespace,
        ):
            await self._clear_temporal(delete_workflows)
        else:
            await self._check_borrowers()
        self._refuse_if_blocked()
        if plan.applied:
            await job.blobs.persist(self._remove, 10)
            job.blobs.forget()
            self._note_done(**{name: n for name, n in vars(plan).items() if type(n) is int})
            self._log["workflows"] = len(self._deleted)

    async def _include(self, scopes: Sequence[Row]) -> None:
        """Add scopes to those that go, and measure them all."""
        job, plan = self._job, self._plan
        self._scopes = list({scope["id"]: scope for scope in (*self._scopes, *scopes)}.values())
        self._ids["scopes"] = [scope["id"] for scope in self._scopes]
        (size,) = await job.fetch(_MEASURE, **self._ids)
        plan.blobs, plan.bytes, plan.steps, plan.checkpoints = size
        plan.rewritten = len(await job.fetch(_SURVIVORS, **self._ids))
        plan.obstacles += [
            f"session {escape_id(exact_name(row))} is held; release it with "
            "`stepstore hold --release`"
            for row in await job.fetch(_HELD, scopes=[scope["id"] for scope in scopes])
        ]

    def _refuse_if_blocked(self) -> None:
        if self._plan.obstacles and self._plan.applied:
            raise self._refusal("; ".join(self._plan.obstacles))

    def _refusal(self, reason: str) -> RefusedError:
        outcome = "It stopped partway" if self._log.get("partly_done") else "Nothing was erased"
        return RefusedError(f"{outcome}: {reason}.")

    async def _check_borrowers(self) -> None:
        if not self._plan.obstacles:
            self._plan.obstacles += [
                f"session {escape_id(exact_name(row))} needs its blobs; erase both in one command"
                for row in await self._job.fetch(_BORROWERS, **self._ids)
            ]

    async def _clear_temporal(self, delete_workflows: bool) -> None:
        """Find what Temporal has of the sessions, and if asked delete it."""
        job, plan = self._job, self._plan
        markers = await mark_all(job, deleting=True)
        marker = markers[self._namespace]
        family = Family(job, marker.temporal, self._ids["sessions"], not delete_workflows)
        await family.gather(await self._known_runs())
        await marker.mark_runs(family.is_closed)
        if family.scopes:
            await self._include(family.scopes)
        plan.obstacles += family.obstacles
        await self._check_borrowers()
        plan.obstacles += [
            f"{run} is open; let it end, or terminate it"
            for run, closed in family.is_closed.items()
            if not closed
        ]
        # The most distant go first, since the nearer ones lead a second attempt to them.
        own = [run for run, closed in reversed(family.is_closed.items()) if closed]
        deletable = own if delete_workflows else []
        (plan.workflows if delete_workflows else plan.kept_workflows).extend(sorted(map(str, own)))
        doomed = {run.name for run in deletable}
        plan.obstacles += [
            f"workflow {escape_id(row['workflow'])} also loaded session "
            f"{escape_id(exact_name(row))}; erase both in one command, or delete it from Temporal"
            for row in await job.fetch(_LOADED_OTHERS, **self._ids)
            if row["workflow"] in doomed
        ]
        await self._check_claims(markers, own, deletable)
        self._refuse_if_blocked()
        if plan.applied and deletable:
            # Once the runs are gone, only these rows can lead a second attempt to their blobs.
            with_blobs = [scope["id"] for scope in family.scopes if scope["has_blobs"]]
            await job.fetch(_REMEMBER, workflows=with_blobs, **self._ids)
            await self._delete_runs(marker, deletable)
            await self._check_claims(markers, own, [])

    async def _known_runs(self) -> set[Holder]:
        rows = await self._job.fetch(_RUNS, **self._ids)
        # A scope that is no session was pruned, or never recorded: it may still be a workflow's.
        return {Holder("run", exact_name(row), str(row["id"])) for row in rows} | {
            Holder("run", scope["name"])
            for scope in self._scopes
            if scope["active_at"] is None and not scope["exact_name"]
        }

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
            self._deleted.append(run)
            self._note_done(workflows=len(self._deleted))
            await self._log.save()  # The process, or Postgres, may be gone by the end.
        deadline = time.monotonic() + _DELETION_SECONDS
        for done, run in enumerate(runs):
            self._job.progress(f"Waiting for Temporal to delete {len(runs) - done:,} runs")
            while await marker.temporal.describe_run(run.name, run.run_id):
                if time.monotonic() > deadline:
                    raise self._refusal(f"Temporal has not yet deleted {run}")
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
            self._note_done(rewritten=self._log.get("rewritten", 0) + 1)
        job.progress(f"Deleting {len(owned):,} blobs")
        await job.database.transact(self._delete, 600)

    async def _delete(self, connection: Connection) -> None:
        for scope in sorted(self._ids["scopes"]):
            await sessions.lock(connection, scope)
        scopes = {row["id"] for row in await connection.fetch(_SCOPES, self._ids)}
        (state,) = await connection.fetch(_MEASURE, self._ids)
        if (
            not scopes.issubset(self._ids["scopes"])
            or state["blobs"] > self._plan.blobs
            or await connection.fetch(_SHARED, self._ids)
            or await connection.fetch(_HELD, self._ids)
        ):
            raise self._refusal("the session was used or held meanwhile")
        await connection.fetch(
            "DELETE FROM stepstore._run WHERE only_loaded AND workflow = ANY (:scopes)", self._ids
        )
        # The workflows get tombstones too, since their ids stand in for sessions.
        for scope_row in self._scopes:
            await sessions.delete_history(connection, scope_row["id"], scope_row["digest"])
        await connection.fetch("DELETE FROM stepstore._blob WHERE scope = ANY (:scopes)", self._ids)
        objects = await connection.fetch(
            "SELECT url FROM stepstore._object WHERE scope = ANY (:scopes)", self._ids
        )
        await connection.fetch(TRASH_OBJECTS, {"urls": [row["url"] for row in objects]})
        await connection.fetch("DELETE FROM stepstore._scope WHERE id = ANY (:scopes)", self._ids)
