"""Shows that a graph outside Temporal is still at work, since a killed one cannot say it ended."""

import asyncio
from contextlib import suppress

from stepstore.checkpoints import repository
from stepstore.checkpoints.invocation import Invocation
from stepstore.database import Database
from stepstore.errors import StepstoreError

# The `sessions` view calls a running thread unknown after five of these.
_SECONDS = 60.0


def start(
    invocation: Invocation, database: Database, namespace: str, loop: asyncio.AbstractEventLoop
) -> None:
    """It may be called on any thread."""
    thread = invocation.thread

    async def repeat() -> None:
        while True:
            await asyncio.sleep(_SECONDS)
            with suppress(StepstoreError):
                await repository.confirm_running(database, namespace, thread)

    invocation.keep_alive = asyncio.run_coroutine_threadsafe(repeat(), loop)


def stop(invocation: Invocation) -> None:
    if invocation.keep_alive:
        with suppress(RuntimeError):  # An abandoned stream may outlive the event loop.
            invocation.keep_alive.cancel()
