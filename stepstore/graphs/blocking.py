"""Lets synchronous code, such as an entrypoint that calls `task().result()`, run in a workflow.

The code gets a thread of its own, but that thread and the workflow's never run at the same time:
each waits while the other has the turn. So the order of everything is the same on replay.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from temporalio import workflow

from stepstore.errors import ConfigurationError
from stepstore.upstream import pregel
from stepstore.upstream.temporal import join_workflow

T = TypeVar("T")

_NETWORK = ("getaddrinfo", "create_connection", "sock_connect")


def prepare_event_loop() -> None:
    """Give this workflow's loop the two methods that LangGraph needs and Temporal's lacks."""
    loop: Any = asyncio.get_running_loop()
    if "run_in_executor" in vars(loop):
        return
    refuse = loop.run_in_executor

    def run_in_executor(executor: Any, function: Callable[..., Any], *args: Any) -> Any:
        if not pregel.loop_factory.get():
            return refuse(executor, function, *args)
        return loop.create_task(_run(partial(function, *args)))

    loop.run_in_executor = run_in_executor
    loop.call_soon_threadsafe = loop.call_soon
    for name in _NETWORK:
        setattr(loop, name, partial(_refuse_network, getattr(loop, name)))


def _refuse_network(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Temporal's loop would raise a NotImplementedError with no message."""
    if not pregel.loop_factory.get():
        return original(*args, **options)
    raise ConfigurationError(
        "This code runs in the workflow, where it cannot use the network. Make the call in a "
        "@task or a node, or give the entrypoint the activity option execute_in='activity'."
    )


async def _run(function: Callable[[], T]) -> T:
    loop = asyncio.get_running_loop()
    requests: SimpleQueue[tuple[bool, Any]] = SimpleQueue()
    replies: SimpleQueue[Callable[[], Any]] = SimpleQueue()

    def wait(work: Callable[[], Awaitable[Any]]) -> Any:
        requests.put((False, work))
        return replies.get()()

    def body() -> None:
        join_workflow(loop)
        pregel.blocking_code.wait = wait
        try:
            result = function()
            requests.put((True, lambda: result))
        except BaseException as error:
            requests.put((True, partial(_raise, error)))

    threading.Thread(target=body, name="stepstore-workflow-code", daemon=True).start()
    while True:
        is_done, work = requests.get()
        if is_done:
            return work()  # type: ignore[no-any-return]
        try:
            value = await work()
            replies.put(partial(lambda given: given, value))
        except BaseException as error:  # A cancellation or an eviction unwinds the code too.
            replies.put(partial(_raise, error))


def current_wait() -> Callable[[Callable[[], Awaitable[Any]]], Any] | None:
    """In synchronous workflow code: runs an async function in the workflow, and waits for it."""
    return getattr(pregel.blocking_code, "wait", None)


def _raise(error: BaseException) -> None:
    raise error


def either_way(call: Callable[..., asyncio.Future[Any]]) -> Callable[..., Any]:
    """Wrap LangGraph's function that starts a task, so that synchronous code can use it too."""

    def start(*args: Any, **options: Any) -> Any:
        if not workflow.in_workflow():
            raise ConfigurationError(
                "An entrypoint's body runs in the workflow, and cannot call a task from another "
                "thread. Tasks run in parallel as it is: call them all, and then wait for each."
            )
        if not (wait := current_wait()):
            return call(*args, **options)

        async def in_workflow() -> asyncio.Future[Any]:
            return call(*args, **options)

        return BlockingFuture(wait(in_workflow), wait)

    return start


class BlockingFuture:
    """What a @task returns to synchronous code."""

    def __init__(self, future: asyncio.Future[Any], wait: Callable[..., Any]) -> None:
        self._future = future
        self._wait = wait
        self.done, self.cancel, self.cancelled = future.done, future.cancel, future.cancelled

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return self._future.result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            self._wait(lambda: asyncio.wait([self._future], timeout=timeout))
        if not self.done():
            raise TimeoutError
        return self._future.exception()

    def add_done_callback(self, callback: Callable[["BlockingFuture"], object]) -> None:
        self._future.add_done_callback(lambda _: callback(self))

    @property
    def _condition(self) -> Any:
        raise ConfigurationError(
            "concurrent.futures.wait and as_completed would block the workflow. Call `.result()` "
            "on each task, or make the entrypoint async and use temporalio.workflow.as_completed."
        )
