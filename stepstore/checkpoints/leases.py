"""A lease shows that an attempt is inside a call of `once`, so that other attempts wait for it."""

import asyncio
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import UUID, uuid4

from stepstore._util.text import first_line
from stepstore.checkpoints import lease_repository
from stepstore.database import Database

logger = logging.getLogger("stepstore")

LENGTH = timedelta(seconds=10)
_RENEWALS_PER_LENGTH = 5


@dataclass
class Lease:
    owner: UUID = field(default_factory=uuid4)
    row: tuple[int, UUID] | None = None
    """The scope and the name under which Postgres may have it."""
    recording: "asyncio.Task[None] | None" = None
    """The write of the call's result, which the lease must outlast."""
    has_ended: bool = False


class Leases:
    """Renews leases from a thread and a connection of its own, as a call may block the loop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._live: dict[UUID, asyncio.AbstractEventLoop] = {}
        self._thread: threading.Thread | None = None

    async def take(self, lease: Lease, scope: int, name: UUID) -> bool:
        # Noted first: the statement may commit while the loop is blocked, or the caller cancelled.
        lease.row = scope, name
        with self._lock:
            self._live[lease.owner] = asyncio.get_running_loop()
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=lambda: asyncio.run(self._renew()), name="stepstore-leases", daemon=True
                )
                self._thread.start()
        return await lease_repository.take(self._database, scope, name, lease.owner, LENGTH)

    async def release(self, lease: Lease) -> None:
        with self._lock:
            self._live.pop(lease.owner, None)
        if lease.row:
            await lease_repository.release(self._database, *lease.row, lease.owner)

    async def _renew(self) -> None:
        pause = LENGTH.total_seconds() / _RENEWALS_PER_LENGTH
        database = self._database.for_another_loop().with_timeout(2 * pause)
        try:
            while live := await self._live_after(pause):
                try:
                    await lease_repository.renew(database, live, LENGTH)
                except Exception as error:
                    logger.warning("The leases of `once` were not renewed: %s", first_line(error))
                    # The store's pool may still work, as when Postgres allows no more connections.
                    with suppress(RuntimeError):
                        again = lease_repository.renew(self._database, live, LENGTH)
                        asyncio.run_coroutine_threadsafe(again, next(iter(live.values())))
        finally:
            await database.close()

    async def _live_after(self, seconds: float) -> dict[UUID, asyncio.AbstractEventLoop]:
        """With none left the thread ends, and the next lease starts another."""
        await asyncio.sleep(seconds)
        with self._lock:
            # Without its loop, a call can neither record its result nor release its lease.
            self._live = {owner: loop for owner, loop in self._live.items() if not loop.is_closed()}
            if not self._live:
                self._thread = None
            return dict(self._live)
