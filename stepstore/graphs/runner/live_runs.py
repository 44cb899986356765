"""Keeps the live loops of a worker's runs from one workflow task to the next."""

import asyncio
from collections.abc import Collection
from uuid import UUID
from weakref import WeakValueDictionary

from stepstore.graphs.runner.live_run import LiveRun


class LiveRuns:
    seconds_kept = 5.0
    """How long after its workflow has left a run stays, in case that continues as new here."""

    def __init__(self) -> None:
        self._runs: dict[UUID, LiveRun] = {}
        self._timers: dict[UUID, asyncio.TimerHandle] = {}
        self._locks: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()
        self._closing: set[asyncio.Task[None]] = set()

    def lock(self, id: UUID) -> asyncio.Lock:
        """The activity of a workflow task that has timed out may still be running."""
        return self._locks.setdefault(id, asyncio.Lock())

    def take(self, id: UUID) -> LiveRun | None:
        """The caller is to `keep` or `drop` it."""
        if timer := self._timers.pop(id, None):
            timer.cancel()
        return self._runs.pop(id, None)

    def keep(self, live: LiveRun) -> None:
        self._runs[live.row.id] = live

    def drop(self, live: LiveRun | None) -> None:
        if live:
            self._closing.add(task := asyncio.create_task(live.close()))
            task.add_done_callback(self._closing.discard)

    def release(self, ids: Collection[UUID]) -> None:
        for id in self._runs.keys() & ids - self._timers.keys():
            self._timers[id] = asyncio.get_running_loop().call_later(
                self.seconds_kept, lambda id: self.drop(self.take(id)), id
            )

    async def close(self) -> None:
        for id in list(self._runs):
            self.drop(self.take(id))
        if self._closing:
            await asyncio.wait(self._closing, timeout=self.seconds_kept)
