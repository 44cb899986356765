"""Finds items by filter and by meaning.

Postgres searches plain copies. Where a codec leaves it none, this process decodes the items under
the prefix, and comes to the same result.
"""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from cachetools import TTLCache

from stepstore._util.concurrency import chunks
from stepstore._util.text import first_line
from stepstore.database import Database
from stepstore.errors import ConfigurationError, StepstoreError, UnavailableError
from stepstore.memories import queries
from stepstore.memories.embedding import cosine
from stepstore.memories.queries import Search
from stepstore.memories.records import StoredItem
from stepstore.memories.sealing import Sealer

_PAGE = 100


class Searcher:
    def __init__(self, database: Database, sealer: Sealer) -> None:
        self._database = database
        self._sealer = sealer
        self._pgvector: str | None = None
        self._has_hnsw: TTLCache[int, bool] = TTLCache(1, ttl=60)

    async def find(self, search: Search) -> list[StoredItem]:
        """The nearest first or, without a vector, the newest."""
        has_copies, found = self._sealer.shows_sql(search.namespace), None
        if search.vector:
            if has_copies:
                found = await self._nearest_in_sql(search)
            return await self._nearest_here(search) if found is None else found
        if has_copies or not search.conditions:
            found = await queries.newest(self._database, search)
        return await self._newest_here(search) if found is None else found

    async def _nearest_in_sql(self, search: Search) -> list[StoredItem] | None:
        """An HNSW index is tried first, if the user has made one. It never makes a page short."""
        pgvector = self._pgvector = self._pgvector or await self._find_pgvector()
        dims, wanted = len(search.vector), search.offset + search.limit
        if (through_hnsw := self._has_hnsw.get(dims)) is None:
            through_hnsw = self._has_hnsw[dims] = await queries.has_hnsw_index(self._database, dims)
        limit = 2 * wanted
        while True:
            near = await queries.nearest(
                self._database, search, pgvector, limit, through_hnsw=through_hnsw
            )
            if near is None:
                return None
            # An item counts by the nearest of its embeddings, and may have any number of them.
            best: dict[object, StoredItem] = {}
            for item in near:
                best.setdefault(item.id, item)
            if len(best) >= wanted or (len(near) < limit and not through_hnsw):
                return list(best.values())[search.offset : wanted]
            through_hnsw, limit = False, 8 * limit

    async def _find_pgvector(self) -> str:
        failure = None
        if not await queries.pgvector_schema(self._database):
            try:
                await queries.create_pgvector(self._database)
            except UnavailableError:
                raise
            except StepstoreError as error:  # Another process may have been faster.
                failure = error.__cause__
        if schema := await queries.pgvector_schema(self._database):
            return schema
        raise ConfigurationError(
            f"A search by meaning needs pgvector in {self._database.label}: "
            f"{first_line(failure or LookupError('it is missing'))}. Install it on the server, and "
            "run `CREATE EXTENSION vector` as a superuser."
        ) from failure

    async def _newest_here(self, search: Search) -> list[StoredItem]:
        found: list[StoredItem] = []
        wanted = search.offset + search.limit
        async with aclosing(self._matches(search)) as pages:
            async for page in pages:
                found += page
                if len(found) >= wanted:
                    break
        return found[search.offset : wanted]

    async def _nearest_here(self, search: Search) -> list[StoredItem]:
        vector = search.vector
        best: list[StoredItem] = []
        async for page in self._matches(search):
            contents = await queries.contents(self._database, [item.id for item in page])
            for item in page:
                stored = contents.get(item.id)
                own = await self._sealer.vectors(search.namespace, stored) if stored else []
                if scores := [cosine(vector, each) for each in own if len(each) == len(vector)]:
                    best.append(replace(item, score=max(scores)))
            best.sort(key=lambda item: item.score or 0.0, reverse=True)
            del best[search.offset + search.limit :]
        return best[search.offset :]

    async def _matches(self, search: Search) -> AsyncGenerator[list[StoredItem], None]:
        """Pages of the items that pass the filter, the newest first."""
        ids = await queries.ids_newest_first(self._database, search.namespace, search.prefix)
        for page in chunks(ids, _PAGE):
            items = await queries.get(self._database, page)
            yield [
                items[id] for id in page if id in items and await self._passes(search, items[id])
            ]

    async def _passes(self, search: Search, item: StoredItem) -> bool:
        if not search.conditions:
            return True
        value = json.loads(await self._sealer.json_text(search.namespace, item.body))
        return all(condition.holds(value) for condition in search.conditions)
