"""A backend's way to runs and threads, whichever graph they are of."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import UUID, uuid4

from temporalio.client import Client, WorkflowFailureError, WorkflowHandle

from stepstore._util.temporal import Namespace
from stepstore.database import Database
from stepstore.errors import NoWorkerError, StepstoreError
from stepstore.graph_runs import private, repository
from stepstore.graph_runs.payloads import Answer, Request
from stepstore.graph_runs.records import NewRun, RunRow, Stop
from stepstore.graphs import run_workflows
from stepstore.graphs.call import Call
from stepstore.graphs.client.watcher import RunWatcher
from stepstore.graphs.queue import AddMore, RunQueue
from stepstore.graphs.takeover.old_workflow import OldWorkflow
from stepstore.graphs.workflow.contract import WORKFLOW_TYPE
from stepstore.sessions.remote_ids import CALL_WITHOUT_THREAD, remote_workflow_id
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.reader import BlobReader
from stepstore.values.plain import Typed

SECONDS_FOR_A_WORKER = 10.0
"""How long a read or an update of a thread waits for a worker to take it."""
_LONGEST_READ = timedelta(minutes=10)


def session_without_thread(run_id: str) -> str:
    return f"{CALL_WITHOUT_THREAD}{run_id}"


def _workflow_id(thread: str) -> str:
    return thread if thread.startswith(CALL_WITHOUT_THREAD) else remote_workflow_id(thread)


@dataclass(frozen=True)
class RemoteRuns:
    database: Database
    queue: RunQueue
    watcher: RunWatcher
    reader: BlobReader
    converters: Converters
    client: Client
    task_queue: str
    keep_chunks: timedelta

    async def submit(
        self,
        call: Call,
        parent: str | None = None,
        *,
        id: UUID | None = None,
        add_more: AddMore | None = None,
    ) -> RunRow:
        id = id or uuid4()
        name = call.name or str(id)
        thread = session_without_thread(name) if call.thread is None else call.thread
        new = NewRun(
            id,
            name,
            call.graph,
            call.method,
            own_ns=f"call:{id}" if call.thread is None else None,
            workflow_id=thread if call.thread is None else remote_workflow_id(thread),
            workflow_run=None,
            task_queue=self.task_queue,
            streamed=call.streamed,
            keep=self.keep_chunks,
        )
        submit = self.queue.submit(
            self.client,
            thread,
            new,
            call.input,
            call.request,
            if_busy=call.if_busy,
            config={**call.private.config, "context": call.private.context},
            parent=parent,
            add_more=add_more,
        )
        return await submit

    async def find(self, thread: str, name: str | None) -> RunRow | None:
        """The thread's run of that name, or else its latest."""
        find = partial(repository.find, self.database, self.client.namespace, thread, name)
        return await self.database.with_retries(find)

    async def first_in_queue(self, thread: str) -> RunRow | None:
        return await self.queue.settle(self.client, thread)

    async def with_takeover(
        self, thread: str, find: Callable[[], Awaitable[RunRow | None]]
    ) -> RunRow | None:
        """A run that release 0.2 left in flight has no row until it is taken over."""
        if run := await find():
            return run
        await self.queue.take_over(self.client, _workflow_id(thread))
        return await find()

    async def ended_before_upgrade(self, thread: str) -> OldWorkflow | None:
        return await self.queue.ended_before_upgrade(self.client, thread, _workflow_id(thread))

    async def until_ended(self, run: RunRow) -> RunRow | None:
        return await self.watcher.until_ended(self.client, run)

    async def answer(self, output: UUID) -> Answer:
        return Answer.unpack(await self.database.with_retries(partial(self.reader.read, output)))

    async def stop(self, run: RunRow, stop: Stop = "cancelled") -> RunRow | None:
        await self.queue.stop(self.client, run.id, stop)
        stopping = await self.queue.get(run.id)
        return stopping and await self.until_ended(stopping)

    async def require_worker(self, run: RunRow) -> None:
        """Give up on an update that has its thread, and that no worker takes."""
        while True:
            await asyncio.sleep(SECONDS_FOR_A_WORKER)
            row = await self.queue.get(run.id)
            if row and row.has_turn and row.workflow_run and row.status == "queued":
                handle = self.client.get_workflow_handle(
                    row.workflow_id, run_id=str(row.workflow_run)
                )
                if not await self._is_taken(handle):
                    await self.queue.stop(self.client, run.id)
                    raise self._no_worker()

    async def read(
        self, graph: str, method: str, thread: str, arguments: Typed, request: bytes | None
    ) -> Answer:
        """`request` is the part of the config that Temporal must not see."""
        self.database.check_loop()
        id = uuid4()
        if request:
            sealed = await private.seal(self.converters, self.client.namespace, thread, request)
            add = partial(repository.add_read, self.database, id, sealed, _LONGEST_READ)
            await self.database.with_retries(add)
        try:
            with run_workflows.as_own_errors("read the thread"):
                handle = await self.client.start_workflow(
                    WORKFLOW_TYPE,
                    Request(graph, method, arguments, id.bytes if request else None).pack(),
                    id=f"{remote_workflow_id(thread)}/read/{id}",
                    task_queue=self.task_queue,
                    execution_timeout=_LONGEST_READ,
                )
                return Answer.unpack(await self._result(handle))
        except WorkflowFailureError as failure:
            raise StepstoreError(f"The thread could not be read: {failure.cause}") from failure
        finally:
            if request:
                await self.database.with_retries(
                    partial(repository.delete_reads, self.database, id)
                )

    async def _result(self, handle: WorkflowHandle[Any, Any]) -> Any:
        result = asyncio.ensure_future(handle.result())
        try:
            done, _ = await asyncio.wait([result], timeout=SECONDS_FOR_A_WORKER)
            if not (done or await self._is_taken(handle)):
                await handle.terminate(reason="No worker took it.")
                raise self._no_worker()
            return await result
        finally:
            result.cancel()

    async def _is_taken(self, handle: WorkflowHandle[Any, Any]) -> bool:
        temporal = Namespace(self.client.service_client, self.client.namespace)
        described = await temporal.describe_run(
            handle.id, handle.run_id or handle.result_run_id or ""
        )
        if described is None:
            return True
        info = described.workflow_execution_info
        # Until a worker takes it, a workflow has only its start and its first task.
        return info.history_length > 2 or described.pending_workflow_task.HasField("started_time")

    def _no_worker(self) -> NoWorkerError:
        return NoWorkerError(
            f"No worker on the task queue {self.task_queue!r} has answered in "
            f"{SECONDS_FOR_A_WORKER:.0f} seconds. Start one with store.graphs. To read a thread "
            "without a worker, use store.history, or compile the graph with store.checkpointer()."
        )
