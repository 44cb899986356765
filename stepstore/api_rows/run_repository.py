"""SQL on the API's runs. Their graph runs say how they stand."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from uuid import UUID

from stepstore.api_rows.records import ApiRun, NewApiRun, RunInLine, RunStatus, Terms
from stepstore.database import Executor, UnitOfWork
from stepstore.database.unit_of_work import IF_ALLOWED

_STATUS = """CASE WHEN g.id IS NULL THEN coalesce(r.outcome, 'pending')
    WHEN g.status = 'queued' THEN 'pending' WHEN g.status = 'running' THEN 'running'
    WHEN g.status IN ('completed', 'interrupted') THEN 'success'
    WHEN g.status IN ('cancelled', 'rolled_back') THEN 'interrupted' ELSE 'error' END"""
_COLUMNS = f"""r.id, t.id, r.session, r.assistant, r.created_at,
    greatest(r.created_at, g.started_at, g.ended_at), r.graph, {_STATUS}, g.input, r.chores,
    r.tries, r.document, r.call"""
_FROM = """FROM $_api_run r JOIN $_api_thread t USING (session)
    LEFT JOIN $_graph_run g ON g.id = r.id"""
# A run that Temporal refused has lost its graph run, and one that was rolled back counts as deleted.
_IS_LISTED = (
    "CASE WHEN g.id IS NULL THEN r.call IS NOT NULL OR r.outcome IS NOT NULL "
    "ELSE g.status <> 'rolled_back' END"
)


async def get(db: Executor, session: int, id: UUID) -> ApiRun | None:
    row = await db.one(
        f"SELECT {_COLUMNS} {_FROM} WHERE r.id = :id AND r.session = :session AND {_IS_LISTED}",
        id=id,
        session=session,
    )
    return ApiRun(*row) if row else None


async def of_thread(
    db: Executor, session: int, status: RunStatus | None, limit: int, offset: int
) -> list[ApiRun]:
    """The newest first."""
    rows = await db.fetch(
        f"SELECT {_COLUMNS} {_FROM} WHERE r.session = :session AND {_IS_LISTED} "
        f"AND coalesce({_STATUS} = :status, true) "
        "ORDER BY r.created_at DESC LIMIT :limit OFFSET :offset",
        session=session,
        status=status,
        limit=limit,
        offset=offset,
    )
    return [ApiRun(*row) for row in rows]


async def open_runs(
    db: Executor, namespace: str, terms: Terms, session: int | None = None
) -> list[ApiRun]:
    """The newest first, so that stopping one does not give the next its turn."""
    of_session = "" if session is None else "AND session = :session"
    rows = await db.fetch(
        f"""
        SELECT {_COLUMNS} {_FROM} WHERE r.id = ANY (ARRAY(
            SELECT id FROM $_graph_run WHERE ended_at IS NULL {of_session}
            UNION SELECT id FROM $_api_run WHERE call IS NOT NULL {of_session}
        )) AND t.namespace = :namespace AND t.terms @> CAST(:terms AS text[])
        ORDER BY r.created_at DESC
        """,
        namespace=namespace,
        terms=terms,
        session=session,
    )
    return [ApiRun(*row) for row in rows]


_IN_LINE = (
    "SELECT id, position, method, r.document FROM $_graph_run g LEFT JOIN $_api_run r USING (id) "
    "WHERE g.session = :session"
)


async def in_line(db: Executor, session: int, id: UUID) -> RunInLine | None:
    row = await db.one(f"{_IN_LINE} AND id = :id", session=session, id=id)
    return RunInLine(*row) if row else None


async def next_in_line(db: Executor, session: int, after: int) -> RunInLine | None:
    row = await db.one(
        f"{_IN_LINE} AND position > :after ORDER BY position LIMIT 1", session=session, after=after
    )
    return RunInLine(*row) if row else None


async def present_position(db: Executor, session: int) -> int:
    """The one just before the thread's first open run, or else that of its last run."""
    position: int = await db.value(
        "SELECT coalesce(min(position) FILTER (WHERE ended_at IS NULL) - 1, max(position), 0) "
        "FROM $_graph_run WHERE session = :session",
        session=session,
    )
    return position


