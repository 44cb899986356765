"""What every retention job needs: its connections, the lease and the log."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID, uuid4

from stepstore.database import LONG, Database, Row
from stepstore.errors import ConfigurationError, RefusedError, StepstoreError
from stepstore.storage_driver.blobs import Blobs
from stepstore.temporal import Namespace
from stepstore.work import Progress

NIL = UUID(int=0)
_LEASE_SECONDS = 30

_TAKE_LEASE = f"""
INSERT INTO stepstore._lease AS lease (name, owner, expires_at)
VALUES ('sweep', :owner, now() + interval '{_LEASE_SECONDS} seconds')
ON CONFLICT (name) DO UPDATE SET owner = :owner, expires_at = excluded.expires_at
WHERE lease.owner = :owner OR lease.expires_at < now()
RETURNING owner
"""
_START_ENTRY = """
WITH keyed AS (INSERT INTO stepstore._log_key DEFAULT VALUES ON CONFLICT DO NOTHING)
INSERT INTO stepstore._log (id, action) VALUES (:id, :action) ON CONFLICT DO NOTHING
"""


class BusyError(RefusedError):
    """Another job has the lease. Trying again later will help."""


@dataclass(frozen=True)
class Job:
    blobs: Blobs
    temporal: Callable[[str], Awaitable[Namespace]]
    progress: Progress

    @property
    def database(self) -> Database:
        return self.blobs.database

    async def fetch(self, sql: str, **params: Any) -> list[Row]:
        return await self.database.fetch(sql, params, LONG)

    async def pages(self, sql: str, start: Any, **params: Any) -> AsyncIterator[list[Row]]:
        """Repeat a query that orders by its first column and resumes at `:after`."""
        after = start
        while page := await self.fetch(sql, after=after, **params):
            yield page
            after = page[-1][0]

    async def require_s3_url(self) -> None:
        """Bodies in S3 can be read without it, but neither replaced nor deleted."""
        if not self.blobs.objects.root and await self.fetch(
            "SELECT FROM stepstore._object WHERE in_s3 LIMIT 1"
        ):
            raise ConfigurationError("Some bodies are in S3. Set STEPSTORE_S3_URL.")

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[None]:
        """Keeps apart the jobs that delete or rewrite blobs."""
        owner = {"owner": uuid4()}
        if not await self.database.fetch(_TAKE_LEASE, owner):
            raise BusyError(
                "Another gc, erase or rekey is running, so nothing was deleted. Try again when it "
                f"ends, or {_LEASE_SECONDS} seconds after it was killed."
            )

        async def renew() -> None:
            while True:
                await asyncio.sleep(_LEASE_SECONDS / 6)
                with suppress(StepstoreError):
                    if not await self.database.fetch(_TAKE_LEASE, owner):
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
                await self.database.fetch(
                    "DELETE FROM stepstore._lease WHERE owner = :owner", owner
                )

    @asynccontextmanager
    async def logged(self, action: str, enabled: bool = True) -> AsyncIterator["LogDetails"]:
        """Logs the details that the job fills in. They must name no session and hold no content."""
        details = LogDetails(self.database)
        if not enabled:
            yield details
            return
        await self.database.fetch(_START_ENTRY, {"id": details.entry, "action": action})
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


class LogDetails(dict[str, Any]):
    """`retention_log` applies its key to the digests under "session" and "sessions"."""

    def __init__(self, database: Database) -> None:
        self.entry = uuid4()
        self._database = database

    async def save(self, outcome: str = "started") -> None:
        await self._database.fetch(
            "UPDATE stepstore._log SET outcome = :outcome, details = CAST(:details AS jsonb), "
            "ended_at = CASE WHEN :outcome <> 'started' THEN clock_timestamp() END WHERE id = :id",
            {"id": self.entry, "outcome": outcome, "details": json.dumps(self, default=str)},
        )
