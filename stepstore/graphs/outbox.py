"""The way from a graph in a workflow to the store, and to anything else that does I/O."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from stepstore._util.concurrency import in_thread
from stepstore.checkpoints.fence import SupersededError
from stepstore.checkpoints.records import Fence, Put, Query, Saved, Writes
from stepstore.checkpoints.run_checkpoints import RunCheckpoints
from stepstore.errors import UnavailableError
from stepstore.graphs.records import Flush, SharedValue
from stepstore.graphs.values import Values
from stepstore.history_sink.graph_payloads import Answer
from stepstore.streams.records import PackedChunk
from stepstore.upstream import pregel

T = TypeVar("T")
Store = Callable[[Flush, Fence], Awaitable[tuple[str, list[bytes | None]] | None]]
"""Stores a flush. If any of its values is large, gives the store's id and each value's blob."""


class Outbox:
    """Holds live objects, which a local activity serializes. So a replay serializes nothing.

    Whoever is about to change those objects must first wait for `flush`.
    """

    def __init__(self, run: RunCheckpoints, values: Values, store: Store) -> None:
        self._run = run
        self._values = values
        self._store = store
        self._queued = Flush()
        self._sender: asyncio.Task[None] | None = None
        self._unfinished = 0
        self._error: Exception | None = None
        self.store_id: str | None = None
        self.chunk_counts: Counter[str] = Counter()

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def add_change(self, change: Callable[[], Put | Writes]) -> None:
        self._next().changes.append(change)

    def add_value(self, value: SharedValue) -> None:
        self._next().values.append(value)

    def add_chunk(self, chunk: pregel.Chunk, pack: Callable[[pregel.Chunk], PackedChunk]) -> None:
        # A repeated workflow task may draw other task ids, and interleave its subgraphs otherwise.
        lane = "|".join([*(part.partition(":")[0] for part in chunk[0]), chunk[1]])
        self.chunk_counts[lane] += 1
        self._next().chunks.append((lane, self.chunk_counts[lane], partial(pack, chunk)))

    def open_stream(self) -> None:
        self._next().opens_stream = True

    async def flush(self) -> None:
        """Wait until all is stored that is queued, or will be before the workflow next waits."""
        self._next()
        assert self._sender
        await asyncio.shield(self._sender)
        if self._error:
            raise self._error

    async def flush_chunks(self) -> None:
        """Like `flush`, but a run that has failed keeps its own error."""
        if not (self._error or self.is_idle):
            await self.flush()

    async def read(self, query: Query) -> list[Saved]:
        if not self.is_idle:
            await self.flush()
        return await asyncio.shield(self._start(self._run.read(query, memory=True)))

    async def ask(self, work: Callable[[Fence], Awaitable[Any]], what: str) -> Answer:
        """Run `work` outside the workflow. History keeps its value or its exception."""

        async def perform() -> Answer:
            async with self._run.turn():
                return Answer.unpack(await self._run.perform(partial(self._answer, work, what)))

        return await asyncio.shield(self._start(perform()))

    async def outside(self, work: Callable[[], Awaitable[T]], what: str) -> Any:
        return self._values.value_of(await self.ask(lambda _: work(), what))

    def _next(self) -> Flush:
        self._sender = self._sender or self._start(self._send())
        return self._queued

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def finished(task: asyncio.Task[T]) -> None:
            self._unfinished -= 1

        self._unfinished += 1
        task = asyncio.create_task(work)
        task.add_done_callback(finished)
        return task

    async def _send(self) -> None:
        async with self._run.turn():
            queued, self._queued, self._sender = self._queued, Flush(), None
            if self._error or not queued:
                return  # No checkpoint may follow one that is missing.
            try:
                work = partial(self._answer, partial(self._store, queued), "")
                stored = self._values.value_of(
                    Answer.unpack(await self._run.perform(work, writes=bool(queued.changes)))
                )
            except Exception as error:
                self._error = error
                return
        self.store_id, blobs = stored or (self.store_id, [None] * len(queued.values))
        for value, blob in zip(queued.values, blobs, strict=True):
            value.blob, value.value = blob, None if blob else value.value

    async def _answer(
        self, work: Callable[[Fence], Awaitable[Any]], what: str, fence: Fence
    ) -> bytes:
        try:
            value = await work(fence)
            if not what:
                return Answer(value and self._values.dump(value, what)).pack()
            return Answer(await in_thread(self._values.dump, value, what)).pack()
        except (UnavailableError, SupersededError):
            raise
        except Exception as error:
            return Answer(error=self._values.dump_error(error)).pack()
