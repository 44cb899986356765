"""What the activities of Temporal's other agent plugins are: a model's or a tool's step.

It goes by activity types and plain fields, so it imports none of the plugins, and reads live
arguments and stored ones alike.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from stepstore.conversations.unrecorded import ONLY_NEW
from stepstore.history_sink.nodes import Node, member
from stepstore.usage.meter import Meter

TOOL_HEADER = "stepstore-tool"
"""Marks an ordinary activity that a model was offered as a tool. It has no content."""
NOTE = "stepstore"
"""A key in an input's config, for what only the workflow knows. It passes through the codec."""
UNNAMED_MODEL = "model"

_DEEP_AGENTS_MODEL = ("deepagents.invoke_model", "deepagents.invoke_model_streaming")
_OPENAI_MODEL = ("invoke_model_activity", "invoke_model_activity_streaming")
_PYDANTIC_MODEL = re.compile(r"agent__(.+?)__model_(?:request|request_stream|compact_messages)")
_PYDANTIC_TOOL = re.compile(r"agent__(.+?)__.+__call_tool")
_OTHER_TOOL = re.compile(r"deepagents\.(invoke_tool|backend_op)|.+[-.]call-tool(-v2)?")


def may_be_agent_node(activity_type: str) -> bool:
    patterns = (_PYDANTIC_MODEL, _PYDANTIC_TOOL, _OTHER_TOOL)
    return activity_type in (*_DEEP_AGENTS_MODEL, *_OPENAI_MODEL) or any(
        pattern.fullmatch(activity_type) for pattern in patterns
    )


def agent_node(
    workflow_type: str | None, activity_type: str, argument: Any, headers: Mapping[str, Any]
) -> Node | None:
    """The step that an activity is, or None for an ordinary one. `argument` is its first."""

    def text(name: str) -> str | None:
        value = member(argument, name)
        return value if isinstance(value, str) and value else None

    def node(role: Literal["model", "tool"], name: str, graph: str | None = workflow_type) -> Node:
        thread_id = member(member(member(argument, "config"), NOTE), "thread_id")
        return Node(graph, name, thread_id=str(thread_id or "") or None, role=role)

    if activity_type in _DEEP_AGENTS_MODEL:
        return node("model", (text("model_name") or UNNAMED_MODEL).split(":", 1)[-1])
    if activity_type in _OPENAI_MODEL:
        return node("model", text("model_name") or UNNAMED_MODEL)
    if found := _PYDANTIC_MODEL.fullmatch(activity_type):
        return node("model", UNNAMED_MODEL, found[1])
    if found := _PYDANTIC_TOOL.fullmatch(activity_type):
        return node("tool", text("name") or activity_type, found[1])
    if _OTHER_TOOL.fullmatch(activity_type) and (
        name := text("tool_name") or text("name") or text("op")
    ):
        return node("tool", name)
    return Node(workflow_type, activity_type, role="tool") if TOOL_HEADER in headers else None


def named_after_model(node: Node, meter: Meter) -> Node:
    """Where a model's input does not name it, its answer does."""
    if node.role == "model" and node.name == UNNAMED_MODEL and meter.calls:
        meter.origin.node = meter.calls[0].passes[0].model or node.name
        return replace(node, name=meter.origin.node)
    return node


def requested_model(node: Node) -> str | None:
    return node.name if node.role == "model" and node.name != UNNAMED_MODEL else None


def with_whole_prompt(given: Any) -> Any:
    """A model's input as one list of messages, for the plugins that keep some of them apart.

    Stored rows point into this list, so its order must never change.
    """
    request = given[0] if isinstance(given, list) and given else given
    if (items := member(request, "input")) is not None and member(request, "tracing") is not None:
        instructions = member(request, "system_instructions")
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    elif member(request, "model_request_parameters") is not None:
        items = member(request, "messages") or ()
        instructions = member(items[-1], "instructions") if items else None
    else:
        return given
    system = [{"role": "system", "content": instructions}] if instructions else []
    prompt: dict[str, Any] = {"messages": [*system, *items]}
    if member(request, "previous_response_id") or member(request, "conversation_id"):
        prompt[ONLY_NEW] = True
    return prompt


def offered_tools(activity_type: str, arguments: Sequence[Any]) -> set[str]:
    """The tools in a model's input. `activity_as_tool` names each after its activity."""
    if activity_type not in (*_DEEP_AGENTS_MODEL, *_OPENAI_MODEL) or not arguments:
        return set()
    tools = member(arguments[0], "tools") or member(arguments[0], "tool_schemas")
    names = (member(member(tool, "function") or tool, "name") for tool in tools or ())
    return {name for name in names if isinstance(name, str)}


def make_rereadable(activity_type: str, arguments: Sequence[Any]) -> None:
    """Pydantic reads OpenAI's lists as iterators, which recording the input would use up."""
    if activity_type in _OPENAI_MODEL:
        _unroll([each for each in arguments if isinstance(each, dict)])


def _unroll(value: Any) -> None:
    for key, child in list(value.items() if isinstance(value, dict) else enumerate(value)):
        if isinstance(child, Iterator):
            try:
                child = value[key] = list(child)
            except ValueError as error:
                value[key] = _Invalid(error)
        if isinstance(child, dict | list):
            _unroll(child)


@dataclass(frozen=True)
class _Invalid:
    """Fails the activity just where the iterator would have."""

    error: ValueError

    def __iter__(self) -> Iterator[Any]:
        raise self.error
