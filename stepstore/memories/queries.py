"""SQL that reads items. None of it returns an expired one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any
from uuid import UUID

from stepstore.database import Executor, Row
from stepstore.memories.filters import Condition
from stepstore.memories.records import Path, StoredContent, StoredItem, Vector, path_digest
from stepstore.memories.repository import CONTENT_COLUMNS, stored_content


@dataclass(frozen=True, slots=True)
class Search:
    namespace: str
    prefix: Path
    conditions: Sequence[Condition]
    vector: Vector
    """Empty unless it is a search by meaning."""
    limit: int
    offset: int


_ITEM = "m.id, path, key, m.body, created_at, updated_at, ttl IS NOT NULL AS has_ttl"
_LIVE = "(expires_at IS NULL OR expires_at > now())"
_UNDER_PREFIX = f"path_digest BETWEEN :first AND :last AND {_LIVE}"
_NEWEST_FIRST = "updated_at DESC, m.id"
_HNSW_CANDIDATES = 40  # What the index gives under pgvector's default `hnsw.ef_search`.
# One such row tells the caller that SQL could not judge every item under the prefix.
_ANY_WITHOUT_COPY = f"""
    SELECT {_ITEM}, NULL, false FROM $_memory m WHERE {_UNDER_PREFIX} AND plain_copy IS NULL
    ORDER BY path_digest LIMIT 1"""


async def get(db: Executor, ids: Sequence[UUID]) -> dict[UUID, StoredItem]:
    rows = await db.fetch(
        f"SELECT {_ITEM} FROM $_memory m WHERE id = ANY (:ids) AND {_LIVE}", ids=ids
    )
    return {row["id"]: StoredItem(*row) for row in rows}


async def newest(db: Executor, search: Search) -> list[StoredItem] | None:
    """None if there are conditions, and some item under the prefix has no plain copy."""
    tests, params = _tests(search.conditions)
    query = f"""
        SELECT {_ITEM}, CAST(NULL AS float8) AS score, true AS is_judged
        FROM $_memory m WHERE {_UNDER_PREFIX} {tests}
        ORDER BY {_NEWEST_FIRST} LIMIT :limit OFFSET :offset"""
    if search.conditions:
        query = f"({query}) UNION ALL ({_ANY_WITHOUT_COPY})"
    params |= _range(search.namespace, search.prefix)
    return _if_all_judged(await db.fetch(query, **params, limit=search.limit, offset=search.offset))


async def nearest(
    db: Executor, search: Search, pgvector: str, limit: int, *, through_hnsw: bool
) -> list[StoredItem] | None:
    """The item of each of the nearest embeddings. None if some item has no plain copy.

    `pgvector` is the quoted name of the extension's schema. `through_hnsw`, only the few embeddings
    that the index gives are looked at, and those may all be under other prefixes.
    """
    tests, params = _tests(search.conditions)
    dims = len(search.vector)
    distances = f"""
        SELECT memory, position, CAST(embedding AS {pgvector}.vector({dims}))
            OPERATOR({pgvector}.<=>) CAST(CAST(:vector AS real[]) AS {pgvector}.vector) AS distance
        FROM $_memory_vector WHERE dims = {dims}"""
    if through_hnsw:
        distances += f" ORDER BY distance LIMIT {_HNSW_CANDIDATES}"
    # Ordering by `distance` here could use the index, which cuts the rows off before they are tested.
    query = f"""
        (SELECT {_ITEM}, coalesce(1 - nullif(distance, 'NaN'), 0) AS score, true AS is_judged
        FROM ({distances}) embedded JOIN $_memory m ON m.id = memory
        WHERE {_UNDER_PREFIX} AND position < vector_count {tests}
        ORDER BY score DESC, {_NEWEST_FIRST} LIMIT :limit)
        UNION ALL ({_ANY_WITHOUT_COPY})"""
    bounds = _range(search.namespace, search.prefix)
    return _if_all_judged(
        await db.fetch(query, **bounds, **params, vector=search.vector, limit=limit)
    )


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


async def has_hnsw_index(db: Executor, dims: int) -> bool:
    return await db.exists(
        "SELECT FROM pg_index WHERE indrelid = CAST('$_memory_vector' AS regclass) AND indisvalid "
        "AND pg_get_indexdef(indexrelid) LIKE :definition",
        definition=f"%USING hnsw %vector({dims})%vector_cosine_ops%",
    )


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
