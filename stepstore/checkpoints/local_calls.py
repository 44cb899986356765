"""How a workflow asks its own worker for something, through a local activity.

A local activity runs in its workflow's process, and no history keeps its input. So it is given only
a number, and finds its request in memory. Nothing is converted, encrypted or stored on the way, and
a call's config never reaches Temporal. After an eviction, replay puts the request back.
"""

from collections.abc import Collection
from datetime import timedelta
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from stepstore.errors import StepstoreError
from stepstore.upstream.temporal import fail_workflow_task

T = TypeVar("T")

_RETRIES = RetryPolicy(timedelta(seconds=0.2), maximum_interval=timedelta(seconds=5))


class LocalCalls(Generic[T]):
    def __init__(self, name: str, timeout: timedelta, *, failing_the_task: Collection[str]) -> None:
        """`failing_the_task` has the types of the failures that history must not record."""
        self.name = name
        self.timeout = timeout
        self._failing_the_task = failing_the_task
        self._requests: WeakValueDictionary[tuple[str | None, int], T] = WeakValueDictionary()

    async def call(self, number: int, request: T) -> bytes:
        """In the workflow, which numbers its calls."""
        self._requests[workflow.info().run_id, number] = request
        try:
            answer: bytes | None = await workflow.execute_local_activity(
                self.name, number, start_to_close_timeout=self.timeout, retry_policy=_RETRIES
            )
        except (ActivityError, ApplicationError) as error:
            cause = error.cause if isinstance(error, ActivityError) else error
            if isinstance(cause, ApplicationError) and cause.type in self._failing_the_task:
                # A failed task leaves no trace of this activity, so the next task asks again.
                fail_workflow_task(StepstoreError(cause.message))
            raise
        return answer or b""

    def request(self, number: int) -> T:
        """In the local activity."""
        if (request := self._requests.get((activity.info().workflow_run_id, number))) is None:
            raise ApplicationError("The workflow that asked for this has left the worker.")
        return request
