"""SQL that finds the steps which have been added or corrected since a cursor."""

from collections import defaultdict
from uuid import UUID

from stepstore.database import Executor
from stepstore.history.cursor import Cursor
from stepstore.history_sink.rows import id_in_key
from stepstore.sessions.records import SessionRef
from stepstore.sessions.repository import SESSION_REFS, session_ref

# A row's `xmin` has only the low 32 bits of its transaction's id.
_WAS_UNCOMMITTED = """NOT pg_visible_in_snapshot(CAST(CAST(greatest(0, (
    SELECT newest - ((newest - CAST(CAST({row}.xmin AS text) AS bigint)) & 4294967295) FROM ids
)) AS text) AS xid8), CAST(CAST(:snapshot AS text) AS pg_snapshot))"""


def _is_newer(row: str, column: str, longest: str = "2 hours") -> str:
    """Whether a row changed after the cursor was taken, or was still uncommitted then.

    A row may be committed up to `longest` after its time, which only the snapshot reveals. The time
    is needed too, since a restore from a dump numbers transactions anew.
    """
    return f"""({row}.{column} > CAST(:at AS timestamptz) - interval '{longest}'
        AND ({row}.{column} >= :at OR {_WAS_UNCOMMITTED.format(row=row)}))"""


async def store_id(db: Executor) -> str:
    return str(await db.value("SELECT id FROM $_store"))


async def cursor_now(db: Executor, subject: str, namespace: str) -> Cursor:
    ((at, snapshot, passes),) = await db.fetch(
        """
        SELECT statement_timestamp(), CAST(pg_current_snapshot() AS text), (
            SELECT jsonb_object_agg(r.id, r.passes) FROM $_run r JOIN $_scope s ON s.id = r.session
            WHERE r.due_at IS NOT NULL AND s.namespace = :namespace
                AND EXISTS (SELECT FROM $_attempt WHERE run = r.id AND pass >= r.passes))
        """,
        namespace=namespace,
    )
    return Cursor(subject, at, snapshot, {UUID(run): n for run, n in (passes or {}).items()})


async def changed_steps(
    db: Executor, namespace: str, cursor: Cursor
) -> dict[SessionRef, set[tuple[UUID, str]] | None]:
    """By session: each step's run and activity id, or None for all its steps."""
    rows = await db.fetch(
        f"""
        WITH ids AS (
            SELECT CAST(CAST(pg_snapshot_xmax(pg_current_snapshot()) AS text) AS bigint) AS newest
        ), changed AS (
            SELECT session, run, key FROM $_attempt a WHERE {_is_newer("a", "changed_at")}
            UNION SELECT a.session, a.run, a.key
                FROM unnest(CAST(:runs AS uuid[]), CAST(:passes AS int[])) earlier (run, passes)
                JOIN $_run r ON r.id = earlier.run AND r.passes > earlier.passes
                JOIN $_attempt a ON a.run = r.id AND a.pass >= earlier.passes AND a.pass < r.passes
            -- An attempt that Temporal has given up on may still add to its step's tokens.
            UNION SELECT session, run, key FROM $_model_call c
                WHERE run IS NOT NULL AND {_is_newer("c", "called_at", "1 day")}
            UNION SELECT id, NULL, NULL FROM $_session s WHERE {_is_newer("s", "changed_at")}
        )
        SELECT ref.*, run, key FROM changed JOIN ({SESSION_REFS}) ref ON ref.id = session
        WHERE namespace = :namespace AND is_session ORDER BY id
        """,
        namespace=namespace,
        at=cursor.at,
        snapshot=cursor.snapshot,
        runs=list(cursor.passes),
        passes=list(cursor.passes.values()),
    )
    keys: dict[SessionRef, set[tuple[UUID, str]]] = defaultdict(set)
    for row in rows:
        keys[session_ref(row)].add((row["run"], id_in_key(row["key"] or "")))
    whole = {row["id"] for row in rows if row["run"] is None}
    return {session: None if session.id in whole else own for session, own in keys.items()}
