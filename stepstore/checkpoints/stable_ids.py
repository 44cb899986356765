"""Ids that come out the same when a workflow is replayed."""

from random import Random
from uuid import UUID

from temporalio import workflow

from stepstore.checkpoints.records import checkpoint_uuid, ticks_at, ticks_of


class StableIds:
    def __init__(self) -> None:
        self._streams: dict[str, Random] = {}
        self._last_ticks = 0

    def random_id(self) -> UUID:
        return UUID(int=self._bits("messages", 128), version=4)

    def checkpoint_id(self) -> UUID:
        self._last_ticks = max(self._last_ticks + 1, ticks_at(workflow.now()))
        return checkpoint_uuid(self._last_ticks, self._bits("checkpoints", 62))

    def follow(self, checkpoint_id: str) -> None:
        """Sort later ids after this one, even if the clock that made it ran ahead."""
        self._last_ticks = max(self._last_ticks, ticks_of(checkpoint_id) or 0)

    def _bits(self, purpose: str, count: int) -> int:
        # Named streams leave the workflow's own random numbers, and each other, undisturbed.
        if purpose not in self._streams:
            self._streams[purpose] = workflow.new_random(f"stepstore {purpose}")
        return self._streams[purpose].getrandbits(count)
