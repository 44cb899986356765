"""LangGraph's objects in the forms that the protocol gives them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.utils.pydantic import create_model_v2
from langgraph.types import PregelTask, StateSnapshot

from stepstore._util.text import sql_safe
from stepstore.graphs.runner.catalog import Graph
from stepstore.server.errors import InvalidError


def checkpoint(config: Any) -> dict[str, Any] | None:
    if not config:
        return None
    given = config["configurable"]
    kept = {key: given[key] for key in ("checkpoint_id", "checkpoint_map") if given.get(key)}
    return {"thread_id": given["thread_id"], "checkpoint_ns": given.get("checkpoint_ns", "")} | kept


def state(snapshot: StateSnapshot) -> dict[str, Any]:
    own, parent = checkpoint(snapshot.config), checkpoint(snapshot.parent_config)
    return {
        "values": snapshot.values,
        "next": snapshot.next,
        "tasks": list(map(_task, snapshot.tasks)),
        "metadata": snapshot.metadata,
        "created_at": snapshot.created_at,
        "checkpoint": own,
        "parent_checkpoint": parent,
        "interrupts": snapshot.interrupts,
        "checkpoint_id": own and own.get("checkpoint_id"),
        "parent_checkpoint_id": parent and parent.get("checkpoint_id"),
    }


def empty_state(config: Any) -> dict[str, Any]:
    """A RemoteGraph, which names a checkpoint in its `config`, reads each of that one's keys."""
    empty = state(StateSnapshot({}, (), {}, None, None, None, (), ()))
    if own := checkpoint(config):
        empty |= {"checkpoint": {"checkpoint_id": None} | own, "metadata": {}}
    return empty


def updated(config: Any) -> dict[str, Any]:
    own = checkpoint(config) or {}
    return {"checkpoint": own, "configurable": own, "checkpoint_id": own.get("checkpoint_id")}


def _task(task: PregelTask) -> dict[str, Any]:
    inner, error = task.state, task.error
    is_state = isinstance(inner, StateSnapshot)
    return {
        "id": task.id,
        "name": task.name,
        "path": task.path,
        "error": sql_safe(error if isinstance(error, str) else repr(error)) if error else None,
        "interrupts": task.interrupts,
        "checkpoint": None if is_state else checkpoint(inner),
        "state": _inner_state(inner) if isinstance(inner, StateSnapshot) else None,
        "result": task.result,
    }


def _inner_state(snapshot: StateSnapshot) -> dict[str, Any]:
    return state(snapshot) if snapshot.metadata else empty_state(snapshot.config)


def drawing(drawn: Any) -> dict[str, Any]:
    shown: dict[str, Any] = drawn.to_json()
    for node in shown["nodes"]:
        if isinstance(node.get("data"), dict):
            node["data"].pop("id", None)  # The path of a class of LangGraph's.
    return shown


def schemas(name: str, graph: Graph) -> dict[str, Any]:
    def unless_impossible(make: Callable[[], Any]) -> Any:
        try:
            return make()
        except Exception:  # Not every type has a JSON schema.
            return None

    def of_state() -> Any:
        keys = graph.stream_channels_list
        fields = {key: (getattr(graph.channels[key], "ValueType", Any), None) for key in keys}
        return create_model_v2("State", field_definitions=fields).model_json_schema()

    context = unless_impossible(graph.get_context_jsonschema)
    return {
        "graph_id": name,
        "input_schema": unless_impossible(graph.get_input_jsonschema),
        "output_schema": unless_impossible(graph.get_output_jsonschema),
        "state_schema": unless_impossible(of_state),
        "config_schema": context,
        "context_schema": context,
    }


def selected(whole: Mapping[str, Any], fields: Sequence[str]) -> Mapping[str, Any]:
    """`values.KEY` selects one key of a state."""
    if not fields:
        return whole
    chosen = {name: whole[name] for name in fields if name in whole}
    keys = [name.removeprefix("values.") for name in fields if name.startswith("values.")]
    if keys and "values" not in chosen:
        values = whole["values"] if isinstance(whole["values"], Mapping) else {}
        chosen["values"] = {key: values[key] for key in keys if key in values}
    return chosen


def check_select(fields: Sequence[str], known: Sequence[str]) -> None:
    for name in fields:
        if name not in known and not (name.startswith("values.") and "next" in known):
            raise InvalidError(f"`select` has {name[:200]!r}. Use any of {', '.join(known)}.")


def extracted(whole: Any, path: str) -> Any:
    for key, index in re.findall(r"([^.\[\]]+)|\[(-?\d+)\]", path):
        if key and isinstance(whole, dict):
            whole = whole.get(key)
        elif index and isinstance(whole, list) and -len(whole) <= int(index) < len(whole):
            whole = whole[int(index)]
        else:
            return None
    return whole


def contains(whole: Any, part: Any) -> bool:
    """As Postgres's `@>` has it."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(
            key in whole and contains(whole[key], item) for key, item in part.items()
        )
    if isinstance(part, list):
        return isinstance(whole, list) and all(
            any(contains(each, item) for each in whole) for item in part
        )
    return bool(whole == part and isinstance(whole, bool) == isinstance(part, bool))
