"""SQL that reads items. None of it returns an expired one."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any
from uuid import UUID

from stepstore.database import Executor, Row
from stepstore.memories.filters import Condition
from stepstore.memories.records import Path, StoredContent, StoredItem, Vector, path_digest
from stepstore.memories.repository import CONTENT_COLUMNS, stored_content

_ITEM = "m.id, path, key, m.body, created_at, updated_at, ttl IS NOT NULL AS has_ttl"
_LIVE = "(expires_at IS NULL OR expires_at > now())"
_UNDER_PREFIX = f"path_digest BETWEEN :first AND :last AND {_LIVE}"
_NEWEST_FIRST = "updated_at DESC, m.id"
# One such row tells the caller that SQL could not judge every item under the prefix.
_ANY_WITHOUT_COPY = f"""
    SELECT {_ITEM}, NULL, false FROM $_memory m WHERE {_UNDER_PREFIX} AND plain_copy IS NULL
    ORDER BY path_digest LIMIT 1"""


async def get(db: Executor, ids: Sequence[UUID]) -> dict[UUID, StoredItem]:
    rows = await db.fetch(
        f"SELECT {_ITEM} FROM $_memory m WHERE id = ANY (:ids) AND {_LIVE}", ids=ids
    )
    return {row["id"]: StoredItem(*row) for row in rows}


async def newest(
    db: Executor,
    namespace: str,
    prefix: Path,
    conditions: Sequence[Condition],
    limit: int,
    offset: int,
) -> list[StoredItem] | None:
    """None if there are conditions, and some item under the prefix has no plain copy."""
    tests, params = _tests(conditions)
    query = f"""
        SELECT {_ITEM}, CAST(NULL AS float8) AS score, true AS is_judged
        FROM $_memory m WHERE {_UNDER_PREFIX} {tests}
        ORDER BY {_NEWEST_FIRST} LIMIT :limit OFFSET :offset"""
    if conditions:
        query = f"({query}) UNION ALL ({_ANY_WITHOUT_COPY})"
    rows = await db.fetch(query, **_range(namespace, prefix), **params, limit=limit, offset=offset)
    return _if_all_judged(rows)


async def nearest(
    db: Executor,
    pgvector: str,
    namespace: str,
    prefix: Path,
    conditions: Sequence[Condition],
    vector: Vector,
    limit: int,
) -> list[StoredItem] | None:
    """The item of each of the nearest embeddings. None if some item has no plain copy.

    `pgvector` is the quoted name of the extension's schema.
    """
    tests, params = _tests(conditions)
    dims = len(vector)
    query = f"""
        (SELECT {_ITEM}, coalesce(1 - nullif(distance, 'NaN'), 0) AS score, true AS is_judged FROM (
            SELECT memory, CAST(embedding AS {pgvector}.vector({dims})) OPERATOR({pgvector}.<=>)
                CAST(CAST(:vector AS real[]) AS {pgvector}.vector) AS distance
            FROM $_memory_vector JOIN $_memory m ON m.id = memory
            WHERE {_UNDER_PREFIX} AND dims = {dims} AND position < vector_count {tests}
            ORDER BY distance LIMIT :limit
        ) near JOIN $_memory m ON m.id = memory ORDER BY distance, {_NEWEST_FIRST})
        UNION ALL ({_ANY_WITHOUT_COPY})"""
    rows = await db.fetch(query, **_range(namespace, prefix), **params, vector=vector, limit=limit)
    return _if_all_judged(rows)


async def ids_newest_first(db: Executor, namespace: str, prefix: Path) -> list[UUID]:
    return await db.column(
        f"SELECT id FROM $_memory m WHERE {_UNDER_PREFIX} ORDER BY {_NEWEST_FIRST}",
        **_range(namespace, prefix),
    )


async def contents(db: Executor, ids: Sequence[UUID]) -> dict[UUID, StoredContent]:
    query = f"SELECT {CONTENT_COLUMNS} FROM $_memory m WHERE id = ANY (:ids)"
    return {row["id"]: stored_content(row) for row in await db.fetch(query, ids=ids)}


async def paths(
    db: Executor,
    namespace: str,
    prefixes: Sequence[Path],
    suffixes: Sequence[Path],
    depth: int | None,
    limit: int,
    offset: int,
) -> list[Path]:
    """Those that match every pattern, in which "*" stands for any one label."""
    labels = [(f"{n}", label) for each in prefixes for n, label in enumerate(each, 1)]
    for each in suffixes:
        labels += [(f"cardinality(path) - {n}", label) for n, label in enumerate(reversed(each))]
    tests, params = "", {}
    for n, (index, label) in enumerate(labels):
        tests += f" AND path[{index}] " + ("IS NOT NULL" if label == "*" else f"= :label_{n}")
        params[f"label_{n}"] = label
    known_start = tuple(takewhile(lambda label: label != "*", prefixes[0] if prefixes else ()))
    found = await db.column(
        f"""
        SELECT DISTINCT path[1 : coalesce(CAST(:depth AS int), cardinality(path))]
        FROM $_memory WHERE {_UNDER_PREFIX} {tests} ORDER BY 1 LIMIT :limit OFFSET :offset
        """,
        **_range(namespace, known_start),
        **params,
        depth=depth,
        limit=limit,
        offset=offset,
    )
    return list(map(tuple, found))


async def pgvector_schema(db: Executor) -> str | None:
    schema: str | None = await db.value(
        "SELECT CAST(CAST(extnamespace AS regnamespace) AS text) FROM pg_extension "
        "WHERE extname = 'vector'"
    )
    return schema


async def create_pgvector(db: Executor) -> None:
    await db.fetch("CREATE EXTENSION IF NOT EXISTS vector")


def _range(namespace: str, prefix: Path) -> dict[str, bytes]:
    first = path_digest(namespace, prefix)
    return {"first": first, "last": first + b"\xff" * 16}


def _tests(conditions: Sequence[Condition]) -> tuple[str, dict[str, Any]]:
    tests = [condition.as_sql(f"filter_{n}") for n, condition in enumerate(conditions)]
    params = {name: value for _, own in tests for name, value in own.items()}
    return "".join(f" AND {sql}" for sql, _ in tests), params


def _if_all_judged(rows: Sequence[Row]) -> list[StoredItem] | None:
    if all(row["is_judged"] for row in rows):
        return [StoredItem(*row[:-1]) for row in rows]
    return None
