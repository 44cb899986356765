"""SQL that writes steps. `queries.py` has the SQL that reads them for users."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, fields
from uuid import UUID

from sqlalchemy import delete, func, null, update

from stepstore._util.concurrency import chunks
from stepstore.conversations import repository as conversations
from stepstore.database import Connection, Executor, UnitOfWork
from stepstore.database.statements import among
from stepstore.database.tables import attempt
from stepstore.database.unit_of_work import IF_ALLOWED
from stepstore.history_sink.rows import (
    AttemptKey,
    AttemptRow,
    RecordedAttempt,
    Verdicts,
)
from stepstore.sessions.records import RunState

HAS_COPY = "(delta IS NOT NULL OR words IS NOT NULL OR error LIKE '%: %')"
"""True of an attempt's row that shows content. An error without its message is only a type."""

_NAMES = [field.name for field in fields(AttemptRow) if field.name in attempt.columns]
_COLUMNS = ", ".join(_NAMES)
_COLUMNS_BUT_ATTEMPT = ", ".join(name for name in _NAMES if name != "attempt")
_GIVEN = "jsonb_populate_recordset(CAST(NULL AS $_attempt), CAST(:attempts AS jsonb))"
_REPLACE = ", ".join(
    f"{name} = excluded.{name}" for name in _NAMES if name not in attempt.primary_key.columns
)
_WRITTEN = "RETURNING run, key, attempt, status"
_ROW_VERSION = "CAST(CAST(xmin AS text) AS bigint)"


def _as_json(rows: Iterable[AttemptRow]) -> str:
    return json.dumps([{name: getattr(row, name) for name in _NAMES} for row in rows], default=str)


# Workers' and savers' writes


def report_attempt(work: UnitOfWork, row: AttemptRow) -> None:
    """An activity's own row. It stays unsettled until the reconciler's next pass."""
    # The share lock waits for a pass under way, so the row bears the count of the pass that is
    # still to judge it. A settled row has a lower count and stays as it is. A missing run fails the
    # foreign key, which sends the writer back to look for a tombstone.
    work.add(
        "reported",
        f"""
        INSERT INTO $_attempt AS old ({_COLUMNS}, pass)
        SELECT {_COLUMNS}, coalesce((SELECT passes FROM $_run WHERE id = :run FOR SHARE), 0)
        FROM {_GIVEN}
        ON CONFLICT (run, key, attempt) DO UPDATE SET {_REPLACE}
        WHERE old.pass = excluded.pass AND (old.started_at < excluded.started_at
            OR (old.started_at = excluded.started_at AND excluded.status <> 'running'))
        {_WRITTEN}
        """,
        run=row.run,
        attempts=_as_json([row]),
    )
    conversations.add_messages(work, [row], "reported")


def pin_input_values(work: UnitOfWork, input: UUID, blobs: Sequence[UUID]) -> None:
    work.add(
        "input_values",
        "INSERT INTO $_input_value (input, blob) SELECT :input, id FROM $_blob "
        "WHERE id = ANY (:blobs) ON CONFLICT DO NOTHING",
        input=input,
        blobs=blobs,
    )


def add_saver_steps(work: UnitOfWork, rows: Sequence[AttemptRow]) -> None:
    """Inputs, and steps that ran in no activity. They are settled, and numbered after failures."""
    work.add(
        "steps",
        f"""
        INSERT INTO $_attempt ({_COLUMNS_BUT_ATTEMPT}, pass, attempt)
        SELECT {_COLUMNS_BUT_ATTEMPT}, -1, 1 + (
            SELECT count(*) FROM $_attempt earlier
            WHERE (earlier.run, earlier.key) = (given.run, given.key)
                AND earlier.status IN ('failed', 'cancelled') AND earlier.ended_at < given.ended_at)
        FROM {_GIVEN} given WHERE {IF_ALLOWED}
        ON CONFLICT DO NOTHING {_WRITTEN}
        """,
        attempts=_as_json(rows),
    )
    conversations.add_messages(work, rows, "steps")


async def stored_words(db: Executor, key: AttemptKey) -> list[int] | None:
    query = "SELECT words FROM $_attempt WHERE (run, key, attempt) = (:run, :key, :attempt)"
    words: list[int] | None = await db.value(query, **asdict(key))
    return words


