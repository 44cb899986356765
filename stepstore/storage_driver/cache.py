"""Recent blobs in memory, to serve as bases and to answer repeated reads."""

from collections import OrderedDict
from collections.abc import Iterable
from uuid import UUID

from cachetools import LRUCache

from stepstore.storage_driver.chains import Blob, DiffChain

_RECENT_IN_A_SCOPE = 256
_RECENT_IN_ALL = 50_000
_ENTRY_OVERHEAD = 512


def is_json(content: bytes) -> bool:
    """JSON and msgpack blobs are listed apart: they share text, but make poor bases for each other."""
    return b"json/" in content[:64]


class BlobCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        # Keyed by `id.int`: every store looks up a few hundred, and a UUID hashes slowly.
        self._blobs: OrderedDict[int, Blob] = OrderedDict()
        self._recent: LRUCache[tuple[int, bool], dict[int, int]] = LRUCache(
            _RECENT_IN_ALL, getsizeof=lambda sizes: len(sizes) + 4
        )

    def peek(self, blob_id: UUID) -> Blob | None:
        return self._blobs.get(blob_id.int)

    def peek_many(self, keys: Iterable[int], others: Iterable[Blob] = ()) -> list[Blob]:
        """Those of the `keys` that are here or among the `others`, in their order."""
        given = {blob.chain.id.int: blob for blob in others}
        return [blob for key in keys if (blob := self._blobs.get(key) or given.get(key))]

    def contains(self, key: int) -> bool:
        return key in self._blobs

    def get(self, blob_id: UUID) -> Blob | None:
        if blob := self._blobs.get(blob_id.int):
            self._blobs.move_to_end(blob_id.int)
        return blob

    def add(self, blob: Blob) -> None:
        if blob.chain.id.int in self._blobs or blob.chain.size > self._capacity:
            return
        self._blobs[blob.chain.id.int] = blob
        self._used += blob.chain.size + _ENTRY_OVERHEAD
        while self._used > self._capacity:
            self._drop_oldest()

    def demote(self, chains: Iterable[DiffChain]) -> None:
        """Evict these first, since no later version will depend on them.

        A slow branch or a retry may still read one, so they stay while the cache is under half full.
        """
        for chain in chains:
            if chain.id.int in self._blobs:
                self._blobs.move_to_end(chain.id.int, last=False)
                if self._used > self._capacity // 2:
                    self._drop_oldest()

    def note_recent(self, scope: int, blob: Blob) -> None:
        """Make this the newest blob seen in a scope."""
        key = scope, is_json(blob.content)
        sizes = self._recent.pop(key, {})
        sizes.pop(blob.chain.id.int, None)
        sizes[blob.chain.id.int] = blob.chain.size
        if len(sizes) > _RECENT_IN_A_SCOPE:
            del sizes[next(iter(sizes))]
        self._recent[key] = sizes

    def recent(self, scopes: Iterable[int], content: bytes) -> dict[int, int]:
        """The sizes of the scopes' recent blobs in the content's format, newest first, by `id.int`."""
        found: dict[int, int] = {}
        for scope in scopes:
            found.update(reversed(self._recent.get((scope, is_json(content)), {}).items()))
        return found

    def clear(self) -> None:
        self._blobs.clear()
        self._recent.clear()
        self._used = 0

    def _drop_oldest(self) -> None:
        self._used -= self._blobs.popitem(last=False)[1].chain.size + _ENTRY_OVERHEAD
