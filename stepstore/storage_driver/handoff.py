"""What the driver and the activity interceptor tell each other about one attempt.

The SDK retrieves an activity's input, runs its interceptors and stores its result in one task,
so context variables carry this from each to the next.
"""

import asyncio
import time
from contextvars import ContextVar
from dataclasses import dataclass
from uuid import UUID

from stepstore.storage_driver.blobs import PATIENCE


@dataclass(slots=True)
class Handoff:
    workflow_id: str
    deadline: float
    """When Temporal gives up on the attempt, on the monotonic clock."""
    committed: tuple[bytes, UUID] | None = None
    """The result, if the interceptor has stored it."""
    keep_inline: bool = False
    """Storing the result failed, so it should go to Temporal if it fits."""


@dataclass(frozen=True, slots=True)
class Retrieved:
    task: int
    blobs: tuple[tuple[UUID, int], ...]


handoff: ContextVar[Handoff | None] = ContextVar("stepstore_handoff", default=None)
_retrieved: ContextVar[Retrieved | None] = ContextVar("stepstore_retrieved", default=None)


def seconds_left() -> float:
    current = handoff.get()
    return current.deadline - time.monotonic() if current else PATIENCE


def note_retrieved(blob: UUID, size: int) -> None:
    _retrieved.set(Retrieved(id(asyncio.current_task()), (*retrieved_here()[:1], (blob, size))))


def retrieved_here() -> tuple[tuple[UUID, int], ...]:
    """The first and last blob that this very task retrieved, each with its payload's size."""
    retrieved = _retrieved.get()
    return retrieved.blobs if retrieved and retrieved.task == id(asyncio.current_task()) else ()
