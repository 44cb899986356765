"""Repeats work through an outage, and through caches that retention has made stale."""

import logging
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from tenacity import (
    AsyncRetrying,
    RetryCallState,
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
_PAUSES = wait_random_exponential(multiplier=0.05, min=0.025, max=1)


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

    def warn_once(state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            logger.warning("%s Trying again for up to %.0f s.", state.outcome.exception(), seconds)

    return await AsyncRetrying(
        retry=retry_if_exception_type(UnavailableError),
        stop=stop_before_delay(seconds),
        wait=_PAUSES,
        before_sleep=warn_once,
        reraise=True,
    )(with_fresh_caches)
