"""Heartbeats that an activity's own code does not send."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from temporalio.worker import ActivityOutboundInterceptor


class Heartbeats(ActivityOutboundInterceptor):
    """Keeps the last details, since each heartbeat replaces them and a retry may resume from them."""

    def __init__(self, next: ActivityOutboundInterceptor) -> None:
        super().__init__(next)
        self._details = list(next.info().heartbeat_details)

    def heartbeat(self, *details: Any) -> None:
        self._details = list(details)
        self._beat()

    def continued(self) -> AbstractContextManager[None]:
        """For work after the activity's own code has ended, if it has a heartbeat timeout."""
        if not (timeout := self.info().heartbeat_timeout):
            return nullcontext()
        pause = timeout.total_seconds() / 10
        return self.repeated(first=min(pause, 0.05), pause=pause)

    @contextmanager
    def repeated(self, *, first: float, pause: float) -> Iterator[None]:
        """Beat after `first` seconds, and then after each `pause`."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def again() -> None:
            nonlocal timer
            self._beat()
            timer = loop.call_later(pause, again)

        timer = loop.call_later(first, again)
        try:
            yield
        finally:
            timer.cancel()

    def _beat(self) -> None:
        self.next.heartbeat(*self._details)
