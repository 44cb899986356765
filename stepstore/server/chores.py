"""What has to happen later: crons, delayed runs, webhooks, and the end of temporary threads.

Rows say what is due, so any worker can do it, and erasing a thread leaves nothing to fire.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from datetime import timedelta
from typing import Any
from uuid import UUID

import meteorjson

from stepstore.api_rows import cron_repository, run_repository
from stepstore.api_rows.records import ApiRun
from stepstore.errors import RefusedError, UnavailableError
from stepstore.server.errors import InvalidError
from stepstore.server.services import Services

logger = logging.getLogger("stepstore")

TIME_TO_READ = timedelta(minutes=2)
"""How long a temporary thread outlasts its run, unless its caller has had the whole answer."""
_POLL_SECONDS = 0.5
_AT_ONCE = 32
_LEASE = timedelta(seconds=30)
_WEBHOOK_TRIES = 10


class Chores:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._backend = services.backend
        self._running: dict[UUID, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Until it is cancelled. Another process takes what is then unfinished."""
        minutes = (self._backend.app.config.store.ttl or {}).get("sweep_interval_minutes")
        sweep_at = time.monotonic()
        try:
            while True:
                try:
                    await self._start_due()
                    if minutes and time.monotonic() > sweep_at:
                        sweep_at = time.monotonic() + 60 * minutes
                        self._start(UUID(int=0), self._backend.memories.sweep())
                except Exception as error:
                    logger.warning("Crons, delayed runs and webhooks are held up: %s", error)
                # A backlog goes on as soon as there is room.
                if len(self._running) < _AT_ONCE:
                    await asyncio.sleep(_POLL_SECONDS)
                else:
                    await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in self._running.values():
                task.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _start_due(self) -> None:
        backend = self._backend
        where = backend.namespace, list(backend.graphs)
        for cron in await backend.query(cron_repository.due, *where, _AT_ONCE):
            self._start(cron.id, self._services.crons.fire(cron))
        room = max(_AT_ONCE - len(self._running), 0)
        for run in await backend.query(run_repository.take_due, *where, room, _LEASE, TIME_TO_READ):
            self._start(run.id, self._do(run))

    def _start(self, id: UUID, work: Coroutine[Any, Any, Any]) -> None:
        async def contained() -> None:
            try:
                await work
            except Exception as error:
                logger.warning("The cron or run %s will be looked at again: %r", id, error)

        if id in self._running:
            work.close()
        else:
            self._running[id] = asyncio.create_task(contained())
            self._running[id].add_done_callback(lambda _: self._running.pop(id))

    async def _do(self, run: ApiRun) -> None:
        if not run.chores:
            return  # It was cancelled while it was being taken.
        if run.chores[0] == "start":
            await self._services.runs.start_delayed(run)
        elif run.chores[0] == "webhook" and not await self._post(run):
            pause = timedelta(seconds=min(2 ** (run.tries - 1), 300))
            await self._backend.query(run_repository.postpone_chore, run, pause)
        elif run.chores[0] == "delete" and not await self._delete(run):
            await self._backend.query(run_repository.postpone_chore, run, timedelta(hours=1))
        else:
            await self._backend.query(run_repository.finish_chore, run)

    async def _delete(self, run: ApiRun) -> bool:
        """False if its thread is held."""
        try:
            await self._services.threads.delete(run.thread, run.session)
        except RefusedError:
            return False
        return True

    async def _post(self, run: ApiRun) -> bool:
        """False if it is worth another try."""
        control = self._services.control
        try:
            if not run.has_ended:
                raise UnavailableError("Temporal has not taken its run.")
            (shown,) = await control.shown([run])
            ended = await self._backend.remote.queue.get(run.id)
            error = await control.error_of(ended)
            values = await control.result(None, run.thread, None if error else ended)
            more = {
                "values": meteorjson.Fragment(values),
                "error": error,
                "run_ended_at": run.updated_at,
            }
            await self._services.webhooks.send(shown["kwargs"]["webhook"], {**shown, **more})
        except (UnavailableError, InvalidError) as problem:
            is_last = isinstance(problem, InvalidError) or run.tries >= _WEBHOOK_TRIES
            outcome = "is given up" if is_last else "will be sent again"
            logger.warning("The webhook of run %s %s. %s", run.id, outcome, problem)
            return is_last
        return True
