"""SQL on graph runs: their queue, their progress and the fences of their attempts."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, fields
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from stepstore._util.text import name_digest, sql_safe
from stepstore.database import Executor, Row, UnitOfWork
from stepstore.database.unit_of_work import IF_ALLOWED
from stepstore.errors import StepstoreError
from stepstore.graph_runs.records import (
    AttemptFence,
    Ending,
    GraphRun,
    IfBusy,
    NewRun,
    Progress,
    RunRow,
    Stop,
    Streamed,
)
from stepstore.sessions.records import SessionRef
from stepstore.storage_driver.repository import exact_name

WithPrivate = tuple[RunRow, bytes, bytes | None]
"""A run, its request, which is empty once it has ended, and its state."""

LONGEST_QUEUE = 1000
_UNIQUE_VIOLATION = "23505"
_DERIVED = {
    "namespace": "s.namespace",
    "thread": "s.name",
    "stopping_for": "now() - r.stop_at",
    "ended_ago": "now() - r.ended_at",
}
_COLUMNS = ", ".join(
    f"{_DERIVED.get(field.name, f'r.{field.name}')} AS {field.name}" for field in fields(RunRow)
)
_SELECT = f"SELECT {_COLUMNS}, s.exact_name FROM $_graph_run r JOIN $_scope s ON s.id = r.session"
_IN_QUEUE = "session = :session AND ended_at IS NULL AND own_ns IS NULL"
_MAY_WRITE = "ended_at IS NULL AND stop IS NULL"
# Deleting a thread locks its scope and then its runs, so a writer takes them in that order too.
_OF_LOCKED_SESSION = "session = (SELECT id FROM $_scope WHERE id = :session FOR KEY SHARE)"
_ENDED = """status = :status, error = :error, output = :output, ended_at = now(), check_at = NULL,
    has_turn = false, request = NULL, state = NULL"""


def _run(row: Row) -> RunRow:
    given: dict[str, Any] = {field.name: row[field.name] for field in fields(RunRow)}
    given |= {"thread": exact_name(row, "thread"), "streamed": Streamed(**row["streamed"])}
    return RunRow(**given)


def _with_private(row: Row | None) -> WithPrivate | None:
    return (_run(row), row["request"] or b"", row["state"]) if row else None


# Reading


async def get(db: Executor, id: UUID) -> RunRow | None:
    row = await db.one(f"{_SELECT} WHERE r.id = :id", id=id)
    return _run(row) if row else None


async def get_with_private(db: Executor, id: UUID) -> WithPrivate | None:
    select = _SELECT.replace(" FROM ", ", r.request, r.state FROM ", 1)
    return _with_private(await db.one(f"{select} WHERE r.id = :id", id=id))


async def request_of(db: Executor, id: UUID, task: UUID) -> tuple[int, bytes, bool] | None:
    """With its session, and whether an attempt at the task has written. None unless it may go on."""
    row = await db.one(
        "SELECT session, request, EXISTS (SELECT FROM $_task_fence WHERE (run, task) = (:id, :task)) "
        f"FROM $_graph_run WHERE id = :id AND {_MAY_WRITE}",
        id=id,
        task=task,
    )
    return (row[0], row[1], row[2]) if row else None


async def find(db: Executor, namespace: str, thread: str, name: str | None) -> RunRow | None:
    """The thread's run of that name, or else its latest."""
    wanted = "r.method = 'run'" if name is None else "r.name = :name"
    row = await db.one(
        f"{_SELECT} WHERE s.digest = :thread AND {wanted} ORDER BY r.position DESC LIMIT 1",
        thread=name_digest(namespace, thread),
        name=name,
    )
    return _run(row) if row else None


async def first_in_queue(db: Executor, namespace: str, thread: str) -> RunRow | None:
    """The run that has the thread, or else the one whose turn comes next."""
    row = await db.one(
        f"{_SELECT} WHERE s.digest = :thread AND r.ended_at IS NULL AND r.own_ns IS NULL "
        "ORDER BY r.has_turn DESC, r.position LIMIT 1",
        thread=name_digest(namespace, thread),
    )
    return _run(row) if row else None


