"""Writes model calls: in their step's own statement, or else by themselves a little later.

A call does not wait for a step that goes on, since a worker can die at any moment and the provider
still bills. Nor is it dropped with a write that fails: Temporal's history could not bring it back.
"""

import asyncio
import contextvars
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from stepstore._util.text import first_line
from stepstore.database import Database, UnitOfWork
from stepstore.errors import ErasedError
from stepstore.sessions.records import RunContext
from stepstore.usage import repository
from stepstore.usage.clients import watch
from stepstore.usage.meter import Caller, Meter
from stepstore.usage.prices import load_prices, prices_are_loaded
from stepstore.usage.records import REBUILT
from stepstore.usage.rows import rows_of

logger = logging.getLogger("stepstore")

_WAIT_FOR_STEP = 0.25
_RETRY_SECONDS = 24 * 3600.0
_LAST_SECONDS = 5.0


class Ledger:
    def __init__(self, database: Database, watches_clients: bool) -> None:
        self._database = database
        self._watches_clients = watches_clients
        self._waiting: dict[object, set[Meter]] = defaultdict(set)
        """The meters that may have unsaved calls, by their group."""
        self._timers: dict[Meter, asyncio.TimerHandle] = {}
        self._writers: dict[Meter, asyncio.Task[None]] = {}

    def meter(
        self, origin: Caller, arguments: Iterable[Any], loop: asyncio.AbstractEventLoop
    ) -> Meter:
        """`loop` is the one on which the database may be used."""

        def on_change(meter: Meter) -> None:
            with suppress(RuntimeError):  # A node's thread can outlive the loop.
                loop.call_soon_threadsafe(self._schedule, meter, context=contextvars.Context())

        meter = Meter(origin, arguments, on_change)
        meter.watches_clients = self._watches_clients
        watch(meter)
        return meter

    async def add_group(self, work: UnitOfWork, group: object, context: RunContext) -> None:
        if group in self._waiting:
            await load_prices()
            self.add(work, list(self._waiting.get(group, ())), context)

    def add(self, work: UnitOfWork, meters: list[Meter], context: RunContext | None) -> None:
        """Have a statement write the unsaved calls too. With no `context`, they bear no ids."""
        calls = [(meter, call) for meter in meters for call in meter.unsaved()]
        if not (calls and prices_are_loaded()):
            return
        states = [(call.passes, call.agent, meter.failed) for meter, call in calls]
        rows = [
            row
            for meter, call in calls
            if context
            or call.saved is None  # A saved one went into the totals of its removed session.
            for row in rows_of(meter, call, context)
        ]

        def note_saved() -> None:
            for (_, call), state in zip(calls, states, strict=True):
                call.saved = state
            for meter in meters:
                self._release(meter)

        repository.add_model_calls(work, rows)
        work.on_commit(note_saved)

    async def prepare(self, seconds: float) -> None:
        """Until the prices are loaded, `add` leaves calls to be written by themselves."""
        if not prices_are_loaded():
            with suppress(TimeoutError):
                await asyncio.wait_for(load_prices(), seconds)

    async def flush(self, meter: Meter, seconds: float) -> None:
        """For an activity that is no step, and so has no statement. The write goes on if it is late."""
        self._schedule(meter)
        if meter in self._timers:
            self._start(meter)
        if writer := self._writers.get(meter):
            await asyncio.wait([writer], timeout=seconds)

    async def close(self) -> None:
        await asyncio.sleep(0)  # Lets the callbacks run that other threads have queued.
        waiting = [*self._timers, *self._writers]
        await asyncio.gather(*(self.flush(meter, _LAST_SECONDS) for meter in waiting))
        for meter, writer in list(self._writers.items()):
            writer.cancel()
            _warn(meter, "the store was closed while it could not be reached")

    def _schedule(self, meter: Meter) -> None:
        if meter not in self._timers and meter not in self._writers and meter.unsaved():
            self._waiting[meter.origin.group].add(meter)
            loop = asyncio.get_running_loop()
            self._timers[meter] = loop.call_later(_WAIT_FOR_STEP, self._start, meter)

    def _start(self, meter: Meter) -> None:
        self._timers.pop(meter).cancel()
        self._writers[meter] = asyncio.create_task(self._write_alone(meter))

    def _release(self, meter: Meter) -> None:
        if meter in self._timers and not meter.unsaved():
            self._timers.pop(meter).cancel()
            self._leave_group(meter)

    def _leave_group(self, meter: Meter) -> None:
        (group := self._waiting[meter.origin.group]).discard(meter)
        if not group:
            del self._waiting[meter.origin.group]

    async def _write_alone(self, meter: Meter) -> None:
        try:
            while meter.unsaved():
                await self._database.with_retries(partial(self._write, meter), _RETRY_SECONDS)
        except Exception as error:
            _warn(meter, first_line(error))
        finally:
            del self._writers[meter]
            self._leave_group(meter)

    async def _write(self, meter: Meter) -> None:
        await load_prices()
        origin, context = meter.origin, None
        assert origin.context
        with suppress(ErasedError):
            context = await origin.context()
        if context and origin.attempt and meter.failed is False:
            # The reconciler may have written first, and found only the calls that the result shows.
            await repository.delete_rebuilt_calls(
                self._database, context, origin.key, origin.attempt
            )
        work = UnitOfWork()
        self.add(work, [meter], context)
        await work.commit(self._database)


async def add_rebuilt_calls(work: UnitOfWork, meter: Meter, context: RunContext) -> None:
    """The calls that the reconciler has found in a result."""
    if meter.calls:
        await load_prices()
        rows = [row for call in meter.calls for row in rows_of(meter, call, context, REBUILT)]
        repository.add_model_calls(work, rows)


def _warn(meter: Meter, reason: str) -> None:
    logger.warning(
        "%d model calls of %s are not recorded: %s.",
        len(meter.unsaved()),
        meter.origin.node,
        reason,
    )
