"""The private parts of LangGraph with which `store.graphs` runs one task outside its loop."""

import asyncio
import itertools
import weakref
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._config import get_async_callback_manager_for_config
from langgraph._internal._constants import PULL, PUSH
from langgraph._internal._replay import ReplayState
from langgraph._internal._runnable import RunnableSeq
from langgraph._internal._scratchpad import PregelScratchpad
from langgraph._internal._typing import MISSING
from langgraph.errors import GraphInterrupt
from langgraph.pregel import _algo, _runner, main
from langgraph.pregel._executor import AsyncBackgroundExecutor
from langgraph.pregel._messages import StreamMessagesHandler, ensure_message_ids
from langgraph.pregel._read import DEFAULT_BOUND, PregelNode
from langgraph.pregel._retry import _should_retry_on
from langgraph.pregel._tools import StreamToolCallHandler
from langgraph.pregel._write import ChannelWrite
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime
from langgraph.types import PregelExecutableTask

from stepstore.upstream import channels as reserved
from stepstore.upstream import keys
from stepstore.upstream.loops import AsyncLoop

__all__ = [
    "DEFAULT_BOUND",
    "MISSING",
    "ChannelWrite",
    "PregelNode",
    "ReplayState",
    "StreamMessagesHandler",
    "StreamToolCallHandler",
    "ensure_message_ids",
]

should_retry_on = _should_retry_on

Chunk = tuple[tuple[str, ...], str, Any]
"""What a loop streams: the namespace, the mode and the data."""


def reads_state(task: Any) -> bool:
    """Whether it is a node whose input is the graph's state, and not the argument of a Send."""
    return bool(task.path[0] == PULL and len(task.path) == 2)


def is_call(task: Any) -> bool:
    """Whether it is a Functional API task, and not a node."""
    return bool(task.path[0] == PUSH and task.path[-1] is True)


def as_part(graph: Any, chunk: Chunk) -> dict[str, Any]:
    """A chunk as `astream(version="v2")` gives it."""
    mappers = getattr(graph, "_output_mapper", None), getattr(graph, "_state_mapper", None)
    modes: Any = [chunk[1]]
    parts = main._output(modes, (), True, [chunk].pop, IndexError, "v2", *mappers)
    return next(parts)  # type: ignore[no-any-return]


def replay_state(checkpoint_id: str, visited: Sequence[str]) -> ReplayState:
    replay = ReplayState(checkpoint_id)
    visited_by(replay).update(visited)
    return replay


def visited_by(replay: ReplayState) -> set[str]:
    """The subgraphs that a replay from an old checkpoint has already taken back in time."""
    return replay._visited_ns


def scratchpad(
    step: int, stop: int, resume: list[Any], get_null_resume: Callable[[bool], Any], calls: int
) -> PregelScratchpad:
    """A task's scratchpad. Its Functional API calls are numbered from `calls`."""
    return PregelScratchpad(
        step=step,
        stop=stop,
        call_counter=itertools.count(calls).__next__,
        interrupt_counter=itertools.count().__next__,
        subgraph_counter=itertools.count().__next__,
        resume=resume,
        get_null_resume=get_null_resume,
    )


def with_new_counters(pad: PregelScratchpad) -> PregelScratchpad:
    """For a retry that meets its questions and its graphs again. Its calls go on counting."""
    interrupts, subgraphs = itertools.count().__next__, itertools.count().__next__
    return replace(pad, interrupt_counter=interrupts, subgraph_counter=subgraphs)


def node_input(node: PregelNode, channels: Any, managed: Any, pad: PregelScratchpad) -> Any:
    return _algo._proc_input(
        node, managed, channels, for_execution=True, scratchpad=pad, input_cache=None
    )