def add(
    work: UnitOfWork,
    session: int,
    run: NewApiRun,
    call: bytes | None = None,
    delay: timedelta = timedelta(),
) -> None:
    work.add(
        "api_run",
        f"""
        INSERT INTO $_api_run (id, session, assistant, graph, chores, document, call, due_at)
        SELECT :id, :session, :assistant, :graph, :chores, :document, :call, CASE
            WHEN CAST(:chores AS text[]) <> '{{}}' THEN now() + CAST(:delay AS interval) END
        WHERE {IF_ALLOWED} ON CONFLICT DO NOTHING
        """,
        **asdict(run),
        session=session,
        call=call,
        delay=delay,
    )


def require_delayed(work: UnitOfWork, id: UUID) -> None:
    """The work needs a delayed run that has not been cancelled."""
    work.require("SELECT FROM $_api_run WHERE id = :id AND call IS NOT NULL FOR SHARE", id=id)


async def drop_call(db: Executor, id: UUID, outcome: RunStatus | None) -> None:
    """A delayed run has started, or never will."""
    await db.fetch(
        """
        UPDATE $_api_run SET call = NULL, outcome = :outcome, chores = chores[2:], tries = 0,
            due_at = CASE WHEN cardinality(chores) > 1 THEN now() END
        WHERE id = :id AND call IS NOT NULL
        """,
        id=id,
        outcome=outcome,
    )


async def delete(db: Executor, id: UUID) -> None:
    await db.fetch("DELETE FROM $_api_run WHERE id = :id", id=id)


async def take_due(
    db: Executor,
    namespace: str,
    graphs: Sequence[str],
    limit: int,
    lease: timedelta,
    time_to_read: timedelta,
) -> list[ApiRun]:
    """Lease those whose next chore is due. A thread is deleted after its `time_to_read`."""
    rows = await db.fetch(
        f"""
        WITH due AS (
            SELECT r.id {_FROM} WHERE r.due_at <= now() AND t.namespace = :namespace
                AND r.graph = ANY (:graphs) AND CASE r.chores[1]
                    WHEN 'start' THEN true
                    WHEN 'webhook' THEN g.id IS NULL OR g.ended_at IS NOT NULL
                    ELSE CASE WHEN g.id IS NULL THEN r.due_at ELSE g.ended_at END
                        < now() - CAST(:time_to_read AS interval) END
            ORDER BY r.due_at LIMIT :limit FOR NO KEY UPDATE OF r SKIP LOCKED
        ), taken AS (
            UPDATE $_api_run SET due_at = now() + CAST(:lease AS interval), tries = tries + 1
            WHERE id IN (SELECT id FROM due) RETURNING id
        )
        SELECT {_COLUMNS} {_FROM} WHERE r.id = ANY (ARRAY(SELECT id FROM taken)) ORDER BY r.due_at
        """,
        namespace=namespace,
        graphs=graphs,
        limit=limit,
        lease=lease,
        time_to_read=time_to_read,
    )
    return [ApiRun(*row) for row in rows]


async def finish_chore(db: Executor, run: ApiRun) -> None:
    await db.fetch(
        "UPDATE $_api_run SET chores = chores[2:], tries = 0, "
        "due_at = CASE WHEN cardinality(chores) > 1 THEN now() END "
        "WHERE id = :id AND chores[1] = :chore",
        id=run.id,
        chore=run.chores[0],
    )


async def postpone_chore(db: Executor, run: ApiRun, pause: timedelta) -> None:
    await db.fetch(
        "UPDATE $_api_run SET due_at = now() + CAST(:pause AS interval) "
        "WHERE id = :id AND chores[1] = :chore",
        id=run.id,
        chore=run.chores[0],
        pause=pause,
    )
