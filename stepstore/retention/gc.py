"""Deletes the blobs that nothing needs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from functools import partial
from graphlib import TopologicalSorter
from uuid import UUID

from stepstore.database import Connection, Row
from stepstore.errors import BlobError, ConfigurationError, RefusedError, StepstoreError
from stepstore.retention.job import NIL, Job
from stepstore.retention.marks import Marker
from stepstore.retention.namespaces import export_in_the_way, known_of
from stepstore.retention.rewrite import TRASH_OBJECTS, Rewriter, empty_trash
from stepstore.retention.survey import mark_all
from stepstore.work import chunks, concurrently

_FEW_SURVIVORS = 16
_WORTH_A_REWRITE = 1024
_MOST_IN_A_SWEEP = 300_000
_DELETE_BATCH = 200

# Each OFFSET 0 keeps a test a probe by key. Hashing the whole table for each page is quadratic.
_CLASSIFY = """
SELECT b.id, b.scope, b.stored_size, u.blob IS NOT NULL AS listed, CASE
    WHEN EXISTS (SELECT FROM stepstore._mark WHERE blob = b.id OFFSET 0) THEN 'claimed'
    WHEN EXISTS (SELECT FROM stepstore._pin WHERE blob = b.id OFFSET 0) THEN 'pinned'
    WHEN b.stored_at >= :started THEN 'recent'
    WHEN u.stored_at IS DISTINCT FROM b.stored_at THEN 'new'
    WHEN u.found_at > :cutoff THEN 'waiting'
    WHEN b.scope = ANY (:busy) AND b.stored_at > now() - interval '1 hour' THEN 'waiting'
    ELSE 'due' END AS state, b.stored_at
FROM (SELECT * FROM stepstore._sized_blob WHERE id > :after ORDER BY id LIMIT 5000) b
LEFT JOIN LATERAL (SELECT * FROM stepstore._unneeded WHERE blob = b.id OFFSET 0) u ON true
ORDER BY b.id
"""
_NOTE_UNNEEDED = """
WITH cleared AS (DELETE FROM stepstore._unneeded WHERE blob = ANY (:needed))
INSERT INTO stepstore._unneeded
SELECT *, clock_timestamp() FROM unnest(CAST(:ids AS uuid[]), CAST(:stored AS timestamptz[]))
ON CONFLICT (blob) DO UPDATE SET stored_at = excluded.stored_at, found_at = excluded.found_at
"""
_DUE_SCOPES = """
SELECT id, namespace, name FROM stepstore._scope s
WHERE id > :after AND exact_name IS NULL AND EXISTS (
    SELECT FROM stepstore._blob b JOIN stepstore._unneeded u ON u.blob = b.id
    WHERE b.scope = s.id AND u.found_at <= :cutoff OFFSET 0
) ORDER BY id LIMIT 1000
"""
_LEANERS = """
SELECT lean.* FROM unnest(CAST(:ids AS uuid[])) given (id),
    LATERAL (SELECT blob, base FROM stepstore._lean WHERE base = given.id OFFSET 0) lean
"""
_ORPHANS = """
SELECT url, size FROM stepstore._object o
WHERE url > :after AND noted_at <= :cutoff
    AND NOT EXISTS (SELECT FROM stepstore._blob WHERE object = o.url OFFSET 0)
ORDER BY url LIMIT 1000
"""
# A recorded call is read by a retry, while its run is open, or by a resume, until the thread has
# moved past its checkpoint. Outside a workflow, that checkpoint may not have been written yet.
_DROP_CALLS = """
DELETE FROM stepstore._call c USING stepstore._run r WHERE r.id = c.run AND r.due_at IS NULL
    AND CASE
        WHEN c.checkpoint IS NULL THEN true
        WHEN EXISTS (SELECT FROM stepstore._checkpoint
            WHERE (session, ns, id) = (c.session, '', c.checkpoint))
        THEN EXISTS (SELECT FROM stepstore._checkpoint
            WHERE (session, ns, parent_id) = (c.session, '', c.checkpoint))
        ELSE r.workflow IS NOT NULL OR EXISTS (SELECT FROM stepstore._checkpoint
            WHERE (session, ns) = (c.session, '') AND id > c.checkpoint)
    END
"""
_DROP_EMPTY_SCOPES = """
    DELETE FROM stepstore._scope WHERE id IN (
        SELECT id FROM stepstore._scope s WHERE active_at IS NULL
            AND NOT EXISTS (SELECT FROM stepstore._blob WHERE scope = s.id)
            AND NOT EXISTS (SELECT FROM stepstore._run WHERE workflow = s.id)
            AND NOT EXISTS (SELECT FROM stepstore._run WHERE session = s.id)
            AND NOT EXISTS (SELECT FROM stepstore._checkpoint_write WHERE session = s.id)
            AND NOT EXISTS (SELECT FROM stepstore._hold WHERE session = s.id)
            AND NOT EXISTS (SELECT FROM stepstore._pruned_workflow WHERE session = s.id)
        FOR UPDATE SKIP LOCKED
    )
