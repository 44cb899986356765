"""The recorded calls of the step that is running, be it a LangGraph task or an ordinary activity."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast
from uuid import UUID
from weakref import WeakKeyDictionary

from langgraph.config import get_config
from langgraph.runtime import get_runtime
from temporalio import activity, workflow
from temporalio.exceptions import CancelledError

from stepstore._util.text import name_digest
from stepstore.checkpoints.call_records import CallRecords
from stepstore.checkpoints.leases import Lease
from stepstore.checkpoints.saver import Checkpointer
from stepstore.errors import ErasedError, StepstoreError, TooLargeError, UnavailableError
from stepstore.history_sink.attempt import current_attempt
from stepstore.sessions.records import RunContext
from stepstore.storage_driver.handoff import seconds_left
from stepstore.upstream import keys
from stepstore.values.plain import Typed

logger = logging.getLogger("stepstore")

_RECORD_SECONDS = 60.0
_RELEASE_SECONDS = 0.5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_releasing: set[asyncio.Task[None]] = set()


@dataclass(frozen=True, slots=True)
class CallName:
    in_task: UUID
    in_activity: UUID
    """The name of a call outside any task, and of every call that release 0.1 recorded."""

    def nth(self, number: int) -> "CallName":
        return CallName(
            *(name_digest(n.hex, str(number)) for n in (self.in_task, self.in_activity))
        )


@dataclass
class Execution:
    """What one attempt at a step remembers."""

    finished: dict[CallName, Typed] = field(default_factory=dict)
    locks: dict[CallName, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    asked: Counter[CallName] = field(default_factory=Counter)
    unanswered: dict[CallName, list[int]] = field(default_factory=lambda: defaultdict(list))


_executions: "WeakKeyDictionary[object, dict[int, Execution]]" = WeakKeyDictionary()


@dataclass
class StepCalls:
    records: CallRecords
    loop: asyncio.AbstractEventLoop | None
    run_context: Callable[[], Awaitable[RunContext]]
    execution: Execution
    activity_key: tuple[str, str]
    task: str | None
    """A task keeps its id when it is retried or resumed, and has another on a loop's next visit."""
    checkpoint: str | None
    saver: Checkpointer | None = None
    """That of the task's graph, which may not have stored the task's checkpoint yet."""

    def name(self, *parts: str) -> CallName:
        in_task = name_digest("task", self.task or "", *parts)
        return CallName(in_task, name_digest(*self.activity_key, *parts))

    async def recall(self, name: CallName) -> Typed | None:
        """Even a first attempt asks for a result, since it may follow an interrupt or a reset."""

        async def read() -> Typed | None:
            return await self.records.recall(
                await self.run_context(), name.in_task, name.in_activity
            )

        with suppress(ErasedError):
            return self.execution.finished.get(name) or await self.records.with_retries(
                read, seconds_left()
            )
        return None

    async def result_or_lease(self, name: CallName, lease: Lease) -> Typed | None:
        """Wait for the call's result, or else until the lease is ours, which gives None."""

        async def take() -> bool:
            run = await self.run_context()
            return await self.records.take(lease, run, self._own(name), bool(self.task))

        if self.saver:
            await self.saver.checkpoints_stored()
        pause = _FIRST_PAUSE
        while name not in self.execution.finished:
            is_ours = True
            with suppress(ErasedError):
                is_ours = await self.records.with_retries(take, seconds_left())
            # In this order, because a holder may record and release just before we take the lease.
            if (value := await self.recall(name)) or is_ours:
                return value
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            # Nothing else stops a synchronous node, which would go on to make the call.
            if lease.has_ended or _is_given_up():
                raise CancelledError("The attempt ended while it waited for another one's call.")
        return self.execution.finished[name]

    async def release(self, lease: Lease) -> None:
        """A slow store does not hold up a failure or a cancellation: the release goes on alone."""

        async def after_recording() -> None:
            if lease.recording:
                await asyncio.wait([lease.recording])
            with suppress(StepstoreError):  # The lease is no longer renewed, and so it expires.
                await self.records.release(lease)

        lease.has_ended = True
        task = asyncio.create_task(after_recording())
        _releasing.add(task)
        task.add_done_callback(_releasing.discard)
        await asyncio.wait([task], timeout=_RELEASE_SECONDS)

    async def record(self, name: CallName, value: Typed, lease: Lease | None = None) -> None:
        async def write() -> None:
            run, in_task = await self.run_context(), bool(self.task)
            await self.records.record(run, self._own(name), value, in_task, self.checkpoint, lease)

        async def keep_trying() -> None:
            """The node cannot wait for long, and a blocked event loop may have used that time up."""
            with suppress(Exception):  # The node has been told, or has been cancelled.
                try:
                    await recording
                except UnavailableError:
                    await self.records.with_retries(write, _RECORD_SECONDS)

        recording = asyncio.create_task(self.records.with_retries(write, _seconds_to_record()))
        if lease:
            lease.recording = asyncio.create_task(keep_trying())
        try:
            # The call has had its effect, so a cancellation must not lose its record.
            await asyncio.shield(recording)
        except TooLargeError:
            raise
        except StepstoreError as error:
            # Failing the node would only make sure that the call is repeated.
            logger.warning("Until a finished call is recorded, a retry repeats it: %s", error)
        self.execution.finished[name] = value

    def _own(self, name: CallName) -> UUID:
        return name.in_task if self.task else name.in_activity


