"""Reads stored streams as they grow."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from stepstore.database import Database
from stepstore.errors import StepstoreError
from stepstore.storage_driver.reader import BlobReader
from stepstore.streams import repository
from stepstore.streams.records import PackedChunk, unpack_batch

_BATCHES_AT_ONCE = 16
_POLL_SECONDS = 0.02

Batches = list[tuple[int, list[PackedChunk]]]


class StreamReader:
    """One query polls for all the readers of a process. Unlike NOTIFY, that passes any pooler."""

    def __init__(self, database: Database, blobs: BlobReader) -> None:
        self._database = database
        self._blobs = blobs
        self._waiting: dict[asyncio.Future[None], tuple[UUID, int]] = {}
        self._poller: asyncio.Task[None] | None = None

    async def exists(self, stream: UUID) -> bool:
        return await self._database.with_retries(partial(repository.exists, self._database, stream))

    async def read(self, stream: UUID, position: int) -> Batches:
        """The next few batches."""
        return await self._database.with_retries(partial(self._read, stream, position))

    async def follow(
        self, stream: UUID, position: int, ended: asyncio.Future[Any]
    ) -> AsyncIterator[tuple[int, list[PackedChunk]]]:
        """Each batch from `position` on, until the run has `ended` and all are read."""
        while True:
            had_ended = ended.done()
            batches = await self.read(stream, position)
            for at, chunks in batches:
                position = at + 1
                yield at, chunks
            if len(batches) < _BATCHES_AT_ONCE:
                if had_ended:
                    return
                await self._wait(stream, position, ended)

    async def _read(self, stream: UUID, position: int) -> Batches:
        batches = await repository.batches(self._database, stream, position, _BATCHES_AT_ONCE)
        blobs = await self._blobs.read_many(set(batches.values()), as_bases=False)
        return [(at, unpack_batch(blobs[blob].content)) for at, blob in batches.items()]

    async def _wait(self, stream: UUID, position: int, ended: asyncio.Future[Any]) -> None:
        grown = asyncio.get_running_loop().create_future()
        self._waiting[grown] = stream, position
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        try:
            await asyncio.wait([grown, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._waiting[grown]

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._waiting:
                return
            lengths = None
            # After a failure each reader asks by itself, and so waits out an outage or raises.
            with suppress(StepstoreError):
                streams = list({stream for stream, _ in self._waiting.values()})
                lengths = await repository.last_positions(self._database, streams)
            for grown, (stream, position) in self._waiting.items():
                if (lengths is None or lengths.get(stream, 0) >= position) and not grown.done():
                    grown.set_result(None)
