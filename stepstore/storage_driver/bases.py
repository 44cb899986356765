"""Finds the earlier blobs that new content can be a diff from."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from uuid import UUID

from cachetools import LRUCache

from stepstore._util.concurrency import compute
from stepstore.database import Database
from stepstore.errors import BlobError
from stepstore.storage_driver import chains
from stepstore.storage_driver.cache import BlobCache
from stepstore.storage_driver.chains import Blob, DiffChain
from stepstore.storage_driver.interfaces import Neighbours
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.records import Scope

Overlap = tuple[DiffChain | None, list[DiffChain]]
"""The previous version of some content, and the smaller blobs that it contains."""


class BaseFinder:
    def __init__(
        self, database: Database, reader: BlobReader, cache: BlobCache, neighbours: Neighbours
    ) -> None:
        self._reader = reader
        self._cache = cache
        self._neighbours = neighbours
        self._searched: LRUCache[int, int] = database.cached(LRUCache(10_000))
        """The largest size for which a base was sought in Postgres, by scope."""

    def cached(self, blob_id: UUID) -> Blob | None:
        return self._cache.get(blob_id)

    async def among(
        self,
        content: bytes,
        previous: UUID | None,
        near: Sequence[UUID],
        unsaved: Mapping[UUID, Blob],
    ) -> Overlap:
        """Look only at the blobs that the caller names."""
        known = (await self.load([previous], unsaved)).get(previous) if previous else None
        if known and not chains.comparable(known.chain.size, len(content)):
            known = None
        at_hand = [blob for key in near if (blob := unsaved.get(key) or self._cache.peek(key))]
        return await compute(len(content), chains.find_overlap, content, at_hand, known)

    async def search(self, scope: Scope, content: bytes) -> Overlap:
        """Look at the recent blobs of the scope and of its session."""
        size = len(content)
        recent = self._cache.recent(await self._neighbours.related_scopes(scope), content)
        newest = next((key for key, n in recent.items() if chains.comparable(n, size)), None)
        if newest and size >= chains.SMALLEST_PART:
            # It may have left the cache while its session was idle.
            await self.load([UUID(int=newest)], {})
        at_hand = self._cache.peek_many(recent)
        earlier, parts = await compute(size, chains.find_overlap, content, at_hand)
        if earlier or size < max(chains.SMALLEST_PART, 2 * self._searched.get(scope.id, 0)):
            return earlier, parts
        # Another worker may have stored the previous version.
        self._searched[scope.id] = size
        latest = await self._neighbours.latest_blobs(scope, size // 8, min(size * 8, 2**31 - 1))
        unseen = [blob_id for blob_id in latest if blob_id.int not in recent]
        if not unseen:
            return earlier, parts
        loaded = await self.load(unseen, {})
        candidates = [*at_hand, *(loaded[key] for key in unseen if key in loaded)]
        return await compute(size, chains.find_overlap, content, candidates)

    async def load(self, ids: Sequence[UUID], unsaved: Mapping[UUID, Blob]) -> dict[UUID, Blob]:
        """As many as can be read. A base that is gone or damaged must not fail a new write."""
        found = {key: unsaved[key] for key in ids if key in unsaved}
        try:
            wanted = [key for key in ids if key not in found]
            return found | await self._reader.read_many(wanted, as_bases=False)
        except BlobError:
            return found

    async def remember(self, scope: Scope, blob: Blob, previous: DiffChain | None = None) -> None:
        """Keep a stored blob as a base for the next, with the versions that the next may need."""
        if previous:
            skipped = takewhile(lambda older: older is not blob.chain.base, previous.versions())
            self._cache.retire(skipped)
        for version in blob.chain.versions():
            self._cache.get(version.id)
        self._cache.add(blob)
        for scope_id in await self._neighbours.related_scopes(scope):
            self._cache.note(scope_id, blob)
