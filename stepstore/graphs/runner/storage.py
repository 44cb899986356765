"""What a worker's runs and nodes read and write."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar
from uuid import UUID, uuid4
from weakref import WeakKeyDictionary

from stepstore._util.concurrency import LARGE
from stepstore.checkpoints.attempt_fence import FencedAttempt
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Change, Put, Query, Saved
from stepstore.checkpoints.saver import Checkpointer
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.database import Database, UnitOfWork
from stepstore.errors import ClaimError
from stepstore.graph_runs import private, repository
from stepstore.graph_runs.payloads import TaskInput
from stepstore.graph_runs.records import AttemptFence
from stepstore.graphs.queue import RunQueue
from stepstore.graphs.runner.catalog import RegisteredGraph
from stepstore.graphs.runner.lists import RevivedLists
from stepstore.history_sink.copy_policy import CopyPolicy
from stepstore.sessions.labels import LabelKeys
from stepstore.sessions.records import RunContext, RunRef
from stepstore.sessions.registry import SessionRegistry
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.writer import BlobWriter
from stepstore.streams.reader import StreamReader
from stepstore.streams.records import PackedChunk
from stepstore.streams.writer import add_chunks
from stepstore.values.plain import Typed

T = TypeVar("T")

_PATIENCE = 365 * 86_400.0
"""A run waits out any outage. An error from the store would reach the graph as its own."""
_BETWEEN_LARGE_STATES = 0.002
_LARGE_COMMITS = 4


@dataclass(eq=False)
class GraphStorage:
    database: Database
    sessions: SessionRegistry
    bodies: Bodies
    reader: BlobReader
    writer: BlobWriter
    thread_reader: ThreadReader
    threads: ThreadWriter
    streams: StreamReader
    converters: Converters
    policy: CopyPolicy
    label_keys: LabelKeys
    queue: RunQueue
    new_checkpointer: Callable[..., Checkpointer]

    def __post_init__(self) -> None:
        self.lists = RevivedLists()
        self._large_state = asyncio.Lock()
        self._large_commits = asyncio.Semaphore(_LARGE_COMMITS)
        self._checkpointers: WeakKeyDictionary[RegisteredGraph, Checkpointer] = WeakKeyDictionary()

    async def patiently(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        return await self.database.with_retries(partial(work, *arguments), _PATIENCE)

    async def query(self, statement: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Call a function of a repository."""
        return await self.patiently(statement, self.database, *arguments)

    async def make_way(self, size: int) -> None:
        """Call it before LangGraph is given a state, which it takes in without yielding.

        A hundred large ones in a row would hold the event loop until workflow tasks time out.
        """
        if size > LARGE:
            async with self._large_state:
                await asyncio.sleep(_BETWEEN_LARGE_STATES)

    def turn_to_commit(self, changes: Sequence[Change]) -> AbstractAsyncContextManager[None]:
        """Only a few large commits are under way at once.

        Otherwise all would share the CPU, hold their rows in memory, and time out together.
        """
        values = (v for each in changes if isinstance(each, Put) for v in each.changed.values())
        is_large = sum(len(value[1]) for value in values if value) > LARGE
        return self._large_commits if is_large else nullcontext()

    def checkpointer(
        self, graph: RegisteredGraph, threadless: tuple[str, str] | None = None
    ) -> Checkpointer:
        """One that writes at once, for the graphs that a node calls."""
        if graph not in self._checkpointers:
            made = self.new_checkpointer(graph=graph.name, allowed_types=graph.types)
            made.registered_name, made.label_keys_only = graph.name, self.label_keys
            self._checkpointers[graph] = made
        saver = copy.copy(self._checkpointers[graph])
        saver.threadless = threadless
        return saver

    def fenced(self, run: RunRef, fence: AttemptFence) -> FencedAttempt:
        return FencedAttempt(self.database, run, fence)

    async def enter(self, namespace: str, thread: str, run: RunRef, begun: datetime) -> RunContext:
        return await self.sessions.enter(namespace, thread, run, begun=begun, at=datetime.now(UTC))

    async def read_thread(self, namespace: str, run: RunRef, query: Query) -> list[Saved]:
        async def read() -> list[Saved]:
            if query.thread is not None:
                await self.sessions.note_load(namespace, query.thread, run)
            return await self.thread_reader.page(namespace, query)

        found = await self.patiently(read)
        await self.make_way(sum(len(data) for each in found for _, data in each.values.values()))
        return found

    async def seal(self, namespace: str, thread: str, data: bytes) -> bytes:
        return await private.seal(self.converters, namespace, thread, data)

    async def unseal(self, namespace: str, thread: str, stored: bytes) -> bytes:
        return await private.unseal(self.converters, namespace, thread, stored)

    async def state_of(self, given: TaskInput) -> dict[str, Typed]:
        async def read(ids: Collection[UUID]) -> dict[UUID, bytes]:
            if given.store != (store := await self.bodies.store_id()):
                raise ClaimError(
                    f"The node's state is in the store {given.store}, but {self.database.label} "
                    f"is {store}. Check the database URL and the schema."
                )
            return await self.reader.contents(ids)

        state = await self.patiently(given.values, read)
        await self.make_way(sum(len(data) for _, data in state.values()))
        return state

    async def add_chunks(
        self,
        enter: Callable[[], Awaitable[RunContext]],
        fence: AttemptFence,
        chunks: Sequence[PackedChunk],
        has_question: bool,
    ) -> None:
        """An attempt's chunks. They are dropped if it has been cancelled or replaced."""
        if has_question:
            await self.query(repository.note_question, fence.run)
        batch_id = uuid4()

        async def add() -> None:
            work, batch, session = UnitOfWork(), self.writer.batch(), (await enter()).session
            repository.require_attempt(work, fence)
            await add_chunks(work, batch, session, fence.run, batch_id, list(chunks))
            await batch.commit(work)

        await self.patiently(add)
        self.streams.note_write(fence.run)
