"""SQL that reads a session's steps for `store.history`."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID

from stepstore._util.text import sql_safe
from stepstore.conversations.rows import agent_in
from stepstore.database import Executor, Row
from stepstore.history.records import (
    Attempt,
    Fork,
    Location,
    Step,
    step_key,
)
from stepstore.history_sink.rows import AttemptKey, id_in_key
from stepstore.sessions.records import SessionRef
from stepstore.storage_driver.repository import exact_name

R = TypeVar("R")

# A superstep's tasks stay together, whichever began first; subgraphs restart their step numbers.
_ORDER = """
SELECT * FROM (
    SELECT run, key, attempt, graph, status, started_at, ended_at, row_number() OVER (ORDER BY
        superstep_at, inherited_from NULLS FIRST, checkpoint_id, step, path NULLS FIRST, node,
        started_at, length(key), key) AS number
    FROM (
        SELECT run, key, attempt, graph, shown_status AS status, started_at, ended_at,
            inherited_from, checkpoint_id, step, path, node, min(started_at) OVER (
                PARTITION BY run, kind = 'update', coalesce(checkpoint_id::text, key)) AS superstep_at
        FROM $_attempt_status WHERE session = :session AND is_final
            AND joined_run = ANY (ARRAY(SELECT DISTINCT run FROM $_attempt WHERE session = :session))
    ) placed
) numbered
WHERE (CAST(:graph AS text) IS NULL OR graph = :graph)
    AND (CAST(:status AS text) IS NULL OR status = :status)
    AND (CAST(:since AS timestamptz) IS NULL OR coalesce(ended_at, started_at) >= :since)
    AND (CAST(:until AS timestamptz) IS NULL OR started_at < :until)
ORDER BY number LIMIT :limit OFFSET :offset
"""
_STEPS = """
SELECT wanted.number, a.*, used.* FROM unnest(CAST(:numbers AS bigint[]), CAST(:runs AS uuid[]),
    CAST(:keys AS text[]), CAST(:attempts AS int[])) wanted (number, run, key, attempt),
LATERAL (
    SELECT j.*, w.name, w.exact_name FROM $_attempt_status j
    LEFT JOIN $_scope w ON w.id = j.workflow
    WHERE (j.run, j.key, j.attempt) = (wanted.run, wanted.key, wanted.attempt) OFFSET 0
) a, LATERAL (
    SELECT CAST(sum(input_tokens + output_tokens) AS bigint) AS tokens,
        CAST(sum(input_tokens) AS bigint) AS input_tokens,
        CAST(sum(output_tokens) AS bigint) AS output_tokens,
        CASE WHEN count(cost) = count(*) THEN CAST(sum(cost) AS float8) END AS cost
    FROM $_attempt_call c WHERE (c.run, c.key) = (a.run, a.key)
) used ORDER BY wanted.number
"""
_ANY_ROW = """
SELECT a.*, 0 AS number, a.status AS shown_status, r.workflow, w.name, w.exact_name,
    NULL AS tokens, NULL AS input_tokens, NULL AS output_tokens, NULL AS cost
FROM $_attempt a JOIN $_run r ON r.id = a.run LEFT JOIN $_scope w ON w.id = r.workflow
"""


def record_from(kind: type[R], row: Row, **given: Any) -> R:
    """A record from the columns that are named like its fields."""
    names: tuple[str, ...] = kind.__slots__  # type: ignore[attr-defined]
    return kind(*[given[name] if name in given else row[name] for name in names])


def _text(value: str | None) -> str | None:
    return sql_safe(value) if value else None


async def step_order(
    db: Executor,
    session: SessionRef,
    *,
    graph: str | None = None,
    status: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[tuple[int, AttemptKey]]:
    """The number and the key of each matching step."""
    filters = {"graph": _text(graph), "status": _text(status), "since": since, "until": until}
    rows = await db.fetch(_ORDER, session=session.id, limit=limit, offset=offset, **filters)
    return [(row["number"], AttemptKey(row["run"], row["key"], row["attempt"])) for row in rows]


async def steps(
    db: Executor, session: SessionRef, order: Sequence[tuple[int, AttemptKey]]
) -> list[Step]:
    rows = await db.fetch(
        _STEPS,
        numbers=[number for number, _ in order],
        runs=[key.run for _, key in order],
        keys=[key.key for _, key in order],
        attempts=[key.attempt for _, key in order],
    )
    return [_step(session, row) for row in rows]


def _step(session: SessionRef, row: Row) -> Step:
    is_node = row["step"] is not None
    return record_from(
        Step,
        row,
        namespace=session.namespace,
        session_id=session.name,
        workflow_id=exact_name(row) if row["workflow"] else None,
        run_id=str(row["run"]) if row["workflow"] else None,
        activity_id=id_in_key(row["key"]),
        status=row["shown_status"],
        task_path=row["path"] or "",
        checkpoint_ns=row["checkpoint_ns"] or "",
        agent=row["agent"] or _unrecorded_agent(row["checkpoint_ns"]),
        checkpoint_id=row["checkpoint_id"] and str(row["checkpoint_id"]),
        inherited_from_run_id=row["inherited_from"] and str(row["inherited_from"]),
        _location=Location(
            row["run"],
            row["key"],
            row["input"],
            row["result"],
            is_node,
            row["codec_context"],
            row["details"],
        ),
    )


def _unrecorded_agent(checkpoint_ns: str | None) -> str | None:
    """For steps from before release 0.3. A call without a thread has a namespace, and is no agent."""
    return None if (checkpoint_ns or "").startswith("call:") else agent_in(checkpoint_ns)


async def attempts(
    db: Executor, steps: Sequence[Step]
) -> dict[str, list[tuple[Attempt, UUID | None]]]:
    """By `Step.key`: each attempt at the step, with its result's blob."""
    rows = await db.fetch(
        """
        SELECT a.* FROM unnest(CAST(:runs AS uuid[]), CAST(:keys AS text[])) wanted (run, key),
        LATERAL (
            SELECT run, key, attempt, is_final, shown_status, started_at, ended_at, error, result
            FROM $_attempt_status WHERE (run, key) = (wanted.run, wanted.key) OFFSET 0
        ) a ORDER BY attempt
        """,
        runs=[step._location.run for step in steps],
        keys=[step._location.key for step in steps],
    )
    found = defaultdict(list)
    for row in rows:
        attempt = record_from(Attempt, row, status=row["shown_status"])
        found[step_key(row["run"], row["key"])].append((attempt, row["result"]))
    return found


