"""The worker's side of a graph's storage."""

import copy
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from uuid import UUID

from temporalio import activity

from stepstore._util.concurrency import in_thread
from stepstore._util.text import name_digest
from stepstore.checkpoints.records import Fence
from stepstore.checkpoints.saver import Checkpointer
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.database import Database
from stepstore.errors import ClaimError, ErasedError
from stepstore.graphs.catalog import RegisteredGraph
from stepstore.graphs.lists import RevivedLists
from stepstore.graphs.records import Audience, Flush, SharedValue
from stepstore.graphs.values import Values
from stepstore.history_sink.graph_payloads import TaskInput
from stepstore.history_sink.values import Typed, pack_value
from stepstore.sessions.records import RunContext, RunRef
from stepstore.sessions.registry import SessionRegistry
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.handoff import seconds_left
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.writer import BlobWriter
from stepstore.streams.records import Origin, PackedChunk
from stepstore.streams.writer import StreamWriter

_LARGEST_INLINE = 1024


class GraphStorage:
    def __init__(
        self,
        database: Database,
        sessions: SessionRegistry,
        bodies: Bodies,
        reader: BlobReader,
        writer: BlobWriter,
        threads: ThreadWriter,
        new_checkpointer: Callable[..., Checkpointer],
        max_payload_size: int,
    ) -> None:
        self.max_payload_size = max_payload_size
        self.lists = RevivedLists()
        self._database = database
        self._sessions = sessions
        self._bodies = bodies
        self._reader = reader
        self._writer = writer
        self._threads = threads
        self._streams = StreamWriter(database, writer)
        self._new_checkpointer = new_checkpointer
        self._checkpointers: dict[RegisteredGraph, Checkpointer] = {}

    def checkpointer(
        self,
        graph: RegisteredGraph,
        private: tuple[str, str] | None = None,
        fence: Fence | None = None,
    ) -> Checkpointer:
        """One for an activity, or with a `fence` for one operation of a workflow."""
        if graph not in self._checkpointers:
            made = self._new_checkpointer(graph=graph.name, allowed_types=graph.types)
            self._checkpointers[graph] = made
        saver = copy.copy(self._checkpointers[graph])
        saver.private, saver.fence = private, fence and replace(fence, writes_again=True)
        return saver

    async def state_of(self, given: TaskInput) -> dict[str, Typed]:
        async def read(ids: Collection[UUID]) -> dict[UUID, bytes]:
            if given.store != (store := await self._bodies.store_id()):
                raise ClaimError(
                    f"The node's state is in the store {given.store}, but {self._database.label} "
                    f"is {store}. Check the database URL and the schema."
                )
            return {key: blob.content for key, blob in (await self._reader.read_many(ids)).items()}

        return await self._database.with_retries(partial(given.values, read), seconds_left())

    async def store(
        self, flush: Flush, fence: Fence, thread: str, values: Values, audience: Audience
    ) -> tuple[str, list[bytes | None]] | None:
        """If any of the flush's values is large, gives the store's id and each value's blob."""
        if flush.changes:
            changes = await in_thread(lambda: [change() for change in flush.changes])
            await self._threads.write(activity.info().namespace, changes, fence.run, fence)
        blobs = await self._store_values(flush.values, thread, values)
        if audience.stream and flush.opens_stream:
            await self._streams.open(audience.stream, await self._enter(thread), audience.keep)
        if audience.stream and flush.chunks:
            await self._streams.add_new(audience.stream, await self._enter(thread), flush.chunks)
        return (await self._bodies.store_id(), blobs) if any(blobs) else None

    async def add_chunks(
        self, thread: str, stream: UUID, number: int, chunks: list[PackedChunk]
    ) -> None:
        info = activity.info()
        origin = Origin(
            name_digest(str(info.workflow_run_id), info.activity_id), info.attempt, number
        )

        async def add() -> None:
            await self._streams.add(stream, await self._enter(thread), origin, chunks)

        with suppress(ErasedError):
            await self._database.with_retries(add, seconds_left())

    async def _store_values(
        self, shared: list[SharedValue], thread: str, values: Values
    ) -> list[bytes | None]:
        """A value that its checkpoint holds is not serialized again."""
        batch = self._writer.batch()
        blobs: list[bytes | None] = []
        namespace, addresses = activity.info().namespace, {each.checkpoint for each in shared}
        documents = {at: at and await self._threads.document(namespace, at) for at in addresses}
        for each in shared:
            document = documents[each.checkpoint]
            version, stored = (document and document.channels.get(each.name)) or (None, None)
            if not (stored and version == each.version):
                stored = await in_thread(values.dump, each.value, f"The key {each.name!r}")
                if len(stored[1]) > _LARGEST_INLINE:
                    # Like a claim's blob it belongs to the workflow, which gc knows to be busy.
                    scope = (await self._enter(thread)).workflow
                    assert scope
                    stored = await batch.add(scope, pack_value(stored))
            blobs.append(stored.bytes if isinstance(stored, UUID) else None)
        await batch.commit()
        return blobs

    async def _enter(self, thread: str) -> RunContext:
        info = activity.info()
        run = RunRef(info.workflow_id or "", info.workflow_run_id or "", info.workflow_type)
        return await self._sessions.enter(
            info.namespace, thread, run, begun=info.scheduled_time, at=datetime.now(UTC)
        )
