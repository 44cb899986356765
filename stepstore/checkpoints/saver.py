"""`store.checkpointer()`: a LangGraph checkpointer for use outside workflows."""

import asyncio
import builtins
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, ParentCommand
from temporalio import activity

from stepstore._util.settings import require_list
from stepstore.checkpoints import deleting, keep_alive, statuses
from stepstore.checkpoints.attempt_fence import FencedAttempt, fenced_attempt
from stepstore.checkpoints.base import RecordSaver
from stepstore.checkpoints.call_records import CallRecords
from stepstore.checkpoints.commit_queue import CommitQueue, Destination, Pending
from stepstore.checkpoints.copying import ThreadCopier
from stepstore.checkpoints.graph_changes import check_resumable
from stepstore.checkpoints.invocation import Invocation
from stepstore.checkpoints.outside import refuse_in_workflow, running_loop, wait_from_thread
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Change, Query, Saved, StatusChange, time_of
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.database import Database
from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.history_sink.attempt import CallStore, current_attempt
from stepstore.sessions.records import RunContext, RunRef, StepKind
from stepstore.sessions.registry import SessionRegistry
from stepstore.storage_driver.handoff import seconds_left
from stepstore.upstream.langgraph import previous_in
from stepstore.upstream.observer import LoopView, observe_graphs
from stepstore.usage.ledger import Ledger
from stepstore.usage.meter import Caller, current_meter
from stepstore.values.serializer import AllowedTypes

T = TypeVar("T")
logger = logging.getLogger("stepstore")

_STATUS_SECONDS = 2.0


