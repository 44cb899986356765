"""Spaces calls out, so that a job leaves a server's rate limit to others."""

import asyncio
import time

_BURST_SECONDS = 0.5
_SLOWEST = 1 / 16
_PAUSE_SECONDS = 1.0
_RECOVERY_SECONDS = 30.0


class Pace:
    def __init__(self, calls_a_second: float) -> None:
        self._full_rate = calls_a_second
        self._share = 1.0
        self._refused_at = float("-inf")
        self._next_at = 0.0

    async def wait(self) -> None:
        """Wait for this call's turn."""
        now = time.monotonic()
        share = min(1.0, self._share + (now - self._refused_at) / _RECOVERY_SECONDS / 2)
        turn = max(self._next_at, now - _BURST_SECONDS)
        self._next_at = turn + 1 / (self._full_rate * share)
        if turn > now:
            await asyncio.sleep(turn - now)

    def slow_down(self) -> None:
        """The server has refused a call. Pause, halve the rate, and only slowly regain it."""
        now = time.monotonic()
        since = now - self._refused_at
        if since > _PAUSE_SECONDS:  # The calls that were under way together count once.
            share = min(1.0, self._share + since / _RECOVERY_SECONDS / 2)
            self._share, self._refused_at = max(share / 2, _SLOWEST), now
        self._next_at = max(self._next_at, now + _PAUSE_SECONDS)
