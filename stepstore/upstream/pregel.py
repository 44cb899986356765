"""The private parts of LangGraph's loop that `store.graphs` builds on.

`HostedLoop` takes the place of the loop and decides where each task runs. In an activity,
`run_task` runs one task as the loop would have.
"""

import asyncio
import itertools
import weakref
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal import _constants, _runnable
from langgraph._internal._config import get_async_callback_manager_for_config
from langgraph._internal._replay import ReplayState
from langgraph._internal._scratchpad import PregelScratchpad
from langgraph._internal._typing import MISSING
from langgraph.errors import GraphInterrupt
from langgraph.pregel import _algo, _loop, _runner, main
from langgraph.pregel._executor import AsyncBackgroundExecutor
from langgraph.pregel._io import read_channels
from langgraph.pregel._messages import StreamMessagesHandler, ensure_message_ids
from langgraph.pregel._read import DEFAULT_BOUND, PregelNode
from langgraph.pregel._retry import _should_retry_on
from langgraph.pregel._task_status import read_task_statuses
from langgraph.pregel._tools import StreamToolCallHandler
from langgraph.pregel._write import ChannelWrite
from langgraph.pregel.protocol import StreamProtocol
from langgraph.runtime import Runtime
from langgraph.types import Command, PregelExecutableTask

from stepstore.upstream.langgraph import setting
from stepstore.upstream.saver_hooks import prepare_savers

__all__ = [
    "DEFAULT_BOUND",
    "MISSING",
    "ChannelWrite",
    "PregelNode",
    "ReplayState",
    "StreamMessagesHandler",
    "StreamToolCallHandler",
    "ensure_message_ids",
    "setting",
]

RunnableSeq = _runnable.RunnableSeq
should_retry_on = _should_retry_on

# Reserved channels.
ERROR = _constants.ERROR
INTERRUPT = _constants.INTERRUPT
NO_WRITES = _constants.NO_WRITES
PREVIOUS = _constants.PREVIOUS
RESUME = _constants.RESUME
RETURN = _constants.RETURN
TASKS = _constants.TASKS
NULL_TASK_ID = _constants.NULL_TASK_ID
PULL = _constants.PULL
PUSH = _constants.PUSH

# Keys of `configurable`. All of them start with PRIVATE_KEY.
PRIVATE_KEY = "__pregel_"
CHECKPOINTER = _constants.CONFIG_KEY_CHECKPOINTER
DURABILITY = _constants.CONFIG_KEY_DURABILITY
NODE_ERROR = _constants.CONFIG_KEY_NODE_ERROR
READ = _constants.CONFIG_KEY_READ
READ_STATE = _constants.CONFIG_KEY_READ_STATE
REPLAY_STATE = _constants.CONFIG_KEY_REPLAY_STATE
RESUME_MAP = _constants.CONFIG_KEY_RESUME_MAP
RESUMING = _constants.CONFIG_KEY_RESUMING
RUNTIME = _constants.CONFIG_KEY_RUNTIME
SCRATCHPAD = _constants.CONFIG_KEY_SCRATCHPAD
SEND = _constants.CONFIG_KEY_SEND
STREAM = _constants.CONFIG_KEY_STREAM
TASK_ID = _constants.CONFIG_KEY_TASK_ID
RETRYING = f"{PRIVATE_KEY}stepstore_retrying"
"""Set in a node's retry: a graph that an earlier attempt began goes on from its checkpoint."""
_LOOP = f"{PRIVATE_KEY}stepstore_loop"

Chunk = tuple[tuple[str, ...], str, Any]
"""What a loop streams: the namespace, the mode and the data."""
RunHere = Callable[[PregelExecutableTask, dict[str, Any]], Awaitable[Any]]
"""Runs a task as LangGraph does, with more keys for its `configurable`."""

loop_factory: ContextVar[Callable[..., "HostedLoop | None"] | None] = ContextVar(
    "loop", default=None
)
"""Set where a hosted loop is about to start. It gives None for any other graph."""
before_start: ContextVar[Callable[[Any], None] | None] = ContextVar("before_start", default=None)
"""Called with each loop of a graph that a node calls, once that has loaded its checkpoint."""
around_calls: ContextVar[Callable[[PregelExecutableTask], PregelExecutableTask] | None] = (
    ContextVar("around_calls", default=None)
)
"""Gives what to run in place of each Functional API task of a loop that is not hosted."""


