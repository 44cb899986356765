"""Deletes the blobs that nothing needs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from functools import partial
from graphlib import CycleError, TopologicalSorter
from uuid import UUID

from stepstore._util.concurrency import Progress, chunks, concurrently
from stepstore._util.temporal import FindNamespace
from stepstore.checkpoints.call_repository import delete_finished_calls
from stepstore.database import LONG, Connection, Database
from stepstore.errors import BlobError, ConfigurationError, RefusedError, StepstoreError
from stepstore.graph_runs.repository import expire_outputs
from stepstore.memories import repository as items
from stepstore.retention import queries, repository
from stepstore.retention.lease import lease
from stepstore.retention.log import logged
from stepstore.retention.marks import Marker
from stepstore.retention.namespaces import export_obstacle
from stepstore.retention.survey import Survey
from stepstore.sessions.namespace_repository import get_namespace
from stepstore.storage_driver import repository as storage
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.rewriter import Rewriter
from stepstore.streams.repository import delete_expired_streams

_MOST_REWRITES_IN_A_SCOPE = 16
_LEAST_FREED_BY_A_REWRITE = 1024
_MOST_DELETED_IN_A_SWEEP = 300_000
_DELETE_BATCH = 200

Due = dict[UUID, tuple[int, int]]
"""The blobs that may be deleted, each with its scope and size."""


@dataclass
class Amount:
    """A number of blobs or objects, and the bytes that they take."""

    count: int = 0
    bytes: int = 0

    def add(self, size: int) -> None:
        self.count += 1
        self.bytes += size


@dataclass
class GcPlan:
    """What `store.gc` did or, unless it was `applied`, would do."""

    applied: bool
    deleted: Amount = field(default_factory=Amount)
    """Blobs that were deleted, or in a dry run would be."""
    orphans: Amount = field(default_factory=Amount)
    """Bodies whose writer died before it committed their blob."""
    claimed: Amount = field(default_factory=Amount)
    """Kept because Temporal holds a claim."""
    pinned: Amount = field(default_factory=Amount)
    """Kept for a step or a checkpoint."""
    waiting: Amount = field(default_factory=Amount)
    """Kept until a second sweep, a grace period after the first that found them unneeded."""
    bases: Amount = field(default_factory=Amount)
    """Kept because other blobs depend on them."""
    rewritten: int = 0
    histories_read: int = 0
    memories: int = 0
    """Items of `store.memories()` whose TTL has run out."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each object or blob that should have gone is still there. A later sweep tries again."""


