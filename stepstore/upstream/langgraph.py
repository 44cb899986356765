"""The private names of LangGraph, LangChain and Temporal's LangGraph plugin, and our patches.

Importing this imports none of them. A patch does nothing for a graph without one of our savers,
except that a workflow under the plugin draws its ids from the workflow's own random numbers.
"""

import asyncio
import concurrent.futures
import inspect
import json
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, proxy

from stepstore._util.message_memo import MessageMemo
from stepstore.errors import ConfigurationError
from stepstore.upstream import module, require

_UUID_MODULE_USERS = (
    "langgraph.pregel._checkpoint",
    "langgraph.pregel._messages",
    "langgraph.graph.message",
    "langgraph.channels.transcript",
)
_UUID4_USERS = ("langchain_core.utils.utils", "langgraph.pregel._messages", "langgraph.graph.ui")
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
        "langgraph._internal._constants:TASKS",
    ),
    "quick cache keys": ("temporalio.langgraph._task_cache:dumps",),
    "workflow saver": (
        *(f"{home}:uuid" for home in _UUID_MODULE_USERS),
        *(f"{home}:uuid4" for home in _UUID4_USERS),
        "langgraph.pregel._checkpoint:uuid6",
        "temporalio.langgraph._activity:cache_lookup",
        "temporalio.langgraph._interceptor:_workflow_graphs",
    ),
    # pregel.py uses these. They are listed here, since importing it needs them.
    "graphs": tuple(
        f"langgraph.{home}:{name}"
        for home, names in {
            "_internal._config": "get_async_callback_manager_for_config",
            "_internal._constants": "ERROR INTERRUPT NO_WRITES PREVIOUS RESUME RETURN NULL_TASK_ID "
            "PULL CONFIG_KEY_CALL CONFIG_KEY_DURABILITY CONFIG_KEY_NODE_ERROR CONFIG_KEY_READ_STATE "
            "CONFIG_KEY_REPLAY_STATE CONFIG_KEY_RESUME_MAP CONFIG_KEY_RESUMING CONFIG_KEY_RUNTIME "
            "CONFIG_KEY_SCRATCHPAD CONFIG_KEY_SEND CONFIG_KEY_STREAM CONFIG_KEY_TASK_ID",
            "_internal._replay": "ReplayState._visited_ns",
            "_internal._runnable": "RunnableCallable RunnableSeq",
            "_internal._scratchpad": "PregelScratchpad",
            "_internal._typing": "MISSING",
            "func": "_TaskFunction",
            "graph.state": "StateGraph()._output_mapper StateGraph()._state_mapper",
            "pregel._algo": "_proc_input local_read PregelTaskWrites",
            "pregel._call": "get_runnable_for_task",
            "pregel._io": "read_channels",
            "pregel._loop": "AsyncPregelLoop.aaccept_push PregelLoop._first PregelLoop._emit "
            "PregelLoop()._written_task_ids PregelLoop()._reapplied_task_ids",
            "pregel._messages": "StreamMessagesHandler ensure_message_ids",
            "pregel._read": "DEFAULT_BOUND PregelNode",
            "pregel._retry": "_should_retry_on",
            "pregel._runner": "PregelRunner _panic_or_proceed arun_with_retry asyncio",
            "pregel._task_status": "read_task_statuses",
            "pregel._tools": "StreamToolCallHandler",
            "pregel._write": "ChannelWrite",
            "pregel.main": "AsyncPregelLoop _output",
        }.items()
        for name in names.split()
    ),
}

SAVER_KEY = "__pregel_checkpointer"
READER_KEY = "__pregel_read"
"""In a task's config. LangGraph makes this function anew whenever it prepares the task to run."""
SENDS_CHANNEL = "__pregel_tasks"
_SCRATCHPAD_KEY = "__pregel_scratchpad"
_REPLACING_CHANNELS = {"LastValue", "LastValueAfterFinish", "EphemeralValue", "AnyValue"}


@dataclass(slots=True)
class GraphRun:
    """What a saver may know of the run of a graph, or of the update_state, that is writing."""

    state: Mapping[str, Any]
    """From before the superstep's nodes could change it."""
    appended: Sequence[str]
    """The channels that have a reducer."""
    command: Any = None
    """The Command that it was given, until a saver takes it."""
    at_exit: Callable[[], Mapping[str, Any]] | None = None
    """Gives the state now, if it saves nothing before its exit."""
    lost_a_write: bool = False


