"""SQL on holds, which keep retention from a session."""

from collections.abc import Collection

from sqlalchemy import delete, func, select
from sqlalchemy.dialects.postgresql import insert

from stepstore._util.text import sql_safe
from stepstore.database import Executor
from stepstore.database.statements import among
from stepstore.database.tables import hold, scope
from stepstore.sessions.records import (
    Hold,
)
from stepstore.storage_driver.repository import exact_name


async def place_hold(db: Executor, session_id: int, reason: str | None) -> None:
    new = insert(hold).values(session=session_id, reason=reason and sql_safe(reason))
    kept_reason = func.coalesce(new.excluded.reason, hold.c.reason)
    await db.fetch(
        new.on_conflict_do_update(index_elements=["session"], set_={"reason": kept_reason})
    )


async def release_hold(db: Executor, session_id: int) -> None:
    await db.fetch(delete(hold).where(hold.c.session == session_id))


async def _with_callers(db: Executor, session_ids: Collection[int]) -> list[int]:
    """The thread of a remote graph that a node has called is part of that node's session."""
    return await db.column(
        """
        WITH RECURSIVE family (id) AS (
            SELECT unnest(CAST(:ids AS bigint[]))
            UNION SELECT s.id FROM family
            JOIN $_child_session c ON c.session = family.id JOIN $_scope s ON s.digest = c.parent
        ) SELECT id FROM family
        """,
        ids=list(session_ids),
    )


async def holds(db: Executor, session_ids: Collection[int] | None = None) -> list[Hold]:
    """Those that cover these sessions, or all, the oldest first."""
    query = select(hold, scope.c.namespace, scope.c.name, scope.c.exact_name).join(scope)
    if session_ids is not None:
        query = query.where(among(hold.c.session, await _with_callers(db, session_ids)))
    return [
        Hold(row["namespace"], exact_name(row), row["placed_at"], row["reason"])
        for row in await db.fetch(query.order_by(hold.c.placed_at))
    ]
