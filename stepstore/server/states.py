"""Reads threads' states straight from Postgres, with the graphs that this process has imported."""

import asyncio
import copy
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self
from uuid import UUID

from cachetools import LRUCache
from langgraph.types import StateSnapshot

from stepstore._util.concurrency import chunks
from stepstore.api_rows.records import ThreadRow
from stepstore.checkpoints.base import RecordSaver
from stepstore.checkpoints.records import Address, Query, Saved, ref_of
from stepstore.errors import NotFoundError, StepstoreError, UnavailableError
from stepstore.graphs.client.remote import RemoteGraph
from stepstore.graphs.runner.catalog import Graph, RegisteredGraph
from stepstore.server import bodies, shapes
from stepstore.server.assistants import Assistant, Assistants
from stepstore.server.backend import Backend
from stepstore.server.errors import ConflictError, InvalidError, not_found
from stepstore.server.graphs import FOR_FACTORY
from stepstore.server.json_values import dumps
from stepstore.server.run_config import config_for
from stepstore.server.users import User
from stepstore.values.plain import Typed
from stepstore.values.serializer import StrictSerializer

logger = logging.getLogger("stepstore")

_CACHE_BYTES = 64 * 1024 * 1024
_THREADS_AT_ONCE = 100


@dataclass(frozen=True, slots=True)
class Thread:
    row: ThreadRow
    metadata: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Latest:
    """What a thread shows of its newest state, as JSON."""

    values: bytes = b"null"
    interrupts: bytes = b"{}"


class States:
    def __init__(self, backend: Backend, assistants: Assistants) -> None:
        self._backend = backend
        self._assistants = assistants
        self._latest: LRUCache[object, Latest] = backend.database.cached(
            LRUCache(_CACHE_BYTES, lambda each: len(each.values) + len(each.interrupts) + 500)
        )

    @asynccontextmanager
    async def opened(
        self, assistant: Assistant, config: dict[str, Any], access: str
    ) -> AsyncIterator[RegisteredGraph]:
        """An assistant's graph, which a factory makes for this `access`."""
        if not (served := self._backend.graphs.get(assistant.graph_id)):
            raise NotFoundError(f"This app no longer has the graph {assistant.graph_id!r}.")
        configurable = config["configurable"] | {FOR_FACTORY: (access, None)}
        async with served.opened(config | {"configurable": configurable}) as graph:
            yield graph

    async def get(self, user: User | None, thread: Thread, wanted: bodies.StateRead) -> Any:
        config = _address(thread, wanted.place)
        if thread.row.head is None and not wanted.place.checkpoint_id:
            return shapes.empty_state(config if wanted.checkpoint else None)
        async with self._reading(user, thread) as graph:
            snapshot = await graph.aget_state(config, subgraphs=wanted.subgraphs)
        if not snapshot.metadata and wanted.place.checkpoint_id:
            raise not_found("Checkpoint", wanted.place.checkpoint_id)
        return shapes.state(snapshot) if snapshot.metadata else shapes.empty_state(config)

    async def history(self, user: User | None, thread: Thread, wanted: bodies.History) -> list[Any]:
        if thread.row.head is None:
            return []
        before: Any = (
            wanted.before and wanted.before.checkpoint_id and _address(thread, wanted.before)
        )
        states = []
        async with self._reading(user, thread) as graph:
            async for snapshot in graph.aget_state_history(
                _address(thread, wanted.place),
                filter=wanted.metadata,
                before=before or None,
                limit=wanted.limit,
            ):
                states.append(shapes.state(snapshot))
                await asyncio.sleep(0)  # Others' tokens need not wait for a long history.
        return states

    async def update(self, user: User | None, thread: Thread, body: bodies.StateUpdate) -> Any:
        """A worker does it, in the thread's turn."""
        backend, assistant = self._backend, await self._assistant_of(thread)
        if thread.row.delayed_runs:
            raise ConflictError(f"Thread {thread.row.id} has a delayed run. Cancel that first.")
        config, _ = config_for(assistant, user, thread=thread.row.id)
        config["configurable"] |= {**body.place.configurable, FOR_FACTORY: ("threads.update", None)}
        types = backend.app.allowed_types
        remote = RemoteGraph(assistant.graph_id, backend.remote, backend.parts.streams, types)
        given: Any = config
        try:
            updated = await remote.aupdate_state(given, body.values, body.as_node)
        except StepstoreError:
            raise
        except Exception as error:  # The graph's own, or LangGraph's for such a node or value.
            raise InvalidError(f"{type(error).__name__}: {error}") from None
        return shapes.updated(updated)

    async def latest(self, user: User | None, threads: Sequence[Thread]) -> list[Latest]:
        """In a few queries for any number of threads, and none for those that are unchanged."""
        found: dict[UUID, Latest] = {}
        by_assistant: dict[object, list[Thread]] = defaultdict(list)
        for thread in threads:
            if known := self._latest.get(_version_of(thread)):
                found[thread.row.id] = known
            elif thread.row.head:
                key = self._graph_name(thread), thread.row.assistant
                by_assistant[key].append(thread)
        for group in by_assistant.values():
            try:
                await self._read_latest(user, group, found)
            except UnavailableError:
                raise
            except Exception:  # One graph that is gone or broken must not hide all other threads.
                logger.exception("The values of thread %s cannot be read.", group[0].row.id)
        return [found.get(thread.row.id) or Latest() for thread in threads]

    async def _read_latest(
        self, user: User | None, threads: list[Thread], found: dict[UUID, Latest]
    ) -> None:
        backend = self._backend
        async with self._reading(user, threads[0]) as graph:
            saver: Any = graph.checkpointer
            for some in chunks(threads, _THREADS_AT_ONCE):
                heads = [Address(str(each.row.id), "", each.row.head or "") for each in some]
                refs = [ref_of(backend.namespace, head) for head in heads]
                read = partial(backend.parts.thread_reader.each, refs)
                loaded = await backend.database.with_retries(read)
                saver.newest = {saved.address.thread: saved for saved in loaded}
                for thread in some:
                    snapshot = await graph.aget_state(_address(thread, bodies.Checkpoint()))
                    latest = found[thread.row.id] = _latest_of(snapshot)
                    if len(latest.values) + len(latest.interrupts) < _CACHE_BYTES / 4:
                        self._latest[_version_of(thread)] = latest

    @asynccontextmanager
    async def _reading(self, user: User | None, thread: Thread) -> AsyncIterator[Graph]:
        assistant = await self._assistant_of(thread)
        config, _ = config_for(assistant, user, thread=thread.row.id)
        async with self.opened(assistant, config, "threads.read") as registered:
            graph = copy.copy(registered.root.graph)
            graph.checkpointer = _Saver(self._backend, registered.values.serde)
            yield graph

    def _graph_name(self, thread: Thread) -> str | None:
        """State routes name no graph. It is that of the last run, or else the one in the metadata."""
        names = list(self._backend.graphs)
        named = thread.metadata.get("graph_id")
        return thread.row.graph or (named if named in names else None if names[1:] else names[0])

    async def _assistant_of(self, thread: Thread) -> Assistant:
        if not (name := self._graph_name(thread)):
            raise InvalidError(
                f"Thread {thread.row.id} has no graph yet. Run one on it, or set its metadata's "
                "graph_id."
            )
        if name not in self._backend.graphs:
            raise NotFoundError(f"This app no longer has the thread's graph {name!r}.")
        # A factory may make another graph for each assistant.
        if thread.row.assistant and not isinstance(self._backend.graphs[name], RegisteredGraph):
            try:
                if (last := await self._assistants.find(thread.row.assistant, [])).graph_id == name:
                    return last
            except NotFoundError:
                pass
        return await self._assistants.find(self._assistants.id_of(name), [])


