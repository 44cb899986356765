"""SQL on retention's own tables: the lease, the log, the marks and the unneeded blobs."""

import json
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from sqlalchemy import delete, func, select, update

from stepstore._util.text import name_digest, sql_safe
from stepstore.database import Executor, Row
from stepstore.database.statements import among
from stepstore.database.tables import holder, lease, log, mark
from stepstore.retention.records import ClaimHolder, ClassifiedBlob, ScanPosition, StoredClaimHolder

_FIRST_UUID = UUID(int=0)

# The lease and the log


async def take_lease(db: Executor, owner: UUID, seconds: int) -> bool:
    """Take or renew it."""
    return await db.exists(
        """
        INSERT INTO $_lease AS lease (name, owner, expires_at)
        VALUES ('sweep', :owner, now() + make_interval(secs => :seconds))
        ON CONFLICT (name) DO UPDATE SET owner = :owner, expires_at = excluded.expires_at
        WHERE lease.owner = :owner OR lease.expires_at < now()
        RETURNING owner
        """,
        owner=owner,
        seconds=seconds,
    )


async def release_lease(db: Executor, owner: UUID) -> None:
    await db.fetch(delete(lease).where(lease.c.owner == owner))


async def start_log_entry(db: Executor, entry: UUID, action: str) -> None:
    await db.fetch(
        "WITH keyed AS (INSERT INTO $_log_key DEFAULT VALUES ON CONFLICT DO NOTHING) "
        "INSERT INTO $_log (id, action) VALUES (:id, :action) ON CONFLICT DO NOTHING",
        id=entry,
        action=action,
    )


async def update_log_entry(
    db: Executor, entry: UUID, outcome: str, details: Mapping[str, Any]
) -> None:
    ended_at = None if outcome == "started" else func.clock_timestamp()
    change = update(log).where(log.c.id == entry).values(outcome=outcome, ended_at=ended_at)
    await db.fetch(change.values(details=json.dumps(details, default=str)))


# Holders and their marks


def holder_id(namespace: str, input_of_run: ClaimHolder) -> UUID:
    return name_digest(namespace, input_of_run.kind, input_of_run.name, input_of_run.run_id)


def _holder(row: Row) -> StoredClaimHolder:
    named = (
        None
        if row["name"] is None
        else ClaimHolder(row["kind"], row["name"].decode(), row["run_id"])
    )
    position = ScanPosition(
        row["status"],
        row["closed_at"],
        row["read_event"],
        row["read_event_stamp"],
        row["schedule"],
        row["is_idle"],
    )
    return StoredClaimHolder(row["id"], row["namespace"], row["kind"], named, position)


async def save_holder(
    db: Executor,
    namespace: str,
    saved: ClaimHolder,
    position: ScanPosition,
    blobs: Collection[UUID],
) -> bool:
    """A run's marks are added to, and any other holder's replaced. True if the holder is new."""
    is_new: bool = await db.value(
        """
        WITH saved AS (
            INSERT INTO $_holder AS old
                (id, namespace, kind, name_digest, name, run_id, schedule, status, closed_at,
                read_event, read_event_stamp, is_idle)
            VALUES (:id, :namespace, :kind, :name_digest,
                CASE WHEN cardinality(CAST(:blobs AS uuid[])) > 0 THEN CAST(:name AS bytea) END,
                :run_id, :schedule, :status, :closed_at, :read_event, :stamp, :is_idle)
            ON CONFLICT (id) DO UPDATE SET name = coalesce(old.name, excluded.name),
                schedule = coalesce(old.schedule, excluded.schedule), status = excluded.status,
                closed_at = excluded.closed_at, read_event = excluded.read_event,
                read_event_stamp = excluded.read_event_stamp, is_idle = excluded.is_idle
            RETURNING id, xmax = 0 AS is_new
        ), replaced AS (
            DELETE FROM $_mark WHERE holder = :id AND :kind <> 'run' AND blob <> ALL (:blobs)
        ), added AS (
            INSERT INTO $_mark (holder, blob) SELECT :id, unnest(:blobs) ON CONFLICT DO NOTHING
        )
        SELECT is_new FROM saved
        """,
        id=holder_id(namespace, saved),
        namespace=namespace,
        kind=saved.kind,
        name_digest=name_digest(namespace, saved.name),
        name=saved.name.encode(),
        run_id=saved.run_id,
        schedule=position.schedule,
        status=position.status,
        closed_at=position.closed_at,
        read_event=position.event,
        stamp=position.event_stamp,
        is_idle=position.is_idle,
        blobs=list(blobs),
    )
    return is_new


async def forget_holder(db: Executor, gone: UUID) -> None:
    """Drop a holder and its marks, unless it is its schedule's last run to succeed or to fail.

    A schedule passes that result or failure to its next run, and its description shows neither.
    """
    await db.fetch(
        """
        DELETE FROM $_holder gone WHERE id = :id AND NOT (
            gone.closed_at IS NOT NULL
            AND EXISTS (SELECT FROM $_holder WHERE id = gone.schedule)
            AND NOT EXISTS (
                SELECT FROM $_holder later WHERE later.schedule = gone.schedule
                    AND later.status = gone.status AND later.closed_at > gone.closed_at
            )
        )
        """,
        id=gone,
    )


async def delete_holder(db: Executor, deleted: UUID) -> None:
    await db.fetch(delete(holder).where(holder.c.id == deleted))


async def read_holders_again(db: Executor, namespace: str) -> None:
    await db.fetch(update(holder).where(holder.c.namespace == namespace).values(read_event=0))


