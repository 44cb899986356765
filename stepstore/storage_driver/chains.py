"""Chooses the earlier blobs that a new one depends on.

A blob has at most one *base*, an earlier version of the same value, and any number of *parts*:
smaller blobs that it contains, such as the node results that were added to a state. These are
guesses, and a bad one costs only space.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from uuid import UUID

from stepstore.storage_driver.diff import unescaped

RADIX = 8
"""Version n is a diff from version n with its last non-zero digit cleared, so reading it decodes as
many versions as the sum of n's digits. A smaller radix reads faster and stores more."""
# Decoding a version takes time in step with its size, so larger values get a smaller radix.
_SMALLER_RADIXES = ((1024 * 1024, 2), (256 * 1024, 4))

SMALLEST_PART = 4096
_MOST_PARTS = 1024
_PROBES = 8
_PROBE_SIZE = 32
_MOST_VERSIONS_TRIED = 6
_MOST_MISSES = 16


@dataclass(eq=False, slots=True)
class DiffChain:
    """A blob and all that it depends on, without any content."""

    id: UUID
    size: int
    version_number: int = 0
    base: "DiffChain | None" = None
    parts: Sequence["DiffChain"] = ()
    cost: int = field(init=False)
    """At most this many bytes are decoded to read it cold."""

    def __post_init__(self) -> None:
        self.cost = self.size + sum(chain.cost for chain in self.dependencies)

    @property
    def dependencies(self) -> list["DiffChain"]:
        return [self.base, *self.parts] if self.base else list(self.parts)

    def versions(self) -> Iterator["DiffChain"]:
        """This blob, its base, that one's base, and so on."""
        chain: DiffChain | None = self
        while chain:
            yield chain
            chain = chain.base


@dataclass(frozen=True, slots=True)
class Blob:
    chain: DiffChain
    content: bytes


def comparable(size: int, other: int) -> bool:
    return other // 8 <= size <= other * 8


def find_overlap(
    content: bytes, recent: Sequence[Blob], previous: Blob | None = None
) -> tuple[DiffChain | None, list[DiffChain]]:
    """The previous version of `content`, and its parts, among `recent` (newest first)."""
    size = len(content)
    if previous:
        covered = min(size, previous.chain.size)
    else:
        previous, covered = _most_similar(content, recent)

    parts: list[DiffChain] = []
    misses = 0
    old_end = covered
    mostly_known = covered > size * 3 // 4
    for blob in recent:
        # What came before a close previous version is already in it, if it is wanted at all.
        if misses == _MOST_MISSES or (mostly_known and blob is previous):
            break
        room = max(size - covered, size // 4) * 5 // 4 + 1024
        if blob is previous or not SMALLEST_PART <= blob.chain.size <= room:
            continue
        # New content mostly follows the old.
        probes = (_probe(blob.content, blob.chain.size * at // 4) for at in (2, 1, 3))
        if any(_holds(content, probe, near=old_end) for probe in probes):
            parts.append(blob.chain)
            covered += blob.chain.size
            misses = 0
        else:
            misses += 1
    return previous.chain if previous else None, parts[::-1]


def _most_similar(content: bytes, recent: Sequence[Blob]) -> tuple[Blob | None, int]:
    size = len(content)
    positions = [size * (2 * probe + 1) // (2 * _PROBES) for probe in range(_PROBES)]
    candidates = (blob for blob in recent if comparable(blob.chain.size, size))
    best, best_hits = None, 1  # One hit may be mere boilerplate.
    for blob in islice(candidates, _MOST_VERSIONS_TRIED):
        hits = misses = 0
        for position in positions:
            probe = _probe(content, position)
            forms = (probe, unescaped(probe)) if b"\\" in probe else (probe,)
            if any(_holds(blob.content, form, near=position) for form in forms):
                hits += 1
            elif (misses := misses + 1) >= _PROBES - best_hits:
                break
        if hits > best_hits:
            best, best_hits = blob, hits
        if best_hits >= _PROBES - 1:
            break
    return (best, min(best.chain.size, size * best_hits // _PROBES)) if best else (None, 0)


def _probe(content: bytes, position: int) -> bytes:
    return content[position : position + _PROBE_SIZE]


def _holds(haystack: bytes, needle: bytes, near: int) -> bool:
    """Searches from about `near` first, since a match is mostly there."""
    start = max(0, near - 4096)
    return haystack.find(needle, start) >= 0 or haystack.find(needle, 0, start + _PROBE_SIZE) >= 0


def plan(
    blob_id: UUID, size: int, previous: DiffChain | None, parts: Sequence[DiffChain]
) -> DiffChain:
    """The chain of a new blob. It starts afresh where a longer one would be slow to read."""
    budget = 32 * size + 1024 * 1024
    if previous and size > 2 * previous.size:
        # Later versions would skip back past all this new content, and store it again.
        chain = DiffChain(blob_id, size, 0, previous, _largest(parts))
        if chain.cost <= budget:
            return chain
    elif previous:
        version_number = previous.version_number + 1
        radix = next((radix for least, radix in _SMALLER_RADIXES if size >= least), RADIX)
        stride = 1
        while version_number % (stride * radix) == 0:
            stride *= radix
        inherited = list(parts)
        for base in previous.versions():
            if base.version_number <= version_number - stride or base.base is None:
                break
            inherited = [*base.parts, *inherited]
        unique = list({part.id: part for part in inherited if part.id != base.id}.values())
        chain = DiffChain(blob_id, size, version_number, base, _largest(unique))
        if chain.cost <= budget:
            return chain
    chain = DiffChain(blob_id, size, parts=_largest(parts))
    return chain if chain.cost <= budget else DiffChain(blob_id, size)


def _largest(parts: Sequence[DiffChain]) -> Sequence[DiffChain]:
    if len(parts) <= _MOST_PARTS:
        return parts
    return sorted(parts, key=lambda part: part.size)[-_MOST_PARTS:]
