"""Repeats work through an outage, and through caches that retention has made stale."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from tenacity import (
    AsyncRetrying,
    retry_if_exception_type,
    stop_before_delay,
    wait_random_exponential,
)

from stepstore.errors import UnavailableError, VanishedError

T = TypeVar("T")
logger = logging.getLogger("stepstore")

RETRY_TIMEOUT = 60.0
"""Seconds to keep trying when the caller's own deadline is unknown."""
_QUICK_RESTARTS = 3
_FIRST_PAUSE = 0.05


class Cache(Protocol):
    def clear(self) -> None: ...


async def retrying(
    work: Callable[[], Awaitable[T]], seconds: float, on_stale: Callable[[], None]
) -> T:
    async def with_fresh_caches() -> T:
        # A stale cache is no outage, so these restarts neither pause nor count against `seconds`.
        for _ in range(_QUICK_RESTARTS):
            try:
                return await work()
            except VanishedError:
                on_stale()
        return await work()

    began = time.monotonic()
    try:
        return await with_fresh_caches()  # Setting tenacity up takes as long as a small write.
    except UnavailableError as error:
        if (left := seconds - (time.monotonic() - began)) < _FIRST_PAUSE:
            raise
        logger.warning("%s Trying again for up to %.0f s.", error, seconds)
    await asyncio.sleep(_FIRST_PAUSE)
    return await AsyncRetrying(
        retry=retry_if_exception_type(UnavailableError),
        stop=stop_before_delay(left - _FIRST_PAUSE),
        wait=wait_random_exponential(multiplier=2 * _FIRST_PAUSE, min=_FIRST_PAUSE, max=1),
        reraise=True,
    )(with_fresh_caches)