async def since_workflow_run(db: Executor, namespace: str, thread: str, run: UUID) -> list[RunRow]:
    """That workflow run's last call and those after it, if it is among the thread's latest."""
    rows = await db.fetch(
        f"{_SELECT} WHERE s.digest = :thread AND r.own_ns IS NULL ORDER BY r.position DESC LIMIT 20",
        thread=name_digest(namespace, thread),
    )
    runs = list(map(_run, rows))
    place = next((at for at, each in enumerate(runs) if each.workflow_run == run), None)
    return [] if place is None else runs[place::-1]


async def open_runs(db: Executor, namespace: str, session: int | None = None) -> list[RunRow]:
    of_session = "" if session is None else "AND r.session = :session"
    rows = await db.fetch(
        f"{_SELECT} WHERE r.ended_at IS NULL AND s.namespace = :namespace {of_session} "
        "ORDER BY r.position",
        namespace=namespace,
        session=session,
    )
    return list(map(_run, rows))


async def which_need_a_look(db: Executor, ids: Collection[UUID]) -> list[UUID]:
    """Those that have ended, are gone, or have been told to stop."""
    return await db.column(
        "SELECT wanted FROM unnest(CAST(:ids AS uuid[])) wanted WHERE NOT EXISTS "
        f"(SELECT FROM $_graph_run WHERE id = wanted AND {_MAY_WRITE} OFFSET 0)",
        ids=list(ids),
    )


async def summaries(db: Executor, session: SessionRef, limit: int, offset: int) -> list[GraphRun]:
    rows = await db.fetch(
        "SELECT * FROM $_graph_run_summary WHERE session = :session "
        "ORDER BY position LIMIT :limit OFFSET :offset",
        session=session.id,
        limit=limit,
        offset=offset,
    )
    return [_summary(session, row) for row in rows]


def _summary(session: SessionRef, row: Row) -> GraphRun:
    given: dict[str, Any] = {field.name: row[field.name] for field in fields(GraphRun)}
    cost = row["cost"]
    given |= {"session_id": session.name, "cost": None if cost is None else float(cost)}
    return GraphRun(**given)


# The queue


def add(
    work: UnitOfWork, run: NewRun, session: int, input: UUID, request: bytes, if_busy: IfBusy
) -> None:
    """Not allowed if the name is taken, if the run may not wait, or if another has just come."""
    # A run that has streamed its question ends with its superstep, so the answer may wait for it.
    work.guard(
        f"""
        INSERT INTO $_graph_run (id, session, name, graph, method, own_ns, workflow_id, workflow_run,
            task_queue, streamed, keep, input, request, has_turn, version, check_at)
        SELECT :id, :session, :name, :graph, :method, :own_ns, :workflow_id, :workflow_run,
            :task_queue, CAST(:streamed AS jsonb), :keep, :input, :request, ahead = 0, :id,
            now() + interval '5 seconds'
        FROM (
            SELECT count(*) AS ahead, count(*) FILTER (WHERE NOT is_asking) AS at_work
            FROM $_graph_run WHERE {_IN_QUEUE} AND CAST(:own_ns AS text) IS NULL
        ) queue, required
        WHERE CASE CAST(:if_busy AS text) WHEN 'reject' THEN at_work = 0
            WHEN 'enqueue' THEN ahead <= {LONGEST_QUEUE} ELSE true END
        ON CONFLICT DO NOTHING RETURNING has_turn
        """,
        **asdict(run)
        | {"streamed": json.dumps(asdict(run.streamed)), "workflow_id": sql_safe(run.workflow_id)},
        session=session,
        input=input,
        request=request,
        if_busy=if_busy,
    )
    work.ask("is_wanted", "EXISTS (SELECT FROM required)")
    work.ask("has_turn", "EXISTS (SELECT FROM allowed WHERE has_turn)")
    if if_busy in ("interrupt", "rollback") and run.own_ns is None:
        work.add(
            "stopped",
            "UPDATE $_graph_run SET stop = :stop, stop_at = coalesce(stop_at, now()) "
            f"WHERE {_IN_QUEUE} AND stop IS DISTINCT FROM 'rolled_back' AND {IF_ALLOWED}",
            session=session,
            stop="rolled_back" if if_busy == "rollback" else "cancelled",
        )


