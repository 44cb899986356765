"""A remote run, as its caller or a later reader follows it."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Self
from uuid import UUID

from stepstore._util.concurrency import compute
from stepstore.errors import ConfigurationError, NotFoundError
from stepstore.graph_runs.records import Streamed
from stepstore.graphs.stream_shape import Shape, load_chunk
from stepstore.graphs.values import Values
from stepstore.streams.reader import StreamReader

_CURSOR = re.compile(r"([0-9a-f]{32})\.(\d{1,9})\.(\d{1,9})")


@dataclass(frozen=True, slots=True)
class Cursor:
    """A chunk's run, the position of its batch, and its number in that batch."""

    run: UUID
    position: int = 0
    count: int = 0

    @classmethod
    def parse(cls, text: object) -> Self:
        if not (found := _CURSOR.fullmatch(str(text))):
            raise ConfigurationError("`after` takes the `cursor` of an earlier reader.")
        return cls(UUID(found[1]), int(found[2]), int(found[3]))

    def __str__(self) -> str:
        return f"{self.run.hex}.{self.position}.{self.count}"


@dataclass(frozen=True, slots=True)
class FoundRun:
    id: UUID | None
    """None where only the thread's state is left."""
    name: str | None
    streamed: Streamed
    output: Callable[[], Awaitable[Any]]
    has_expired: bool = False
    end: Callable[[], Awaitable[Any]] | None = None
    """Waits and raises as `output` does, without reading a whole state that nobody asked for."""


class RunStream:
    """Iterate over it for a run's chunks, or await it for the run's output.

    Leaving it does not stop the run.
    """

    run_id: str | None
    """The run's id. `start` sets it, and otherwise awaiting or iterating does."""
    cursor: str | None
    """Names the last chunk given. `join(config, after=cursor)` goes on with the next."""
    expired: bool
    """Whether the run's chunks are gone. It is known once this has been awaited or iterated."""

    def __init__(
        self,
        find: Callable[[], Awaitable[FoundRun]],
        streams: StreamReader,
        values: Values,
        stream_mode: str | Sequence[str] | None = None,
        subgraphs: bool | None = None,
        after: Cursor | None = None,
    ) -> None:
        self.run_id, self.cursor, self.expired = None, str(after) if after else None, False
        self._after = after
        self._find = find
        self._finding = asyncio.Lock()
        self._run: FoundRun | None = None
        self._streams = streams
        self._values = values
        self._stream_mode = stream_mode
        self._subgraphs = subgraphs
        self._chunks = self._read()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._output().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        """Stop following the run."""
        await self._chunks.aclose()

    async def _found(self) -> FoundRun:
        # One task may await this while another iterates, and finding a new run starts it.
        async with self._finding:
            if self._run is None:
                self._run = await self._find()
                self.run_id, self.expired = self._run.name, self._run.has_expired
            return self._run

    async def _output(self) -> Any:
        return await (await self._found()).output()

    async def _read(self) -> AsyncGenerator[Any, None]:
        run = await self._found()
        shape = Shape(run.streamed, self._stream_mode, self._subgraphs)
        if run.id is None or run.has_expired or not run.streamed.has_chunks:
            yield shape.of_output(await run.output(), run.has_expired)
            return
        shape.check_recorded()
        after = self._after or Cursor(run.id)
        if after.run != run.id:
            raise NotFoundError("That cursor is from another run. Join without `after`.")
        output = asyncio.ensure_future((run.end or run.output)())
        try:
            batches: Any = self._streams.follow(run.id, after.position, output)
            async with aclosing(batches):
                async for at, chunks in batches:
                    for count, (ns, mode, data) in enumerate(chunks, 1):
                        if (at, count) > (after.position, after.count) and shape.wants(ns, mode):
                            value = await compute(
                                len(data[1]), load_chunk, self._values, mode, data
                            )
                            self.cursor = str(Cursor(run.id, at, count))
                            yield shape.of(tuple(ns), mode, value)
            await output
        finally:
            if not output.cancel() and not output.cancelled():
                output.exception()  # A reader that has left is not told of a failure.
