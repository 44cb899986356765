"""Chooses the earlier blobs that a new one depends on.

A blob has at most one *base*, an earlier version of the same value, and any number of *parts*:
smaller blobs that it contains, such as the node results that were added to a state. These are
guesses, and a bad one costs only space.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar
from uuid import UUID

from stepstore.storage_driver.diff import unescaped

T = TypeVar("T")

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
_MOST_CLOSE_TRIED = 3
_MOST_SCANNED = _MOST_VERSIONS_TRIED + _MOST_CLOSE_TRIED
_NEARBY = 512
_MOST_MISSES = 16
_LONGEST_SCAN = 64 * 1024


@dataclass(eq=False, slots=True)
class DiffChain:
    """A blob and all that it depends on, without any content."""

    id: UUID
    size: int
    version_number: int = 0
    base: "DiffChain | None" = None
    parts: Sequence["DiffChain"] = ()
    cost: int = field(init=False)
    """At most this many bytes are decoded to read it with an empty cache."""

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


def close(size: int, other: int) -> bool:
    return size * 3 // 4 <= other <= size * 4 // 3


def find_overlap(
    content: bytes, recent: Sequence[Blob], previous: Blob | None = None
) -> tuple[DiffChain | None, list[DiffChain]]:
    """The previous version of `content`, and its parts, among `recent` (newest first)."""
    size = len(content)
    if previous:
        # A node may have returned the whole new value. Its result is then the better base.
        whole = (
            blob for blob in recent if size <= blob.chain.size and close(size, blob.chain.size)
        )
        previous = next((blob for blob in whole if is_edit(content, blob.content)), previous)
        known = previous.chain.size
    else:
        versions = ((blob, blob.content) for blob in _likely_versions(size, recent))
        previous, known = most_similar(content, versions)
    # `known` can exceed the previous version's size, if the content holds that version twice.
    covered = old_end = min(size, known, previous.chain.size) if previous else 0

    parts: list[DiffChain] = []
    spans: list[range] = []
    misses = 0
    mostly_known = known > size * 3 // 4
    for blob in recent:
        # A blob that is older than a close previous version is already part of that, or not needed.
        if misses == _MOST_MISSES or (mostly_known and blob is previous):
            break
        room = max(size - covered, size // 4) * 5 // 4 + 1024
        if blob is previous or not SMALLEST_PART <= blob.chain.size <= room:
            continue
        if span := _new_span(content, blob.content, previous, old_end, spans):
            parts.append(blob.chain)
            spans.append(span)
            covered += blob.chain.size
            misses = 0
        else:
            misses += 1
    return previous.chain if previous else None, parts[::-1]


def _new_span(
    content: bytes, part: bytes, previous: Blob | None, old_end: int, taken: Sequence[range]
) -> range | None:
    """Roughly where `content` holds `part`. None if the previous version or another part covers it.

    A session has many copies of the same text, and each part costs a row and a longer read.
    """
    for offset in (len(part) * quarter // 4 for quarter in (2, 1, 3)):
        probe = _probe(part, offset)
        # New content mostly follows the old.
        position = _find(content, probe, near=old_end)
        if position < 0 or any(position in span for span in taken):
            continue
        # Showing that a large previous version lacks the probe would take a scan of all of it. So a
        # probe that is found past that version's end counts as new.
        is_added = old_end > _LONGEST_SCAN and content.find(probe, max(position, old_end)) >= 0
        if not previous or is_added or _find(previous.content, probe, near=position) < 0:
            return range(position - offset, position - offset + len(part))
    return None


def most_similar(
    content: bytes, candidates: Iterable[tuple[T, bytes]], *, scanned: int = _MOST_SCANNED
) -> tuple[T | None, int]:
    """The candidate that has most of the content, and about how many bytes of it.

    A probe is a short sample of the content. The first `scanned` candidates are searched whole, and
    the others only near each probe's own position.
    """
    size = len(content)
    best, best_hits = None, 1  # One hit may be mere boilerplate.
    for number, (candidate, other) in enumerate(candidates):
        find = _find if number < scanned else _find_nearby
        hits = misses = 0
        for position in _positions(size):
            probe = _probe(content, position)
            forms = (probe, unescaped(probe)) if b"\\" in probe else (probe,)
            if any(find(other, form, near=position) >= 0 for form in forms):
                hits += 1
            elif (misses := misses + 1) >= _PROBES - best_hits:
                break
        if hits > best_hits:
            best, best_hits = candidate, hits
        if best_hits >= _PROBES - 1:
            break
    return (None, 0) if best is None else (best, size * best_hits // _PROBES)


def _likely_versions(size: int, recent: Sequence[Blob]) -> Iterator[Blob]:
    """Blobs of about the same size come first, so that many newer small ones do not hide them."""
    alike = (blob for blob in recent if close(size, blob.chain.size))
    tried = set()
    for blob in islice(alike, _MOST_CLOSE_TRIED):
        tried.add(blob.chain)
        yield blob
    newest = (blob for blob in recent if comparable(blob.chain.size, size))
    yield from (blob for blob in islice(newest, _MOST_VERSIONS_TRIED) if blob.chain not in tried)


def is_edit(content: bytes, other: bytes) -> bool:
    """Whether much of the content is at about the same place in the other. It scans little."""
    reach = abs(len(content) - len(other)) + 1024
    found = (
        other.find(_probe(content, at), max(0, at - reach), at + reach) >= 0
        for at in _positions(len(content))[1::2]
    )
    return sum(found) >= 3


def _positions(size: int) -> list[int]:
    return [size * (2 * probe + 1) // (2 * _PROBES) for probe in range(_PROBES)]


def _probe(content: bytes, position: int) -> bytes:
    return content[position : position + _PROBE_SIZE]


def _find(haystack: bytes, needle: bytes, near: int) -> int:
    """Searches from about `near` first, since a match is mostly there."""
    start = max(0, near - 4096)
    position = haystack.find(needle, start)
    return position if position >= 0 else haystack.find(needle, 0, start + _PROBE_SIZE)


def _find_nearby(haystack: bytes, needle: bytes, near: int) -> int:
    return haystack.find(needle, max(0, near - _NEARBY), near + _NEARBY)


def plan(
    blob_id: UUID, size: int, previous: DiffChain | None, parts: Sequence[DiffChain]
) -> DiffChain:
    """The chain of a new blob. It starts afresh where a longer one would be slow to read."""
    budget = 32 * size + 1024 * 1024
    choices: list[tuple[int, DiffChain | None, Sequence[DiffChain]]] = [(0, None, parts)]
    if previous:
        version_number, base, needed = _next_version(size, previous, parts)
        # If the chain costs too much, first drop the parts that have bases of their own.
        alone = [part for part in needed if not part.base]
        choices[:0] = [(version_number, base, needed), (version_number, base, alone)]
    for version_number, chosen, contained in choices:
        chain = DiffChain(blob_id, size, version_number, chosen, _largest(contained))
        if chain.cost > budget:
            chain.cost = _exact_cost(chain)
        if chain.cost <= budget:
            return chain
    return DiffChain(blob_id, size)


def _next_version(
    size: int, previous: DiffChain, parts: Sequence[DiffChain]
) -> tuple[int, DiffChain, Sequence[DiffChain]]:
    """The new version's number, base and parts. It takes over the parts of the versions it skips."""
    if size > 2 * previous.size:
        # Later versions would skip back past all this new content, and store it again.
        return 0, previous, parts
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
    unique = {part.id: part for part in inherited if part.id != base.id}
    return version_number, base, list(unique.values())


def _exact_cost(chain: DiffChain) -> int:
    """A reader decodes a blob once, however many others depend on it."""
    sizes, waiting = {}, [chain]
    while waiting:
        each = waiting.pop()
        if each.id.int not in sizes:
            sizes[each.id.int] = each.size
            waiting += each.dependencies
    return sum(sizes.values())


def _largest(parts: Sequence[DiffChain]) -> Sequence[DiffChain]:
    if len(parts) <= _MOST_PARTS:
        return parts
    return sorted(parts, key=lambda part: part.size)[-_MOST_PARTS:]
