"""Creates runs, at once or after a delay. The queue of `store.remote` gives each its turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID, uuid4

import ormsgpack

from stepstore.api_rows import run_repository as repository
from stepstore.api_rows import thread_repository
from stepstore.api_rows.records import ApiRun, Chore, NewApiRun
from stepstore.database import UnitOfWork
from stepstore.errors import NotFoundError, RefusedError, ThreadBusyError
from stepstore.graph_runs.records import RunRow, Streamed
from stepstore.graph_runs.repository import LONGEST_QUEUE
from stepstore.graphs.call import Call, PrivatePart, make_call
from stepstore.graphs.runner.catalog import RegisteredGraph
from stepstore.server import bodies, modes, run_config
from stepstore.server.assistants import Assistant, Assistants
from stepstore.server.auth import Caller
from stepstore.server.backend import Backend
from stepstore.server.errors import answer_to, not_found
from stepstore.server.graphs import FOR_FACTORY, context_for
from stepstore.server.reading import checked
from stepstore.server.run_control import RunControl
from stepstore.server.states import States, Thread
from stepstore.server.threads import Threads, taken
from stepstore.server.users import User
from stepstore.server.webhooks import Webhooks
from stepstore.upstream import keys

_HANDLERS_MAY_CHANGE = ("input", "config", "context")


@dataclass(frozen=True, slots=True)
class Order:
    """A run that has been allowed."""

    id: UUID
    assistant: Assistant
    body: bodies.RunCreate
    user: User | None
    headers: Mapping[str, str]
    """Those that go into its `configurable`."""
    has_readers: bool = True
    """False if its caller only waits for its end, so that no chunks need be stored."""


@dataclass(frozen=True, slots=True)
class Created:
    run: ApiRun
    document: dict[str, Any]
    row: RunRow | None
    """None while it is delayed."""


class Runs:
    def __init__(
        self,
        backend: Backend,
        assistants: Assistants,
        threads: Threads,
        states: States,
        control: RunControl,
        webhooks: Webhooks,
    ) -> None:
        self._backend = backend
        self._assistants = assistants
        self._threads = threads
        self._states = states
        self._control = control
        self._webhooks = webhooks

    async def create(
        self,
        caller: Caller,
        thread_id: UUID | None,
        body: bodies.RunCreate,
        headers: Mapping[str, str],
        *,
        has_readers: bool = True,
    ) -> Created:
        assistant, id = await self._assistants.to_run(caller, body.assistant_id), uuid4()
        body, thread = await self.allow(caller, id, thread_id, assistant, body)
        if thread is None:
            if thread_id and body.if_not_exists == "reject":
                raise not_found("Thread", thread_id)
            thread = await self._new_thread(caller, thread_id, assistant, body)
        passed = run_config.from_headers(
            self._backend.app.config.http.configurable_headers, headers
        )
        return await self.submit(
            thread, Order(id, assistant, body, caller.user, passed, has_readers)
        )

    async def allow(
        self,
        caller: Caller,
        id: UUID | None,
        thread_id: UUID | None,
        assistant: Assistant,
        body: bodies.RunCreate,
    ) -> tuple[bodies.RunCreate, Thread | None]:
        """The request as the app's handler has left it, and its thread if the caller has that."""
        if body.webhook:
            self._webhooks.check(body.webhook)
        terms = []
        if caller.auth:
            value = _for_handler(id, thread_id, assistant, body)
            terms = await caller.allow("threads", "create_run", value)
            changed = {key: value["kwargs"].get(key) for key in _HANDLERS_MAY_CHANGE}
            changed["metadata"] = value.get("metadata")
            body = checked(bodies.RunCreate, body.model_dump(exclude_unset=True) | changed)
        if thread_id is None:
            return body, None
        # A handler that only stamps the owner must not open every thread to everyone.
        terms = terms or await caller.allow("threads", "read", {"thread_id": thread_id})
        thread = await self._threads.reach(caller, thread_id, terms)
        return body, None if thread and thread.row.is_temporary else thread

    async def metadata_of_new_thread(
        self, caller: Caller, id: UUID | None, body: bodies.RunCreate, *, is_temporary: bool
    ) -> dict[str, Any]:
        """Whoever may make a run without a thread may have the temporary one that it needs."""
        value: Any = {"thread_id": id, "metadata": dict(body.metadata), "if_exists": "raise"}
        try:
            await caller.allow("threads", "create", value)
        except Exception as error:
            if not is_temporary or answer_to(error)[0] != 403:
                raise
        return dict(value.get("metadata") or {})

    async def submit(self, thread: Thread, order: Order) -> Created:
        backend, body, session = self._backend, order.body, thread.row.session
        stamps = stamps_of(order.assistant)
        metadata = order.assistant.metadata | thread.metadata | body.metadata | stamps
        call = await self._call(thread, order, metadata)
        await self._make_way(thread, body)
        if not stamps.items() <= thread.metadata.items():
            await self._threads.merge_metadata(thread, stamps)
        document = _document(thread, order, metadata)
        chores: list[Chore] = ["start"] if body.after_seconds else []
        chores += ["webhook"] if body.webhook else []
        chores += ["delete"] if thread.row.is_temporary else []
        stored = await backend.documents.dump(thread.row.id, document)
        new = NewApiRun(order.id, order.assistant.assistant_id, call.graph, chores, stored)

        def add_row(work: UnitOfWork, session: int) -> None:
            thread_repository.require(work, session)
            repository.add(work, session, new)

        if body.after_seconds:
            row = None
            await self._delay(thread, new, call, timedelta(seconds=body.after_seconds))
        else:
            row = await self._enqueue(call, order.id, add_row)
        now = datetime.now(UTC)
        place = order.id, thread.row.id, session, new.assistant, now, now, call.graph
        return Created(ApiRun(*place, "pending", None, chores, 0, stored, None), document, row)

    async def start_delayed(self, run: ApiRun) -> None:
        backend = self._backend
        if run.call is None:
            return
        input, request, if_busy, recorded, subgraphs = ormsgpack.unpackb(
            await backend.documents.unseal(run.thread, run.call)
        )
        private = PrivatePart.unpack(backend.graphs[run.graph].values, request)
        streamed = Streamed(recorded, True, subgraphs)
        call = Call(
            run.graph,
            "run",
            str(run.thread),
            str(run.id),
            if_busy,
            streamed,
            private,
            input,
            request,
        )
        try:
            await self._enqueue(
                call, run.id, lambda work, _: repository.require_delayed(work, run.id)
            )
        except (ThreadBusyError, RefusedError, NotFoundError):
            await backend.query(repository.drop_call, run.id, "error")
        else:
            await backend.query(repository.drop_call, run.id, None)

    async def _enqueue(self, call: Call, id: UUID, add_more: Any) -> RunRow:
        try:
            return await self._backend.remote.submit(call, id=id, add_more=add_more)
        except ThreadBusyError:
            raise _busy(call.thread, call.if_busy) from None

    async def _delay(self, thread: Thread, new: NewApiRun, call: Call, delay: timedelta) -> None:
        backend, streamed = self._backend, call.streamed
        packed = ormsgpack.packb(
            [call.input, call.request, call.if_busy, streamed.modes, streamed.subgraphs]
        )
        backend.parts.writer.check_size(len(packed))
        work = UnitOfWork()
        thread_repository.require(work, thread.row.session)
        sealed = await backend.documents.seal(thread.row.id, packed)
        repository.add(work, thread.row.session, new, sealed, delay)
        await backend.database.with_retries(partial(work.commit, backend.database))
        if not work.is_true("allowed"):
            raise not_found("Thread", thread.row.id)

    async def _make_way(self, thread: Thread, body: bodies.RunCreate) -> None:
        """Apply the run's strategy to the thread's delayed runs, of which the queue knows nothing."""
        row, strategy = thread.row, body.multitask_strategy
        if strategy == "reject" and (
            row.delayed_runs or (body.after_seconds and row.status == "busy")
        ):
            raise _busy(row.id, strategy)
        if strategy in ("interrupt", "rollback") and row.delayed_runs:
            for run in await self._control.open_runs([], row.session):
                if run.call:
                    await self._control.cancel(run, strategy)
        elif body.after_seconds and row.delayed_runs >= LONGEST_QUEUE:
            raise _busy(row.id, "enqueue")

    async def _new_thread(
        self, caller: Caller, given_id: UUID | None, assistant: Assistant, body: bodies.RunCreate
    ) -> Thread:
        id = given_id or uuid4()
        is_temporary = not given_id and body.on_completion == "delete"
        metadata = await self.metadata_of_new_thread(caller, id, body, is_temporary=is_temporary)
        metadata |= stamps_of(assistant)
        if given_id:
            await self._threads.refuse_if_foreign(caller, id)
        if await self._threads.add(id, metadata, caller.user, is_temporary=is_temporary):
            thread = await self._threads.find(id, [])
        else:  # It is another user's, or the caller's own request has just made it.
            _, thread = await self.allow(caller, None, id, assistant, body)
        if thread is None:
            raise taken(id)
        return thread

    async def _call(self, thread: Thread, order: Order, metadata: dict[str, Any]) -> Call:
        body, assistant = order.body, order.assistant
        given = body.config.model_dump(exclude_unset=True)
        config, context = run_config.config_for(
            assistant,
            order.user,
            thread=thread.row.id,
            run=order.id,
            config=given,
            context=body.context,
            metadata=metadata,
            headers=order.headers,
        )
        place = body.place
        place.checkpoint_id = place.checkpoint_id or body.config.configurable.get("checkpoint_id")
        # Some clients name the newest checkpoint with each message. That is no fork.
        if place.checkpoint_ns or place.checkpoint_id not in (None, thread.row.head):
            config["configurable"] |= place.configurable
        if body.strict_resume:
            config["configurable"][keys.STRICT_RESUME] = True
        served = self._backend.graphs[assistant.graph_id]
        if not isinstance(served, RegisteredGraph):
            config["configurable"][FOR_FACTORY] = "threads.create_run", context
        schema = None
        if context or isinstance(served, RegisteredGraph):
            async with self._states.opened(assistant, config, "assistants.read") as graph:
                schema = graph.root.graph.context_schema
        recorded, subgraphs = modes.to_record(body.stream_mode, body.stream_subgraphs)
        options = {
            "context": context_for(schema, context),
            "if_busy": body.multitask_strategy,
            "interrupt_before": body.interrupt_before,
            "interrupt_after": body.interrupt_after,
            "stream_mode": recorded if order.has_readers else [],
            "subgraphs": subgraphs,
            "invokes": True,  # So `values` and `updates` have only the keys of its output schema.
        }
        input = run_config.command_of(body.command) if body.command else body.input
        return make_call(served.values, served.name, "run", input, config, options)