def reader(
    channels: Any,
    managed: Any,
    pad: PregelScratchpad,
    writes: deque[Any],
    fresh_reads: Counter[str],
) -> Any:
    """The function under `keys.READ`. It touches only the channels that it is asked for.

    `fresh_reads` counts how often the writes were applied to a copy of each, as for a router.
    """

    def read(select: list[str] | str, fresh: bool = False) -> Any:
        names = [select] if isinstance(select, str) else select
        chosen = {name: channels[name] for name in names if name in channels}
        fresh_reads.update(list(chosen) if fresh else ())
        task = _algo.PregelTaskWrites((), "", writes, ())
        return _algo.local_read(pad, chosen, managed, task, select, fresh)

    return read


def as_context(graph: Any, given: Any) -> Any:
    """A call's context as the graph's nodes get it."""
    return main._coerce_context(graph.context_schema, given)


def server_info(config: RunnableConfig) -> Any:
    return main._build_server_info(config, Runtime())


def stream_of(put: Callable[[Chunk], None], modes: Any) -> StreamProtocol:
    return StreamProtocol(put, set(modes))


def callback_manager(config: Any) -> Any:
    manager = get_async_callback_manager_for_config(config)
    manager.add_metadata({"ls_integration": "langgraph", **manager.metadata})
    return manager


def in_sequence(steps: Sequence[Runnable[Any, Any]], node: PregelNode) -> Runnable[Any, Any]:
    return RunnableSeq(*steps, trace_policy=node.trace_policy) if steps[1:] else steps[0]


class TaskCalls(AsyncLoop):
    """Enough of a loop to run the Functional API tasks that code in an activity calls."""

    def __init__(
        self,
        graph: Any,
        config: RunnableConfig,
        *,
        checkpoint_version: int,
        pending_writes: list[Any],
        channels: Mapping[str, Any],
        managed: Any,
        pad: PregelScratchpad,
        **options: Any,
    ) -> None:
        super().__init__(
            None,
            config={"configurable": {**config["configurable"], keys.TASK_ID: ""}},
            cache=graph.cache,
            nodes=graph.nodes,
            specs=graph.channels,
            trigger_to_nodes=graph.trigger_to_nodes,
            output_keys=graph.stream_channels_asis,
            retry_policy=graph.retry_policy,
            cache_policy=graph.cache_policy,
            durability="async",
            **options,
        )
        checkpoint: Any = {"v": checkpoint_version, "id": config["configurable"]["checkpoint_id"]}
        self.checkpoint = checkpoint | {"channel_versions": {}, "channel_values": {}}
        self.checkpoint_pending_writes = pending_writes
        self.channels, self.managed, self.step, self.stop = channels, managed, pad.step, pad.stop
        self.tasks = {}
        self.is_replaying = False
        self._written_task_ids = set()
        self._reapplied_task_ids = set()


async def run_task(task: PregelExecutableTask, calls: Callable[[], Awaitable[TaskCalls]]) -> None:
    """Run a task once, with its timeout. `calls` is asked only if the task calls another."""
    made: list[asyncio.Task[TaskCalls]] = []

    async def make_loop() -> TaskCalls:
        loop = await calls()
        loop.queue_through(submit)
        return loop

    async def schedule(*push: Any) -> Any:
        made[:] = made or [asyncio.ensure_future(make_loop())]
        return await (await made[0]).aaccept_push(*push)

    def put_writes(task_id: str, writes: Any) -> None:
        if task_id != task.id:
            made[0].result().put_writes(task_id, writes)
        elif writes[0][0] == reserved.INTERRUPT:
            asked.append(writes[0][1])

    asked: list[Any] = []
    async with AsyncBackgroundExecutor(task.config) as bound:
        submit = partial(bound)
        runner = _runner.PregelRunner(
            submit=weakref.ref(submit), put_writes=weakref.ref(put_writes)
        )
        try:
            async for _ in runner.atick([task], schedule_task=schedule):
                pass
        except GraphInterrupt as error:
            # The runner's has a question twice if the task passed it on from one that it called.
            raise GraphInterrupt(asked[0]) if asked else error from None
