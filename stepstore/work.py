"""Long work: in batches, a few items at a time, and with progress."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
Progress = Callable[[str], None]


def silent(message: str) -> None:
    """Progress that nobody watches."""


def chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


async def concurrently(
    work: Callable[[T], Awaitable[object]], items: Iterable[T], at_once: int = 8
) -> None:
    """The first error stops the rest, and is raised as it is."""
    queue = iter(items)

    async def drain() -> None:
        for item in queue:
            await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once):
                group.create_task(drain())
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__
