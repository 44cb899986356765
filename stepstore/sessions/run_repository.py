"""SQL on how far each run has been reconciled, and on how it ended."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, fields
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from sqlalchemy import delete, func, or_, select, update

from stepstore.database import Connection, Executor, Row
from stepstore.database.statements import among
from stepstore.database.tables import run, scope, stepless_run
from stepstore.sessions.records import RunProgress, RunRef, RunState
from stepstore.storage_driver.repository import exact_name


def _run_ref(row: Row) -> RunRef:
    return RunRef(exact_name(row), str(row["id"]), row["workflow_type"])


async def get_run(db: Executor, run_id: str) -> RunState | None:
    row = await db.one(
        "SELECT r.*, s.name, s.exact_name FROM $_run r JOIN $_scope s ON s.id = r.session "
        "WHERE r.id = :run",
        run=run_id,
    )
    if row is None:
        return None
    values: dict[str, Any] = {field.name: row[field.name] for field in fields(RunState)}
    values["session"] = exact_name(row)
    return RunState(**values)


async def run_ends(db: Executor, run_ids: Sequence[str]) -> dict[str, datetime | None]:
    """When each of these runs closed, for those that have a row."""
    rows = await db.fetch(select(run.c.id, run.c.closed_at).where(among(run.c.id, run_ids)))
    return {str(run_id): closed_at for run_id, closed_at in rows}


async def open_runs(db: Executor, namespace: str) -> list[RunRef]:
    """Those whose history has not been read to its end."""
    named = select(run.c.id, run.c.workflow_type, scope.c.name, scope.c.exact_name).join(
        scope, scope.c.id == run.c.workflow
    )
    query = named.where(run.c.due_at.is_not(None), scope.c.namespace == namespace)
    return list(map(_run_ref, await db.fetch(query)))


async def which_are_open(db: Executor, run_ids: Collection[str]) -> list[str]:
    query = select(run.c.id).where(among(run.c.id, run_ids), run.c.due_at.is_not(None))
    return list(map(str, await db.column(query)))


async def take_due_runs(db: Executor, namespace: str, limit: int) -> dict[RunRef, timedelta]:
    """Lease runs, which shares them out among workers. Returns each with how overdue it is."""
    # `due_at` stays, so that a run which keeps failing shows as lag.
    rows = await db.fetch(
        """
        WITH due AS (
            SELECT r.id, r.due_at, w.name, w.exact_name
            FROM $_run r JOIN $_scope w ON w.id = r.workflow
            WHERE r.due_at <= now() AND w.namespace = :namespace
                AND (r.leased_until IS NULL OR r.leased_until < now())
            ORDER BY r.due_at LIMIT :limit FOR NO KEY UPDATE OF r SKIP LOCKED
        )
        UPDATE $_run r SET leased_until = now() + interval '30 seconds' FROM due WHERE r.id = due.id
        RETURNING r.id, r.workflow_type, due.name, due.exact_name, now() - due.due_at AS lag
        """,
        namespace=namespace,
        limit=limit,
    )
    return {_run_ref(row): row["lag"] for row in rows}


async def reconcile_lag(db: Executor) -> timedelta:
    lag: timedelta | None = await db.value(select(func.now() - func.min(run.c.due_at)))
    return max(lag or timedelta(0), timedelta(0))


async def lock_pass(connection: Connection, known: RunState) -> bool:
    """Lock a run for one pass. False if another pass has come between."""
    return await connection.exists(
        "SELECT FROM $_run WHERE id = :run AND passes = :passes FOR NO KEY UPDATE",
        run=known.id,
        passes=known.passes,
    )


async def finish_pass(connection: Connection, run_id: UUID, progress: RunProgress) -> None:
    """Counting `passes` up settles every attempt that bears the old count."""
    # Each look is a call to Temporal, so a busy run gets one each time its age has doubled, up to a
    # minute apart. Its end prompts the last one.
    await connection.fetch(
        """
        UPDATE $_run r SET passes = passes + 1, reconciled_at = now(), leased_until = NULL,
            status = :status, reconciled_event = :last_event, reconciled_event_at = :last_event_at,
            resume_event = :resume_event, closed_at = :closed_at,
            started_at = coalesce(:started_at, started_at),
            error = CASE WHEN only_loaded OR EXISTS (
                SELECT FROM $_session WHERE id = r.session AND cleared_at > r.started_at
            ) THEN split_part(:error, ': ', 1) ELSE :error END,
            due_at = CASE WHEN :status = 'running' THEN now()
                + least(interval '1 minute', greatest(interval '5 seconds', now() - started_at)) END
        WHERE id = :run
        """,
        run=run_id,
        **asdict(progress),
    )


async def note_questions(connection: Connection, run_id: UUID) -> None:
    """Mark a run that has closed on a question, and unmark the earlier ones that it answered."""
    await connection.fetch(
        """
        UPDATE $_run r SET left_question = NOT left_question
        WHERE id = ANY (CAST(:run AS uuid) || ARRAY(SELECT id FROM $_run
                WHERE left_question AND session = (SELECT session FROM $_run WHERE id = :run)))
            AND left_question <> (NOT EXISTS (SELECT FROM $_thread WHERE run = r.id)
                AND EXISTS (SELECT FROM $_open_question WHERE run = r.id))
        """,
        run=run_id,
    )


async def clear_run_errors(db: Executor, session_id: int) -> None:
    """Only their types stay."""
    await db.fetch(
        """
        UPDATE $_run SET error = split_part(error, ': ', 1) WHERE error LIKE '%: %'
            AND id = ANY (ARRAY(SELECT run FROM $_session_run WHERE session = :session))
        """,
        session=session_id,
    )


async def postpone(db: Executor, run_id: UUID) -> None:
    """A run that is idle, perhaps waiting for a person, is looked at less and less often."""
    await db.fetch(
        """
        UPDATE $_run SET reconciled_at = now(), leased_until = NULL, due_at = now()
            + least(interval '5 minutes', greatest(interval '5 seconds', (now() - reconciled_at) * 2))
        WHERE id = :run AND due_at IS NOT NULL
        """,
        run=run_id,
    )


async def reopen(connection: Connection, run_id: UUID) -> None:
    """Have a run's history read afresh."""
    unread = {"reconciled_event": 0, "reconciled_event_at": None, "resume_event": 1}
    running = {"status": "running", "closed_at": None, "error": None, "due_at": func.now()}
    change = update(run).where(run.c.id == run_id)
    await connection.fetch(change.values(passes=run.c.passes + 1, **running, **unread))


