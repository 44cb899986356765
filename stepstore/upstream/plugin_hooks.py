"""Patches for graphs that run in a workflow, and the private names of Temporal's LangGraph plugin."""

import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from stepstore._util.message_memo import MessageMemo
from stepstore.errors import ConfigurationError
from stepstore.upstream import module, patch, require, table
from stepstore.upstream.observer import observe_graphs


def registered_graphs(run_id: str) -> Mapping[str, Any]:
    graphs: Mapping[str, Any] = module("temporalio.langgraph._interceptor")._workflow_graphs
    return graphs.get(run_id) or {}


def speed_up_cache_keys() -> None:
    """The plugin's task cache prints every message at every step. The keys stay the same."""
    printed = partial(MessageMemo[str]().get, str)

    def dumps(value: Any, **options: Any) -> str:
        if options.get("default") is str:
            options["default"] = printed
        return json.dumps(value, **options)

    with suppress(ConfigurationError):
        patch(table.CACHE_KEYS, lambda *_: dumps)


def prepare_workflows(
    random_id: Callable[[], uuid.UUID | None],
    checkpoint_id: Callable[[], uuid.UUID | None],
    on_cache_hit: Callable[[str], None],
) -> None:
    """Draw LangGraph's ids from these functions, wherever they return one.

    `on_cache_hit` gets the id of each task that the plugin's cache answers.
    """

    def uuid4() -> uuid.UUID:
        return random_id() or uuid.uuid4()

    def replacement(attribute: str, original: Any) -> Any:
        if attribute == "cache_lookup":
            return _reporting_hits(original, on_cache_hit)
        if attribute == "uuid6":
            return lambda *args, **kwargs: checkpoint_id() or original(*args, **kwargs)
        return uuid4 if attribute == "uuid4" else SimpleNamespace(**vars(uuid) | {"uuid4": uuid4})

    require(table.WORKFLOW_SAVER)
    observe_graphs()
    patch(table.WORKFLOW_SAVER, replacement)


def _reporting_hits(cache_lookup: Callable[[str], Any], on_hit: Callable[[str], None]) -> Any:
    def look_up(key: str) -> tuple[bool, Any]:
        found, value = cache_lookup(key)
        if found and (execution := module("langgraph.runtime").get_runtime().execution_info):
            on_hit(execution.task_id)
        return found, value

    return look_up
