"""What `store.history` returns. The fields are those of the SQL views of the same names."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID


@dataclass(frozen=True, slots=True)
class Session:
    namespace: str
    session_id: str
    status: str
    graphs: list[str]
    started_at: datetime
    last_active_at: datetime
    runs: int
    steps: int
    failed_steps: int
    checkpoints: int
    forks: int
    held: bool


@dataclass(frozen=True, slots=True)
class Run:
    namespace: str
    session_id: str
    workflow_id: str
    run_id: str
    workflow_type: str | None
    status: str
    started_at: datetime
    closed_at: datetime | None
    steps: int
    reconciled_at: datetime | None
    history_complete: bool


@dataclass(frozen=True, slots=True)
class Attempt:
    attempt: int
    is_final: bool
    status: str
    started_at: datetime
    ended_at: datetime | None
    error: str | None


@dataclass(frozen=True, slots=True)
class Location:
    """Where a step's exact values are."""

    run: UUID
    key: str
    input: UUID | None
    result: UUID | None
    is_node: bool
    codec_context: dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class Step:
    number: int
    """Its place in the session, from 1."""
    namespace: str
    session_id: str
    workflow_id: str | None
    run_id: str | None
    activity_id: str
    kind: str
    graph: str | None
    node: str
    step: int | None
    task_path: str
    checkpoint_ns: str
    checkpoint_id: str | None
    attempt: int
    status: str
    started_at: datetime
    ended_at: datetime | None
    delta: Any
    """The SQL copy. `History.delta` gives the exact value."""
    delta_complete: bool
    error: str | None
    inherited_from_run_id: str | None
    _location: Location = field(repr=False, compare=False)

    @property
    def duration(self) -> timedelta | None:
        return self.ended_at - self.started_at if self.ended_at else None
