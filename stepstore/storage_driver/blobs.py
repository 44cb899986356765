"""The blob store: its parts wired together, and its patience with faults."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar
from uuid import UUID

from cachetools import LRUCache

from stepstore.database import Database
from stepstore.errors import UnavailableError, VanishedError
from stepstore.metrics import Metrics
from stepstore.storage_driver.batch import BlobBatch
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.cache import BlobCache
from stepstore.storage_driver.objects import Objects
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.scopes import Scope, Scopes
from stepstore.storage_driver.sealing import Converters
from stepstore.text import name_digest

T = TypeVar("T")
logger = logging.getLogger("stepstore")

PATIENCE = 60.0
"""Seconds to keep trying when the caller's own deadline is unknown."""
_QUICK_RESTARTS = 3


class Blobs:
    def __init__(
        self,
        database: Database,
        objects: Objects,
        converters: Converters,
        *,
        s3_threshold: int,
        max_payload_size: int,
        cache_size: int,
        restricts_copy: bool,
    ) -> None:
        self.database = database
        self.objects = objects
        self.converters = converters
        self.max_payload_size = max_payload_size
        self.metrics = Metrics()
        self.cache = BlobCache(cache_size)
        self.scopes = Scopes(database, converters, restricts_copy)
        self.bodies = Bodies(database, objects, converters, s3_threshold)
        self.reader = BlobReader(database, self.scopes, self.bodies, self.cache, self.metrics)
        self.searched: LRUCache[int, int] = LRUCache(10_000)
        """The largest size for which a base was sought in Postgres, by scope."""
        self.generation = 0
        """Counts how often the caches turned out stale, so that those built on them can follow."""
        self._sessions: LRUCache[tuple[str, str], str | int] = LRUCache(10_000)

    def batch(self) -> BlobBatch:
        return BlobBatch(self)

    async def put(self, namespace: str, scope_name: str, content: bytes) -> UUID:
        batch = self.batch()
        blob_id = await batch.add(await self.scopes.open(namespace, scope_name), content)
        await batch.commit()
        return blob_id

    def hint(self, namespace: str, workflow_id: str, session: str | Scope) -> None:
        """Say which session a workflow serves, so that it can lean on that one's earlier blobs."""
        self._sessions[namespace, workflow_id] = session if isinstance(session, str) else session.id

    async def related_scopes(self, scope: Scope) -> list[int]:
        """The session's scope, if it is known and another, and then the scope itself."""
        session = self._sessions.get((scope.namespace, scope.name), scope.id)
        if isinstance(session, str):
            # Looked up and not opened: a hint must not bring back the id of an erased session.
            row = await self.database.one(
                "SELECT id FROM stepstore._scope WHERE digest = :digest",
                {"digest": name_digest(scope.namespace, session)},
            )
            session = int(row["id"]) if row else scope.id
            self._sessions[scope.namespace, scope.name] = session
        return list(dict.fromkeys([session, scope.id]))

    async def persist(self, work: Callable[[], Awaitable[T]], seconds: float = PATIENCE) -> T:
        """Repeat `work` through outages for about `seconds`. It must be safe to repeat."""
        deadline = time.monotonic() + seconds
        pause = 0.05
        restarts = 0
        while True:
            try:
                return await work()
            except UnavailableError as error:
                if isinstance(error, VanishedError):
                    self.forget()
                    if (restarts := restarts + 1) <= _QUICK_RESTARTS:
                        continue
                if time.monotonic() + pause > deadline:
                    raise
                if pause == 0.05:
                    logger.warning("%s Trying again for up to %.0f s.", error, seconds)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 1.0)

    def forget(self) -> None:
        self.cache.clear()
        self.scopes.forget()
        self.searched.clear()
        self.generation += 1
