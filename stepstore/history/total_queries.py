"""SQL that sums steps, model calls and storage across sessions."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from stepstore._util.text import sql_safe
from stepstore.database import Executor
from stepstore.history.queries import LABELLED
from stepstore.history.records import (
    Selection,
    Stats,
)
from stepstore.storage_driver.repository import exact_name

# `active_at` is up to a minute behind. With a time range or labels, these are all that is read.
_SELECTED = """
SELECT id FROM $_session
WHERE namespace = :namespace AND active_at >= CAST(:since AS timestamptz) - interval '2 minutes'
    AND labels @> CAST(:labels AS jsonb)
"""
_NODES = f"""
SELECT graph, node, count(*) AS runs,
    count(*) FILTER (WHERE status IN ('failed', 'timed_out')) AS failures,
    avg((status IN ('failed', 'timed_out'))::int)::float8 AS failure_rate,
    sum(attempt - 1) AS retries, avg((attempt > 1)::int)::float8 AS retry_rate,
    percentile_cont(0.5) WITHIN GROUP (ORDER BY seconds) AS p50_seconds,
    percentile_cont(0.95) WITHIN GROUP (ORDER BY seconds) AS p95_seconds
FROM $_attempt_status, extract(epoch FROM ended_at - started_at) seconds
WHERE session IN ({_SELECTED}) AND started_at >= :since AND started_at < :until AND is_final
    AND inherited_from IS NULL AND status <> 'running' AND kind NOT IN ('cached', 'update')
GROUP BY graph, node ORDER BY p95_seconds DESC NULLS LAST
"""
_SIZES = """
SELECT owner, count(*) AS blobs, sum(size) AS payload_bytes, sum(stored_size) AS stored_bytes,
    coalesce(sum(stored_size) FILTER (WHERE in_s3), 0) AS s3_bytes
FROM (
    SELECT id, coalesce((SELECT session FROM $_run WHERE workflow = s.id ORDER BY started_at LIMIT 1),
        id) AS owner
    FROM ({scopes}) s OFFSET 0
) owned JOIN $_sized_blob b ON b.scope = owned.id GROUP BY owner
"""
_ALL_SCOPES = "SELECT id FROM $_scope WHERE namespace = :namespace"
_SELECTED_SCOPES = f"""
{_SELECTED} UNION SELECT workflow FROM $_run WHERE session IN ({_SELECTED}) AND workflow IS NOT NULL
"""
_STORAGE = ("blobs", "payload_bytes", "stored_bytes", "s3_bytes")
COST_GROUPS = {
    "day": "CAST(timezone('UTC', c.called_at) AS date)",
    "hour": "date_trunc('hour', c.called_at, 'UTC')",
    "session_id": "s.name",
    **{name: f"c.{name}" for name in ("graph", "node", "provider", "model", "service_tier")},
}
_COST_FIGURES = {
    "calls": "sum(coalesce(c.calls, 1))",
    "input_tokens": "sum(c.input_tokens)",
    "cached_input_tokens": "sum(c.cache_read_tokens)",
    "cache_write_tokens": "sum(c.cache_write_tokens)",
    "output_tokens": "sum(c.output_tokens)",
    "reasoning_tokens": "sum(c.output_reasoning_tokens)",
    "unpriced_calls": "sum(coalesce(c.calls, 1)) FILTER (WHERE c.cost IS NULL)",
}


def _selecting(selection: Selection) -> dict[str, Any]:
    return {
        "namespace": selection.namespace,
        "labels": json.dumps(selection.labels),
        "since": selection.since or datetime(1, 1, 2, tzinfo=UTC),
        "until": selection.until or datetime(9999, 1, 1, tzinfo=UTC),
    }


async def stats(db: Executor, selection: Selection) -> Stats:
    params = _selecting(selection)
    narrowed = selection.since or selection.labels
    sizes = _SIZES.format(scopes=_SELECTED_SCOPES if narrowed else _ALL_SCOPES)
    totals = ", ".join(f"CAST(sum({name}) OVER () AS bigint) AS all_{name}" for name in _STORAGE)
    largest = await db.fetch(
        f"""
        SELECT top.*, s.name, s.exact_name FROM (
            SELECT *, {totals} FROM ({sizes}) sizes ORDER BY stored_bytes DESC LIMIT 10
        ) top JOIN $_scope s ON s.id = top.owner ORDER BY stored_bytes DESC
        """,
        **params,
    )
    stated = await db.one("SELECT code FROM $_price_currency")
    return Stats(
        nodes=[dict(row) for row in await db.fetch(_NODES, **params)],
        tokens=await costs(db, selection, ("day", "model")),
        storage={name: largest[0][f"all_{name}"] if largest else 0 for name in _STORAGE},
        largest=[
            {"session_id": exact_name(row), **{name: row[name] for name in _STORAGE[1:3]}}
            for row in largest
        ],
        currency=stated["code"] if stated else "USD",
    )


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
        *(f"CAST(coalesce({sql}, 0) AS bigint) AS {name}" for name, sql in _COST_FIGURES.items()),
    ]
    numbers = [str(number) for number in range(1, len(groups) + 1)]
    dearest = [
        "sum(c.cost) DESC NULLS LAST",
        "sum(c.input_tokens + c.output_tokens) DESC NULLS LAST",
    ]
    rows = await db.fetch(
        f"""
        SELECT {", ".join(columns)}, CAST(sum(c.cost) AS float8) AS cost
        FROM $_priced_call c LEFT JOIN $_scope s ON s.id = c.session
        WHERE coalesce(s.namespace, c.namespace) = :namespace
            AND c.called_at >= :since AND c.called_at < :until
            {f"AND c.session = ANY (ARRAY({LABELLED}))" if selection.labels else ""}
        GROUP BY {", ".join(numbers) or "()"}
        ORDER BY {", ".join(numbers if numbers and limit is None else dearest + numbers)} LIMIT :limit
        """,
        label=label and sql_safe(label),
        limit=limit,
        **_selecting(selection),
    )
    return [dict(row) for row in rows]