class Checkpointer(RecordSaver):
    """A LangGraph checkpointer. Get it from `store.checkpointer()`."""

    watches_tasks = True

    def __init__(
        self,
        database: Database,
        sessions: SessionRegistry,
        reader: ThreadReader,
        writer: ThreadWriter,
        calls: CallRecords,
        ledger: Ledger,
        namespace: Callable[[], str],
        loop: Callable[[], asyncio.AbstractEventLoop | None],
        graph: str | None,
        allowed_types: AllowedTypes,
    ) -> None:
        observe_graphs()
        super().__init__(allowed_types)
        self.calls: CallStore = calls
        self.clock: Callable[[], datetime] = partial(datetime.now, UTC)
        """Model calls use the clock of the steps, since times say which attempt made a call."""
        self._database = database
        self._sessions = sessions
        self._reader = reader
        self._writer = writer
        self._ledger = ledger
        self._namespace = namespace
        self._loop = loop
        self._graph = graph
        self._commits = CommitQueue(self._commit)
        self._open_loops: tuple[LoopView, ...] = ()
        """Each call of a graph has its own copy of the saver. These are that call and its parents."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return self._loop()

    async def run_context(self, thread: str, checkpoint_id: str | None) -> RunContext:
        """The session and run under which a task's `once` calls are recorded."""
        now = self._now()
        return await self._sessions.enter(
            self._namespace(),
            thread,
            self._calling_run(),
            begun=time_of(checkpoint_id) or now,
            at=now,
        )

    def on_loaded(self, loop: LoopView) -> Invocation:
        if fenced_attempt.get():  # A node under `store.graphs` is calling this graph.
            check_resumable(loop)
        self._open_loops = (*self._open_loops, loop)
        if (meter := current_meter.get()) and loop.checkpoint["channel_versions"]:
            meter.add_loaded(loop.state())
        return super().on_loaded(loop)

    def on_state_read(self, state: Any) -> None:
        if meter := current_meter.get():
            meter.add_input(state)

    async def checkpoints_stored(self) -> None:
        """Wait for the checkpoints that the calling task comes from, since its id depends on them."""
        for put in (loop.last_put for loop in self._open_loops):
            # A graph on another event loop is blocked by its own call, and so cannot be waited for.
            if put and not (asyncio.isfuture(put) and put.get_loop() is not running_loop()):
                await asyncio.shield(asyncio.wrap_future(put))

    @contextmanager
    def around_task(self, task: Any) -> Iterator[None]:
        """Count the model calls of one try at a LangGraph `task`."""
        configurable, loop = task.config["configurable"], self._loop() or running_loop()
        attempt = current_attempt.get()
        is_activity = attempt and attempt.node and attempt.node.task_id == task.id
        has_thread = self.threadless or "thread_id" in configurable
        if is_activity or task.name == START or loop is None or not has_thread:
            yield
            return
        group = self._namespace(), self.thread_of(task.config)[0], self._calling_run()

        def now() -> datetime:
            # A call counts for the step that ends next, and steps in an activity bear its clock.
            return min(self.clock(), attempt.now()) if attempt else self.clock()

        enter = partial(self._sessions.enter, *group, begun=now(), at=now())
        graph = self._graph_of_task(task)
        caller = Caller(group[0], graph, task.name, task.id, None, now, enter, group=group)
        caller.graph_run = fenced.fence.run if (fenced := self._fenced()) else None
        graph_ns = configurable.get("checkpoint_ns", "").rpartition("|")[0]
        caller.agent = self._author_of(graph_ns, task.config["metadata"]).agent
        given = [task.input, previous_in(task.config)]
        meter, failed = self._ledger.meter(caller, given, loop), True
        try:
            with meter.running(), self._watching(task, meter.prompts):
                yield
            failed = False
            meter.read_result([value for _, value in task.writes])
        except GraphBubbleUp as signal:
            failed = False
            if isinstance(signal, ParentCommand):
                meter.read_result(signal.args[0].update)
            raise
        finally:
            meter.end(failed=failed)

    async def adelete_thread(self, thread_id: str) -> None:
        """Delete a thread's checkpoints and its steps' content. Timings and counts stay."""
        await deleting.delete_thread(self._database, self._namespace(), str(thread_id))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        require_list(thread_ids, "thread_ids")
        if strategy == "keep_latest":
            for thread_id in thread_ids:
                await deleting.keep_latest(self._database, self._namespace(), str(thread_id))
        elif strategy in ("delete", "delete_all"):
            for thread_id in thread_ids:
                await self.adelete_thread(thread_id)
        else:
            raise ConfigurationError(f"Unknown strategy {strategy!r}. Use keep_latest or delete.")

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        require_list(run_ids, "run_ids")
        await deleting.delete_graph_runs(self._database, self._namespace(), run_ids)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The copy has blobs of its own, so either thread can be erased without the other."""
        namespace, source, target = self._namespace(), str(source_thread_id), str(target_thread_id)
        begun = self._now()
        await self._sessions.note_load(namespace, source, self._calling_run())
        copier = ThreadCopier(self._database, self._reader, self._writer, namespace)
        await copier.copy(source, target, begun)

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
        return self._wait(self.aput(config, checkpoint, metadata, new_versions))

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

    # These four write only the statuses that no checkpoint will: that of a resume which brings no
    # value, and that of an end by an error or a cancellation.

    async def aon_started(self, invocation: Invocation) -> None:
        await self._set_status(invocation, statuses.at_start(invocation))
        self._keep_alive(invocation)

    async def aon_ended(self, invocation: Invocation, error: BaseException | None) -> None:
        keep_alive.stop(invocation)
        await self._set_status(invocation, statuses.at_end(invocation, error))

    def on_started(self, invocation: Invocation) -> None:
        if change := statuses.at_start(invocation):
            self._wait(self._set_status(invocation, change))
        self._keep_alive(invocation)

    def on_ended(self, invocation: Invocation, error: BaseException | None) -> None:
        keep_alive.stop(invocation)
        if change := statuses.at_end(invocation, error):
            with suppress(ConfigurationError):  # An abandoned stream is closed on any thread.
                self._wait(self._set_status(invocation, change))

    def _keep_alive(self, invocation: Invocation) -> None:
        # Of a graph in an activity, Temporal tells whether it is still at work.
        if not self._calling_run() and (loop := self._loop() or running_loop()):
            keep_alive.start(invocation, self._database, self._namespace(), loop)

    async def _set_status(self, invocation: Invocation, change: StatusChange | None) -> None:
        if change is None:
            return
        where = self._namespace(), invocation.thread, self._calling_run()
        try:
            async with asyncio.timeout(_STATUS_SECONDS):
                write = partial(self._writer.set_status, *where, change)
                await self._database.with_retries(write, _STATUS_SECONDS)
        except (StepstoreError, TimeoutError) as error:
            logger.warning("A thread's status was not set to %s: %r", change.status, error)

    def _now(self) -> datetime:
        refuse_in_workflow()
        # The steps of a graph inside an activity must fall within that activity's own times.
        return attempt.now() if (attempt := current_attempt.get()) else self.clock()

    def _kind_of(self, task_id: str) -> StepKind:
        return "graph"

    def _graph_of(self, node: str, task: Any) -> str | None:
        return self._graph or self._root_graph_name

    async def _page(self, query: Query) -> "builtins.list[Saved]":
        refuse_in_workflow()
        namespace = self._namespace()

        async def read() -> list[Saved]:
            found = await self._reader.page(namespace, query)
            if query.thread is not None:
                await self._sessions.note_load(namespace, query.thread, self._calling_run())
            return found

        return await self._database.with_retries(read, seconds_left())

    def _fenced(self) -> FencedAttempt | None:
        fenced = fenced_attempt.get()
        return fenced if fenced and fenced.database is self._database else None

    def _calling_run(self) -> RunRef | None:
        info = activity.info() if activity.in_activity() else None
        if not (info and info.workflow_id and info.namespace == self._namespace()):
            return None
        # A node that runs beside its loop may outlive the activity in which that loop began.
        if fenced := self._fenced():
            return fenced.run
        return RunRef(info.workflow_id, str(info.workflow_run_id), info.workflow_type)

    def _destination(self, change: Change) -> Destination:
        fence = fenced.fence if (fenced := self._fenced()) else None
        return self._namespace(), change.address.thread, self._calling_run(), fence

    def _accept(self, pending: Pending) -> None:
        """Start on it now, so that the puts of quick supersteps can share a commit."""
        invocation, loop = pending.invocation, running_loop()
        if invocation and not invocation.lost_a_write and loop and loop is self._loop():
            self._commits.add(self._destination(pending.change), pending)

    async def _write(self, pending: Pending) -> None:
        await self._commits.write(self._destination(pending.change), pending)

    async def _commit(self, destination: Destination, changes: Sequence[Change]) -> None:
        namespace, _, run, attempt = destination
        write = partial(self._writer.write, namespace, changes, run, attempt=attempt)
        await self._database.with_retries(write, seconds_left())

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            refuse_in_workflow()
            return wait_from_thread(coroutine, self._loop())
        except ConfigurationError:
            coroutine.close()
            raise
