"""`once` and `StepCache`: a step that is retried or resumed reuses the calls that had finished."""

import inspect
import typing
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from langchain_core.caches import RETURN_VAL_TYPE, BaseCache
from langchain_core.outputs import ChatGeneration, Generation
from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from stepstore._util.concurrency import setting
from stepstore.checkpoints.calls import CallName, StepCalls, current_calls
from stepstore.checkpoints.leases import Lease
from stepstore.checkpoints.outside import running_loop, wait_from_thread
from stepstore.errors import ConfigurationError, StepstoreError, TooLargeError
from stepstore.upstream import langgraph as upstream
from stepstore.values.plain import Typed
from stepstore.values.serializer import AllowedTypes, StrictSerializer

_enclosing: ContextVar[tuple[CallName, ...]] = ContextVar("stepstore_once", default=())


class UnrecordableError(ApplicationError, StepstoreError, TypeError):
    """Temporal does not retry it, and nor does LangGraph's default policy, as it is a TypeError."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"A call has run, but its result cannot be recorded, so a retry would repeat it: {cause}"
            " Return plain data, a model or a dataclass, within `max_payload_size`.",
            type="UnrecordableError",
            non_retryable=True,
        )


def once(key: str, fn: Callable[[], Any], *, allowed_types: AllowedTypes = ()) -> Any:
    """Call `fn`, unless this step has done so under `key`; then return what it returned.

    While another attempt at the step is inside that call, this waits for its result.

    Await it in an async node, where `fn` may be async; call it plainly in a sync one. Outside
    Temporal and `store.checkpointer()` it just calls `fn`.

    Args:
        key: Tells this call from the step's others.
        fn: Takes no arguments.
        allowed_types: Classes whose own constructor may be called on a stored value.
    """
    step = current_calls()
    if step is None and (workflow.in_workflow() or activity.in_activity()):
        raise ConfigurationError(
            "Under Temporal, stepstore.once works only inside an activity, such as a node with "
            "execute_in='activity', on a worker whose client has store.plugin()."
        )
    if not callable(fn):
        raise ConfigurationError("stepstore.once takes a function: once(key, lambda: call(...)).")
    if step is None:
        return _awaited(fn) if running_loop() else fn()
    name = step.name("once", str(key))
    serde = StrictSerializer([*allowed_types, *_returned_types(fn)])
    lease = Lease()
    if name in _enclosing.get() and name not in step.execution.finished:
        raise ConfigurationError(
            "stepstore.once was called inside a call with the same key, and would wait for itself. "
            "Give each call its own key."
        )

    async def call() -> Any:
        async with step.execution.locks[name]:
            try:
                if not (value := await step.result_or_lease(name, lease)):
                    with setting(_enclosing, (*_enclosing.get(), name)):
                        result = await _awaited(fn)
                    value = await _record(step, name, serde, result, lease)
            finally:
                await step.release(lease)
        # Always the stored form, so that a first attempt sees just what a retry would.
        return serde.loads_typed(value)

    if (loop := running_loop()) and loop is step.loop:
        return call()
    # Temporal cancels a synchronous activity by raising in its thread. That would happen just as
    # a blocking call returns, and lose its result.
    shield = activity.shield_thread_cancel_exception if activity.in_activity() else nullcontext
    with shield():
        try:
            if not (value := wait_from_thread(step.result_or_lease(name, lease), step.loop)):
                with setting(_enclosing, (*_enclosing.get(), name)):
                    result = fn()
                value = wait_from_thread(_record(step, name, serde, result, lease), step.loop)
        finally:
            if step.loop:
                wait_from_thread(step.release(lease), step.loop)
    return serde.loads_typed(value)


async def _awaited(fn: Callable[[], Any]) -> Any:
    result = fn()
    return await result if inspect.isawaitable(result) else result


async def _record(
    step: StepCalls,
    name: CallName,
    serde: StrictSerializer,
    result: Any,
    lease: Lease | None = None,
) -> Typed:
    try:
        value = serde.dumps_typed(result)
    except Exception as error:
        raise UnrecordableError(f"{error}.") from error
    try:
        await step.record(name, value, lease)
    except TooLargeError as error:
        raise UnrecordableError(str(error)) from error
    return value


def _returned_types(fn: Callable[[], Any]) -> set[tuple[str, ...]]:
    try:
        hints = typing.get_type_hints(fn.func if isinstance(fn, partial) else fn)
    except (NameError, TypeError):
        return set()
    return upstream.types_within([hints["return"]]) if "return" in hints else set()


class StepCache(BaseCache):
    """A LangChain cache that lasts for one step: `ChatOpenAI(cache=stepstore.StepCache())`.

    The nth equal call of a retry gets the answer to the nth of the earlier attempt, so sampling
    one prompt several times still gives several answers. Where `once` cannot record, it caches
    nothing. `allowed_types` is as for `once`.
    """

    def __init__(self, *, allowed_types: AllowedTypes = ()) -> None:
        self._serde = StrictSerializer(allowed_types)

    async def alookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        if not (step := current_calls()):
            return None
        call, execution = step.name("model", llm_string, prompt), step.execution
        nth = execution.asked[call] = execution.asked[call] + 1
        if value := await step.recall(call.nth(nth)):
            return [_generation(*fields) for fields in self._serde.loads_typed(value)]
        execution.unanswered[call].append(nth)
        return None

    async def aupdate(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if not (step := current_calls()):
            return
        call = step.name("model", llm_string, prompt)
        if waiting := step.execution.unanswered[call]:
            fields = [(g.text, g.generation_info, getattr(g, "message", None)) for g in return_val]
            await _record(step, call.nth(waiting.pop(0)), self._serde, fields)

    def lookup(self, prompt: str, llm_string: str) -> RETURN_VAL_TYPE | None:
        step = current_calls()
        return wait_from_thread(self.alookup(prompt, llm_string), step.loop) if step else None

    def update(self, prompt: str, llm_string: str, return_val: RETURN_VAL_TYPE) -> None:
        if step := current_calls():
            wait_from_thread(self.aupdate(prompt, llm_string, return_val), step.loop)

    def clear(self, **kwargs: Any) -> None:
        """There is nothing to clear: no entry outlives its step."""


def _generation(text: str, info: dict[str, Any] | None, message: Any) -> Generation:
    if message is None:
        return Generation(text=text, generation_info=info)
    return ChatGeneration(message=message, generation_info=info)
