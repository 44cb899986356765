"""Threads: sessions with metadata, which the API has made or taken on."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import UUID, uuid4

import meteorjson

from stepstore.api_rows import thread_repository as repository
from stepstore.api_rows.records import Page, Terms, ThreadRow
from stepstore.api_rows.thread_repository import ThreadFilter
from stepstore.checkpoints.deleting import delete_thread
from stepstore.database import UnitOfWork
from stepstore.errors import NotFoundError, RefusedError
from stepstore.graph_runs import repository as graph_runs
from stepstore.server import bodies, shapes
from stepstore.server.auth import Caller
from stepstore.server.backend import Backend
from stepstore.server.errors import ConflictError, not_found
from stepstore.server.states import Latest, States, Thread
from stepstore.server.users import User
from stepstore.sessions import hold_repository

FIELDS = (
    *("thread_id", "created_at", "updated_at", "state_updated_at", "metadata", "config", "context"),
    *("status", "values", "interrupts"),
)
_SCANNED_AT_ONCE = 200


class Threads:
    def __init__(self, backend: Backend, states: States) -> None:
        self._backend = backend
        self._namespace = backend.namespace
        self._states = states

    async def find(self, id: UUID, terms: Terms) -> Thread | None:
        row = await self._backend.query(repository.get, self._namespace, id, terms)
        return await self._thread(row) if row else None

    async def reach(self, caller: Caller, id: UUID, terms: Terms) -> Thread | None:
        """Without `auth`, a session that has checkpoints is a thread, whatever has written those."""
        if (thread := await self.find(id, terms)) or caller.auth:
            return thread
        if (await self._backend.query(repository.made_elsewhere, self._namespace, id))[1]:
            await self.add(id, {}, None)
        return await self.find(id, terms)

    async def get(
        self,
        caller: Caller,
        id: UUID,
        action: str = "read",
        /,
        *,
        of_run: bool = False,
        **more: Any,
    ) -> Thread:
        """The thread of a run that was given none is only there to reach that run."""
        terms = await caller.allow("threads", action, {"thread_id": id, "metadata": {}, **more})
        thread = await self.reach(caller, id, terms)
        if thread is None or (thread.row.is_temporary and not of_run):
            raise not_found("Thread", id)
        return thread

    async def create(self, caller: Caller, body: bodies.ThreadCreate) -> Thread:
        id = body.thread_id or uuid4()
        value = {"thread_id": id, "metadata": dict(body.metadata), "if_exists": body.if_exists}
        terms = await caller.allow("threads", "create", value)
        metadata: Any = value.get("metadata") or {}
        if body.thread_id:
            await self.refuse_if_foreign(caller, id)
        if await self.add(id, metadata, caller.user):
            terms = []
        elif body.if_exists == "do_nothing":
            terms = terms or await caller.allow("threads", "read", {"thread_id": id})
        else:
            raise taken(id)
        if (thread := await self.find(id, terms)) and not thread.row.is_temporary:
            return thread
        raise taken(id)

    async def refuse_if_foreign(self, caller: Caller, id: UUID) -> None:
        """Under `auth`, nobody gets a session by guessing its id."""
        find = partial(self._backend.query, repository.made_elsewhere, self._namespace, id)
        if caller.auth and (await find())[0]:
            raise taken(id)

    async def add(
        self, id: UUID, metadata: dict[str, Any], user: User | None, *, is_temporary: bool = False
    ) -> bool:
        """False if a thread has this id."""
        backend, parts, now = self._backend, self._backend.parts, datetime.now(UTC)
        terms = backend.terms_of(metadata)
        document = await backend.documents.dump(id, {"metadata": metadata})
        owner = {"user_id": user.identity} if user else {}
        labels = parts.label_keys.of_config({"metadata": metadata | owner})

        async def add() -> bool:
            entered = await parts.sessions.enter(self._namespace, str(id), None, begun=now, at=now)
            work, session = UnitOfWork(), entered.session
            repository.add(work, self._namespace, id, session.id, document, terms, is_temporary)
            await work.commit(backend.database)
            # Only now, since a caller who is refused must leave no label on another's thread.
            if work.is_true("allowed") and labels:
                await parts.recorder.add_labels(labelling := UnitOfWork(), session, labels)
                await labelling.commit(backend.database)
            return work.is_true("allowed")

        return await backend.database.with_retries(add)

    async def update(self, caller: Caller, id: UUID, metadata: Mapping[str, Any]) -> Thread:
        value: dict[str, Any] = {"thread_id": id, "metadata": dict(metadata)}
        thread = await self.reach(caller, id, await caller.allow("threads", "update", value))
        if thread and not thread.row.is_temporary:
            await self.merge_metadata(thread, value.get("metadata") or {})
            if thread := await self.find(id, []):
                return thread
        raise not_found("Thread", id)

    async def merge_metadata(self, thread: Thread, more: Mapping[str, Any]) -> None:
        backend, id = self._backend, thread.row.id
        while True:
            metadata = {**thread.metadata, **more}
            document = await backend.documents.dump(id, {"metadata": metadata})
            terms = backend.terms_of(metadata)
            if await backend.query(repository.replace, thread.row, document, terms):
                return
            if not (changed := await self.find(id, [])):
                raise not_found("Thread", id)
            thread = changed

    async def touch(self, thread: Thread) -> None:
        await self._backend.query(repository.touch, thread.row.session)

    async def copy(self, caller: Caller, id: UUID) -> Thread:
        source = await self.get(caller, id)
        metadata = ({"graph_id": source.row.graph} if source.row.graph else {}) | source.metadata
        target = (await self.create(caller, bodies.ThreadCreate(metadata=metadata))).row.id
        saver = self._backend.parts.checkpointer(namespace=self._namespace)
        await saver.acopy_thread(str(id), str(target))
        if copied := await self.find(target, []):
            return copied
        raise not_found("Thread", target)

    async def delete(self, id: UUID, session: int) -> None:
        """Stop its runs, and delete its content. Timings, counts and costs stay, as do memories."""
        backend, remote = self._backend, self._backend.remote
        if await backend.query(hold_repository.holds, [session]):
            raise RefusedError(f"Thread {id} is held. Release it first.")
        while True:
            for run in reversed(
                await backend.query(graph_runs.open_runs, self._namespace, session)
            ):
                await remote.stop(run)
            if last := await remote.find(str(id), None):
                await remote.until_ended(last)  # Its workflow would fail if its row went first.
            await backend.query(delete_thread, self._namespace, str(id))
            await backend.query(repository.delete, session)
            # A run may have come in between. None can now.
            if not await backend.query(repository.has_uncleared_runs, session):
                return

    async def delete_of_assistant(self, caller: Caller, assistant: UUID) -> None:
        wanted = await self._filter(
            caller, bodies.ThreadCount(metadata={"assistant_id": str(assistant)})
        )
        for row in [row async for rows in self._pages(wanted, Page(0)) for row in rows]:
            try:
                await self.get(caller, row.id, "delete")
            except NotFoundError:
                continue
            await self.delete(row.id, row.session)

    async def search(self, caller: Caller, body: bodies.ThreadSearch) -> list[Thread]:
        wanted, page = await self._filter(caller, body), body.page
        if not body.values:
            return [
                await self._thread(row)
                for row in await self._backend.query(repository.search, wanted, page)
            ]
        found = []
        async for thread in self._with_values(caller, wanted, page, body.values):
            found.append(thread)
            if len(found) == page.offset + page.limit:
                break
        return found[page.offset :]

    async def count(self, caller: Caller, body: bodies.ThreadCount) -> int:
        wanted = await self._filter(caller, body)
        if not body.values:
            return await self._backend.query(repository.count, wanted)
        return len([1 async for _ in self._with_values(caller, wanted, Page(0), body.values)])

    async def shown(
        self,
        caller: Caller,
        threads: Sequence[Thread],
        select: Sequence[str] = (),
        extract: Mapping[str, str] | None = None,
    ) -> list[Mapping[str, Any]]:
        shapes.check_select(select, FIELDS)
        fields = [*(select or FIELDS), *(extract or {}).values()]
        states = [Latest()] * len(threads)
        if any(name.startswith(("values", "interrupts")) for name in fields):
            states = await self._states.latest(caller, threads)
        return [_shown(*each, select, extract) for each in zip(threads, states, strict=True)]

    async def _filter(self, caller: Caller, body: bodies.ThreadCount) -> ThreadFilter:
        value: dict[str, Any] = {"limit": 0, "offset": 0} | body.model_dump()
        terms = await caller.allow("threads", "search", value)
        terms += self._backend.documents.containing(value.get("metadata") or {})
        return ThreadFilter(self._namespace, terms, value.get("ids"), value.get("status"))

    async def _with_values(
        self, caller: Caller, wanted: ThreadFilter, page: Page, values: dict[str, Any]
    ) -> AsyncIterator[Thread]:
        """States pass through the codec, so each that the other filters leave has to be read."""
        async for rows in self._pages(wanted, page):
            threads = [await self._thread(row) for row in rows]
            states = await self._states.latest(caller, threads)
            for thread, latest in zip(threads, states, strict=True):
                if shapes.contains(meteorjson.loads(latest.values), values):
                    yield thread

    async def _pages(self, wanted: ThreadFilter, order: Page) -> AsyncIterator[list[ThreadRow]]:
        page = replace(order, limit=_SCANNED_AT_ONCE, offset=0)
        while rows := await self._backend.query(repository.search, wanted, page):
            yield rows
            page = replace(page, offset=page.offset + page.limit)

    async def _thread(self, row: ThreadRow) -> Thread:
        return Thread(row, (await self._backend.documents.load(row.id, row.document))["metadata"])


def taken(id: UUID) -> ConflictError:
    return ConflictError(f"Thread {id} already exists.")


def _shown(
    thread: Thread, latest: Latest, select: Sequence[str], extract: Mapping[str, str] | None
) -> Mapping[str, Any]:
    row, as_json = thread.row, meteorjson.loads if extract else meteorjson.Fragment
    whole = {
        "thread_id": row.id,
        "created_at": row.created_at,
        "updated_at": row.updated_at,
        "state_updated_at": row.state_updated_at,
        "metadata": thread.metadata,
        "config": {},
        "context": {},
        "status": row.status,
        "values": as_json(latest.values),
        "interrupts": as_json(latest.interrupts),
    }
    if not extract:
        return shapes.selected(whole, select)
    found = {name: shapes.extracted(whole, path) for name, path in extract.items()}
    return {**shapes.selected(whole, select), "extracted": found}
