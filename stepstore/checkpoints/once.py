"""`once` and `StepCache`: a retry of a step reuses the calls that had finished."""

import asyncio
import inspect
import logging
import typing
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

from langchain_core.caches import RETURN_VAL_TYPE, BaseCache
from langchain_core.outputs import ChatGeneration, Generation
from langgraph.config import get_config

from stepstore import upstream
from stepstore.checkpoints.outside import running_loop, wait_from_thread
from stepstore.checkpoints.records import pack_value, unpack_value
from stepstore.checkpoints.serde import AllowedTypes, StrictSerializer
from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.history_sink.attempt import Attempt, current_attempt
from stepstore.history_sink.places import Place
from stepstore.history_sink.values import Typed
from stepstore.storage_driver.handoff import seconds_left
from stepstore.text import name_digest

logger = logging.getLogger("stepstore")

_RECORD_SECONDS = 5.0


class _Calls:
    """The recorded calls of one activity."""

    def __init__(self) -> None:
        self.finished: dict[UUID, Typed] = {}
        self.locks: dict[UUID, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.asked: Counter[UUID] = Counter()
        self.unanswered: dict[UUID, list[int]] = defaultdict(list)


_calls: "WeakKeyDictionary[Attempt, _Calls]" = WeakKeyDictionary()


class _Step:
    def __init__(self, what: str) -> None:
        attempt = current_attempt.get()
        if attempt is None:
            raise ConfigurationError(
                f"{what} works only inside an activity, such as a node with execute_in='activity', "
                "on a worker whose client has store.plugin()."
            )
        self.attempt = attempt
        self.calls = _calls.setdefault(attempt, _Calls())
        self._task = self._thread = None
        if attempt.node is None:
            # One activity may run a whole graph, in which each task is a step.
            with suppress(RuntimeError):
                configurable = get_config().get("configurable", {})
                self._task = configurable.get("checkpoint_ns")
                self._thread = configurable.get("thread_id")

    def name(self, *parts: str) -> UUID:
        return name_digest(self.attempt.key, self._task or "", *parts)

    async def recall(self, name: UUID) -> Typed | None:
        if name in self.calls.finished or self.attempt.info.attempt == 1:
            return self.calls.finished.get(name)
        blobs = self.attempt.sink.blobs

        async def read() -> Typed | None:
            place = await self._place()
            row = await blobs.database.one(
                "SELECT blob FROM stepstore._call WHERE run = :run AND name = :name",
                {"run": place.run, "name": place.session.digest(name.bytes)},
            )
            return unpack_value(await blobs.reader.read(row["blob"])) if row else None

        return await blobs.persist(read, seconds_left())

    async def record(self, name: UUID, value: Typed) -> None:
        self.calls.finished[name] = value
        blobs = self.attempt.sink.blobs

        async def write() -> None:
            place = await self._place()
            batch = blobs.batch()
            blob = await batch.add(place.workflow or place.session, pack_value(value))
            await batch.commit(
                "INSERT INTO stepstore._call VALUES (:run, :name, :blob) ON CONFLICT DO NOTHING",
                {"run": place.run, "name": place.session.digest(name.bytes), "blob": blob},
            )

        try:
            await blobs.persist(write, min(_RECORD_SECONDS, seconds_left() / 2))
        except StepstoreError as error:
            # Failing the node would make certain of the second call that this is meant to spare.
            logger.warning("A finished call was not recorded, so a retry repeats it: %s", error)

    async def _place(self) -> Place:
        return await self.attempt.place(None if self._thread is None else str(self._thread))


def once(key: str, fn: Callable[[], Any], *, allowed_types: AllowedTypes = ()) -> Any:
    """Call `fn`, unless this step has done so under `key`; then return what it returned.

    Await it in an async node, where `fn` may be async; call it plainly in a sync one. Classes in
    `fn`'s return annotation are revived, and `allowed_types` lists any others.
    """
    step = _Step("stepstore.once")
    if not callable(fn):
        raise ConfigurationError("stepstore.once takes a function: once(key, lambda: call(...)).")
    name = step.name("once", str(key))
    serde = StrictSerializer([*allowed_types, *_returned_types(fn)])

    async def call() -> Any:
        async with step.calls.locks[name]:
            if not (value := await step.recall(name)):
                result = fn()
                value = serde.dumps_typed(await result if inspect.isawaitable(result) else result)
                await step.record(name, value)
        # Always the stored form, so that a first attempt sees just what a retry would.
        return serde.loads_typed(value)

    if running_loop() is step.attempt.loop:
        return call()
    if not (value := wait_from_thread(step.recall(name), step.attempt.loop)):
        value = serde.dumps_typed(fn())
        wait_from_thread(step.record(name, value), step.attempt.loop)
    return serde.loads_typed(value)


def _returned_types(fn: Callable[[], Any]) -> set[tuple[str, ...]]:
    try:
        hints = typing.get_type_hints(fn.func if isinstance(fn, partial) else fn)
    except (NameError, TypeError):
        return set()
    return upstream.types_within([hints["return"]]) if "return" in hints else set()


class StepCache(BaseCache):
    """A LangChain cache that lasts for one step: `ChatOpenAI(cache=stepstore.StepCache())`.

    The nth equal call of a retry gets the answer to the nth of the earlier attempt, so sampling
    one prompt several times still gives several answers. Outside an activity it caches nothing.
    """

    def __init__(self, *, allowed_types: AllowedTypes = ()) -> None:
        self._serde = StrictSerializer(allowed_types)

    async def alookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        if not current_attempt.get():
            return None
        step = _Step("StepCache")
        call = step.name("model", llm_string, prompt)
        nth = step.calls.asked[call] = step.calls.asked[call] + 1
        if value := await step.recall(name_digest(call.hex, str(nth))):
            return [_generation(*fields) for fields in self._serde.loads_typed(value)]
        step.calls.unanswered[call].append(nth)
        return None

    async def aupdate(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if not current_attempt.get():
            return
        step = _Step("StepCache")
        call = step.name("model", llm_string, prompt)
        if waiting := step.calls.unanswered[call]:
            # Taken apart, because a generation's own dump loses the class of its message.
            fields = [(g.text, g.generation_info, getattr(g, "message", None)) for g in return_val]
            name = name_digest(call.hex, str(waiting.pop(0)))
            await step.record(name, self._serde.dumps_typed(fields))

    def lookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        attempt = current_attempt.get()
        return wait_from_thread(self.alookup(prompt, llm_string), attempt.loop) if attempt else None

    def update(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if attempt := current_attempt.get():
            wait_from_thread(self.aupdate(prompt, llm_string, return_val), attempt.loop)

    def clear(self, **kwargs: Any) -> None:
        """There is nothing to clear: no entry outlives its step."""


def _generation(text: str, info: dict[str, Any] | None, message: Any) -> Generation:
    if message is None:
        return Generation(text=text, generation_info=info)
    return ChatGeneration(message=message, generation_info=info)
