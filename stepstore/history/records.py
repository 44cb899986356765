"""What `store.history` returns. A field means what the SQL column of its name does."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal
from uuid import UUID

from stepstore._util.text import name_digest
from stepstore.sessions.records import RunStatus, SessionStatus, StepKind, StepStatus


def step_key(run: UUID, key: str) -> str:
    return name_digest(run.hex, key).hex[:20]


@dataclass(frozen=True, slots=True)
class Session:
    """A thread, or a workflow without one: a row of the `sessions` view."""

    namespace: str
    session_id: str
    status: SessionStatus
    graphs: list[str]
    started_at: datetime
    last_active_at: datetime
    runs: int
    steps: int
    failed_steps: int
    checkpoints: int
    forks: int
    held: bool
    labels: dict[str, str]
    preview: str | None
    """The start of the user's first message, as SQL sees it."""
    error: str | None
    next_nodes: list[str]
    """The nodes that it waits to run, if one of stepstore's savers has recorded them."""
    participants: list[dict[str, str]]
    tokens: int
    """The input and output tokens of its model calls."""
    cost: float | None
    """That of the calls which have a price. None if none has."""
    unpriced_calls: int
    failed_tool_calls: int
    """How many of its `tool_calls` have the status `error`."""


@dataclass(frozen=True, slots=True)
class SessionFilter:
    """The arguments of `History.sessions`, which explains them."""

    namespace: str
    search: str | None
    labels: dict[str, str]
    since: datetime | None
    until: datetime | None
    status: str | None = None
    graph: str | None = None
    has_failed_step: bool = False
    has_failed_tool_call: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    """A workflow run that served a session: a row of the `runs` view."""

    namespace: str
    session_id: str
    workflow_id: str
    run_id: str
    workflow_type: str | None
    status: RunStatus
    started_at: datetime
    closed_at: datetime | None
    steps: int
    reconciled_at: datetime | None
    history_complete: bool
    error: str | None


@dataclass(frozen=True, slots=True)
class Attempt:
    """One try at a step: a row of the `attempts` view, with the exact `error`."""

    attempt: int
    is_final: bool
    status: StepStatus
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
    details: UUID | None


@dataclass(frozen=True, slots=True)
class Step:
    """One execution of a node: a row of the `steps` view, with its tokens and cost."""

    number: int
    """Its place in the session, from 1."""
    namespace: str
    session_id: str
    workflow_id: str | None
    run_id: str | None
    activity_id: str
    kind: StepKind
    graph: str | None
    node: str
    step: int | None
    task_path: str
    checkpoint_ns: str
    checkpoint_id: str | None
    attempt: int
    status: StepStatus
    started_at: datetime
    ended_at: datetime | None
    delta: Any
    """The SQL copy. `History.delta` gives the exact value."""
    delta_complete: bool
    error: str | None
    inherited_from_run_id: str | None
    tokens: int | None
    """Of the model calls in all its attempts, as are the next three. None if it made none."""
    input_tokens: int | None
    output_tokens: int | None
    cost: float | None
    """None also if one of the calls has no price."""
    agent: str | None
    _location: Location = field(repr=False, compare=False)

    @property
    def key(self) -> str:
        """A permanent id, whereas its `number` can change. `History.step` takes either."""
        return step_key(self._location.run, self._location.key)

    @property
    def duration(self) -> timedelta | None:
        return self.ended_at - self.started_at if self.ended_at else None


@dataclass(frozen=True, slots=True)
class Changes:
    """What `History.changes` found. Iterate over it with `async for`."""

    _steps: AsyncIterator[Step]
    cursor: str
    """For the next call. Save it only once all these steps are safely stored."""

    def __aiter__(self) -> AsyncIterator[Step]:
        return self._steps


@dataclass(frozen=True, slots=True)
class Input:
    """What a graph was given: a row of the `inputs` view, with the exact `value`."""

    kind: Literal["input", "resume"]
    value: Any
    created_at: datetime
    run_id: str | None
    checkpoint_id: str | None


@dataclass(frozen=True, slots=True)
class Fork:
    """A checkpoint that continued one which had been continued already."""

    checkpoint_id: str
    parent_id: str | None
    checkpoint_ns: str
    created_at: datetime
    node: str | None
    """The node that first ran from the parent, if any did."""
    step_key: str | None


@dataclass(frozen=True, slots=True)
class Stats:
    """Figures across the sessions of a namespace."""

    nodes: list[dict[str, Any]]
    """Each node's row of `node_stats`, the slowest first."""
    tokens: list[dict[str, Any]]
    """`History.costs` by day and model."""
    storage: dict[str, int]
    """The totals of `storage_usage`."""
    largest: list[dict[str, Any]]
    """The ten sessions that take the most space."""
    currency: str | None
    """The currency of every cost. None while that of prices from release 0.1 is not stated."""
    failed_tool_calls: list[dict[str, Any]]
    """The `failures` of each tool's `name` and `agent`, the most first."""


@dataclass(frozen=True, slots=True)
class Selection:
    """What figures are summed over."""

    namespace: str
    labels: dict[str, str]
    since: datetime | None
    until: datetime | None
    among: Sequence[int] | None
    """The ids of the sessions, or None for any."""


@dataclass(frozen=True, slots=True)
class Spend:
    """What some model calls used. `cost` leaves out the `unpriced_calls`."""

    tokens: int = 0
    cost: float | None = None
    unpriced_calls: int = 0

    def __add__(self, other: "Spend") -> "Spend":
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        unpriced = self.unpriced_calls + other.unpriced_calls
        return Spend(self.tokens + other.tokens, sum(costs) if costs else None, unpriced)

    def __bool__(self) -> bool:
        return bool(self.tokens or self.cost or self.unpriced_calls)


@dataclass(frozen=True, slots=True)
class Turn:
    """A user's message and all that followed, up to the user's next one."""

    number: int
    position: int
    """That of its first message."""
    started_at: datetime
    spend: Spend


@dataclass(frozen=True, slots=True)
class EarlyEnd:
    """A call of a graph outside Temporal that failed or was cancelled."""

    ended_at: datetime
    status: Literal["failed", "cancelled"]
    error_type: str | None
