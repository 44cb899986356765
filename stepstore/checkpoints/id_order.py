"""Keeps a thread's checkpoint ids in the order of their making, whatever the clocks say.

LangGraph's ids start with the time, and the greatest is the head of its thread.
"""

from uuid import UUID

from stepstore.checkpoints.records import checkpoint_uuid, ticks_of


class IdOrder:
    def __init__(self) -> None:
        self._last_ticks = 0

    def follow(self, checkpoint_id: str | None) -> None:
        """Sort later ids after this one, even if the clock that made it ran ahead."""
        self._last_ticks = max(self._last_ticks, ticks_of(checkpoint_id) or 0)

    def next_id(self, ticks: int, random_bits: int) -> UUID:
        self._last_ticks = max(self._last_ticks + 1, ticks)
        return checkpoint_uuid(self._last_ticks, random_bits)

    def in_order(self, new_id: str) -> str:
        return str(self.next_id(ticks_of(new_id) or 0, UUID(new_id).int))
