"""Runs that exist: reading them, waiting for them, stopping and deleting them."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from uuid import UUID

import ormsgpack

from stepstore._util.concurrency import compute
from stepstore.api_rows import run_repository as repository
from stepstore.api_rows.records import ApiRun, Terms
from stepstore.errors import NotFoundError, RefusedError
from stepstore.graph_runs.records import RunRow
from stepstore.server import bodies, shapes
from stepstore.server.auth import Caller
from stepstore.server.backend import Backend
from stepstore.server.errors import ConflictError, not_found
from stepstore.server.json_values import dumps, error_of, stored_error
from stepstore.server.states import States
from stepstore.server.threads import Threads
from stepstore.sessions import hold_repository
from stepstore.values.plain import Typed, unpack_value
from stepstore.values.serializer import StrictSerializer

FIELDS = (
    *("run_id", "thread_id", "assistant_id", "created_at", "updated_at", "status", "metadata"),
    *("kwargs", "multitask_strategy", "cancel_reason"),
)
_POLL_SECONDS = 0.25


class RunControl:
    def __init__(self, backend: Backend, threads: Threads, states: States) -> None:
        self._backend = backend
        self._remote = backend.remote
        self._threads = threads
        self._states = states

    async def get(
        self, caller: Caller, thread: UUID, id: UUID, action: str = "read", /, **more: Any
    ) -> ApiRun:
        found = await self._threads.get(caller, thread, action, of_run=True, run_id=id, **more)
        if run := await self._backend.query(repository.get, found.row.session, id):
            return run
        raise not_found("Run", id)

    async def of_thread(self, caller: Caller, thread: UUID, wanted: bodies.RunList) -> list[ApiRun]:
        session = (await self._threads.get(caller, thread)).row.session
        page = wanted.status, wanted.limit, wanted.offset
        return await self._backend.query(repository.of_thread, session, *page)

    async def open_runs(self, terms: Terms, session: int | None) -> list[ApiRun]:
        return await self._backend.query(
            repository.open_runs, self._backend.namespace, terms, session
        )

    async def document_of(self, run: ApiRun) -> dict[str, Any]:
        return await self._backend.documents.load(run.thread, run.document)

    async def shown(
        self, runs: Sequence[ApiRun], select: Sequence[str] = ()
    ) -> list[Mapping[str, Any]]:
        shapes.check_select(select, FIELDS)
        inputs = await self._inputs(runs) if "kwargs" in (select or FIELDS) else {}
        found = []
        for run in runs:
            document = await self.document_of(run)
            given = self.for_dumps(run.graph, inputs[run.id]) if run.id in inputs else None
            more = {"input": None, "command": None}
            more["command" if document["has_command"] else "input"] = given
            found.append(shapes.selected(shown(run, document, more), select))
        return found

    def for_dumps(self, graph: str, typed: Typed) -> Any:
        served = self._backend.graphs.get(graph)
        serde = served.values.serde if served else StrictSerializer(())
        return self._backend.values.for_dumps(serde, typed)

    async def until_ended(self, session: int, id: UUID, row: RunRow | None = None) -> RunRow | None:
        """Its graph run's last row. None if it is gone, or was delayed and never got one."""
        while not (row := row or await self._remote.queue.get(id)):
            run = await self._backend.query(repository.get, session, id)
            if run is None or run.has_ended:
                return await self._remote.queue.get(id)
            await asyncio.sleep(_POLL_SECONDS)
        return await self._remote.until_ended(row)

    async def error_of(self, ended: RunRow | None) -> dict[str, str] | None:
        if ended is None or ended.status not in ("failed", "terminated"):
            return None
        if ended.output and (error := (await self._remote.answer(ended.output)).error):
            return stored_error(error)
        name, _, message = (ended.error or "Terminated: Its workflow was terminated.").partition(
            ": "
        )
        return error_of(name, message)

    async def result(self, caller: Caller | None, thread: UUID, ended: RunRow | None) -> bytes:
        """As JSON: its last values, or its error. One that has neither gives its thread's values."""
        if error := await self.error_of(ended):
            return dumps({"__error__": error})
        if ended and ended.output and (typed := (await self._remote.answer(ended.output)).value):
            graph = ended.graph
            return await compute(len(typed[1]), lambda: dumps(self.for_dumps(graph, typed)))
        found = await self._threads.find(thread, [])
        values = (await self._states.latest(caller, [found]))[0].values if found else b"null"
        return b"{}" if values == b"null" else values

    async def cancel(self, run: ApiRun, action: str) -> None:
        """From now on it writes nothing, though its nodes may take a moment to end."""
        backend, rolls_back = self._backend, action == "rollback"
        holds = await backend.query(hold_repository.holds, [run.session]) if rolls_back else []
        if holds:
            raise RefusedError(f"Thread {run.thread} is held, so no run of it can be rolled back.")
        if run.call:
            await backend.query(repository.drop_call, run.id, "interrupted")
        stop: Any = "rolled_back" if rolls_back else "cancelled"
        await self._remote.queue.stop(self._remote.client, run.id, stop)
        if run.call and rolls_back and "delete" not in run.chores:
            await backend.query(repository.delete, run.id)

    async def cancel_many(self, caller: Caller, wanted: bodies.CancelMany, action: str) -> None:
        more: dict[str, Any] = {"action": action, "metadata": {}}
        if wanted.thread_id:
            terms = await caller.allow("threads", "update", {"thread_id": wanted.thread_id} | more)
            if not (thread := await self._threads.find(wanted.thread_id, terms)):
                raise not_found("Thread", wanted.thread_id)
            runs = await self.open_runs([], thread.row.session)
        else:
            terms = await caller.allow("threads", "update", {"thread_id": None} | more)
            runs = await self.open_runs(terms, None)
        runs = [
            run
            for run in runs
            if wanted.status in (None, "all", run.status) and run.id in (wanted.run_ids or [run.id])
        ]
        if not runs:
            raise NotFoundError("No run that matches is pending or running.")
        for run in runs:
            await self.cancel(run, action)

    async def delete(self, run: ApiRun) -> None:
        """Its checkpoints stay, since later runs go on from those."""
        if run.status == "running":
            raise ConflictError(f"Run {run.id} is running. Cancel it first.")
        if await self._backend.query(hold_repository.holds, [run.session]):
            raise RefusedError(f"Thread {run.thread} is held. Release it first.")
        if not run.has_ended:
            await self.cancel(run, "interrupt")
        if "delete" in run.chores:
            await self._threads.delete(run.thread, run.session)
        await self._backend.query(repository.delete, run.id)

    async def _inputs(self, runs: Sequence[ApiRun]) -> dict[UUID, Typed]:
        backend = self._backend
        read = partial(backend.parts.reader.read_many, {r.input for r in runs if r.input}, False)
        blobs = await backend.database.with_retries(read)
        found = {run.id: unpack_value(blobs[run.input].content) for run in runs if run.input}
        for run in runs:
            if run.call:
                packed = await backend.documents.unseal(run.thread, run.call)
                found[run.id] = unpack_value(ormsgpack.unpackb(packed)[0])
        return found


def shown(run: ApiRun, document: Mapping[str, Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "run_id": run.id,
        "thread_id": run.thread,
        "assistant_id": run.assistant,
        "created_at": run.created_at,
        "updated_at": run.updated_at,
        "status": run.status,
        "metadata": document["metadata"],
        "kwargs": {**document["kwargs"], **kwargs},
        "multitask_strategy": document["multitask_strategy"],
        "cancel_reason": None,
    }
