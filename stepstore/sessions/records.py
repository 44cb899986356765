"""What the tables of namespaces, sessions and runs hold."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args
from uuid import UUID

from stepstore.storage_driver.records import Scope

RunStatus = Literal[
    "running",
    "completed",
    "failed",
    "cancelled",
    "terminated",
    "timed_out",
    "continued_as_new",
    "unknown",
]
SessionStatus = Literal["waiting", "idle", RunStatus]
StepStatus = Literal[
    "running", "reported", "completed", "interrupted", "failed", "timed_out", "cancelled"
]
StepKind = Literal["activity", "workflow", "cached", "update", "graph"]
InputKind = Literal["input", "resume", "carried"]
"""A graph's input, an answer to an interrupt, or messages that were first seen in a state."""
INPUT_KINDS = get_args(InputKind)


@dataclass(frozen=True, slots=True)
class StoredNamespace:
    """database/tables.py explains the fields."""

    name: str
    in_temporal: bool
    has_codec: bool
    restricts_copy: bool
    identities: list[str]
    visitors: list[str]
    on_cloud: bool
    has_export: bool | None
    unused: list[str]
    backfilled_at: datetime | None


@dataclass(frozen=True, slots=True)
class RunRef:
    """A run as Temporal names it."""

    workflow_id: str
    run_id: str
    workflow_type: str | None = None


@dataclass(frozen=True, slots=True)
class RunContext:
    """The rows that a write belongs to. Outside Temporal there is no `workflow`."""

    session: Scope
    workflow: Scope | None
    run: UUID


@dataclass(frozen=True, slots=True)
class RunState:
    """How far the reconciler has read a run. database/tables.py explains the fields."""

    id: UUID
    session: str
    closed_at: datetime | None
    due_at: datetime | None
    passes: int
    reconciled_event: int
    reconciled_event_at: datetime | None
    resume_event: int
    all_activities: bool
    only_loaded: bool
    error: str | None


@dataclass(frozen=True, slots=True)
class RunProgress:
    """What one pass of the reconciler has learned."""

    status: RunStatus
    started_at: datetime | None
    closed_at: datetime | None
    last_event: int
    last_event_at: datetime | None
    resume_event: int
    error: str | None


@dataclass(frozen=True, slots=True)
class SessionRef:
    """A scope's name, with what is known of it as a session."""

    id: int
    namespace: str
    name: str
    digest: UUID
    is_session: bool
    """False for a mere workflow id, and for what remains of a pruned session."""


@dataclass(frozen=True, slots=True)
class Hold:
    """A hold, which keeps `prune` and `erase` from a session."""

    namespace: str
    session_id: str
    placed_at: datetime
    reason: str | None
