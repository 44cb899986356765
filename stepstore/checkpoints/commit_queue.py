"""The write queues of `store.checkpointer()`, one for each thread that is being written."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from stepstore.checkpoints.invocation import Invocation
from stepstore.checkpoints.records import Change, Writes
from stepstore.checkpoints.write_queue import WriteQueue
from stepstore.errors import TooLargeError
from stepstore.graph_runs.records import AttemptFence
from stepstore.sessions.records import RunRef

Destination = tuple[str, str, RunRef | None, AttemptFence | None]
"""A namespace, a thread, and the workflow run and the attempt that write to it."""

_MOST_IN_A_COMMIT = 64
# A superstep whose nodes wait for nothing takes fewer turns of the event loop than this.
_QUIET_TURNS = 8


@dataclass(slots=True)
class Pending:
    """A serialized change, from when LangGraph queues it until it is written."""

    change: Change
    invocation: Invocation | None = None
    was_queued: bool = False
    """False if the saver was called directly, as by update_state."""
    commit: "asyncio.Task[None] | None" = None
    is_awaited: bool = False
    """Whether LangGraph has got as far as calling the saver with it."""
    error: Exception | None = None


class CommitQueue:
    def __init__(self, write: Callable[[Destination, Sequence[Change]], Awaitable[None]]) -> None:
        self._write = write
        self._queues: WeakValueDictionary[Destination, WriteQueue[Pending]] = WeakValueDictionary()

    def add(self, destination: Destination, pending: Pending) -> "asyncio.Task[None]":
        if (queue := self._queues.get(destination)) is None:
            queue = self._queues[destination] = WriteQueue(
                partial(self._commit, destination),
                partial(self._until_quiet, destination),
                _MOST_IN_A_COMMIT,
            )
        pending.commit = queue.add(pending)
        return pending.commit

    async def write(self, destination: Destination, pending: Pending) -> None:
        pending.is_awaited = True
        await asyncio.shield(pending.commit or self.add(destination, pending))
        if pending.error:
            raise pending.error

    async def _until_quiet(self, destination: Destination) -> None:
        group, quiet = self._queues[destination].open_group, 0
        while quiet < _QUIET_TURNS:
            count = len(group)
            await asyncio.sleep(0)
            quiet = quiet + 1 if count == len(group) else 0

    async def _commit(self, destination: Destination, group: list[Pending]) -> None:
        # A checkpoint that follows a lost write would lack that write's values. So once an
        # invocation has lost one, only the changes that LangGraph still asks for are written.
        for each in group:
            if each.invocation and each.invocation.lost_a_write and not each.is_awaited:
                each.commit = None
        group = [each for each in group if each.commit]
        # A checkpoint, then the writes that follow it, then its child.
        group.sort(key=lambda each: (each.change.address.id, isinstance(each.change, Writes)))
        try:
            if group:
                await self._write(destination, [each.change for each in group])
        except Exception as error:
            if isinstance(error, TooLargeError) and len(group) > 1:
                for each in group:  # The steps before the large one are not at fault.
                    await self._commit(destination, [each])
                return
            for each in group:
                each.error = error
                if each.invocation:
                    each.invocation.lost_a_write = True
