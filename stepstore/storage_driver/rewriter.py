"""Gives a blob a new body. Its id, and so every claim on it, stays."""

from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from uuid import UUID

from stepstore._util.concurrency import compute
from stepstore.database import Database
from stepstore.storage_driver import diff, repository
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.chains import DiffChain
from stepstore.storage_driver.interfaces import NamespaceRules
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.records import Scope, StoredScope
from stepstore.storage_driver.scopes import Scopes


@dataclass(frozen=True, slots=True)
class Rewrite:
    scope: Scope
    chain: DiffChain
    data: bytes
    growth: int


class Rewriter:
    """It caches what it reads, so each job makes its own."""

    def __init__(
        self,
        database: Database,
        scopes: Scopes,
        bodies: Bodies,
        reader: BlobReader,
        rules: NamespaceRules,
    ) -> None:
        self._database = database.with_timeout(120)
        self._scopes = scopes
        self._bodies = bodies
        self._reader = reader
        self._rules = rules

    async def without(self, blob_id: UUID, unwanted: Container[UUID]) -> Rewrite:
        """A diff from the unwanted bases' own bases instead. Those are older, so no cycle can form."""
        blob = (await self._reader.read_many([blob_id]))[blob_id]
        old = blob.chain
        base = next((v for v in old.versions() if v is not old and v.id not in unwanted), None)
        parts: dict[UUID, DiffChain] = {}
        seen = set()
        waiting = old.dependencies
        while waiting:
            chain = waiting.pop()
            if chain.id not in seen:
                seen.add(chain.id)
                if chain.id in unwanted:
                    waiting += chain.dependencies
                elif not (base and base.id == chain.id):
                    parts[chain.id] = chain
        version_number = old.version_number if base else 0
        new = DiffChain(blob_id, old.size, version_number, base, list(parts.values())[::-1])
        bases = await self._reader.read_many([chain.id for chain in new.dependencies])
        prefix = [bases[chain.id].content for chain in new.dependencies]
        data = await compute(new.cost, diff.encode, blob.content, prefix)
        scope, old_size = await repository.stored_size(self._database, blob_id)
        return Rewrite(await self._scopes.unlock(scope), new, data, len(data) - old_size)

    async def save(self, rewrite: Rewrite) -> None:
        # Encode only if the namespace requires it. Its workers may lack this process's codec.
        encoded = bool(await self._rules.has_codec(rewrite.scope.namespace))
        await self._replace(rewrite.scope, rewrite.chain.id, rewrite.data, encoded, rewrite.chain)

    async def store_again(self, stored: StoredScope, *, encoded: bool) -> int:
        """Store a scope's bodies and key through the codec, or without it. Returns how many bodies."""
        scope = await self._scopes.unlock(stored)
        owned = await repository.blob_ids(self._database, [scope.id], only_encoded=not encoded)
        for blob_id in owned:
            (blob,) = await repository.get_blobs(self._database, [blob_id])
            await self._replace(scope, blob_id, await self._bodies.load(blob), encoded, None)
        await self._scopes.store_key(scope, encoded=encoded)
        return len(owned)

    async def _replace(
        self, scope: Scope, blob_id: UUID, data: bytes, encoded: bool, chain: DiffChain | None
    ) -> None:
        body = await self._bodies.save(scope, data, encoded)
        replace = partial(repository.replace_body, blob_id=blob_id, body=body, chain=chain)
        await self._database.transact(replace)
