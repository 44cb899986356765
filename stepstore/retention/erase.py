"""Removes sessions entirely: their rows, their blobs, and on request their workflows."""

import asyncio
import time
from collections.abc import Callable, Sequence, Set
from dataclasses import astuple, dataclass, field

from stepstore._util.concurrency import Progress
from stepstore._util.temporal import FindNamespace, Namespace
from stepstore._util.text import escape_id, first_few, name_digest, sql_safe
from stepstore.api_rows import cron_repository as crons
from stepstore.database import LONG, Connection, Database
from stepstore.errors import (
    ConfigurationError,
    NotFoundError,
    RefusedError,
    StepstoreError,
    UnavailableError,
)
from stepstore.memories import repository as items
from stepstore.retention import memories, queries, repository
from stepstore.retention.lease import lease
from stepstore.retention.log import LogDetails, logged
from stepstore.retention.marks import Marker
from stepstore.retention.records import ClaimHolder, EraseTargets
from stepstore.retention.relatives import RelatedRuns
from stepstore.retention.removal import delete_history
from stepstore.retention.selection import EraseSelection
from stepstore.retention.survey import Survey
from stepstore.sessions import hold_repository, namespace_repository, run_repository
from stepstore.sessions import repository as sessions
from stepstore.sessions.records import SessionRef
from stepstore.sessions.registry import unknown_session
from stepstore.sessions.remote_ids import CALL_WITHOUT_THREAD, remote_workflow_id
from stepstore.storage_driver import repository as storage
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.rewriter import Rewriter

_DELETION_SECONDS = 300
_LEASE_WAIT_SECONDS = 900
_ERROR_CLASSES = (RefusedError, UnavailableError, ConfigurationError, StepstoreError)


@dataclass
class ErasePlan:
    """What `store.erase` did or, unless it was `applied`, would do."""

    applied: bool
    namespace: str
    steps: int = 0
    checkpoints: int = 0
    blobs: int = 0
    bytes: int = 0
    rewritten: int = 0
    """Blobs of others that depended on these, and are stored again without them."""
    workflows: list[str] = field(default_factory=list)
    """The runs that are deleted from Temporal."""
    kept_workflows: list[str] = field(default_factory=list)
    """The runs that stay in Temporal, with their inline payloads, without `delete_workflows`."""
    obstacles: list[str] = field(default_factory=list)
    """What stands in the way. With `apply`, any of these raises RefusedError."""
    sessions: list[str] = field(default_factory=list)
    memories: int = 0
    """The items of `store.memories()` that these sessions, or their user, wrote."""
    not_reached: list[str] = field(default_factory=list)
    """Where their content may still be read after the erasure, and what to do about that."""


