"""LangGraph's loop for `store.graphs`, which decides where each task runs and can reload the loop."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

from langgraph._internal._typing import MISSING
from langgraph.pregel._io import read_channels
from langgraph.pregel._task_status import read_task_statuses
from langgraph.types import Interrupt
from langgraph.types import PregelExecutableTask as Task

from stepstore.upstream import keys
from stepstore.upstream.loops import AsyncLoop, RunHere
from stepstore.upstream.observer import LoopView, PendingWrite, Write


class HostedLoop(LoopView):
    """A subclass supplies the methods that raise here, and keeps to `max_concurrency` itself."""

    is_muted = False
    """While this is set, the loop streams nothing."""
    last_values: Any = MISSING
    """Its latest chunk of the mode `values`. Unless another follows, `ainvoke` returns that."""

    def __init__(self, input: Any, **options: Any) -> None:
        configurable = options["config"]["configurable"]
        del configurable[keys.LOOP_FACTORY]  # A graph that a node calls is not hosted.
        configurable[keys.TASK_RUNNER] = partial(_run_own_task, weakref.ref(self))
        super().__init__(_Hosted(self, input, **options))
        self.manager = options["manager"]
        """LangChain's run manager, for tracing."""
        self._own_stream = options["stream"]

    # LangGraph's loop calls these, in this order.

    def address_to_load(self) -> dict[str, str]:
        """Keys of `configurable` that say which checkpoint it starts from."""
        raise NotImplementedError

    def start(self, proceed: Callable[[], None]) -> None:
        """The checkpoint is loaded. `proceed` applies the input, or resumes."""
        raise NotImplementedError

    def make_tasks(self, proceed: Callable[[], bool]) -> bool:
        """`proceed` makes the next superstep's tasks, and says whether they are to run."""
        raise NotImplementedError

    def before_tasks(self) -> None:
        """The cache has answered what it can. This also comes for each task that a node calls."""
        raise NotImplementedError

    async def run_task(self, task: Task, configurable: Any, run_here: RunHere) -> Any:
        raise NotImplementedError

    def on_call(self, task: Task) -> None:
        """A node has called a Functional API task, which has yet to run."""
        raise NotImplementedError

    def put_writes(
        self, task_id: str, writes: Sequence[Write], proceed: Callable[[], None]
    ) -> None:
        """`proceed` saves and streams them."""
        raise NotImplementedError

    def on_handled(self, failed: Task, error: BaseException, handler: Task | None) -> None:
        """A failed task's error has gone to its error handler."""
        raise NotImplementedError

    def after_tasks(self) -> None:
        """All tasks have ended, and their writes have yet to be applied."""
        raise NotImplementedError

    def on_exit(self, error: BaseException | None) -> None:
        raise NotImplementedError

    # What the subclass may read.

    @property
    def step(self) -> int:
        return self._pregel.step

    @property
    def last_step(self) -> int:
        """Where the recursion limit ends it."""
        return self._pregel.stop

    @property
    def metadata(self) -> Any:
        """That of its checkpoint."""
        return self._pregel.checkpoint_metadata

    @property
    def made_checkpoint(self) -> bool:
        """Whether the current checkpoint is new, so that nothing can have run from it before."""
        return bool(self.checkpoint["id"] != self._pregel.checkpoint_id_saved)

    @property
    def is_replaying(self) -> bool:
        """Whether it runs the tasks of an old checkpoint again."""
        return self._pregel.is_replaying

    @property
    def forced_snapshots(self) -> set[str]:
        """The DeltaChannels that its next checkpoint must hold whole."""
        return self._pregel._delta_channels_forced_snapshot

    @property
    def written_tasks(self) -> set[str]:
        """The tasks that have written in this run, and not only in an earlier one."""
        return self._pregel._written_task_ids

    def pending_interrupts(self) -> dict[str, tuple[Interrupt, ...]]:
        """The interrupts that each task is waiting on."""
        statuses = read_task_statuses(self.pending_writes).items()
        return {key: each.pending_interrupts for key, each in statuses if each.pending_interrupts}

    # How the subclass puts a reloaded loop back where it stood.

    def replace_checkpoint(self, checkpoint: Any, metadata: Any, step: int) -> None:
        """For a loop without a saver, which has loaded an empty one."""
        loop = self._pregel
        loop.checkpoint, loop.checkpoint_metadata, loop.step = checkpoint, metadata, step
        loop.checkpoint_id_saved = checkpoint["id"]

    def resume_in_place(self, proceed: Callable[[], None], last_step: int) -> None:
        """Go on from the loaded checkpoint with no input, no fork and no word to the callbacks."""
        loop = self._pregel
        loop.input = None
        loop._addressed = loop._addressed_checkpoint_superseded = False
        self.config["configurable"][keys.RESUMING] = True
        proceed()
        loop._graph_lifecycle_events.clear()
        loop.stop = last_step

    def replace_pending_writes(self, writes: list[PendingWrite]) -> None:
        self._pregel.checkpoint_pending_writes = writes

    def keep_finished_handlers(self) -> None:
        """After a resume, LangGraph would run an error handler again that had returned."""
        tasks = {key: task for key, task in self.tasks.items() if not task.writes}
        self._pregel._reapply_writes_to_succeeded_nodes(tasks)

    def repeat_last_values(self) -> None:
        """Give a subgraph's caller the chunk that it missed, but not the readers around that."""
        loop = self._pregel
        self.last_values = read_channels(loop.channels, loop.output_keys)
        if loop.is_nested:
            self._own_stream((loop.checkpoint_ns, "values", self.last_values))

    def replace_channel(self, name: str, channel: Any) -> None:
        """For a value that a node changed in place, in another process."""
        self.channels[name] = channel
        # In one process the change shows in this chunk too, which may become the graph's output.
        has_keys = not isinstance(self._pregel.output_keys, str)
        if has_keys and isinstance(self.last_values, dict) and name in self.last_values:
            self.last_values[name] = channel.get()

    _pregel: "_Hosted"


