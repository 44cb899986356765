"""Recognises chat messages, in LangChain's, OpenAI's and Anthropic's forms."""

import json
from dataclasses import dataclass
from typing import Any

_ROLES = {
    "human": "user",
    "user": "user",
    "ai": "assistant",
    "aimessagechunk": "assistant",
    "assistant": "assistant",
    "model": "assistant",
    "system": "system",
    "developer": "system",
    "tool": "tool",
    "function": "tool",
}
_LONGEST_ARGUMENTS = 100_000


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    id: str
    arguments: Any


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    name: str
    answers: str
    """The id of the tool call that it answers."""
    blocks: list[Any]
    calls: list[ToolCall]
    others: dict[Any, Any]


def _label(value: Any) -> str:
    return value[:100] if isinstance(value, str) else ""


def as_message(value: Any, *, pairs: bool = False) -> Message | None:
    """With `pairs`, LangGraph's shorthand ("user", "Hello") counts too."""
    if pairs and isinstance(value, list | tuple) and len(value) == 2:
        value = {"role": value[0], "content": value[1]}
    if not isinstance(value, dict):
        return None
    if value.get("lc") == 1 and isinstance(value.get("kwargs"), dict):
        value = value["kwargs"]
    role = _ROLES.get(_label(value.get("role") or value.get("type")).lower())
    if not role or not ("content" in value or "tool_calls" in value):
        return None
    content, listed = value.get("content"), value.get("tool_calls")
    calls = [_call(each) for each in listed] if isinstance(listed, list) else []
    blocks, known = [], {call.id for call in calls}
    for block in content if isinstance(content, list) else [content]:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind in ("tool_use", "tool_call"):
            # LangChain lists a call both in the content and beside it.
            if (call := _call(block)).id not in known:
                calls.append(call)
        elif kind == "text" and "text" in block:
            blocks.append(block["text"])
        elif block not in (None, ""):
            blocks.append(block)
    shown = ("role", "type", "content", "name", "tool_call_id", "tool_calls" if calls else None)
    others = {k: v for k, v in value.items() if k not in shown and v not in (None, [], {})}
    name, answers = _label(value.get("name")), _label(value.get("tool_call_id"))
    return Message(role, name, answers, blocks, calls, others)


def _call(call: Any) -> ToolCall:
    if not isinstance(call, dict):
        return ToolCall("", "", call)
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments: Any = next(
        (function[k] for k in ("args", "arguments", "input") if k in function), {}
    )
    if isinstance(arguments, str) and len(arguments) < _LONGEST_ARGUMENTS:
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = str(arguments)
    return ToolCall(_label(function.get("name")), _label(call.get("id")), arguments)