async def failures(db: Executor, session: SessionRef, limit: int) -> list[Step]:
    """As steps that have no number, in the order in which they ended."""
    rows = await db.fetch(
        """
        SELECT run, key, attempt FROM $_attempt_status a
        WHERE session = :session AND status IN ('failed', 'timed_out', 'cancelled') AND is_final
            AND inherited_from IS NULL AND CASE WHEN status = 'cancelled' THEN agent IS NULL
                ELSE NOT EXISTS (SELECT FROM $_passed_on_failure
                    WHERE (run, key, attempt) = (a.run, a.key, a.attempt) OFFSET 0) END
        ORDER BY started_at DESC LIMIT :limit
        """,
        session=session.id,
        limit=limit,
    )
    found = await stored_rows(db, session, [AttemptKey(*row) for row in rows]) if rows else []
    return sorted(found, key=lambda step: step.ended_at or step.started_at)


async def counts(db: Executor, session: SessionRef) -> tuple[int, int]:
    ((messages, steps),) = await db.fetch(
        "SELECT (SELECT count(*) FROM $_mention WHERE session = :id AND is_shown), "
        "(SELECT count(*) FROM $_attempt_status WHERE session = :id AND is_final)",
        id=session.id,
    )
    return messages, steps


async def open_questions(db: Executor, session: SessionRef) -> set[AttemptKey]:
    # `_open_question` takes any later step for the answer, also one of a parallel subgraph. So a
    # question also counts as open while its node is among the thread's next nodes.
    rows = await db.fetch(
        """
        SELECT run, key, attempt FROM $_open_question WHERE session = :id
        UNION SELECT run, key, attempt FROM (
            SELECT run, key, attempt, status, checkpoint_id,
                first_value(checkpoint_id) OVER (PARTITION BY node ORDER BY started_at DESC) AS last,
                row_number() OVER (PARTITION BY node, path ORDER BY started_at DESC) AS age
            FROM $_attempt_status WHERE session = :id AND is_final AND checkpoint_ns IS NULL
                AND node = ANY (SELECT unnest(next_nodes) FROM $_thread WHERE session = :id)
        ) due WHERE age = 1 AND checkpoint_id = last AND status = 'interrupted'
        """,
        id=session.id,
    )
    return {AttemptKey(*row) for row in rows}


async def forks(db: Executor, session: SessionRef, limit: int) -> list[Fork]:
    rows = await db.fetch(
        """
        WITH forks AS (
            SELECT * FROM (
                SELECT id, parent_id, ns, written_at,
                    row_number() OVER (PARTITION BY ns, parent_id ORDER BY id) AS nth
                FROM $_checkpoint WHERE session = :id
            ) children WHERE nth > 1 ORDER BY written_at, id LIMIT :limit
        )
        SELECT f.*, first.node, first.run, first.key FROM forks f LEFT JOIN (
            SELECT DISTINCT ON (checkpoint_id) CAST(checkpoint_id AS text), node, run, key
            FROM $_attempt_status WHERE session = :id AND is_final AND kind <> 'update'
            ORDER BY checkpoint_id, started_at
        ) first ON first.checkpoint_id = f.parent_id ORDER BY written_at, id
        """,
        id=session.id,
        limit=limit,
    )
    return [
        Fork(checkpoint, parent, ns, at, node, run and step_key(run, key))
        for checkpoint, parent, ns, at, _, node, run, key in rows
    ]


async def storage(db: Executor, session: SessionRef) -> tuple[int, int]:
    ((handed_over, stored),) = await db.fetch(
        "SELECT coalesce(sum(size), 0), coalesce(sum(stored_size), 0) FROM $_sized_blob WHERE scope "
        "= ANY (CAST(:id AS bigint) || ARRAY(SELECT workflow FROM $_run WHERE session = :id))",
        id=session.id,
    )
    return handed_over, stored


async def stored_rows(db: Executor, session: SessionRef, keys: Sequence[AttemptKey]) -> list[Step]:
    """Rows of any kind, inputs too, as steps that have no number."""
    rows = await db.fetch(
        f"""
        {_ANY_ROW} WHERE (a.run, a.key, a.attempt) IN (SELECT * FROM unnest(
            CAST(:runs AS uuid[]), CAST(:keys AS text[]), CAST(:attempts AS int[])))
        """,
        runs=[key.run for key in keys],
        keys=[key.key for key in keys],
        attempts=[key.attempt for key in keys],
    )
    return [_step(session, row) for row in rows]


async def inputs(db: Executor, session: SessionRef) -> list[Step]:
    rows = await db.fetch(
        f"""
        {_ANY_ROW} WHERE a.session = :session AND kind IN ('input', 'resume')
            AND (delta IS NOT NULL OR input IS NOT NULL OR result IS NOT NULL)
        ORDER BY a.started_at, checkpoint_id, kind
        """,
        session=session.id,
    )
    return [_step(session, row) for row in rows]