async def positions(db: Executor, ids: Collection[UUID]) -> dict[UUID, ScanPosition]:
    rows = await db.fetch("SELECT * FROM $_holder WHERE id = ANY (:ids)", ids=list(ids))
    return {row["id"]: _holder(row).position for row in rows}


async def holders_in(
    db: Executor, namespace: str, runs: bool
) -> AsyncIterator[list[StoredClaimHolder]]:
    """Pages of its runs, or of its other holders."""
    async for page in db.pages(
        "SELECT * FROM $_holder WHERE id > :after AND namespace = :namespace "
        "AND (kind = 'run') = :runs ORDER BY id LIMIT 2000",
        _FIRST_UUID,
        namespace=namespace,
        runs=runs,
    ):
        yield list(map(_holder, page))


async def holders_of(db: Executor, blobs: Collection[UUID]) -> list[StoredClaimHolder]:
    marking = select(mark.c.holder).where(among(mark.c.blob, blobs))
    return list(map(_holder, await db.fetch(select(holder).where(holder.c.id.in_(marking)))))


async def holds_claims(db: Executor, namespace: str) -> bool:
    named = select(holder.c.id).where(holder.c.namespace == namespace, holder.c.name.is_not(None))
    return await db.exists(named.limit(1))


async def has_unread_result(db: Executor, namespace: str, workflow_id: str, prefix: str) -> bool:
    """Whether a workflow's result was never read, and may be a claim.

    It may be if some workflow id that starts with `prefix` owns blobs.
    """
    return await db.exists(
        """
        SELECT WHERE NOT EXISTS (
            SELECT FROM $_holder WHERE name_digest = :last
                AND closed_at IS NOT NULL AND status <> 'continued_as_new'
        ) AND EXISTS (
            SELECT FROM $_scope s JOIN $_blob b ON b.scope = s.id
            WHERE s.namespace = :namespace AND starts_with(s.name, :prefix)
        )
        """,
        last=name_digest(namespace, workflow_id),
        namespace=namespace,
        prefix=sql_safe(prefix),
    )


# Unneeded blobs. OFFSET 0 makes Postgres look each blob up by its key. Otherwise it may hash the
# whole table for every page, which is quadratic.


async def classify_blobs(
    db: Executor, started: datetime, cutoff: datetime, open_scopes: Sequence[int]
) -> AsyncIterator[list[ClassifiedBlob]]:
    """`open_scopes` are the scopes of open workflows."""
    query = """
        SELECT b.id, b.scope, b.stored_size, u.blob IS NOT NULL AS listed, CASE
            WHEN EXISTS (SELECT FROM $_mark WHERE blob = b.id OFFSET 0) THEN 'claimed'
            WHEN EXISTS (SELECT FROM $_pin WHERE blob = b.id OFFSET 0) THEN 'pinned'
            WHEN b.stored_at >= :started THEN 'recent'
            WHEN u.stored_at IS DISTINCT FROM b.stored_at THEN 'new'
            WHEN u.found_at > :cutoff THEN 'waiting'
            WHEN b.scope = ANY (:open_scopes) AND b.stored_at > now() - interval '1 hour' THEN 'waiting'
            ELSE 'due' END AS state, b.stored_at
        FROM (SELECT * FROM $_sized_blob WHERE id > :after ORDER BY id LIMIT 5000) b
        LEFT JOIN LATERAL (SELECT * FROM $_unneeded WHERE blob = b.id OFFSET 0) u ON true
        ORDER BY b.id
        """
    async for page in db.pages(
        query, _FIRST_UUID, started=started, cutoff=cutoff, open_scopes=open_scopes
    ):
        yield [ClassifiedBlob(*row) for row in page]


async def note_unneeded(
    db: Executor, unneeded: Sequence[ClassifiedBlob], needed_again: Sequence[UUID]
) -> None:
    await db.fetch(
        """
        WITH cleared AS (DELETE FROM $_unneeded WHERE blob = ANY (:needed))
        INSERT INTO $_unneeded (blob, stored_at, found_at)
        SELECT *, clock_timestamp() FROM unnest(CAST(:ids AS uuid[]), CAST(:stored AS timestamptz[]))
        ON CONFLICT (blob) DO UPDATE SET stored_at = excluded.stored_at, found_at = excluded.found_at
        """,
        needed=needed_again,
        ids=[blob.id for blob in unneeded],
        stored=[blob.stored_at for blob in unneeded],
    )


async def still_unneeded(db: Executor, ids: Sequence[UUID]) -> list[UUID]:
    return await db.column(
        """
        SELECT b.id FROM $_blob b WHERE b.id = ANY (:ids)
            AND b.stored_at = (SELECT stored_at FROM $_unneeded WHERE blob = b.id)
            AND NOT EXISTS (SELECT FROM $_mark WHERE blob = b.id OFFSET 0)
            AND NOT EXISTS (SELECT FROM $_pin WHERE blob = b.id OFFSET 0)
        """,
        ids=ids,
    )


async def scopes_with_due_blobs(
    db: Executor, cutoff: datetime
) -> AsyncIterator[list[tuple[int, str, str]]]:
    """Pages of ids, namespaces and names."""
    query = """
        SELECT id, namespace, name FROM $_scope s
        WHERE id > :after AND exact_name IS NULL AND EXISTS (
            SELECT FROM $_blob b JOIN $_unneeded u ON u.blob = b.id
            WHERE b.scope = s.id AND u.found_at <= :cutoff OFFSET 0
        ) ORDER BY id LIMIT 1000
        """
    async for page in db.pages(query, -1, cutoff=cutoff):
        yield [(scope, namespace, name) for scope, namespace, name in page]
