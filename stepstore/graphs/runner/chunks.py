"""Takes the chunks of loops and nodes, from any thread, and serializes them at once."""

import asyncio
import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.config import get_config

from stepstore.errors import UnsendableError
from stepstore.graph_runs.records import Streamed
from stepstore.graphs.config import only_address
from stepstore.graphs.runner.catalog import RegisteredGraph
from stepstore.graphs.runner.channels import Channel
from stepstore.graphs.stream_shape import WITH_ERRORS, with_error
from stepstore.graphs.values import Values
from stepstore.streams.records import PackedChunk
from stepstore.upstream import pregel
from stepstore.upstream.channels import INTERRUPT

_BEFORE_A_WRITE = 0.005
"""A node often ends right after a chunk, which then goes with its checkpoint."""
_BETWEEN_WRITES = 0.02


class Chunks:
    def __init__(self, graph: RegisteredGraph, streamed: Streamed, on_put: Callable[[], None]):
        """`on_put` is called on the current event loop."""
        self.modes = {graph.root.graph.stream_mode} if streamed.modes is None else {*streamed.modes}
        self.subgraphs = streamed.subgraphs
        self.message_ids: dict[str, None] = {}
        self.has_question = False
        self.refusal: UnsendableError | None = None
        self._graph = graph
        self._version = streamed.version
        self._on_put = on_put
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._queued: deque[PackedChunk] = deque()
        self._attempts: dict[str, int] = {}
        self._taken_at = 0.0

    def __len__(self) -> int:
        return len(self._queued)

    def keep_only(self, count: int) -> None:
        while len(self._queued) > count:
            self._queued.pop()

    def seconds_to_gather(self) -> float:
        """How long those that are queued wait for more, before they are stored by themselves."""
        return max(_BEFORE_A_WRITE, self._taken_at + _BETWEEN_WRITES - time.monotonic())

    def take(self) -> list[PackedChunk]:
        self._taken_at = time.monotonic() if self._queued else self._taken_at
        return [self._queued.popleft() for _ in range(len(self._queued))]

    def put(self, chunk: pregel.Chunk) -> None:
        ns, mode, data = chunk
        if mode == "messages":
            self.message_ids[data[0].id] = None
            if attempt := self._attempt_of(data[1].get("langgraph_checkpoint_ns", "")):
                data = data[0], {**data[1], "stepstore_attempt": attempt}
        elif mode in ("updates", "values") and isinstance(data, dict) and INTERRUPT in data:
            self.has_question = True
        try:
            self._queued.append(self._pack(ns, mode, data))
        except UnsendableError as error:
            self.refusal = self.refusal or error  # A callback handler would only log it.
        if threading.get_ident() == self._thread:
            self._on_put()
        else:
            with suppress(RuntimeError):  # A node's thread can outlive the loop.
                self._loop.call_soon_threadsafe(self._on_put)

    def note_retry(self, node: str, task_ns: str, attempt: int) -> None:
        """Tell readers that a task starts again, and mark its tokens from now on."""
        if self.modes:
            self._attempts[task_ns] = attempt
            retry = {"node": node, "task": task_ns, "attempt": attempt}
            self.put((tuple(task_ns.split("|")[:-1]), "retries", retry))

    def handlers(self) -> list[Any]:
        """The callbacks that LangGraph would add for these modes."""
        kinds = {"messages": pregel.StreamMessagesHandler, "tools": pregel.StreamToolCallHandler}
        wanted = (kind for mode, kind in kinds.items() if mode in self.modes)
        return [kind(self.put, self.subgraphs, parent_ns=()) for kind in wanted]

    def write_custom(self, data: Any) -> None:
        if "custom" in self.modes:
            ns = get_config()["configurable"]["checkpoint_ns"].split("|")[:-1]
            self.put((tuple(ns), "custom", data))

    def _attempt_of(self, task_ns: str) -> int | None:
        while self._attempts and task_ns and task_ns not in self._attempts:
            task_ns = task_ns.rpartition("|")[0]
        return self._attempts.get(task_ns)

    def _pack(self, ns: tuple[str, ...], mode: str, data: Any) -> PackedChunk:
        values = self._graph.values
        if mode in WITH_ERRORS:
            data = with_error(data, BaseException, values.dump_error)
        if mode == "checkpoints":
            data = _without_secrets(data)
        elif mode == "debug" and data["type"] == "checkpoint":
            data = data | {"payload": _without_secrets(data["payload"])}

        def pack(data: Any) -> PackedChunk:
            if self._version == "v2":  # That takes the interrupts out of the dict that it is given.
                data = pregel.as_part(self._graph.root.graph, (ns, mode, copy.copy(data)))
            return list(ns), mode, values.dump(data, f"A chunk of the {mode} stream")

        try:
            return pack(data)
        except UnsendableError:
            if mode in ("custom", "updates", "values"):
                raise
            return pack(_without_objects(values, data))


def _without_secrets(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint | {key: only_address(checkpoint[key]) for key in ("config", "parent_config")}


def _without_objects(values: Values, data: Any) -> Any:
    """LangGraph's own chunks describe a run, and may mention the clients in its state."""
    if values.can_dump(data):
        return data
    if isinstance(data, Mapping):
        return {key: _without_objects(values, item) for key, item in data.items()}
    if type(data) in (list, tuple):
        return type(data)(_without_objects(values, item) for item in data)
    return f"<{type(data).__name__}>"


def message_ids(values: Iterable[Any]) -> Iterator[str]:
    """The ids of the messages among a state's values. LangGraph does not stream those again."""
    for value in values:
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, BaseMessage) and each.id is not None:
                yield each.id


def message_ids_in_state(channels: Mapping[str, Channel]) -> Iterator[str]:
    return message_ids(each.get() for each in channels.values() if each.is_available())
