"""The local activity that carries out a workflow's checkpoint operations."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from stepstore.checkpoints.fence import SupersededError
from stepstore.checkpoints.local_calls import LocalCalls
from stepstore.checkpoints.own_runs import ThreadInUseError, require_own
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Change, Fence, Query, pack_saved
from stepstore.checkpoints.replayed_ids import StoredIds
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.database import Database
from stepstore.errors import ErasedError, TooLargeError
from stepstore.sessions.records import RunRef
from stepstore.sessions.registry import SessionRegistry
from stepstore.upstream import temporal as upstream

HANDOVER = "stepstore-last-operation"
"""A header with the id of the run that continued as new, and how many operations it made."""


@dataclass(eq=False)
class Operation:
    run: workflow.Info
    work: Query | list[Change]
    only_own: bool = False
    """Whether a read is to fail if it finds the checkpoints of another workflow."""
    replayed_ids: Collection[str] = ()
    """The checkpoint ids that the run drew while it was being replayed."""


operations = LocalCalls[Operation](
    "stepstore_checkpoint",
    timedelta(seconds=60),
    failing_the_task=(SupersededError.__name__, ThreadInUseError.__name__),
)


class CheckpointActivity:
    """The worker's side: the local activity."""

    def __init__(
        self,
        database: Database,
        sessions: SessionRegistry,
        reader: ThreadReader,
        writer: ThreadWriter,
    ) -> None:
        self._database = database
        self._sessions = sessions
        self._reader = reader
        self._writer = writer

    @activity.defn(name=operations.name)
    async def serve(self, number: int) -> bytes | None:
        info = activity.info()
        run = RunRef(info.workflow_id or "", info.workflow_run_id or "", info.workflow_type)
        operation = operations.request(number)
        fence = Fence(
            run,
            number,
            *upstream.workflow_task_of(info),
            previous_run=operation.run.continued_run_id or None,
            original_run=operation.run.original_execution_run_id or None,
            handover=_handover(operation.run),
        )
        perform = partial(self._perform, operation, fence)
        try:
            return await self._database.with_retries(
                perform, operations.timeout.total_seconds() / 2
            )
        except (SupersededError, ThreadInUseError) as error:
            raise ApplicationError(
                str(error),
                type=type(error).__name__,
                non_retryable=True,
                category=ApplicationErrorCategory.BENIGN,
            ) from None
        except (ErasedError, TooLargeError) as error:
            raise ApplicationError(
                str(error), type=type(error).__name__, non_retryable=True
            ) from None

    async def _perform(self, operation: Operation, fence: Fence) -> bytes | None:
        namespace, work = operation.run.namespace, operation.work
        stored = StoredIds(self._database, namespace, fence, operation.replayed_ids)
        if isinstance(work, Query):
            return await self._read(operation, await stored.in_query(work), fence)
        changes = [await stored.in_change(change) for change in work]
        await self._writer.write(namespace, changes, fence.run, fence)
        return None

    async def _read(self, operation: Operation, query: Query, fence: Fence) -> bytes:
        namespace = operation.run.namespace
        # A repeated workflow task must not read what its failed attempt went on to write.
        await self._writer.rewind(fence)
        found = await self._reader.page(namespace, query)
        if operation.only_own:
            await require_own(found, operation.run)
        if query.thread is not None:
            await self._sessions.note_load(namespace, query.thread, fence.run)
        return pack_saved(found)


def _handover(run: workflow.Info) -> tuple[str, int] | None:
    header = run.headers.get(HANDOVER)
    # A worker that does not decode headers can meet one from a worker that encodes them.
    if header and header.metadata.get("encoding") == b"json/plain":
        run_id, last_number = json.loads(header.data)
        return run_id, last_number
    return None
