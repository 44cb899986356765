"""SQL that sums steps, model calls and storage across sessions.

The views `_node_run`, `_call_figures` and `_scope_owner` say what counts, here as in the public views.
"""

import asyncio
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from stepstore._util.text import sql_safe
from stepstore.database import Executor
from stepstore.history.records import Selection, Stats
from stepstore.history.session_queries import LABELLED, MAY_HAVE_FAILED_TOOL_CALL
from stepstore.storage_driver.repository import exact_name

_NODES = """
SELECT graph, agent, node, count(*) AS runs, sum(failures) AS failures,
    avg(failures)::float8 AS failure_rate, sum(retries) AS retries,
    avg(least(retries, 1))::float8 AS retry_rate,
    percentile_cont(0.5) WITHIN GROUP (ORDER BY seconds) AS p50_seconds,
    percentile_cont(0.95) WITHIN GROUP (ORDER BY seconds) AS p95_seconds
FROM $_node_run WHERE session IN ({sessions}) AND started_at >= :since AND started_at < :until
GROUP BY graph, agent, node ORDER BY p95_seconds DESC NULLS LAST
"""
_FAILED_TOOL_CALLS = f"""
SELECT c.agent, c.name, count(*) AS failures FROM $_scope s, LATERAL (
    SELECT agent, name, called_at FROM $tool_calls
    WHERE namespace = s.namespace AND session_id = s.name AND status = 'error' OFFSET 0
) c
WHERE s.id = ANY (ARRAY({MAY_HAVE_FAILED_TOOL_CALL} WHERE session IN ({{sessions}})))
    AND c.called_at >= :since AND c.called_at < :until
GROUP BY c.agent, c.name ORDER BY failures DESC, c.name
"""
_STORAGE = ("blobs", "payload_bytes", "stored_bytes", "s3_bytes")
_STORAGE_TOTALS = ", ".join(
    f"CAST(sum({name}) OVER () AS bigint) AS all_{name}" for name in _STORAGE
)
_LARGEST = f"""
WITH owned AS MATERIALIZED (SELECT id, session FROM $_scope_owner WHERE {{owners}}), sizes AS (
    SELECT scope, count(*) AS blobs, sum(size) AS payload_bytes, sum(stored_size) AS stored_bytes,
        coalesce(sum(stored_size) FILTER (WHERE in_s3), 0) AS s3_bytes
    FROM $_sized_blob WHERE scope {{scopes}} GROUP BY scope
), by_session AS (
    SELECT session, {", ".join(f"CAST(sum({name}) AS bigint) AS {name}" for name in _STORAGE)}
    FROM owned JOIN sizes ON sizes.scope = owned.id GROUP BY session
)
SELECT top.*, s.name, s.exact_name
FROM (SELECT *, {_STORAGE_TOTALS} FROM by_session ORDER BY stored_bytes DESC LIMIT 10) top
JOIN $_scope s ON s.id = top.session ORDER BY stored_bytes DESC
"""
COST_GROUPS = {
    "day": "day",
    "hour": "date_trunc('hour', called_at, 'UTC')",
    **{name: name for name in ("session_id", "graph", "agent", "node")},
    **{name: name for name in ("provider", "model", "service_tier")},
}
_COST_FIGURES = (
    *("calls", "input_tokens", "cached_input_tokens", "cache_write_tokens"),
    *("output_tokens", "reasoning_tokens", "unpriced_calls"),
)


def _params(selection: Selection) -> dict[str, Any]:
    return {
        "namespace": selection.namespace,
        "labels": json.dumps(selection.labels),
        "since": selection.since or datetime(1, 1, 2, tzinfo=UTC),
        "until": selection.until or datetime(9999, 1, 1, tzinfo=UTC),
        "among": selection.among,
    }


def _is_among(selection: Selection, column: str) -> str:
    return "" if selection.among is None else f"AND {column} = ANY (CAST(:among AS bigint[]))"


async def stats(db: Executor, selection: Selection) -> Stats:
    params = _params(selection)
    # `active_at` is up to a minute behind. With a time range or a filter, only these are read.
    sessions = f"""
        {LABELLED} AND namespace = :namespace {_is_among(selection, "id")}
            AND active_at >= CAST(:since AS timestamptz) - interval '2 minutes'
    """
    # The blobs of some sessions are found by an index, and those of a namespace by one scan.
    if selection.since or selection.labels or selection.among is not None:
        owners, scopes = f"session = ANY (ARRAY({sessions}))", "= ANY (ARRAY(SELECT id FROM owned))"
    else:
        owners = "namespace = :namespace"
        scopes = f"IN (SELECT id FROM $_scope WHERE {owners})"
    largest, nodes, failed_tool_calls, tokens = await asyncio.gather(
        db.fetch(_LARGEST.format(owners=owners, scopes=scopes), **params),
        db.fetch(_NODES.format(sessions=sessions), **params),
        db.fetch(_FAILED_TOOL_CALLS.format(sessions=sessions), **params),
        costs(db, selection, ("day", "model")),
    )
    return Stats(
        nodes=list(map(dict, nodes)),
        tokens=tokens,
        storage={name: largest[0][f"all_{name}"] if largest else 0 for name in _STORAGE},
        largest=[
            {"session_id": exact_name(row), **{name: row[name] for name in _STORAGE[1:3]}}
            for row in largest
        ],
        currency=await currency(db),
        failed_tool_calls=list(map(dict, failed_tool_calls)),
    )


async def currency(db: Executor) -> str | None:
    stated = await db.one("SELECT code FROM $_price_currency")
    return stated["code"] if stated else "USD"


async def costs(
    db: Executor,
    selection: Selection,
    by: Sequence[str],
    label: str | None = None,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """In the order of the groups or, with a limit, the dearest first."""
    groups = {name: COST_GROUPS[name] for name in by}
    if label is not None:
        groups["label"] = (
            "(SELECT labels ->> CAST(:label AS text) FROM $_session WHERE id = c.session)"
        )
    columns = [
        *(f"{value} AS {name}" for name, value in groups.items()),
        *(f"CAST(coalesce(sum({name}), 0) AS bigint) AS {name}" for name in _COST_FIGURES),
    ]
    numbers = [str(number) for number in range(1, len(groups) + 1)]
    dearest = ["sum(c.cost) DESC NULLS LAST", "sum(total_tokens) DESC"]
    rows = await db.fetch(
        f"""
        SELECT {", ".join(columns)}, CAST(sum(c.cost) AS float8) AS cost FROM $_call_figures c
        WHERE namespace = :namespace AND called_at >= :since AND called_at < :until
            {f"AND session = ANY (ARRAY({LABELLED}))" if selection.labels else ""}
            {_is_among(selection, "session")}
        GROUP BY {", ".join(numbers) or "()"}
        ORDER BY {", ".join(numbers if numbers and limit is None else dearest + numbers)} LIMIT :limit
        """,
        label=label and sql_safe(label),
        limit=limit,
        **_params(selection),
    )
    return [dict(row) for row in rows]
