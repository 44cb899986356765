"""What each request may say. An option that is not here is refused."""

import json
import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from stepstore.api_rows.records import Page, RunStatus, ThreadStatus
from stepstore.graph_runs.records import IfBusy

LARGEST_METADATA = 64 * 1024
LONGEST_PAGE = 1000
_LONGEST_DELAY = 366 * 86_400
_PATH = re.compile(r"(values|metadata|config|interrupts)(\.[^.\[\]]+|\[-?\d{1,9}\])*")


def within_limit(metadata: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(metadata, default=str, ensure_ascii=False).encode()) > LARGEST_METADATA:
        raise ValueError(f"metadata may have at most {LARGEST_METADATA:,} bytes")
    return metadata


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _with_zone(time: datetime) -> datetime:
    if not 1970 < time.year < 9000:
        raise ValueError("must be between the years 1970 and 9000")
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _as_path(path: str) -> str:
    if not _PATH.fullmatch(path):
        raise ValueError("must be a path such as values.messages[-1].content")
    return path


Metadata = Annotated[dict[str, Any], AfterValidator(within_limit)]
Limit = Annotated[int, Field(ge=1, le=LONGEST_PAGE)]
Offset = Annotated[int, Field(ge=0, lt=2**31)]
Mode = Literal[
    "values",
    "updates",
    "messages",
    "messages-tuple",
    "custom",
    "tasks",
    "checkpoints",
    "debug",
    "tools",
    "lifecycle",
]
ThreadMode = Literal["run_modes", "lifecycle", "state_update"]
IfExists = Literal["raise", "do_nothing"]
Nodes = Literal["*"] | list[str]
Modes = Annotated[list[Mode], BeforeValidator(_as_list)]


