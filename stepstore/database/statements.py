"""Compiles a statement for asyncpg, in a store's own schema.

A statement is SQLAlchemy Core, or else hand-written, with `:name` for a parameter and `$name` for
a declared table, view or function. A hand-written one is compiled once.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from string import Template
from typing import Any, TypeAlias

from sqlalchemy import ClauseElement, ColumnElement, any_, literal, text
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg

from stepstore.database import tables

Statement: TypeAlias = str | ClauseElement

_DIALECT = PGDialect_asyncpg(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]


def among(column: ColumnElement[Any], values: Iterable[Any]) -> ColumnElement[bool]:
    """Like `in_`, but with one parameter however many values there are."""
    return column == any_(literal(list(values), ARRAY(column.type)))


def compile_statement(
    statement: Statement, schema: str, params: Mapping[str, Any]
) -> tuple[str, list[Any]]:
    if isinstance(statement, str):
        sql, names = _compile_text(statement, schema)
        return sql, [params[name] for name in names]
    compiled: Any = statement.compile(
        dialect=_DIALECT, schema_translate_map={tables.SCHEMA: schema}, render_schema_translate=True
    )
    values = compiled.params
    return compiled.string, [values[name] for name in compiled.positiontup]


@lru_cache(maxsize=1024)
def _compile_text(sql: str, schema: str) -> tuple[str, list[str]]:
    prefix = _DIALECT.identifier_preparer.quote_schema(schema)
    declared = (*(table.name for table in tables.metadata.tables.values()), *tables.VIEWS)
    declared += tables.FUNCTIONS
    qualified = Template(sql).substitute({name: f"{prefix}.{name}" for name in declared})
    compiled: Any = text(qualified).compile(dialect=_DIALECT)
    return compiled.string, compiled.positiontup
