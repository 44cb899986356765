"""Patches for graphs that run in a workflow, and the private names of Temporal's LangGraph plugin."""

import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from stepstore._util.message_memo import MessageMemo
from stepstore.errors import ConfigurationError
from stepstore.upstream import module, require
from stepstore.upstream.saver_hooks import prepare_savers

_UUID_MODULE_USERS = (
    "langgraph.pregel._checkpoint",
    "langgraph.pregel._messages",
    "langgraph.graph.message",
    "langgraph.channels.transcript",
)
_UUID4_USERS = ("langchain_core.utils.utils", "langgraph.pregel._messages", "langgraph.graph.ui")
PRIVATE_NAMES = {
    "quick cache keys": ("temporalio.langgraph._task_cache:dumps",),
    "workflow saver": (
        *(f"{home}:uuid" for home in _UUID_MODULE_USERS),
        *(f"{home}:uuid4" for home in _UUID4_USERS),
        "langgraph.pregel._checkpoint:uuid6",
        "temporalio.langgraph._activity:cache_lookup",
        "temporalio.langgraph._interceptor:_workflow_graphs",
    ),
}


def registered_graphs(run_id: str) -> Mapping[str, Any]:
    graphs: Mapping[str, Any] = module("temporalio.langgraph._interceptor")._workflow_graphs
    return graphs.get(run_id) or {}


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