@dataclass(frozen=True, slots=True)
class RunningTask:
    config: Mapping[str, Any]
    appended: Sequence[str] | None
    has_saver: bool
    """One of ours, which is told of every input and write."""


graph_run: ContextVar[GraphRun | None] = ContextVar("graph_run", default=None)
"""During a saver's put or put_writes."""


@dataclass(slots=True)
class CheckpointWriter:
    """A graph's loop, or a graph in update_state."""

    loop: Any
    """None in update_state."""
    nodes_by_trigger: Mapping[str, Sequence[str]]
    is_subgraph: bool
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


checkpoint_writer: ContextVar[CheckpointWriter | None] = ContextVar("writer", default=None)
"""While LangGraph makes or queues a put or a put_writes: who does."""
finishing_task: ContextVar[tuple[Any, bool] | None] = ContextVar("finishing_task", default=None)
"""During a saver's put_writes: LangGraph's task, and whether its node cache answered."""
updating_tasks: ContextVar[Sequence[Any]] = ContextVar("updating_tasks", default=())
"""During the put of an update_state: its tasks, with a `name` and `writes`, each with a GraphRun."""
queued_change: ContextVar[Any] = ContextVar("queued_change", default=None)
"""During a put or put_writes that LangGraph had queued: what the saver made of it back then."""
_id_order: ContextVar[Any] = ContextVar("id_order", default=None)


def is_temporals_plugin(plugin: object) -> bool:
    return any(cls.__module__.startswith("temporalio.langgraph") for cls in type(plugin).__mro__)


@cache
def speed_up_cache_keys() -> None:
    """The plugin's task cache prints every message at every step. The keys stay the same."""
    with suppress(ConfigurationError):
        require(PRIVATE_NAMES["quick cache keys"])
        printed = partial(MessageMemo[str]().get, str)

        def dumps(value: Any, **options: Any) -> str:
            if options.get("default") is str:
                options["default"] = printed
            return json.dumps(value, **options)

        module("temporalio.langgraph._task_cache").dumps = dumps


def is_interrupt(error: BaseException | None) -> bool:
    return isinstance(error, module("langgraph.errors").GraphInterrupt)


def registered_graphs(run_id: str) -> Mapping[str, Any]:
    graphs: Mapping[str, Any] = module("temporalio.langgraph._interceptor")._workflow_graphs
    return graphs.get(run_id) or {}


def running_task() -> RunningTask | None:
    """The task whose code is calling."""
    config = module("langchain_core.runnables.config").var_child_runnable_config.get()
    if not config:
        return None
    configurable = config.get("configurable") or {}
    # The reader is a partial function, of the scratchpad, the channels and more.
    channels = getattr(configurable.get(READER_KEY), "args", ())[1:2]
    return RunningTask(
        config,
        appended_to(channels[0]) if channels and isinstance(channels[0], Mapping) else None,
        getattr(configurable.get(SAVER_KEY), "records_inputs", False)
        and configurable.get("__pregel_durability") != "exit",
    )


def resumes_in(config: Mapping[str, Any]) -> list[Any]:
    """The answers to interrupts, in the config that Temporal's plugin gives an activity."""
    scratchpad = (config.get("configurable") or {}).get(_SCRATCHPAD_KEY) or {}
    answers = [*(scratchpad.get("resume") or ()), scratchpad.get("null_resume")]
    return [answer for answer in answers if answer is not None]


def appended_to(channels: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, channel in channels.items()
        if type(channel).__name__ not in _REPLACING_CHANNELS and _is_state(name)
    ]


def _is_state(channel: str) -> bool:
    return not channel.startswith(("branch:", "join:", "__pregel"))


def _state_of(loop: Any) -> dict[str, Any]:
    values: dict[str, Any] = {
        name: getattr(channel, "value", None) for name, channel in loop.channels.items()
    }
    return {
        name: value.copy() if type(value) in (list, dict) else value
        for name, value in values.items()
        if _is_state(name) and type(value) is not object  # That stands for no value.
    }


def _run_of(loop: Any) -> GraphRun | None:
    return getattr(loop, "stepstore_run", None)


def _note_state(loop: Any) -> None:
    if run := _run_of(loop):
        run.state = _state_of(loop)


