"""Finds items by filter and by meaning.

Postgres searches plain copies. Where a codec leaves it none, this process decodes the items under
the prefix, and comes to the same result.
"""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from stepstore._util.concurrency import chunks
from stepstore._util.text import first_line
from stepstore.database import Database
from stepstore.errors import ConfigurationError, StepstoreError, UnavailableError
from stepstore.memories import queries
from stepstore.memories.embedding import cosine
from stepstore.memories.filters import Condition
from stepstore.memories.records import Path, StoredItem, Vector
from stepstore.memories.sealing import Sealer

_PAGE = 100


@dataclass(frozen=True, slots=True)
class Search:
    namespace: str
    prefix: Path
    conditions: Sequence[Condition]
    vector: Vector | None
    limit: int
    offset: int


class Searcher:
    def __init__(self, database: Database, sealer: Sealer) -> None:
        self._database = database
        self._sealer = sealer
        self._pgvector: str | None = None

    async def find(self, search: Search) -> list[StoredItem]:
        """The nearest first or, without a vector, the newest."""
        sql_can_judge = self._sealer.shows_sql(search.namespace)
        found = None
        if search.vector is not None:
            if sql_can_judge:
                found = await self._nearest_in_sql(search, search.vector)
            return await self._nearest_here(search, search.vector) if found is None else found
        if sql_can_judge or not search.conditions:
            found = await queries.newest(
                self._database,
                search.namespace,
                search.prefix,
                search.conditions,
                search.limit,
                search.offset,
            )
        return await self._newest_here(search) if found is None else found

    async def _nearest_in_sql(self, search: Search, vector: Vector) -> list[StoredItem] | None:
        pgvector = self._pgvector = self._pgvector or await self._find_pgvector()
        wanted = search.offset + search.limit
        limit = 2 * wanted
        # An item counts by the nearest of its embeddings, and may have any number of them.
        while True:
            near = await queries.nearest(
                self._database,
                pgvector,
                search.namespace,
                search.prefix,
                search.conditions,
                vector,
                limit,
            )
            if near is None:
                return None
            best: dict[object, StoredItem] = {}
            for item in near:
                best.setdefault(item.id, item)
            if len(best) >= wanted or len(near) < limit:
                return list(best.values())[search.offset : wanted]
            limit *= 8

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

    async def _nearest_here(self, search: Search, vector: Vector) -> list[StoredItem]:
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
