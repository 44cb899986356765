"""The rows. database/tables.py explains the fields, and a `document` is still as it is stored."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal
from uuid import UUID

ThreadStatus = Literal["idle", "busy", "interrupted", "error"]
RunStatus = Literal["pending", "running", "success", "error", "timeout", "interrupted"]
Chore = Literal["start", "webhook", "delete"]
Terms = list[str]


@dataclass(frozen=True, slots=True)
class Page:
    limit: int
    offset: int = 0
    sort_by: str = "created_at"
    descending: bool = True


@dataclass(frozen=True, slots=True)
class ThreadRow:
    id: UUID
    session: int
    created_at: datetime
    updated_at: datetime
    state_updated_at: datetime
    is_temporary: bool
    document: bytes
    status: ThreadStatus
    delayed_runs: int
    graph: str | None
    """That of the last run which has started."""
    assistant: UUID | None
    """That of the last run which the API has made."""
    head: str | None
    """The id of its newest checkpoint."""
    last_write: int | None
    """The position of that checkpoint's last pending write."""


@dataclass(frozen=True, slots=True)
class ApiRun:
    id: UUID
    thread: UUID
    session: int
    assistant: UUID
    created_at: datetime
    updated_at: datetime
    graph: str
    status: RunStatus
    input: UUID | None
    chores: list[Chore]
    tries: int
    document: bytes
    call: bytes | None

    @property
    def has_ended(self) -> bool:
        return self.status not in ("pending", "running")


@dataclass(frozen=True, slots=True)
class NewApiRun:
    id: UUID
    assistant: UUID
    graph: str
    chores: list[Chore]
    document: bytes


@dataclass(frozen=True, slots=True)
class RunInLine:
    """A graph run of a thread, as the thread's stream follows it."""

    id: UUID
    position: int
    method: str
    document: bytes | None
    """None unless the API has made it."""


@dataclass(frozen=True, slots=True)
class AssistantRow:
    id: UUID
    created_at: datetime
    updated_at: datetime
    version: int
    document: bytes


@dataclass(frozen=True, slots=True)
class CronRow:
    id: UUID
    assistant: UUID
    thread: UUID | None
    session: int | None
    created_at: datetime
    updated_at: datetime
    next_at: datetime | None
    end_time: datetime | None
    is_enabled: bool
    graph: str
    document: bytes
    runs_as: UUID | None = None


@dataclass(frozen=True, slots=True)
class StoredDocument:
    """A value that passes through the codec, with where it is."""

    table: str
    column: str
    id: UUID | None
    thread: UUID | None
    data: bytes
