"""Chunks on their way from a node to the store."""

import asyncio
import copy
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage
from temporalio import activity

from stepstore.errors import UnsendableError
from stepstore.graphs.catalog import RegisteredGraph
from stepstore.graphs.channels import Channel
from stepstore.graphs.records import Audience
from stepstore.graphs.values import Values
from stepstore.history_sink.values import Typed, typed_value
from stepstore.streams.records import PackedChunk
from stepstore.upstream import pregel

_BETWEEN_WRITES = 0.02
_WITH_ERRORS = ("tasks", "debug")

Append = Callable[[UUID, int, list[PackedChunk]], Awaitable[None]]
"""Stores an attempt's chunks in a stream, as its batch of that number."""


def pack_chunk(values: Values, graph: Any, version: str, chunk: pregel.Chunk) -> PackedChunk:
    ns, mode, data = chunk
    if mode in _WITH_ERRORS:
        data = _with_error(data, BaseException, values.dump_error)

    def pack(data: Any) -> PackedChunk:
        if version == "v2":  # That takes the interrupts out of the dict which it is given.
            data = pregel.as_part(graph, (ns, mode, copy.copy(data)))
        return list(ns), mode, values.dump(data, f"A chunk of the {mode} stream")

    try:
        return pack(data)
    except UnsendableError:
        if mode in ("custom", "updates", "values"):
            raise
        return pack(_without_objects(values, data))


def load_chunk(values: Values, mode: str, typed: Typed) -> Any:
    data = values.load(typed)
    return _with_error(data, tuple, values.load_error) if mode in _WITH_ERRORS else data


def is_interrupt(chunk: PackedChunk, version: str) -> bool:
    """Whether it tells of a question or a breakpoint. This needs none of the graph's classes."""
    _, mode, typed = chunk
    if mode not in ("updates", "values"):
        return False
    data = typed_value(typed)
    if version == "v2":
        if data.get("interrupts"):
            return True
        data = data["data"]
    return isinstance(data, dict) and pregel.INTERRUPT in data


def _with_error(data: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """A task's result holds its exception, which as a mere value would become its `repr`."""
    for envelope in ("data", "payload"):
        if envelope in data:
            return data | {envelope: _with_error(data[envelope], kind, convert)}
    return data | {"error": convert(data["error"])} if isinstance(data.get("error"), kind) else data


def _without_objects(values: Values, data: Any) -> Any:
    """LangGraph's own chunks describe a run, and may mention the clients in its config."""
    if values.can_dump(data):
        return data
    if isinstance(data, Mapping):
        return {key: _without_objects(values, item) for key, item in data.items()}
    if type(data) in (list, tuple):
        return type(data)(_without_objects(values, item) for item in data)
    return f"<{type(data).__name__}>"


def message_ids(values: Iterable[Any]) -> Iterator[str]:
    """Those that LangGraph would not stream, having seen them in a node's input."""
    for value in values:
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, BaseMessage) and each.id is not None:
                yield each.id


def held_message_ids(channels: Mapping[str, Channel]) -> Iterator[str]:
    return message_ids(each.get() for each in channels.values() if each.is_available())


class NodeChunks:
    """Takes the chunks of one attempt, from any thread."""

    def __init__(self, graph: RegisteredGraph, audience: Audience, append: Append) -> None:
        self._graph = graph
        self._audience = audience
        self._append = append
        self._attempt = activity.info().attempt
        self._loop = asyncio.get_running_loop()
        self._queued: deque[PackedChunk] = deque()
        self._wake = asyncio.Event()
        self._ended = asyncio.Event()
        self._refusal: UnsendableError | None = None
        self.message_ids: dict[str, None] = {}

    def put(self, chunk: pregel.Chunk) -> None:
        ns, mode, data = chunk
        if mode == "messages":
            self.message_ids[data[0].id] = None
            if self._attempt > 1:
                chunk = ns, mode, (data[0], {**data[1], "stepstore_attempt": self._attempt})
        version = self._audience.version if self._audience.stream else "v1"
        try:
            packed = pack_chunk(self._graph.values, self._graph.root.graph, version, chunk)
        except UnsendableError as error:
            self._refusal = error  # A callback handler would only log it.
            return
        self._queued.append(packed)
        if self._audience.stream and not self._wake.is_set():
            self._loop.call_soon_threadsafe(self._wake.set)

    def kept(self) -> list[PackedChunk]:
        """The chunks that go back with the result, as there is no stream to store them in."""
        return [] if self._audience.stream else list(self._queued)

    @asynccontextmanager
    async def flowing(self, node: str, config: Any) -> AsyncIterator[None]:
        """On leaving, every chunk is stored. So none can come after the node's update."""
        stream, writer = self._audience.stream, None
        if stream:
            if self._attempt > 1:
                task = config["configurable"]["checkpoint_ns"]
                retry = {"node": node, "task": task, "attempt": self._attempt}
                self.put((tuple(task.split("|")[:-1]), "retries", retry))
            writer = asyncio.create_task(self._write(stream))
        try:
            yield
            self._ended.set()
            self._wake.set()
            if writer:
                await writer
        finally:
            if writer:
                writer.cancel()
        if self._refusal:
            raise UnsendableError(f"The node {node!r} cannot stream. {self._refusal}")

    async def _write(self, stream: UUID) -> None:
        number = 0
        while self._queued or not self._ended.is_set():
            await self._wake.wait()
            self._wake.clear()
            if batch := [self._queued.popleft() for _ in range(len(self._queued))]:
                await self._append(stream, number := number + 1, batch)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._ended.wait(), _BETWEEN_WRITES)
            if self._queued:
                self._wake.set()
