"""Reads threads from the database."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from uuid import UUID

from stepstore.checkpoints.records import Address, Document, Saved, TaskWrites, unpack_value
from stepstore.database import Row
from stepstore.history_sink.values import Typed, unpack_writes
from stepstore.storage_driver.blobs import Blobs
from stepstore.storage_driver.scopes import exact_name
from stepstore.text import name_digest, sql_safe

_PAGE = 16

_SELECT = """
SELECT c.*, s.name, s.exact_name, ARRAY(
    SELECT blob FROM stepstore._checkpoint_write
    WHERE session = c.session AND checkpoint = c.ref ORDER BY position
) AS writes, (
    SELECT max(id) FROM stepstore._checkpoint WHERE session = c.session AND ns = c.ns
) AS newest_id
FROM stepstore._checkpoint c JOIN stepstore._scope s ON s.id = c.session
"""
_OF_THREAD = "c.session = (SELECT id FROM stepstore._scope WHERE digest = :thread)"
_ANCESTORS = f"""
WITH RECURSIVE line (ref, session, ns, parent_id, depth) AS (
    SELECT ref, session, ns, parent_id, 0 FROM stepstore._checkpoint WHERE ref = :ref
    UNION ALL
    SELECT parent.ref, line.session, line.ns, parent.parent_id, line.depth + 1
    FROM line JOIN stepstore._checkpoint parent
        ON (parent.session, parent.ns, parent.id) = (line.session, line.ns, line.parent_id)
    WHERE line.depth < :depth
)
{_SELECT} JOIN line ON line.ref = c.ref WHERE line.depth > 0 ORDER BY line.depth
"""


def ref_of(namespace: str, address: Address) -> UUID:
    return name_digest(namespace, address.thread, address.ns, address.id)


@dataclass(frozen=True, slots=True)
class Query:
    """Which checkpoints to read, newest first. None matches all."""

    thread: str | None
    ns: str | None = None
    id: str | None = None
    before: str | None = None
    limit: int | None = None
    matches: Callable[[Typed], bool] | None = None
    """A test of the metadata. It runs here, since a codec hides that from Postgres."""
    after: Address | None = None
    """Where the previous page ended."""
    with_ancestors: bool = False
    """Also read the ancestors that the newest match needs for its DeltaChannels."""

    @classmethod
    def at(cls, address: Address) -> "Query":
        return cls(address.thread, address.ns, address.id, limit=1)


class ThreadReader:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def addresses(self, namespace: str, thread: str) -> list[Address]:
        """Those of all a thread's checkpoints, parents first."""
        rows = await self._blobs.database.fetch(
            f"SELECT ns, id FROM stepstore._checkpoint c WHERE {_OF_THREAD} ORDER BY ns, id",
            {"thread": name_digest(namespace, thread)},
        )
        return [Address(thread, *row) for row in rows]

    async def page(self, namespace: str, query: Query) -> list[Saved]:
        """The next few matches. It is empty only at the end."""
        size = min(_PAGE, _PAGE if query.limit is None else query.limit)
        after = (query.after.id, ref_of(namespace, query.after)) if query.after else None
        while size > 0:
            rows = await self._rows(namespace, query, after, 100 if query.matches else size)
            if not rows:
                break
            documents = await self._documents(rows)
            after = rows[-1]["id"], rows[-1]["ref"]
            if query.matches:
                rows = [row for row in rows if query.matches(documents[row["ref"]].metadata)][:size]
            if rows and query.with_ancestors and rows[0]["ancestors_needed"]:
                line = {"ref": rows[0]["ref"], "depth": rows[0]["ancestors_needed"]}
                rows += await self._blobs.database.fetch(_ANCESTORS, line)
                documents = await self._documents(rows)
            if rows:
                return await self._fill(rows, documents)
        return []

    async def _rows(
        self, namespace: str, query: Query, after: tuple[str, UUID] | None, limit: int
    ) -> list[Row]:
        conditions = {
            "s.namespace = :namespace" if query.thread is None else _OF_THREAD: True,
            "c.ns = :ns": query.ns is not None,
            "c.id = :id": query.id,
            "c.id < :before": query.before,
            "c.id <= :after_id AND (c.id < :after_id OR c.ref < :after_ref)": after,
        }
        where = " AND ".join(condition for condition, applies in conditions.items() if applies)
        # With a thread and a namespace, ids are unique and the index gives their order.
        tie_break = ", c.ref DESC" if query.thread is None or query.ns is None else ""
        return await self._blobs.database.fetch(
            f"{_SELECT} WHERE {where} ORDER BY c.id DESC{tie_break} LIMIT :limit",
            {
                "namespace": namespace,
                "thread": name_digest(namespace, query.thread or ""),
                "ns": query.ns and sql_safe(query.ns),
                "id": query.id and sql_safe(query.id),
                "before": query.before and sql_safe(query.before),
                "after_id": after and after[0],
                "after_ref": after and after[1],
                "limit": limit,
            },
        )

    async def _documents(self, rows: Sequence[Row]) -> dict[UUID, Document]:
        read = await self._blobs.reader.read_many({row["document"] for row in rows}, quietly=True)
        return {row["ref"]: Document.unpack(read[row["document"]].content) for row in rows}

    async def _fill(self, rows: Sequence[Row], documents: dict[UUID, Document]) -> list[Saved]:
        wanted = {b for row in rows for b in (*documents[row["ref"]].blobs, *row["writes"])}
        read = await self._blobs.reader.read_many(wanted)
        for blob in documents[rows[0]["ref"]].blobs:
            # A workflow's copy of this state is stored next, and should lean on it.
            self._blobs.cache.note(rows[0]["session"], read[blob])
        unpacked: dict[UUID, Typed] = {}
        saved = []
        for row in rows:
            document = documents[row["ref"]]
            for blob in document.blobs:
                unpacked[blob] = unpacked.get(blob) or unpack_value(read[blob].content)
            values = {
                name: unpacked[value] if isinstance(value, UUID) else value
                for name, (_, value) in document.channels.items()
                if value
            }
            writes: list[TaskWrites] = [unpack_writes(read[blob].content) for blob in row["writes"]]
            saved.append(
                Saved(
                    Address(exact_name(row), row["ns"], row["id"]),
                    row["parent_id"],
                    document.head,
                    document.metadata,
                    values,
                    writes,
                    saved_by=row["mirror_number"] and str(row["run"]),
                    newest_id=row["newest_id"],
                )
            )
        return saved