def _is_given_up() -> bool:
    return seconds_left() <= 0 or (activity.in_activity() and activity.is_cancelled())


def _seconds_to_record() -> float:
    heartbeat = activity.info().heartbeat_timeout if activity.in_activity() else None
    limits = [seconds_left(), *([heartbeat.total_seconds()] if heartbeat else [])]
    return min(_RECORD_SECONDS, min(limits) / 2)


def current_calls() -> StepCalls | None:
    """None where neither the plugin nor `store.checkpointer()` is at hand to record them."""
    if workflow.in_workflow():
        return None
    attempt = current_attempt.get()
    config: Mapping[str, Any] = {}
    with suppress(RuntimeError):
        config = get_config().get("configurable", {})
    checkpoint = config.get("checkpoint_map", {}).get("")
    if attempt and (node := attempt.node) and node.role == "node":
        # A graph that the node calls has new tasks on each attempt, so the node is the step.
        checkpoint = checkpoint or (str(node.checkpoint_id) if node.checkpoint_id else None)
        return StepCalls(
            cast(CallRecords, attempt.calls),
            attempt.loop,
            attempt.run_context,
            _execution(attempt),
            (attempt.key, ""),
            node.task_id,
            checkpoint,
        )

    # One activity may run a whole graph, in which each task is a step.
    key = attempt.key if attempt else "", config.get("checkpoint_ns") or ""
    thread = None if config.get("thread_id") is None else str(config["thread_id"])
    task = get_runtime().execution_info if keys.READ in config else None
    saver = given if isinstance(given := config.get(keys.CHECKPOINTER), Checkpointer) else None
    if task and thread is not None and saver:
        records, loop, context = (
            saver.calls,
            saver.loop,
            partial(saver.run_context, thread, checkpoint),
        )
    elif attempt:
        records, loop, context = attempt.calls, attempt.loop, partial(attempt.run_context, thread)
    else:
        return None
    records = cast(CallRecords, records)
    if task is None:
        return StepCalls(records, loop, context, _execution(attempt), key, None, None)
    execution = _execution(config[keys.READ], task.node_attempt)
    return StepCalls(records, loop, context, execution, key, task.task_id, checkpoint, saver)


def _execution(owner: object, attempt: int = 1) -> Execution:
    return _executions.setdefault(owner, {}).setdefault(attempt, Execution())
