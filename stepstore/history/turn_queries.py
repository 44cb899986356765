"""SQL for what surrounds a session's messages: its turns, their cost, and where they broke off."""

from bisect import bisect_right
from datetime import datetime
from uuid import UUID

from stepstore.database import Executor
from stepstore.history.records import EarlyEnd, Spend, Turn, step_key
from stepstore.history.session_queries import search_terms
from stepstore.sessions.records import SessionRef

# A turn begins with an input that has a user's message. In a chat that waits at an interrupt, a
# node adds that message, and the turn then begins where the last answer ended.
_TURNS = """
SELECT min(position), began FROM $_scope s, LATERAL (
    SELECT position, role, CASE
        WHEN activity_id IS NULL THEN created_at
        WHEN role = 'user' AND lag(role, 1, 'system') OVER earlier IN ('assistant', 'system')
            THEN lag(created_at, 1, created_at) OVER earlier
    END AS began
    FROM $messages WHERE namespace = s.namespace AND session_id = s.name AND agent IS NULL
    WINDOW earlier AS (ORDER BY position)
) said
WHERE s.id = :session AND began IS NOT NULL
GROUP BY began HAVING bool_or(role = 'user') ORDER BY 1
"""


async def turns(db: Executor, session: SessionRef) -> list[Turn]:
    found = await db.fetch(_TURNS, session=session.id)
    starts, spent = [began for _, began in found], [Spend()] * len(found)
    query = """
        SELECT called_at, total_tokens, CAST(cost AS float8), unpriced_calls
        FROM $_call_figures WHERE session = :session
    """
    for called_at, *figures in await db.fetch(query, session=session.id) if found else ():
        spent[max(bisect_right(starts, called_at) - 1, 0)] += Spend(*figures)
    return [Turn(n + 1, position, began, spent[n]) for n, (position, began) in enumerate(found)]


async def step_spends(db: Executor, session: SessionRef) -> dict[str, tuple[str, Spend]]:
    rows = await db.fetch(
        """
        SELECT run, key, coalesce(checkpoint_ns, ''),
            CAST(coalesce(sum(input_tokens + output_tokens), 0) AS bigint),
            CAST(sum(cost) AS float8), count(*) - count(cost)
        FROM $_attempt_call WHERE session = :session GROUP BY run, key, checkpoint_ns
        """,
        session=session.id,
    )
    return {step_key(run, key): (ns, Spend(*figures)) for run, key, ns, *figures in rows}


async def early_ends(db: Executor, session: SessionRef) -> list[EarlyEnd]:
    query = "SELECT early_ends FROM $_thread WHERE session = :session"
    ends = await db.value(query, session=session.id) or ()
    return [EarlyEnd(datetime.fromisoformat(at), status, error) for at, status, error in ends]


async def unstarted_inputs(db: Executor, session: SessionRef, limit: int) -> dict[str, UUID]:
    rows = await db.fetch(
        """
        SELECT name, input FROM $_graph_run
        WHERE session = :session AND started_at IS NULL AND input IS NOT NULL
            AND method = 'run' AND status <> 'rolled_back'
        ORDER BY position LIMIT :limit
        """,
        session=session.id,
        limit=limit,
    )
    return {row["name"]: row["input"] for row in rows}


async def likely_positions(db: Executor, session: SessionRef, search: str) -> list[int]:
    return await db.column(
        """
        WITH found AS MATERIALIZED (
            SELECT run, key, attempt, count(*) AS terms
            FROM $_attempt, unnest(CAST(:terms AS text[])) term
            WHERE session = :session AND words @> CAST(term AS int[]) GROUP BY run, key, attempt
        )
        SELECT position FROM $_mention JOIN found USING (run, key, attempt)
        WHERE session = :session AND position IS NOT NULL
        GROUP BY position ORDER BY max(terms) DESC, position
        """,
        session=session.id,
        terms=search_terms(search),
    )
