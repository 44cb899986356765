"""SQL that reads sessions, runs and steps for `store.history`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID

from stepstore._util.text import sql_safe
from stepstore.database import Executor, Row
from stepstore.history_sink.records import Attempt, Location, Run, Session, Stats, Step
from stepstore.history_sink.rows import AttemptKey
from stepstore.sessions.records import SessionRef
from stepstore.storage_driver.repository import exact_name

R = TypeVar("R")

# A superstep's tasks stay together, whichever began first; subgraphs restart their step numbers.
_ORDER = """
SELECT * FROM (
    SELECT run, key, attempt, graph, status, started_at, row_number() OVER (ORDER BY
        superstep_at, inherited_from NULLS FIRST, checkpoint_id, step, path NULLS FIRST, node,
        started_at, length(key), key) AS number
    FROM (
        SELECT run, key, attempt, graph, shown_status AS status, started_at, inherited_from,
            checkpoint_id, step, path, node, min(started_at) OVER (
                PARTITION BY run, kind = 'update', coalesce(checkpoint_id::text, key)) AS superstep_at
        FROM $_attempt_status WHERE session = :session AND is_final
    ) placed
) numbered
WHERE (CAST(:graph AS text) IS NULL OR graph = :graph)
    AND (CAST(:status AS text) IS NULL OR status = :status)
    AND (CAST(:since AS timestamptz) IS NULL OR started_at >= :since)
    AND (CAST(:until AS timestamptz) IS NULL OR started_at < :until)
ORDER BY number LIMIT :limit OFFSET :offset
"""
_STEPS = """
SELECT wanted.number, a.* FROM unnest(CAST(:numbers AS bigint[]), CAST(:runs AS uuid[]),
    CAST(:keys AS text[]), CAST(:attempts AS int[])) wanted (number, run, key, attempt),
LATERAL (
    SELECT j.*, w.name, w.exact_name FROM $_attempt_status j
    LEFT JOIN $_scope w ON w.id = j.workflow
    WHERE (j.run, j.key, j.attempt) = (wanted.run, wanted.key, wanted.attempt) OFFSET 0
) a ORDER BY wanted.number
"""
# The page is picked first, so that only its sessions are summed up.
_SESSIONS = """
SELECT summed.* FROM (
    SELECT id FROM $_session own
    WHERE namespace = :namespace AND (CAST(:search AS text) IS NULL
        OR strpos(lower((SELECT name FROM $_scope WHERE id = own.id)), lower(:search)) > 0)
    ORDER BY active_at DESC, id DESC OFFSET :skip
) page, LATERAL (SELECT * FROM $_session_summary WHERE id = page.id OFFSET 0) summed
WHERE (CAST(:status AS text) IS NULL OR status = :status)
    AND (CAST(:graph AS text) IS NULL OR :graph = ANY (graphs))
