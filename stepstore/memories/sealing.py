"""Passes an item's value and embeddings through the codec, and back."""

import ormsgpack

from stepstore._util.text import from_bytes, to_bytes
from stepstore.database import Database
from stepstore.graph_runs.private import seal, seal_plain, unseal
from stepstore.memories import repository
from stepstore.memories.as_json import copy_for_jsonb
from stepstore.memories.records import Content, StoredContent, Vector
from stepstore.storage_driver.codecs import Converters

CODEC_CONTEXT = "stepstore-memories"
"""The workflow id for a codec that picks its key by context. An item belongs to no one session."""


class Sealer:
    def __init__(self, converters: Converters, copies_beside_codec: bool) -> None:
        """`copies_beside_codec` is the user's `plain_delta=True`."""
        self._converters = converters
        self._copies_beside_codec = copies_beside_codec

    def encodes(self, namespace: str) -> bool:
        return self._converters.codec(namespace) is not None

    def shows_sql(self, namespace: str) -> bool:
        """Whether Postgres gets values and embeddings that it can search."""
        return self._copies_beside_codec or not self.encodes(namespace)

    async def content(self, namespace: str, json_text: str, vectors: list[Vector]) -> Content:
        body = await self._seal(namespace, to_bytes(json_text))
        if self.shows_sql(namespace):
            return Content(body, copy_for_jsonb(json_text), vectors, None)
        # Much of a text can be recovered from its embedding, so that is content too.
        encoded = await self._seal(namespace, ormsgpack.packb(vectors)) if vectors else None
        return Content(body, None, (), encoded)

    async def json_text(self, namespace: str, body: bytes) -> str:
        return from_bytes(await self._unseal(namespace, body))

    async def vectors(self, namespace: str, stored: StoredContent) -> list[Vector]:
        if stored.encoded_vectors is None:
            return list(stored.vectors)
        return list(ormsgpack.unpackb(await self._unseal(namespace, stored.encoded_vectors)))

    async def store_again(self, database: Database, namespace: str, *, encoded: bool) -> int:
        """Rewrite every item with the codec's current key, or without it. Returns how many."""
        count = 0
        async for stored in repository.all_contents(database, namespace):
            text = await self.json_text(namespace, stored.body)
            vectors = await self.vectors(namespace, stored)
            if encoded:
                content = await self.content(namespace, text, vectors)
            else:
                content = Content(seal_plain(to_bytes(text)), copy_for_jsonb(text), vectors, None)
            await repository.replace_content(database, stored, content)
            count += 1
        return count

    async def _seal(self, namespace: str, data: bytes) -> bytes:
        return await seal(self._converters, namespace, CODEC_CONTEXT, data)

    async def _unseal(self, namespace: str, data: bytes) -> bytes:
        return await unseal(self._converters, namespace, CODEC_CONTEXT, data)
