"""`store.memories()`: the LangGraph Store that graphs and the API are given."""

import asyncio
import copy
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Self, TypeVar

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.runtime import get_runtime
from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
)
from temporalio import workflow

from stepstore.checkpoints.outside import wait_from_thread
from stepstore.database import Database
from stepstore.errors import ConfigurationError, TooLargeError
from stepstore.memories import checks, queries, repository
from stepstore.memories.as_json import json_text
from stepstore.memories.embedding import Embedder
from stepstore.memories.filters import conditions_of
from stepstore.memories.queries import Search
from stepstore.memories.records import NewItem, StoredItem, item_id
from stepstore.memories.sealing import Sealer
from stepstore.memories.search import Searcher
from stepstore.memories.writer import Author, ItemWriter
from stepstore.sessions.labels import as_label
from stepstore.storage_driver.handoff import seconds_left

T = TypeVar("T")


class Memories(BaseStore):
    """A LangGraph Store. Get it from `store.memories()`."""

    supports_ttl = True

    def __init__(
        self,
        database: Database,
        sealer: Sealer,
        writer: ItemWriter,
        namespace: Callable[[], str],
        loop: Callable[[], asyncio.AbstractEventLoop | None],
        max_size: int,
        index: IndexConfig | None,
        ttl: TTLConfig | None,
    ) -> None:
        checks.check_ttl_config(ttl or {})
        self.index_config = index
        self.ttl_config = ttl
        self._database = database
        self._sealer = sealer
        self._writer = writer
        self._searcher = Searcher(database, sealer)
        self._embedder = Embedder(index) if index else None
        self._namespace = namespace
        self._loop = loop
        self._max_size = max_size
        self._user: str | None = None

    def as_user(self, identity: object) -> Self:
        """The same Store, whose writes `erase --label user_id=IDENTITY` covers.

        It limits nothing that can be read or written. An `identity` that cannot be a label, such as
        None, is passed over.
        """
        other = copy.copy(self)
        other._user = as_label(identity)
        return other

    async def sweep(self) -> int:
        """Delete the expired items, which no read returns anyway. Returns how many."""
        return await self._retrying(partial(repository.sweep, self._database, self._namespace()))

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        _refuse_in_workflow()
        call = self.abatch(list(ops))
        try:
            return wait_from_thread(call, self._loop())
        except ConfigurationError:
            call.close()
            raise

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """As in LangGraph's own Stores, the reads of a batch do not see its writes."""
        _refuse_in_workflow()
        ops, namespace = list(map(checks.checked_op, ops)), self._namespace()
        gets = iter(await self._get(namespace, [op for op in ops if isinstance(op, GetOp)]))
        results: list[Result] = []
        for op in ops:
            if isinstance(op, GetOp):
                results.append(next(gets))
            elif isinstance(op, SearchOp):
                results.append(await self._search(namespace, op))
            elif isinstance(op, ListNamespacesOp):
                results.append(await self._list(namespace, op))
            else:
                results.append(None)
        if puts := {(op.namespace, op.key): op for op in ops if isinstance(op, PutOp)}:
            await self._put(namespace, list(puts.values()))
        return results

    async def _get(self, namespace: str, ops: Sequence[GetOp]) -> list[Item | None]:
        if not ops:
            return []
        ids = [item_id(namespace, op.namespace, op.key) for op in ops]
        stored = await self._retrying(partial(queries.get, self._database, ids))
        found = [stored.get(id) for id in ids]
        await self._refresh(
            each for each, op in zip(found, ops, strict=True) if each and op.refresh_ttl
        )
        return [Item(**await self._fields(namespace, each)) if each else None for each in found]

    async def _search(self, namespace: str, op: SearchOp) -> list[SearchItem]:
        conditions = (
            conditions_of(json.loads(json_text(op.filter, "A filter"))) if op.filter else []
        )
        vector = await self._embedder.of_query(op.query) if self._embedder and op.query else ()
        search = Search(namespace, op.namespace_prefix, conditions, vector, op.limit, op.offset)
        found = await self._retrying(partial(self._searcher.find, search))
        await self._refresh(found if op.refresh_ttl else ())
        return [
            SearchItem(**await self._fields(namespace, each), score=each.score) for each in found
        ]

    async def _list(self, namespace: str, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        patterns = op.match_conditions or ()
        prefixes = [tuple(each.path) for each in patterns if each.match_type == "prefix"]
        suffixes = [tuple(each.path) for each in patterns if each.match_type == "suffix"]
        paths = partial(queries.paths, self._database, namespace, prefixes, suffixes)
        return await self._retrying(partial(paths, op.max_depth, op.limit, op.offset))

    async def _put(self, namespace: str, ops: Sequence[PutOp]) -> None:
        deleted = [item_id(namespace, op.namespace, op.key) for op in ops if op.value is None]
        values = [(op, self._json_of(op)) for op in ops if op.value is not None]
        to_embed: list[list[str]] = [[] for _ in values]
        vectors = {}
        if embedder := self._embedder:
            to_embed = [embedder.texts(json.loads(text), op.index) for op, text in values]
            vectors = await embedder.of_texts([text for texts in to_embed for text in texts])
        items = []
        for (op, value), texts in zip(values, to_embed, strict=True):
            content = await self._sealer.content(
                namespace, value, [vectors[text] for text in texts]
            )
            ttl = None if op.ttl is None else timedelta(minutes=op.ttl)
            items.append(NewItem(op.namespace, op.key, content, ttl))
        await self._retrying(partial(self._writer.write, namespace, items, deleted, self._author()))

    def _author(self) -> Author:
        config = var_child_runnable_config.get() or {}
        runtime = get_runtime() if "configurable" in config else None
        started = (
            runtime and runtime.execution_info and runtime.execution_info.node_first_attempt_time
        )
        return Author(self._user, config, datetime.fromtimestamp(started, UTC) if started else None)

    def _json_of(self, op: PutOp) -> str:
        text = json_text(op.value, "An item's value")
        if len(text) > self._max_size:
            raise TooLargeError(
                f"An item's value has {len(text):,} characters of JSON, and `max_payload_size` is "
                f"{self._max_size:,}."
            )
        return text

    async def _fields(self, namespace: str, stored: StoredItem) -> dict[str, Any]:
        return {
            "namespace": tuple(stored.path),
            "key": stored.key,
            "value": json.loads(await self._sealer.json_text(namespace, stored.body)),
            "created_at": stored.created_at,
            "updated_at": stored.updated_at,
        }

    async def _refresh(self, items: Iterable[StoredItem]) -> None:
        if ids := [item.id for item in items if item.has_ttl]:
            await self._retrying(partial(repository.refresh, self._database, ids))

    async def _retrying(self, work: Callable[[], Awaitable[T]]) -> T:
        return await self._database.with_retries(work, seconds_left())


def _refuse_in_workflow() -> None:
    if workflow.in_workflow():
        raise ConfigurationError(
            "store.memories() does I/O, which a workflow may not. Use it in a node that runs as an "
            "activity."
        )
