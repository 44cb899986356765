"""Adds chunks to streams. A batch is a blob, so it passes the codec and goes with its session."""

from uuid import UUID

from stepstore.database import UnitOfWork
from stepstore.storage_driver.chains import SMALLEST_PART
from stepstore.storage_driver.records import Scope
from stepstore.storage_driver.writer import BlobBatch
from stepstore.streams import repository
from stepstore.streams.records import PackedChunk, pack_batch


async def add_chunks(
    work: UnitOfWork,
    blobs: BlobBatch,
    session: Scope,
    stream: UUID,
    batch: UUID,
    chunks: list[PackedChunk],
) -> None:
    """They are added if the work is allowed, and only once for each id of a `batch`."""
    content = pack_batch(chunks)
    near = None if len(content) >= SMALLEST_PART else ()
    repository.append(work, stream, await blobs.add(session, content, near=near), batch)
