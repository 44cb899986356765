"""A caller's config, in the one form that the rest of the package reads."""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables.config import CONFIG_KEYS

from stepstore.errors import ConfigurationError


def config_of_run(config: Any) -> dict[str, Any]:
    given = _copy(config)
    if given.pop("callbacks", None):
        raise ConfigurationError(
            "Callbacks cannot be passed to the nodes' activities. Bind them where the worker gets "
            "the graph: store.graphs({name: app.with_config(callbacks=[...])})."
        )
    return given


def config_of_thread(config: Any) -> dict[str, Any]:
    """For a method that runs no node, and must be told a thread."""
    given = _copy(config)
    given.pop("callbacks", None)
    if not names_thread(given["configurable"]):
        raise ConfigurationError('This takes a thread: {"configurable": {"thread_id": ...}}.')
    return given


def names_thread(configurable: Mapping[str, Any]) -> bool:
    return configurable.get("thread_id") not in (None, "")


def _copy(config: Any) -> dict[str, Any]:
    """LangGraph takes any key that it does not know, such as `thread_id`, as configurable."""
    given = _as_dict(config, "A graph's config")
    configurable = _as_dict(given.get("configurable"), "A config's `configurable`")
    configurable |= {k: v for k, v in given.items() if k not in CONFIG_KEYS and v is not None}
    return {k: v for k, v in given.items() if k in CONFIG_KEYS} | {"configurable": configurable}


def _as_dict(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ConfigurationError(f"{what} is a dict, not a {type(value).__name__}.")
    return dict(value or {})
