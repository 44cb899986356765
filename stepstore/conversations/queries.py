"""SQL that reads a session's messages for `store.history`."""

from dataclasses import fields

from stepstore.conversations.rows import Mention, RootCheckpoint
from stepstore.database import Executor, Row

_MENTIONS = """
SELECT m.*, a.delta #> CAST(m.copy_path AS text[]) AS copy,
    (SELECT CAST(id AS text) FROM $_run WHERE id = m.first_run AND workflow IS NOT NULL) AS run_id
FROM $_mention m,
    LATERAL (SELECT delta FROM $_attempt WHERE (run, key, attempt) = (m.run, m.key, m.attempt)) a
WHERE session = :session
"""


def _mention(row: Row) -> Mention:
    return Mention(*(row[field.name] for field in fields(Mention)))


async def page(db: Executor, session: int, limit: int | None, offset: int) -> list[Mention]:
    """The last version of each message, and then those of its calls that ran otherwise."""
    rows = await db.fetch(
        f"""
        {_MENTIONS} AND (is_shown OR kind = 'ran') AND position > CAST(:offset AS bigint)
            AND coalesce(position - :offset <= CAST(:limit AS bigint), true)
        ORDER BY position, kind = 'ran', turn
        """,
        session=session,
        limit=limit,
        offset=offset,
    )
    return list(map(_mention, rows))


async def mentions(db: Executor, session: int) -> list[Mention]:
    query = f"{_MENTIONS} AND position IS NOT NULL ORDER BY turn"
    return list(map(_mention, await db.fetch(query, session=session)))


async def calls(db: Executor, session: int, digests: list[int]) -> list[tuple[int, int, int]]:
    """For each call with one of these digests: that, its message's position and its place there."""
    rows = await db.fetch(
        """
        SELECT t.call, m.position, t.place FROM $_mention m
        JOIN $_tool_call t USING (run, key, attempt, number)
        WHERE m.session = :session AND m.is_shown AND t.kind = 'call' AND t.call = ANY (:digests)
        """,
        session=session,
        digests=digests,
    )
    return [(call, position, place) for call, position, place in rows]


async def root_checkpoints(db: Executor, session: int) -> list[RootCheckpoint]:
    """Oldest first."""
    query = "SELECT id, parent_id, written_at FROM $_checkpoint WHERE session = :id AND ns = ''"
    return [RootCheckpoint(*row) for row in await db.fetch(f"{query} ORDER BY id", id=session)]


async def root_nodes(db: Executor, session: int) -> set[str]:
    """Those of the root graph whose steps are on record."""
    return set(
        await db.column(
            "SELECT DISTINCT node FROM $_attempt "
            "WHERE session = :session AND checkpoint_ns IS NULL AND node IS NOT NULL",
            session=session,
        )
    )