def add_under_way(
    work: UnitOfWork,
    run: NewRun,
    session: int,
    input: UUID,
    request: bytes,
    state: bytes | None,
    *,
    created_at: datetime,
    stop: Stop | None,
) -> None:
    """A run that began without a row. Not allowed if it has one, or if another has the turn."""
    work.guard(
        """
        INSERT INTO $_graph_run (id, session, name, graph, method, own_ns, workflow_id, workflow_run,
            task_queue, streamed, keep, input, request, state, has_turn, version, check_at,
            created_at, status, started_at, stop, stop_at)
        VALUES (:id, :session, :name, :graph, :method, :own_ns, :workflow_id, :workflow_run,
            :task_queue, CAST(:streamed AS jsonb), :keep, :input, :request, :state, true, :id,
            now() + interval '5 seconds', :created_at, :status, :started_at, :stop, :stop_at)
        ON CONFLICT DO NOTHING RETURNING id
        """,
        **asdict(run) | {"streamed": json.dumps(asdict(run.streamed))},
        session=session,
        input=input,
        request=request,
        state=state,
        created_at=created_at,
        status="running" if state else "queued",
        started_at=created_at if state else None,
        stop=stop,
        stop_at=created_at if stop else None,
    )


async def withdraw(db: Executor, id: UUID) -> None:
    """Take back a run that no worker has taken."""
    await db.fetch("DELETE FROM $_graph_run WHERE id = :id AND status = 'queued'", id=id)


async def give_turn(db: Executor, run: RunRow) -> bool:
    """True for the one caller that has given it, and so is to start its workflow."""
    try:
        return await db.exists(
            "UPDATE $_graph_run SET has_turn = true, check_at = now() + interval '5 seconds' "
            "WHERE id = :id AND ended_at IS NULL AND NOT has_turn RETURNING id",
            id=run.id,
        )
    except StepstoreError as error:
        if getattr(error.__cause__, "sqlstate", None) != _UNIQUE_VIOLATION:
            raise
        return False  # A run that arrived at the same moment has it.


async def give_turn_back(db: Executor, id: UUID) -> None:
    """For a run whose workflow could not be started."""
    await db.fetch(
        "UPDATE $_graph_run SET has_turn = false WHERE id = :id AND workflow_run IS NULL", id=id
    )


async def note_workflow_run(db: Executor, id: UUID, workflow_run: UUID) -> None:
    await db.fetch(
        "UPDATE $_graph_run SET workflow_run = :run WHERE id = :id AND workflow_run IS NULL",
        id=id,
        run=workflow_run,
    )


async def take_due(
    db: Executor, namespace: str, limit: int, id: UUID | None = None
) -> list[RunRow]:
    """Lease the open runs that are due for a look, each at pauses that grow with its age."""
    only = "" if id is None else "AND r.id = :id"
    rows = await db.fetch(
        f"""
        WITH due AS (
            SELECT r.id FROM $_graph_run r JOIN $_scope s ON s.id = r.session
            WHERE r.check_at <= now() AND s.namespace = :namespace {only}
            ORDER BY r.check_at LIMIT :limit FOR NO KEY UPDATE OF r SKIP LOCKED
        )
        UPDATE $_graph_run r SET check_at = now() + CASE
            WHEN r.has_turn AND r.stop IS NULL AND r.workflow_run IS NOT NULL
            THEN least(interval '1 minute', greatest(interval '5 seconds', now() - r.created_at))
            ELSE interval '5 seconds' END
        FROM due, $_scope s WHERE r.id = due.id AND s.id = r.session
        RETURNING {_COLUMNS}, s.exact_name
        """,
        namespace=namespace,
        limit=limit,
        id=id,
    )
    return list(map(_run, rows))


async def ask_to_stop(db: Executor, id: UUID, stop: Stop) -> None:
    """From here on, neither the loop nor any attempt can write."""
    await db.fetch(
        "UPDATE $_graph_run SET stop = :stop, stop_at = now(), "
        f"check_at = least(check_at, now() + interval '5 seconds') WHERE id = :id AND {_MAY_WRITE}",
        id=id,
        stop=stop,
    )


async def end(db: Executor, id: UUID, ending: Ending) -> bool:
    return await db.exists(
        f"""
        WITH fences AS (DELETE FROM $_task_fence WHERE run = :id)
        UPDATE $_graph_run SET {_ENDED} WHERE id = :id AND ended_at IS NULL RETURNING id
        """,
        id=id,
        **asdict(ending),
    )


