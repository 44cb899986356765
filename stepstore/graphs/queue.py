"""Gives each thread one run at a time. The rows decide which, and Temporal executes it.

Any process may call `settle` at any time. Callers, readers, the worker that ends a run and the
reconciler all do, so a queue moves on even if some of them die.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from temporalio.client import Client

from stepstore._util.concurrency import concurrently
from stepstore._util.text import escape_id, name_digest
from stepstore.checkpoints import repository as checkpoints
from stepstore.checkpoints.records import RunStatuses
from stepstore.database import LONG, Connection, Database, UnitOfWork
from stepstore.errors import (
    ConfigurationError,
    ErasedError,
    NotFoundError,
    RefusedError,
    StepstoreError,
    ThreadBusyError,
)
from stepstore.graph_runs import private, repository
from stepstore.graph_runs.records import Ending, GraphRunStatus, IfBusy, NewRun, RunRow, Stop
from stepstore.graphs import run_workflows
from stepstore.graphs.run_workflows import OtherWorkflowError
from stepstore.graphs.takeover import old_workflow
from stepstore.graphs.takeover.old_workflow import OldWorkflow
from stepstore.graphs.takeover.repository import has_checkpoint_by
from stepstore.history_sink import repository as steps
from stepstore.history_sink.recorder import Recorder
from stepstore.sessions import hold_repository
from stepstore.sessions.registry import SessionRegistry
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.repository import lock_scope
from stepstore.storage_driver.scopes import Scopes
from stepstore.storage_driver.writer import BlobWriter
from stepstore.streams.repository import add_stream
from stepstore.values.plain import typed_value, unpack_value

logger = logging.getLogger("stepstore")

TIME_TO_STOP = timedelta(seconds=8)
"""A run that has been told to stop is ended by force after this long."""
_SWEEP = 200

AddMore = Callable[[UnitOfWork, int], None]
"""Is given the id of the session."""


class RunQueue:
    def __init__(
        self,
        database: Database,
        sessions: SessionRegistry,
        scopes: Scopes,
        reader: BlobReader,
        writer: BlobWriter,
        converters: Converters,
        recorder: Recorder,
    ) -> None:
        self._database = database
        self._sessions = sessions
        self._scopes = scopes
        self._reader = reader
        self._writer = writer
        self._converters = converters
        self._recorder = recorder

    async def submit(
        self,
        client: Client,
        thread: str,
        new: NewRun,
        input: bytes,
        request: bytes,
        *,
        if_busy: IfBusy,
        config: Mapping[str, Any],
        parent: str | None = None,
        add_more: AddMore | None = None,
    ) -> RunRow:
        """Make a run durable, or give the thread's earlier run of that name and input.

        `config` has its labels, and `parent` is the thread with which its own is erased.
        `add_more` adds to the same statement. If what it requires is gone, so is the run.
        """
        namespace = client.namespace
        for content in (input, request):
            self._writer.check_size(len(content))
        sealed = await private.seal(self._converters, namespace, thread, request)

        async def add() -> RunRow | None:
            now = datetime.now(UTC)
            await self._scopes.open(namespace, thread)  # This tells erase to look in Temporal.
            session = (
                await self._sessions.enter(namespace, thread, None, begun=now, at=now)
            ).session
            if if_busy == "rollback" and await hold_repository.holds(self._database, [session.id]):
                raise RefusedError(
                    f"Thread {escape_id(thread)} is held, so none of its runs can be rolled back. "
                    'Use if_busy="interrupt", or release it first.'
                )
            batch, work = self._writer.batch(), UnitOfWork()
            blob = await batch.add(session, input)
            repository.add(work, new, session.id, blob, sealed, if_busy)
            if new.streamed.has_chunks:
                add_stream(work, new.id, session.id, new.keep)
            if parent is not None:
                repository.add_parent(work, session.id, name_digest(namespace, parent))
            labels = self._recorder.label_keys.of_config(config)
            await self._recorder.add_labels(work, session, labels)
            if add_more:
                add_more(work, session.id)
            await batch.commit(work)
            if not work.is_true("is_wanted"):
                raise NotFoundError(f"Thread {escape_id(thread)}, or this run, was deleted.")
            if not work.is_true("allowed"):
                return await repository.find(self._database, namespace, thread, new.name)
            turn = work.is_true("has_turn")
            return RunRow.of(new, namespace, thread, session.id, blob, has_turn=turn)

        holder = None
        while True:
            if not (run := await self._database.with_retries(add)):
                # The run in the way may have lost its workflow, or may have ended just now.
                earlier, holder = holder, await self.settle(client, thread)
                if holder and earlier and holder.id == earlier.id:
                    raise _busy(thread, if_busy)
            elif run.id != new.id:
                break
            elif await self._begin(client, run, if_busy):
                return run
        if run.is_cleared:
            raise ErasedError(
                f"Run {new.name!r} has run already, and its thread was since deleted."
            )
        if not await self.is_same_call(run, new.graph, input):
            raise ConfigurationError(
                f"Thread {escape_id(thread)} has had a run with the run_id {new.name!r} and another "
                "input or graph. Give each run an id of its own, and reuse one only to retry."
            )
        return run

    async def is_same_call(self, run: RunRow, graph: str, input: bytes) -> bool:
        if run.graph != graph or run.input is None:
            return False
        stored = await self._database.with_retries(partial(self._reader.read, run.input))
        # Equal dicts may have their keys in another order.
        return stored == input or typed_value(unpack_value(stored)) == typed_value(
            unpack_value(input)
        )

    async def settle(self, client: Client, thread: str) -> RunRow | None:
        """Make sure that the thread's first run is under way. Returns that run."""
        first = partial(repository.first_in_queue, self._database, client.namespace, thread)
        while run := await self._database.with_retries(first):
            if run.has_turn or run.stop:
                if await self.check(client, run):
                    return run
            elif await repository.give_turn(self._database, run):
                await self._start(client, run)
        return None

    async def check(self, client: Client, run: RunRow) -> bool:
        """End an open run that nothing else will end, or start it. Returns whether it is open."""
        is_overdue = run.stopping_for is not None and run.stopping_for > TIME_TO_STOP
        if run.stop and (run.status == "queued" or is_overdue):
            await self.end(run, run.stop)
            await run_workflows.cancel(client, run, by_force=True)
        elif run.workflow_run and not await run_workflows.open_workflow(client, run):
            await self.end(run, run.stop or "terminated")
        else:
            # Whoever gave it its turn had a few seconds to start it.
            if run.has_turn and not run.workflow_run and await self._is_due(run):
                await self._start(client, run)
            return True
        return False

    async def stop(self, client: Client, run: UUID, stop: Stop = "cancelled") -> None:
        """Tell a run to stop. From now on it writes nothing, but its nodes may take a moment."""
        await self._database.with_retries(
            partial(repository.ask_to_stop, self._database, run, stop)
        )
        if (row := await self.get(run)) and not row.has_ended:
            await self._pass_on_stop(client, row)

    async def end(self, run: RunRow, status: GraphRunStatus) -> None:
        """End a run that has no output."""

        async def end(connection: Connection) -> None:
            await lock_scope(connection, run.session)
            # It may have been held since the rollback was asked for.
            undoes = status == "rolled_back" and not await hold_repository.holds(
                connection, [run.session]
            )
            ending = Ending("cancelled" if status == "rolled_back" and not undoes else status)
            if not await repository.end(connection, run.id, ending) or run.status == "queued":
                return
            if undoes:
                await checkpoints.undo_graph_run(connection, run.session, run.id)
                await steps.drop_messages(connection, run.session, run.id)
            if run.stop and not run.own_ns and (change := RunStatuses().change("cancelled")):
                await checkpoints.set_status(
                    connection, run.namespace, run.thread, None, change, None
                )

        database = self._database.with_timeout(LONG)
        await database.with_retries(partial(database.transact, end))
        if status == "rolled_back":
            self._recorder.forget()

    async def take_over(self, client: Client, workflow_id: str) -> None:
        """Go on with the run of that workflow, if it is an open one from release 0.2."""
        if (old := await OldWorkflow.find(client, workflow_id)) and old.is_open:
            await self._take_over(client, old)

    async def ended_before_upgrade(
        self, client: Client, thread: str, workflow_id: str
    ) -> OldWorkflow | None:
        """The thread's last run, if that ended under release 0.2 and the thread is still there."""
        old = await OldWorkflow.find(client, workflow_id)
        if old is None or old.is_open or old.memo["method"] != "run":
            return None
        # Its output is a whole state, which must not outlast the thread's deletion.
        is_kept = partial(has_checkpoint_by, self._database, client.namespace, thread)
        return (
            old
            if await self._database.with_retries(partial(is_kept, old.described.close_time))
            else None
        )

    async def get(self, run: UUID) -> RunRow | None:
        return await self._database.with_retries(partial(repository.get, self._database, run))

    async def sweep(self, client: Client, *, everything: bool = False) -> None:
        """Look at the open runs that are due, or at all of them."""
        database, threads = self._database, set[str]()

        async def look(run: RunRow) -> None:
            if run.has_turn and not run.workflow_run:
                await self._start(client, run)  # Taking it as due has leased it to this process.
            elif (run.has_turn or run.stop) and await self.check(client, run):
                return
            if run.thread not in threads:
                threads.add(run.thread)
                await self.settle(client, run.thread)

        async def contained(run: RunRow) -> None:
            try:
                await look(run)
            except StepstoreError as error:
                logger.warning("Run %s will be looked at again: %s", run.name, error)

        if everything:
            runs = await repository.open_runs(database, client.namespace)
        else:
            runs = await repository.take_due(database, client.namespace, _SWEEP)
        await concurrently(contained, runs, 4)
        await repository.delete_reads(database)

    async def _begin(self, client: Client, run: RunRow, if_busy: IfBusy) -> bool:
        """False if the run was withdrawn, since its thread turned out to have one already."""
        if run.has_turn:
            withdraw = partial(repository.withdraw, self._database, run.id)
            try:
                old = await self._start_unless_busy(client, run)
            except StepstoreError:
                # Its caller is told that it failed, so it must not start later.
                with suppress(StepstoreError):
                    await withdraw()
                raise
            if old:
                await self._database.with_retries(withdraw)
                await self._take_over(client, old)
            return old is None
        try:
            if if_busy in ("interrupt", "rollback"):
                for other in await repository.open_runs(self._database, run.namespace, run.session):
                    if other.stop:
                        await self._pass_on_stop(client, other)
            await self.settle(client, run.thread)
        except StepstoreError as error:
            logger.warning("Run %s is queued, and will be started later: %s", run.name, error)
        return True

    async def _pass_on_stop(self, client: Client, run: RunRow) -> None:
        if await self.check(client, run):
            await run_workflows.cancel(client, run, by_force=False)

    async def _start(self, client: Client, run: RunRow) -> None:
        if old := await self._start_unless_busy(client, run):
            give_back = partial(repository.give_turn_back, self._database, run.id)
            await self._database.with_retries(give_back)
            await self._take_over(client, old)

    async def _start_unless_busy(self, client: Client, run: RunRow) -> OldWorkflow | None:
        """Returns the workflow from release 0.2 that has the thread, and has no row yet."""
        while run.is_remote and not run.stop:
            try:
                started = await run_workflows.start(client, run)
            except OtherWorkflowError as other:
                if other.workflow_type != old_workflow.WORKFLOW_TYPE:
                    raise
                if old := await OldWorkflow.find(client, run.workflow_id):
                    if not await self.get(old.id):
                        return old
                    await self._adopt(old)  # Whoever added its row has not terminated it.
            else:
                note = partial(repository.note_workflow_run, self._database, run.id, started)
                await self._database.with_retries(note)
                break
        return None

    async def _take_over(self, client: Client, old: OldWorkflow) -> None:
        if await self._adopt(old) and (run := await self.get(old.id)):
            await (self.check(client, run) if run.stop else self._start(client, run))

    async def _adopt(self, old: OldWorkflow) -> bool:
        # It imports LangGraph, which a worker that only offloads does without.
        from stepstore.graphs.takeover.adoption import Adoption

        parts = self._database, self._sessions, self._reader, self._writer, self._converters
        return await Adoption(*parts).adopt(old)

    async def _is_due(self, run: RunRow) -> bool:
        return bool(await repository.take_due(self._database, run.namespace, 1, run.id))


def _busy(thread: str, if_busy: IfBusy) -> ThreadBusyError:
    if if_busy == "enqueue":
        return ThreadBusyError(
            f"Thread {escape_id(thread)} has {repository.LONGEST_QUEUE:,} runs in its queue, which "
            "is the limit. Try again when some have ended."
        )
    return ThreadBusyError(
        f"Thread {escape_id(thread)} has a run already. Follow it with join(config), stop it with "
        'cancel(config), or wait for it with if_busy="enqueue".'
    )
