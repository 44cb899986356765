"""Patches by which LangGraph tells a saver what its interface does not.

They do nothing for a graph without one of our savers.
"""

import asyncio
import concurrent.futures
import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary, proxy

from stepstore._util.states import outer_copy, with_own_last_messages
from stepstore.upstream import module, require
from stepstore.upstream.langgraph import (
    LOADED_AT_KEY,
    SAVER_KEY,
    SENDS_CHANNEL,
    appended_to,
    is_state,
    setting,
    types_of,
)

_UPDATE_WRITERS = ("_store_or_fork_delta_writes", "_astore_or_fork_delta_writes")
_CHECKPOINT_MAKERS = ("langgraph.pregel._loop", "langgraph.pregel.main")
_EXECUTORS = ("BackgroundExecutor", "AsyncBackgroundExecutor")
_QUEUED_PUT = "_put_checkpoint_after_previous"
PRIVATE_NAMES = {
    "savers": (
        *(f"langgraph.pregel.main:{name}" for name in _UPDATE_WRITERS),
        *(f"{home}:create_checkpoint" for home in _CHECKPOINT_MAKERS),
        *(f"langgraph.pregel._executor:{name}.submit" for name in _EXECUTORS),
        "langgraph.pregel._checkpoint:create_checkpoint",
        "langgraph.pregel._runner:run_with_retry",
        "langgraph.pregel._runner:arun_with_retry",
        "langgraph.pregel._loop:PregelLoop.put_writes",
        "langgraph.pregel._loop:PregelLoop._first",
        "langgraph.pregel._loop:PregelLoop._put_checkpoint",
        f"langgraph.pregel._loop:SyncPregelLoop.{_QUEUED_PUT}",
        f"langgraph.pregel._loop:AsyncPregelLoop.{_QUEUED_PUT}",
        "langgraph.pregel._loop:PregelLoop.match_cached_writes",
        "langgraph.pregel._loop:PregelLoop.amatch_cached_writes",
        "langgraph.pregel.main:Pregel._apply_checkpointer_allowlist",
        "langgraph._internal._serde:curated_core_allowlist",
        "langgraph._internal._serde:collect_allowlist_from_schemas",
        "langgraph._internal._constants:CONFIG_KEY_CHECKPOINTER",
        "langgraph._internal._constants:CONFIG_KEY_READ",
        "langgraph._internal._constants:CONFIG_KEY_RUNTIME",
        "langgraph._internal._constants:TASKS",
    ),
}


@dataclass(slots=True)
class GraphRun:
    """What a saver may know of the run of a graph, or of the update_state, that is writing."""

    state: Mapping[str, Any]
    """From before the superstep's nodes could change it."""
    appended: Sequence[str] | None
    """The channels that have a reducer."""
    command: Any = None
    """The Command that it was given, until a saver takes it."""
    at_exit: Callable[[], Mapping[str, Any]] | None = None
    """Gives the state now, if it saves nothing before its exit."""
    author: Any = None
    """What the saver's `author_of` said when the run began."""
    loaded_at: datetime | None = None
    """When the root graph loaded its thread. A later deletion of the thread ends the run."""
    lost_a_write: bool = False


@dataclass(slots=True)
class CheckpointWriter:
    """Who makes or queues a put or a put_writes: a graph's loop, or a graph in update_state."""

    loop: Any = None
    nodes_by_trigger: Mapping[str, Sequence[str]] = field(default_factory=dict)
    is_subgraph: bool = False
    id_order: Any = None
    """The saver's, for the thread. Each new checkpoint id passes through it."""
    run: GraphRun | None = None
    task: Any = None
    """LangGraph's task, whose writes these are."""
    is_from_cache: bool = False
    updates: Sequence[tuple[Any, GraphRun]] = ()
    """The tasks of an update_state, with a `name` and `writes`, until a saver takes them."""
    channels: Mapping[str, Any] | None = None
    """Those of the checkpoint that it has just made."""

    def next_nodes(self, checkpoint: Mapping[str, Any]) -> set[str]:
        channels, versions = self.channels or {}, checkpoint["channel_versions"]
        found = {send.node for send in checkpoint["channel_values"].get(SENDS_CHANNEL) or ()}
        for name, nodes in self.nodes_by_trigger.items():
            if name in versions and name in channels and channels[name].is_available():
                for node in nodes:
                    seen = checkpoint["versions_seen"].get(node, {}).get(name)
                    if seen is None or versions[name] > seen:
                        found.add(node)
        return found


