"""Figures across the sessions of a namespace, from the analytics views."""

from dataclasses import dataclass
from typing import Any

from stepstore.database import LONG, Database

_QUERIES = {
    "nodes": """
        SELECT graph, node, runs, failures, failure_rate, retries, retry_rate,
            p50_seconds, p95_seconds
        FROM stepstore.node_stats WHERE namespace = :namespace ORDER BY p95_seconds DESC NULLS LAST
    """,
    "tokens": """
        SELECT day, model, sum(calls)::bigint AS calls, sum(input_tokens)::bigint AS input_tokens,
            sum(cached_input_tokens)::bigint AS cached_input_tokens,
            sum(output_tokens)::bigint AS output_tokens, sum(cost)::float8 AS cost
        FROM stepstore.token_usage WHERE namespace = :namespace GROUP BY day, model ORDER BY 1, 2
    """,
    "storage": """
        SELECT coalesce(sum(blobs), 0)::bigint AS blobs,
            coalesce(sum(payload_bytes), 0)::bigint AS payload_bytes,
            coalesce(sum(stored_bytes), 0)::bigint AS stored_bytes,
            coalesce(sum(s3_bytes), 0)::bigint AS s3_bytes
        FROM stepstore.storage_usage WHERE namespace = :namespace
    """,
    "largest": """
        SELECT session_id, sum(payload_bytes)::bigint AS payload_bytes,
            sum(stored_bytes)::bigint AS stored_bytes
        FROM stepstore.storage_usage WHERE namespace = :namespace
        GROUP BY session_id ORDER BY stored_bytes DESC LIMIT 10
    """,
}


@dataclass(frozen=True, slots=True)
class Stats:
    nodes: list[dict[str, Any]]
    """Each node's row of `node_stats`, the slowest first."""
    tokens: list[dict[str, Any]]
    """`token_usage` by day and model."""
    storage: dict[str, int]
    """The totals of `storage_usage`."""
    largest: list[dict[str, Any]]
    """The ten sessions that take the most space."""


async def read_stats(database: Database, namespace: str) -> Stats:
    found = {
        name: [dict(row) for row in await database.fetch(query, {"namespace": namespace}, LONG)]
        for name, query in _QUERIES.items()
    }
    return Stats(found["nodes"], found["tokens"], found["storage"][0], found["largest"])
