"""A replay asks for a run's results one by one. This reads the next ones along with each miss."""

import asyncio
from contextlib import suppress
from uuid import UUID

from stepstore.errors import BlobError
from stepstore.storage_driver.cache import BlobCache
from stepstore.storage_driver.interfaces import BlobHints
from stepstore.storage_driver.reader import BlobReader

_MOST_BLOBS = 256
_MOST_BYTES = 8 * 1024 * 1024


class ReadAhead:
    def __init__(
        self, reader: BlobReader, cache: BlobCache, hints: BlobHints, cache_size: int
    ) -> None:
        self._reader = reader
        self._cache = cache
        self._hints = hints
        self._most_bytes = min(_MOST_BYTES, cache_size // 8)

    async def read(self, blob: UUID) -> bytes:
        if not self._most_bytes or self._cache.peek(blob):
            return await self._reader.read(blob)
        # Both at once, so that looking for later results does not delay this read.
        content, following = await asyncio.gather(
            self._reader.read(blob),
            self._hints.results_after(blob, _MOST_BLOBS, self._most_bytes),
        )
        with suppress(BlobError):  # A damaged blob raises when it is really asked for.
            await self._reader.read_many(following)
        return content
