"""Namespaces, and the scopes in them that own blobs."""

import hmac
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from uuid import UUID

from cachetools import LRUCache, TTLCache

from stepstore.database import Connection, Database, Row
from stepstore.errors import VanishedError
from stepstore.storage_driver.sealing import Converters, missing_codec
from stepstore.text import from_bytes, name_digest, sql_safe, to_bytes

SCOPE_COLUMNS = "s.id AS scope, s.namespace, s.name, s.exact_name, s.key, s.key_sealed"

_ADMIT = """
INSERT INTO stepstore._namespace AS n (name, in_temporal, has_codec, restricts_copy, identities)
VALUES (:name, :in_temporal, false, false, :identities)
ON CONFLICT (name) DO UPDATE SET in_temporal = n.in_temporal OR excluded.in_temporal,
    identities = ARRAY(SELECT DISTINCT unnest(n.identities || excluded.identities))
RETURNING has_codec, restricts_copy
"""
_HAS_CODEC = """
SELECT has_codec FROM stepstore._namespace WHERE name = :name AND (has_codec OR EXISTS (
    SELECT FROM stepstore._scope s WHERE namespace = :name
        AND EXISTS (SELECT FROM stepstore._blob WHERE scope = s.id OFFSET 0)))
"""
_SEAL_KEY = """
UPDATE stepstore._scope s SET key = :key, key_sealed = true
WHERE id = :id AND (SELECT has_codec FROM stepstore._namespace WHERE name = s.namespace)
"""
_REFERENCES = """
SELECT format('%I', t.relname) AS table_name, format('%I', a.attname) AS column_name
FROM pg_constraint c JOIN pg_class t ON t.oid = c.conrelid
JOIN pg_attribute a ON (a.attrelid, a.attnum) = (c.conrelid, c.conkey[1])
WHERE c.contype = 'f' AND c.confrelid = CAST('stepstore._scope' AS regclass)
UNION ALL SELECT '_object', 'scope'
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
        self.restricts_copy = restricts_copy
        self._namespaces: TTLCache[tuple[str, bool], Row] = TTLCache(1000, ttl=30)
        self._by_name: LRUCache[tuple[str, str, bool, bool], Scope] = LRUCache(10_000)
        self._by_id: LRUCache[int, Scope] = LRUCache(10_000)
        self._unrecorded_identities: dict[str, set[str]] = defaultdict(set)
        self._written_in_temporal: set[str] = set()

    async def admit(self, namespace: str, *, in_temporal: bool) -> Row:
        """Note that this process writes to a namespace, and refuse if it lacks the codec."""
        if in_temporal:
            self._written_in_temporal.add(namespace)
        row = self._namespaces.get((namespace, in_temporal))
        if row is None:
            row = await self._note_writer(namespace, in_temporal)
        if row["has_codec"] and not self._converters.codec(namespace):
            # A refusal is not remembered, so that lifting the rule takes effect at once.
            self.forget_rules(namespace)
            raise missing_codec(namespace)
        return row

    async def add_identity(self, namespace: str, identity: str) -> None:
        """Say which Temporal namespace this process's writes under that name belong to."""
        self._unrecorded_identities[namespace].add(identity)
        self.forget_rules(namespace)
        if namespace in self._written_in_temporal:
            await self._note_writer(namespace, True)

    async def _note_writer(self, namespace: str, in_temporal: bool) -> Row:
        unrecorded = self._unrecorded_identities[namespace]
        identities = list(unrecorded) if in_temporal else []
        params = {"name": namespace, "in_temporal": in_temporal, "identities": identities}
        row = self._namespaces[namespace, in_temporal] = await self._database.one(_ADMIT, params)
        # Each is recorded once, so that a process which outlives its cluster cannot undo `--adopt`.
        unrecorded.difference_update(identities)
        return row

    def note_encoded(self, namespace: str) -> None:
        """This process has stored encoded content, so what it read before may be out of date."""
        cached = (self._namespaces.get((namespace, in_temporal)) for in_temporal in (False, True))
        if any(row and not row["has_codec"] for row in cached):
            self.forget_rules(namespace)

    def forget_rules(self, namespace: str) -> None:
        for in_temporal in (False, True):
            self._namespaces.pop((namespace, in_temporal), None)

    async def has_codec(self, namespace: str) -> bool | None:
        """Whether a namespace is stored through a codec. None if it has stored nothing."""
        row = await self._database.one(_HAS_CODEC, {"name": namespace})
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
        needs_codec = (await self.admit(namespace, in_temporal=in_temporal))["has_codec"]
        if scope := self._by_name.get((namespace, name, in_temporal, needs_codec)):
            return scope
        sealed = self._converters.codec(namespace) is not None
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
        # A process with a codec opened this scope, and went on to store nothing.
        if row["key_sealed"] and not sealed and await self.replace_unused_key(row["scope"]):
            return await self.open(namespace, name, in_temporal=in_temporal)
        scope = await self.from_row(row)
        if needs_codec and not row["key_sealed"]:
            await self.seal_key(scope)
        self._by_name[namespace, name, in_temporal, needs_codec] = scope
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
        key = await self._converters.seal(scope.namespace, scope.name, scope.key)
        await self._database.fetch(_SEAL_KEY, {"id": scope.id, "key": key})

    async def unseal_key(self, scope: Scope) -> None:
        await self._database.fetch(
            "UPDATE stepstore._scope SET key = :key, key_sealed = false WHERE id = :id",
            {"id": scope.id, "key": scope.key},
        )

    async def replace_unused_key(self, scope_id: int) -> bool:
        """Give a scope a new, plain key. False if it has blobs or its namespace needs a codec."""
        return await self._database.transact(partial(_replace_unused_key, scope_id))

    def forget(self) -> None:
        self._by_name.clear()


async def _replace_unused_key(old: int, connection: Connection) -> bool:
    # The scope gets a new id too. A writer that still has the old key then fails a foreign key and
    # opens the scope afresh, while one that came before this lock has left a blob.
    params = {"old": old, "new": secrets.randbits(63), "key": secrets.token_bytes(32)}
    await connection.fetch("SELECT FROM stepstore._scope WHERE id = :old FOR UPDATE", params)
    if await connection.fetch(
        "SELECT FROM stepstore._scope s JOIN stepstore._namespace n ON n.name = s.namespace WHERE "
        "s.id = :old AND (n.has_codec OR EXISTS (SELECT FROM stepstore._blob WHERE scope = s.id))",
        params,
    ):
        return False
    # One statement changes every table, and a row only once, so the foreign keys hold at its end.
    columns: dict[str, list[str]] = {}
    for table, column in await connection.fetch(_REFERENCES):
        columns.setdefault(table, []).append(column)
    moves = ", ".join(
        f"moved_{number} AS (UPDATE stepstore.{table} SET "
        + ", ".join(f"{c} = CASE WHEN {c} = :old THEN :new ELSE {c} END" for c in names)
        + f" WHERE :old IN ({', '.join(names)}))"
        for number, (table, names) in enumerate(columns.items())
    )
    await connection.fetch(
        f"WITH {moves} UPDATE stepstore._scope SET id = :new, key = :key, key_sealed = false "
        "WHERE id = :old",
        params,
    )
    return True
