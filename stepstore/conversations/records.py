"""Messages and tool calls as `store.history` returns them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request that a tool be run."""

    id: str | None
    name: str
    arguments: Any
    """Parsed, if the model gave valid JSON."""


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a session: a row of the `messages` view, with its exact content."""

    position: int
    role: Role
    text: str
    message_id: str | None
    name: str | None
    tool_calls: list[ToolCall]
    tool_call_id: str | None
    failed: bool
    """It is a tool's result, and an error."""
    edited: bool
    created_at: datetime
    run_id: str | None
    activity_id: str | None
    node: str | None
    step: int | None
    step_number: int | None
    """The `number` of the step that added it. None for an input."""
    step_key: str | None
    checkpoint_ns: str
    state_key: str | None
    agent: str | None
    parent_tool_call_id: str | None
    provider_calls: list[ToolCall]
    """The tools that the model's provider ran itself, such as a web search."""
    value: Any = field(repr=False)
    """What it was read from, as plain data. Several results of Anthropic's tools share one."""
