"""Finds the id under which a checkpoint was stored, where a replay has given it another.

A checkpoint's id starts with the workflow's time. If a local activity outlasts a workflow task, as
in an outage of Postgres, Temporal's SDK replays that task and the next as one, at the later time.
The rest of the id is drawn from the workflow's seed, and stays the same.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from stepstore.checkpoints import repository
from stepstore.checkpoints.records import Address, Change, Fence, Put, Query
from stepstore.database import Database


@dataclass(frozen=True, slots=True)
class StoredIds:
    """For one operation. It asks the store only about the ids that were drawn in a replay."""

    database: Database
    namespace: str
    fence: Fence
    replayed: Collection[str]

    async def in_query(self, query: Query) -> Query:
        if query.thread is None or query.id is None:
            return query
        address = await self._stored(Address(query.thread, query.ns or "", query.id))
        return replace(query, id=address.id)

    async def in_change(self, change: Change) -> Change:
        if isinstance(change, Put):
            if change.parent_id not in self.replayed:
                return change
            parent = await self._stored(replace(change.address, id=change.parent_id or ""))
            return replace(change, parent_id=parent.id)
        if (address := await self._stored(change.address)) == change.address:
            return change
        return replace(change, address=address, continues=lambda: address.id)

    async def _stored(self, address: Address) -> Address:
        if address.id not in self.replayed:
            return address
        found = await repository.id_before_replay(
            self.database, self.namespace, address, self.fence
        )
        return replace(address, id=found or address.id)