def add_stored_messages(work: UnitOfWork, row: AttemptRow) -> None:
    """List the messages of a stored step, unless its copy has changed meanwhile."""
    work.add(
        "stored",
        f"""
        UPDATE $_attempt a SET words = given.words FROM {_GIVEN} given
        WHERE (a.run, a.key, a.attempt) = (given.run, given.key, given.attempt)
            AND a.delta IS NOT DISTINCT FROM given.delta
        RETURNING a.run, a.key, a.attempt, a.status
        """,
        attempts=_as_json([row]),
    )
    conversations.add_messages(work, [row], "stored")


# The reconciler


async def recorded_attempts(
    db: Executor, run: RunState, keys: Sequence[str]
) -> dict[str, dict[int, RecordedAttempt]]:
    """By activity, and then by attempt."""
    recorded: dict[str, dict[int, RecordedAttempt]] = defaultdict(dict)
    for key, number, *rest in await db.fetch(
        "SELECT key, attempt, status, started_at, pass < :passes FROM $_attempt "
        "WHERE run = :run AND key = ANY (:keys)",
        run=run.id,
        passes=run.passes,
        keys=keys,
    ):
        recorded[key][number] = RecordedAttempt(*rest)
    return recorded


async def apply_verdicts(
    connection: Connection, run: RunState, verdicts: Verdicts, closed: bool
) -> None:
    """Stamp the judged rows with this pass, and move the others on to the next."""
    this_pass = {"run": run.id, "passes": run.passes, "keys": list(verdicts.accepted)}
    insert = f"INSERT INTO $_attempt ({_COLUMNS}, pass) SELECT {_COLUMNS}, :passes FROM {_GIVEN}"
    correct = f"{insert} ON CONFLICT (run, key, attempt) DO UPDATE SET {_REPLACE}, pass = :passes"
    insert_missing = f"{insert} ON CONFLICT DO NOTHING"
    for statement, rows in ((correct, verdicts.corrected), (insert_missing, verdicts.missing)):
        for batch in chunks(rows, 200):
            work = UnitOfWork()
            work.add("judged", f"{statement} {_WRITTEN}", attempts=_as_json(batch), **this_pass)
            # A step that a reset has inherited is listed with the run that it comes from.
            conversations.add_messages(work, [r for r in batch if not r.inherited_from], "judged")
            await work.commit(connection)
    # Temporal gave up on each other attempt that did not fail by itself, and `cause` is why.
    reject_others = """
        UPDATE $_attempt a SET rejected = true, pass = :passes,
            status = CASE WHEN a.status = 'failed' THEN 'failed'
                WHEN a.attempt = v.attempt - 1 THEN v.cause ELSE 'timed_out' END
        FROM unnest(CAST(:keys AS text[]), CAST(:accepted AS int[]), CAST(:causes AS text[]))
            v (key, attempt, cause)
        WHERE a.run = :run AND a.key = v.key AND a.attempt <> v.attempt
    """
    await connection.fetch(
        reject_others,
        accepted=[number for number, _ in verdicts.accepted.values()],
        causes=[cause for _, cause in verdicts.accepted.values()],
        **this_pass,
    )
    keep_unsettled = """
        UPDATE $_attempt SET pass = pass + 1,
            status = CASE WHEN :closed AND status = 'running' THEN 'cancelled' ELSE status END
        WHERE run = :run AND pass = :passes AND key <> ALL (:keys)
    """
    await connection.fetch(keep_unsettled, closed=closed, **this_pass)


_IS_STRAY = """
run = :run AND kind = 'activity' AND pass = :passes AND key <> ALL (:scheduled) AND NOT EXISTS (
    SELECT FROM $_attempt settled
    WHERE (settled.run, settled.key) = (a.run, a.key) AND settled.pass < :passes)
"""


async def has_strays(db: Executor, run: RunState, scheduled: Sequence[str]) -> bool:
    """Whether the run has unsettled rows of activities other than those `scheduled`."""
    query = f"SELECT FROM $_attempt a WHERE {_IS_STRAY} LIMIT 1"
    return await db.exists(query, run=run.id, passes=run.passes, scheduled=scheduled)


async def delete_strays(db: Executor, run: RunState, scheduled: Sequence[str]) -> None:
    statement = f"DELETE FROM $_attempt a WHERE {_IS_STRAY}"
    await db.fetch(statement, run=run.id, passes=run.passes, scheduled=scheduled)


