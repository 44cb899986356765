"""What `store.graphs` puts in Temporal's history. Every later release must read these forms.

Each is `bytes`, which any payload converter carries: MAGIC, then msgpack `[version, kind, fields]`.
A reader ignores fields that it does not know.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self
from uuid import UUID

import ormsgpack

from stepstore.errors import StepstoreError
from stepstore.sessions.records import StepStatus
from stepstore.upstream.channels import TO_NODE
from stepstore.values.plain import Typed, as_update, typed_value, unpack_value, update_of

MAGIC = b"stepstore-graph\0"
_VERSION = 1

ReadBlobs = Callable[[Collection[UUID]], Awaitable[Mapping[UUID, bytes]]]


@dataclass(slots=True)
class GraphPayload:
    kind: ClassVar[str]

    def pack(self) -> bytes:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        present = {name: value for name, value in given.items() if value is not None}
        return MAGIC + ormsgpack.packb([_VERSION, self.kind, present])

    @classmethod
    def read(cls, data: object) -> Self | None:
        """None for anything but a payload of this class."""
        if not (isinstance(data, bytes) and data.startswith(MAGIC)):
            return None
        version, kind, given = ormsgpack.unpackb(memoryview(data)[len(MAGIC) :])
        if version != _VERSION or kind not in _KINDS:
            raise StepstoreError(
                f"A graph's payload has the unknown format {kind} {version}. Upgrade stepstore."
            )
        found: Any = _KINDS[kind]
        known = {name: given[name] for name in given.keys() & found.__dataclass_fields__.keys()}
        return found(**known) if issubclass(found, cls) else None

    @classmethod
    def unpack(cls, data: object) -> Self:
        if (payload := cls.read(data)) is None:
            raise StepstoreError(f"This is not the {cls.kind} of a graph under store.graphs.")
        return payload

    async def readable(self, read_blobs: ReadBlobs) -> Any:
        """As plain data, for Temporal's UI."""
        raise NotImplementedError


@dataclass(slots=True)
class TaskInput(GraphPayload):
    """The argument of a node's activity."""

    kind = "input"

    graph: str
    key: list[str]
    """The way to the node, through the subgraphs and entrypoints around it."""
    node: str
    role: str
    """`node`, or `routers` for the edges of what ran elsewhere. Release 0.2 also had `task`."""
    step: int
    task_id: str
    checkpoint_ns: str
    checkpoint_id: str
    path: str | None = None
    thread: bytes | None = None
    run: bytes | None = None
    """The id of its graph run. Release 0.2 had none."""
    plan: int | None = None
    key_in_plan: str | None = None
    store: str | None = None
    channels: dict[str, Typed | bytes] = field(default_factory=dict)
    """Each value, or the id of its blob in `store`."""
    reads: list[str] | str | None = None
    """The channels that make the node's input, unless it has an `argument`."""
    argument: Typed | None = None
    setting: Typed | None = None
    """Resume values and the rest of what LangGraph gives a task, but not the call's config."""

    @property
    def blobs(self) -> dict[str, UUID]:
        return {k: UUID(bytes=v) for k, v in self.channels.items() if isinstance(v, bytes)}

    async def values(self, read_blobs: ReadBlobs) -> dict[str, Typed]:
        blobs = self.blobs
        contents = await read_blobs(set(blobs.values())) if blobs else {}
        return {
            name: unpack_value(contents[blobs[name]]) if isinstance(value, bytes) else value
            for name, value in self.channels.items()
        }

    async def received(self, read_blobs: ReadBlobs) -> Any:
        """What the node was called with, as plain data."""
        if self.argument and self.role == "task":
            args, kwargs = typed_value(self.argument)
            return args[0] if len(args) == 1 and not kwargs else {"args": args, "kwargs": kwargs}
        if self.argument or self.reads is None:
            return self.argument and typed_value(self.argument)
        values = await self.values(read_blobs)
        if isinstance(self.reads, str):
            return typed_value(values[self.reads])
        return {name: typed_value(values[name]) for name in self.reads if name in values}

    async def readable(self, read_blobs: ReadBlobs) -> Any:
        setting = typed_value(self.setting) if self.setting else {}
        return {
            "graph": self.graph,
            "node": self.node,
            "step": self.step,
            "input": await self.received(read_blobs),
            **{name: setting[name] for name in ("config", "context", "resume") if name in setting},
        }


