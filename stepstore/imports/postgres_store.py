"""Copies the items of an AsyncPostgresStore into `store.memories()`."""

from datetime import timedelta
from functools import partial

from stepstore._util.concurrency import Progress
from stepstore.database import LONG, Database
from stepstore.imports import postgres_store_queries as source_sql
from stepstore.imports.report import ImportReport
from stepstore.memories.records import NewItem
from stepstore.memories.sealing import Sealer
from stepstore.memories.writer import Author, ItemWriter


class ItemImporter:
    def __init__(
        self,
        database: Database,
        sealer: Sealer,
        writer: ItemWriter,
        source: Database,
        namespace: str,
    ) -> None:
        self._database = database
        self._sealer = sealer
        self._writer = writer
        self._source = source.with_timeout(LONG)
        self._namespace = namespace

    async def source_sizes(self) -> list[int]:
        """Those of its tables. Empty if the source has no Store."""
        # A table called `store` may be anything, unless LangGraph's migrations are beside it.
        if await self._source.table_sizes("^store_migrations$"):
            return await self._source.table_sizes("^store(_vectors)?$")
        return []

    async def run(self, report: ImportReport, progress: Progress) -> None:
        """An item keeps its times, its TTL and its embeddings. A newer one here is not replaced."""
        has_vectors = bool(await self._source.table_sizes("^store_vectors$"))
        async for page in source_sql.items(self._source, has_vectors):
            items = [
                NewItem(
                    each.path,
                    each.key,
                    await self._sealer.content(self._namespace, each.json_text, each.vectors),
                    None if each.ttl_minutes is None else timedelta(minutes=each.ttl_minutes),
                    each.created_at,
                    each.updated_at,
                    each.expires_at,
                )
                for each in page
            ]
            write = partial(self._writer.write, self._namespace, items, (), Author())
            await self._database.with_retries(write)
            report.memories += len(items)
            progress(f"{report.memories:,} memories")