class GarbageCollector:
    def __init__(
        self,
        database: Database,
        survey: Survey,
        temporal: FindNamespace,
        rewriter: Rewriter,
        bodies: Bodies,
        progress: Progress,
    ) -> None:
        self._database = database.with_timeout(LONG)
        self._survey = survey
        self._temporal = temporal
        self._rewriter = rewriter
        self._bodies = bodies
        self._progress = progress

    async def collect(self, grace: timedelta, apply: bool, adopt: bool) -> GcPlan:
        if adopt and not apply:
            raise ConfigurationError("Adopting a cluster changes the store, so it needs --apply.")
        plan = GcPlan(apply)
        async with logged(self._database, "gc", apply) as details, lease(self._database):
            try:
                await self._sweep(plan, grace, adopt)
            finally:
                details |= asdict(plan) | {"grace": grace, "failures": len(plan.failures)}
        return plan

    async def _sweep(self, plan: GcPlan, grace: timedelta, adopt: bool) -> None:
        database = self._database
        started = await database.now()
        cutoff = started - grace
        markers = await self._survey.mark_all(deleting=True, adopt=adopt)
        for name in markers:
            known = await get_namespace(database, name)
            if problem := export_obstacle(await self._temporal(name), known):
                raise RefusedError(f"Nothing was deleted. {problem}")
        open_scopes = await self._recheck_workflows(markers, cutoff)
        plan.histories_read = sum(marker.histories_read for marker in markers.values())
        if plan.applied:
            await delete_finished_calls(database)
            await delete_expired_streams(database)
            await expire_outputs(database)
        plan.memories = await (items.sweep if plan.applied else items.count_expired)(database)
        await self._delete_blobs(plan, await self._classify(plan, started, cutoff, open_scopes))

        async for orphans in queries.orphans(database, cutoff):
            if plan.applied:
                orphans = await database.transact(partial(storage.trash_orphans, list(orphans)))
            for size in orphans.values():
                plan.orphans.add(size)
        if plan.applied:
            for _ in range(2):  # A pruned session's scope can go only after those of its workflows.
                await database.with_retries(partial(database.transact, _delete_unused_scopes), 5)
            plan.failures |= await self._bodies.empty_trash(self._progress)

    async def _recheck_workflows(
        self, markers: Mapping[str, Marker], cutoff: datetime
    ) -> list[int]:
        """Read the latest run of each workflow that is about to lose a blob, since visibility lags.

        Returns the scopes of the open ones, where a claim may be on its way into the history.
        """
        open_scopes = []

        async def look(scope: tuple[int, str, str]) -> None:
            scope_id, namespace, name = scope
            if namespace in markers and await markers[namespace].mark_latest(name):
                open_scopes.append(scope_id)

        try:
            async for page in repository.scopes_with_due_blobs(self._database, cutoff):
                await concurrently(look, page)
        except StepstoreError as error:
            raise RefusedError(f"Nothing was deleted. {error}") from error
        return open_scopes

    async def _classify(
        self, plan: GcPlan, started: datetime, cutoff: datetime, open_scopes: Sequence[int]
    ) -> Due:
        """Return the blobs that may be deleted, and count the others in the plan."""
        due: Due = {}
        needed: dict[str, Amount] = {"claimed": plan.claimed, "pinned": plan.pinned}
        seen = 0
        async for page in repository.classify_blobs(self._database, started, cutoff, open_scopes):
            for blob in page:
                if blob.state == "due" and len(due) < _MOST_DELETED_IN_A_SWEEP:
                    due[blob.id] = blob.scope, blob.stored_size
                else:
                    needed.get(blob.state, plan.waiting).add(blob.stored_size)
            if plan.applied:
                await repository.note_unneeded(
                    self._database,
                    [blob for blob in page if blob.state == "new"],
                    [blob.id for blob in page if blob.was_unneeded and blob.state in needed],
                )
            seen += len(page)
            self._progress(f"Checked {seen:,} blobs")
        return due

    async def _delete_blobs(self, plan: GcPlan, due: Due) -> None:
        dependents = await self._dependents(due)
        if plan.applied and await self._release_bases(plan, due, dependents):
            dependents = await self._dependents(due)
        kept = _needed_as_bases(due, dependents)
        for blob in kept:
            plan.bases.add(due[blob][1])
        # Dependents go before their bases, so every batch leaves the rest readable.
        graph = {blob: dependents.get(blob, ()) for blob in due if blob not in kept}
        for batch in chunks(_dependents_first(graph), _DELETE_BATCH):
            if plan.applied:
                batch = await self._database.with_timeout(60).transact(partial(_delete, batch))
            for blob in batch:
                plan.deleted.add(due[blob][1])
            self._progress(f"{plan.deleted.count:,} of {len(graph):,} blobs")

    async def _dependents(self, due: Due) -> dict[UUID, list[UUID]]:
        found: dict[UUID, list[UUID]] = {}
        for batch in chunks(list(due), 5000):
            found |= await storage.dependents(self._database, batch)
        return found

    async def _release_bases(
        self, plan: GcPlan, due: Due, dependents: Mapping[UUID, list[UUID]]
    ) -> bool:
        """Store blobs that stay again without their unneeded bases. Returns whether any was.

        That is done where it saves space, or lets the last blobs of a scope be deleted.
        """
        by_scope: dict[int, list[UUID]] = defaultdict(list)
        for blob in _needed_as_bases(due, dependents):
            by_scope[due[blob][0]].append(blob)
        due_in, rewriter = Counter(scope for scope, _ in due.values()), self._rewriter
        for scope, bases in by_scope.items():
            survivors = {x for base in bases for x in dependents[base] if x not in due}
            freed = sum(due[base][1] for base in bases)
            try:
                if await storage.count_blobs(self._database, scope) == due_in[scope]:
                    for blob in survivors:
                        await rewriter.save(await rewriter.without(blob, due))
                        plan.rewritten += 1
                elif len(survivors) <= min(
                    _MOST_REWRITES_IN_A_SCOPE, freed // _LEAST_FREED_BY_A_REWRITE
                ):
                    rewrites = [await rewriter.without(blob, due) for blob in survivors]
                    if sum(rewrite.growth for rewrite in rewrites) < freed:
                        for rewrite in rewrites:
                            await rewriter.save(rewrite)
                            plan.rewritten += 1
            except (BlobError, ConfigurationError) as error:
                plan.failures[f"blob {bases[0].hex}"] = str(error)
        return plan.rewritten > 0


def _needed_as_bases(
    unneeded: Collection[UUID], dependents: Mapping[UUID, list[UUID]]
) -> set[UUID]:
    """The unneeded blobs that a staying blob depends on, directly or through other unneeded ones."""
    bases: dict[UUID, list[UUID]] = defaultdict(list)
    for base, others in dependents.items():
        for blob in others:
            bases[blob].append(base)
    kept: set[UUID] = set()
    staying = [blob for blob in bases if blob not in unneeded]
    while staying:
        found = {base for base in bases[staying.pop()] if base in unneeded and base not in kept}
        kept |= found
        staying += found
    return kept


def _dependents_first(dependents: Mapping[UUID, Collection[UUID]]) -> list[UUID]:
    """Damaged blobs can depend on themselves or on each other, which must not stop a sweep."""
    graph = {blob: set(others) - {blob} for blob, others in dependents.items()}
    while True:
        try:
            return list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            dependent, base, *_ = error.args[1]
            graph[base].remove(dependent)


async def _delete(batch: Sequence[UUID], connection: Connection) -> list[UUID]:
    # Storing a blob again, pinning it or depending on it all lock its row. A writer that got there
    # first is skipped, or seen by the next statement. One that comes later waits for this short
    # transaction, finds the blob gone, and writes it or does without it.
    locked = await storage.lock_idle_blobs(connection, batch)
    unneeded = set(await repository.still_unneeded(connection, locked))
    dependents = await storage.dependents(connection, list(unneeded))
    return await storage.delete_blobs(connection, unneeded - _needed_as_bases(unneeded, dependents))


async def _delete_unused_scopes(connection: Connection) -> None:
    await storage.delete_empty_scopes(connection, await queries.lock_unused_scopes(connection))
