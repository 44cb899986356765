"""Holds, which protect a session from prune and erase."""

from dataclasses import dataclass
from datetime import datetime

from stepstore.database import Row
from stepstore.errors import NotFoundError, RefusedError
from stepstore.retention import sessions
from stepstore.retention.job import Job
from stepstore.storage_driver.scopes import exact_name
from stepstore.text import escape_id, sql_safe

_MOST_NAMED = 20


@dataclass(frozen=True, slots=True)
class Hold:
    namespace: str
    session_id: str
    placed_at: datetime
    reason: str | None


async def place(job: Job, namespace: str, name: str, reason: str | None) -> None:
    session = await sessions.find(job, namespace, name)
    if session["active_at"] is None:
        await _require_pruned_session(job, session)
    async with job.logged("hold") as details:
        details["session"] = session["digest"]
        await job.fetch(
            "INSERT INTO stepstore._hold AS old (session, reason) VALUES (:session, :reason) "
            "ON CONFLICT (session) DO UPDATE SET reason = coalesce(excluded.reason, old.reason)",
            session=session["id"],
            reason=reason and sql_safe(reason),
        )


async def _require_pruned_session(job: Job, scope: Row) -> None:
    """What remains of a pruned session can still be erased, so it can still be held."""
    served = await sessions.served_by(job, scope["id"])
    if not served and await job.fetch(
        "SELECT FROM stepstore._tombstone WHERE digest = :digest", digest=scope["digest"]
    ):
        return
    names = ", ".join(escape_id(exact_name(session)) for session in served[:_MOST_NAMED])
    if len(served) > _MOST_NAMED:
        names += f" and {len(served) - _MOST_NAMED:,} more"
    raise RefusedError(
        f"Nothing was held: {escape_id(exact_name(scope))} is a workflow id, not a session. "
        + (f"Hold the sessions that it served: {names}." if served else "It has served no session.")
    )


async def release(job: Job, namespace: str, name: str) -> None:
    session = await sessions.find(job, namespace, name)
    if not session["held"]:
        raise NotFoundError(f"Session {escape_id(name)} is not held.")
    async with job.logged("release") as details:
        details["session"] = session["digest"]
        await job.fetch("DELETE FROM stepstore._hold WHERE session = :id", id=session["id"])


async def list_all(job: Job) -> list[Hold]:
    rows = await job.fetch(
        "SELECT * FROM stepstore._hold h JOIN stepstore._scope s ON s.id = h.session "
        "ORDER BY placed_at"
    )
    return [
        Hold(row["namespace"], exact_name(row), row["placed_at"], row["reason"]) for row in rows
    ]
