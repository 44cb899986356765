"""Lets a thread's changes share a commit, and so its round trip and its wait for the disk."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from stepstore.checkpoints.records import Put, Ticket, Writes
from stepstore.errors import TooLargeError
from stepstore.graph_runs.records import AttemptFence
from stepstore.sessions.records import RunRef
from stepstore.upstream.saver_hooks import GraphRun

Change = Put | Writes
Destination = tuple[str, str, RunRef | None, AttemptFence | None]
"""A namespace, a thread, and the workflow run and the attempt that write to it."""

_MOST_IN_A_COMMIT = 64
# A superstep whose nodes wait for nothing takes fewer turns of the event loop than this.
_QUIET_TURNS = 8


@dataclass
class _Group:
    changes: list[tuple[Change, Ticket]] = field(default_factory=list)
    open: bool = True
    task: "asyncio.Task[None]" = field(init=False)


class CommitQueue:
    def __init__(self, write: Callable[[Destination, Sequence[Change]], Awaitable[None]]) -> None:
        self._write = write
        self._groups: dict[Destination, _Group] = {}

    def add(self, destination: Destination, change: Change, run: GraphRun | None = None) -> Ticket:
        """With a `run`, LangGraph has only queued the change, and will ask for it later."""
        group = previous = self._groups.get(destination)
        if group is None or not group.open or len(group.changes) == _MOST_IN_A_COMMIT:
            group = self._groups[destination] = _Group()
            group.task = asyncio.create_task(self._commit(destination, group, previous))
        change.ticket = Ticket(group.task, run)
        group.changes.append((change, change.ticket))
        return change.ticket

    async def write(self, destination: Destination, change: Change) -> None:
        ticket = change.ticket or self.add(destination, change)
        ticket.is_awaited = True
        await asyncio.shield(ticket.commit)
        if ticket.error:
            raise ticket.error

    async def _commit(
        self, destination: Destination, group: _Group, previous: _Group | None
    ) -> None:
        try:
            if previous:
                await asyncio.wait([previous.task])
                previous = None  # Or each group would keep all those before it alive.
            quiet = 0
            while quiet < _QUIET_TURNS:
                count = len(group.changes)
                await asyncio.sleep(0)
                quiet = quiet + 1 if count == len(group.changes) else 0
            group.open = False
            # A checkpoint, then the writes that follow it, then its child.
            group.changes.sort(key=lambda each: (each[0].address.id, isinstance(each[0], Writes)))
            await self._try(destination, group.changes)
        finally:
            if self._groups.get(destination) is group:
                del self._groups[destination]

    async def _try(self, destination: Destination, changes: list[tuple[Change, Ticket]]) -> None:
        # A checkpoint that follows a lost write would lack that write's values. So once a run has
        # lost one, only the changes that LangGraph still asks for are written.
        for change, ticket in changes:
            if ticket.run and ticket.run.lost_a_write and not ticket.is_awaited:
                change.ticket = None
        changes = [(change, ticket) for change, ticket in changes if change.ticket]
        try:
            if changes:
                await self._write(destination, [change for change, _ in changes])
        except Exception as error:
            if isinstance(error, TooLargeError) and len(changes) > 1:
                for each in changes:  # The steps before the large one are not at fault.
                    await self._try(destination, [each])
                return
            for _, ticket in changes:
                ticket.error = error
                if ticket.run:
                    ticket.run.lost_a_write = True
