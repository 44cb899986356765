"""All that one worker has for its graphs: their activities, and the loops of their runs."""

import asyncio
import contextvars
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any
from uuid import UUID

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from stepstore._util.concurrency import in_thread
from stepstore.errors import StepstoreError, UnavailableError
from stepstore.graph_runs import repository
from stepstore.graph_runs.payloads import Answer, Plan, Request, TaskInput
from stepstore.graph_runs.records import RunRow
from stepstore.graphs.call import PrivatePart
from stepstore.graphs.config import config_of_thread, thread_of
from stepstore.graphs.runner import state
from stepstore.graphs.runner.activities import run_node
from stepstore.graphs.runner.attempts import AttemptWatcher
from stepstore.graphs.runner.catalog import Served
from stepstore.graphs.runner.dispatch import NO_SUCH_NODE
from stepstore.graphs.runner.live_runs import LiveRuns
from stepstore.graphs.runner.planner import RUN_ACTIVITY, WAIT_ACTIVITY, Planner, graph_named
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.runner.whole_run import run_whole
from stepstore.graphs.values import Values
from stepstore.graphs.workflow.contract import Advance, Read, Stop, requests
from stepstore.values.serializer import StrictSerializer

logger = logging.getLogger("stepstore")

_POLL_SECONDS = 0.2
_SETTLE_SECONDS = 5.0
_LAST_SECONDS = 2.0
_ENVELOPE = 1024


class GraphHost:
    def __init__(self, graphs: Mapping[str, Served], storage: GraphStorage) -> None:
        self.graphs = graphs
        self.names = {RUN_ACTIVITY, WAIT_ACTIVITY}
        """Those of the activities that heartbeat."""
        self.names.update(name for graph in graphs.values() for name in graph.activity_names)
        self.activities = [self._local_activity(), *map(self._activity, sorted(self.names))]
        self._storage = storage
        self._attempts = AttemptWatcher(storage.database)
        self._live_runs = LiveRuns()
        self._planner = Planner(graphs, storage, self._live_runs, self._start_next)
        self._background: set[asyncio.Task[None]] = set()
        self._worker: tuple[asyncio.AbstractEventLoop, Client] | None = None

    @asynccontextmanager
    async def serving(self, client: Client) -> AsyncIterator[None]:
        self._worker = asyncio.get_running_loop(), client
        try:
            yield
        finally:
            self._worker = None
            await self._live_runs.close()
            await self._attempts.close()
            if self._background:
                _, late = await asyncio.wait(self._background, timeout=_LAST_SECONDS)
                for task in late:
                    task.cancel()

    # Workflows call these three, from their own threads. Under a Replayer there is no worker.

    def new_values(self, graph: str) -> Values:
        served = self.graphs.get(graph) if isinstance(graph, str) else None
        return served.new_values() if served else Values(StrictSerializer(()))

    def workflow_left(self, runs: Collection[UUID]) -> None:
        if runs:
            self._from_thread(self._live_runs.release, runs)

    def stream_dropped(self, run: UUID, workflow: workflow.Info) -> None:
        async def cancel() -> None:
            row = await self._storage.queue.get(run)
            # A replay drops it again, perhaps after a reset has given the run to another workflow.
            if row and not row.has_ended and row.workflow_run == UUID(workflow.run_id):
                await self._planner.stop(Stop(run, have_ended=True))

        self._from_thread(lambda: self._in_background(cancel()))

    def _from_thread(self, callback: Callable[..., None], *arguments: Any) -> None:
        if self._worker:
            with suppress(RuntimeError):  # The loop has closed.
                self._worker[0].call_soon_threadsafe(
                    callback, *arguments, context=contextvars.Context()
                )

    def _start_next(self, ended: RunRow) -> None:
        async def settle(client: Client) -> None:
            await self._storage.queue.settle(client, ended.thread)

        if self._worker and not ended.own_ns:
            self._in_background(settle(self._worker[1]))

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        async def contained() -> None:
            try:
                await work
            except StepstoreError as error:
                logger.warning("A thread's queue is left for the reconciler: %s", error)

        self._background.add(
            task := asyncio.create_task(contained(), context=contextvars.Context())
        )
        task.add_done_callback(self._background.discard)

    def _local_activity(self) -> Callable[..., Any]:
        @activity.defn(name=requests.name)
        async def perform(number: int) -> bytes:
            request = requests.request(number)
            if isinstance(request, Advance):
                return (await self._planner.advance(request)).pack()
            if isinstance(request, Stop):
                return (await self._planner.stop(request)).pack()
            return await self._read(request)

        return perform

    def _activity(self, name: str) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def perform(data: bytes) -> bytes | None:
            if given := TaskInput.read(data):
                return await run_node(self.graphs, self._storage, self._attempts, given)
            request = Request.unpack(data)
            id = UUID(bytes=request.run)
            if name == WAIT_ACTIVITY:
                await self._wait(id, request.method)
            elif served := self.graphs.get(request.graph):
                row, outcome = await run_whole(self._storage, self._attempts, served, id)
                if outcome:
                    self._start_next(row)
                if outcome and row.is_remote and not outcome.error:
                    return Plan(id.bytes, status=outcome.status).pack()
            else:
                raise ApplicationError(
                    f"This worker has no graph {request.graph!r}", type=NO_SUCH_NODE
                )
            return None

        return perform

    async def _wait(self, id: UUID, until: str) -> None:
        """For a workflow of the user's, until its run has its `turn` or until that run's `end`."""
        queue, settle_at = self._storage.queue, time.monotonic() + _SETTLE_SECONDS
        while (row := await queue.get(id)) and not (row.has_ended or activity.is_worker_shutdown()):
            if until == "turn" and (row.has_turn or row.stop):
                return
            if time.monotonic() > settle_at:
                settle_at = time.monotonic() + _SETTLE_SECONDS
                await queue.settle(activity.client(), row.thread)
            await asyncio.sleep(_POLL_SECONDS)

    async def _read(self, request: Read) -> bytes:
        values = self.new_values(request.graph)
        try:
            served = graph_named(self.graphs, request.graph)
            given = request.arguments
            arguments = dict(given if isinstance(given, Mapping) else served.values.load(given))
            config = config_of_thread(arguments.pop("config"))
            if request.private:
                config = await self._whole_config(served, request.private, config)
            async with served.opened(config) as graph:
                found = await state.read(self._storage, graph, request.method, config, arguments)
                packed = Answer(
                    await in_thread(graph.values.dump, found, "The thread's state")
                ).pack()
            self._storage.writer.check_size(len(packed) + _ENVELOPE)
        except UnavailableError:
            raise
        except Exception as error:
            return Answer(error=values.dump_error(error)).pack()
        return packed

    async def _whole_config(self, served: Served, id: UUID, address: Any) -> Any:
        if not (stored := await self._storage.query(repository.request_of_read, id)):
            raise StepstoreError("The caller of this read has stopped waiting for it.")
        data = await self._storage.unseal(
            activity.info().namespace, str(thread_of(address)), stored
        )
        return PrivatePart.unpack(served.values, data).config
