"""Loads from a run's row what is needed to work on it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self
from uuid import UUID, uuid4

from stepstore._util.concurrency import compute
from stepstore.graph_runs import repository
from stepstore.graph_runs.records import RunRow
from stepstore.graphs.call import PrivatePart
from stepstore.graphs.runner.run_writer import CommittedState
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.values import Values
from stepstore.values.plain import unpack_value


@dataclass(frozen=True, slots=True)
class StoredRun:
    row: RunRow
    _storage: GraphStorage
    _request: bytes
    _state: bytes | None

    @classmethod
    async def load(cls, storage: GraphStorage, id: UUID) -> Self | None:
        found = await storage.query(repository.get_with_private, id)
        return cls(found[0], storage, found[1], found[2]) if found else None

    @classmethod
    async def take_over(cls, storage: GraphStorage, id: UUID, at: datetime) -> Self | None:
        """For an activity that started `at` that time. None if a later one has the run."""
        found = await storage.query(repository.take_over, id, uuid4(), at)
        return cls(found[0], storage, found[1], found[2]) if found else None

    async def call(self, values: Values) -> PrivatePart:
        return PrivatePart.unpack(values, await self._unsealed(self._request))

    async def state(self) -> CommittedState | None:
        return CommittedState.unpack(await self._unsealed(self._state)) if self._state else None

    async def input(self, values: Values) -> Any:
        assert self.row.input
        content = await self._storage.patiently(self._storage.reader.read, self.row.input)
        input = await compute(len(content), values.load, unpack_value(content))
        await self._storage.make_way(len(content))
        return input

    async def _unsealed(self, stored: bytes) -> bytes:
        return await self._storage.unseal(self.row.namespace, self.row.thread, stored)
