"""The SQL of streams."""

from collections.abc import Sequence
from datetime import timedelta
from uuid import UUID

from stepstore.database import Executor, UnitOfWork
from stepstore.database.unit_of_work import IF_ALLOWED


def add_stream(work: UnitOfWork, id: UUID, session: int, keep: timedelta) -> None:
    work.add(
        "stream",
        f"INSERT INTO $_stream (id, session, keep) SELECT :id, :session, :keep WHERE {IF_ALLOWED} "
        "ON CONFLICT DO NOTHING",
        id=id,
        session=session,
        keep=keep,
    )


def append(work: UnitOfWork, stream: UUID, blob: UUID, batch: UUID) -> None:
    # The stream's row stays locked until the commit, so batches become visible in their order.
    work.add(
        "grown",
        f"UPDATE $_stream SET length = length + 1 WHERE id = :id AND {IF_ALLOWED} RETURNING length",
        id=stream,
    )
    work.add(
        "batch",
        "INSERT INTO $_stream_batch (stream, position, blob, id) "
        "SELECT :stream, length, :blob, :id FROM grown ON CONFLICT DO NOTHING",
        stream=stream,
        blob=blob,
        id=batch,
    )


async def exists(db: Executor, id: UUID) -> bool:
    return await db.exists("SELECT FROM $_stream WHERE id = :id", id=id)


async def batches(
    db: Executor, places: Sequence[tuple[UUID, int]], limit: int
) -> list[dict[int, UUID]]:
    """For each stream and position, the blobs from there on, by their positions."""
    rows = await db.fetch(
        """
        SELECT place, found.position, blob
        FROM unnest(CAST(:ids AS uuid[]), CAST(:positions AS int[])) WITH ORDINALITY
            wanted (id, position, place), LATERAL (
            SELECT position, blob FROM $_stream_batch
            WHERE stream = wanted.id AND position >= wanted.position ORDER BY position LIMIT :limit
        ) found ORDER BY found.position
        """,
        ids=[id for id, _ in places],
        positions=[position for _, position in places],
        limit=limit,
    )
    blobs: list[dict[int, UUID]] = [{} for _ in places]
    for place, position, blob in rows:
        blobs[place - 1][position] = blob
    return blobs


async def delete_streams(db: Executor, session: int) -> None:
    await db.fetch("DELETE FROM $_stream WHERE session = :session", session=session)


async def delete_expired_streams(db: Executor) -> None:
    """A stream from revision 0002 has no graph run, and goes by its workflow's end."""
    await db.fetch(
        """
        DELETE FROM $_stream s WHERE CASE
            WHEN EXISTS (SELECT FROM $_graph_run WHERE id = s.id)
            THEN (SELECT ended_at FROM $_graph_run WHERE id = s.id) + keep < now()
            WHEN run IS NULL THEN true
            ELSE EXISTS (SELECT FROM $_run WHERE id = s.run AND closed_at + keep < now()
                AND status <> 'continued_as_new') END
        """
    )