@dataclass(slots=True)
class TaskResult(GraphPayload):
    """What a node's activity returns, or gives as the detail of its failure."""

    kind = "result"

    writes: list[tuple[str, Typed]] = field(default_factory=list)
    interrupts: Typed | None = None
    parent_command: Typed | None = None
    error: Typed | None = None
    mutated: dict[str, Typed] | None = None
    """The channels whose values the node changed in place."""
    effects: dict[str, Any] | None = None
    """What else it did to the loop, such as taking the resume value."""

    def outcome(self) -> tuple[StepStatus, Any, bool]:
        """Its status and update, and whether the update is all that a reader could want."""
        if self.interrupts:
            return "interrupted", None, False
        if self.parent_command:
            update = typed_value(self.parent_command).get("update")
            is_pairs = isinstance(update, list) and all(
                isinstance(pair, list) and len(pair) == 2 for pair in update
            )
            return "completed", as_update(update) if is_pairs else update, False
        return "completed", update_of(self.writes), True

    async def readable(self, read_blobs: ReadBlobs) -> Any:
        if self.error:
            return _readable_error(self.error)
        if self.interrupts:
            return {"interrupts": typed_value(self.interrupts)}
        goto = [name.removeprefix(TO_NODE) for name, _ in self.writes if name.startswith(TO_NODE)]
        return {"update": self.outcome()[1], "goto": goto}


@dataclass(slots=True)
class Request(GraphPayload):
    """The argument of the workflow behind `store.remote`."""

    kind = "request"

    graph: str
    method: str
    arguments: Typed | None = None
    """Those of a read. Release 0.2 had them for every method."""
    run: bytes | None = None
    """The id of the graph run or, for a read, of the row with its config."""

    async def readable(self, read_blobs: ReadBlobs) -> Any:
        arguments = typed_value(self.arguments) if self.arguments else {}
        return {"graph": self.graph, "method": self.method, **arguments}


@dataclass(slots=True)
class Plan(GraphPayload):
    """What the local activity tells a workflow to do next. A replay only follows these."""

    kind = "plan"

    run: bytes
    number: int = 0
    state: bytes | None = None
    """Where the run's loops stand, for a reset or a restore to go back to."""
    start: list[tuple[str, str, int]] | None = None
    """Each new activity's key, type and way of cancellation."""
    drop: list[str] | None = None
    """The keys of the activities to cancel."""
    wait: float | None = None
    """The most seconds to wait for an activity before asking again."""
    chunks: list[Any] | None = None
    position: int | None = None
    """Where the stream goes on after `chunks`."""
    only_follows: bool | None = None
    """The run is that of an earlier call with the same run id."""
    is_stopping: bool | None = None
    status: str | None = None
    """Set once the run has ended."""
    failure: tuple[str, str] | None = None
    """The type and message of its error."""
    answer: bytes | None = None
    """Its output or its error, for a workflow of the user's."""

    async def readable(self, read_blobs: ReadBlobs) -> Any:
        if self.answer:
            return await Answer.unpack(self.answer).readable(read_blobs)
        return {"start": [name for _, name, _ in self.start or ()], "status": self.status}


@dataclass(slots=True)
class Answer(GraphPayload):
    """What a run or a read returned or raised."""

    kind = "answer"

    value: Typed | None = None
    error: Typed | None = None

    async def readable(self, read_blobs: ReadBlobs) -> Any:
        return _readable_error(self.error) if self.error else self.value and typed_value(self.value)


def _readable_error(error: Typed) -> Any:
    described = typed_value(error)
    return {"error": described["name"], "message": described["message"]}


_KINDS = {each.kind: each for each in (TaskInput, TaskResult, Request, Plan, Answer)}
