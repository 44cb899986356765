"""What a workflow asks of its worker, through one local activity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any
from uuid import UUID

from stepstore.checkpoints.local_calls import LocalCalls
from stepstore.graph_runs.payloads import Plan
from stepstore.values.plain import Typed

if TYPE_CHECKING:
    from stepstore.graphs.values import Values

WORKFLOW_TYPE = "stepstore.run"
WHOLE_RUN = "run"
"""The key, in a plan, of an activity that has a whole run inside it."""
SUPERSEDED = "stepstore.Superseded"
"""The type of the local activity's failure where a later workflow task has taken over."""


@dataclass(frozen=True, slots=True)
class NewCall:
    """A call of `stepstore.graph`, with the arguments as the workflow gave them."""

    graph: str
    method: str
    input: Any
    config: Any
    options: Mapping[str, Any]
    values: "Values"
    awaited: Sequence[UUID]
    """The runs that this workflow is waiting for. Any other that it began counts as abandoned."""
    continued_from: str | None = None
    """The workflow run that continued as this one."""


@dataclass(frozen=True, slots=True)
class ActivityResult:
    """How an activity ended."""

    plan: int
    """The number of the plan that started it."""
    data: bytes | None
    error: BaseException | None


@dataclass(frozen=True, slots=True)
class ActivityArguments:
    """An activity's input and options. Temporal compares neither on replay, so no plan holds them."""

    input: bytes
    options: Mapping[str, Any]


@dataclass(eq=False)
class Advance:
    """Hand these results to the run's loop, and say what to start next."""

    run: UUID
    new: NewCall | None
    previous: Plan | None
    running: frozenset[str]
    results: Mapping[str, ActivityResult]
    room: int
    """How many more activities the workflow will start."""
    position: int | None
    """Where the workflow reads on in the run's stream. None if it reads no chunks."""
    wants_output: bool
    now: datetime
    activities: dict[str, ActivityArguments] = field(default_factory=dict)
    """The worker fills this in for each key that its plan starts."""


@dataclass(eq=False)
class Stop:
    """Refuse the run's further writes. Once its activities `have_ended`, end the run too."""

    run: UUID
    have_ended: bool


@dataclass(eq=False)
class Read:
    """Read a thread's state. A remote caller's `arguments` come serialized."""

    graph: str
    method: str
    arguments: Mapping[str, Any] | Typed
    private: UUID | None = None
    """The row that holds the rest of a remote caller's config."""


LocalRequest = Advance | Stop | Read
requests = LocalCalls[LocalRequest](
    "stepstore.advance", timedelta(minutes=10), failing_the_task=[SUPERSEDED]
)
