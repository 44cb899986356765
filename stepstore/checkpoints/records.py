"""Checkpoints in serialized form, as they pass between the savers and the database."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, Literal
from uuid import UUID

import ormsgpack

from stepstore._util.text import from_bytes, name_digest, to_bytes
from stepstore.conversations.node_input import NodeInput
from stepstore.conversations.tool_runs import ToolRuns
from stepstore.errors import StepstoreError
from stepstore.history_sink.nodes import Node, as_uuid
from stepstore.sessions.records import InputKind, RunRef, StepKind, StepStatus
from stepstore.values.plain import Typed

Version = str | int | float
TaskWrites = tuple[str, str, list[tuple[str, Typed]]]
"""One call of put_writes: the task id, the task path, and the value for each channel."""
ThreadStatus = Literal["running", "waiting", "completed", "failed", "cancelled", "idle"]

_DOCUMENT_FORMAT = 1
_LOAD_FORMAT = 2
_GREGORIAN_EPOCH = datetime(1582, 10, 15, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class Address:
    thread: str
    ns: str
    id: str


@lru_cache(256)
def ref_of(namespace: str, address: Address) -> UUID:
    """The key of a checkpoint's row."""
    return name_digest(namespace, address.thread, address.ns, address.id)


@dataclass(frozen=True, slots=True)
class Query:
    """Which checkpoints to read, newest first. None matches all."""

    thread: str | None
    ns: str | None = None
    id: str | None = None
    before: str | None = None
    limit: int | None = None
    matches: Callable[[Typed], bool] | None = None
    """A test of the metadata. It runs here, since a codec hides that from Postgres."""
    after: Address | None = None
    """Where the previous page ended."""
    with_ancestors: bool = False
    """Also read the ancestors that the newest match needs for its DeltaChannels."""

    @classmethod
    def at(cls, address: Address) -> "Query":
        return cls(address.thread, address.ns, address.id, limit=1)


@dataclass(frozen=True, slots=True)
class Fence:
    """A workflow's operation: its number in the run, and the workflow task that issued it."""

    run: RunRef
    sequence: int
    task: int
    task_at: datetime | None
    previous_run: str | None
    original_run: str | None
    handover: tuple[str, int] | None
    """The run that continued as this one, and the number of its last operation."""


@dataclass(frozen=True, slots=True)
class FenceState:
    last_sequence: int
    is_lost: bool
    """The run is from before a restore, and Temporal no longer has it."""
    lost_runs: list[UUID]
    """Other such runs, which followed this one or took its place."""
    predecessor_cut_short: bool
    """After a restore, the previous run continued as this one sooner than it once did."""


@dataclass(frozen=True, slots=True)
class Predecessor:
    """The checkpoint that a write continues. If that went with its thread, the write is refused."""

    session: int
    ref: UUID
    loaded_at: datetime | None
    """Set if the checkpoint may still be unwritten. Then only a deletion after this time counts."""


@dataclass(frozen=True, slots=True)
class NewCheckpoint:
    """A checkpoint's row. database/tables.py explains the fields."""

    ref: UUID
    document: UUID
    metadata_run: UUID | None
    written_at: datetime
    ancestors_needed: int
    ns: str
    id: str
    parent_id: str | None


@dataclass(frozen=True, slots=True)
class StoredCheckpoint:
    """A checkpoint as it is read, before its blobs are."""

    ref: UUID
    session: int
    address: Address
    parent_id: str | None
    document: UUID
    writes: list[UUID]
    ancestors_needed: int
    saved_by: str | None
    newest_id: str


@dataclass(slots=True)
class StepNote:
    """A step that no activity records, or what a graph was given."""

    key: str
    kind: StepKind | InputKind
    node: Node
    status: StepStatus
    started_at: datetime
    ended_at: datetime
    writes: list[tuple[str, Typed]]
    error: tuple[str, str] | None = None
    node_input: NodeInput = field(default_factory=NodeInput)
    tool_runs: ToolRuns = field(default_factory=dict)
    system_prompts: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class StatusChange:
    """A thread's new status. `number` orders the changes of one `run`."""

    status: ThreadStatus
    next_nodes: list[str]
    error: tuple[str, str] | None
    run: "RunStatuses"
    number: int


@dataclass(slots=True)
class RunStatuses:
    """What one call of a graph has said of its thread so far."""

    status: ThreadStatus | None = None
    next_nodes: list[str] = field(default_factory=list)
    changes: int = 0
    written: int = 0

    def change(
        self,
        status: ThreadStatus,
        next_nodes: Iterable[str] = (),
        error: tuple[str, str] | None = None,
    ) -> StatusChange | None:
        """None if that is no change."""
        names = sorted(next_nodes)
        if (status, names) == (self.status, self.next_nodes):
            return None
        self.status, self.next_nodes, self.changes = status, names, self.changes + 1
        return StatusChange(status, names, error, self, self.changes)


@dataclass(frozen=True, slots=True)
class RootGraph:
    """Where the root graph stood when it, or one of its subgraphs, made a change."""

    checkpoint_id: str | None = None
    loaded_at: datetime | None = None


