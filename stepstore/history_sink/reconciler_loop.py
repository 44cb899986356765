"""Runs the reconciler beside a worker."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

from cachetools import LRUCache

from stepstore._util.metrics import Metrics
from stepstore.database import Database
from stepstore.errors import StepstoreError
from stepstore.history_sink.reconciler import Reconciler, ReconcileReport
from stepstore.sessions import namespace_repository, run_repository
from stepstore.sessions.records import RunRef

logger = logging.getLogger("stepstore")

_POLL_SECONDS = 5.0
# A workflow's end is signalled before Temporal has committed it, so a look may come too early.
_PROMPT_DELAY = 0.2
_PROMPT_LOOKS = 3
_DRAIN_SECONDS = 30.0
_BATCH = 50
_COMPARE_EVERY = timedelta(minutes=10)


class ReconcilerLoop:
    def __init__(
        self,
        database: Database,
        reconciler: Reconciler,
        sweep_queues: Callable[[], Awaitable[None]],
        namespace: str,
        metrics: Metrics,
    ) -> None:
        self._sweep_queues = sweep_queues
        self._database = database
        self._reconciler = reconciler
        self._namespace = namespace
        self._metrics = metrics
        self._reopened_before: int | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._workers = 0
        self._task: asyncio.Task[None] | None = None
        self._wake = asyncio.Event()
        self._watched: LRUCache[str, RunRef] = LRUCache(10_000)
        self._unconfirmed: set[str] = set()
        """Runs at work that Postgres may not have as open: every write for them may have failed,
        or their history may have gone back to before their end."""
        self._prompted: dict[str, int] = {}

    def from_thread(self, callback: Callable[..., None], *args: Any) -> None:
        if self._loop:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(callback, *args)

    def watch(self, run: RunRef) -> None:
        if self._workers:
            self._watched[run.run_id] = run
            self._unconfirmed.add(run.run_id)

    def prompt(self, run_id: str) -> None:
        if run_id in self._watched:
            self._prompted[run_id] = _PROMPT_LOOKS
            self._wake.set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Entered by each worker of the namespace. They share one loop."""
        self._loop = asyncio.get_running_loop()
        self._workers += 1
        self._task = self._task or asyncio.create_task(self._work())
        try:
            yield
        finally:
            self._workers -= 1
            await self.drain(stop=not self._workers)

    async def drain(self, *, stop: bool) -> None:
        """Reconcile every run that these workers have touched."""
        if stop and (task := self._task):
            self._task = None
            task.cancel()
            await asyncio.wait([task])
        try:
            async with asyncio.timeout(_DRAIN_SECONDS):
                await self._reconcile(list(self._watched.values()))
        except TimeoutError:
            logger.warning("Some runs are left for another worker or `stepstore reconcile`.")
        if stop:
            self._watched.clear()

    async def _work(self) -> None:
        next_poll = time.monotonic() + _POLL_SECONDS
        while True:
            if not self._prompted:
                # Python 3.11's wait_for loses a cancellation that comes together with the result.
                with suppress(TimeoutError):
                    async with asyncio.timeout(next_poll - time.monotonic()):
                        await self._wake.wait()
            self._wake.clear()
            await asyncio.sleep(_PROMPT_DELAY)
            try:
                prompted = self._prompted
                self._prompted = {run: looks - 1 for run, looks in prompted.items() if looks > 1}
                await self._reconcile([self._watched[r] for r in prompted if r in self._watched])
                if time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + _POLL_SECONDS
                    if await self._poll():
                        next_poll = 0
            except Exception as error:
                expected = isinstance(error, StepstoreError)
                logger.warning("Reconciling will be tried again: %s", error, exc_info=not expected)

    async def _poll(self) -> bool:
        """Reconcile runs that are due, whoever ran them. True if there may be more."""
        self._unconfirmed.intersection_update(self._watched)
        if self._unconfirmed:
            confirmed = await run_repository.which_are_open(self._database, self._unconfirmed)
            self._unconfirmed.difference_update(confirmed)
            await self._reconcile(
                [self._watched[r] for r in self._unconfirmed if r in self._watched]
            )
        due = await run_repository.take_due_runs(self._database, self._namespace, _BATCH)
        self._metrics.reconcile_lag.set(max(due.values(), default=timedelta(0)).total_seconds())
        await self._reconcile(list(due))
        await self._sweep_queues()
        await self._compare()
        return len(due) == _BATCH

    async def _compare(self) -> None:
        """Find runs that went back in time and lie idle, so that no worker would meet them."""
        # A worker that has just started, or has just met such a run, has a reason to look soon.
        reopened = self._reconciler.reopened
        pause = _COMPARE_EVERY if reopened == self._reopened_before else timedelta(seconds=30)
        if await namespace_repository.take_comparison(self._database, self._namespace, pause):
            self._reopened_before = reopened
            await self._reconcile(await self._reconciler.runs_open_again())

    async def _reconcile(self, runs: list[RunRef]) -> None:
        report = ReconcileReport()
        for run_id in await self._reconciler.reconcile_each(runs, report):
            self._watched.pop(run_id, None)
            self._prompted.pop(run_id, None)
        for problem in set(report.failures.values()):
            logger.warning("Reconciling will be tried again: %s", problem)