async def unsettle(connection: Connection, run: RunState) -> None:
    """Leave all of a run's activities to the next pass."""
    activities = update(attempt).where(attempt.c.run == run.id, attempt.c.kind == "activity")
    await connection.fetch(activities.values({"pass": run.passes + 1, "rejected": False}))


# Deletion, which checkpoints and retention ask for


async def delete_steps(db: Executor, session_id: int) -> None:
    await db.fetch(delete(attempt).where(attempt.c.session == session_id))


async def delete_steps_of_runs(db: Executor, runs: Collection[UUID]) -> None:
    await db.fetch(delete(attempt).where(among(attempt.c.run, runs)))


def assign_to_graph_run(work: UnitOfWork, session: int, runs: list[UUID], graph_run: UUID) -> None:
    work.add(
        "assigned_steps",
        "UPDATE $_attempt SET graph_run = :id "
        f"WHERE session = :session AND run = ANY (CAST(:runs AS uuid[])) AND {IF_ALLOWED}",
        session=session,
        runs=runs,
        id=graph_run,
    )


async def undo_saver_steps(db: Executor, run: UUID, first_sequence: int) -> None:
    undone = attempt.c.write_sequence >= first_sequence
    await db.fetch(delete(attempt).where(attempt.c.run == run, undone))


async def undo_graph_steps(
    db: Executor, session: int, graph_run: UUID, after_sequence: int
) -> None:
    of_run = attempt.c.session == session, attempt.c.graph_run == graph_run
    await db.fetch(delete(attempt).where(*of_run, attempt.c.write_sequence < after_sequence))


async def clear_content(db: Executor, session_id: int) -> None:
    """Timings, counts and the types of errors stay."""
    cleared = {"delta": null(), "delta_complete": False, "input": None, "result": None}
    cleared |= {"words": None, "details": None}
    steps = update(attempt).where(attempt.c.session == session_id)
    await db.fetch(steps.values(error=func.split_part(attempt.c.error, ": ", 1), **cleared))
    await conversations.delete_messages(db, session_id)


async def drop_messages(db: Executor, session_id: int, graph_run: UUID) -> None:
    """For a run that is rolled back. A trigger keeps them out of the rows that come later."""
    of_run = attempt.c.session == session_id, attempt.c.graph_run == graph_run
    await db.fetch(update(attempt).where(*of_run).values(words=None))
    await conversations.delete_messages(db, session_id, graph_run)


async def cancel_open_interrupts(db: Executor, session_id: int) -> None:
    await db.fetch(
        """
        UPDATE $_attempt asked SET status = 'cancelled'
        WHERE session = :session AND status = 'interrupted' AND NOT EXISTS (
            SELECT FROM $_attempt later
            WHERE later.session = :session AND later.started_at > asked.started_at
                AND later.kind <> 'update'
                AND (later.checkpoint_id IS DISTINCT FROM asked.checkpoint_id
                    OR (later.node, later.path) IS NOT DISTINCT FROM (asked.node, asked.path)))
        """,
        session=session_id,
    )


async def row_versions(
    db: Executor, session_id: int, *, only_copies: bool
) -> dict[AttemptKey, int]:
    """The version of each attempt's row."""
    rows = await db.fetch(
        f"SELECT run, key, attempt, {_ROW_VERSION} FROM $_attempt "
        f"WHERE session = :session AND ({HAS_COPY} OR NOT :only_copies)",
        session=session_id,
        only_copies=only_copies,
    )
    return {AttemptKey(*key): version for *key, version in rows}


def replace_copy(work: UnitOfWork, row: AttemptRow, version: int) -> None:
    """Not allowed if a worker, the reconciler or prune has changed the row since that `version`."""
    work.guard(
        f"""
        UPDATE $_attempt SET delta = CAST(:delta AS jsonb), delta_complete = :complete,
            words = :words, error = :error, result = :result
        WHERE (run, key, attempt) = (:run, :key, :attempt) AND {_ROW_VERSION} = :version
        RETURNING run
        """,
        delta=None if row.delta is None else json.dumps(row.delta),
        words=row.words,
        complete=row.delta_complete,
        error=row.error,
        result=row.result,
        run=row.run,
        key=row.key,
        attempt=row.attempt,
        version=version,
    )
    if row.messages:
        conversations.replace_copies(work, row)
