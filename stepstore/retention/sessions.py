"""Finding a session, and removing its rows."""

from uuid import UUID

from stepstore.database import Connection, Row
from stepstore.history_sink.reads import unknown_session
from stepstore.retention.job import Job
from stepstore.text import name_digest

DELETE_CALLS = """
DELETE FROM stepstore._call
WHERE session = :session
    OR (session IS NULL AND run IN (SELECT run FROM stepstore._session_run WHERE session = :session))
"""
DELETE_CHECKPOINTS = (
    "DELETE FROM stepstore._checkpoint_write WHERE session = :session",
    "DELETE FROM stepstore._checkpoint WHERE session = :session",
)
_DELETE_HISTORY = (
    """
    INSERT INTO stepstore._pruned_workflow
    SELECT CAST(:session AS bigint), workflow FROM stepstore._run WHERE workflow <> :session
        AND id = ANY (ARRAY(SELECT run FROM stepstore._session_run WHERE session = :session))
    ON CONFLICT DO NOTHING
    """,
    DELETE_CALLS,
    *DELETE_CHECKPOINTS,
    "DELETE FROM stepstore._attempt WHERE session = :session",
    # A run that also served another session passes to that one.
    """
    UPDATE stepstore._run r SET session = other.session FROM stepstore._session_run other
    WHERE r.session = :session AND NOT r.only_loaded AND other.run = r.id AND other.session <> :session
        AND other.run = ANY (ARRAY(SELECT id FROM stepstore._run WHERE session = :session))
    """,
    "DELETE FROM stepstore._run WHERE session = :session AND NOT only_loaded",
    "UPDATE stepstore._scope SET active_at = NULL, loaded_at = NULL WHERE id = :session",
    """
    INSERT INTO stepstore._tombstone VALUES (:digest, clock_timestamp())
    ON CONFLICT (digest) DO UPDATE SET removed_at = excluded.removed_at
    """,
)
_SERVED_BY = """
SELECT id, name, exact_name FROM stepstore._scope WHERE id = ANY (ARRAY(
    SELECT session FROM stepstore._session_run
    WHERE run = ANY (ARRAY(SELECT id FROM stepstore._run WHERE workflow = :workflow))
    UNION SELECT session FROM stepstore._pruned_workflow WHERE workflow = :workflow
    UNION SELECT id FROM stepstore._scope WHERE id = :workflow AND active_at IS NOT NULL
)) ORDER BY name
"""


async def find(job: Job, namespace: str, name: str) -> Row:
    for row in await job.fetch(
        "SELECT *, EXISTS (SELECT FROM stepstore._hold WHERE session = s.id) AS held "
        "FROM stepstore._scope s WHERE digest = :digest",
        digest=name_digest(namespace, name),
    ):
        return row
    raise unknown_session(name, namespace)


async def served_by(job: Job, workflow: int) -> list[Row]:
    """The sessions, pruned ones too, whose steps or checkpoints a workflow id has written."""
    return await job.fetch(_SERVED_BY, workflow=workflow)


async def lock(connection: Connection, session: int) -> None:
    """Every write to a session, and every hold, takes a lock on its row that this one excludes."""
    await connection.fetch(
        "SELECT FROM stepstore._scope WHERE id = :session FOR UPDATE", {"session": session}
    )


async def delete_history(connection: Connection, session: int, digest: UUID) -> None:
    for statement in _DELETE_HISTORY:
        await connection.fetch(statement, {"session": session, "digest": digest})