# The loop's fence


def advance(work: UnitOfWork, run: RunRow, progress: Progress, ending: Ending | None) -> None:
    """The work is allowed only if no other loop has written since, and the run may go on."""
    rest = _ENDED if ending else "status = 'running', state = :state"
    work.guard(
        f"""
        UPDATE $_graph_run SET version = :version, advanced_at = :advanced_at, {rest},
            workflow_run = :workflow_run, started_at = coalesce(started_at, now()),
            checkpoint_id = coalesce(:checkpoint_id, checkpoint_id),
            is_asking = is_asking OR :is_asking,
            losses = CASE WHEN :made_progress THEN least(losses, 1) ELSE losses END
        WHERE id = :id AND {_OF_LOCKED_SESSION} AND version = :after AND {_MAY_WRITE} RETURNING id
        """,
        id=run.id,
        session=run.session,
        **asdict(progress),
        **(asdict(ending) if ending else {}),
    )
    if ending:
        work.add("fences", f"DELETE FROM $_task_fence WHERE run = :id AND {IF_ALLOWED}", id=run.id)


async def replace_state(
    db: Executor, id: UUID, after: UUID, version: UUID, state: bytes | None
) -> bool:
    return await db.exists(
        "UPDATE $_graph_run SET version = :version, state = :state "
        f"WHERE id = :id AND version = :after AND {_MAY_WRITE} RETURNING id",
        id=id,
        after=after,
        version=version,
        state=state,
    )


async def take_over(db: Executor, id: UUID, version: UUID, at: datetime) -> WithPrivate | None:
    """Give the loop to an activity that started `at` that time, unless a later one has it."""
    row = await db.one(
        f"""
        UPDATE $_graph_run r SET version = :version, advanced_at = :at,
            losses = losses + CAST(version <> :version AS int)
        FROM $_scope s
        WHERE r.id = :id AND s.id = r.session AND {_MAY_WRITE} AND coalesce(advanced_at <= :at, true)
        RETURNING {_COLUMNS}, s.exact_name, r.request, r.state
        """,
        id=id,
        version=version,
        at=at,
    )
    return _with_private(row)


async def note_question(db: Executor, id: UUID) -> None:
    await db.fetch(
        "UPDATE $_graph_run SET is_asking = true WHERE id = :id AND NOT is_asking", id=id
    )


async def add_losses(db: Executor, id: UUID, version: UUID, count: int) -> None:
    await db.fetch(
        "UPDATE $_graph_run SET losses = greatest(losses + :count, 0) "
        "WHERE id = :id AND version = :version",
        id=id,
        version=version,
        count=count,
    )


# The fences of attempts

_CLAIM = f"""
INSERT INTO $_task_fence AS old (run, task, started_at)
SELECT id, :task, :started_at FROM (
    SELECT id FROM $_graph_run WHERE id = :run AND {_OF_LOCKED_SESSION} AND {_MAY_WRITE} FOR SHARE
) going_on
ON CONFLICT (run, task) DO UPDATE SET started_at = :started_at WHERE old.started_at <= :started_at
RETURNING run
"""


def require_attempt(work: UnitOfWork, fence: AttemptFence) -> None:
    work.require(_CLAIM, **asdict(fence))


async def claim(db: Executor, fence: AttemptFence) -> bool:
    """Shut out the task's earlier attempts. False if this one is shut out itself."""
    return await db.exists(_CLAIM, **asdict(fence))


def close_tasks(work: UnitOfWork, run: UUID, tasks: Sequence[UUID], at: datetime) -> None:
    """Shut out every attempt at these tasks that had started by then."""
    work.add(
        "closed",
        f"""
        INSERT INTO $_task_fence AS old (run, task, started_at)
        SELECT DISTINCT CAST(:run AS uuid), task, CAST(:at AS timestamptz)
        FROM unnest(CAST(:tasks AS uuid[])) task WHERE {IF_ALLOWED}
        ON CONFLICT (run, task) DO UPDATE SET started_at = greatest(old.started_at, :at)
        """,
        run=run,
        tasks=tasks,
        at=at,
    )


