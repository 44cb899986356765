"""SQL on the tables of an AsyncPostgresSaver, which are only read."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    MetaData,
    Table,
    Text,
    column,
    func,
    or_,
    select,
    true,
    tuple_,
    union,
)

from stepstore.checkpoints.records import Address, Saved
from stepstore.database import Connection, Executor, Row
from stepstore.database.tables import SCHEMA
from stepstore.upstream.channels import SENDS
from stepstore.values.plain import FIELDS_FORMAT, Typed

TABLE_NAMES = "^checkpoint(s|_blobs|_writes)$"


def _table(name: str, *columns: str) -> Table:
    texts = (Column(name, Text) for name in ("thread_id", "checkpoint_ns", *columns))
    return Table(name, MetaData(), *texts, schema=SCHEMA)


_checkpoints = _table(
    "checkpoints", "checkpoint_id", "parent_checkpoint_id", "checkpoint", "metadata"
)
_values = _table("checkpoint_blobs", "channel", "version", "type", "blob")
_writes = _table("checkpoint_writes", "checkpoint_id", "task_id", "channel", "type", "blob", "idx")


async def threads(db: Executor) -> AsyncIterator[str]:
    thread = _checkpoints.c.thread_id
    first_page = query = select(thread).distinct().order_by(thread).limit(500)
    while page := await db.column(query):
        for name in page:
            yield name
        query = first_page.where(thread > page[-1])


async def addresses(db: Executor, thread: str) -> list[Address]:
    c = _checkpoints.c
    rows = await db.fetch(select(c.checkpoint_ns, c.checkpoint_id).where(c.thread_id == thread))
    return [Address(thread, *place) for place in sorted(map(tuple, rows))]


async def formats(db: Executor, thread: str | None = None) -> list[str]:
    """Those of one thread, or of all."""
    queries = (
        select(t.c.type).where(true() if thread is None else t.c.thread_id == thread)
        for t in (_values, _writes)
    )
    return [kind for kind in await db.column(union(*queries)) if kind != "empty"]


async def stored_values(db: Executor, thread: str) -> AsyncIterator[Typed]:
    """Every channel value and write of a thread, a few at a time."""
    for table, names in (
        (_values, ("checkpoint_ns", "channel", "version")),
        (_writes, ("checkpoint_ns", "checkpoint_id", "task_id", "idx")),
    ):
        key: list[ColumnElement[Any]] = [column(name) for name in names]
        rows = select(table).where(table.c.thread_id == thread, table.c.type != "empty")
        first_page = query = rows.order_by(*key).limit(16)
        while page := await db.fetch(query):
            for row in page:
                yield _typed(row)
            query = first_page.where(tuple_(*key) > tuple(page[-1][name] for name in names))


async def largest_value(db: Executor, thread: str) -> int:
    """In bytes. One task's writes count as one value."""
    v, w = _values.c, _writes.c
    values = select(func.max(func.octet_length(v.blob))).where(v.thread_id == thread)
    tasks = select(func.sum(func.octet_length(w.blob))).where(w.thread_id == thread)
    tasks = tasks.group_by(w.checkpoint_ns, w.checkpoint_id, w.task_id)
    return max(filter(None, await db.column(union(values, tasks))), default=0)


async def read(
    address: Address,
    dump: Callable[[Any], Typed],
    convert: Callable[[Typed], Typed],
    source: Connection,
) -> Saved | None:
    def of_thread(t: Table) -> ColumnElement[bool]:
        return (t.c.thread_id == address.thread) & (t.c.checkpoint_ns == address.ns)

    async def writes_of(checkpoint_id: str) -> list[Row]:
        query = select(_writes, column("task_path")).where(of_thread(_writes))
        rows = await source.fetch(query.where(_writes.c.checkpoint_id == checkpoint_id))
        return sorted(rows, key=lambda row: (row["task_id"], row["idx"] < 0, row["idx"]))

    await source.script("SET TRANSACTION READ ONLY")
    c, v = _checkpoints.c, _values.c
    found = await source.one(
        select(_checkpoints).where(of_thread(_checkpoints), c.checkpoint_id == address.id)
    )
    if not found:
        return None
    head: dict[str, Any] = found["checkpoint"]
    parent_id, versions = found["parent_checkpoint_id"], head["channel_versions"]
    values = {name: dump(value) for name, value in head.pop("channel_values", {}).items()}
    if wanted := [(v.channel == name) & (v.version == str(n)) for name, n in versions.items()]:
        query = select(_values).where(of_thread(_values), v.type != "empty", or_(*wanted))
        values |= {row["channel"]: convert(_typed(row)) for row in await source.fetch(query)}
    if head["v"] < 4 and parent_id:
        # Older checkpoints left their Sends among the parent's writes.
        earlier = await writes_of(parent_id)
        earlier.sort(key=lambda row: (row["task_path"], row["task_id"], row["idx"]))
        if sends := [convert(_typed(row)) for row in earlier if row["channel"] == SENDS]:
            kind = FIELDS_FORMAT if FIELDS_FORMAT in dict(sends) else "msgpack"
            items = b"".join(data for _, data in sends)
            # 0xdd starts a msgpack array with a 32-bit length.
            values[SENDS] = kind, b"\xdd" + len(sends).to_bytes(4) + items
            versions[SENDS] = max(versions.values())
    tasks: dict[tuple[str, str], list[tuple[str, Typed]]] = defaultdict(list)
    for row in await writes_of(address.id):
        tasks[row["task_id"], row["task_path"]].append((row["channel"], convert(_typed(row))))
    writes = [(task_id, path, pairs) for (task_id, path), pairs in tasks.items()]
    return Saved(address, parent_id, dump(head), dump(found["metadata"]), values, writes)


def _typed(row: Row) -> Typed:
    return row["type"], row["blob"] or b""
