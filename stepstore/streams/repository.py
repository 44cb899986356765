"""The SQL of streams."""

import json
from collections.abc import Mapping
from datetime import timedelta
from uuid import UUID

from stepstore.database import Executor, UnitOfWork
from stepstore.streams.records import Batch, Origin

Counts = Mapping[str, int]
"""How many chunks the workflow has added in each lane."""


async def open_stream(db: Executor, id: UUID, run: UUID, session: int, keep: timedelta) -> None:
    """Each run opens it again after a continue-as-new, so that it expires with the last."""
    await db.fetch(
        "INSERT INTO $_stream (id, run, session, keep) VALUES (:id, :run, :session, :keep) "
        "ON CONFLICT (id) DO UPDATE SET run = excluded.run",
        id=id,
        run=run,
        session=session,
        keep=keep,
    )


def append_from_activity(work: UnitOfWork, id: UUID, blob: UUID, origin: Origin) -> None:
    # The stream's row stays locked until the commit, so batches become visible in their order.
    work.guard("UPDATE $_stream SET length = length + 1 WHERE id = :id RETURNING length", id=id)
    _add_batch(work, id, blob, origin)


def append_from_workflow(work: UnitOfWork, id: UUID, blob: UUID, old: Counts, new: Counts) -> None:
    """The work is allowed only if the stream's counts are still `old`."""
    work.guard(
        "UPDATE $_stream SET length = length + 1, counts = CAST(:new AS jsonb) "
        "WHERE id = :id AND counts = CAST(:old AS jsonb) RETURNING length",
        id=id,
        old=json.dumps(old),
        new=json.dumps(new),
    )
    _add_batch(work, id, blob, None)


def _add_batch(work: UnitOfWork, id: UUID, blob: UUID, origin: Origin | None) -> None:
    work.add(
        "batch",
        "INSERT INTO $_stream_batch (stream, position, blob, activity, attempt, number) "
        "SELECT :id, length, :blob, :activity, :attempt, :number FROM allowed ON CONFLICT DO NOTHING",
        id=id,
        blob=blob,
        activity=origin and origin.activity,
        attempt=origin and origin.attempt,
        number=origin and origin.number,
    )


async def counts(db: Executor, id: UUID) -> Counts | None:
    """None if there is no such stream."""
    row = await db.one("SELECT CAST(counts AS text) FROM $_stream WHERE id = :id", id=id)
    return json.loads(row[0]) if row else None


async def batches(db: Executor, id: UUID, position: int, limit: int) -> list[Batch]:
    rows = await db.fetch(
        """
        SELECT position, blob, EXISTS (
            SELECT FROM $_stream_batch retry
            WHERE (retry.stream, retry.activity) = (b.stream, b.activity)
                AND retry.attempt > b.attempt AND retry.position < b.position)
        FROM $_stream_batch b WHERE stream = :id AND position >= :position
        ORDER BY position LIMIT :limit
        """,
        id=id,
        position=position,
        limit=limit,
    )
    return [Batch(*row) for row in rows]


async def last_positions(db: Executor, ids: list[UUID]) -> dict[UUID, int]:
    rows = await db.fetch(
        "SELECT id, coalesce((SELECT max(position) FROM $_stream_batch WHERE stream = id), 0) "
        "FROM unnest(CAST(:ids AS uuid[])) id",
        ids=ids,
    )
    return {row[0]: row[1] for row in rows}


async def delete_streams(db: Executor, session: int) -> None:
    await db.fetch("DELETE FROM $_stream WHERE session = :session", session=session)


async def delete_expired_streams(db: Executor) -> None:
    await db.fetch(
        "DELETE FROM $_stream s USING $_run r WHERE r.id = s.run "
        "AND r.closed_at + s.keep < now() AND r.status <> 'continued_as_new'"
    )
