"""Long work: in batches, a few items at a time, and with progress."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

P = ParamSpec("P")
T = TypeVar("T")
Progress = Callable[[str], None]

LARGE = 512 * 1024
"""Work on more bytes than this leaves the event loop."""
_THREADS = 2
_turns: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakValueDictionary()
"""Each lasts only while it is in use, so that no event loop is kept alive."""


async def compute(size: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `work` here if it handles few bytes, and otherwise in a thread."""
    if size > LARGE:
        return await in_thread(work, *args, **kwargs)
    return work(*args, **kwargs)


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `work`, which only computes, in its turn.

    Each busy thread takes its share of the GIL, so many would starve the event loop. So would a
    queue that kept them busy: it is the event loop that starts the next piece, once it has caught up.
    """
    call = partial(copy_context().run, partial(work, *args, **kwargs))
    loop = asyncio.get_running_loop()
    async with _turns.setdefault(loop, asyncio.Semaphore(_THREADS)):
        return await loop.run_in_executor(_threads(os.getpid()), call)


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """By `process`, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(_THREADS, "stepstore-compute")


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


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # An abandoned coroutine is closed in another context.
            variable.reset(token)
