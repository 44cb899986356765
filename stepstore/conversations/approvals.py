"""Reads a tool call that a person edited, at LangChain's `HumanInTheLoopMiddleware`, as it ran."""

from typing import Any

_EDITS = "hitl_edited_tool_calls"


def with_edited_calls(update: Any) -> Any:
    """The middleware returns the model's message as it was, and beside it the edits by call id."""
    match update:
        case {"messages": [{"id": str(), "tool_calls": list(calls)} as message, *others]} if (
            update.keys() == {"messages", _EDITS} and isinstance(update[_EDITS], dict)
        ):
            edited = [_edited(call, update[_EDITS]) for call in calls]
            return {**update, "messages": [{**message, "tool_calls": edited}, *others]}
    return update


def _edited(call: Any, edits: dict[Any, Any]) -> Any:
    match call:
        case {"id": str(id)} if isinstance(edit := edits.get(id), dict):
            return call | {key: edit[key] for key in ("name", "args") if key in edit}
    return call
