"""Opens scopes, and keeps their keys."""

import secrets
from functools import partial

from cachetools import LRUCache

from stepstore.database import Database
from stepstore.errors import VanishedError
from stepstore.storage_driver import repository
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.interfaces import NamespaceRules
from stepstore.storage_driver.records import Scope, StoredScope


class Scopes:
    def __init__(self, database: Database, converters: Converters, rules: NamespaceRules) -> None:
        self._database = database
        self._converters = converters
        self._rules = rules
        self._by_name: LRUCache[tuple[str, str, bool], Scope] = database.cached(LRUCache(10_000))
        self._by_id: LRUCache[int, Scope] = LRUCache(10_000)

    async def open(self, namespace: str, name: str, *, in_temporal: bool = True) -> Scope:
        """The scope to write to, which is created if need be."""
        needs_codec = await self._rules.admit(namespace, in_temporal=in_temporal)
        if scope := self._by_name.get((namespace, name, needs_codec)):
            return scope
        has_codec = self._converters.codec(namespace) is not None
        key = secrets.token_bytes(32)
        key = await self._converters.encode(namespace, name, key) if has_codec else key
        new = StoredScope(secrets.randbits(63), namespace, name, key, has_codec)
        open_scope = partial(repository.open_scope, self._database, new)
        if not (stored := await open_scope() or await open_scope()):
            raise VanishedError("A scope was removed while it was being opened.")
        # A process with a codec may have created this scope, and then stored nothing in it.
        if stored.key_encoded and not has_codec and await self.replace_unused_key(stored):
            return await self.open(namespace, name, in_temporal=in_temporal)
        scope = await self.unlock(stored)
        # `needs_codec` came from a cache, and the namespace may have dropped its codec since.
        if needs_codec and not stored.key_encoded and await self._rules.has_codec(namespace):
            await self.store_key(scope, encoded=True)
        self._by_name[namespace, name, needs_codec] = scope
        return scope

    async def unlock(self, stored: StoredScope) -> Scope:
        """The scope with its plain key."""
        if scope := self._by_id.get(stored.id):
            return scope
        key = stored.key
        if stored.key_encoded:
            key = await self._converters.decode(stored.namespace, stored.name, key)
        scope = self._by_id[stored.id] = Scope(stored.id, stored.namespace, stored.name, key)
        return scope

    async def store_key(self, scope: Scope, *, encoded: bool) -> None:
        key = scope.key
        if encoded:
            key = await self._converters.encode(scope.namespace, scope.name, key)
        await repository.set_key(self._database, scope.id, key, encoded=encoded)

    async def replace_unused_key(self, stored: StoredScope) -> bool:
        """Give a scope a new, plain key. False if it has blobs or its namespace needs a codec."""
        if await self._rules.has_codec(stored.namespace):
            return False
        # The scope gets a new id too. A writer that still has the old key then fails a foreign key
        # and opens the scope afresh, while one that came first has left a blob.
        return await self._database.transact(
            partial(
                repository.renumber_empty_scope,
                old=stored.id,
                new=secrets.randbits(63),
                key=secrets.token_bytes(32),
            )
        )
