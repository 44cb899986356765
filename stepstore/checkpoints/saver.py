"""`store.checkpointer()`: a LangGraph checkpointer for use outside workflows."""

import asyncio
import builtins
import secrets
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from temporalio import activity

from stepstore import upstream
from stepstore.checkpoints import trim
from stepstore.checkpoints.base import RecordSaver, next_version
from stepstore.checkpoints.copying import changes_of
from stepstore.checkpoints.deleting import DELETE_THREAD
from stepstore.checkpoints.outside import refuse_in_workflow, wait_from_thread
from stepstore.checkpoints.reader import Query, ThreadReader
from stepstore.checkpoints.records import Put, Saved, Writes, time_of
from stepstore.checkpoints.serde import AllowedTypes
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.database import LONG, Connection
from stepstore.errors import ConfigurationError, RefusedError
from stepstore.history_sink.places import Place, RunRef
from stepstore.history_sink.sink import Sink
from stepstore.storage_driver.handoff import seconds_left
from stepstore.storage_driver.scopes import exact_name
from stepstore.text import name_digest

T = TypeVar("T")

_MOST_IN_A_COMMIT = 64
_GroupKey = tuple[str, str, RunRef | None]
"""A namespace, a thread and the workflow run that writes to it."""


@dataclass
class _Group:
    """Changes that share a commit, and so its wait for the disk."""

    changes: list[Put | Writes] = field(default_factory=list)
    open: bool = True
    task: "asyncio.Task[None]" = field(init=False)


class Checkpointer(RecordSaver):
    def __init__(
        self,
        sink: Sink,
        namespace: Callable[[], str],
        loop: Callable[[], asyncio.AbstractEventLoop | None],
        graph: str | None,
        allowed_types: AllowedTypes,
    ) -> None:
        upstream.prepare_savers()
        super().__init__(allowed_types)
        self.blobs = sink.blobs
        self._places = sink.places
        self._reader = ThreadReader(sink.blobs)
        self._writer = ThreadWriter(sink)
        self._namespace = namespace
        self._loop = loop
        self._graph = graph
        self._groups: dict[_GroupKey, _Group] = {}

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return self._loop()

    async def place(self, thread: str, checkpoint_id: str | None) -> Place:
        """Where the work goes of a task that started from a checkpoint."""
        now = self._now()
        return await self._places.enter(
            self._namespace(),
            thread,
            self._calling_run(),
            begun=time_of(checkpoint_id) or now,
            at=now,
        )

    def get_next_version(self, current: str | None, channel: None) -> str:
        return next_version(current, secrets.token_hex(4))

    async def adelete_thread(self, thread_id: str) -> None:
        """Delete a thread's checkpoints and its steps' content. Timings and counts stay."""
        await self._trim([thread_id], DELETE_THREAD, keep=0)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy == "keep_latest":
            await self._trim(thread_ids, [trim.KEEP_LAST], keep=1)
        elif strategy in ("delete", "delete_all"):
            for thread_id in thread_ids:
                await self.adelete_thread(thread_id)
        else:
            raise ConfigurationError(f"Unknown strategy {strategy!r}. Use keep_latest or delete.")

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        runs = [name_digest(str(run_id)) for run_id in run_ids]
        rows = await self.blobs.database.fetch(
            "SELECT name, exact_name FROM stepstore._scope WHERE namespace = :namespace AND id IN "
            "(SELECT session FROM stepstore._checkpoint WHERE graph_run = ANY (:runs))",
            {"namespace": self._namespace(), "runs": runs},
        )
        await self._trim([exact_name(row) for row in rows], [trim.DROP_GRAPH_RUNS], runs=runs)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The copy has blobs of its own, so either thread can be erased without the other."""
        namespace = self._namespace()
        for address in await self._reader.addresses(namespace, str(source_thread_id)):
            for saved in await self._page(Query.at(address)):
                saved.address = replace(saved.address, thread=str(target_thread_id))
                now = self._now()
                write = partial(self._writer.write, namespace, changes_of(saved, now), begun=now)
                await self.blobs.persist(write)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._wait(self.aget_tuple(config))

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        found = self.alist(config, **options)

        async def take() -> CheckpointTuple | None:
            return await anext(found, None)

        while item := self._wait(take()):
            yield item

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        try:
            return self._wait(self.aput(config, checkpoint, metadata, new_versions))
        finally:
            upstream.updating_tasks.set(())  # `aput` cleared only its copy of this context.

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._wait(self.aput_writes(config, writes, task_id, task_path))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._wait(self.aget_delta_channel_history(config=config, channels=channels))

    def delete_thread(self, thread_id: str) -> None:
        self._wait(self.adelete_thread(thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        self._wait(self.aprune(thread_ids, strategy=strategy))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self._wait(self.adelete_for_runs(run_ids))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self._wait(self.acopy_thread(source_thread_id, target_thread_id))

    def _now(self) -> datetime:
        refuse_in_workflow()
        return datetime.now(UTC)

    def _kind_of(self, task_id: str) -> str:
        return "graph"

    def _graph_of(self, node: str, task: Any) -> str | None:
        return self._graph

    async def _page(self, query: Query) -> "builtins.list[Saved]":
        refuse_in_workflow()
        namespace = self._namespace()

        async def read() -> list[Saved]:
            found = await self._reader.page(namespace, query)
            if query.thread is not None:
                await self._places.note_load(namespace, query.thread, self._calling_run())
            return found

        return await self.blobs.persist(read, seconds_left())

    def _calling_run(self) -> RunRef | None:
        info = activity.info() if activity.in_activity() else None
        if info and info.workflow_id and info.namespace == self._namespace():
            return RunRef(info.workflow_id, str(info.workflow_run_id), info.workflow_type)
        return None

    async def _write(self, change: Put | Writes) -> None:
        key = self._namespace(), change.address.thread, self._calling_run()
        group = previous = self._groups.get(key)
        if group is None or not group.open or len(group.changes) == _MOST_IN_A_COMMIT:
            group = self._groups[key] = _Group()
            group.task = asyncio.create_task(self._commit(key, group, previous))
        group.changes.append(change)
        await asyncio.shield(group.task)

    async def _commit(self, key: _GroupKey, group: _Group, previous: _Group | None) -> None:
        try:
            if previous:
                await asyncio.wait([previous.task])
            # LangGraph issues a superstep's writes and its checkpoint a few loop turns apart.
            for _ in range(3):
                await asyncio.sleep(0)
            group.open = False
            namespace, _, run = key
            write = partial(self._writer.write, namespace, group.changes, run)
            await self.blobs.persist(write, seconds_left())
        finally:
            if self._groups.get(key) is group:
                del self._groups[key]

    async def _trim(self, threads: Sequence[str], statements: Sequence[str], **params: Any) -> None:
        async def trim_thread(thread: str, connection: Connection) -> None:
            for row in await connection.fetch(
                "SELECT id AS session FROM stepstore._scope WHERE digest = :digest FOR UPDATE",
                {"digest": name_digest(self._namespace(), str(thread))},
            ):
                if await connection.fetch(
                    "SELECT FROM stepstore._hold WHERE session = :session", row
                ):
                    raise RefusedError(f"Thread {thread!r} is held. Release it first.")
                for statement in statements:
                    await connection.fetch(statement, {**row, **params})

        for thread in threads:
            await self.blobs.database.transact(partial(trim_thread, thread), LONG)

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            refuse_in_workflow()
            return wait_from_thread(coroutine, self._loop())
        except ConfigurationError:
            coroutine.close()
            raise
