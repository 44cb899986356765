"""What stepstore reads of LangGraph's and LangChain's private parts. Importing this imports neither."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from stepstore.upstream import channels, keys, module
from stepstore.upstream.observer import GraphObserver

_REPLACING_CHANNELS = {"LastValue", "LastValueAfterFinish", "EphemeralValue", "AnyValue"}

_types: WeakKeyDictionary[Any, frozenset[tuple[str, ...]]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class RunningTask:
    config: Mapping[str, Any]
    appended: Sequence[str] | None
    """The channels that have a reducer."""
    has_saver: bool
    """One of ours, which is told of every input and write."""


def is_temporals_plugin(plugin: object) -> bool:
    return any(cls.__module__.startswith("temporalio.langgraph") for cls in type(plugin).__mro__)


def is_interrupt(error: BaseException | None) -> bool:
    return isinstance(error, module("langgraph.errors").GraphInterrupt)


def top_level_keys() -> Sequence[str]:
    """Those that a config may have beside `configurable`."""
    return module("langchain_core.runnables.config").CONFIG_KEYS  # type: ignore[no-any-return]


def running_task() -> RunningTask | None:
    """The task whose code is calling."""
    config = module("langchain_core.runnables.config").var_child_runnable_config.get()
    if not config:
        return None
    configurable = config.get("configurable") or {}
    # The reader is a partial function, of the scratchpad, the channels and more.
    given = getattr(configurable.get(keys.READ), "args", ())[1:2]
    saver = configurable.get(keys.CHECKPOINTER)
    return RunningTask(
        config,
        appended_to(given[0]) if given and isinstance(given[0], Mapping) else None,
        isinstance(saver, GraphObserver)
        and saver.records_inputs
        and configurable.get(keys.DURABILITY) != "exit",
    )


def context_in(config: Mapping[str, Any]) -> Any:
    """The call's context. LangGraph has it in its runtime, and Temporal's plugin at the top."""
    configurable = config.get("configurable")
    runtime = configurable.get(keys.RUNTIME) if isinstance(configurable, Mapping) else None
    return config.get("context") if runtime is None else getattr(runtime, "context", None)


def store_in(config: Mapping[str, Any]) -> object:
    """The Store that a graph runs with, from the config that its saver is given."""
    return getattr((config.get("configurable") or {}).get(keys.RUNTIME), "store", None)


def previous_in(config: Mapping[str, Any]) -> Any:
    """What an entrypoint's last call on the thread saved, from the config of its task."""
    return getattr(config["configurable"].get(keys.RUNTIME), "previous", None)


def resumes_in(config: Mapping[str, Any]) -> list[Any]:
    """The answers to interrupts, in the config that Temporal's plugin gives an activity."""
    scratchpad = (config.get("configurable") or {}).get(keys.SCRATCHPAD) or {}
    answers = [*(scratchpad.get("resume") or ()), scratchpad.get("null_resume")]
    return [answer for answer in answers if answer is not None]


def appended_to(by_name: Mapping[str, Any]) -> list[str]:
    """Those of a graph's channels that have a reducer."""
    return [
        name
        for name, channel in by_name.items()
        if type(channel).__name__ not in _REPLACING_CHANNELS and channels.is_state(name)
    ]


def types_within(annotations: list[Any]) -> set[tuple[str, ...]]:
    """The models, dataclasses and enums that these types are made of."""
    return set(
        module("langgraph._internal._serde").collect_allowlist_from_schemas(schemas=annotations)
    )


def types_of(graph: Any) -> frozenset[tuple[str, ...]]:
    """The same for a graph's state, context and channels, with LangChain's messages."""
    if graph not in _types:
        serde = module("langgraph._internal._serde")
        schemas = [*getattr(getattr(graph, "builder", None), "schemas", ()), graph.context_schema]
        found = serde.collect_allowlist_from_schemas(
            schemas=[schema for schema in schemas if schema], channels=graph.channels
        )
        _types[graph] = frozenset(found | serde.curated_core_allowlist())
    return _types[graph]
