"""Fills a store quickly, by copying the rows of one real session in SQL."""

from collections.abc import Iterable

import asyncpg

from benchmarks.lab import Arena
from stepstore._util.text import name_digest

SESSION = "original"
STEPS = 50

_OF_SESSION = f"(SELECT id FROM stepstore._scope WHERE name = '{SESSION}')"
_OF_ITS_RUNS = f"t.run IN (SELECT id FROM stepstore._run WHERE session = {_OF_SESSION})"
_WHERE = {
    "_scope": f"t.id = {_OF_SESSION}",
    "_session": f"t.id = {_OF_SESSION}",
    "_blob": f"t.scope = {_OF_SESSION}",
    "_run": f"t.session = {_OF_SESSION}",
    "_attempt": f"t.session = {_OF_SESSION}",
    "_checkpoint": f"t.session = {_OF_SESSION}",
    "_model_call": f"t.session = {_OF_SESSION}",
    "_message": _OF_ITS_RUNS,
    "_tool_call": _OF_ITS_RUNS,
}
ONLY_BLOBS = "_scope", "_blob"
_SCOPE_COLUMNS = {
    "_scope.id",
    "_session.id",
    "_blob.scope",
    "_run.session",
    "_run.workflow",
    "_attempt.session",
    "_checkpoint.session",
    "_model_call.session",
}
_DIGESTS = {"mark", "fingerprint", "identity", "id", "call", "parent_call"}


async def record_original(
    arena: Arena, namespace: str = "default", workload: str = "notes"
) -> None:
    await arena.run(workload=workload, steps=STEPS, workflow_id=SESSION, namespace=namespace)


async def copy_session(
    arena: Arena, numbers: range, namespace: str = "default", *, tables: Iterable[str] = _WHERE
) -> None:
    """The copies have real sizes and links, but their blobs' ids are not true digests."""
    names = [f"copy-{number}" for number in numbers]
    digests = [name_digest(namespace, name) for name in names]
    connection = await asyncpg.connect(arena.url)
    try:
        # The copies are consistent by construction, and checking their keys takes most of the time.
        await connection.execute("SET session_replication_role = replica")
        for table in tables:
            empty = await connection.prepare(f"SELECT * FROM stepstore.{table}")
            values = [
                _value(table, column.name, column.type.name) for column in empty.get_attributes()
            ]
            await connection.execute(
                f"""
                WITH t AS MATERIALIZED (SELECT * FROM stepstore.{table} t WHERE {_WHERE[table]})
                INSERT INTO stepstore.{table} SELECT {", ".join(values)}
                FROM unnest($1::bigint[], $2::text[], $3::uuid[]) copy (number, name, digest),
                    LATERAL (SELECT * FROM t WHERE copy.number IS NOT NULL OFFSET 0) t
                """,
                *(list(numbers), names, digests),
            )
        await connection.execute("ANALYZE")
    finally:
        await connection.close()


def _value(table: str, column: str, kind: str) -> str:
    if f"{table}.{column}" in _SCOPE_COLUMNS:
        return "copy.number"
    if table == "_scope" and column in ("name", "digest"):
        return f"copy.{column}"
    if column == "labels":
        return "jsonb_build_object('user_id', 'user-' || copy.number)"
    if column in _DIGESTS and kind == "int8":
        return f"t.{column} # copy.number"
    if kind == "uuid":
        return f"md5(t.{column}::text || copy.number)::uuid"
    if kind == "timestamptz":
        return f"t.{column} - copy.number * interval '1 minute'"
    return f"t.{column}"
