"""What the driver and the activity interceptor tell each other about one attempt.

The SDK retrieves an activity's input, runs its interceptors and stores its result in one task,
so context variables carry this from each to the next.
"""

import asyncio
import time
from contextvars import ContextVar
from dataclasses import dataclass
from uuid import UUID

from stepstore.errors import TooLargeError
from stepstore.storage_driver.blobs import PATIENCE


@dataclass(slots=True)
class Handoff:
    workflow_id: str
    deadline: float
    """When Temporal gives up on the attempt, on the monotonic clock."""
    committed: tuple[bytes, UUID] | None = None
    """The result, if the interceptor has stored it."""
    keep_inline: bool = False
    """The result is not stored, and Temporal's history has room for it."""
    node_ended: bool = False
    refusal: TooLargeError | None = None
    """Why the driver refused the attempt's heartbeat details."""


@dataclass(frozen=True, slots=True)
class Retrieved:
    task: int
    since: float
    """When the task's first retrieval began, on the monotonic clock."""
    blobs: tuple[tuple[UUID, int], ...]


handoff: ContextVar[Handoff | None] = ContextVar("stepstore_handoff", default=None)
_retrieved: ContextVar[Retrieved | None] = ContextVar("stepstore_retrieved", default=None)


def seconds_left() -> float:
    current = handoff.get()
    return current.deadline - time.monotonic() if current else PATIENCE


def note_retrieved(blob: UUID, size: int, since: float) -> None:
    earlier = retrieved_here()
    blobs = (*earlier.blobs[:1], (blob, size))
    _retrieved.set(Retrieved(earlier.task, min(since, earlier.since), blobs))


def retrieved_here() -> Retrieved:
    """The first and last blob that this very task retrieved, each with its payload's size."""
    retrieved, task = _retrieved.get(), id(asyncio.current_task())
    if retrieved and retrieved.task == task:
        return retrieved
    return Retrieved(task, time.monotonic(), ())