checkpoint_writer: ContextVar[CheckpointWriter] = ContextVar("checkpoint_writer")
queued_change: ContextVar[Any] = ContextVar("queued_change", default=None)
"""During a put or put_writes that LangGraph had queued: what the saver made of it back then."""


def current_writer() -> CheckpointWriter:
    """An empty one where a saver is called directly."""
    return checkpoint_writer.get(None) or CheckpointWriter()


def prepare_savers() -> None:
    require(PRIVATE_NAMES["savers"])
    _pass_on_types()
    _pass_on_writers()
    _pass_on_inputs()
    _pass_on_tries()
    _pass_on_queued_changes()
    _limit_queued_puts()
    _report_starts_and_ends()


@cache
def _pass_on_types() -> None:
    # LangGraph's strict mode would do this, but for every saver in the process, and only for the
    # graphs, subgraphs and entrypoints that are built after it is turned on.
    graph_class = module("langgraph.pregel.main").Pregel
    apply_allowlist = graph_class._apply_checkpointer_allowlist
    known: WeakKeyDictionary[Any, set[tuple[str, ...]]] = WeakKeyDictionary()

    @wraps(apply_allowlist)
    def with_types(graph: Any, saver: Any) -> Any:
        if not getattr(saver, "wants_graph_types", False):
            return apply_allowlist(graph, saver)
        if graph not in known:
            known[graph] = types_of(graph)
        return saver.with_allowlist(known[graph], graph.name)

    graph_class._apply_checkpointer_allowlist = with_types