class Erasure:
    """One call of `store.erase`."""

    def __init__(
        self,
        database: Database,
        survey: Survey,
        temporal: FindNamespace,
        new_rewriter: Callable[[], Rewriter],
        bodies: Bodies,
        progress: Progress,
        plan: ErasePlan,
        selection: EraseSelection,
    ) -> None:
        self._database = database.with_timeout(LONG)
        self._survey = survey
        self._temporal = temporal
        self._new_rewriter = new_rewriter
        self._bodies = bodies
        self._progress = progress
        self._plan = plan
        self._namespace = plan.namespace
        self._names = plan.sessions = list(dict.fromkeys(selection.sessions))
        plan.obstacles += selection.obstacles
        plan.not_reached += selection.not_reached
        digests = [name_digest(plan.namespace, name) for name in self._names]
        self._erased = EraseTargets(digests, [], [], selection.user)
        self._scopes: list[SessionRef] = []
        self._remote_scopes: list[SessionRef] = []
        self._deleted: list[ClaimHolder] = []
        self._log: LogDetails

    async def run(self, delete_workflows: bool) -> ErasePlan:
        async with logged(self._database, "erase", self._plan.applied) as self._log:
            self._log["sessions"] = self._erased.digests
            try:
                await self._run(delete_workflows)
            except StepstoreError as error:
                if not self._log.get("partly_done"):
                    raise
                kind = next(k for k in _ERROR_CLASSES if isinstance(error, k))
                raise kind(f"{error} {self._what_was_done()} To finish, erase again.") from error
            self._log.pop("partly_done", None)
        return self._plan

    async def _run(self, delete_workflows: bool) -> None:
        try:
            await self._find_sessions()
        except NotFoundError:
            # An earlier erase may have ended before its objects were gone.
            if not await queries.is_unfinished(self._database, self._erased):
                raise
        else:
            await self._erase(delete_workflows)
        if self._plan.applied and (failures := await self._bodies.empty_trash(self._progress)):
            self._log["partly_done"] = True
            url, reason = next(iter(failures.items()))
            raise UnavailableError(f"{len(failures)} S3 objects remain, such as {url}: {reason}.")

    def _what_was_done(self) -> str:
        done = []
        if self._deleted:
            done.append(f"Temporal was told to delete {first_few(list(map(str, self._deleted)))}.")
        if rewritten := self._log.get("rewritten"):
            done.append(f"Blobs of other sessions that were stored again: {rewritten:,}.")
        rows_are_gone = "blobs" in self._log or not self._scopes
        done.append("The rows are gone." if rows_are_gone else "Its rows and blobs may all remain.")
        return " ".join(done)

    def _note_done(self, **counts: int) -> None:
        self._log.update(counts, partly_done=True)

    async def _find_sessions(self) -> None:
        for name, digest in zip(self._names, self._erased.digests, strict=True):
            # A remote call that no worker took up has left only its input, under this id.
            workflow_id = remote_workflow_id(name)
            if remote := await sessions.find(self._database, self._namespace, workflow_id):
                self._remote_scopes.append(remote)
            if found := await sessions.find(self._database, self._namespace, name):
                self._erased.sessions.append(found.id)
            # The session may be gone, while workflows that loaded it still have blobs.
            elif not (remote or await sessions.has_readers(self._database, digest)):
                raise unknown_session(name, self._namespace)

    async def _erase(self, delete_workflows: bool) -> None:
        database, plan = self._database, self._plan
        await self._add_scopes(
            [*await queries.scopes_to_erase(database, self._erased), *self._remote_scopes]
        )
        plan.obstacles += await memories.obstacles(database, self._namespace, self._erased)
        plan.not_reached += await memories.not_reached(database, self._namespace, self._erased)
        self._refuse_if_blocked()
        plan.obstacles += [
            f"{run} also served session {escape_id(other)}; erase both in one command"
            for run, other in await queries.others_served(database, self._erased)
        ]
        # Temporal can hold claims on these blobs only if it has used their namespace.
        known = await namespace_repository.get_namespace(database, self._namespace)
        if self._names and known and known.in_temporal:
            await self._clear_temporal(delete_workflows)
        else:
            await self._check_pins()
        self._refuse_if_blocked()
        if plan.applied:
            # Taken only now, so that no other job waits while this one waits for Temporal.
            self._progress("Waiting for any gc or rekey to end")
            async with lease(database, _LEASE_WAIT_SECONDS):
                await database.with_retries(self._rewrite_and_delete, 10)
            database.clear_caches()
            self._note_done(**{name: n for name, n in vars(plan).items() if type(n) is int})
            self._log["workflows"] = len(self._deleted)

    async def _add_scopes(self, scopes: Sequence[SessionRef]) -> None:
        """Add scopes to those that are erased, and bring the plan's counts up to date."""
        database, plan = self._database, self._plan
        self._scopes = list({scope.id: scope for scope in (*self._scopes, *scopes)}.values())
        self._erased.scopes[:] = [scope.id for scope in self._scopes]
        size = await queries.measure(database, self._erased)
        plan.blobs, plan.bytes, plan.steps, plan.checkpoints = astuple(size)
        plan.memories = len(
            await items.written_by(database, self._erased.scopes, self._erased.user)
        )
        plan.rewritten = len(await queries.surviving_dependents(database, self._erased))
        plan.obstacles += [
            f"session {escape_id(hold.session_id)} is held; release it with "
            "`stepstore hold SESSION --release`"
            for hold in await hold_repository.holds(database, [scope.id for scope in scopes])
        ]

    def _refuse_if_blocked(self) -> None:
        if self._plan.obstacles and self._plan.applied:
            raise self._refusal("; ".join(self._plan.obstacles))

    def _refusal(self, reason: str) -> RefusedError:
        outcome = "It stopped partway" if self._log.get("partly_done") else "Nothing was erased"
        return RefusedError(f"{outcome}: {reason}.")

    async def _check_pins(self) -> None:
        if not self._plan.obstacles:
            self._plan.obstacles += [
                f"session {escape_id(other)} needs its blobs; erase both in one command"
                for other in await queries.others_pinning(self._database, self._erased)
            ]

    async def _clear_temporal(self, delete_workflows: bool) -> None:
        """Find what Temporal has of the sessions, and if asked delete it."""
        database, plan = self._database, self._plan
        markers = await self._survey.mark_all(deleting=True)
        marker, temporal = markers[self._namespace], await self._temporal(self._namespace)
        related = RelatedRuns(database, temporal, self._erased.sessions, not delete_workflows)
        await related.gather(await self._known_runs())
        await marker.mark_runs(related.is_closed)
        if related.scopes:
            await self._add_scopes(related.scopes)
        plan.obstacles += related.obstacles
        await self._check_pins()
        plan.obstacles += [
            f"{run} is open; let it end, or terminate it"
            for run, closed in related.is_closed.items()
            if not closed
        ]
        # Distant relatives are deleted first. If erase is cut off, its next try finds the rest by
        # walking out from the session's own runs.
        own = [run for run, closed in reversed(related.is_closed.items()) if closed]
        deletable = own if delete_workflows else []
        (plan.workflows if delete_workflows else plan.kept_workflows).extend(sorted(map(str, own)))
        if plan.kept_workflows:
            plan.not_reached.append(
                f"Temporal still has {len(plan.kept_workflows):,} of their runs. Those hold every "
                "payload below the offload threshold, which may be a whole conversation, until "
                "they expire. "
                + (
                    "Delete them with `temporal workflow delete`."
                    if plan.applied
                    else "To delete them, add --delete-workflows."
                )
            )
        deleted_ids = {run.name for run in deletable}
        plan.obstacles += [
            f"workflow {escape_id(workflow)} also loaded session "
            f"{escape_id(other)}; erase both in one command, or delete it from Temporal"
            for workflow, other in await queries.others_loaded(database, self._erased)
            if workflow in deleted_ids
        ]
        await self._check_claims(markers, set(own), set(deletable))
        self._refuse_if_blocked()
        if plan.applied and deletable:
            # Link the relatives to the sessions, so that a next try finds their blobs without the runs.
            with_blobs = [s.id for s in related.scopes if await storage.has_blobs(database, s.id)]
            await sessions.add_readers(database, self._erased.digests, with_blobs)
            await self._delete_runs(temporal, marker, deletable)
            await self._check_claims(markers, set(own), set())

    async def _known_runs(self) -> set[ClaimHolder]:
        # The name of a scope without a session may be a workflow id whose runs were never recorded.
        names = {s.name for s in self._scopes if not s.is_session and sql_safe(s.name) == s.name}
        names.update(map(remote_workflow_id, self._names))
        names.update(name for name in self._names if name.startswith(CALL_WITHOUT_THREAD))
        recorded = await queries.runs_to_erase(self._database, self._erased)
        return recorded | {ClaimHolder("run", name) for name in names}

    async def _check_claims(
        self, markers: dict[str, Marker], own: Set[ClaimHolder], excused: Set[ClaimHolder]
    ) -> None:
        """Add an obstacle for each holder of a claim on the erased blobs, except those `excused`."""
        owned = await storage.blob_ids(self._database, self._erased.scopes)
        for stored in await repository.holders_of(self._database, owned):
            await markers[stored.namespace].recheck(stored)  # Visibility may list a deleted run.
        already_named = "\n".join(self._plan.obstacles)
        for stored in await repository.holders_of(self._database, owned):
            holder = stored.holder
            if holder in excused or str(holder) in already_named:
                continue
            remedy = "delete it from Temporal, or wait until it expires"
            if stored.position.schedule:
                remedy += "; its schedule keeps its result until it has fired again"
            elif holder in own:
                remedy = "add --delete-workflows, or wait until it expires"
            self._plan.obstacles.append(f"{holder} still holds claims on its blobs; {remedy}")

    async def _delete_runs(
        self, temporal: Namespace, marker: Marker, runs: Sequence[ClaimHolder]
    ) -> None:
        for run in runs:
            await temporal.delete_run(run.name, run.run_id)
            self._deleted.append(run)
            self._note_done(workflows=len(self._deleted))
            await self._log.save()  # The process, or Postgres, may be gone by the end.
        deadline = time.monotonic() + _DELETION_SECONDS
        for done, run in enumerate(runs):
            self._progress(f"Waiting for Temporal to delete {len(runs) - done:,} runs")
            while await temporal.describe_run(run.name, run.run_id):
                if time.monotonic() > deadline:
                    raise self._refusal(f"Temporal has not yet deleted {run}")
                await asyncio.sleep(0.25)
            # Otherwise a run with claims on other sessions' blobs would keep its id in `_holder`.
            await marker.forget(run)

    async def _rewrite_and_delete(self) -> None:
        """If a new blob comes to depend on an erased one, a foreign key fails and this is retried."""
        owned = set(await storage.blob_ids(self._database, self._erased.scopes))
        rewriter = self._new_rewriter()
        for blob in await queries.surviving_dependents(self._database, self._erased):
            await rewriter.save(await rewriter.without(blob, owned))
            self._note_done(rewritten=self._log.get("rewritten", 0) + 1)
        self._progress(f"Deleting {len(owned):,} blobs")
        await self._database.transact(self._delete_rows)

    async def _delete_rows(self, connection: Connection) -> None:
        erased = self._erased
        for scope_id in sorted(erased.scopes):
            await storage.lock_scope(connection, scope_id)
        written = await items.written_by(connection, erased.scopes, erased.user, lock=True)
        now_involved = {scope.id for scope in await queries.scopes_to_erase(connection, erased)}
        if (
            not now_involved.issubset(erased.scopes)
            or (await queries.measure(connection, erased)).blobs > self._plan.blobs
            or await queries.others_served(connection, erased)
            or await hold_repository.holds(connection, erased.scopes)
            or await items.shared_items(connection, erased.scopes, erased.user)
        ):
            raise self._refusal("the session was used or held meanwhile")
        await items.delete_now(connection, written)
        await crons.delete_of_user(connection, erased.user)
        await run_repository.delete_loading_runs(connection, erased.scopes)
        # Workflows get tombstones too, since a workflow without a thread is its own session.
        for scope in self._scopes:
            await delete_history(connection, scope)
        await storage.delete_scopes(connection, erased.scopes)