def stamps_of(assistant: Assistant) -> dict[str, str]:
    """Front ends list their threads by these, and leave it to the server to set them."""
    return {"graph_id": assistant.graph_id, "assistant_id": str(assistant.assistant_id)}


def _for_handler(
    id: UUID | None, thread: UUID | None, assistant: Assistant, body: bodies.RunCreate
) -> dict[str, Any]:
    config = body.config.model_dump(exclude_unset=True) | {
        "configurable": dict(body.config.configurable)
    }
    kwargs = body.model_dump(include={"command", "stream_mode", "webhook"})
    return {
        "assistant_id": assistant.assistant_id,
        "thread_id": thread,
        "run_id": id,
        "status": "pending",
        "metadata": dict(body.metadata),
        "prevent_insert_if_inflight": body.multitask_strategy == "reject",
        "multitask_strategy": body.multitask_strategy,
        "if_not_exists": body.if_not_exists,
        "after_seconds": body.after_seconds,
        "kwargs": kwargs | {"input": body.input, "config": config, "context": dict(body.context)},
    }


def _document(thread: Thread, order: Order, metadata: dict[str, Any]) -> dict[str, Any]:
    """What outlasts the run. Its config and context may hold secrets, and so are left out."""
    body = order.body
    kept = {"stream_mode", "interrupt_before", "interrupt_after", "webhook", "durability"}
    ids = {"thread_id": thread.row.id, "run_id": order.id, **stamps_of(order.assistant)}
    config = body.config.model_dump(include={"tags", "recursion_limit"}, exclude_unset=True)
    return {
        "metadata": metadata,
        "multitask_strategy": body.multitask_strategy,
        "has_command": body.command is not None,
        "kwargs": body.model_dump(include=kept)
        | {
            "config": config | {"configurable": ids},
            "subgraphs": body.stream_subgraphs,
            "resumable": body.stream_resumable,
            "temporary": thread.row.is_temporary,
        },
    }


def _busy(thread: object, strategy: str) -> ThreadBusyError:
    if strategy == "enqueue":
        return ThreadBusyError(
            f"Thread {thread} has {LONGEST_QUEUE:,} runs waiting, which is the limit."
        )
    return ThreadBusyError(
        f"Thread {thread} is already running a task. Wait for it, or use another multitask_strategy."
    )
