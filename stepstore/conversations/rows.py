"""The rows of `_message` and `_tool_call`. database/tables.py explains their fields."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, Protocol
from uuid import UUID

from stepstore.conversations.records import Role

MentionKind = Literal["said", "seen", "repeat", "ran", "withdrawn"]


@dataclass(frozen=True, slots=True)
class Author:
    """Who wrote a step's messages."""

    agent: str | None = None
    tool_call_id: str | None = None
    """The call that the agent runs under."""
    is_task: bool = False
    """The step is a task of the Functional API, whose caller may return its messages again."""


@dataclass(slots=True)
class ToolRow:
    place: int
    kind: Literal["call", "result"]
    call: int
    failed: bool | None = None
    duration: timedelta | None = None
    tool_call_id: str | None = None
    name: str | None = None
    arguments: Any = None


@dataclass(slots=True)
class MessageRow:
    number: int
    kind: MentionKind
    role: Role
    fingerprint: int
    id: int | None
    identity: int
    place: str | None = None
    agent: str | None = None
    parent_call: int | None = None
    in_task: bool = False
    state_key: str | None = None
    copy_path: str | None = None
    text: str | None = None
    text_complete: bool | None = None
    message_id: str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tools: list[ToolRow] = field(default_factory=list)
    earlier: tuple[int, int] | None = None
    """The fingerprint that its id had in the node's input, and how many equal ones followed it."""


class StepRow(Protocol):
    """What this package reads of the row of a step or an input."""

    run: UUID
    key: str
    attempt: int
    session: int
    started_at: datetime
    ended_at: datetime | None
    checkpoint_ns: str | None
    checkpoint_id: UUID | None
    author: Author
    messages: list[MessageRow]

    @property
    def kind(self) -> str: ...


@dataclass(frozen=True, slots=True)
class RecordedMessage:
    """What a message is compared with, where its step's input cannot tell whether it is new."""

    fingerprint: int
    id: int | None
    identity: int
    parent_call: int | None
    at: datetime
    checkpoint_id: UUID | None
    in_subgraph: bool
    is_newest: bool = False


@dataclass(frozen=True, slots=True)
class Mention:
    """A row of `_mention`."""

    position: int
    kind: MentionKind
    role: Role
    edited: bool
    # Where the message is mentioned.
    run: UUID
    key: str
    attempt: int
    place: str | None
    copy: Any
    """The message in its step's SQL copy, if that is exact."""
    state_key: str | None
    agent: str | None
    parent_call: int | None
    step_kind: str
    step: int | None
    checkpoint_ns: str | None
    checkpoint_id: UUID | None
    started_at: datetime
    # Where it first appeared.
    first_run: UUID
    first_key: str
    first_is_step: bool
    first_node: str | None
    first_step: int | None
    first_ns: str | None
    first_agent: str | None
    first_parent_call: int | None
    shown_key: str | None
    created_at: datetime
    run_id: str | None


@dataclass(frozen=True, slots=True)
class RootCheckpoint:
    id: str
    parent_id: str | None
    written_at: datetime


def agent_in(checkpoint_ns: str | None) -> str | None:
    """The node that runs a subgraph. LangGraph numbers the further ones that a node calls."""
    names = (part.partition(":")[0] for part in reversed((checkpoint_ns or "").split("|")))
    return next((name for name in names if name and not name.isdecimal()), None)