class Body(BaseModel):
    """A null counts as absent."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if type(given) is dict else given


class Paged(Body):
    limit: Limit = 10
    offset: Offset = 0


class Sorted(Paged):
    sort_by: str = "created_at"
    sort_order: Literal["asc", "desc"] = "desc"
    select: list[str] = []

    @property
    def page(self) -> Page:
        """It has one more, to show whether a next page follows."""
        return Page(self.limit + 1, self.offset, self.sort_by, self.sort_order == "desc")


# Threads


class ThreadCreate(Body):
    thread_id: UUID | None = None
    metadata: Metadata = {}
    if_exists: IfExists = "raise"


class ThreadUpdate(Body):
    metadata: Metadata = {}


class ThreadCount(Body):
    metadata: Metadata = {}
    values: dict[str, Any] = {}
    status: ThreadStatus | None = None
    ids: Annotated[list[UUID], Field(max_length=10 * LONGEST_PAGE)] | None = None


class ThreadSearch(ThreadCount, Sorted):
    sort_by: Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"] = (
        "updated_at"
    )
    extract: dict[str, Annotated[str, AfterValidator(_as_path)]] = Field({}, max_length=10)


class ThreadStream(Body):
    stream_mode: Annotated[list[ThreadMode], BeforeValidator(_as_list)] = []
    stream_modes: Annotated[list[ThreadMode], BeforeValidator(_as_list)] = []


class Checkpoint(Body):
    """Its thread is always that of the path."""

    model_config = ConfigDict(extra="ignore")

    checkpoint_ns: str = ""
    checkpoint_id: str | None = None
    checkpoint_map: dict[str, str] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_any_shape(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("configurable"), dict):
            given = {k: v for k, v in given["configurable"].items() if v is not None}
        return {"checkpoint_id": given} if isinstance(given, str) else given

    @property
    def configurable(self) -> dict[str, Any]:
        return {"checkpoint_ns": self.checkpoint_ns} | {k: v for k, v in self if v}


class AtCheckpoint(Body):
    checkpoint: Checkpoint | None = None
    checkpoint_id: str | None = None

    @property
    def place(self) -> Checkpoint:
        given = self.checkpoint or Checkpoint()
        return given.model_copy(update={"checkpoint_id": given.checkpoint_id or self.checkpoint_id})


class StateRead(AtCheckpoint):
    subgraphs: bool = False
    select: list[str] = []


class StateUpdate(AtCheckpoint):
    values: Any = None
    as_node: str | None = None


class History(AtCheckpoint):
    limit: Limit = 10
    before: Checkpoint | None = None
    metadata: Metadata = {}
    select: list[str] = []


# Runs


class Config(Body):
    """As in LangGraph, any other key counts as one of `configurable`."""

    model_config = ConfigDict(extra="allow")

    configurable: dict[str, Any] = {}
    metadata: Metadata = {}
    tags: list[str] = []
    recursion_limit: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    max_concurrency: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    run_name: str | None = None

    @model_validator(mode="after")
    def _without_callbacks(self) -> Self:
        if (self.model_extra or {}).get("callbacks"):
            raise ValueError("callbacks cannot be sent. Bind them to the graph with with_config")
        return self


class Send(Body):
    node: str
    input: Any = None


class Command(Body):
    goto: str | Send | list[str | Send] = []
    update: Any = None
    resume: Any = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.goto and self.update is None and self.resume is None:
            raise ValueError("needs a goto, an update or a resume")
        return self


class RunOptions(Body):
    """Those that a cron has too."""

    input: Any = None
    config: Config = Config()
    context: dict[str, Any] = {}
    metadata: Metadata = {}
    interrupt_before: Nodes | None = None
    interrupt_after: Nodes | None = None
    webhook: str | None = None
    multitask_strategy: IfBusy = "enqueue"
    stream_mode: Modes = ["values"]
    stream_subgraphs: bool = False
    # Every stream can be resumed, and every checkpoint is durable before the next nodes start.
    stream_resumable: bool = False
    durability: Literal["sync", "async", "exit"] = "async"
    checkpoint_during: bool = True
    # These concern only LangSmith.
    feedback_keys: Any = None
    langsmith_tracer: Any = None


class RunCreate(RunOptions, AtCheckpoint):
    assistant_id: str
    command: Command | None = None
    if_not_exists: Literal["create", "reject"] = "reject"
    on_disconnect: Literal["cancel", "continue"] = "continue"
    on_completion: Literal["delete", "keep"] = "delete"
    after_seconds: Annotated[float, Field(ge=0, le=_LONGEST_DELAY)] = 0
    strict_resume: bool = False

    @model_validator(mode="after")
    def _input_or_command(self) -> Self:
        if self.command and self.input:
            raise ValueError("Give an input or a command, not both. A command has `update`")
        return self


class RunList(Paged):
    status: RunStatus | None = None
    select: list[str] = []


class RunJoin(Body):
    stream_mode: Modes = []
    cancel_on_disconnect: bool = False


class Cancel(Body):
    wait: bool = False
    action: Literal["interrupt", "rollback"] = "interrupt"


class CancelMany(Body):
    thread_id: UUID | None = None
    run_ids: list[UUID] = []
    status: Literal["pending", "running", "all"] | None = None

    @model_validator(mode="after")
    def _names_runs(self) -> Self:
        if not (self.thread_id and self.run_ids) and (self.run_ids or not self.status):
            raise ValueError("Give a `status`, or a `thread_id` and `run_ids`")
        return self


# Assistants


class AssistantUpdate(Body):
    graph_id: str | None = None
    config: Config | None = None
    context: dict[str, Any] | None = None
    metadata: Metadata = {}
    name: str | None = None
    description: str | None = None


class AssistantCreate(AssistantUpdate):
    graph_id: str
    assistant_id: UUID | None = None
    if_exists: IfExists = "raise"


class AssistantCount(Body):
    metadata: Metadata = {}
    graph_id: str | None = None
    name: str | None = None


class AssistantSearch(AssistantCount, Sorted):
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] = "created_at"


class AssistantDelete(Body):
    delete_threads: bool = False


class Versions(Paged):
    metadata: Metadata = {}


class Latest(Body):
    version: int


class Drawing(Body):
    xray: Annotated[int | bool, Field(union_mode="left_to_right")] = False
    recurse: bool = False


# Crons


class CronUpdate(RunOptions):
    schedule: Annotated[str, Field(max_length=200)] | None = None
    timezone: str | None = None
    end_time: Annotated[datetime, AfterValidator(_with_zone)] | None = None
    enabled: bool = True
    on_run_completed: Literal["delete", "keep"] = "delete"


class CronCreate(CronUpdate):
    assistant_id: str
    schedule: Annotated[str, Field(max_length=200)]


class CronCount(Body):
    assistant_id: str | None = None
    thread_id: UUID | None = None
    metadata: Metadata = {}
    enabled: bool | None = None


class CronSearch(CronCount, Sorted):
    sort_by: Literal[
        "cron_id",
        "assistant_id",
        "thread_id",
        "created_at",
        "updated_at",
        "next_run_date",
        "end_time",
    ] = "created_at"


# The Store


class ItemGet(Body):
    namespace: str = ""
    key: str
    refresh_ttl: bool | None = None


class ItemDelete(Body):
    namespace: list[str] = []
    key: str


class ItemPut(ItemDelete):
    value: dict[str, Any]
    index: Literal[False] | list[str] | None = None
    ttl: float | None = None


class ItemSearch(Paged):
    namespace_prefix: list[str] = []
    filter: dict[str, Any] | None = None
    query: str | None = None
    refresh_ttl: bool | None = None


class NamespaceList(Paged):
    prefix: list[str] = []
    suffix: list[str] = []
    max_depth: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    limit: Limit = 100
