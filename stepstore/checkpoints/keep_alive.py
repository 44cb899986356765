"""Shows that a graph outside Temporal is still at work, since a killed one cannot say it ended."""

import asyncio
from contextlib import suppress
from typing import Any

from stepstore.checkpoints import repository
from stepstore.database import Database
from stepstore.errors import StepstoreError

# The `sessions` view calls a running thread unknown after five of these.
_SECONDS = 60.0


def start(
    run: Any, database: Database, namespace: str, thread: str, loop: asyncio.AbstractEventLoop
) -> None:
    """For a `run` of LangGraph's loop, on any thread."""

    async def repeat() -> None:
        while True:
            await asyncio.sleep(_SECONDS)
            with suppress(StepstoreError):
                await repository.confirm_running(database, namespace, thread)

    run.stepstore_keep_alive = asyncio.run_coroutine_threadsafe(repeat(), loop)


def stop(run: Any) -> None:
    if started := getattr(run, "stepstore_keep_alive", None):
        with suppress(RuntimeError):  # An abandoned stream may outlive the event loop.
            started.cancel()
