"""Writes new blobs, in one statement with the rows that point at them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from uuid import UUID

from stepstore._util.concurrency import compute
from stepstore._util.metrics import Metrics
from stepstore.database import Database, UnitOfWork
from stepstore.database.pool import seconds_for
from stepstore.errors import StepstoreError, TooLargeError, VanishedError
from stepstore.storage_driver import chains, diff, repository
from stepstore.storage_driver.bases import BaseFinder
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.chains import Blob, DiffChain
from stepstore.storage_driver.interfaces import NamespaceRules
from stepstore.storage_driver.records import Body, Scope
from stepstore.storage_driver.scopes import Scopes

# Postgres holds at most 1 GB in a value.
_LARGEST_CIPHERTEXT = 1000 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class _Draft:
    scope: Scope
    blob: Blob
    body: Body
    previous: DiffChain | None


class BlobWriter:
    def __init__(
        self,
        database: Database,
        scopes: Scopes,
        bodies: Bodies,
        bases: BaseFinder,
        rules: NamespaceRules,
        metrics: Metrics,
        max_payload_size: int,
    ) -> None:
        self._database = database
        self._scopes = scopes
        self._bodies = bodies
        self._bases = bases
        self._rules = rules
        self._metrics = metrics
        self._limit = max_payload_size

    def batch(self) -> "BlobBatch":
        return BlobBatch(self)

    def check_size(self, size: int, *, ciphertext: bool = False) -> None:
        """The limit is on the plain payload, so ciphertext may be larger by what a codec adds."""
        if not (ciphertext and size <= min(2 * self._limit + 1024, _LARGEST_CIPHERTEXT)):
            check_size(size, self._limit)

    async def put(
        self, namespace: str, scope_name: str, content: bytes, *, ciphertext: bool = False
    ) -> UUID:
        batch, scope = self.batch(), await self._scopes.open(namespace, scope_name)
        blob_id = await batch.add(scope, content, ciphertext=ciphertext)
        await batch.commit()
        return blob_id

    async def draft(
        self,
        scope: Scope,
        content: bytes,
        previous: UUID | None,
        near: Sequence[UUID] | None,
        unsaved: Mapping[UUID, Blob],
    ) -> tuple[UUID, _Draft | None]:
        """The content's id and, unless that blob exists, what to write."""
        size = len(content)
        self._metrics.bytes_in.add(size)
        blob_id = await compute(size, scope.digest, content)
        if blob_id in unsaved:
            return blob_id, None
        cached = self._bases.cached(blob_id)
        if cached and await repository.refresh_blob(self._database, blob_id):
            await self._bases.remember(scope, cached)
            return blob_id, None

        if near is None:
            overlap = await self._bases.search(scope, content, previous, unsaved)
        else:
            overlap = await self._bases.compare(scope, content, previous, near, unsaved)
        chain = chains.plan(blob_id, size, overlap.previous, overlap.parts)
        # A blob that gc has deleted may still be in memory, and pass for a base of itself or of its
        # batch. A foreign key accepts a cycle within one statement, and nothing could read it.
        together = (chain, *(blob.chain for blob in unsaved.values()))
        if any(base.id == blob_id for each in together for base in each.dependencies):
            chain = DiffChain(blob_id, size)
        in_memory = {**unsaved, **overlap.loaded} if overlap.loaded else unsaved
        bases = await self._bases.load([base.id for base in chain.dependencies], in_memory)
        if len(bases) < len(chain.dependencies):
            chain = DiffChain(blob_id, size)
        prefix = [bases[base.id].content for base in chain.dependencies]
        data = await compute(size + sum(map(len, prefix)), diff.encode, content, prefix)
        # An upload costs more than asking whether another process has stored the same.
        if self._bodies.backend_for(len(data)) and await repository.refresh_blob(
            self._database, blob_id
        ):
            return blob_id, None
        body = await self._bodies.save(scope, data)
        return blob_id, _Draft(scope, Blob(chain, content), body, overlap.previous)

    async def commit(self, drafts: Sequence[_Draft], work: UnitOfWork) -> None:
        if drafts:
            repository.add_blobs(work, [(d.blob.chain, d.scope.id, d.body) for d in drafts])
            namespaces = {draft.scope.namespace for draft in drafts}
            self._rules.bind(work, namespaces, encoded=any(d.body.encoded for d in drafts))
        seconds = seconds_for(sum(draft.body.size for draft in drafts if draft.body.inline))
        try:
            await work.commit(self._database.with_timeout(seconds))
        except VanishedError:
            # gc may have deleted an object's row during its upload. No sweep would then find it.
            for draft in drafts:
                if url := draft.body.url:
                    with suppress(StepstoreError):
                        size = draft.body.size
                        await repository.note_object(self._database, url, draft.scope.id, size)
            raise
        self._metrics.bytes_stored.add(sum(draft.body.size for draft in drafts))
        for draft in drafts:
            await self._bases.remember(draft.scope, draft.blob, draft.previous)


class BlobBatch:
    """Blobs that are committed together. A later one may depend on an earlier one."""

    def __init__(self, writer: BlobWriter) -> None:
        self._writer = writer
        self._drafts: list[_Draft] = []
        self._unsaved: dict[UUID, Blob] = {}

    async def add(
        self,
        scope: Scope,
        content: bytes,
        *,
        previous: UUID | None = None,
        near: Sequence[UUID] | None = None,
        ciphertext: bool = False,
    ) -> UUID:
        """Returns the id that the content has once the batch is committed.

        A caller that knows the blobs `near` it (newest first) names them, and any `previous`
        version. Otherwise they are sought among the recent blobs of the scope and of its session,
        and `previous` is the last resort.
        """
        self._writer.check_size(len(content), ciphertext=ciphertext)
        blob_id, draft = await self._writer.draft(scope, content, previous, near, self._unsaved)
        if draft:
            self._drafts.append(draft)
            self._unsaved[blob_id] = draft.blob
        return blob_id

    async def commit(self, work: UnitOfWork | None = None) -> None:
        """Write the blobs, atomically with the rest of `work`."""
        if self._drafts or work:
            await self._writer.commit(self._drafts, work or UnitOfWork())


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(
            f"A payload of {size:,} bytes is above the limit of {limit:,}. "
            "Raise `max_payload_size` (STEPSTORE_MAX_PAYLOAD_SIZE) to allow it."
        )