def _run_own_task(
    host: "weakref.ref[HostedLoop]", task: Task, configurable: Any, run_here: RunHere
) -> Any:
    # A graph that a node calls inherits this function, but has tasks of its own.
    if (loop := host()) and task.id in loop.tasks:
        return loop.run_task(task, configurable, run_here)
    return run_here(task, configurable)


class _Hosted(AsyncLoop):
    def __init__(self, host: HostedLoop, input: Any, **options: Any) -> None:
        self._host = host
        super().__init__(input, **options)

    async def __aenter__(self) -> Self:
        configurable = self.checkpoint_config["configurable"] | self._host.address_to_load()
        self.checkpoint_config = self.checkpoint_config | {"configurable": configurable}
        return await super().__aenter__()

    async def __aexit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
        self._host.on_exit(error)
        return await super().__aexit__(kind, error, traceback)

    def tick(self) -> bool:
        return self._host.make_tasks(super().tick)

    async def amatch_cached_writes(self) -> Sequence[Task]:
        matched = await super().amatch_cached_writes()
        self._host.before_tasks()
        return matched

    async def aaccept_push(self, *args: Any, **kwargs: Any) -> Task | None:
        called = await super().aaccept_push(*args, **kwargs)
        if called and not called.writes:
            self._host.on_call(called)
        return called

    def put_writes(self, task_id: str, writes: Any, **options: Any) -> None:
        proceed = partial(super().put_writes, task_id, writes, **options)
        self._host.put_writes(task_id, writes, proceed)

    async def aschedule_error_handler(self, failed_task: Task, error: BaseException) -> Task | None:
        handler = await super().aschedule_error_handler(failed_task, error)
        self._host.on_handled(failed_task, error, handler)
        return handler

    def after_tick(self) -> None:
        self._host.after_tasks()
        super().after_tick()

    def _first(self, **options: Any) -> set[str] | None:
        first, updated = super()._first, []
        # Behind this semaphore, the saver's calls would wait for tasks that wait for the saver.
        self.submit.__self__.semaphore = None
        self._host.start(lambda: updated.append(first(**options)))
        return updated[0]

    def _emit(self, mode: Any, values: Any, *args: Any, **options: Any) -> None:
        def noted(*args: Any, **options: Any) -> Iterator[Any]:
            for each in values(*args, **options):
                self._host.last_values = each
                yield each

        if not self._host.is_muted:
            super()._emit(mode, noted if mode == "values" else values, *args, **options)
