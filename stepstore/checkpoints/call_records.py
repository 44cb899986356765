"""Stores the results of calls that `once` and `StepCache` record."""

from collections.abc import Awaitable, Callable
from typing import TypeVar
from uuid import UUID

from stepstore._util.text import name_digest
from stepstore.checkpoints import call_repository, lease_repository
from stepstore.checkpoints.leases import Lease, Leases
from stepstore.database import Database, UnitOfWork
from stepstore.sessions.records import RunContext
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.writer import BlobWriter
from stepstore.values.plain import Typed, pack_value, unpack_value

T = TypeVar("T")


class CallRecords:
    """Names are stored as keyed digests, since they are made from the caller's keys and prompts."""

    def __init__(self, database: Database, reader: BlobReader, writer: BlobWriter) -> None:
        self._database = database
        self._reader = reader
        self._writer = writer
        self._leases = Leases(database)

    async def take(self, lease: Lease, run: RunContext, name: UUID, in_task: bool) -> bool:
        """False while another attempt has the lease. It reaches as far as the result would."""
        scope = run.session if in_task else run.workflow or run.session
        name = name if in_task else name_digest(run.run.hex, name.hex)
        return await self._leases.take(lease, scope.id, scope.digest(name.bytes))

    async def release(self, lease: Lease) -> None:
        await self._leases.release(lease)

    async def recall(self, run: RunContext, in_task: UUID, in_activity: UUID) -> Typed | None:
        digest = run.session.digest
        blob = await call_repository.find_call(
            self._database,
            run.session.id,
            digest(in_task.bytes),
            run.run,
            digest(in_activity.bytes),
        )
        return unpack_value(await self._reader.read(blob)) if blob else None

    async def record(
        self,
        run: RunContext,
        name: UUID,
        value: Typed,
        in_task: bool,
        checkpoint: str | None,
        lease: Lease | None = None,
    ) -> None:
        """The same statement ends the call's `lease`."""
        batch, work, session = self._writer.batch(), UnitOfWork(), run.session
        blob = await batch.add(session if in_task else run.workflow or session, pack_value(value))
        owner = session.id if in_task else None
        call_repository.add_call(work, run.run, session.digest(name.bytes), blob, owner, checkpoint)
        if lease and lease.row:
            lease_repository.add_release(work, *lease.row, lease.owner)
        await batch.commit(work)
        if lease:
            lease.row = None

    async def with_retries(self, work: Callable[[], Awaitable[T]], seconds: float) -> T:
        return await self._database.with_retries(work, seconds)
