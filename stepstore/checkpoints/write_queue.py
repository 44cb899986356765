"""Lets changes share a commit, and so its round trip and its wait for the disk."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class WriteQueue(Generic[T]):
    """Commits groups one at a time. It also runs in workflows, which replay the order of its steps."""

    def __init__(
        self,
        commit: Callable[[list[T]], Awaitable[None]],
        until_quiet: Callable[[], Awaitable[None]],
        largest_group: int | None = None,
    ) -> None:
        """A group takes changes until its turn has come and `until_quiet` has returned."""
        self.turn = asyncio.Lock()
        self.open_commit: asyncio.Task[None] | None = None
        """That of the group which still takes changes."""
        self.open_group: list[T] = []
        self._commit = commit
        self._until_quiet = until_quiet
        self._largest_group = largest_group

    def add(self, change: T) -> "asyncio.Task[None]":
        """Returns the commit that will write it."""
        is_full = len(self.open_group) == self._largest_group
        if self.open_commit is None or self.open_commit.done() or is_full:
            self.open_group = []
            self.open_commit = asyncio.create_task(self._commit_in_turn(self.open_group))
        self.open_group.append(change)
        return self.open_commit

    async def _commit_in_turn(self, group: list[T]) -> None:
        async with self.turn:
            await self._until_quiet()
            if self.open_group is group:
                self.open_group, self.open_commit = [], None
            await self._commit(group)
