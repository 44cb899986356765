"""Waits for runs to end: once for each run in a process, however many readers it has."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Any
from uuid import UUID

from temporalio.client import Client

from stepstore.database import Database
from stepstore.errors import StepstoreError, UnavailableError
from stepstore.graph_runs import repository
from stepstore.graph_runs.records import RunRow
from stepstore.graphs import run_workflows
from stepstore.graphs.queue import RunQueue

# A namespace allows about 1,200 long polls in all. The other runs' ends are seen in their rows.
_MOST_LONG_POLLS = 100
_POLL_SECONDS = 0.25
_LOOK_SECONDS, _LOOK_SECONDS_WHILE_STOPPING = 30.0, 1.0
_SECONDS_TO_CLOSE = 2.0


class RunWatcher:
    def __init__(self, database: Database, queue: RunQueue) -> None:
        self._database = database
        self._queue = queue
        self._watches: dict[UUID, asyncio.Task[RunRow | None]] = {}
        self._readers = Counter[UUID]()
        self._ended: dict[UUID, asyncio.Event] = {}
        self._long_polls = 0
        self._poller: asyncio.Task[None] | None = None

    async def until_ended(self, client: Client, run: RunRow) -> RunRow | None:
        """Its last row. None if that has been deleted."""
        if run.id not in self._watches:
            self._watches[run.id] = asyncio.create_task(self._watch(client, run))
        self._readers[run.id] += 1
        try:
            return await asyncio.shield(self._watches[run.id])
        finally:
            self._readers[run.id] -= 1
            if not self._readers[run.id]:
                del self._readers[run.id]
                self._watches.pop(run.id).cancel()

    async def _watch(self, client: Client, first: RunRow) -> RunRow | None:
        run: RunRow | None = first
        holder, has_closed = first if first.has_turn else None, False
        while run and not run.has_ended:
            has_closed = bool(holder) and await self._wait(client, run, holder)
            if (run := await self._queue.get(run.id)) and not run.has_ended:
                # Its workflow, or that of the run before it, may have been terminated.
                holder = None
                with suppress(UnavailableError):
                    is_open = (run.has_turn or run.stop) and await self._queue.check(client, run)
                    holder = run if is_open else await self._queue.settle(client, run.thread)
                if has_closed or not holder:
                    await asyncio.sleep(_POLL_SECONDS / 5)
        # A caller that goes on to stop its worker, or to erase the thread, finds no open workflow.
        if run and run.is_remote and run.workflow_run and not has_closed:
            left = _SECONDS_TO_CLOSE - (run.ended_ago.total_seconds() if run.ended_ago else 0)
            if left > 0:
                await run_workflows.has_closed(client, run.workflow_id, str(run.workflow_run), left)
        return run

    async def _wait(self, client: Client, run: RunRow, holder: RunRow | None) -> bool:
        """Until the run's row has ended or is to, or the workflow that has its thread has closed."""
        assert holder
        seconds = _LOOK_SECONDS_WHILE_STOPPING if holder.stop else _LOOK_SECONDS
        ended = self._ended[run.id] = asyncio.Event()
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        waits: list[asyncio.Future[Any]] = [asyncio.ensure_future(ended.wait())]
        if polls := self._long_polls < _MOST_LONG_POLLS:
            self._long_polls += 1
            closing = run_workflows.has_closed(client, holder.workflow_id, None, seconds)
            waits.append(asyncio.ensure_future(closing))
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            return polls and waits[1].done() and bool(waits[1].result())
        finally:
            self._long_polls -= polls
            if self._ended.get(run.id) is ended:
                del self._ended[run.id]
            for each in waits:
                each.cancel()

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._ended:
                return
            with suppress(StepstoreError):
                for id in await repository.which_need_a_look(self._database, self._ended):
                    if ended := self._ended.get(id):
                        ended.set()