@cache
def _pass_on_writers() -> None:
    main = module("langgraph.pregel.main")
    loop_class, graph_class = module("langgraph.pregel._loop").PregelLoop, main.Pregel
    put_checkpoint, put_writes = loop_class._put_checkpoint, loop_class.put_writes
    update, aupdate = graph_class.bulk_update_state, graph_class.abulk_update_state
    create_checkpoint = module("langgraph.pregel._checkpoint").create_checkpoint

    def in_loop(loop: Any, **more: Any) -> Any:
        about = loop, loop.trigger_to_nodes, bool(loop.checkpoint_ns)
        return setting(checkpoint_writer, CheckpointWriter(*about, run=_run_of(loop), **more))

    def in_update(graph: Any, config: Any) -> Any:
        ns = config.get("configurable", {}).get("checkpoint_ns")
        writer = CheckpointWriter(None, graph.trigger_to_nodes, bool(ns), _id_order(graph, config))
        return setting(checkpoint_writer, writer)

    @wraps(put_checkpoint)
    def put_as_writer(loop: Any, *args: Any, **kwargs: Any) -> Any:
        with in_loop(loop, id_order=_id_order(loop, loop.checkpoint_config)):
            return put_checkpoint(loop, *args, **kwargs)

    @wraps(put_writes)
    def put_writes_as_writer(loop: Any, task_id: str, *args: Any, **kwargs: Any) -> Any:
        task = getattr(loop, "tasks", {}).get(task_id)
        with in_loop(loop, task=task, is_from_cache=bool(kwargs.get("cached"))):
            return put_writes(loop, task_id, *args, **kwargs)

    @wraps(update)
    def update_as_writer(graph: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        with in_update(graph, config):
            return update(graph, config, *args, **kwargs)

    @wraps(aupdate)
    async def aupdate_as_writer(graph: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        with in_update(graph, config):
            return await aupdate(graph, config, *args, **kwargs)

    @wraps(create_checkpoint)
    def create_as_writer(previous: Any, channels: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoint = create_checkpoint(previous, channels, *args, **kwargs)
        writer = current_writer()
        writer.channels = channels
        if writer.id_order and not kwargs.get("id"):
            checkpoint["id"] = writer.id_order.in_order(checkpoint["id"])
        return checkpoint

    loop_class._put_checkpoint, loop_class.put_writes = put_as_writer, put_writes_as_writer
    graph_class.bulk_update_state = update_as_writer
    graph_class.abulk_update_state = aupdate_as_writer
    for home in _CHECKPOINT_MAKERS:
        module(home).create_checkpoint = create_as_writer
    for name in _UPDATE_WRITERS:
        setattr(main, name, _noting_updates(getattr(main, name)))


def _id_order(owner: Any, config: Any) -> Any:
    merged = {**(owner.config or {}).get("configurable", {}), **config.get("configurable", {})}
    saver = merged.get(SAVER_KEY) or owner.checkpointer
    ours = hasattr(saver, "id_order") and "thread_id" in merged
    return saver.id_order(str(merged["thread_id"])) if ours else None


def _noting_updates(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @wraps(original)
    def noting(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        state = given["saved"].checkpoint["channel_values"] if given.get("saved") else {}
        before = GraphRun(dict(state), appended_to(given.get("channels", {})))
        current_writer().updates = [(task, before) for *_, task in given.get("writes", ()) if task]
        return original(*args, **kwargs)

    return noting


def _state_of(loop: Any) -> dict[str, Any]:
    values: dict[str, Any] = {
        name: getattr(channel, "value", None) for name, channel in loop.channels.items()
    }
    return {
        name: with_own_last_messages(value) if type(value) is list else outer_copy(value, 1)
        for name, value in values.items()
        if is_state(name) and type(value) is not object  # That stands for no value.
    }


def _run_of(loop: Any) -> GraphRun | None:
    return getattr(loop, "stepstore_run", None)


def _note_state(loop: Any) -> None:
    if run := _run_of(loop):
        run.state = _state_of(loop)


@cache
def _pass_on_inputs() -> None:
    loop_class = module("langgraph.pregel._loop").PregelLoop
    first, command = loop_class._first, module("langgraph.types").Command

    @wraps(first)
    def note_and_start(loop: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(type(loop.checkpointer), "records_inputs"):
            weak_loop = proxy(loop)
            if not loop.checkpoint_ns:  # Tasks and subgraphs inherit the root's config.
                loaded = {LOADED_AT_KEY: loop.checkpointer.loaded_at(loop.checkpoint_config)}
                configurable = {**loop.config["configurable"], **loaded}
                loop.config = {**loop.config, "configurable": configurable}
            loop.stepstore_run = GraphRun(
                _state_of(loop),
                appended_to(loop.channels),
                loop.input if isinstance(loop.input, command) else None,
                (lambda: _state_of(weak_loop)) if loop.durability == "exit" else None,
                loop.checkpointer.author_of("|".join(loop.checkpoint_ns), loop.config["metadata"]),
                loop.config["configurable"].get(LOADED_AT_KEY),
            )
        return first(loop, *args, **kwargs)

    loop_class._first = note_and_start


@cache
def _pass_on_tries() -> None:
    """Run each try at a task within the context manager `around_task` of its saver."""

    def wrapping(run: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run)
        def run_wrapped(task: Any, *args: Any, **kwargs: Any) -> Any:
            saver = task.config.get("configurable", {}).get(SAVER_KEY)
            if around := getattr(saver, "around_task", None):
                task = replace(task, proc=_Surrounded(task, around))
            return run(task, *args, **kwargs)

        return run_wrapped

    runner = module("langgraph.pregel._runner")
    runner.run_with_retry = wrapping(runner.run_with_retry)
    runner.arun_with_retry = wrapping(runner.arun_with_retry)


@dataclass(frozen=True, slots=True)
class _Surrounded:
    """The three methods of a task's runnable that LangGraph's retry loop calls."""

    task: Any
    around: Callable[[Any], Any]

    def invoke(self, *args: Any) -> Any:
        with self.around(self.task):
            return self.task.proc.invoke(*args)

    async def ainvoke(self, *args: Any) -> Any:
        with self.around(self.task):
            return await self.task.proc.ainvoke(*args)

    async def astream(self, *args: Any) -> AsyncIterator[Any]:
        with self.around(self.task):
            async for chunk in self.task.proc.astream(*args):
                yield chunk


@cache
def _pass_on_queued_changes() -> None:
    # LangGraph queues each put behind the last, with the channels' own sets and lists, and goes
    # on to change them. So the saver serializes them at the moment when they are queued.
    for name in _EXECUTORS:
        executor_class = getattr(module("langgraph.pregel._executor"), name)
        executor_class.submit = _freezing(executor_class.submit)


def _freezing(submit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(submit)
    def freeze_and_submit(executor: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        owner: Any = getattr(fn, "__self__", None)
        name, change = getattr(fn, "__name__", None), None
        # A value that cannot be serialized raises again in the saver, where LangGraph expects it.
        with suppress(Exception):
            if name == _QUEUED_PUT and hasattr(owner.checkpointer, "freeze_put"):
                change = owner.checkpointer.freeze_put(*args[2:])
            elif name in ("put_writes", "aput_writes") and hasattr(owner, "freeze_writes"):
                change = owner.freeze_writes(*args)
        with setting(queued_change, change):
            future = submit(executor, fn, *args, **kwargs)
        if change and name == _QUEUED_PUT:
            owner.stepstore_puts = [*_queued_puts(owner), future]
        return future

    return freeze_and_submit


def _queued_puts(loop: Any) -> list[Any]:
    return [future for future in getattr(loop, "stepstore_puts", ()) if not future.done()]


@cache
def _limit_queued_puts() -> None:
    # Each queued put holds a serialized state, so quick nodes must not run far ahead of the store.
    # LangGraph calls these two methods before each superstep.
    loops = module("langgraph.pregel._loop")
    match = loops.SyncPregelLoop.match_cached_writes
    amatch = loops.AsyncPregelLoop.amatch_cached_writes

    def overdue(loop: Any) -> list[Any]:
        queued = _queued_puts(loop)
        limit = queued and loop.checkpointer.most_queued_puts()
        return queued[:1] if limit and len(queued) > limit else []

    @wraps(match)
    def wait_and_match(loop: Any) -> Any:
        _note_state(loop)
        if oldest := overdue(loop):
            concurrent.futures.wait(oldest)
        return match(loop)

    @wraps(amatch)
    async def await_and_match(loop: Any) -> Any:
        _note_state(loop)
        if oldest := overdue(loop):
            await asyncio.wait(oldest)
        return await amatch(loop)

    loops.SyncPregelLoop.match_cached_writes = wait_and_match
    loops.AsyncPregelLoop.amatch_cached_writes = await_and_match


@cache
def _report_starts_and_ends() -> None:
    """Call a saver's `graph_started` and `graph_ended`, or their async forms, for a root graph."""
    loops = module("langgraph.pregel._loop")
    enter, leave = loops.SyncPregelLoop.__enter__, loops.SyncPregelLoop.__exit__
    aenter, aleave = loops.AsyncPregelLoop.__aenter__, loops.AsyncPregelLoop.__aexit__

    def listens(loop: Any) -> bool:
        return hasattr(loop.checkpointer, "graph_ended") and not loop.checkpoint_ns

    @wraps(enter)
    def enter_and_report(loop: Any) -> Any:
        entered = enter(loop)
        if listens(loop):
            loop.checkpointer.graph_started(loop)
        return entered

    @wraps(aenter)
    async def aenter_and_report(loop: Any) -> Any:
        entered = await aenter(loop)
        if listens(loop):
            await loop.checkpointer.agraph_started(loop)
        return entered

    @wraps(leave)
    def leave_and_report(loop: Any, kind: Any, error: Any, traceback: Any) -> Any:
        try:
            return leave(loop, kind, error, traceback)
        except Exception as later:
            error = later
            raise
        finally:
            if listens(loop):
                loop.checkpointer.graph_ended(loop, error)

    @wraps(aleave)
    async def aleave_and_report(loop: Any, kind: Any, error: Any, traceback: Any) -> Any:
        try:
            return await aleave(loop, kind, error, traceback)
        except Exception as later:
            error = later
            raise
        finally:
            if listens(loop):
                await loop.checkpointer.agraph_ended(loop, error)

    loops.SyncPregelLoop.__enter__ = enter_and_report
    loops.SyncPregelLoop.__exit__ = leave_and_report
    loops.AsyncPregelLoop.__aenter__ = aenter_and_report
    loops.AsyncPregelLoop.__aexit__ = aleave_and_report
