"""The lease that keeps apart the jobs that delete or rewrite blobs."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from uuid import uuid4

from stepstore.database import Database
from stepstore.database.pool import SHORT
from stepstore.errors import RefusedError, StepstoreError
from stepstore.retention import repository

_LEASE_SECONDS = 30


class BusyError(RefusedError):
    """Another job has the lease. Trying again later will help."""


@asynccontextmanager
async def lease(database: Database, wait_seconds: float = 0) -> AsyncIterator[None]:
    """Waits up to `wait_seconds` seconds for another job to end."""
    database = database.with_timeout(SHORT)
    owner = uuid4()
    deadline = time.monotonic() + wait_seconds
    while not await repository.take_lease(database, owner, _LEASE_SECONDS):
        if time.monotonic() < deadline:
            await asyncio.sleep(1)
            continue
        raise BusyError(
            "Another gc, erase or rekey is running, so nothing was deleted. Try again when it "
            f"ends, or {_LEASE_SECONDS} seconds after it was killed."
        )

    async def renew() -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 6)
            with suppress(StepstoreError):
                if not await repository.take_lease(database, owner, _LEASE_SECONDS):
                    lost.reschedule(0)
                    return

    try:
        async with asyncio.timeout(None) as lost:
            renewing = asyncio.create_task(renew())
            try:
                yield
            finally:
                renewing.cancel()
    except TimeoutError:
        if not lost.expired():
            raise
        raise BusyError("This job stalled and another took over, so it stopped.") from None
    finally:
        with suppress(StepstoreError):
            await repository.release_lease(database, owner)
