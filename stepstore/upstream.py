"""Every use of a private name of Temporal's SDK, its LangGraph plugin, LangGraph or LangChain.

`require` checks the names at start-up, so that a release which moves one never fails in mid-run.
"""

import inspect
import pkgutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module, metadata, util
from typing import Any
from weakref import WeakKeyDictionary

from temporalio import activity, workflow

from stepstore.errors import ConfigurationError

SUPPORTED = {
    "temporalio": ">=1.38,<2",
    "temporalio-langgraph": ">=0.1,<0.2",
    "langgraph": ">=1.3.6,<1.4",
}

_UUID_MODULE_USERS = (
    "langgraph.pregel._checkpoint",
    "langgraph.pregel._messages",
    "langgraph.graph.message",
    "langgraph.channels.transcript",
)
_UUID4_USERS = ("langchain_core.utils.utils", "langgraph.pregel._messages", "langgraph.graph.ui")
_UPDATE_WRITERS = ("_store_or_fork_delta_writes", "_astore_or_fork_delta_writes")
PRIVATE_NAMES = (
    *(f"{module}:uuid" for module in _UUID_MODULE_USERS),
    *(f"{module}:uuid4" for module in _UUID4_USERS),
    *(f"langgraph.pregel.main:{name}" for name in _UPDATE_WRITERS),
    "langgraph.pregel._checkpoint:uuid6",
    "langgraph.pregel._loop:PregelLoop.put_writes",
    "langgraph.pregel.main:Pregel._apply_checkpointer_allowlist",
    "langgraph._internal._serde:curated_core_allowlist",
    "langgraph._internal._serde:collect_allowlist_from_schemas",
    "temporalio.langgraph._activity:cache_lookup",
    "temporalio.langgraph._interceptor:_workflow_graphs",
    "temporalio.activity:Info._workflow_task",
    "temporalio.workflow:_Runtime.current",
    "temporalio.worker._workflow_instance:_WorkflowInstanceImpl.workflow_is_failure_exception",
)

REFERENCE_MARKER = "__temporal_external_storage_reference"
"""The metadata key of a reference that has passed through the codec."""
LEGACY_REFERENCE_ENCODING = b"json/external-storage-reference"

finishing_task: ContextVar[tuple[Any, bool] | None] = ContextVar("finishing_task", default=None)
"""During a saver's put_writes: LangGraph's task, and whether its node cache answered."""
updating_tasks: ContextVar[Sequence[Any]] = ContextVar("updating_tasks", default=())
"""During the put of an update_state: its tasks, each with a `name` and `writes`."""


def installed_versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {package: version(package) for package in SUPPORTED}


def has_langgraph() -> bool:
    return all(util.find_spec(name) for name in ("langgraph", "temporalio.langgraph"))


def require() -> None:
    for name in PRIVATE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            supported = " ".join(f"'{package}{wanted}'" for package, wanted in SUPPORTED.items())
            raise ConfigurationError(
                f"stepstore needs {name}, which the installed releases do not have. "
                f"Install the supported ones: pip install {supported}"
            ) from error


def workflow_task_order(info: activity.Info) -> int:
    """A number that grows with each workflow task of a run, and with each attempt at one."""
    task = info._workflow_task
    return task.started_event_id << 32 | task.attempt if task else 0


def fail_workflow_task(error: Exception) -> None:
    """End the current workflow task with `error` as soon as the caller yields or raises.

    Merely raised, it could be caught, or fail the workflow through `failure_exception_types`.
    """
    instance: Any = workflow._Runtime.current()
    instance.workflow_is_failure_exception = lambda _: False  # A failed task evicts the instance.
    instance._current_activation_error = error


def registered_graphs(run_id: str) -> Mapping[str, Any]:
    graphs: Mapping[str, Any] = _module("temporalio.langgraph._interceptor")._workflow_graphs
    return graphs.get(run_id) or {}


def types_within(annotations: list[Any]) -> set[tuple[str, ...]]:
    """The models, dataclasses and enums that these types are made of."""
    return set(
        _module("langgraph._internal._serde").collect_allowlist_from_schemas(schemas=annotations)
    )


def _types_of(graph: Any) -> set[tuple[str, ...]]:
    serde = _module("langgraph._internal._serde")
    schemas = [*getattr(getattr(graph, "builder", None), "schemas", ()), graph.context_schema]
    found = serde.collect_allowlist_from_schemas(
        schemas=[schema for schema in schemas if schema], channels=graph.channels
    )
    return set(found | serde.curated_core_allowlist())


def prepare_savers() -> None:
    """Have LangGraph tell a saver the graph's types, and which task each write is from."""
    require()
    _pass_on_types()
    _pass_on_tasks()


@cache
def _pass_on_types() -> None:
    # LangGraph's strict mode would do this, but for every saver in the process, and only for the
    # graphs, subgraphs and entrypoints that are built after it is turned on.
    graph_class = _module("langgraph.pregel.main").Pregel
    apply_allowlist = graph_class._apply_checkpointer_allowlist
    known: WeakKeyDictionary[Any, set[tuple[str, ...]]] = WeakKeyDictionary()

    @wraps(apply_allowlist)
    def with_types(graph: Any, saver: Any) -> Any:
        if not getattr(saver, "wants_graph_types", False):
            return apply_allowlist(graph, saver)
        if graph not in known:
            known[graph] = _types_of(graph)
        return saver.with_allowlist(known[graph])

    graph_class._apply_checkpointer_allowlist = with_types


@cache
def _pass_on_tasks() -> None:
    loop_class = _module("langgraph.pregel._loop").PregelLoop
    put_writes = loop_class.put_writes

    @wraps(put_writes)
    def put_writes_of_task(loop: Any, task_id: str, *args: Any, **kwargs: Any) -> Any:
        task = getattr(loop, "tasks", {}).get(task_id)
        token = finishing_task.set((task, bool(kwargs.get("cached"))) if task else None)
        try:
            return put_writes(loop, task_id, *args, **kwargs)
        finally:
            finishing_task.reset(token)

    loop_class.put_writes = put_writes_of_task
    main = _module("langgraph.pregel.main")
    for name in _UPDATE_WRITERS:
        setattr(main, name, _noting_updates(getattr(main, name)))


def _noting_updates(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @wraps(original)
    def noting(*args: Any, **kwargs: Any) -> Any:
        writes = signature.bind(*args, **kwargs).arguments.get("writes", ())
        updating_tasks.set([task for *_, task in writes if task])
        return original(*args, **kwargs)

    return noting


def prepare_workflows(
    random_id: Callable[[], uuid.UUID | None],
    checkpoint_id: Callable[[], uuid.UUID | None],
    on_cache_hit: Callable[[], None],
) -> None:
    """Draw LangGraph's ids from these functions, wherever they return one."""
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

    for module in _UUID_MODULE_USERS:
        _module(module).uuid = UuidModule()
    for module in _UUID4_USERS:
        _module(module).uuid4 = uuid4
    checkpoints = _module("langgraph.pregel._checkpoint")
    uuid6 = checkpoints.uuid6
    checkpoints.uuid6 = lambda *args, **kwargs: checkpoint_id() or uuid6(*args, **kwargs)


@cache
def _report_cache_hits(on_cache_hit: Callable[[], None]) -> None:
    activities = _module("temporalio.langgraph._activity")
    cache_lookup = activities.cache_lookup

    def noting_lookup(key: str) -> tuple[bool, Any]:
        found, value = cache_lookup(key)
        if found:
            on_cache_hit()
        return found, value

    activities.cache_lookup = noting_lookup


def _module(name: str) -> Any:
    return import_module(name)
