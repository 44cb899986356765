"""SQL on the tables of an AsyncPostgresStore, which are only read."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import (
    REAL,
    Column,
    MetaData,
    Select,
    Table,
    Text,
    cast,
    func,
    literal_column,
    select,
    tuple_,
)
from sqlalchemy.dialects.postgresql import ARRAY

from stepstore.database import Executor, Row
from stepstore.database.tables import SCHEMA
from stepstore.memories.as_json import json_text
from stepstore.memories.records import Path, Vector

_metadata = MetaData(schema=SCHEMA)
_items = Table("store", _metadata, Column("prefix", Text), Column("key", Text))
_vectors = Table(
    "store_vectors", _metadata, Column("prefix", Text), Column("key", Text), Column("embedding")
)


@dataclass(frozen=True, slots=True)
class SourceItem:
    path: Path
    key: str
    json_text: str
    vectors: list[Vector]
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None
    ttl_minutes: int | None


async def items(db: Executor, has_vectors: bool) -> AsyncIterator[list[SourceItem]]:
    """Pages of those that have not expired."""
    now, key = await db.now(), (_items.c.prefix, _items.c.key)
    # All its columns, since a Store from before TTLs lacks two.
    first_page: Select[Any] = (
        select(literal_column("store.*")).select_from(_items).order_by(*key).limit(100)
    )
    if has_vectors:
        own = select(func.array_agg(cast(_vectors.c.embedding, ARRAY(REAL)))).where(
            tuple_(_vectors.c.prefix, _vectors.c.key) == tuple_(*key),
            _vectors.c.embedding.is_not(None),
        )
        first_page = first_page.add_columns(own.scalar_subquery().label("vectors"))
    query = first_page
    while page := await db.fetch(query):
        yield [
            each for each in map(_item, page) if not (each.expires_at and each.expires_at <= now)
        ]
        query = first_page.where(tuple_(*key) > (page[-1]["prefix"], page[-1]["key"]))


def _item(row: Row) -> SourceItem:
    return SourceItem(
        tuple(row["prefix"].split(".")),
        row["key"],
        json_text(row["value"], f"The value of the source's item {row['key']!r}"),
        row.get("vectors") or [],
        row["created_at"],
        row["updated_at"],
        row.get("expires_at"),
        row.get("ttl_minutes"),
    )