def types_within(annotations: list[Any]) -> set[tuple[str, ...]]:
    """The models, dataclasses and enums that these types are made of."""
    return set(
        module("langgraph._internal._serde").collect_allowlist_from_schemas(schemas=annotations)
    )


def types_of(graph: Any) -> set[tuple[str, ...]]:
    serde = module("langgraph._internal._serde")
    schemas = [*getattr(getattr(graph, "builder", None), "schemas", ()), graph.context_schema]
    found = serde.collect_allowlist_from_schemas(
        schemas=[schema for schema in schemas if schema], channels=graph.channels
    )
    return set(found | serde.curated_core_allowlist())


def prepare_savers() -> None:
    """Have LangGraph tell a saver the graph's types, and which task each write is from."""
    require(PRIVATE_NAMES["savers"])
    _pass_on_types()
    _pass_on_tasks()
    _pass_on_inputs()
    _pass_on_tries()
    _pass_on_queued_changes()
    _limit_queued_puts()
    _keep_ids_in_order()
    _pass_on_writers()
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
        return saver.with_allowlist(known[graph])

    graph_class._apply_checkpointer_allowlist = with_types


@cache
def _pass_on_tasks() -> None:
    loop_class = module("langgraph.pregel._loop").PregelLoop
    put_writes = loop_class.put_writes

    @wraps(put_writes)
    def put_writes_of_task(loop: Any, task_id: str, *args: Any, **kwargs: Any) -> Any:
        task = getattr(loop, "tasks", {}).get(task_id)
        finishing = (task, bool(kwargs.get("cached"))) if task else None
        with setting(finishing_task, finishing), setting(graph_run, _run_of(loop)):
            return put_writes(loop, task_id, *args, **kwargs)

    loop_class.put_writes = put_writes_of_task
    main = module("langgraph.pregel.main")
    for name in _UPDATE_WRITERS:
        setattr(main, name, _noting_updates(getattr(main, name)))


