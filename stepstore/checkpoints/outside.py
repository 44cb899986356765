"""Where a call that does I/O may run: outside workflows, and on the store's event loop."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from temporalio import workflow

from stepstore.errors import ConfigurationError

T = TypeVar("T")


def wait_from_thread(
    coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None
) -> T:
    if loop is None:
        raise ConfigurationError("The store is not open. Use `async with Stepstore(...) as store`.")
    if loop.is_closed():
        raise ConfigurationError(
            "The event loop that opened this store has ended, as it does when `asyncio.run` "
            "returns. Make synchronous calls from a thread while `async with Stepstore(...)` runs."
        )
    if running_loop() is loop:
        raise ConfigurationError(
            "A synchronous call here would block the store's own event loop. Use the async "
            "method (ainvoke, aget_state, aget_tuple), or call from another thread."
        )
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def refuse_in_workflow() -> None:
    if workflow.in_workflow():
        raise ConfigurationError(
            "store.checkpointer() does I/O, which a workflow may not. "
            "Inside a workflow, use stepstore.WorkflowSaver()."
        )
