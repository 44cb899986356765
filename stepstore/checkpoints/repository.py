"""SQL on checkpoints, pending writes, a thread's status and the fence."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from sqlalchemy import delete, update
from sqlalchemy.sql import literal_column

from stepstore._util.text import name_digest, sql_safe
from stepstore.checkpoints.records import (
    Address,
    Fence,
    FenceState,
    NewCheckpoint,
    Predecessor,
    Query,
    StatusChange,
    StoredCheckpoint,
)
from stepstore.database import Connection, Executor, Row, UnitOfWork, tables
from stepstore.database.statements import among
from stepstore.database.tables import call, checkpoint, checkpoint_write
from stepstore.database.unit_of_work import IF_ALLOWED
from stepstore.history.records import Step
from stepstore.sessions.records import RunContext, RunRef
from stepstore.storage_driver.repository import exact_name

# Reading

_SELECT = """
SELECT c.*, s.name, s.exact_name, ARRAY(
    SELECT blob FROM $_checkpoint_write
    WHERE session = c.session AND checkpoint = c.ref ORDER BY position
) AS writes, (SELECT max(id) FROM $_checkpoint WHERE session = c.session AND ns = c.ns) AS newest_id
FROM $_checkpoint c JOIN $_scope s ON s.id = c.session
"""
_ONLY_AN_ANCESTOR = -1
"""The `ancestors_needed` of a checkpoint that has lost some of those, and so its own state."""
_IS_WHOLE = f"c.ancestors_needed <> {_ONLY_AN_ANCESTOR}"
_OF_THREAD = "c.session = (SELECT id FROM $_scope WHERE digest = :thread)"


def _stored(row: Row) -> StoredCheckpoint:
    return StoredCheckpoint(
        row["ref"],
        row["session"],
        Address(exact_name(row), row["ns"], row["id"]),
        row["parent_id"],
        row["document"],
        row["writes"],
        row["ancestors_needed"],
        row["write_sequence"] and str(row["run"]),
        row["newest_id"],
    )


async def find(
    db: Executor, namespace: str, query: Query, after: tuple[str, UUID] | None, limit: int
) -> list[StoredCheckpoint]:
    """Newest first, from `after` on, which is an id and a ref."""
    conditions = {
        "s.namespace = :namespace" if query.thread is None else _OF_THREAD: True,
        "c.ns = :ns": query.ns is not None,
        "c.id = :id": query.id,
        _IS_WHOLE: not query.with_ancestors,
        "c.id < :before": query.before,
        "c.id <= :after_id AND (c.id < :after_id OR c.ref < :after_ref)": after,
    }
    where = " AND ".join(condition for condition, applies in conditions.items() if applies)
    # With a thread and a namespace, ids are unique and the index gives their order.
    tie_break = ", c.ref DESC" if query.thread is None or query.ns is None else ""
    rows = await db.fetch(
        f"{_SELECT} WHERE {where} ORDER BY c.id DESC{tie_break} LIMIT :limit",
        namespace=namespace,
        thread=name_digest(namespace, query.thread or ""),
        ns=query.ns and sql_safe(query.ns),
        id=query.id and sql_safe(query.id),
        before=query.before and sql_safe(query.before),
        after_id=after and after[0],
        after_ref=after and after[1],
        limit=limit,
    )
    return list(map(_stored, rows))


async def by_ref(db: Executor, refs: Collection[UUID], only_whole: bool) -> list[StoredCheckpoint]:
    where = f"c.ref = ANY (:refs) AND {_IS_WHOLE if only_whole else 'true'}"
    rows = await db.fetch(f"{_SELECT} WHERE {where} ORDER BY c.ns, c.id", refs=list(refs))
    return list(map(_stored, rows))


async def ancestors(db: Executor, ref: UUID, depth: int) -> list[StoredCheckpoint]:
    rows = await db.fetch(
        f"""
        WITH RECURSIVE line (ref, session, ns, parent_id, depth) AS (
            SELECT ref, session, ns, parent_id, 0 FROM $_checkpoint WHERE ref = :ref
            UNION ALL
            SELECT parent.ref, line.session, line.ns, parent.parent_id, line.depth + 1
            FROM line JOIN $_checkpoint parent
                ON (parent.session, parent.ns, parent.id) = (line.session, line.ns, line.parent_id)
            WHERE line.depth < :depth
        )
        {_SELECT} JOIN line ON line.ref = c.ref WHERE line.depth > 0 ORDER BY line.depth
        """,
        ref=ref,
        depth=depth,
    )
    return list(map(_stored, rows))


async def addresses(db: Executor, namespace: str, thread: str) -> list[Address]:
    """Those of all a thread's checkpoints, parents first."""
    query = f"SELECT ns, id FROM $_checkpoint c WHERE {_OF_THREAD} ORDER BY ns, id"
    rows = await db.fetch(query, thread=name_digest(namespace, thread))
    return [Address(thread, *row) for row in rows]


