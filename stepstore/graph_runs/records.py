"""What the tables of graph runs hold. database/tables.py explains the fields."""

from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from typing import Literal, Self
from uuid import UUID

GraphRunStatus = Literal[
    "queued",
    "running",
    "completed",
    "interrupted",
    "failed",
    "cancelled",
    "rolled_back",
    "terminated",
]
IfBusy = Literal["reject", "enqueue", "interrupt", "rollback"]
Stop = Literal["cancelled", "rolled_back"]
"""The status that a run has been told to end with."""


@dataclass(frozen=True, slots=True)
class GraphRun:
    """One call of a graph: a row of the `graph_runs` view."""

    namespace: str
    session_id: str
    graph_run_id: str
    graph: str
    status: GraphRunStatus
    error: str | None
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    queue_time: timedelta
    duration: timedelta | None
    total_tokens: int
    cost: float | None
    workflow_id: str


@dataclass(frozen=True, slots=True)
class Streamed:
    """What a run's caller asked to have streamed."""

    modes: list[str] | None
    """None for the graph's default mode, which only a worker knows."""
    tagged: bool = False
    """Each chunk comes with the name of its mode."""
    subgraphs: bool = False
    version: str = "v1"

    @property
    def has_chunks(self) -> bool:
        return self.modes != []


@dataclass(frozen=True, slots=True)
class NewRun:
    id: UUID
    name: str
    graph: str
    method: Literal["run", "update_state"]
    own_ns: str | None
    workflow_id: str
    workflow_run: UUID | None
    task_queue: str | None
    streamed: Streamed
    keep: timedelta


@dataclass(frozen=True, slots=True)
class RunRow(NewRun):
    namespace: str
    thread: str
    session: int
    version: UUID
    input: UUID | None
    has_turn: bool
    status: GraphRunStatus = "queued"
    stop: Stop | None = None
    stopping_for: timedelta | None = None
    ended_ago: timedelta | None = None
    advanced_at: datetime | None = None
    losses: int = 0
    output: UUID | None = None
    error: str | None = None
    checkpoint_id: str | None = None
    is_cleared: bool = False

    @classmethod
    def of(
        cls, new: NewRun, namespace: str, thread: str, session: int, input: UUID, *, has_turn: bool
    ) -> Self:
        """The row that has just been added."""
        given = {field.name: getattr(new, field.name) for field in fields(new)}
        given |= {"namespace": namespace, "thread": thread, "session": session}
        return cls(**given, version=new.id, input=input, has_turn=has_turn)

    @property
    def has_ended(self) -> bool:
        return self.ended_ago is not None

    @property
    def is_remote(self) -> bool:
        """Whether it has a workflow of stepstore's, and not one of the user's."""
        return self.task_queue is not None


@dataclass(frozen=True, slots=True)
class Progress:
    """What a commit of the loop sets, if the row still has the version `after`."""

    after: UUID
    version: UUID
    advanced_at: datetime
    workflow_run: UUID
    state: bytes | None
    checkpoint_id: str | None
    is_asking: bool
    made_progress: bool


@dataclass(frozen=True, slots=True)
class Ending:
    status: GraphRunStatus
    error: str | None = None
    output: UUID | None = None


@dataclass(frozen=True, slots=True)
class AttemptFence:
    """One attempt at a task. It may write until its run stops or a later attempt starts."""

    run: UUID
    session: int
    task: UUID
    started_at: datetime
    """By Temporal's clock. Unlike an attempt's number, it also grows across a restore."""
    plan: int = 0
    """The number of the plan that started it."""
