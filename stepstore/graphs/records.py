"""What the workflow's side of a graph hands to the worker's side."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from uuid import UUID

from stepstore.checkpoints.records import Address, Put, Version, Writes
from stepstore.history_sink.values import Typed
from stepstore.streams.writer import NumberedChunk


@dataclass(frozen=True, slots=True)
class Audience:
    """What the caller of a graph wants streamed."""

    modes: tuple[str, ...] = ()
    subgraphs: bool = False
    stream: UUID | None = None
    """Where chunks are stored. Without one, an activity returns them with its result."""
    version: str = "v1"
    keep: timedelta = timedelta()


@dataclass(eq=False, slots=True)
class SharedValue:
    """A channel's value, as a superstep's activities get it."""

    name: str
    value: Any
    version: Version | None
    checkpoint: Address | None
    """The checkpoint that holds the value, if it has this version of the channel."""
    blob: bytes | None = None
    """Where it is stored, if it is large."""
    typed: Typed | None = None


@dataclass(slots=True)
class Flush:
    """All that one local activity stores. Nothing in it is serialized until that runs."""

    changes: list[Callable[[], Put | Writes]] = field(default_factory=list)
    values: list[SharedValue] = field(default_factory=list)
    chunks: list[NumberedChunk] = field(default_factory=list)
    opens_stream: bool = False

    def __bool__(self) -> bool:
        return bool(self.changes or self.values or self.chunks or self.opens_stream)