@dataclass(slots=True, weakref_slot=True)
class Put:
    address: Address
    parent_id: str | None
    head: Typed
    """The checkpoint without its channel values."""
    metadata: Typed
    versions: Mapping[str, Version]
    changed: dict[str, Typed | None]
    unchanged: Callable[[str], Typed | None]
    """Asked only for a value that the parent checkpoint cannot supply."""
    written_at: datetime
    ancestors_needed: int = 0
    metadata_run: str | None = None
    steps: list[StepNote] = field(default_factory=list)
    inputs: list[StepNote] = field(default_factory=list)
    config: Mapping[str, Any] = field(default_factory=dict)
    """Its `metadata` and `configurable`, which may have labels."""
    status: StatusChange | None = None
    root: RootGraph = RootGraph()


@dataclass(slots=True)
class Writes:
    address: Address
    task: TaskWrites
    step: StepNote | None = None
    continues: Callable[[], str | None] = lambda: None
    """Gives the last stored checkpoint before these writes. Their own may still be queued."""
    inputs: list[StepNote] = field(default_factory=list)
    config: Mapping[str, Any] = field(default_factory=dict)
    status: StatusChange | None = None
    root: RootGraph = RootGraph()
    repeats_result: bool = False
    """An activity's result holds the same bytes, and may be stored already."""
    is_only_a_step: bool = False
    """Its step is recorded, but it is no pending write of any checkpoint."""


Change = Put | Writes


@dataclass(slots=True)
class Saved:
    address: Address
    parent_id: str | None
    head: Typed
    metadata: Typed
    values: dict[str, Typed]
    writes: list[TaskWrites]
    saved_by: str | None = None
    """The workflow run whose WorkflowSaver wrote it."""
    newest_id: str | None = None
    """The greatest id in its thread and namespace when it was read."""


@dataclass(frozen=True, slots=True)
class Document:
    """The blob of a checkpoint. A small value is in it, and a large one is a blob that it names."""

    head: Typed
    metadata: Typed
    channels: dict[str, tuple[Version, Typed | UUID | None]]

    def pack(self) -> bytes:
        channels = [
            (name, version, value.bytes if isinstance(value, UUID) else value)
            for name, (version, value) in self.channels.items()
        ]
        return ormsgpack.packb([_DOCUMENT_FORMAT, self.head, self.metadata, channels])

    @classmethod
    def unpack(cls, content: bytes) -> "Document":
        _, head, metadata, channels = _versioned(content, _DOCUMENT_FORMAT)
        return cls(
            tuple(head),
            tuple(metadata),
            {
                name: (
                    version,
                    UUID(bytes=value) if type(value) is bytes else value and tuple(value),
                )
                for name, version, value in channels
            },
        )

    @property
    def blobs(self) -> list[UUID]:
        return [value for _, value in self.channels.values() if isinstance(value, UUID)]


def pack_saved(checkpoints: list[Saved]) -> bytes:
    """The result of a load. Temporal's history keeps it, so it is a stored format."""
    rows = [
        (
            to_bytes(s.address.thread),
            s.address.ns,
            s.address.id,
            s.parent_id,
            s.head,
            s.metadata,
            s.values,
            s.writes,
            s.saved_by,
            s.newest_id,
        )
        for s in checkpoints
    ]
    return ormsgpack.packb([_LOAD_FORMAT, *rows])


def unpack_saved(content: bytes) -> tuple[int, list[Saved]]:
    """The format of a load, and its checkpoints. In format 1 they end with their writes."""
    version, *rows = _versioned(content, _LOAD_FORMAT)
    return version, [
        Saved(
            Address(from_bytes(thread), ns, checkpoint_id),
            parent_id,
            tuple(head),
            tuple(metadata),
            {name: tuple(value) for name, value in values.items()},
            [(task, path, [(c, tuple(v)) for c, v in pairs]) for task, path, pairs in writes],
            *more,
        )
        for thread, ns, checkpoint_id, parent_id, head, metadata, values, writes, *more in rows
    ]


def _versioned(content: bytes, latest: int) -> list[Any]:
    fields: list[Any] = ormsgpack.unpackb(content)
    if (version := fields[0]) not in range(1, latest + 1):
        raise StepstoreError(f"A checkpoint has the unknown format {version}. Upgrade stepstore.")
    return fields


def ticks_of(checkpoint_id: str | None) -> int | None:
    """The time in a version 6 UUID, in 100 ns since 1582."""
    uuid = as_uuid(checkpoint_id)
    if uuid is None or uuid.version != 6:
        return None
    return (uuid.int >> 80) << 12 | (uuid.int >> 64) & 0xFFF


def ticks_at(moment: datetime) -> int:
    return (moment - _GREGORIAN_EPOCH) // timedelta(microseconds=1) * 10


def time_of(checkpoint_id: str | None) -> datetime | None:
    ticks = ticks_of(checkpoint_id)
    return None if ticks is None else _GREGORIAN_EPOCH + timedelta(microseconds=ticks // 10)


def checkpoint_uuid(ticks: int, random_bits: int) -> UUID:
    time_bits = (ticks >> 12) << 16 | 0x6000 | ticks & 0xFFF
    return UUID(int=time_bits << 64 | 0b10 << 62 | random_bits & (1 << 62) - 1)


def sequence_of_plan(number: int) -> int | None:
    """The `write_sequence` of a graph run's rows. It is negative, so that a WorkflowSaver in the same
    workflow, which undoes its own rows from some positive number on, spares them."""
    return -number or None
