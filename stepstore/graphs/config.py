"""A caller's config, in the one form that the rest of the package reads."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from stepstore.errors import ConfigurationError
from stepstore.upstream.langgraph import top_level_keys

_ADDRESS = ("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map")
_LONGEST_RUN_ID = 200


def config_of_run(config: Any) -> dict[str, Any]:
    given = normalized(config)
    if given.pop("callbacks", None):
        raise ConfigurationError(
            "Callbacks cannot be passed to the nodes' activities. Bind them where the worker gets "
            "the graph: store.graphs({name: app.with_config(callbacks=[...])})."
        )
    return given


def config_of_thread(config: Any) -> dict[str, Any]:
    """For a method that runs no node, and must be told a thread."""
    given = normalized(config)
    given.pop("callbacks", None)
    if thread_of(given) is None:
        raise ConfigurationError('This takes a thread: {"configurable": {"thread_id": ...}}.')
    return given


def thread_of(config: Any) -> str | None:
    """None also for a malformed config, which `normalized` refuses."""
    if not isinstance(config, Mapping):
        return None
    if (thread := config.get("thread_id")) is None:
        return thread_of(config.get("configurable"))
    return str(thread) or None


def run_name(run_id: object) -> str | None:
    if run_id is None:
        return None
    name = str(run_id)
    if not (isinstance(run_id, str | UUID | int) and name.isprintable()) or not (
        0 < len(name) <= _LONGEST_RUN_ID
    ):
        raise ConfigurationError(
            f"A run_id is a UUID, or printable text of 1 to {_LONGEST_RUN_ID} characters."
        )
    return name


def only_address(config: Any) -> Any:
    """A config with only what names a checkpoint. Its other keys may hold secrets."""
    if not isinstance(config, Mapping):
        return config
    configurable = normalized(config)["configurable"]
    return {"configurable": {key: configurable[key] for key in _ADDRESS if key in configurable}}


def normalized(config: Any) -> dict[str, Any]:
    """LangGraph takes any key that it does not know, such as `thread_id`, as configurable."""
    given, known = _as_dict(config, "A graph's config"), top_level_keys()
    configurable = _as_dict(given.get("configurable"), "A config's `configurable`")
    configurable |= {k: v for k, v in given.items() if k not in known and v is not None}
    return {k: v for k, v in given.items() if k in known} | {"configurable": configurable}


def _as_dict(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ConfigurationError(f"{what} is a dict, not a {type(value).__name__}.")
    return dict(value or {})
