"""Heartbeats for a node's activity, whatever the node does."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from temporalio import activity, worker

from stepstore._util.heartbeats import Heartbeats

_PAUSE = 1.0
_FAILURES = "stepstore_failures"

current_heartbeats: ContextVar["NodeHeartbeats"] = ContextVar("stepstore_heartbeats")


class NodeHeartbeats(Heartbeats):
    """Also counts the attempts that raised, in a last detail that the node does not see.

    Temporal's own count includes the attempts that were lost.
    """

    def __init__(self, next: worker.ActivityOutboundInterceptor) -> None:
        super().__init__(next)
        self._info = next.info()
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self.failures = 0
        if self._details and isinstance(last := self._details[-1], dict) and _FAILURES in last:
            self.failures = self._details.pop()[_FAILURES]
            self._info = replace(self._info, heartbeat_details=list(self._details))
        timeout = self._info.heartbeat_timeout
        self.pause = min(_PAUSE, timeout.total_seconds() / 5) if timeout else _PAUSE
        self.last_beat = time.monotonic()

    def info(self) -> activity.Info:
        return self._info

    @property
    def details(self) -> list[Any]:
        return [*self._details, *([{_FAILURES: self.failures}] if self.failures else [])]

    def note_failure(self) -> None:
        self.failures += 1
        self._beat()

    def _beat(self) -> None:
        if threading.get_ident() == self._thread:
            self.last_beat = time.monotonic()
            self.next.heartbeat(*self.details)
        else:  # A synchronous node runs in a thread, and the SDK's heartbeat needs the loop.
            self._loop.call_soon_threadsafe(self._beat)


class HeartbeatInterceptor(worker.Interceptor):
    def __init__(self, activity_names: Collection[str]) -> None:
        self._names = activity_names
        self._running: dict[bytes, NodeHeartbeats] = {}

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        is_node = activity.info().activity_type in self._names
        return _Inbound(next, self._running) if is_node else next

    @contextmanager
    def through_stalls(self, beat: Callable[[bytes], None]) -> Iterator[None]:
        """Beat from a thread while the event loop is blocked, as by a node's synchronous client."""
        stopped = threading.Event()

        def watch() -> None:
            while not stopped.wait(_PAUSE / 5):
                for token, each in self._running.copy().items():
                    if time.monotonic() - each.last_beat > 2 * each.pause:
                        beat(token)

        thread = threading.Thread(target=watch, name="stepstore-heartbeats", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()


class _Inbound(worker.ActivityInboundInterceptor):
    def __init__(
        self, next: worker.ActivityInboundInterceptor, running: dict[bytes, NodeHeartbeats]
    ) -> None:
        super().__init__(next)
        self._running = running

    def init(self, outbound: worker.ActivityOutboundInterceptor) -> None:
        self._heartbeats = NodeHeartbeats(outbound)
        super().init(self._heartbeats)

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        token = self._heartbeats.info().task_token
        current_heartbeats.set(self._heartbeats)
        self._running[token] = self._heartbeats
        # The event loop may also stall after the node has ended, while its result is stored.
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: self._running.pop(token))
        pause = self._heartbeats.pause
        with self._heartbeats.repeated(first=pause, pause=pause):
            return await super().execute_activity(input)
