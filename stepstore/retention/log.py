"""Writes `retention_log`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from uuid import uuid4

from stepstore.database import Database
from stepstore.database.pool import SHORT
from stepstore.errors import RefusedError, StepstoreError
from stepstore.retention import repository


class LogDetails(dict[str, Any]):
    """The `details` of a row of the log, which must name no session and hold no content.

    Digests go under "session" or "sessions". The view shows those only hashed with its secret key.
    """

    def __init__(self, database: Database) -> None:
        self._entry = uuid4()
        self._database = database.with_timeout(SHORT)

    async def start(self, action: str) -> None:
        await repository.start_log_entry(self._database, self._entry, action)

    async def save(self, outcome: str = "started") -> None:
        await repository.update_log_entry(self._database, self._entry, outcome, self)


@asynccontextmanager
async def logged(
    database: Database, action: str, enabled: bool = True
) -> AsyncIterator[LogDetails]:
    """Log a job, with the details that it fills in."""
    details = LogDetails(database)
    if not enabled:
        yield details
        return
    await details.start(action)
    outcome = "failed"
    try:
        yield details
        outcome = "done"
    except RefusedError:
        outcome = "failed" if details.get("partly_done") else "refused"
        raise
    finally:
        with suppress(StepstoreError):
            await details.save(outcome)