async def sizes(db: Executor, namespace: str, thread: str) -> dict[Address, int]:
    """The bytes of each of a thread's checkpoints, with its values and writes. Parents come first."""
    rows = await db.fetch(
        f"""
        SELECT ns, id, (SELECT sum(size) FROM $_blob WHERE id = ANY (ARRAY(
            SELECT c.document
            UNION ALL SELECT blob FROM $_checkpoint_value WHERE checkpoint = c.ref
            UNION ALL SELECT blob FROM $_checkpoint_write
                WHERE session = c.session AND checkpoint = c.ref)))
        FROM $_checkpoint c WHERE {_OF_THREAD} ORDER BY ns, id
        """,
        thread=name_digest(namespace, thread),
    )
    return {Address(thread, ns, checkpoint_id): size for ns, checkpoint_id, size in rows}


async def written_at(db: Executor, namespace: str, thread: str) -> dict[Address, datetime]:
    query = f"SELECT ns, id, written_at FROM $_checkpoint c WHERE {_OF_THREAD}"
    rows = await db.fetch(query, thread=name_digest(namespace, thread))
    return {Address(thread, ns, checkpoint_id): at for ns, checkpoint_id, at in rows}


async def document_of(db: Executor, ref: UUID) -> UUID | None:
    found: UUID | None = await db.value(
        "SELECT document FROM $_checkpoint WHERE ref = :ref", ref=ref
    )
    return found


async def checkpoint_after(db: Executor, step: Step) -> str | None:
    """The id of the checkpoint that ended a step's superstep, or else of the one that began it."""
    # Of several children, the step's own is the first that its run wrote, leaving aside the work of
    # an update_state.
    found: str | None = await db.value(
        f"""
        SELECT c.id FROM $_checkpoint c WHERE {_OF_THREAD} AND c.ns = :ns AND {_IS_WHOLE}
            AND (c.id = :id OR (:advanced AND c.parent_id = :id AND NOT EXISTS (
                SELECT FROM $_attempt WHERE session = c.session AND kind = 'update'
                    AND CAST(checkpoint_id AS text) = c.id)))
        ORDER BY c.id = :id, c.run IS DISTINCT FROM :run, c.id LIMIT 1
        """,
        thread=name_digest(step.namespace, step.session_id),
        ns=step.checkpoint_ns,
        id=step.checkpoint_id or "",
        advanced=step.kind != "update" and step.status in ("completed", "reported"),
        run=step.inherited_from_run_id or step.run_id,
    )
    return found


async def threads_of_graph_runs(db: Executor, namespace: str, runs: Sequence[UUID]) -> list[str]:
    rows = await db.fetch(
        "SELECT name, exact_name FROM $_scope WHERE namespace = :namespace AND id IN "
        "(SELECT session FROM $_checkpoint WHERE metadata_run = ANY (:runs))",
        namespace=namespace,
        runs=runs,
    )
    return list(map(exact_name, rows))


# Writing


