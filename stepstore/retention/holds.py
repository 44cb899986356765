"""Holds, which protect a session from prune and erase."""

from stepstore._util.text import escape_id, first_few
from stepstore.database import Database
from stepstore.errors import NotFoundError, RefusedError
from stepstore.retention.log import logged
from stepstore.sessions import hold_repository
from stepstore.sessions import repository as sessions
from stepstore.sessions.records import SessionRef
from stepstore.sessions.registry import unknown_session


async def place(database: Database, namespace: str, name: str, reason: str | None) -> None:
    if not (session := await sessions.find(database, namespace, name)):
        raise unknown_session(name, namespace)
    if not session.is_session:
        await _require_pruned_session(database, session)
    async with logged(database, "hold") as details:
        details["session"] = session.digest
        await hold_repository.place_hold(database, session.id, reason)


async def _require_pruned_session(database: Database, scope: SessionRef) -> None:
    """What remains of a pruned session can still be erased, so it can still be held."""
    served = await sessions.served_by(database, scope.id)
    if not served and await sessions.was_removed(database, scope.digest):
        return
    names = first_few([escape_id(session.name) for session in served])
    raise RefusedError(
        f"Nothing was held: {escape_id(scope.name)} is a workflow id, not a session. "
        + (f"Hold the sessions that it served: {names}." if served else "It has served no session.")
    )


async def release(database: Database, namespace: str, name: str) -> None:
    if not (session := await sessions.find(database, namespace, name)):
        raise unknown_session(name, namespace)
    if name not in [
        each.session_id for each in await hold_repository.holds(database, [session.id])
    ]:
        raise NotFoundError(f"Session {escape_id(name)} is not held.")
    async with logged(database, "release") as details:
        details["session"] = session.digest
        await hold_repository.release_hold(database, session.id)
