"""Reads threads: their rows, and then the blobs that those name."""

from collections.abc import Sequence
from uuid import UUID

from stepstore.checkpoints import repository
from stepstore.checkpoints.records import (
    Address,
    Document,
    Query,
    Saved,
    StoredCheckpoint,
    ref_of,
)
from stepstore.database import Database
from stepstore.storage_driver.reader import BlobReader
from stepstore.values.plain import Typed, unpack_value, unpack_writes

_PAGE = 16


class ThreadReader:
    def __init__(self, database: Database, blobs: BlobReader) -> None:
        self._database = database
        self._blobs = blobs

    async def addresses(self, namespace: str, thread: str) -> list[Address]:
        return await repository.addresses(self._database, namespace, thread)

    async def document(self, namespace: str, address: Address) -> tuple[UUID, Document] | None:
        blob = await repository.document_of(self._database, ref_of(namespace, address))
        return (blob, Document.unpack(await self._blobs.read(blob))) if blob else None

    async def page(self, namespace: str, query: Query) -> list[Saved]:
        """The next few matches. It is empty only at the end."""
        size = min(_PAGE, _PAGE if query.limit is None else query.limit)
        after = (query.after.id, ref_of(namespace, query.after)) if query.after else None
        while size > 0:
            limit = 100 if query.matches else size
            rows = await repository.find(self._database, namespace, query, after, limit)
            if not rows:
                break
            documents = await self._documents(rows)
            after = rows[-1].address.id, rows[-1].ref
            if query.matches:
                rows = [row for row in rows if query.matches(documents[row.ref].metadata)][:size]
            if rows and query.with_ancestors and (depth := rows[0].ancestors_needed):
                rows += await repository.ancestors(self._database, rows[0].ref, depth)
                documents = await self._documents(rows)
            if rows:
                return await self._with_values(rows, documents)
        return []

    async def each(self, refs: Sequence[UUID], *, only_whole: bool = True) -> list[Saved]:
        """These checkpoints, of any threads, in a few queries. Parents come first.

        One that pruning has kept only as an ancestor is not whole.
        """
        rows = await repository.by_ref(self._database, refs, only_whole)
        return await self._with_values(rows, await self._documents(rows)) if rows else []

    async def _documents(self, rows: Sequence[StoredCheckpoint]) -> dict[UUID, Document]:
        read = await self._blobs.read_many({row.document for row in rows}, as_bases=False)
        return {row.ref: Document.unpack(read[row.document].content) for row in rows}

    async def _with_values(
        self, rows: Sequence[StoredCheckpoint], documents: dict[UUID, Document]
    ) -> list[Saved]:
        wanted = {blob for row in rows for blob in (*documents[row.ref].blobs, *row.writes)}
        read = await self._blobs.read_many(wanted)
        for blob in documents[rows[0].ref].blobs:
            # A workflow's copy of this state is stored next, and should be a diff from it.
            self._blobs.offer_as_base(rows[0].session, read[blob])
        unpacked: dict[UUID, Typed] = {}
        saved = []
        for row in rows:
            document = documents[row.ref]
            for blob in document.blobs:
                unpacked[blob] = unpacked.get(blob) or unpack_value(read[blob].content)
            values = {
                name: unpacked[value] if isinstance(value, UUID) else value
                for name, (_, value) in document.channels.items()
                if value
            }
            saved.append(
                Saved(
                    row.address,
                    row.parent_id,
                    document.head,
                    document.metadata,
                    values,
                    [unpack_writes(read[blob].content) for blob in row.writes],
                    row.saved_by,
                    row.newest_id,
                )
            )
        return saved