class _Serializer(StrictSerializer):
    def __init__(self, load: Callable[[Typed], Any]) -> None:
        self._load = load

    def loads_typed(self, data: Typed) -> Any:
        return self._load(data)


class _Saver(RecordSaver):
    """It only reads. Looking at a thread is no use of it, and so does not keep it from `prune`."""

    def __init__(self, backend: Backend, serde: StrictSerializer) -> None:
        super().__init__(())
        self.serde = _Serializer(partial(backend.values.revive, serde))
        self.newest: Mapping[str, Saved] = {}
        """By thread, the checkpoints that have been read already."""
        self._backend = backend

    def for_graph(self, graph: Any) -> Self:
        """Its serializer knows all the graph's types already."""
        self._served = graph
        return self

    async def _page(self, query: Query) -> list[Saved]:
        if not (query.ns or query.id) and (saved := self.newest.get(query.thread or "")):
            return [saved]
        backend = self._backend
        read = partial(backend.parts.thread_reader.page, backend.namespace, query)
        return await backend.database.with_retries(read)

    def _now(self) -> datetime:
        return datetime.now(UTC)


def _address(thread: Thread, place: bodies.Checkpoint) -> Any:
    return {"configurable": {"thread_id": str(thread.row.id), **place.configurable}}


def _version_of(thread: Thread) -> object:
    row = thread.row
    return row.session, row.graph, row.head, row.last_write


def _latest_of(snapshot: StateSnapshot) -> Latest:
    asked = {task.id: task.interrupts for task in snapshot.tasks if task.interrupts}
    return Latest(dumps(snapshot.values), dumps(asked))
