"""Stores the chunks of a node's activity while the node runs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from stepstore.graph_runs.records import Streamed
from stepstore.graphs.runner.catalog import RegisteredGraph
from stepstore.graphs.runner.chunks import Chunks
from stepstore.streams.records import PackedChunk

Store = Callable[[list[PackedChunk], bool], Awaitable[None]]
"""Stores a batch, and is told whether a question has been streamed."""


class NodeStream:
    def __init__(self, graph: RegisteredGraph, streamed: Streamed, store: Store) -> None:
        self._wake = asyncio.Event()
        self._ended = asyncio.Event()
        self._store = store
        self.chunks = Chunks(graph, streamed, self._wake.set)

    @asynccontextmanager
    async def flowing(self) -> AsyncIterator[None]:
        """On leaving, every chunk is stored. So none can come after the node's update."""
        writer = asyncio.create_task(self._write()) if self.chunks.modes else None
        try:
            yield
            self._ended.set()
            self._wake.set()
            if writer:
                await writer
        finally:
            if writer:
                writer.cancel()

    async def _write(self) -> None:
        while self.chunks or not self._ended.is_set():
            if not self.chunks:
                await self._wake.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.chunks.seconds_to_gather()):
                    await self._ended.wait()
            self._wake.clear()
            if batch := self.chunks.take():
                await self._store(batch, self.chunks.has_question)