async def abandon_runs(connection: Connection, run_ids: Collection[UUID]) -> None:
    """Close runs that Temporal has lost."""
    closed_at = func.coalesce(run.c.closed_at, func.now())
    change = update(run).where(among(run.c.id, run_ids))
    await connection.fetch(change.values(status="unknown", due_at=None, closed_at=closed_at))


async def delete_loading_runs(db: Executor, workflows: Collection[int]) -> None:
    await db.fetch(delete(run).where(run.c.only_loaded, among(run.c.workflow, workflows)))


async def expire_loading_runs(db: Executor, namespaces: Sequence[str], cutoff: datetime) -> None:
    """No session owns a run that only loaded threads, so none takes it along."""
    await db.fetch(
        """
        DELETE FROM $_run r USING $_scope w
        WHERE r.only_loaded AND r.due_at IS NULL AND r.closed_at <= :cutoff
            AND w.id = r.workflow AND w.namespace = ANY (:namespaces)
            AND NOT EXISTS (SELECT FROM $_session_run WHERE run = r.id OFFSET 0)
        """,
        namespaces=namespaces,
        cutoff=cutoff,
    )


async def stepless_runs(db: Executor, run_ids: Collection[str]) -> dict[str, bool]:
    """Those of these runs that are known to have no steps, each with whether it had closed."""
    rows = await db.fetch(select(stepless_run).where(among(stepless_run.c.id, run_ids)))
    return {str(row["id"]): row["closed"] for row in rows}


async def note_stepless_run(db: Executor, run_id: str, closed: bool) -> None:
    await db.fetch(
        "INSERT INTO $_stepless_run (id, closed) VALUES (:id, :closed) "
        "ON CONFLICT (id) DO UPDATE SET closed = :closed, seen_at = now()",
        id=run_id,
        closed=closed,
    )


async def expire_stepless_runs(
    db: Executor, closed_before: datetime, open_before: datetime
) -> None:
    seen_at = stepless_run.c.seen_at
    expired = or_(stepless_run.c.closed & (seen_at < closed_before), seen_at < open_before)
    await db.fetch(delete(stepless_run).where(expired))