class HostedLoop(_loop.AsyncPregelLoop):
    """A subclass supplies `start` and `run_task`, and keeps to `max_concurrency` itself."""

    is_muted = False
    """While this is set, the loop streams nothing."""
    last_values: Any = MISSING
    """Its latest chunk of the mode `values`. Unless another follows, `ainvoke` returns that."""

    def __init__(self, input: Any, *, config: RunnableConfig, **options: Any) -> None:
        config["configurable"][_LOOP] = weakref.ref(self)
        super().__init__(input, config=config, **options)

    def start(self, proceed: Callable[[], None]) -> None:
        """Called once the checkpoint is loaded. `proceed` applies the input, or resumes."""
        raise NotImplementedError

    async def run_task(
        self, task: PregelExecutableTask, configurable: dict[str, Any], run_here: RunHere
    ) -> Any:
        raise NotImplementedError

    def pending_interrupts(self) -> dict[str, tuple[Any, ...]]:
        """The interrupts that each task is waiting on."""
        statuses = read_task_statuses(self.checkpoint_pending_writes).items()
        return {key: each.pending_interrupts for key, each in statuses if each.pending_interrupts}

    def read_output(self) -> Any:
        return read_channels(self.channels, self.output_keys)

    def resume_in_place(self, proceed: Callable[[], None]) -> None:
        """Go on from the loaded checkpoint with no input, no fork and no word to the callbacks."""
        self.input = None
        self._addressed = self._addressed_checkpoint_superseded = False
        self.config["configurable"][RESUMING] = True
        proceed()
        self._graph_lifecycle_events.clear()

    def keep_finished_handlers(self) -> None:
        """After a resume, LangGraph would run an error handler again that had returned."""
        tasks = {key: task for key, task in self.tasks.items() if not task.writes}
        self._reapply_writes_to_succeeded_nodes(tasks)

    @property
    def forced_snapshots(self) -> set[str]:
        """The DeltaChannels that its next checkpoint must hold whole."""
        return self._delta_channels_forced_snapshot

    @property
    def written_tasks(self) -> set[str]:
        """The tasks that have written in this run, and not only in an earlier one."""
        return self._written_task_ids

    def _first(self, **options: Any) -> set[str] | None:
        first, updated = super()._first, []
        # Behind this semaphore, the saver's calls would wait for tasks that wait for the saver.
        self.submit.__self__.semaphore = None  # type: ignore[attr-defined]
        self.start(lambda: updated.append(first(**options)))
        return updated[0]

    def _emit(self, mode: Any, values: Any, *args: Any, **options: Any) -> None:
        def noted(*args: Any, **options: Any) -> Iterator[Any]:
            for each in values(*args, **options):
                self.last_values = each
                yield each

        if not self.is_muted:
            super()._emit(mode, noted if mode == "values" else values, *args, **options)


def is_call(task: Any) -> bool:
    """Whether it is a Functional API task, and not a node."""
    return bool(task.path[0] == PUSH and task.path[-1] is True)


def would_resume(loop: Any) -> bool:
    """Whether a loop that has yet to start goes on with its checkpoint's tasks."""
    resumes = loop.input is None or isinstance(loop.input, Command)
    return bool(loop.config["configurable"].get(RESUMING, resumes))


@cache
def install() -> None:
    """Patch LangGraph. Graphs that run outside `store.graphs` behave as before."""
    prepare_savers()  # First, so that a hosted loop sees each task before the savers' patch does.
    _host_loops()
    _continue_on_retry()


def _host_loops() -> None:
    run_with_retry = _runner.arun_with_retry  # type: ignore[attr-defined]

    def make_loop(*args: Any, **options: Any) -> Any:
        factory = loop_factory.get()
        return (factory and factory(*args, **options)) or _loop.AsyncPregelLoop(*args, **options)

    @wraps(run_with_retry)
    def dispatch(
        task: Any, retry_policy: Any, stream: bool = False, configurable: Any = None
    ) -> Coroutine[Any, Any, Any]:
        def run_here(task: Any, configurable: Any) -> Coroutine[Any, Any, Any]:
            return run_with_retry(task, retry_policy, stream=stream, configurable=configurable)

        # A graph that a node calls inherits the key, but has tasks of its own.
        host = task.config["configurable"].get(_LOOP)
        if host and (loop := host()) and task.id in loop.tasks:
            return loop.run_task(task, configurable, run_here)  # type: ignore[no-any-return]
        around = around_calls.get()
        return run_here(around(task) if around and is_call(task) else task, configurable)

    main.AsyncPregelLoop = make_loop  # type: ignore[attr-defined,assignment]
    _runner.arun_with_retry = dispatch  # type: ignore[attr-defined]


def _continue_on_retry() -> None:
    first = _loop.PregelLoop._first

    @wraps(first)
    def first_or_continue(loop: Any, **options: Any) -> Any:
        configurable = loop.config["configurable"]
        # A graph with `checkpointer=True` may find only what an earlier task left, and takes input.
        if configurable.get(RETRYING) and (parents := loop.checkpoint_metadata.get("parents")):
            configurable[RESUMING] = (
                configurable.get(RESUMING) or parents == configurable["checkpoint_map"]
            )
        if (check := before_start.get()) and not isinstance(loop, HostedLoop):
            check(loop)
        return first(loop, **options)

    _loop.PregelLoop._first = first_or_continue  # type: ignore[method-assign,assignment]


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
    """The function under READ. It touches only the channels that it is asked for.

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


class TaskCalls(_loop.AsyncPregelLoop):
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
            config={"configurable": {**config["configurable"], TASK_ID: ""}},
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

    async def schedule(*push: Any) -> Any:
        made[:] = made or [asyncio.ensure_future(calls())]
        loop = await made[0]
        loop.submit = submit
        return await loop.aaccept_push(*push)

    def put_writes(task_id: str, writes: Any) -> None:
        if task_id != task.id:
            made[0].result().put_writes(task_id, writes)
        elif writes[0][0] == INTERRUPT:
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
