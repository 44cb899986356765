"""The recorded calls of the step that is running, be it a LangGraph task or an ordinary activity."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.runtime import get_runtime
from temporalio import activity, workflow

from stepstore.checkpoints.records import pack_value, unpack_value
from stepstore.checkpoints.saver import Checkpointer
from stepstore.errors import ErasedError, StepstoreError, TooLargeError
from stepstore.history_sink.attempt import current_attempt
from stepstore.history_sink.places import Place
from stepstore.history_sink.values import Typed
from stepstore.storage_driver.blobs import Blobs
from stepstore.storage_driver.handoff import seconds_left
from stepstore.text import name_digest

logger = logging.getLogger("stepstore")

_RECORD_SECONDS = 60.0
# LangGraph makes this function anew whenever it prepares a task to run.
_TASK_READER = "__pregel_read"

_RECALL = """
SELECT blob FROM stepstore._call WHERE session = :session AND name = :in_task
UNION ALL SELECT blob FROM stepstore._call WHERE run = :run AND name = :in_activity LIMIT 1
"""
_RECORD = """
INSERT INTO stepstore._call (run, name, blob, session, checkpoint)
VALUES (:run, :name, :blob, :session, :checkpoint) ON CONFLICT DO NOTHING
"""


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
    blobs: Blobs
    loop: asyncio.AbstractEventLoop | None
    place: Callable[[], Awaitable[Place]]
    execution: Execution
    activity_key: tuple[str, str]
    task: str | None
    """A task keeps its id when it is retried or resumed, and has another on a loop's next visit."""
    checkpoint: str | None

    def name(self, *parts: str) -> CallName:
        in_task = name_digest("task", self.task or "", *parts)
        return CallName(in_task, name_digest(*self.activity_key, *parts))

    async def recall(self, name: CallName) -> Typed | None:
        """Also a first attempt has to ask: it may follow an interrupt or a reset."""

        async def read() -> Typed | None:
            place = await self.place()
            params = {
                "session": place.session.id,
                "run": place.run,
                "in_task": place.session.digest(name.in_task.bytes),
                "in_activity": place.session.digest(name.in_activity.bytes),
            }
            row = await self.blobs.database.one(_RECALL, params)
            return unpack_value(await self.blobs.reader.read(row["blob"])) if row else None

        with suppress(ErasedError):
            return self.execution.finished.get(name) or await self.blobs.persist(
                read, seconds_left()
            )
        return None

    async def record(self, name: CallName, value: Typed) -> None:
        async def write() -> None:
            place = await self.place()
            batch, session = self.blobs.batch(), place.session
            scope = session if self.task else place.workflow or session
            params = {
                "run": place.run,
                "name": session.digest((name.in_task if self.task else name.in_activity).bytes),
                "blob": await batch.add(scope, pack_value(value)),
                "session": session.id if self.task else None,
                "checkpoint": self.checkpoint,
            }
            await batch.commit(_RECORD, params)

        try:
            # The call has had its effect, so a cancellation must not lose its record.
            await asyncio.shield(self.blobs.persist(write, _seconds_to_record()))
        except TooLargeError:
            raise
        except StepstoreError as error:
            # Failing the node would make certain of the second call that this is meant to spare.
            logger.warning("A finished call was not recorded, so a retry repeats it: %s", error)
        self.execution.finished[name] = value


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
    if attempt and (node := attempt.node):
        # A graph that the node calls has new tasks on each attempt, so the node is the step.
        checkpoint = checkpoint or (str(node.checkpoint_id) if node.checkpoint_id else None)
        blobs, key = attempt.sink.blobs, (attempt.key, "")
        execution = _execution(attempt)
        return StepCalls(
            blobs, attempt.loop, attempt.place, execution, key, node.task_id, checkpoint
        )

    # One activity may run a whole graph, in which each task is a step.
    key = attempt.key if attempt else "", config.get("checkpoint_ns") or ""
    thread = None if config.get("thread_id") is None else str(config["thread_id"])
    task = get_runtime().execution_info if _TASK_READER in config else None
    saver = config.get(CONFIG_KEY_CHECKPOINTER)
    if task and thread is not None and isinstance(saver, Checkpointer):
        blobs, loop, place = saver.blobs, saver.loop, partial(saver.place, thread, checkpoint)
    elif attempt:
        blobs, loop, place = attempt.sink.blobs, attempt.loop, partial(attempt.place, thread)
    else:
        return None
    if task is None:
        return StepCalls(blobs, loop, place, _execution(attempt), key, None, None)
    execution = _execution(config[_TASK_READER], task.node_attempt)
    return StepCalls(blobs, loop, place, execution, key, task.task_id, checkpoint)


def _execution(owner: object, attempt: int = 1) -> Execution:
    return _executions.setdefault(owner, {}).setdefault(attempt, Execution())
