"""Applies the activity options for all nodes to a node or a task that has no activity."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from langgraph.types import PregelExecutableTask

from stepstore.errors import NodeLostError
from stepstore.graphs.runner import options
from stepstore.graphs.runner.options import Options
from stepstore.upstream import keys, pregel
from stepstore.upstream.loops import RunHere

Invoke = Callable[[Any, Any], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Proc:
    """The methods of a task's runnable that LangGraph's retry loop calls."""

    ainvoke: Invoke

    async def astream(self, input: Any, config: Any) -> AsyncIterator[Any]:
        yield await self.ainvoke(input, config)


def with_proc(task: PregelExecutableTask, invoke: Invoke) -> PregelExecutableTask:
    return replace(task, proc=Proc(invoke))  # type: ignore[arg-type]


def as_retry(task: PregelExecutableTask, config: Any) -> Any:
    """The config of a later try, in which a graph that an earlier one began goes on."""
    first = task.config["configurable"]
    again = {
        keys.SCRATCHPAD: pregel.with_new_counters(first[keys.SCRATCHPAD]),
        keys.RESUMING: first.get(keys.RESUMING, False),
        keys.RETRYING: True,
    }
    return config | {"configurable": config["configurable"] | again}


def for_calls(given: Options, task: PregelExecutableTask, configurable: Any, run: RunHere) -> Any:
    """A `keys.TASK_RUNNER` that limits each Functional API task."""
    return run(limited(given, task) if pregel.is_call(task) else task, configurable)


def limited(given: Options, task: PregelExecutableTask) -> PregelExecutableTask:
    """As in an activity, a try that takes too long is lost, and the task starts again."""
    if (policy := given.get("retry_policy")) and not task.retry_policy:
        task = replace(task, retry_policy=[options.as_graph_policy(policy)])
    each, total = (given.get(f"{start}_to_close_timeout") for start in ("start", "schedule"))
    if not (each or total):
        return task
    loop, invoke = asyncio.get_running_loop(), task.proc.ainvoke
    end = loop.time() + total.total_seconds() if total else float("inf")

    async def in_time(input: Any, config: Any) -> Any:
        lost = 0
        while True:
            deadline = min(end, loop.time() + each.total_seconds()) if each else end
            try:
                async with asyncio.timeout_at(deadline) as limit:
                    return await invoke(input, config)
            except TimeoutError:
                if not limit.expired():
                    raise
            lost += 1
            if deadline == end or lost >= options.most_lost(given):
                raise NodeLostError(
                    f"The node {task.name!r} took longer than the activity options allow, {lost} "
                    f"time{'s' * (lost > 1)}."
                )
            task.writes.clear()
            config = as_retry(task, config)

    return with_proc(task, in_time)
