"""The private names of Temporal's SDK."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.bridge.proto import ActivityHeartbeat
from temporalio.converter import ExternalStorage

REFERENCE_MARKER = "__temporal_external_storage_reference"
"""The metadata key of a reference that has passed through the codec."""
LEGACY_REFERENCE_ENCODING = b"json/external-storage-reference"
"""Older SDKs wrote this form, so a history can hold it for another driver."""


def observed_storage(
    on_retrieve: Callable[[Sequence[Payload]], None],
) -> type[ExternalStorage]:
    """A storage class that reports each list of payloads that it is asked to resolve."""

    class ObservedStorage(ExternalStorage):
        async def _retrieve_payload_sequence(self, payloads: Sequence[Payload]) -> list[Payload]:
            on_retrieve(payloads)
            return await super()._retrieve_payload_sequence(payloads)

    return ObservedStorage


def workflow_task_of(info: activity.Info) -> tuple[int, datetime | None]:
    """A number that grows with each task of a run and each attempt at one, and the task's start."""
    task = info._workflow_task
    return (task.started_event_id << 32 | task.attempt, task.started_time) if task else (0, None)


def fail_workflow_task(error: Exception) -> None:
    """End the current workflow task with `error` as soon as the caller yields or raises.

    Merely raised, it could be caught, or fail the workflow through `failure_exception_types`.
    """
    instance: Any = workflow._Runtime.current()
    instance.workflow_is_failure_exception = lambda _: False  # A failed task evicts the instance.
    instance._current_activation_error = error


def heartbeat_from_thread(worker: Any, task_token: bytes) -> None:
    """A heartbeat without details. Unlike `activity.heartbeat`, it needs no event loop."""
    worker._bridge_worker.record_activity_heartbeat(ActivityHeartbeat(task_token=task_token))


def let_workflows_compute(worker: Any) -> None:
    """Have the deadlock detector wait 8 seconds. In debug mode it stays off.

    Reviving a large state or saving a wide fan-out cannot be split, and may take more than the SDK's
    2 seconds. A deadlock is still ended before Temporal's 10 seconds end its task.
    """
    inner: Any = getattr(worker, "_workflow_worker", None)
    if limit := getattr(inner, "_deadlock_timeout_seconds", None):
        inner._deadlock_timeout_seconds = max(limit, 8)


def is_dynamic_activity(function: Callable[..., Any]) -> bool:
    definition = activity._Definition.from_callable(function)
    return definition is not None and definition.name is None


def activity_canceller() -> Callable[[], None]:
    """A function that makes `activity.is_cancelled()` true in the current activity."""
    return activity._Context.current().cancelled_event.set


def has_builtin_executor(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the application has left the loop's default executor to asyncio."""
    executor = getattr(loop, "_default_executor", False)
    return executor is None or getattr(executor, "_thread_name_prefix", "") == "asyncio"