@cache
def _pass_on_inputs() -> None:
    loop_class = module("langgraph.pregel._loop").PregelLoop
    first, command = loop_class._first, module("langgraph.types").Command

    @wraps(first)
    def note_and_start(loop: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(type(loop.checkpointer), "records_inputs"):
            weak_loop = proxy(loop)
            loop.stepstore_run = GraphRun(
                _state_of(loop),
                appended_to(loop.channels),
                loop.input if isinstance(loop.input, command) else None,
                (lambda: _state_of(weak_loop)) if loop.durability == "exit" else None,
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


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # An abandoned coroutine is closed in another context.
            variable.reset(token)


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
def _keep_ids_in_order() -> None:
    """Pass each new checkpoint id through the `id_order` of its saver and thread."""
    loop_class = module("langgraph.pregel._loop").PregelLoop
    graph_class = module("langgraph.pregel.main").Pregel
    put_checkpoint = loop_class._put_checkpoint
    update, aupdate = graph_class.bulk_update_state, graph_class.abulk_update_state
    create_checkpoint = module("langgraph.pregel._checkpoint").create_checkpoint

    def ordering(owner: Any, config: Any) -> Any:
        merged = {**(owner.config or {}).get("configurable", {}), **config.get("configurable", {})}
        saver = merged.get(SAVER_KEY) or owner.checkpointer
        ours = hasattr(saver, "id_order") and "thread_id" in merged
        return setting(_id_order, saver.id_order(str(merged["thread_id"])) if ours else None)

    @wraps(put_checkpoint)
    def put_in_order(loop: Any, *args: Any, **kwargs: Any) -> Any:
        with ordering(loop, loop.checkpoint_config), setting(graph_run, _run_of(loop)):
            return put_checkpoint(loop, *args, **kwargs)

    @wraps(update)
    def update_in_order(graph: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        with ordering(graph, config):
            return update(graph, config, *args, **kwargs)

    @wraps(aupdate)
    async def aupdate_in_order(graph: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        with ordering(graph, config):
            return await aupdate(graph, config, *args, **kwargs)

    @wraps(create_checkpoint)
    def create_in_order(*args: Any, **kwargs: Any) -> Any:
        checkpoint = create_checkpoint(*args, **kwargs)
        if (order := _id_order.get()) and not kwargs.get("id"):
            checkpoint["id"] = order.in_order(checkpoint["id"])
        return checkpoint

    loop_class._put_checkpoint = put_in_order
    graph_class.bulk_update_state = update_in_order
    graph_class.abulk_update_state = aupdate_in_order
    for home in _CHECKPOINT_MAKERS:
        module(home).create_checkpoint = create_in_order


@cache
def _pass_on_writers() -> None:
    loop_class = module("langgraph.pregel._loop").PregelLoop
    graph_class = module("langgraph.pregel.main").Pregel
    update, aupdate = graph_class.bulk_update_state, graph_class.abulk_update_state

    def in_loop(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def as_writer(loop: Any, *args: Any, **kwargs: Any) -> Any:
            writer = CheckpointWriter(loop, loop.trigger_to_nodes, bool(loop.checkpoint_ns))
            with setting(checkpoint_writer, writer):
                return method(loop, *args, **kwargs)

        return as_writer

    def updating(graph: Any, config: Any) -> Any:
        ns = config.get("configurable", {}).get("checkpoint_ns")
        return setting(checkpoint_writer, CheckpointWriter(None, graph.trigger_to_nodes, bool(ns)))

    @wraps(update)
    def update_as_writer(graph: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        with updating(graph, config):
            return update(graph, config, *args, **kwargs)

    @wraps(aupdate)
    async def aupdate_as_writer(graph: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        with updating(graph, config):
            return await aupdate(graph, config, *args, **kwargs)

    def noting_channels(create_checkpoint: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(create_checkpoint)
        def create(checkpoint: Any, channels: Any, *args: Any, **kwargs: Any) -> Any:
            if writer := checkpoint_writer.get():
                writer.channels = channels
            return create_checkpoint(checkpoint, channels, *args, **kwargs)

        return create

    loop_class._put_checkpoint = in_loop(loop_class._put_checkpoint)
    loop_class.put_writes = in_loop(loop_class.put_writes)
    graph_class.bulk_update_state = update_as_writer
    graph_class.abulk_update_state = aupdate_as_writer
    for home in map(module, _CHECKPOINT_MAKERS):
        home.create_checkpoint = noting_channels(home.create_checkpoint)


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


def _noting_updates(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @wraps(original)
    def noting(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        state = given["saved"].checkpoint["channel_values"] if given.get("saved") else {}
        before = GraphRun(dict(state), appended_to(given.get("channels", {})))
        updating_tasks.set([(task, before) for *_, task in given.get("writes", ()) if task])
        return original(*args, **kwargs)

    return noting


def prepare_workflows(
    random_id: Callable[[], uuid.UUID | None],
    checkpoint_id: Callable[[], uuid.UUID | None],
    on_cache_hit: Callable[[str], None],
) -> None:
    """Draw LangGraph's ids from these functions, wherever they return one.

    `on_cache_hit` gets the id of each task that the plugin's cache answers.
    """
    require(PRIVATE_NAMES["workflow saver"])
    prepare_savers()
    _draw_ids_from(random_id, checkpoint_id)
    _report_cache_hits(on_cache_hit)


@cache
def _draw_ids_from(
    random_id: Callable[[], uuid.UUID | None], checkpoint_id: Callable[[], uuid.UUID | None]
) -> None:
    def uuid4() -> uuid.UUID:
        return random_id() or uuid.uuid4()

    class UuidModule:
        def __getattr__(self, name: str) -> Any:
            return uuid4 if name == "uuid4" else getattr(uuid, name)

    for home in _UUID_MODULE_USERS:
        module(home).uuid = UuidModule()
    for home in _UUID4_USERS:
        module(home).uuid4 = uuid4
    checkpoints = module("langgraph.pregel._checkpoint")
    uuid6 = checkpoints.uuid6
    checkpoints.uuid6 = lambda *args, **kwargs: checkpoint_id() or uuid6(*args, **kwargs)


@cache
def _report_cache_hits(on_cache_hit: Callable[[str], None]) -> None:
    activities = module("temporalio.langgraph._activity")
    cache_lookup = activities.cache_lookup

    def noting_lookup(key: str) -> tuple[bool, Any]:
        found, value = cache_lookup(key)
        if found and (execution := module("langgraph.runtime").get_runtime().execution_info):
            on_cache_hit(execution.task_id)
        return found, value

    activities.cache_lookup = noting_lookup