def add_checkpoints(
    work: UnitOfWork,
    session: int,
    run: UUID | None,
    sequence: int | None,
    graph_run: UUID | None,
    rows: Sequence[NewCheckpoint],
) -> None:
    work.add(
        "checkpoints",
        f"""
        INSERT INTO $_checkpoint (session, run, write_sequence, graph_run,
            ref, document, metadata_run, written_at, ancestors_needed, ns, id, parent_id)
        SELECT CAST(:session AS bigint), CAST(:run AS uuid), CAST(:sequence AS int),
            CAST(:graph_run AS uuid), * FROM unnest(
            CAST(:ref AS uuid[]), CAST(:document AS uuid[]), CAST(:metadata_run AS uuid[]),
            CAST(:written_at AS timestamptz[]), CAST(:ancestors_needed AS int[]),
            CAST(:ns AS text[]), CAST(:id AS text[]), CAST(:parent_id AS text[]))
        WHERE {IF_ALLOWED}
        ON CONFLICT (ref) DO UPDATE SET document = excluded.document,
            ancestors_needed = excluded.ancestors_needed
        RETURNING *
        """,
        session=session,
        run=run,
        sequence=sequence,
        graph_run=graph_run,
        **{name: [getattr(row, name) for row in rows] for name in NewCheckpoint.__slots__},
    )
    if sequence and not graph_run:
        work.ask(
            "forked",
            """EXISTS (SELECT FROM checkpoints new, LATERAL (
                SELECT FROM $_checkpoint other
                WHERE (other.session, other.ns) = (new.session, new.ns) AND other.id <> new.id
                    AND other.id > coalesce(new.parent_id, '')
                    AND other.parent_id IS NOT DISTINCT FROM new.parent_id
                    AND other.run IS DISTINCT FROM new.run
                LIMIT 1
            ) sibling)""",
        )


def pin_values(work: UnitOfWork, pins: Sequence[tuple[UUID, UUID]]) -> None:
    """Each is a checkpoint's ref and a blob."""
    work.add(
        "pins",
        f"""
        INSERT INTO $_checkpoint_value (checkpoint, blob)
        SELECT * FROM unnest(CAST(:refs AS uuid[]), CAST(:blobs AS uuid[]))
        WHERE {IF_ALLOWED} ON CONFLICT DO NOTHING
        """,
        refs=[ref for ref, _ in pins],
        blobs=[blob for _, blob in pins],
    )


def add_writes(
    work: UnitOfWork,
    session: int,
    run: UUID | None,
    sequence: int | None,
    graph_run: UUID | None,
    writes: Sequence[tuple[UUID, UUID]],
) -> None:
    """Each is a checkpoint's ref and a blob."""
    work.add(
        "writes",
        f"""
        INSERT INTO $_checkpoint_write (session, run, write_sequence, graph_run, checkpoint, blob)
        SELECT CAST(:session AS bigint), CAST(:run AS uuid), CAST(:sequence AS int),
            CAST(:graph_run AS uuid), *
        FROM unnest(CAST(:refs AS uuid[]), CAST(:blobs AS uuid[])) WHERE {IF_ALLOWED}
        """,
        session=session,
        run=run,
        sequence=sequence,
        graph_run=graph_run,
        refs=[ref for ref, _ in writes],
        blobs=[blob for _, blob in writes],
    )


_PREDECESSOR_IS_DELETED = """EXISTS (
    SELECT FROM $_session WHERE id = :session
        AND cleared_at > coalesce(CAST(:loaded_at AS timestamptz), '-infinity')
        AND NOT EXISTS (SELECT FROM $_checkpoint WHERE ref = :ref))
"""


def require_predecessor(work: UnitOfWork, predecessor: Predecessor) -> None:
    """Refuse work that goes on from a checkpoint of a deleted thread, and answer `deleted`."""
    work.guard(f"SELECT FROM required WHERE NOT {_PREDECESSOR_IS_DELETED}", **asdict(predecessor))
    work.ask("deleted", _PREDECESSOR_IS_DELETED, **asdict(predecessor))


# A thread's status


def add_status(
    work: UnitOfWork, context: RunContext, sequence: int | None, change: StatusChange
) -> None:
    work.add(
        "status",
        f"""
        INSERT INTO $_thread AS old (session, changed_at, run, write_sequence, status, next_nodes)
        SELECT :session, now(), :run, :sequence, :status, :next_nodes WHERE {IF_ALLOWED}
        ON CONFLICT (session) DO UPDATE SET changed_at = now(), run = :run, error = NULL,
            write_sequence = :sequence, next_nodes = :next_nodes, status = CASE
                WHEN :status = 'idle' AND old.status = 'waiting' AND old.next_nodes && :next_nodes
                THEN 'waiting' ELSE :status END
        """,
        session=context.session.id,
        run=context.run if context.workflow else None,
        sequence=sequence,
        status=change.status,
        next_nodes=list(map(sql_safe, change.next_nodes)),
    )


