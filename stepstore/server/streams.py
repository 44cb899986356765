"""The server-sent events of a run, and of all a thread's runs.

Each reader takes its next few batches from Postgres once it has sent the last, so a slow one costs
no memory, and any process can go on from an event's id.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self
from uuid import UUID

from meteorjson import Fragment

from stepstore._util.concurrency import compute
from stepstore._util.text import printable
from stepstore.api_rows import run_repository as repository
from stepstore.graph_runs.records import RunRow
from stepstore.server import bodies, modes
from stepstore.server.auth import Caller
from stepstore.server.backend import Backend
from stepstore.server.json_values import dumps, revive
from stepstore.server.modes import Event, Translator
from stepstore.server.run_control import RunControl
from stepstore.server.states import States, Thread
from stepstore.server.threads import Threads
from stepstore.streams.records import PackedChunk
from stepstore.values.serializer import StrictSerializer

Events = AsyncGenerator[bytes, None]

_EVENT_ID = re.compile(r"([0-9a-f]{32})-(\d{1,9})-(\d{1,9})-(\d{1,9})")
_FROM_THE_START = ("", "-", "-1", "0", "0-0")
_AFTER_CHUNKS = 999_999_999
_POLL_SECONDS = 0.2
_STATUSES = {
    "completed": "success",
    "interrupted": "success",
    "failed": "error",
    "terminated": "error",
}


class Place(NamedTuple):
    """An event's batch, its chunk in that batch, and its number among that chunk's events."""

    position: int = 0
    chunk: int = 0
    event: int = 0


@dataclass(frozen=True, slots=True)
class EventId:
    run: UUID
    place: Place

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = _EVENT_ID.fullmatch(text)
        return cls(UUID(found[1]), Place(*map(int, found.groups()[1:]))) if found else None


@dataclass(frozen=True, slots=True)
class Followed:
    id: UUID
    thread: UUID
    session: int
    graph: str
    kwargs: Mapping[str, Any]
    row: RunRow | None


class Streams:
    def __init__(
        self, backend: Backend, threads: Threads, states: States, control: RunControl
    ) -> None:
        self._backend = backend
        self._threads = threads
        self._states = states
        self._control = control

    async def of_run(
        self, caller: Caller, run: Followed, wanted: Collection[str] = (), last_id: str = ""
    ) -> Events:
        """From the first event, unless `last_id` names a later one."""
        last = EventId.parse(last_id)
        if last_id not in _FROM_THE_START and not (last and last.run == run.id):
            yield _encoded("gap", {"reason": "unknown_id"})
        async with aclosing(self._events(caller, run, wanted, last, "end")) as events:
            async for data in events:
                yield data

    async def start_of(self, thread: Thread, last_id: str) -> tuple[int, EventId | None]:
        """Where a thread's stream starts: after which run's position, and after which event."""
        query, session = self._backend.query, thread.row.session
        if (last := EventId.parse(last_id)) and (
            run := await query(repository.in_line, session, last.run)
        ):
            return run.position - 1, last
        if last_id and last_id in _FROM_THE_START:
            return 0, None
        return await query(repository.present_position, session), None

    async def of_thread(
        self,
        caller: Caller,
        thread: Thread,
        wanted: Collection[str],
        start: tuple[int, EventId | None],
    ) -> Events:
        """It ends only when the thread is deleted."""
        backend, id, session = self._backend, thread.row.id, thread.row.session
        position, last = start
        while True:
            run = await backend.query(repository.next_in_line, session, position)
            # Looked for last, since another user may take the id of a thread that is deleted.
            if not await self._unless_deleted(thread):
                return
            if run is None:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            position, row = run.position, await backend.remote.queue.get(run.id)
            if row is None or row.is_cleared:
                continue
            if run.document and {"run_modes", "lifecycle"} & {*wanted}:
                kwargs = (await backend.documents.load(id, run.document))["kwargs"]
                kwargs |= {} if "run_modes" in wanted else {"stream_mode": []}
                followed = Followed(run.id, id, session, row.graph, kwargs, row)
                async with aclosing(self._events(caller, followed, (), last, "run_done")) as events:
                    async for data in events:
                        yield data
            else:
                await backend.remote.until_ended(row)
            place = Place(_AFTER_CHUNKS, 1)
            is_due = "state_update" in wanted and last != EventId(run.id, place)
            if is_due and (now := await self._unless_deleted(thread)):
                state = await self._states.get(caller, now, bodies.StateRead())
                yield _encoded("state_update", state, run.id, place)

    async def _unless_deleted(self, thread: Thread) -> Thread | None:
        now = await self._threads.find(thread.row.id, [])
        return now if now and now.row.created_at == thread.row.created_at else None

    async def _events(
        self,
        caller: Caller,
        run: Followed,
        wanted: Collection[str],
        last: EventId | None,
        last_event: str,
    ) -> Events:
        after, control = last.place if last and last.run == run.id else None, self._control
        encode = partial(_after, run.id, after)
        if after is None:
            yield _encoded("metadata", {"run_id": run.id, "attempt": 1}, run.id, Place())
        chosen = modes.chosen(run.kwargs["stream_mode"], wanted)
        translator = self._translator(run, chosen)
        ending = asyncio.ensure_future(control.until_ended(run.session, run.id, run.row))
        try:
            if await self._has_expired(run.row):
                yield _encoded("gap", {"reason": "expired"})
            elif chosen:
                start = 0 if after is None or translator.needs_every_chunk else after.position
                batches: Any = self._backend.parts.streams.follow(run.id, start, ending)
                async with aclosing(batches):
                    async for position, chunks in batches:
                        size = sum(len(typed[1]) for _, _, typed in chunks)
                        if data := await compute(
                            size, _batch, encode, translator, position, chunks
                        ):
                            yield data
            ended = await ending
        finally:
            if not ending.cancel() and not ending.cancelled():
                ending.exception()  # A reader that has left is not told of a failure.
        status = _STATUSES.get(ended.status, "interrupted") if ended else "interrupted"
        closing = list(translator.at_end(status))
        if error := await control.error_of(ended):
            closing += [*await self._parent_command(run, ended, error), ("error", error)]
        elif ended and not ended.streamed.has_chunks and "values" in chosen:
            closing.append(("values", Fragment(await control.result(caller, run.thread, ended))))
        if last_event == "end":
            # Sent even to a reader who has had it, who would otherwise take the stream for broken.
            end = _encoded(
                "end", {"run_id": run.id, "status": status}, run.id, Place(_AFTER_CHUNKS, 1)
            )
            yield encode(_AFTER_CHUNKS, 0, closing) + end
        else:
            closing.append(("metadata", {"status": "run_done", "run_id": run.id}))
            yield encode(_AFTER_CHUNKS, 0, closing)

    def _translator(self, run: Followed, chosen: list[str]) -> Translator:
        served, subgraphs = self._backend.graphs.get(run.graph), run.kwargs["subgraphs"]
        has_more = modes.to_record(run.kwargs["stream_mode"], subgraphs)[1] and not subgraphs
        serde = served.values.serde if served else StrictSerializer(())
        for_dumps = partial(self._control.for_dumps, run.graph)
        return Translator(chosen, subgraphs, has_more, for_dumps, partial(revive, serde))

    async def _has_expired(self, row: RunRow | None) -> bool:
        if row is None or row.ended_ago is None or not row.streamed.has_chunks:
            return False
        return row.ended_ago > row.keep or not await self._backend.parts.streams.exists(row.id)

    async def _parent_command(
        self, run: Followed, ended: RunRow | None, error: Mapping[str, str]
    ) -> list[Event]:
        """A graph that a RemoteGraph has called may address the caller's graph."""
        if error["error"] == "ParentCommand" and ended and ended.output:
            typed = (await self._backend.remote.answer(ended.output)).error
            with suppress(KeyError, IndexError):
                assert typed
                command = self._backend.graphs[run.graph].values.load_error(typed).args[0]
                fields = {name: getattr(command, name) for name in ("update", "resume", "goto")}
                return [("command", fields | {"graph": command.PARENT})]
        return []


def _batch(encode: Any, translator: Translator, position: int, chunks: list[PackedChunk]) -> bytes:
    return b"".join(
        encode(position, number, translator.events(chunk)) for number, chunk in enumerate(chunks, 1)
    )


def _after(
    run: UUID, after: Place | None, position: int, chunk: int, events: Iterable[Event]
) -> bytes:
    return b"".join(
        _encoded(name, data, run, place)
        for number, (name, data) in enumerate(events)
        if (place := Place(position, chunk, number)) > (after or Place())
    )


def _encoded(name: str, data: Any, run: UUID | None = None, place: Place | None = None) -> bytes:
    # A node's name is part of its subgraph's events' names, and must not end the line.
    head = f"event: {printable(name)}\ndata: ".encode()
    id = f"\nid: {run.hex}-{place[0]}-{place[1]}-{place[2]}" if run and place else ""
    return b"".join([head, dumps(data), id.encode(), b"\n\n"])
