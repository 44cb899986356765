"""Holds, which protect a session from prune and erase."""

from dataclasses import dataclass
from datetime import datetime

from stepstore.errors import NotFoundError
from stepstore.retention import sessions
from stepstore.retention.job import Job
from stepstore.storage_driver.scopes import exact_name
from stepstore.text import escape_id, sql_safe


@dataclass(frozen=True, slots=True)
class Hold:
    namespace: str
    session_id: str
    placed_at: datetime
    reason: str | None


async def place(job: Job, namespace: str, name: str, reason: str | None) -> None:
    session = await sessions.find(job, namespace, name)
    async with job.logged("hold") as details:
        details["session"] = session["digest"]
        await job.fetch(
            "INSERT INTO stepstore._hold AS old (session, reason) VALUES (:session, :reason) "
            "ON CONFLICT (session) DO UPDATE SET reason = coalesce(excluded.reason, old.reason)",
            session=session["id"],
            reason=reason and sql_safe(reason),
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
