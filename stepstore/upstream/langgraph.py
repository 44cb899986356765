"""What stepstore reads of LangGraph's and LangChain's private parts. Importing this imports neither."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from stepstore.upstream import module

PRIVATE_NAMES = {
    # pregel.py uses these. They are listed here, since importing it needs them.
    "graphs": tuple(
        f"langgraph.{home}:{name}"
        for home, names in {
            "_internal._config": "get_async_callback_manager_for_config",
            "_internal._constants": "ERROR INTERRUPT NO_WRITES PREVIOUS RESUME RETURN NULL_TASK_ID "
            "PULL PUSH CONFIG_KEY_DURABILITY CONFIG_KEY_NODE_ERROR CONFIG_KEY_READ_STATE "
            "CONFIG_KEY_REPLAY_STATE CONFIG_KEY_RESUME_MAP CONFIG_KEY_RESUMING CONFIG_KEY_RUNTIME "
            "CONFIG_KEY_SCRATCHPAD CONFIG_KEY_SEND CONFIG_KEY_STREAM CONFIG_KEY_TASK_ID",
            "_internal._replay": "ReplayState._visited_ns",
            "_internal._runnable": "RunnableSeq",
            "_internal._scratchpad": "PregelScratchpad",
            "_internal._typing": "MISSING",
            "graph.state": "StateGraph()._output_mapper StateGraph()._state_mapper",
            "pregel._algo": "_proc_input local_read PregelTaskWrites",
            "pregel._io": "read_channels",
            "pregel._loop": "AsyncPregelLoop.aaccept_push PregelLoop._first PregelLoop._emit "
            "PregelLoop()._written_task_ids PregelLoop()._reapplied_task_ids "
            "PregelLoop()._addressed PregelLoop._addressed_checkpoint_superseded "
            "PregelLoop()._graph_lifecycle_events PregelLoop()._delta_channels_forced_snapshot",
            "pregel._messages": "StreamMessagesHandler ensure_message_ids",
            "pregel._read": "DEFAULT_BOUND PregelNode",
            "pregel._retry": "_should_retry_on",
            "pregel._runner": "PregelRunner arun_with_retry",
            "pregel._task_status": "read_task_statuses",
            "pregel._tools": "StreamToolCallHandler",
            "pregel._write": "ChannelWrite",
            "pregel.main": "AsyncPregelLoop _output _coerce_context _build_server_info",
        }.items()
        for name in names.split()
    ),
}

SAVER_KEY = "__pregel_checkpointer"
READER_KEY = "__pregel_read"
"""In a task's config. LangGraph makes this function anew whenever it prepares the task to run."""
LOADED_AT_KEY = "__stepstore_loaded_at"
"""In a config: when the root graph loaded its thread from one of our savers."""
SENDS_CHANNEL = "__pregel_tasks"
_RUNTIME_KEY = "__pregel_runtime"
_SCRATCHPAD_KEY = "__pregel_scratchpad"
_REPLACING_CHANNELS = {"LastValue", "LastValueAfterFinish", "EphemeralValue", "AnyValue"}


@dataclass(frozen=True, slots=True)
class RunningTask:
    config: Mapping[str, Any]
    appended: Sequence[str] | None
    has_saver: bool
    """One of ours, which is told of every input and write."""


def is_temporals_plugin(plugin: object) -> bool:
    return any(cls.__module__.startswith("temporalio.langgraph") for cls in type(plugin).__mro__)


def is_interrupt(error: BaseException | None) -> bool:
    return isinstance(error, module("langgraph.errors").GraphInterrupt)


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


def context_in(config: Mapping[str, Any]) -> Any:
    """The call's context. LangGraph has it in its runtime, and Temporal's plugin at the top."""
    configurable = config.get("configurable")
    runtime = configurable.get(_RUNTIME_KEY) if isinstance(configurable, Mapping) else None
    return config.get("context") if runtime is None else getattr(runtime, "context", None)


def store_in(config: Mapping[str, Any]) -> object:
    """The Store that a graph runs with, from the config that its saver is given."""
    return getattr((config.get("configurable") or {}).get(_RUNTIME_KEY), "store", None)


def resumes_in(config: Mapping[str, Any]) -> list[Any]:
    """The answers to interrupts, in the config that Temporal's plugin gives an activity."""
    scratchpad = (config.get("configurable") or {}).get(_SCRATCHPAD_KEY) or {}
    answers = [*(scratchpad.get("resume") or ()), scratchpad.get("null_resume")]
    return [answer for answer in answers if answer is not None]


def appended_to(channels: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, channel in channels.items()
        if type(channel).__name__ not in _REPLACING_CHANNELS and is_state(name)
    ]


def is_state(channel: str) -> bool:
    return not channel.startswith(("branch:", "join:", "__pregel"))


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


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        with suppress(ValueError):  # An abandoned coroutine is closed in another context.
            variable.reset(token)
