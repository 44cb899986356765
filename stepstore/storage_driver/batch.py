"""New blobs, committed in one statement with the rows that point at them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any
from uuid import UUID

from stepstore.database import Row
from stepstore.database.pool import seconds_for
from stepstore.errors import BlobError, StepstoreError, TooLargeError, VanishedError
from stepstore.storage_driver import delta, lineage
from stepstore.storage_driver.bodies import Body
from stepstore.storage_driver.lineage import Blob, Shape
from stepstore.storage_driver.scopes import Scope

if TYPE_CHECKING:
    from stepstore.storage_driver.blobs import Blobs

# The update waits for a sweep that holds the row, and then inserts afresh if it was deleted. A
# sweep that comes second sees the new `stored_at` and leaves the blob alone.
_INSERT = """stored AS (
    INSERT INTO stepstore._blob (id, base, scope, size, rank, format, sealed, body, object)
    SELECT * FROM unnest(CAST(:blob_ids AS uuid[]), CAST(:blob_bases AS uuid[]),
        CAST(:blob_scopes AS bigint[]), CAST(:blob_sizes AS int[]), CAST(:blob_ranks AS int[]),
        CAST(:blob_formats AS int[]), CAST(:blob_sealed AS bool[]), CAST(:blob_bodies AS bytea[]),
        CAST(:blob_objects AS text[]))
    ON CONFLICT (id) DO UPDATE SET stored_at = clock_timestamp()
    RETURNING id, sealed, xmax = 0 AS is_new
)"""
_LINK = """linked AS (
    INSERT INTO stepstore._blob_part (blob, part, position)
    SELECT link.* FROM unnest(CAST(:link_blobs AS uuid[]), CAST(:link_parts AS uuid[]))
        WITH ORDINALITY link (blob, part, position)
    JOIN stored ON stored.id = link.blob AND stored.is_new
)"""
# What a namespace asks of other writers is set by the very statement that stores such content.
_SET_RULES = """rules AS (
    UPDATE stepstore._namespace n SET has_codec = n.has_codec OR written.encoded,
        restricts_copy = n.restricts_copy OR :rule_restricts_copy
    FROM (SELECT EXISTS (SELECT FROM stored WHERE is_new AND sealed) AS encoded) written
    WHERE n.name = ANY (:rule_namespaces)
        AND (written.encoded > n.has_codec OR :rule_restricts_copy > n.restricts_copy)
)"""
_REFRESH = "UPDATE stepstore._blob SET stored_at = clock_timestamp() WHERE id = :id RETURNING id"
# The scope's own blobs, and those of the workflows that served the session last.
_LATEST = """
SELECT id FROM stepstore._blob
WHERE size BETWEEN :smallest AND :largest AND scope = ANY (CAST(:scope AS bigint) || ARRAY(
    SELECT workflow FROM stepstore._run WHERE session = :session AND workflow <> :scope
    ORDER BY started_at DESC LIMIT 2
))
ORDER BY stored_at DESC LIMIT 4
"""


@cache
def _combined(statement: str, with_blobs: bool, with_links: bool, with_rules: bool) -> str:
    if not with_blobs:
        return statement
    head = f"WITH {_INSERT}, {_LINK}" if with_links else f"WITH {_INSERT}"
    if with_rules:
        head += f", {_SET_RULES}"
    rest = statement.lstrip()
    return f"{head}, {rest.removeprefix('WITH')}" if rest.startswith("WITH") else f"{head} {rest}"


@dataclass(frozen=True, slots=True)
class _Draft:
    blob: Blob
    body: Body
    seen_in: Sequence[int]
    previous: Shape | None


class BlobBatch:
    def __init__(self, blobs: "Blobs") -> None:
        self._blobs = blobs
        self._drafts: dict[UUID, _Draft] = {}

    async def add(
        self,
        scope: Scope,
        content: bytes,
        *,
        previous: UUID | None = None,
        near: Sequence[UUID] | None = None,
    ) -> UUID:
        """Encode content, and return the id that it has once the batch is committed.

        A caller that knows the `previous` version, or the blobs `near` it (newest first), says
        so. Otherwise they are sought among the recent blobs of the scope and of its session.
        """
        blobs = self._blobs
        size = len(content)
        check_size(size, blobs.max_payload_size)
        blobs.metrics.bytes_in.add(size)
        blob_id = await delta.compute(size, scope.digest, content)
        seen_in = await blobs.related_scopes(scope)
        if blob_id in self._drafts:
            return blob_id
        if (cached := blobs.cache.get(blob_id)) and await self._refresh(blob_id):
            for scope_id in seen_in:
                blobs.cache.note(scope_id, cached)
            return blob_id

        if near is None:
            earlier, parts = await self._search(scope, seen_in, content)
        else:
            known = (await self._load([previous])).get(previous) if previous else None
            if known and not lineage.comparable(known.shape.size, size):
                known = None
            overlap = lineage.find_overlap
            earlier, parts = await delta.compute(size, overlap, content, self._at_hand(near), known)
        shape = lineage.plan(blob_id, size, earlier, parts)
        bases = await self._load([base.id for base in shape.leans_on])
        if len(bases) < len(shape.leans_on):
            shape = Shape(blob_id, size)
        prefix = [bases[base.id].content for base in shape.leans_on]
        data = await delta.compute(size + sum(map(len, prefix)), delta.encode, content, prefix)
        if blobs.bodies.leaves_the_row(len(data)) and await self._refresh(blob_id):
            return blob_id
        body = await blobs.bodies.place(scope, data)
        self._drafts[blob_id] = _Draft(Blob(shape, content), body, seen_in, earlier)
        return blob_id

    async def commit(
        self, statement: str | None = None, params: Mapping[str, Any] | None = None
    ) -> list[Row]:
        """Write the blobs and run `statement`, atomically."""
        drafts = list(self._drafts.values())
        if not drafts and statement is None:
            return []
        shapes = [draft.blob.shape for draft in drafts]
        bodies = [draft.body for draft in drafts]
        links = [(shape.id, part.id) for shape in shapes for part in shape.parts]
        scopes = self._blobs.scopes
        encoded_in = {body.scope.namespace for body in bodies if body.sealed}
        with_rules = bool(encoded_in) or scopes.restricts_copy
        blob_params = {
            "rule_namespaces": list({body.scope.namespace for body in bodies}),
            "rule_restricts_copy": scopes.restricts_copy,
            "blob_ids": [shape.id for shape in shapes],
            "blob_bases": [shape.base and shape.base.id for shape in shapes],
            "blob_scopes": [body.scope.id for body in bodies],
            "blob_sizes": [shape.size for shape in shapes],
            "blob_ranks": [shape.rank for shape in shapes],
            "blob_formats": [delta.FORMAT] * len(shapes),
            "blob_sealed": [body.sealed for body in bodies],
            "blob_bodies": [body.inline for body in bodies],
            "blob_objects": [body.url for body in bodies],
            "link_blobs": [blob for blob, _ in links],
            "link_parts": [part for _, part in links],
        }
        try:
            rows = await self._blobs.database.fetch(
                _combined(statement or "SELECT", bool(drafts), bool(links), with_rules),
                {**blob_params, **(params or {})},
                seconds_for(sum(body.size for body in bodies if body.inline)),
            )
        except VanishedError:
            # gc may have taken an object's note before the upload ended.
            for body in bodies:
                with suppress(StepstoreError):
                    await self._blobs.bodies.note(body)
            raise
        self._blobs.metrics.bytes_stored.add(sum(body.size for body in bodies))
        for namespace in encoded_in:
            scopes.note_encoded(namespace)
        for draft in drafts:
            self._remember(draft)
        self._drafts.clear()
        return rows

    def _remember(self, draft: _Draft) -> None:
        cache, shape = self._blobs.cache, draft.blob.shape
        if draft.previous:
            skipped = takewhile(lambda older: older is not shape.base, draft.previous.versions())
            cache.retire(skipped)
        for version in shape.versions():
            cache.get(version.id)
        cache.add(draft.blob)
        for scope_id in draft.seen_in:
            cache.note(scope_id, draft.blob)

    async def _search(
        self, scope: Scope, seen_in: Sequence[int], content: bytes
    ) -> tuple[Shape | None, list[Shape]]:
        blobs, size = self._blobs, len(content)
        recent = blobs.cache.recent(seen_in, content)
        newest = next(
            (key for key, other in recent.items() if lineage.comparable(other, size)), None
        )
        if newest and size >= lineage.SMALLEST_PART:
            # It may have left the cache while its session was idle.
            await self._load([UUID(int=newest)])
        at_hand = blobs.cache.peek_many(recent)
        earlier, parts = await delta.compute(size, lineage.find_overlap, content, at_hand)
        if earlier or size < max(lineage.SMALLEST_PART, 2 * blobs.searched.get(scope.id, 0)):
            return earlier, parts
        # Another worker may have stored the previous version.
        blobs.searched[scope.id] = size
        latest = await blobs.database.fetch(
            _LATEST,
            {
                "scope": scope.id,
                "session": seen_in[0],
                "smallest": size // 8,
                "largest": min(size * 8, 2**31 - 1),
            },
        )
        unseen = [row["id"] for row in latest if row["id"].int not in recent]
        if not unseen:
            return earlier, parts
        loaded = await self._load(unseen)
        candidates = [*at_hand, *(loaded[key] for key in unseen if key in loaded)]
        return await delta.compute(size, lineage.find_overlap, content, candidates)

    def _at_hand(self, ids: Sequence[UUID]) -> list[Blob]:
        drafts, peek = self._drafts, self._blobs.cache.peek
        return [blob for key in ids if (blob := drafts[key].blob if key in drafts else peek(key))]

    async def _load(self, ids: Sequence[UUID]) -> dict[UUID, Blob]:
        """As many as can be read. A base that is gone or damaged must not fail a new write."""
        found = {key: self._drafts[key].blob for key in ids if key in self._drafts}
        try:
            return found | await self._blobs.reader.read_many(
                [key for key in ids if key not in found], quietly=True
            )
        except BlobError:
            return found

    async def _refresh(self, blob_id: UUID) -> bool:
        return bool(await self._blobs.database.fetch(_REFRESH, {"id": blob_id}))


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(
            f"A payload of {size:,} bytes is above the limit of {limit:,}. "
            "Raise `max_payload_size` (STEPSTORE_MAX_PAYLOAD_SIZE) to allow it."
        )
