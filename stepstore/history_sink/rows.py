"""One row of the attempt table, as every writer builds it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self
from uuid import UUID

from stepstore._util.text import sql_safe
from stepstore.conversations.rows import Author, MessageRow
from stepstore.history_sink.nodes import Node
from stepstore.sessions.records import InputKind, StepKind, StepStatus


@dataclass(slots=True)
class AttemptRow:
    run: UUID
    key: str
    attempt: int
    session: int
    kind: StepKind | InputKind
    status: StepStatus
    started_at: datetime
    ended_at: datetime | None = None
    graph: str | None = None
    node: str | None = None
    step: int | None = None
    path: str | None = None
    checkpoint_ns: str | None = None
    checkpoint_id: UUID | None = None
    inherited_from: UUID | None = None
    input: UUID | None = None
    result: UUID | None = None
    delta: Any = None
    delta_complete: bool = True
    words: list[int] | None = None
    error: str | None = None
    codec_context: dict[str, Any] | None = None
    write_sequence: int | None = None
    graph_run: UUID | None = None
    loaded_at: datetime | None = None
    agent: str | None = None
    details: UUID | None = None
    # These two go to the tables of `conversations`.
    author: Author = field(default_factory=Author)
    messages: list[MessageRow] = field(default_factory=list)

    def of(self, node: Node) -> Self:
        self.graph = node.graph and sql_safe(node.graph)
        self.node = sql_safe(node.name)
        self.checkpoint_ns = node.checkpoint_ns and sql_safe(node.checkpoint_ns)
        self.step, self.path, self.checkpoint_id = node.step, node.path, node.checkpoint_id
        self.graph_run = node.graph_run or self.graph_run
        self.agent = node.agent and sql_safe(node.agent)
        self.author = Author(self.agent, node.tool_call_id, node.is_task)
        return self


@dataclass(frozen=True, slots=True)
class AttemptKey:
    run: UUID
    key: str
    attempt: int


@dataclass(frozen=True, slots=True)
class RecordedAttempt:
    """What the reconciler compares with Temporal's history."""

    status: StepStatus
    started_at: datetime
    is_settled: bool


@dataclass(slots=True)
class Verdicts:
    """What one pass of the reconciler has decided about a run's attempts."""

    accepted: dict[str, tuple[int, StepStatus]] = field(default_factory=dict)
    """By activity: the attempt that Temporal accepted, and how the one before it ended."""
    corrected: list[AttemptRow] = field(default_factory=list)
    missing: list[AttemptRow] = field(default_factory=list)
    """Earlier attempts that left no row."""


def activity_key(activity_id: str, scheduled_at: datetime) -> str:
    """The SDK numbers activities, but an id that the user chose can be used again in a run."""
    if activity_id.isdecimal():
        return activity_id
    return distinct_key(sql_safe(activity_id), f"{scheduled_at:%Y%m%d%H%M%S%f}"[:-3])


def distinct_key(activity_id: str, suffix: object) -> str:
    """For one of several rows that show the same id. The views split a key as `id_in_key` does."""
    return f"{activity_id}\x1f{suffix}"


def id_in_key(key: str) -> str:
    return key.partition("\x1f")[0]
