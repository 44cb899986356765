"""Finds the earlier blobs that new content can be a diff from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from uuid import UUID

from cachetools import LRUCache

from stepstore._util.concurrency import LARGE, compute
from stepstore.database import Database
from stepstore.errors import BlobError
from stepstore.storage_driver import chains
from stepstore.storage_driver.cache import BlobCache, is_json
from stepstore.storage_driver.chains import Blob, DiffChain
from stepstore.storage_driver.interfaces import BlobHints
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.records import Scope

_MOST_RELOADED = 64
_MOST_EDITS_TRIED = 3


@dataclass(frozen=True, slots=True)
class Overlap:
    previous: DiffChain | None
    """The previous version of the content."""
    parts: list[DiffChain]
    """Smaller blobs that it contains."""
    loaded: Mapping[UUID, Blob]
    """The blobs that were read for this search. The cache may have no room for them."""


class BaseFinder:
    def __init__(
        self, database: Database, reader: BlobReader, cache: BlobCache, hints: BlobHints
    ) -> None:
        self._reader = reader
        self._cache = cache
        self._hints = hints
        self._searched: LRUCache[int, int] = database.cached(LRUCache(10_000))
        """The largest size for which a base was sought in Postgres, by scope."""

    def cached(self, blob_id: UUID) -> Blob | None:
        return self._cache.get(blob_id)

    async def compare(
        self,
        scope: Scope,
        content: bytes,
        previous: UUID | None,
        near: Sequence[UUID],
        unsaved: Mapping[UUID, Blob],
    ) -> Overlap:
        """Compare the content with its `previous` version, and with the blobs `near` it.

        Without a previous version, the scope's newest blobs of about its size are tried too.
        """
        loaded = await self.load([previous], unsaved) if previous else {}
        known = next(iter(loaded.values()), None)
        if known and not chains.comparable(known.chain.size, len(content)):
            known = None
        if gone := [key for key in near if key not in unsaved and not self._cache.peek(key)]:
            sizes = self._cache.recent([scope.id], content)
            evicted = {key.int: sizes[key.int] for key in gone if key.int in sizes}
            loaded |= await self._reload(evicted, len(content))
        found = (unsaved.get(key) or loaded.get(key) or self._cache.peek(key) for key in near)
        candidates = list(filter(None, found))
        if not known and (newest := await self._recent_near_copy(scope, content, unsaved)):
            candidates = [
                newest,
                *(blob for blob in candidates if blob.chain.id != newest.chain.id),
            ]
        return await _overlap(content, candidates, known, loaded)

    async def _recent_near_copy(
        self, scope: Scope, content: bytes, unsaved: Mapping[UUID, Blob]
    ) -> Blob | None:
        """A recent blob that is nearly the same as the content.

        There is one when a node returns the state that its subgraph has just stored, or the whole
        value of a DeltaChannel.
        """
        size = len(content)
        if size < 2 * chains.SMALLEST_PART:
            return None
        recent = self._cache.recent([scope.id], content)
        keys = islice((key for key in recent if chains.close(size, recent[key])), _MOST_EDITS_TRIED)
        alike = [
            blob for blob in reversed(list(unsaved.values())) if chains.close(size, blob.chain.size)
        ]
        for blob in [*alike, *self._cache.peek_many(keys)][:_MOST_EDITS_TRIED]:
            if chains.is_edit(content, blob.content):
                return blob
        return None

    async def search(
        self, scope: Scope, content: bytes, older: UUID | None, unsaved: Mapping[UUID, Blob]
    ) -> Overlap:
        """Look at the batch's own blobs, and at the recent ones of the scope and of its session.

        If those have no previous version, try the `older` one.
        """
        size = len(content)
        scopes = await self._hints.related_scopes(scope)
        recent = self._cache.recent(scopes, content)
        loaded = await self._reload(recent, size)
        in_memory = [
            *reversed(list(unsaved.values())),
            *self._cache.peek_many(recent, loaded.values()),
        ]
        overlap = await _overlap(content, in_memory, None, loaded)
        if not overlap.previous and size > LARGE and is_json(content):
            # A workflow may return, as JSON, the state that its graph has stored.
            binary = self._cache.peek_many(self._cache.recent(scopes, b""))
            overlap = await _overlap(content, [*in_memory, *binary], None, loaded)
        if not overlap.previous and older:
            found = await self.load([older], unsaved)
            loaded |= found
            overlap = await _overlap(content, [*found.values(), *in_memory], None, loaded)
        if overlap.previous or size < max(
            chains.SMALLEST_PART, 2 * self._searched.get(scope.id, 0)
        ):
            return overlap
        # Another worker may have stored the previous version.
        self._searched[scope.id] = size
        latest = await self._hints.latest_blobs(scope, size // 8, min(size * 8, 2**31 - 1))
        unseen = [blob_id for blob_id in latest if blob_id.int not in recent]
        if not unseen:
            return overlap
        loaded |= await self.load(unseen, {})
        candidates = [*in_memory, *(loaded[key] for key in unseen if key in loaded)]
        return await _overlap(content, candidates, None, loaded)

    async def _reload(self, sizes: Mapping[int, int], size: int) -> dict[UUID, Blob]:
        """Read the likely bases that have left the cache, or never fitted in it.

        `sizes` has recent blobs, newest first. The newest of about the content's `size` is likely
        its previous version, and the smaller ones that were stored since are likely its parts.
        """
        wanted, room = [], 3 * size if size >= chains.SMALLEST_PART else 0
        for key, other in islice(sizes.items(), _MOST_RELOADED):
            if chains.SMALLEST_PART <= other <= min(room, 2 * size):
                room -= other
                if not self._cache.contains(key):
                    wanted.append(UUID(int=key))
                if other >= size * 3 // 4:
                    break
        return await self.load(wanted, {}) if wanted else {}

    async def load(self, ids: Sequence[UUID], unsaved: Mapping[UUID, Blob]) -> dict[UUID, Blob]:
        """As many as can be read. A base that is gone or damaged must not fail a new write."""
        found = {key: unsaved[key] for key in ids if key in unsaved}
        try:
            wanted = [key for key in ids if key not in found]
            return found | await self._reader.read_many(wanted, as_bases=False)
        except BlobError:
            return found

    async def remember(self, scope: Scope, blob: Blob, previous: DiffChain | None = None) -> None:
        """Cache a new blob, and keep cached the older versions that its next version may depend on."""
        if previous:
            skipped = takewhile(lambda older: older is not blob.chain.base, previous.versions())
            self._cache.demote(skipped)
        for version in blob.chain.versions():
            self._cache.get(version.id)
        self._cache.add(blob)
        for scope_id in await self._hints.related_scopes(scope):
            self._cache.note_recent(scope_id, blob)


async def _overlap(
    content: bytes, candidates: Sequence[Blob], previous: Blob | None, loaded: Mapping[UUID, Blob]
) -> Overlap:
    found = await compute(len(content), chains.find_overlap, content, candidates, previous)
    return Overlap(*found, loaded)