async def set_status(
    db: Executor,
    namespace: str,
    thread: str,
    run: RunRef | None,
    change: StatusChange,
    error: str | None,
    *,
    outside_temporal: bool = False,
) -> None:
    # The next call overwrites the status, and outside Temporal nothing else says how this one ended.
    is_early_end = outside_temporal and change.status in ("failed", "cancelled")
    end = datetime.now(UTC).isoformat(), change.status, error and error.partition(": ")[0]
    await db.fetch(
        """
        INSERT INTO $_thread AS old (session, changed_at, run, status, next_nodes, error, early_ends)
        SELECT id, now(), :run, :status, :next_nodes, :error, CAST(:early_end AS jsonb)
        FROM $_session JOIN $_scope USING (id) WHERE digest = :thread
        ON CONFLICT (session) DO UPDATE SET changed_at = now(), run = :run, write_sequence = NULL,
            status = :status, next_nodes = :next_nodes, error = :error, early_ends
                = coalesce(old.early_ends || excluded.early_ends, old.early_ends, excluded.early_ends)
        """,
        thread=name_digest(namespace, thread),
        run=run and run.run_id,
        status=change.status,
        next_nodes=list(map(sql_safe, change.next_nodes)),
        error=error,
        early_end=json.dumps([end]) if is_early_end else None,
    )


async def confirm_running(db: Executor, namespace: str, thread: str) -> None:
    await db.fetch(
        f"UPDATE $_thread c SET changed_at = now() WHERE {_OF_THREAD} "
        "AND status = 'running' AND run IS NULL",
        thread=name_digest(namespace, thread),
    )


async def forget_status(db: Executor, session: int) -> None:
    await db.fetch(delete(tables.thread).where(tables.thread.c.session == session))


async def clear_error(db: Executor, session: int) -> None:
    """Only its type stays."""
    await db.fetch(
        "UPDATE $_thread SET error = split_part(error, ': ', 1) "
        "WHERE session = :session AND error LIKE '%: %'",
        session=session,
    )


# The fence

_CUT_SHORT = "run = :ended_run AND write_sequence > :ended_with AND task_at < :task_at"


def _params(fence: Fence) -> dict[str, Any]:
    ended_run, ended_with = fence.handover or (None, None)
    return {
        "run": fence.run.run_id,
        "task": fence.task,
        "task_at": fence.task_at,
        "previous_run": fence.previous_run,
        "original_run": fence.original_run,
        "ended_run": ended_run,
        "ended_with": ended_with,
    }


def _move_fence(condition: str = "true") -> str:
    # After a restore, a later task has lower event ids. So Temporal's clock decides which task is
    # the later one, and event order only breaks ties.
    return f"""
    INSERT INTO $_fence AS old (run, write_sequence, task, task_at, previous_run, original_run)
    SELECT :run, :sequence, :task, :task_at, :previous_run, :original_run WHERE {condition}
    ON CONFLICT (run) DO UPDATE SET write_sequence = :sequence, task = :task, task_at = :task_at,
        previous_run = :previous_run, original_run = :original_run
    WHERE (:backwards OR old.write_sequence < :sequence)
        AND CASE WHEN old.task_at <> :task_at THEN old.task_at < :task_at ELSE old.task <= :task END
    RETURNING run
    """


def advance_fence(work: UnitOfWork, fence: Fence, predecessor: Predecessor | None) -> None:
    """The work is allowed only if there is nothing to undo first, and as in `require_predecessor`."""
    params = _params(fence) | {"sequence": fence.sequence, "backwards": False}
    if predecessor:
        work.guard(_move_fence(f"NOT {_PREDECESSOR_IS_DELETED}"), **params, **asdict(predecessor))
        work.ask("deleted", _PREDECESSOR_IS_DELETED, **asdict(predecessor))
    else:
        work.guard(_move_fence(), **params)


async def move_fence_back(connection: Connection, fence: Fence) -> bool:
    """To just before this operation. False if a later workflow task has written."""
    sequence = fence.sequence - 1
    move = _move_fence()
    return await connection.exists(move, sequence=sequence, backwards=True, **_params(fence))


