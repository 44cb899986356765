"""Asks each table's owner to delete its part of a session. The caller holds the scope's lock."""

from stepstore.checkpoints import call_repository
from stepstore.checkpoints import repository as checkpoints
from stepstore.database import Connection
from stepstore.history_sink import repository as steps
from stepstore.sessions import repository as sessions
from stepstore.sessions import run_repository
from stepstore.sessions.records import SessionRef
from stepstore.streams.repository import delete_streams
from stepstore.usage.repository import total_model_calls


async def delete_history(connection: Connection, session: SessionRef) -> None:
    """Delete a session's rows, and leave a tombstone. Its blobs stay, but no row needs them now."""
    await sessions.remember_workflows(connection, session.id)
    await run_repository.clear_run_errors(connection, session.id)
    await call_repository.delete_calls(connection, session.id)
    await delete_streams(connection, session.id)
    await checkpoints.delete_checkpoints(connection, session.id)
    await total_model_calls(connection, session.id, session.namespace)
    await steps.delete_steps(connection, session.id)
    await sessions.delete_session(connection, session)
