"""Encodes a blob again without certain bases. Its id, and so every claim on it, stays."""

from collections.abc import Container
from dataclasses import dataclass
from uuid import UUID

from stepstore.database import Connection
from stepstore.retention.job import Job
from stepstore.storage_driver import delta
from stepstore.storage_driver.cache import BlobCache
from stepstore.storage_driver.lineage import Shape
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.scopes import SCOPE_COLUMNS, Scope

_CACHE_SIZE = 32 * 1024 * 1024

TRASH_OBJECTS = """
WITH gone AS (DELETE FROM stepstore._object WHERE url = ANY (:urls) RETURNING *)
INSERT INTO stepstore._trash SELECT url, size FROM gone WHERE in_s3 ON CONFLICT DO NOTHING
"""


def fresh_reader(job: Job) -> BlobReader:
    """A reader that has nothing cached, and leaves a worker's cache alone."""
    blobs = job.blobs
    cache = BlobCache(_CACHE_SIZE)
    return BlobReader(blobs.database, blobs.scopes, blobs.bodies, cache, blobs.metrics)


@dataclass(frozen=True, slots=True)
class Rewrite:
    scope: Scope
    shape: Shape
    data: bytes
    growth: int


class Rewriter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._reader = fresh_reader(job)

    async def without(self, blob_id: UUID, unwanted: Container[UUID]) -> Rewrite:
        """Each unwanted base gives way to its own bases. All are older, so no cycle can form."""
        blob = (await self._reader.read_many([blob_id]))[blob_id]
        old = blob.shape
        base = next((v for v in old.versions() if v is not old and v.id not in unwanted), None)
        parts: dict[UUID, Shape] = {}
        seen = set()
        waiting = old.leans_on
        while waiting:
            shape = waiting.pop()
            if shape.id not in seen:
                seen.add(shape.id)
                if shape.id in unwanted:
                    waiting += shape.leans_on
                elif not (base and base.id == shape.id):
                    parts[shape.id] = shape
        new = Shape(blob_id, old.size, old.rank if base else 0, base, list(parts.values())[::-1])
        bases = await self._reader.read_many([shape.id for shape in new.leans_on])
        prefix = [bases[shape.id].content for shape in new.leans_on]
        data = await delta.compute(new.cost, delta.encode, blob.content, prefix)
        (row,) = await self._job.fetch(
            f"SELECT b.stored_size, {SCOPE_COLUMNS} FROM stepstore._sized_blob b "
            "JOIN stepstore._scope s ON s.id = b.scope WHERE b.id = :id",
            id=blob_id,
        )
        scope = await self._job.blobs.scopes.from_row(row)
        return Rewrite(scope, new, data, len(data) - row["stored_size"])

    async def save(self, rewrite: Rewrite) -> None:
        job, scope, shape = self._job, rewrite.scope, rewrite.shape
        # The namespace decides: this job's codec may be meant for another, and its workers lack it.
        sealed = bool(await job.blobs.scopes.has_codec(scope.namespace))
        await replace_body(job, scope, shape.id, rewrite.data, sealed, shape)


async def replace_body(
    job: Job, scope: Scope, blob_id: UUID, data: bytes, sealed: bool, shape: Shape | None = None
) -> None:
    """Give a blob a new body and, with a `shape`, new bases."""
    body = await job.blobs.bodies.place(scope, data, sealed)
    params = {"id": blob_id, "body": body.inline, "url": body.url, "sealed": body.sealed}

    async def replace(connection: Connection) -> None:
        old = await connection.fetch(
            "SELECT object FROM stepstore._blob WHERE id = :id FOR NO KEY UPDATE", params
        )
        await connection.fetch(
            "UPDATE stepstore._blob SET body = :body, object = :url, sealed = :sealed "
            "WHERE id = :id",
            params,
        )
        if old and shape:
            bases = {
                "id": blob_id,
                "base": shape.base and shape.base.id,
                "rank": shape.rank,
                "format": delta.FORMAT,
                "parts": [part.id for part in shape.parts],
            }
            for statement in (
                "UPDATE stepstore._blob SET base = :base, rank = :rank, format = :format "
                "WHERE id = :id",
                "DELETE FROM stepstore._blob_part WHERE blob = :id",
                "INSERT INTO stepstore._blob_part "
                "SELECT :id, * FROM unnest(CAST(:parts AS uuid[])) WITH ORDINALITY",
            ):
                await connection.fetch(statement, bases)
        replaced = [row["object"] for row in old if row["object"] != body.url]
        await connection.fetch(TRASH_OBJECTS, {"urls": replaced})

    await job.database.transact(replace, 120)


async def empty_trash(job: Job) -> tuple[int, dict[str, str]]:
    """Delete the objects that nothing points at. Returns how many went, and why others did not."""
    deleted = 0
    failures: dict[str, str] = {}
    async for page in job.pages(
        "SELECT url FROM stepstore._trash WHERE url > :after ORDER BY url LIMIT 1000", ""
    ):
        urls = [row["url"] for row in page]
        failed = await job.blobs.objects.delete(urls)
        await job.fetch(
            "DELETE FROM stepstore._trash WHERE url = ANY (:urls)",
            urls=[url for url in urls if url not in failed],
        )
        deleted += len(urls) - len(failed)
        failures |= failed
        job.progress(f"Deleted {deleted:,} objects")
    return deleted, failures