async def shut_out(db: Executor, fences: Sequence[AttemptFence]) -> list[AttemptFence]:
    """Those of these attempts that may write no more."""
    places = await db.column(
        f"""
        SELECT place FROM unnest(CAST(:runs AS uuid[]), CAST(:tasks AS uuid[]),
            CAST(:times AS timestamptz[])) WITH ORDINALITY own (run, task, started_at, place)
        WHERE NOT EXISTS (SELECT FROM $_graph_run WHERE id = own.run AND {_MAY_WRITE} OFFSET 0)
            OR EXISTS (SELECT FROM $_task_fence WHERE (run, task) = (own.run, own.task)
                AND started_at > own.started_at OFFSET 0)
        """,
        runs=[each.run for each in fences],
        tasks=[each.task for each in fences],
        times=[each.started_at for each in fences],
    )
    return [fences[place - 1] for place in places]


# The config of a call that only reads


async def add_read(db: Executor, id: UUID, request: bytes, keep: timedelta) -> None:
    await db.fetch(
        "INSERT INTO $_graph_read (id, request, expires_at) "
        "VALUES (:id, :request, now() + CAST(:keep AS interval)) ON CONFLICT DO NOTHING",
        id=id,
        request=request,
        keep=keep,
    )


async def request_of_read(db: Executor, id: UUID) -> bytes | None:
    found: bytes | None = await db.value("SELECT request FROM $_graph_read WHERE id = :id", id=id)
    return found


async def delete_reads(db: Executor, id: UUID | None = None) -> None:
    """This one, and those that their callers have left behind."""
    await db.fetch("DELETE FROM $_graph_read WHERE id = :id OR expires_at < now()", id=id)


# Threads that a node's call has made


def add_parent(work: UnitOfWork, session: int, parent: UUID) -> None:
    work.add(
        "parent",
        "INSERT INTO $_child_session (session, parent) VALUES (:session, :parent) "
        "ON CONFLICT DO NOTHING",
        session=session,
        parent=parent,
    )


async def descendants(db: Executor, namespace: str, threads: Sequence[str]) -> list[str]:
    rows = await db.fetch(
        """
        WITH RECURSIVE family (digest, name, exact_name) AS (
            SELECT digest, CAST(NULL AS text), CAST(NULL AS bytea)
            FROM unnest(CAST(:digests AS uuid[])) digest
            UNION
            SELECT s.digest, s.name, s.exact_name FROM family
            JOIN $_child_session c ON c.parent = family.digest JOIN $_scope s ON s.id = c.session
        )
        SELECT name, exact_name FROM family WHERE name IS NOT NULL ORDER BY name
        """,
        digests=[name_digest(namespace, thread) for thread in threads],
    )
    return list(map(exact_name, rows))


# Retention


async def clear_content(db: Executor, session: int) -> None:
    """Times, statuses and the types of errors stay. An open run fails."""
    await db.fetch(
        """
        UPDATE $_graph_run SET is_cleared = true, input = NULL, output = NULL, request = NULL,
            state = NULL, has_turn = false, check_at = NULL, ended_at = coalesce(ended_at, now()),
            status = CASE WHEN ended_at IS NULL THEN 'failed' ELSE status END,
            error = CASE WHEN ended_at IS NULL THEN 'ErasedError' ELSE split_part(error, ': ', 1) END
        WHERE session = :session AND NOT is_cleared
        """,
        session=session,
    )


async def clear_errors(db: Executor, session: int) -> None:
    """Only their types stay."""
    await db.fetch(
        "UPDATE $_graph_run SET error = split_part(error, ': ', 1) "
        "WHERE session = :session AND error LIKE '%: %'",
        session=session,
    )


async def expire_outputs(db: Executor) -> None:
    """An output is a whole state, which must not outlast its thread's checkpoints for long."""
    await db.fetch(
        "UPDATE $_graph_run SET output = NULL "
        "WHERE output IS NOT NULL AND ended_at + greatest(keep, interval '1 day') < now()"
    )


async def private_columns(db: Executor, id: UUID) -> dict[str, bytes]:
    row = await db.one("SELECT request, state FROM $_graph_run WHERE id = :id", id=id)
    return {name: row[name] for name in ("request", "state") if row and row[name]}


async def replace_private(db: Executor, id: UUID, column: str, old: bytes, new: bytes) -> None:
    await db.fetch(
        f"UPDATE $_graph_run SET {column} = :new WHERE id = :id AND {column} = :old",
        id=id,
        old=old,
        new=new,
    )
