"""SQL that finds and lists sessions for `store.history`."""

import json
from typing import Any

from stepstore._util.text import sql_safe
from stepstore.conversations import words
from stepstore.database import Executor, Row
from stepstore.history.queries import record_from
from stepstore.history.records import Run, Session, SessionFilter
from stepstore.sessions.records import SessionRef
from stepstore.storage_driver.repository import exact_name

LABELLED = "SELECT id FROM $_session WHERE labels @> CAST(:labels AS jsonb)"
MAY_HAVE_FAILED_TOOL_CALL = "SELECT DISTINCT session FROM $_may_have_failed_tool_call"
_MAY_BE_WAITING = "SELECT session FROM $_may_be_waiting"
# An index holds only a few bits of each word or name, so the row itself then has to match.
_FOUND = """
WITH named AS (
    SELECT id FROM (
        SELECT * FROM $_scope WHERE length($_folded(:search)) < 3
        UNION ALL SELECT * FROM $_scope
        WHERE length($_folded(:search)) >= 3 AND $_name_buckets(name) @> $_name_buckets(:search)
    ) likely WHERE namespace = :namespace AND strpos($_folded(name), $_folded(:search)) > 0
), terms AS MATERIALIZED (
    SELECT CAST(term AS int[]) FROM unnest(CAST(:terms AS text[])) term
)
SELECT id FROM named
UNION SELECT served.session FROM named JOIN $_run r ON r.workflow = named.id,
    LATERAL (SELECT session FROM $_session_run WHERE run = r.id OFFSET 0) served
UNION SELECT id FROM $_session
    WHERE labels <> '{}' AND $_buckets($_label_terms(labels)) @> $_buckets(ARRAY[$_folded(:search)])
        AND $_folded(:search) = ANY ($_label_terms(labels))
UNION SELECT session FROM terms, LATERAL (
    SELECT DISTINCT session FROM $_attempt
    WHERE words IS NOT NULL AND $_word_buckets(words) @> $_word_buckets(term) AND words @> term
        AND (NOT rejected OR error IS NOT NULL)
) said GROUP BY session HAVING count(*) = (SELECT count(*) FROM terms)
"""
_FAILED_TOOL_CALLS = """CASE
    WHEN EXISTS (SELECT FROM $_may_have_failed_tool_call WHERE session = summary.id OFFSET 0) THEN (
        SELECT count(*) FROM $tool_calls
        WHERE namespace = summary.namespace AND session_id = summary.session_id AND status = 'error'
    ) ELSE 0 END"""
# Summing a session up is slow, so it is done in order, and only until the page is full.
_SUMMARIES = f"""
SELECT summary.* FROM ({{candidates}} OFFSET :skip) page,
    LATERAL (SELECT * FROM $_session_summary WHERE id = page.id OFFSET 0) summary
WHERE (CAST(:status AS text) IS NULL OR status = :status)
    AND (CAST(:graph AS text) IS NULL OR :graph = ANY (graphs))
    AND (failed_steps > 0 OR NOT :has_failed_step)
    AND CASE WHEN :has_failed_tool_call THEN {_FAILED_TOOL_CALLS} > 0 ELSE true END
    AND (:since IS NULL OR last_active_at >= :since)
    AND (CAST(:until AS timestamptz) IS NULL OR started_at < :until)
LIMIT :limit OFFSET :offset
"""
_WITH_DETAILS = f"""
SELECT summary.*, spent.*, {_FAILED_TOOL_CALLS} AS failed_tool_calls, (
    SELECT left(shown_text, 200) FROM $_final_message
    WHERE session = summary.id AND role = 'user' ORDER BY ended_at, number LIMIT 1
) AS preview, (SELECT participants FROM $_session WHERE id = summary.id) AS participants
FROM ({{summaries}}) summary, LATERAL (
    SELECT CAST(coalesce(sum(total_tokens), 0) AS bigint) AS tokens, CAST(sum(cost) AS float8) AS cost,
        CAST(coalesce(sum(unpriced_calls), 0) AS bigint) AS unpriced_calls
    FROM $_call_figures WHERE session = summary.id
) spent
"""


def search_terms(search: str | None) -> list[str]:
    """The digests of each term, as the text of a Postgres array."""
    return [f"{{{','.join(map(str, term))}}}" for term in words.terms(search or "")]


def _candidates(wanted: SessionFilter) -> str:
    """The sessions that indexes alone cannot rule out. `active_at` may be a minute behind."""
    narrowing = {
        LABELLED: wanted.labels,
        _FOUND: wanted.search,
        _MAY_BE_WAITING: wanted.status == "waiting",
        MAY_HAVE_FAILED_TOOL_CALL: wanted.has_failed_tool_call,
    }
    picks = "".join(f" AND id = ANY (ARRAY({sql}))" for sql, given in narrowing.items() if given)
    return f"""
    SELECT id FROM $_session WHERE namespace = :namespace {picks}
        AND active_at >= coalesce(CAST(:since AS timestamptz) - interval '1 minute', '-infinity')
    ORDER BY active_at DESC, id DESC"""


def _needs_summaries(wanted: SessionFilter) -> bool:
    failed = wanted.has_failed_step or wanted.has_failed_tool_call
    return bool(wanted.status or wanted.graph or wanted.since or wanted.until or failed)


def _params(wanted: SessionFilter) -> dict[str, Any]:
    params = {name: getattr(wanted, name) for name in wanted.__slots__}
    params |= {name: sql_safe(params[name] or "") or None for name in ("search", "status", "graph")}
    return params | {"terms": search_terms(wanted.search), "labels": json.dumps(wanted.labels)}


async def sessions(
    db: Executor, wanted: SessionFilter, limit: int | None, offset: int
) -> list[Session]:
    summaries = _SUMMARIES.format(candidates=_candidates(wanted))
    skip = 0 if _needs_summaries(wanted) else offset
    query = _WITH_DETAILS.format(summaries=summaries)
    rows = await db.fetch(query, limit=limit, skip=skip, offset=offset - skip, **_params(wanted))
    return list(map(_session, rows))


async def matching(db: Executor, wanted: SessionFilter) -> list[int]:
    query = _candidates(wanted)
    if _needs_summaries(wanted):
        query = f"SELECT id FROM ({_SUMMARIES.format(candidates=query)}) matching"
    return await db.column(query, limit=None, skip=0, offset=0, **_params(wanted))


async def session(db: Executor, ref: SessionRef) -> Session | None:
    query = _WITH_DETAILS.format(summaries="SELECT * FROM $_session_summary WHERE id = :id")
    row = await db.one(query, id=ref.id)
    return _session(row) if row else None


def _session(row: Row) -> Session:
    return record_from(Session, row, session_id=exact_name(row, "session_id"))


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
    return [record_from(Run, row, session_id=session.name) for row in rows]


async def has_hidden_messages(db: Executor, namespace: str) -> bool:
    """Judged by the latest sessions, since a reader cannot know the workers' `plain_delta`."""
    return await db.exists(
        """
        SELECT WHERE coalesce((
            SELECT bool_or(delta IS NULL AND words IS NULL)
            FROM $_attempt JOIN $_message USING (run, key, attempt)
            WHERE session = ANY (ARRAY(
                SELECT id FROM $_session WHERE namespace = :namespace
                ORDER BY active_at DESC LIMIT 10))
        ), (SELECT has_codec FROM $_namespace WHERE name = :namespace))
        """,
        namespace=namespace,
    )
