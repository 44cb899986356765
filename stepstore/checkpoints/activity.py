"""The local activity that carries out a workflow's checkpoint operations."""

import json
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from stepstore.checkpoints.fence import SupersededError
from stepstore.checkpoints.own_runs import ThreadInUseError, require_own
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Fence, Put, Query, Writes, pack_saved
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.database import Database
from stepstore.errors import ErasedError, TooLargeError
from stepstore.sessions.records import RunRef
from stepstore.sessions.registry import SessionRegistry
from stepstore.upstream import temporal as upstream

ACTIVITY = "stepstore_checkpoint"

HANDOVER = "stepstore-last-operation"
"""A header with the id of the run that continued as new, and how many operations it made."""
ATTEMPT = timedelta(seconds=60)


@dataclass(eq=False)
class Operation:
    run: workflow.Info
    work: Query | list[Put | Writes]
    only_own: bool = False


# A local activity runs in its workflow's process, and no history keeps its input. So it is given
# only a number, and finds its work here: nothing is converted, encrypted or stored on the way.
# After an eviction, replay puts the work back before the activity can run again.
operations: "weakref.WeakValueDictionary[tuple[str, int], Operation]" = (
    weakref.WeakValueDictionary()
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

    @activity.defn(name=ACTIVITY)
    async def serve(self, number: int) -> bytes | None:
        info = activity.info()
        run = RunRef(info.workflow_id or "", info.workflow_run_id or "", info.workflow_type)
        operation = operations.get((run.run_id, number))
        if operation is None:
            raise ApplicationError("The workflow that asked for this has left the worker.")
        fence = Fence(
            run,
            number,
            *upstream.workflow_task_of(info),
            previous_run=operation.run.continued_run_id or None,
            original_run=operation.run.original_execution_run_id or None,
            handover=_handover(operation.run),
        )
        work: Callable[[], Awaitable[bytes | None]]
        if isinstance(operation.work, Query):
            work = partial(self._read, operation, operation.work, fence)
        else:
            work = partial(self._writer.write, info.namespace, operation.work, run, fence)
        try:
            return await self._database.with_retries(work, ATTEMPT.total_seconds() / 2)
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
