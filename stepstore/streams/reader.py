"""Reads stored streams as they grow."""

import asyncio
import time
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
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.004, 0.02

Batches = list[tuple[int, list[PackedChunk]]]
Blobs = dict[int, UUID]
"""The blob at each position of a stream."""


class StreamReader:
    """One query polls for all the readers of a process. Unlike NOTIFY, that passes any pooler."""

    def __init__(self, database: Database, blobs: BlobReader) -> None:
        self._database = database
        self._blobs = blobs
        self._waiting: dict[asyncio.Future[Blobs | None], tuple[UUID, int]] = {}
        self._poller: asyncio.Task[None] | None = None
        self._poll_now = asyncio.Event()
        self._active_at = 0.0

    async def exists(self, stream: UUID) -> bool:
        return await self._database.with_retries(partial(repository.exists, self._database, stream))

    async def read(self, stream: UUID, position: int) -> Batches:
        """The next few batches."""
        return await self._database.with_retries(partial(self._read, stream, position, None))

    async def follow(
        self, stream: UUID, position: int, ended: asyncio.Future[Any]
    ) -> AsyncIterator[tuple[int, list[PackedChunk]]]:
        """Each batch from `position` on, until the run has `ended` and all are read."""
        polled: Blobs | None = None
        while True:
            is_last_read = polled is None and ended.done()
            read = partial(self._read, stream, position, polled)
            batches, polled = await self._database.with_retries(read), None
            for at, chunks in batches:
                position = at + 1
                yield at, chunks
            if len(batches) < _BATCHES_AT_ONCE:
                if is_last_read:
                    return
                polled = await self._wait(stream, position, ended)

    def note_write(self, stream: UUID) -> None:
        """This process has added to a stream, so its own readers need not wait for the next poll."""
        if any(each == stream for each, _ in self._waiting.values()):
            self._poll_now.set()

    async def _read(self, stream: UUID, position: int, polled: Blobs | None) -> Batches:
        found = polled or (await self._find([(stream, position)]))[0]
        blobs = await self._blobs.read_many(set(found.values()), as_bases=False)
        return [(at, unpack_batch(blobs[blob].content)) for at, blob in found.items()]

    async def _find(self, places: list[tuple[UUID, int]]) -> list[Blobs]:
        return await repository.batches(self._database, places, _BATCHES_AT_ONCE)

    async def _wait(self, stream: UUID, position: int, ended: asyncio.Future[Any]) -> Blobs | None:
        """None if the run has ended, or if the reader is to ask by itself."""
        grown: asyncio.Future[Blobs | None] = asyncio.get_running_loop().create_future()
        self._waiting[grown], self._active_at = (stream, position), time.monotonic()
        if self._poller is None or self._poller.done():
            self._poll_now = asyncio.Event()  # An event belongs to one loop.
            self._poller = asyncio.create_task(self._poll())
        try:
            await asyncio.wait([grown, ended], return_when=asyncio.FIRST_COMPLETED)
            return grown.result() if grown.done() else None
        finally:
            del self._waiting[grown]

    async def _poll(self) -> None:
        took = 0.0
        while True:
            # Tokens come in bursts, so it asks often after one. A busy process asks less often.
            pause = max(_SHORTEST_PAUSE, (time.monotonic() - self._active_at) / 8, 4 * took)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(pause, _LONGEST_PAUSE)):
                    await self._poll_now.wait()
            self._poll_now.clear()
            if not (waiting := dict(self._waiting)):
                return
            began, found = time.monotonic(), None
            # After a failure each reader asks by itself, and so waits out an outage or raises.
            with suppress(StepstoreError):
                places = list(set(waiting.values()))
                found = dict(zip(places, await self._find(places), strict=True))
            took = time.monotonic() - began
            for grown, place in waiting.items():
                if (found is None or found[place]) and not grown.done():
                    grown.set_result(found[place] if found else None)