LIMIT :limit OFFSET :offset
"""
_STATS = {
    "nodes": """
        SELECT graph, node, runs, failures, failure_rate, retries, retry_rate,
            p50_seconds, p95_seconds
        FROM $node_stats WHERE namespace = :namespace ORDER BY p95_seconds DESC NULLS LAST
    """,
    "tokens": """
        SELECT day, model, sum(calls)::bigint AS calls, sum(input_tokens)::bigint AS input_tokens,
            sum(cached_input_tokens)::bigint AS cached_input_tokens,
            sum(output_tokens)::bigint AS output_tokens, sum(cost)::float8 AS cost
        FROM $token_usage WHERE namespace = :namespace GROUP BY day, model ORDER BY 1, 2
    """,
    "storage": """
        SELECT coalesce(sum(blobs), 0)::bigint AS blobs,
            coalesce(sum(payload_bytes), 0)::bigint AS payload_bytes,
            coalesce(sum(stored_bytes), 0)::bigint AS stored_bytes,
            coalesce(sum(s3_bytes), 0)::bigint AS s3_bytes
        FROM $storage_usage WHERE namespace = :namespace
    """,
    "largest": """
        SELECT session_id, sum(payload_bytes)::bigint AS payload_bytes,
            sum(stored_bytes)::bigint AS stored_bytes
        FROM $storage_usage WHERE namespace = :namespace
        GROUP BY session_id ORDER BY stored_bytes DESC LIMIT 10
    """,
}


def _build(kind: type[R], row: Row, **given: Any) -> R:
    """A record from the columns that are named like its fields."""
    names: tuple[str, ...] = kind.__slots__  # type: ignore[attr-defined]
    return kind(*[given[name] if name in given else row[name] for name in names])


def _text(value: str | None) -> str | None:
    return sql_safe(value) if value else None


async def sessions(
    db: Executor,
    namespace: str,
    *,
    search: str | None,
    status: str | None,
    graph: str | None,
    limit: int,
    offset: int,
) -> list[Session]:
    filtered = bool(status or graph)
    rows = await db.fetch(
        _SESSIONS,
        namespace=namespace,
        search=_text(search),
        status=_text(status),
        graph=_text(graph),
        limit=limit,
        skip=0 if filtered else offset,
        offset=offset if filtered else 0,
    )
    return [_build(Session, row, session_id=exact_name(row, "session_id")) for row in rows]


async def session(db: Executor, ref: SessionRef) -> Session | None:
    row = await db.one("SELECT * FROM $_session_summary WHERE id = :id", id=ref.id)
    return _build(Session, row, session_id=ref.name) if row else None


async def runs(db: Executor, session: SessionRef, limit: int, offset: int) -> list[Run]:
    rows = await db.fetch(
        """
        SELECT v.* FROM $_session_run served,
            LATERAL (SELECT * FROM $_run_summary WHERE id = served.run OFFSET 0) v
        WHERE served.session = :session
        ORDER BY v.started_at, v.closed_at LIMIT :limit OFFSET :offset
        """,
        session=session.id,
        limit=limit,
        offset=offset,
    )
    return [_build(Run, row, session_id=session.name) for row in rows]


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
    return _build(
        Step,
        row,
        namespace=session.namespace,
        session_id=session.name,
        workflow_id=exact_name(row) if row["workflow"] else None,
        run_id=str(row["run"]) if row["workflow"] else None,
        activity_id=row["key"].partition("\x1f")[0],
        status=row["shown_status"],
        task_path=row["path"] or "",
        checkpoint_ns=row["checkpoint_ns"] or "",
        checkpoint_id=row["checkpoint_id"] and str(row["checkpoint_id"]),
        inherited_from_run_id=row["inherited_from"] and str(row["inherited_from"]),
        _location=Location(
            row["run"], row["key"], row["input"], row["result"], is_node, row["codec_context"]
        ),
    )


async def attempts(db: Executor, step: Location) -> list[tuple[Attempt, UUID | None]]:
    """Each attempt at a step, with its result's blob."""
    rows = await db.fetch(
        "SELECT * FROM $_attempt_status WHERE run = :run AND key = :key ORDER BY attempt",
        run=step.run,
        key=step.key,
    )
    return [(_build(Attempt, row, status=row["shown_status"]), row["result"]) for row in rows]


async def storage(db: Executor, session: SessionRef) -> tuple[int, int]:
    ((handed_over, stored),) = await db.fetch(
        "SELECT coalesce(sum(size), 0), coalesce(sum(stored_size), 0) FROM $_sized_blob WHERE scope "
        "= ANY (CAST(:id AS bigint) || ARRAY(SELECT workflow FROM $_run WHERE session = :id))",
        id=session.id,
    )
    return handed_over, stored


async def stats(db: Executor, namespace: str) -> Stats:
    found = {
        name: [dict(row) for row in await db.fetch(query, namespace=namespace)]
        for name, query in _STATS.items()
    }
    return Stats(found["nodes"], found["tokens"], found["storage"][0], found["largest"])