async def fence_state(db: Executor, fence: Fence) -> FenceState:
    # An open run has no successor, and a closed one has only one, with its resets. Any other is
    # from before a restore. The times keep a stale worker from taking the real one for a lost one.
    (row,) = await db.fetch(
        f"""
        WITH RECURSIVE lost AS (
            SELECT run FROM $_fence WHERE task_at < :task_at AND (previous_run = :run
                OR (previous_run = :previous_run AND original_run <> :original_run))
            UNION SELECT later.run FROM $_fence later JOIN lost ON later.previous_run = lost.run
        )
        SELECT coalesce((SELECT write_sequence FROM $_fence WHERE run = :run), 0),
            EXISTS (SELECT FROM $_fence WHERE run = :run AND task_at = 'infinity'),
            ARRAY(SELECT run FROM lost), EXISTS (SELECT FROM $_fence WHERE {_CUT_SHORT})
        """,
        **_params(fence),
    )
    return FenceState(*row)


async def id_before_replay(
    db: Executor, namespace: str, address: Address, fence: Fence
) -> str | None:
    """A stored id with the same random part, unless this operation is about to undo it."""
    found = await db.column(
        f"""
        SELECT id FROM $_checkpoint c
        WHERE {_OF_THREAD} AND ns = :ns AND id <= :id AND right(id, 17) = right(:id, 17)
            AND (run <> :run OR write_sequence < :sequence)
        ORDER BY id DESC LIMIT 1
        """,
        thread=name_digest(namespace, address.thread),
        ns=sql_safe(address.ns),
        id=address.id,
        run=fence.run.run_id,
        sequence=fence.sequence,
    )
    return found[0] if found else None


async def cut_predecessor_short(connection: Connection, fence: Fence) -> bool:
    return await connection.exists(
        "UPDATE $_fence SET write_sequence = :ended_with, task_at = :task_at "
        f"WHERE {_CUT_SHORT} RETURNING run",
        **_params(fence),
    )


async def undo_writes(connection: Connection, run: UUID, first_sequence: int) -> None:
    for table in (checkpoint_write, checkpoint, tables.thread):
        undone = table.c.write_sequence >= first_sequence
        await connection.fetch(delete(table).where(table.c.run == run, undone))


async def shut_out_run(db: Executor, run: UUID) -> None:
    """From here on, the run's fence refuses every workflow task."""
    await db.fetch(
        "INSERT INTO $_fence (run, write_sequence, task, task_at) VALUES (:run, 0, 0, 'infinity') "
        "ON CONFLICT (run) DO UPDATE SET task_at = 'infinity'",
        run=run,
    )


def assign_to_graph_run(work: UnitOfWork, session: int, runs: list[UUID], graph_run: UUID) -> None:
    where = f"WHERE session = :session AND run = ANY (CAST(:runs AS uuid[])) AND {IF_ALLOWED}"
    for name, start in [
        ("assigned_checkpoints", "UPDATE $_checkpoint"),
        ("assigned_writes", "UPDATE $_checkpoint_write"),
    ]:
        work.add(
            name, f"{start} SET graph_run = :id {where}", session=session, runs=runs, id=graph_run
        )


async def writes_without_checkpoint(
    db: Executor, session: int, graph_run: UUID
) -> list[UUID] | None:
    """The blobs of a graph run's pending writes. None if it has made a checkpoint."""
    own = "WHERE (session, graph_run) = (:session, :run)"
    rows = await db.fetch(
        f"SELECT ARRAY(SELECT blob FROM $_checkpoint_write {own}) "
        f"WHERE NOT EXISTS (SELECT FROM $_checkpoint {own})",
        session=session,
        run=graph_run,
    )
    return rows[0][0] if rows else None


async def undo_graph_run(
    db: Executor, session: int, graph_run: UUID, after_sequence: int | None = None
) -> None:
    for table in (checkpoint_write, checkpoint):
        undone = [table.c.session == session, table.c.graph_run == graph_run]
        if after_sequence is not None:
            undone.append(table.c.write_sequence < after_sequence)
        await db.fetch(delete(table).where(*undone))


async def drop_lost_runs(connection: Connection, runs: Collection[UUID]) -> None:
    """A lost run keeps its fence, which refuses any worker that is still running it."""
    fences = update(tables.fence).where(among(tables.fence.c.run, runs))
    await connection.fetch(fences.values(task_at=literal_column("'infinity'")))
    for table in (call, checkpoint_write, checkpoint, tables.thread):
        await connection.fetch(delete(table).where(among(table.c.run, runs)))


