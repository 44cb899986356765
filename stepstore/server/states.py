"""Reads threads' states straight from Postgres, with the graphs that this process has imported."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import UUID

from cachetools import LRUCache
from langgraph.types import StateSnapshot

from stepstore._util.concurrency import chunks
from stepstore.api_rows.records import ThreadRow
from stepstore.checkpoints.records import Address, ref_of
from stepstore.errors import NotFoundError, StepstoreError, UnavailableError
from stepstore.graphs.client.remote import RemoteGraph
from stepstore.graphs.runner.catalog import RegisteredGraph
from stepstore.server import bodies, shapes
from stepstore.server.assistants import Assistant, Assistants
from stepstore.server.auth import Caller
from stepstore.server.backend import Backend
from stepstore.server.errors import ConflictError, InvalidError, answer_to, not_found
from stepstore.server.graphs import FOR_FACTORY
from stepstore.server.json_values import dumps
from stepstore.server.run_config import config_for
from stepstore.server.snapshots import Snapshots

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

    async def get(self, caller: Caller, thread: Thread, wanted: bodies.StateRead) -> Any:
        config = _address(thread, wanted.place)
        if thread.row.head is None and not wanted.place.checkpoint_id:
            return shapes.empty_state(config if wanted.checkpoint else None)
        assistant = await self._assistant_of(caller, thread)
        async with self._reading(caller, assistant, thread) as snapshots:
            snapshot = await snapshots.state(config, subgraphs=wanted.subgraphs)
        if not snapshot.metadata and wanted.place.checkpoint_id:
            raise not_found("Checkpoint", wanted.place.checkpoint_id)
        return shapes.state(snapshot) if snapshot.metadata else shapes.empty_state(config)

    async def history(self, caller: Caller, thread: Thread, wanted: bodies.History) -> list[Any]:
        if thread.row.head is None:
            return []
        before: Any = (
            wanted.before and wanted.before.checkpoint_id and _address(thread, wanted.before)
        )
        states, assistant = [], await self._assistant_of(caller, thread)
        async with self._reading(caller, assistant, thread) as snapshots:
            async for snapshot in snapshots.history(
                _address(thread, wanted.place), wanted.metadata, before or None, wanted.limit
            ):
                states.append(shapes.state(snapshot))
                await asyncio.sleep(0)  # Others' tokens need not wait for a long history.
        return states

    async def update(self, caller: Caller, thread: Thread, body: bodies.StateUpdate) -> Any:
        """A worker does it, in the thread's turn."""
        backend, assistant = self._backend, await self._assistant_of(caller, thread)
        if thread.row.delayed_runs:
            raise ConflictError(f"Thread {thread.row.id} has a delayed run. Cancel that first.")
        config, _ = config_for(assistant, caller.user, thread=thread.row.id)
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

    async def latest(self, caller: Caller | None, threads: Sequence[Thread]) -> list[Latest]:
        """In a few queries for any number of threads, and none for those that are unchanged."""
        found: dict[UUID, Latest] = {}
        by_assistant: dict[object, list[Thread]] = defaultdict(list)
        for thread in threads:
            if thread.row.head:
                key = self._graph_name(thread), thread.row.assistant, _named_assistant(thread)
                by_assistant[key].append(thread)
        groups = list(by_assistant.values())
        while groups:
            try:
                await self._read_latest(caller, group := groups.pop(), found)
            except UnavailableError:
                raise
            except Exception as error:  # One thread that cannot be read must not hide the others.
                if len(group) > 1:
                    groups += [[each] for each in group if each.row.id not in found]
                else:
                    problem = "The values of thread %s cannot be read: %s"
                    is_ours = answer_to(error)[0] >= 500
                    logger.warning(problem, group[0].row.id, error, exc_info=is_ours)
        return [found.get(thread.row.id) or Latest() for thread in threads]

    async def _read_latest(
        self, caller: Caller | None, threads: list[Thread], found: dict[UUID, Latest]
    ) -> None:
        backend, assistant = self._backend, await self._assistant_of(caller, threads[0])
        for thread in threads:
            if known := self._latest.get(_version_of(thread, assistant)):
                found[thread.row.id] = known
        if not (threads := [each for each in threads if each.row.id not in found]):
            return
        async with self._reading(caller, assistant, threads[0]) as snapshots:
            for some in chunks(threads, _THREADS_AT_ONCE):
                heads = [Address(str(each.row.id), "", each.row.head or "") for each in some]
                refs = [ref_of(backend.namespace, head) for head in heads]
                read = partial(backend.parts.thread_reader.each, refs)
                snapshots.use(await backend.database.with_retries(read))
                for thread in some:
                    snapshot = await snapshots.state(_address(thread, bodies.Checkpoint()))
                    latest = found[thread.row.id] = _latest_of(snapshot)
                    if len(latest.values) + len(latest.interrupts) < _CACHE_BYTES / 4:
                        self._latest[_version_of(thread, assistant)] = latest

    @asynccontextmanager
    async def _reading(
        self, caller: Caller | None, assistant: Assistant, thread: Thread
    ) -> AsyncIterator[Snapshots]:
        config, _ = config_for(assistant, caller.user if caller else None, thread=thread.row.id)
        async with self.opened(assistant, config, "threads.read") as registered:
            yield Snapshots(self._backend, registered)

    def _graph_name(self, thread: Thread) -> str | None:
        """State routes name no graph. It is that of the last run, or else the one in the metadata."""
        names = list(self._backend.graphs)
        named = thread.metadata.get("graph_id")
        return thread.row.graph or (named if named in names else None if names[1:] else names[0])

    async def _assistant_of(self, caller: Caller | None, thread: Thread) -> Assistant:
        if not (name := self._graph_name(thread)):
            raise InvalidError(
                f"Thread {thread.row.id} has no graph yet. Run one on it, or set its metadata's "
                "graph_id."
            )
        if name not in self._backend.graphs:
            raise NotFoundError(f"This app no longer has the thread's graph {name!r}.")
        # A factory may make another graph for each assistant.
        if not isinstance(self._backend.graphs[name], RegisteredGraph):
            last = await self._last_assistant(caller, thread)
            if last and last.graph_id == name:
                return last
        return await self._assistants.find(self._assistants.id_of(name), [])

    async def _last_assistant(self, caller: Caller | None, thread: Thread) -> Assistant | None:
        try:
            if thread.row.assistant:
                return await self._assistants.find(thread.row.assistant, [])
            # A copy has no runs. Callers write metadata, so it proves no right to an assistant.
            if caller and (named := _named_assistant(thread)):
                return await self._assistants.to_run(caller, named)
        except Exception as error:
            if answer_to(error)[0] >= 500:
                raise
        return None


def _named_assistant(thread: Thread) -> str | None:
    named = thread.metadata.get("assistant_id")
    return named if isinstance(named, str) else None


def _address(thread: Thread, place: bodies.Checkpoint) -> Any:
    return {"configurable": {"thread_id": str(thread.row.id), **place.configurable}}


def _version_of(thread: Thread, assistant: Assistant) -> object:
    row = thread.row
    return row.session, row.head, row.last_write, assistant.assistant_id, assistant.version


def _latest_of(snapshot: StateSnapshot) -> Latest:
    asked = {task.id: task.interrupts for task in snapshot.tasks if task.interrupts}
    return Latest(dumps(snapshot.values), dumps(asked))
