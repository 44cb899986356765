"""Adds chunks to streams. A batch is a blob, so it passes the codec and goes with its session."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from uuid import UUID

from cachetools import LRUCache

from stepstore._util.concurrency import LARGE, compute
from stepstore.database import Database, UnitOfWork
from stepstore.sessions.records import RunContext
from stepstore.storage_driver.chains import SMALLEST_PART
from stepstore.storage_driver.writer import BlobBatch, BlobWriter
from stepstore.streams import repository
from stepstore.streams.records import Origin, PackedChunk, pack_batch

NumberedChunk = tuple[str, int, Callable[[], PackedChunk]]
"""A lane, the chunk's number in that lane, and a function that serializes it."""


class StreamWriter:
    def __init__(self, database: Database, blobs: BlobWriter) -> None:
        self._database = database
        self._blobs = blobs
        self._counts: LRUCache[UUID, repository.Counts] = LRUCache(10_000)

    async def open(self, stream: UUID, context: RunContext, keep: timedelta) -> None:
        await repository.open_stream(self._database, stream, context.run, context.session.id, keep)

    async def add(
        self, stream: UUID, context: RunContext, origin: Origin, chunks: list[PackedChunk]
    ) -> None:
        """Add an activity's chunks."""
        work, (batch, blob) = UnitOfWork(), await self._blob(context, chunks)
        repository.append_from_activity(work, stream, blob, origin)
        await batch.commit(work)

    async def add_new(
        self, stream: UUID, context: RunContext, chunks: Sequence[NumberedChunk]
    ) -> None:
        """Add a workflow's chunks, but for those that a failed workflow task has added already."""
        counts: repository.Counts | None = self._counts.get(stream, {})
        while counts is not None:
            new = [chunk for chunk in chunks if chunk[1] > counts.get(chunk[0], 0)]
            if not new:
                return
            after = {**counts, **{lane: number for lane, number, _ in new}}
            # Their size is not known until they are serialized.
            batch, blob = await self._blob(context, await compute(LARGE + 1, _packed, new))
            work = UnitOfWork()
            repository.append_from_workflow(work, stream, blob, counts, after)
            await batch.commit(work)
            if work.is_true("allowed"):
                self._counts[stream] = after
                return
            counts = await repository.counts(self._database, stream)

    async def _blob(self, context: RunContext, chunks: list[PackedChunk]) -> tuple[BlobBatch, UUID]:
        batch, content = self._blobs.batch(), pack_batch(chunks)
        near = None if len(content) >= SMALLEST_PART else ()
        return batch, await batch.add(context.session, content, near=near)


def _packed(chunks: Sequence[NumberedChunk]) -> list[PackedChunk]:
    return [pack() for _, _, pack in chunks]
