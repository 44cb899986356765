"""Namespaces, and the scopes in them that own blobs."""

import hmac
import secrets
from dataclasses import dataclass, field
from uuid import UUID

from cachetools import LRUCache, TTLCache

from stepstore.database import Database, Row
from stepstore.errors import VanishedError
from stepstore.storage_driver.sealing import Converters, missing_codec
from stepstore.text import from_bytes, name_digest, sql_safe, to_bytes

SCOPE_COLUMNS = "s.id AS scope, s.namespace, s.name, s.exact_name, s.key, s.key_sealed"

_ADMIT = """
INSERT INTO stepstore._namespace AS n (name, in_temporal, has_codec, restricts_copy)
VALUES (:name, :in_temporal, :has_codec, :restricts_copy)
ON CONFLICT (name) DO UPDATE SET
    in_temporal = n.in_temporal OR excluded.in_temporal,
    has_codec = n.has_codec OR excluded.has_codec,
    restricts_copy = n.restricts_copy OR excluded.restricts_copy
RETURNING has_codec, restricts_copy
"""
_OPEN = f"""
WITH created AS (
    INSERT INTO stepstore._scope AS s (id, digest, key_sealed, key, namespace, name, exact_name)
    VALUES (:id, :digest, :key_sealed, :key, :namespace, :name, :exact_name)
    ON CONFLICT DO NOTHING RETURNING {SCOPE_COLUMNS}
)
SELECT * FROM created UNION ALL SELECT {SCOPE_COLUMNS} FROM stepstore._scope s WHERE digest = :digest
"""


def exact_name(row: Row, column: str = "name") -> str:
    return from_bytes(row["exact_name"]) if row["exact_name"] else str(row[column])


@dataclass(frozen=True, slots=True)
class Scope:
    id: int
    namespace: str
    name: str
    key: bytes = field(repr=False)

    def digest(self, content: bytes) -> UUID:
        """Keyed, so that nobody can confirm a guess at the content or compute a collision."""
        return UUID(bytes=hmac.digest(self.key, content, "sha256")[:16])


class Scopes:
    def __init__(self, database: Database, converters: Converters, restricts_copy: bool) -> None:
        self._database = database
        self._converters = converters
        self._restricts_copy = restricts_copy
        self._namespaces: TTLCache[tuple[str, bool, bool], Row] = TTLCache(1000, ttl=30)
        self._by_name: LRUCache[tuple[str, str, bool, bool], Scope] = LRUCache(10_000)
        self._by_id: LRUCache[int, Scope] = LRUCache(10_000)

    async def admit(self, namespace: str, *, in_temporal: bool) -> Row:
        """Note that this process writes to a namespace, and refuse if it lacks the codec."""
        has_codec = self._converters.codec(namespace) is not None
        key = namespace, in_temporal, has_codec
        row = self._namespaces.get(key)
        if row is None:
            row = self._namespaces[key] = await self._database.one(
                _ADMIT,
                {
                    "name": namespace,
                    "in_temporal": in_temporal,
                    "has_codec": has_codec,
                    "restricts_copy": self._restricts_copy,
                },
            )
        if row["has_codec"] and not has_codec:
            raise missing_codec(namespace)
        return row

    async def has_codec(self, namespace: str) -> bool | None:
        """Whether a namespace is stored through a codec. None if nothing has used it."""
        row = await self._database.one(
            "SELECT has_codec FROM stepstore._namespace WHERE name = :name", {"name": namespace}
        )
        return row["has_codec"] if row else None

    async def hides_content(self, namespace: str) -> bool:
        return bool(
            await self._database.fetch(
                "SELECT FROM stepstore._namespace WHERE name = :name AND (has_codec OR restricts_copy)",
                {"name": namespace},
            )
        )

    async def open(self, namespace: str, name: str, *, in_temporal: bool = True) -> Scope:
        """The scope to write to, which is created if need be."""
        sealed = (await self.admit(namespace, in_temporal=in_temporal))["has_codec"]
        if scope := self._by_name.get((namespace, name, in_temporal, sealed)):
            return scope
        key = secrets.token_bytes(32)
        cleaned = sql_safe(name)
        params = {
            "id": secrets.randbits(63),
            "digest": name_digest(namespace, name),
            "key_sealed": sealed,
            "key": await self._converters.seal(namespace, name, key) if sealed else key,
            "namespace": namespace,
            "name": cleaned,
            "exact_name": None if cleaned == name else to_bytes(name),
        }
        # The statement sees no row if another writer creates it while the statement runs.
        row = await self._database.one(_OPEN, params) or await self._database.one(_OPEN, params)
        if row is None:
            raise VanishedError("A scope was removed while it was being opened.")
        scope = await self.from_row(row)
        if sealed and not row["key_sealed"]:
            await self.seal_key(scope)
        self._by_name[namespace, name, in_temporal, sealed] = scope
        return scope

    async def from_row(self, row: Row) -> Scope:
        if scope := self._by_id.get(row["scope"]):
            return scope
        namespace, name, key = row["namespace"], exact_name(row), row["key"]
        if row["key_sealed"]:
            key = await self._converters.unseal(namespace, name, key)
        scope = self._by_id[row["scope"]] = Scope(row["scope"], namespace, name, key)
        return scope

    async def seal_key(self, scope: Scope) -> None:
        await self._database.fetch(
            "UPDATE stepstore._scope SET key = :key, key_sealed = true WHERE id = :id",
            {
                "id": scope.id,
                "key": await self._converters.seal(scope.namespace, scope.name, scope.key),
            },
        )

    def forget(self) -> None:
        self._by_name.clear()