# Deleting checkpoints

# A DeltaChannel is rebuilt from the writes of earlier checkpoints, so those stay as well.
_DROPPED = """
WITH RECURSIVE kept (ref, ns, parent_id, ancestors) AS (
    SELECT ref, ns, parent_id, ancestors_needed FROM (
        SELECT *, row_number() OVER (PARTITION BY ns ORDER BY id DESC) AS age
        FROM $_checkpoint WHERE session = :session
    ) ranked WHERE age <= :keep AND (metadata_run IS NULL OR metadata_run <> ALL (:graph_runs))
    UNION
    SELECT parent.ref, parent.ns, parent.parent_id, kept.ancestors - 1
    FROM kept JOIN $_checkpoint parent
        ON (parent.session, parent.ns, parent.id) = (:session, kept.ns, kept.parent_id)
    WHERE kept.ancestors > 0
), dropped AS (
    SELECT ref, ns, document FROM $_checkpoint
    WHERE session = :session AND ref NOT IN (SELECT ref FROM kept)
)"""


async def trim(
    db: Executor, session: int, *, keep: int = 2**62, graph_runs: Sequence[UUID] = ()
) -> None:
    """Delete all but the last checkpoints, and those of some graph runs, unless the rest need them.

    One that stays for the others, while its own ancestors go, is no longer read by itself.
    """
    await db.fetch(
        f"""{_DROPPED}, writes AS (
            DELETE FROM $_checkpoint_write
            WHERE session = :session AND checkpoint IN (SELECT ref FROM dropped)
        ), cut_off AS (
            UPDATE $_checkpoint c SET ancestors_needed = {_ONLY_AN_ANCESTOR}
            FROM (SELECT ref, max(ancestors) AS ancestors FROM kept GROUP BY ref) staying
            WHERE c.ref = staying.ref AND c.ancestors_needed > staying.ancestors
                AND c.ns IN (SELECT ns FROM dropped)
        )
        DELETE FROM $_checkpoint WHERE ref IN (SELECT ref FROM dropped)
        """,
        session=session,
        keep=keep,
        graph_runs=graph_runs,
    )


async def copy_cut_offs(db: Executor, namespace: str, source: str, target: str) -> None:
    """A checkpoint that pruning has kept only for its successors stays hidden in a copy too."""
    await db.fetch(
        f"""
        UPDATE $_checkpoint SET ancestors_needed = {_ONLY_AN_ANCESTOR}
        WHERE session = (SELECT id FROM $_scope WHERE digest = :target)
            AND (ns, id) IN (SELECT ns, id FROM $_checkpoint c WHERE {_OF_THREAD} AND NOT {_IS_WHOLE})
        """,
        thread=name_digest(namespace, source),
        target=name_digest(namespace, target),
    )


async def measure_trim(db: Executor, session: int, keep: int) -> tuple[int, int]:
    """How many checkpoints `trim` would delete, and the bytes that they pin."""
    ((count, size),) = await db.fetch(
        f"""{_DROPPED}
        SELECT (SELECT count(*) FROM dropped), coalesce(sum(stored_size), 0) FROM $_sized_blob
        WHERE id = ANY (ARRAY(
            SELECT document FROM dropped
            UNION SELECT blob FROM $_checkpoint_value WHERE checkpoint IN (SELECT ref FROM dropped)
        ))
        """,
        session=session,
        keep=keep,
        graph_runs=[],
    )
    return count, size


async def has_checkpoints_or_writes(db: Executor, session: int) -> bool:
    return await db.exists(
        "SELECT FROM $_checkpoint WHERE session = :session "
        "UNION ALL SELECT FROM $_checkpoint_write WHERE session = :session LIMIT 1",
        session=session,
    )


async def delete_checkpoints(db: Executor, session: int) -> None:
    for table in (checkpoint_write, checkpoint):
        await db.fetch(delete(table).where(table.c.session == session))
    # Nothing is left to resume. How the thread ended is a fact about it, like its counts.
    await db.fetch(
        """
        UPDATE $_thread SET next_nodes = '{}', error = split_part(error, ': ', 1),
            status = CASE WHEN status IN ('waiting', 'running') THEN 'idle' ELSE status END
        WHERE session = :session
        """,
        session=session,
    )
