"""The subclasses of LangGraph's loop that report to a GraphObserver, and the patches that use them."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from langgraph.pregel import _loop
from langgraph.types import PregelExecutableTask

from stepstore.upstream import keys, patch, table
from stepstore.upstream.langgraph import appended_to
from stepstore.upstream.observer import QUEUED_KEY, GraphObserver, LoopView

RunHere = Callable[[PregelExecutableTask, dict[str, Any]], Awaitable[Any]]
"""Runs a task as LangGraph does, with more keys for its `configurable`."""


class _Observed(_loop.PregelLoop):
    """What the synchronous and the async loop report alike."""

    checkpointer: Any
    submit: Any
    _invocation: Any = None
    _put_checkpoint_after_previous: Any

    def queue_through(self, submit: Any) -> None:
        """Take the function by which LangGraph queues work, and show the saver what it queues."""
        self.queued_puts: list[Any] = []
        self._from_cache: set[str] = set()
        self._queue = submit
        self.submit = self._show_and_queue if self.checkpointer else submit

    def put_writes(self, task_id: str, writes: Any, *, cached: bool = False, **more: Any) -> None:
        if cached:
            self._from_cache.add(task_id)
        super().put_writes(task_id, writes, cached=cached, **more)
        self._from_cache.discard(task_id)

    def _first(self, **options: Any) -> set[str] | None:
        configurable = self.config["configurable"]
        # A graph with `checkpointer=True` may find only what an earlier task left, and takes input.
        if configurable.get(keys.RETRYING) and (parents := self.checkpoint_metadata.get("parents")):
            is_same_task = parents == configurable["checkpoint_map"]
            configurable[keys.RESUMING] = configurable.get(keys.RESUMING) or is_same_task
        self.queue_through(self.submit)
        self._ordered_id = self.checkpoint["id"]
        if self.checkpointer:
            self._invocation = self.checkpointer.on_loaded(LoopView(self))
        return super()._first(**options)

    def _put_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._put_checkpoint(*args, **kwargs)
        self._order_new_id()  # With durability="exit", a checkpoint is made and not queued.

    def _order_new_id(self) -> None:
        if self.checkpointer and self.checkpoint["id"] != self._ordered_id:
            ordered = self.checkpointer.ordered_id(self.checkpoint_config, self.checkpoint["id"])
            self._ordered_id = self.checkpoint["id"] = ordered

    def _show_and_queue(self, work: Any, *args: Any, **kwargs: Any) -> Any:
        if work == self._put_checkpoint_after_previous:
            return self._queue_put(*args, **kwargs)
        if work == self.checkpointer_put_writes:
            return self._queue_writes(*args, **kwargs)
        return self._queue(work, *args, **kwargs)

    def _queue_put(
        self, previous: Any, writes: Any, config: Any, checkpoint: Any, *rest: Any
    ) -> Any:
        invocation = None
        # Any other is the empty parent that durability="exit" makes up for a new thread.
        if "source" in rest[0]:
            self._order_new_id()
            invocation, checkpoint["id"] = self._invocation, self.checkpoint["id"]
        config = _with_result(
            config, self.checkpointer.on_queued_put, invocation, config, checkpoint, *rest[:2]
        )
        put = self._queue(
            self._put_checkpoint_after_previous, previous, writes, config, checkpoint, *rest
        )
        self.queued_puts = [*self._unfinished_puts(), put]
        return put

    def _queue_writes(self, config: Any, writes: Any, task_id: str, *rest: Any) -> Any:
        about = self._invocation, getattr(self, "tasks", {}).get(task_id)
        if self.durability == "exit":  # These are saved long after their tasks, and are no steps.
            about = None, None
        show, is_from_cache = self.checkpointer.on_queued_writes, task_id in self._from_cache
        config = _with_result(config, show, *about, is_from_cache, config, writes, task_id, *rest)
        return self._queue(self.checkpointer_put_writes, config, writes, task_id, *rest)

    def _unfinished_puts(self) -> list[Any]:
        return [put for put in self.queued_puts if not put.done()]

    def _begin_superstep(self) -> list[Any]:
        """The put to wait for, if any. Each holds a serialized state, so few may be queued."""
        most = self._invocation and self.checkpointer.on_superstep(self._invocation)
        unfinished = self._unfinished_puts()
        return unfinished[:1] if most and len(unfinished) > most else []

    @property
    def _reports_its_end(self) -> bool:
        return self._invocation is not None and not self.checkpoint_ns


def _with_result(config: Any, serialize: Callable[..., object], *arguments: Any) -> Any:
    try:
        return {**config, QUEUED_KEY: serialize(*arguments)}
    except Exception as error:  # The saver raises it in the put, where LangGraph expects it.
        return {**config, QUEUED_KEY: error}


class SyncLoop(_Observed, _loop.SyncPregelLoop):
    def __enter__(self) -> Self:
        super().__enter__()
        if self._reports_its_end:
            self.checkpointer.on_started(self._invocation)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
        try:
            return super().__exit__(kind, error, traceback)
        except Exception as later:
            error = later
            raise
        finally:
            if self._reports_its_end:
                self.checkpointer.on_ended(self._invocation, error)

    def match_cached_writes(self) -> Sequence[PregelExecutableTask]:
        """LangGraph calls this before each superstep."""
        if overdue := self._begin_superstep():
            concurrent.futures.wait(overdue)
        return super().match_cached_writes()


class AsyncLoop(_Observed, _loop.AsyncPregelLoop):
    async def __aenter__(self) -> Self:
        await super().__aenter__()
        if self._reports_its_end:
            await self.checkpointer.aon_started(self._invocation)
        return self

    async def __aexit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
        try:
            return await super().__aexit__(kind, error, traceback)
        except Exception as later:
            error = later
            raise
        finally:
            if self._reports_its_end:
                await self.checkpointer.aon_ended(self._invocation, error)

    async def amatch_cached_writes(self) -> Sequence[PregelExecutableTask]:
        if overdue := self._begin_superstep():
            await asyncio.wait(overdue)
        return await super().amatch_cached_writes()


def install() -> None:
    patch(table.SAVERS, lambda attribute, original: _REPLACEMENTS[attribute](original))


def _choosing(observed: type) -> Callable[[Any], Any]:
    def replacement(plain: type) -> Callable[..., Any]:
        def new_loop(input: Any, **options: Any) -> Any:
            factory = options["config"]["configurable"].get(keys.LOOP_FACTORY)
            if factory and (hosted := factory(input, **options)):
                return hosted._pregel
            is_observed = isinstance(options["checkpointer"], GraphObserver)
            return (observed if is_observed else plain)(input, **options)

        return new_loop

    return replacement


def _naming_the_graph(apply_allowlist: Callable[..., Any]) -> Callable[..., Any]:
    def saver_for(graph: Any, saver: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(saver, GraphObserver):
            return saver.for_graph(graph)
        return apply_allowlist(graph, saver, *args, **kwargs)

    return saver_for


def _naming_updates(store_writes: Callable[..., Any]) -> Callable[..., Any]:
    def report_and_store(saver: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(saver, GraphObserver):
            _, saved, _, specs, writes = args[:5]
            state = dict(saved.checkpoint["channel_values"]) if saved else {}
            saver.on_update([task for *_, task in writes if task], state, appended_to(specs))
        return store_writes(saver, *args, **kwargs)

    return report_and_store


def _watching_tries(run_with_retry: Callable[..., Any]) -> Callable[..., Any]:
    def run(task: Any, *args: Any, **kwargs: Any) -> Any:
        return run_with_retry(_watched(task), *args, **kwargs)

    return run


def _dispatching(arun_with_retry: Callable[..., Any]) -> Callable[..., Any]:
    def run(
        task: Any, *args: Any, configurable: Any = None, **kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        def run_here(task: Any, configurable: Any) -> Any:
            return arun_with_retry(_watched(task), *args, configurable=configurable, **kwargs)

        runner = task.config["configurable"].get(keys.TASK_RUNNER)
        return runner(task, configurable, run_here) if runner else run_here(task, configurable)  # type: ignore[no-any-return]

    return run


def _watched(task: Any) -> Any:
    saver = task.config["configurable"].get(keys.CHECKPOINTER)
    if isinstance(saver, GraphObserver) and saver.watches_tasks:
        config = saver.reporting_reads(task.config)
        return replace(task, proc=_WatchedRunnable(task, saver), config=config)
    return task


@dataclass(frozen=True, slots=True)
class _WatchedRunnable:
    """The three methods of a task's runnable that LangGraph's retry loop calls."""

    task: Any
    saver: GraphObserver[Any]

    def invoke(self, *args: Any) -> Any:
        with self.saver.around_task(self.task):
            return self.task.proc.invoke(*args)

    async def ainvoke(self, *args: Any) -> Any:
        with self.saver.around_task(self.task):
            return await self.task.proc.ainvoke(*args)

    async def astream(self, *args: Any) -> AsyncIterator[Any]:
        with self.saver.around_task(self.task):
            async for chunk in self.task.proc.astream(*args):
                yield chunk


_REPLACEMENTS: dict[str, Callable[[Any], Any]] = {
    "SyncPregelLoop": _choosing(SyncLoop),
    "AsyncPregelLoop": _choosing(AsyncLoop),
    "_apply_checkpointer_allowlist": _naming_the_graph,
    "_store_or_fork_delta_writes": _naming_updates,
    "_astore_or_fork_delta_writes": _naming_updates,
    "run_with_retry": _watching_tries,
    "arun_with_retry": _dispatching,
}
