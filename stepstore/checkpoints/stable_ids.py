"""Ids that come out the same when a workflow is replayed."""

from random import Random
from uuid import UUID

from temporalio import workflow

from stepstore.checkpoints.id_order import IdOrder
from stepstore.checkpoints.records import ticks_at


class StableIds:
    def __init__(self) -> None:
        self._streams: dict[str, Random] = {}
        self.order = IdOrder()
        self.replayed: set[str] = set()
        """The checkpoint ids that were drawn in a replay. Their time may differ from the first."""

    def random_id(self) -> UUID:
        return UUID(int=self._bits("messages", 128), version=4)

    def checkpoint_id(self) -> UUID:
        drawn = self.order.next_id(ticks_at(workflow.now()), self._bits("checkpoints", 62))
        if workflow.unsafe.is_replaying():
            self.replayed.add(str(drawn))
        return drawn

    def _bits(self, purpose: str, count: int) -> int:
        # Named streams leave the workflow's own random numbers, and each other, undisturbed.
        if purpose not in self._streams:
            self._streams[purpose] = workflow.new_random(f"stepstore {purpose}")
        return self._streams[purpose].getrandbits(count)
