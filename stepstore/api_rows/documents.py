"""Passes the rows' JSON through the codec, and makes the terms by which SQL filters it."""

import hmac
import json
import secrets
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any
from uuid import UUID

from stepstore.api_rows import repository
from stepstore.api_rows.records import Terms
from stepstore.database import Database
from stepstore.graph_runs import private
from stepstore.sessions.namespaces import Namespaces
from stepstore.storage_driver.codecs import Converters

_WITHOUT_THREAD = "stepstore-api"
"""The serialization context of what belongs to no thread."""


class Documents:
    """Those of one namespace. `open` comes first."""

    created_at: datetime
    """When the API first used the namespace."""

    def __init__(
        self, database: Database, converters: Converters, rules: Namespaces, namespace: str
    ) -> None:
        self._database = database
        self._converters = converters
        self._rules = rules
        self._namespace = namespace
        self._key = b""

    async def open(self) -> None:
        new = await self.seal(None, secrets.token_bytes(32))
        self.created_at, stored = await repository.open_key(self._database, self._namespace, new)
        self._key = await self.unseal(None, stored)

    async def seal(self, thread: UUID | None, data: bytes) -> bytes:
        await self._rules.admit(self._namespace, in_temporal=False)
        return await private.seal(self._converters, self._namespace, _context(thread), data)

    async def unseal(self, thread: UUID | None, stored: bytes) -> bytes:
        return await private.unseal(self._converters, self._namespace, _context(thread), stored)

    async def dump(self, thread: UUID | None, document: Mapping[str, Any]) -> bytes:
        return await self.seal(thread, json.dumps(document, default=str).encode())

    async def load(self, thread: UUID | None, stored: bytes) -> dict[str, Any]:
        document: dict[str, Any] = json.loads(await self.unseal(thread, stored))
        return document

    def terms_of(self, metadata: Mapping[str, Any]) -> Terms:
        """All that a filter may ask of it."""
        return list({*self.containing(metadata), *self.equal_to(metadata)})

    def containing(self, wanted: Mapping[str, Any]) -> Terms:
        """The terms of any metadata that has at least these keys, items and values."""
        return [self._term(part) for key, item in wanted.items() for part in _parts([key], item)]

    def equal_to(self, wanted: Mapping[str, Any]) -> Terms:
        """The terms of any metadata that has exactly these values under these keys."""
        return [
            self._term([[key], "=", item] if _is_container(item) else next(_parts([key], item)))
            for key, item in wanted.items()
        ]

    def _term(self, part: list[Any]) -> str:
        text = json.dumps(part, sort_keys=True, default=str)
        return hmac.digest(self._key, text.encode(), "sha256")[:12].hex()


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def _parts(path: list[Any], value: Any) -> Iterator[list[Any]]:
    """Each container and each plain value, with its path. All of a list's items have one path."""
    if isinstance(value, Mapping):
        yield [path, {}]
        for key, item in value.items():
            yield from _parts([*path, key], item)
    elif _is_container(value):
        yield [path, []]
        for item in value:
            yield from _parts([*path, 0], item)
    else:
        yield [path, int(value) if isinstance(value, float) and value.is_integer() else value]


def _context(thread: UUID | None) -> str:
    return str(thread or _WITHOUT_THREAD)


async def store_again(
    database: Database, converters: Converters, namespace: str, *, encoded: bool
) -> None:
    """All of a namespace's, with the codec's current key or without the codec."""
    async for old in repository.stored_documents(database, namespace):
        new = await private.seal_again(
            converters, namespace, _context(old.thread), old.data, encoded=encoded
        )
        await repository.replace_document(database, namespace, old, new)
