"""Reads blobs: fetches what they depend on, decodes it in order, and checks the digest."""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from uuid import UUID

from stepstore._util.concurrency import compute
from stepstore._util.metrics import Metrics
from stepstore.database import Database
from stepstore.database.pool import SHORT
from stepstore.errors import BlobError, ConfigurationError
from stepstore.storage_driver import diff, repository
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.cache import BlobCache
from stepstore.storage_driver.chains import Blob, DiffChain
from stepstore.storage_driver.records import Scope, StoredBlob
from stepstore.storage_driver.scopes import Scopes

_READ_SECONDS = 4 * SHORT
_OWN_CACHE_SIZE = 32 * 1024 * 1024


class BlobReader:
    def __init__(
        self, database: Database, scopes: Scopes, bodies: Bodies, cache: BlobCache, metrics: Metrics
    ) -> None:
        self._database = database.with_timeout(_READ_SECONDS)
        self._scopes = scopes
        self._bodies = bodies
        self._cache = cache
        self._metrics = metrics

    def with_empty_cache(self) -> "BlobReader":
        """For retention, which must read what is stored and not evict a worker's cached blobs."""
        cache = BlobCache(_OWN_CACHE_SIZE)
        return BlobReader(self._database, self._scopes, self._bodies, cache, self._metrics)

    def offer_as_base(self, scope_id: int, blob: Blob) -> None:
        """Make a blob the first that the scope's next write is compared with."""
        self._cache.note_recent(scope_id, blob)

    async def read(self, blob_id: UUID) -> bytes:
        return (await self.read_many([blob_id]))[blob_id].content

    async def contents(self, ids: Collection[UUID]) -> dict[UUID, bytes]:
        return {key: blob.content for key, blob in (await self.read_many(ids)).items()}

    async def read_many(self, ids: Collection[UUID], as_bases: bool = True) -> dict[UUID, Blob]:
        """With `as_bases`, each fetched blob is tried as a base by its scope's next write."""
        found = {blob_id: blob for blob_id in ids if (blob := self._cache.get(blob_id))}
        self._metrics.cache_hits.add(len(found))
        if wanted := [blob_id for blob_id in ids if blob_id not in found]:
            self._metrics.cache_misses.add(len(wanted))
            try:
                found |= await self._fetch(wanted, as_bases, check_bases=False)
            except BlobError:
                # Either retention rewrote a body under us, which a second read survives, or there
                # is damage, and checking every base finds the blob to blame.
                found |= await self._fetch(wanted, as_bases, check_bases=True)
        return found

    async def _fetch(
        self, ids: Sequence[UUID], as_bases: bool, check_bases: bool
    ) -> dict[UUID, Blob]:
        get = repository.get_blobs_and_dependencies if check_bases else repository.get_blobs
        rows = {row.id: row for row in await get(self._database, ids)}
        bases = {base for row in rows.values() for base in row.dependencies}.difference(rows)
        known = {
            base: blob for base in bases if not check_bases and (blob := self._cache.get(base))
        }
        if missing := [base for base in bases if base not in known]:
            more = await repository.get_blobs_and_dependencies(self._database, missing)
            rows |= {row.id: row for row in more}
        for blob_id in (*ids, *(base for row in rows.values() for base in row.dependencies)):
            if blob_id not in rows and blob_id not in known:
                raise BlobError(
                    blob_id,
                    f"is missing from {self._database.label}. "
                    "`stepstore verify` lists the runs that are affected",
                )

        scopes: dict[int, Scope] = {}
        for row in rows.values():
            if row.scope.id not in scopes:
                try:
                    scopes[row.scope.id] = await self._scopes.unlock(row.scope)
                except ConfigurationError as error:
                    problem = f"cannot be opened: {str(error).rstrip('.')}"
                    raise BlobError(row.id, problem) from error
        diffs = {blob_id: row.body.inline or b"" for blob_id, row in rows.items()}
        if remote := [row for row in rows.values() if row.body.encoded or row.body.url]:
            loaded = await asyncio.gather(*map(self._bodies.load, remote))
            diffs.update(zip((row.id for row in remote), loaded, strict=True))

        size = sum(row.size for row in rows.values())
        blobs = await compute(size, _decode, set(ids), rows, diffs, scopes, known, check_bases)
        for blob_id, blob in blobs.items():
            self._cache.add(blob)
            if as_bases:
                self._cache.note_recent(rows[blob_id].scope.id, blob)
        return blobs


def _decode(
    wanted: set[UUID],
    rows: Mapping[UUID, StoredBlob],
    diffs: Mapping[UUID, bytes],
    scopes: Mapping[int, Scope],
    known: Mapping[UUID, Blob],
    check_bases: bool,
) -> dict[UUID, Blob]:
    graph = {blob_id: row.dependencies for blob_id, row in rows.items()}
    try:
        order = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise BlobError(error.args[1][0], "is damaged: it depends on itself") from None
    uses = Counter(base for bases in graph.values() for base in bases)
    blobs = dict(known)
    for blob_id in order:
        if blob_id in blobs:
            continue
        row = rows[blob_id]
        if row.format != diff.FORMAT:
            raise BlobError(blob_id, f"has the unknown format {row.format}. Upgrade stepstore")
        try:
            prefix = [blobs[base].content for base in graph[blob_id]]
            content = diff.decode(diffs[blob_id], prefix, row.size)
        except ValueError as error:
            raise BlobError(blob_id, f"is damaged: {error}") from error
        # A base that goes unchecked here is neither returned nor cached.
        if (check_bases or blob_id in wanted) and scopes[row.scope.id].digest(content) != blob_id:
            raise BlobError(blob_id, "is damaged: its content does not match its digest")
        base = blobs[row.base].chain if row.base else None
        parts = [blobs[part].chain for part in row.parts]
        blobs[blob_id] = Blob(
            DiffChain(blob_id, row.size, row.version_number, base, parts), content
        )
        for used in graph[blob_id]:
            uses[used] -= 1
            if not uses[used] and used not in wanted:
                del blobs[used]
    return {blob_id: blobs[blob_id] for blob_id in wanted}