"""


@dataclass
class Amount:
    count: int = 0
    bytes: int = 0

    def add(self, size: int) -> None:
        self.count += 1
        self.bytes += size


@dataclass
class GcPlan:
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
    """Kept because other blobs lean on them."""
    rewritten: int = 0
    histories_read: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    """Why each object or blob that should have gone is still there. A later sweep tries again."""


async def collect(job: Job, grace: timedelta, apply: bool, adopt: bool) -> GcPlan:
    if adopt and not apply:
        raise ConfigurationError("Adopting a cluster changes the store, so it needs --apply.")
    plan = GcPlan(apply)
    async with job.logged("gc", apply) as details, job.lease():
        try:
            await _sweep(job, plan, grace, adopt)
        finally:
            details |= asdict(plan) | {"grace": grace, "failures": len(plan.failures)}
    return plan


async def _sweep(job: Job, plan: GcPlan, grace: timedelta, adopt: bool) -> None:
    started: datetime = (await job.fetch("SELECT clock_timestamp()"))[0][0]
    cutoff = started - grace
    markers = await mark_all(job, deleting=True, adopt=adopt)
    for name, marker in markers.items():
        if problem := export_in_the_way(marker.temporal, await known_of(job, name)):
            raise RefusedError(f"Nothing was deleted. {problem}")
    busy = await _look_again(job, markers, cutoff)
    plan.histories_read = sum(marker.histories_read for marker in markers.values())
    if plan.applied:
        await job.fetch(_DROP_CALLS)
    due = await _classify(job, plan, started=started, cutoff=cutoff, busy=busy)

    leaners = await _leaners(job, list(due))
    if plan.applied and await _release(job, plan, due, leaners):
        leaners = await _leaners(job, list(due))
    kept = _leaned_on(due, leaners)
    for blob in kept:
        plan.bases.add(due[blob][1])
    # Leaners go before their bases, so every batch leaves the rest readable.
    graph = {blob: leaners.get(blob, ()) for blob in due if blob not in kept}
    for batch in chunks(list(TopologicalSorter(graph).static_order()), _DELETE_BATCH):
        if plan.applied:
            batch = await job.database.transact(partial(_delete, batch), 60)
        for blob in batch:
            plan.deleted.add(due[blob][1])
        job.progress(f"{plan.deleted.count:,} of {len(graph):,} blobs")

    async for page in job.pages(_ORPHANS, "", cutoff=cutoff):
        if plan.applied:
            page = await job.database.transact(partial(_trash_orphans, page), 600)
        for row in page:
            plan.orphans.add(row["size"])
    if plan.applied:
        for _ in range(2):  # A pruned session's scope can go only after those of its workflows.
            await job.blobs.persist(partial(job.fetch, _DROP_EMPTY_SCOPES), 5)
        plan.failures |= (await empty_trash(job))[1]


async def _look_again(job: Job, markers: Mapping[str, Marker], cutoff: datetime) -> list[int]:
    """Ask after each workflow that is about to lose a blob, since visibility lags. Returns the
    scopes of the open ones, where a claim may be on its way into the history."""
    busy = []

    async def look(scope: Row) -> None:
        marker = markers.get(scope["namespace"])
        if marker and await marker.mark_latest(scope["name"]):
            busy.append(scope["id"])

    try:
        async for page in job.pages(_DUE_SCOPES, -1, cutoff=cutoff):
            await concurrently(look, page)
    except StepstoreError as error:
        raise RefusedError(f"Nothing was deleted. {error}") from error
    return busy


async def _classify(job: Job, plan: GcPlan, **params: object) -> dict[UUID, tuple[int, int]]:
    """Sort every blob into the plan, and return the scope and size of those that are due."""
    due: dict[UUID, tuple[int, int]] = {}
    amounts = {"claimed": plan.claimed, "pinned": plan.pinned}
    seen = 0
    async for page in job.pages(_CLASSIFY, NIL, **params):
        for row in page:
            if row["state"] == "due" and len(due) < _MOST_IN_A_SWEEP:
                due[row["id"]] = row["scope"], row["stored_size"]
            else:
                amounts.get(row["state"], plan.waiting).add(row["stored_size"])
        if plan.applied:
            new = [row for row in page if row["state"] == "new"]
            await job.fetch(
                _NOTE_UNNEEDED,
                needed=[row["id"] for row in page if row["listed"] and row["state"] in amounts],
                ids=[row["id"] for row in new],
                stored=[row["stored_at"] for row in new],
            )
        seen += len(page)
        job.progress(f"Checked {seen:,} blobs")
    return due


def _by_base(rows: Sequence[Row], leaners: dict[UUID, list[UUID]]) -> dict[UUID, list[UUID]]:
    for row in rows:
        leaners.setdefault(row["base"], []).append(row["blob"])
    return leaners


async def _leaners(job: Job, blobs: Sequence[UUID]) -> dict[UUID, list[UUID]]:
    leaners: dict[UUID, list[UUID]] = {}
    for batch in chunks(blobs, 5000):
        _by_base(await job.fetch(_LEANERS, ids=batch), leaners)
    return leaners


def _leaned_on(doomed: Collection[UUID], leaners: Mapping[UUID, list[UUID]]) -> set[UUID]:
    """The doomed blobs that a survivor leans on, directly or through other doomed ones."""
    kept: set[UUID] = set()
    for blob in TopologicalSorter(leaners).static_order():
        if blob in doomed and any(x in kept or x not in doomed for x in leaners.get(blob, ())):
            kept.add(blob)
    return kept


async def _release(
    job: Job, plan: GcPlan, due: Mapping[UUID, tuple[int, int]], leaners: Mapping[UUID, list[UUID]]
) -> bool:
    """Encode survivors again where that frees space, or frees the last blobs of a scope."""
    by_scope: dict[int, list[UUID]] = defaultdict(list)
    for blob in _leaned_on(due, leaners):
        by_scope[due[blob][0]].append(blob)
    due_in = Counter(scope for scope, _ in due.values())
    rewriter = Rewriter(job)
    for scope, bases in by_scope.items():
        survivors = {x for base in bases for x in leaners[base] if x not in due}
        freed = sum(due[base][1] for base in bases)
        count = await job.fetch("SELECT count(*) FROM stepstore._blob WHERE scope = :id", id=scope)
        try:
            if count[0][0] == due_in[scope]:
                for blob in survivors:
                    await rewriter.save(await rewriter.without(blob, due))
                    plan.rewritten += 1
            elif len(survivors) <= _FEW_SURVIVORS and freed >= _WORTH_A_REWRITE * len(survivors):
                rewrites = [await rewriter.without(blob, due) for blob in survivors]
                if sum(rewrite.growth for rewrite in rewrites) < freed:
                    for rewrite in rewrites:
                        await rewriter.save(rewrite)
                        plan.rewritten += 1
        except (BlobError, ConfigurationError) as error:
            plan.failures[f"blob {bases[0].hex}"] = str(error)
    return plan.rewritten > 0


async def _delete(batch: Sequence[UUID], connection: Connection) -> list[UUID]:
    # Storing a blob again, pinning it or leaning on it all lock its row. A writer that got there
    # first is skipped, or seen by the next statement. One that comes later waits for this short
    # transaction, finds the blob gone, and writes it or does without it.
    locked = await connection.fetch(
        "SELECT id FROM stepstore._blob WHERE id = ANY (:ids) FOR UPDATE SKIP LOCKED",
        {"ids": batch},
    )
    unneeded = await connection.fetch(
        """
        SELECT b.id FROM stepstore._blob b WHERE b.id = ANY (:ids)
            AND b.stored_at = (SELECT stored_at FROM stepstore._unneeded WHERE blob = b.id)
            AND NOT EXISTS (SELECT FROM stepstore._mark WHERE blob = b.id OFFSET 0)
            AND NOT EXISTS (SELECT FROM stepstore._pin WHERE blob = b.id OFFSET 0)
        """,
        {"ids": [row["id"] for row in locked]},
    )
    doomed = {row["id"] for row in unneeded}
    leaners = _by_base(await connection.fetch(_LEANERS, {"ids": list(doomed)}), {})
    deleted = await connection.fetch(
        "DELETE FROM stepstore._blob WHERE id = ANY (:ids) RETURNING id, object",
        {"ids": list(doomed - _leaned_on(doomed, leaners))},
    )
    await connection.fetch(TRASH_OBJECTS, {"urls": [row["object"] for row in deleted]})
    return [row["id"] for row in deleted]


async def _trash_orphans(page: Sequence[Row], connection: Connection) -> list[Row]:
    urls = {"urls": [row["url"] for row in page]}
    await connection.fetch("SELECT FROM stepstore._object WHERE url = ANY (:urls) FOR UPDATE", urls)
    orphans = await connection.fetch(
        "SELECT url, size FROM stepstore._object o WHERE url = ANY (:urls) "
        "AND NOT EXISTS (SELECT FROM stepstore._blob WHERE object = o.url OFFSET 0)",
        urls,
    )
    await connection.fetch(TRASH_OBJECTS, {"urls": [row["url"] for row in orphans]})
    return orphans
