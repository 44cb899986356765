"""Reads blobs: fetches what they lean on, decodes it in order, and checks the digest."""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from uuid import UUID

from stepstore.database import Database, Row
from stepstore.database.pool import SHORT
from stepstore.errors import BlobError, ConfigurationError
from stepstore.metrics import Metrics
from stepstore.storage_driver import delta
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.cache import BlobCache
from stepstore.storage_driver.lineage import Blob, Shape
from stepstore.storage_driver.scopes import SCOPE_COLUMNS, Scope, Scopes

_COLUMNS = f"""b.id, b.base, b.size, b.rank, b.format, b.sealed, b.body, b.object, {SCOPE_COLUMNS},
    ARRAY(SELECT part FROM stepstore._blob_part WHERE blob = b.id ORDER BY position) AS parts"""
_ROWS = f"""
SELECT {_COLUMNS} FROM stepstore._blob b JOIN stepstore._scope s ON s.id = b.scope
WHERE b.id = ANY (:ids)
"""
# OFFSET 0 keeps each step a lookup by key, whatever the planner guesses about the recursion.
_ROWS_WITH_BASES = f"""
WITH RECURSIVE needed (id) AS (
    SELECT unnest(CAST(:ids AS uuid[]))
    UNION
    SELECT lean.base FROM needed,
        LATERAL (SELECT base FROM stepstore._lean WHERE blob = needed.id OFFSET 0) lean
)
SELECT found.* FROM needed, LATERAL (
    SELECT {_COLUMNS} FROM stepstore._blob b JOIN stepstore._scope s ON s.id = b.scope
    WHERE b.id = needed.id OFFSET 0
) found
"""
_READ_SECONDS = 4 * SHORT


def _leans_on(row: Row) -> list[UUID]:
    return [row["base"], *row["parts"]] if row["base"] else list(row["parts"])


class BlobReader:
    def __init__(
        self, database: Database, scopes: Scopes, bodies: Bodies, cache: BlobCache, metrics: Metrics
    ) -> None:
        self._database = database
        self._scopes = scopes
        self._bodies = bodies
        self._cache = cache
        self._metrics = metrics

    async def read(self, blob_id: UUID) -> bytes:
        return (await self.read_many([blob_id]))[blob_id].content

    async def read_many(self, ids: Collection[UUID], quietly: bool = False) -> dict[UUID, Blob]:
        """Read blobs. Those read `quietly` do not become the newest of their scopes."""
        found = {blob_id: blob for blob_id in ids if (blob := self._cache.get(blob_id))}
        self._metrics.cache_hits.add(len(found))
        if wanted := [blob_id for blob_id in ids if blob_id not in found]:
            self._metrics.cache_misses.add(len(wanted))
            try:
                found |= await self._read_cold(wanted, quietly, careful=False)
            except BlobError:
                # Either retention rewrote a body under us, which a second read survives, or there
                # is damage, and checking every base finds the blob to blame.
                found |= await self._read_cold(wanted, quietly, careful=True)
        return found

    async def _read_cold(
        self, ids: Sequence[UUID], quietly: bool, careful: bool
    ) -> dict[UUID, Blob]:
        query = _ROWS_WITH_BASES if careful else _ROWS
        rows = {row["id"]: row for row in await self._fetch(query, ids)}
        bases = {base for row in rows.values() for base in _leans_on(row)}.difference(rows)
        known = {base: blob for base in bases if not careful and (blob := self._cache.get(base))}
        if missing := [base for base in bases if base not in known]:
            rows |= {row["id"]: row for row in await self._fetch(_ROWS_WITH_BASES, missing)}
        for blob_id in (*ids, *(base for row in rows.values() for base in _leans_on(row))):
            if blob_id not in rows and blob_id not in known:
                raise BlobError(
                    blob_id,
                    f"is missing from {self._database.label}. "
                    "`stepstore verify` lists the runs that are affected",
                )

        scopes: dict[int, Scope] = {}
        for row in rows.values():
            if row["scope"] not in scopes:
                try:
                    scopes[row["scope"]] = await self._scopes.from_row(row)
                except ConfigurationError as error:
                    problem = f"cannot be opened: {str(error).rstrip('.')}"
                    raise BlobError(row["id"], problem) from error
        bodies = {blob_id: row["body"] for blob_id, row in rows.items()}
        if remote := [row for row in rows.values() if row["sealed"] or row["object"]]:
            loads = (self._bodies.load(scopes[row["scope"]], row) for row in remote)
            for row, body in zip(remote, await asyncio.gather(*loads), strict=True):
                bodies[row["id"]] = body

        size = sum(row["size"] for row in rows.values())
        blobs = await delta.compute(size, _decode, set(ids), rows, bodies, scopes, known, careful)
        for blob_id, blob in blobs.items():
            self._cache.add(blob)
            if not quietly:
                self._cache.note(rows[blob_id]["scope"], blob)
        return blobs

    async def _fetch(self, query: str, ids: Sequence[UUID]) -> list[Row]:
        return await self._database.fetch(query, {"ids": ids}, _READ_SECONDS)


def _decode(
    wanted: set[UUID],
    rows: Mapping[UUID, Row],
    bodies: Mapping[UUID, bytes],
    scopes: Mapping[int, Scope],
    known: Mapping[UUID, Blob],
    check_bases: bool,
) -> dict[UUID, Blob]:
    graph = {blob_id: _leans_on(row) for blob_id, row in rows.items()}
    try:
        order = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise BlobError(error.args[1][0], "is damaged: it leans on itself") from None
    uses = Counter(base for bases in graph.values() for base in bases)
    blobs = dict(known)
    for blob_id in order:
        if blob_id in blobs:
            continue
        row = rows[blob_id]
        if row["format"] != delta.FORMAT:
            raise BlobError(blob_id, f"has the unknown format {row['format']}. Upgrade stepstore")
        try:
            prefix = [blobs[base].content for base in graph[blob_id]]
            content = delta.decode(bodies[blob_id], prefix, row["size"])
        except ValueError as error:
            raise BlobError(blob_id, f"is damaged: {error}") from error
        # A base that goes unchecked here is neither returned nor cached.
        if (check_bases or blob_id in wanted) and scopes[row["scope"]].digest(content) != blob_id:
            raise BlobError(blob_id, "is damaged: its content does not match its digest")
        base = blobs[row["base"]].shape if row["base"] else None
        parts = [blobs[part].shape for part in row["parts"]]
        blobs[blob_id] = Blob(Shape(blob_id, row["size"], row["rank"], base, parts), content)
        for used in graph[blob_id]:
            uses[used] -= 1
            if not uses[used] and used not in wanted:
                del blobs[used]
    return {blob_id: blobs[blob_id] for blob_id in wanted}
