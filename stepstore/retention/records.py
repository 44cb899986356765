"""What retention's queries return."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal
from uuid import UUID

from stepstore._util.text import escape_id
from stepstore.sessions.records import RunStatus, SessionRef, SessionStatus

BlobState = Literal["claimed", "pinned", "recent", "new", "waiting", "due"]
"""`new` is unneeded for the first time, `waiting` for a second sweep, and `due` may be deleted."""


@dataclass(frozen=True, slots=True)
class ClaimHolder:
    """Something in Temporal that can hold claims: a run, a schedule, an activity or an operation."""

    kind: str
    name: str
    run_id: str = ""

    def __str__(self) -> str:
        if self.kind == "run":
            return f"workflow {escape_id(self.name)} (run {self.run_id})"
        return f"{self.kind} {escape_id(self.name)}"


@dataclass(frozen=True, slots=True)
class ScanPosition:
    """How far a holder's history has been searched for claims."""

    status: RunStatus = "running"
    closed_at: datetime | None = None
    event: int = 0
    event_stamp: str | None = None
    schedule: UUID | None = None
    """The id of the schedule that started this run."""
    is_idle: bool = False
    """Nothing was pending, so its description cannot gain a claim without a new event."""


@dataclass(frozen=True, slots=True)
class StoredClaimHolder:
    id: UUID
    namespace: str
    kind: str
    holder: ClaimHolder | None
    """None if it has no claim. Its name is then not stored, so that an erased id stays gone."""
    position: ScanPosition


@dataclass(frozen=True, slots=True)
class ClassifiedBlob:
    id: UUID
    scope: int
    stored_size: int
    was_unneeded: bool
    state: BlobState
    stored_at: datetime


@dataclass(frozen=True, slots=True)
class SessionUse:
    """What prune judges a session by."""

    session: SessionRef
    status: SessionStatus
    graphs: list[str]
    is_open: bool
    used_at: datetime
    steps: int
    steps_with_content: int
    has_content: bool
    bytes: int


@dataclass(frozen=True, slots=True)
class ThreadHead:
    document: UUID
    writes: list[UUID]
    cut_short: bool
    """Some step that started from this checkpoint, or after it, failed or was cancelled."""
    status: str | None


@dataclass(frozen=True, slots=True)
class EraseTargets:
    """What an erasure covers."""

    digests: list[UUID]
    """Of the ids of the sessions, which may have no row any more."""
    sessions: list[int]
    scopes: list[int]
    """The scopes of the sessions, and of the workflows that are erased with them."""
    user: UUID | None
    """The digest of a user whose memories and crons go too, if any are outside a session."""


@dataclass(frozen=True, slots=True)
class ErasedSize:
    blobs: int
    bytes: int
    steps: int
    checkpoints: int


@dataclass(frozen=True, slots=True)
class BlobToVerify:
    id: UUID
    url: str | None
    codec_context: dict[str, object] | None
