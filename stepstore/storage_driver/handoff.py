"""What the driver and the activity interceptor tell each other about one attempt.

The SDK retrieves an activity's input, runs its interceptors and stores its result in one asyncio
task, and passes nothing of ours from one to the next. So an `Arrival` is kept by task, and the
interceptor leaves a `Handoff` in the task's context.
"""

import asyncio
import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from uuid import UUID
from weakref import WeakKeyDictionary

from temporalio.api.common.v1 import Payload

from stepstore.database.retries import RETRY_TIMEOUT
from stepstore.errors import TooLargeError
from stepstore.storage_driver.claims import claimed_blob


@dataclass(frozen=True, slots=True)
class Arrival:
    """The first payloads that the SDK resolved in a task. For an activity, they are its input."""

    at: float
    """On the monotonic clock."""
    reference: Payload | None
    """The payload, if there was only one and it was offloaded."""

    @property
    def blob(self) -> UUID | None:
        return claimed_blob(self.reference) if self.reference else None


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
    """The node has returned, so later heartbeats only keep the attempt alive."""
    refusal: TooLargeError | None = None
    """Why the driver refused the attempt's heartbeat details."""


handoff: ContextVar[Handoff | None] = ContextVar("stepstore_handoff", default=None)
_arrivals: "WeakKeyDictionary[asyncio.Task[object], Arrival]" = WeakKeyDictionary()


def seconds_left() -> float:
    current = handoff.get()
    return current.deadline - time.monotonic() if current else RETRY_TIMEOUT


def note_arrival(payloads: Sequence[Payload]) -> None:
    if (task := asyncio.current_task()) and task not in _arrivals:
        offloaded = len(payloads) == 1 and payloads[0].external_payloads
        _arrivals[task] = Arrival(time.monotonic(), payloads[0] if offloaded else None)


def arrival() -> Arrival:
    task = asyncio.current_task()
    return (_arrivals.get(task) if task else None) or Arrival(time.monotonic(), None)
