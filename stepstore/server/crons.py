"""Crons: rows that say when to make a run. `chores.py` finds those that are due."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from uuid import UUID, uuid4, uuid5
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from stepstore.api_rows import cron_repository as repository
from stepstore.api_rows.cron_repository import CronFilter
from stepstore.api_rows.records import CronRow, Page
from stepstore.errors import UnavailableError
from stepstore.server import bodies, shapes
from stepstore.server.assistants import Assistants
from stepstore.server.auth import Caller
from stepstore.server.backend import Backend
from stepstore.server.errors import InvalidError, not_found
from stepstore.server.reading import checked
from stepstore.server.runs import Order, Runs, stamps_of
from stepstore.server.threads import Threads
from stepstore.server.users import User

logger = logging.getLogger("stepstore")

FIELDS = (
    *("cron_id", "assistant_id", "thread_id", "user_id", "schedule", "timezone", "end_time"),
    *("payload", "next_run_date", "metadata", "on_run_completed", "enabled", "created_at"),
    *("updated_at", "now"),
)
_OF_RUN = {*bodies.RunOptions.model_fields, "assistant_id"}
_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


class Crons:
    def __init__(
        self, backend: Backend, assistants: Assistants, threads: Threads, runs: Runs
    ) -> None:
        self._backend = backend
        self._namespace = backend.namespace
        self._assistants = assistants
        self._threads = threads
        self._runs = runs

    async def create(
        self, caller: Caller, thread_id: UUID | None, body: bodies.CronCreate
    ) -> CronRow:
        id, now = uuid4(), datetime.now(UTC)
        value = _for_handler(id, body.model_dump(exclude_unset=True))
        value |= {"thread_id": thread_id, "user_id": caller.user and caller.user.identity}
        await caller.allow("crons", "create", value)
        blank = CronRow(id, id, thread_id, None, now, now, None, None, True, "", b"")
        row, metadata = await self._settled(caller, blank, _settings_in(value))
        terms = self._backend.terms_of(metadata)
        await self._backend.query(repository.add, self._namespace, row, terms)
        return row

    async def get(
        self, caller: Caller, id: UUID, action: str = "read", value: Any = None
    ) -> CronRow:
        terms = await caller.allow("crons", action, value or {"cron_id": id})
        wanted = CronFilter(self._namespace, terms, id)
        for row in await self._backend.query(repository.search, wanted, Page(1)):
            return row
        raise not_found("Cron", id)

    async def update(self, caller: Caller, id: UUID, changes: Mapping[str, Any]) -> CronRow:
        """Its runs are the caller's from then on, so that nobody runs their input as another user."""
        while True:
            value = _for_handler(id, dict(changes))
            old = await self.get(caller, id, "update", value)
            stored = (await self._backend.documents.load(old.thread, old.document))["settings"]
            given = _settings_in(value)
            settings = stored | given | {"metadata": stored.get("metadata", {}) | given["metadata"]}
            new, metadata = await self._settled(caller, old, settings)
            terms = self._backend.terms_of(metadata)
            if await self._backend.query(repository.replace, old, new, terms):
                return new

    async def delete(self, caller: Caller, id: UUID) -> None:
        await self.get(caller, id, "delete")
        await self._backend.query(repository.delete, id)

    async def search(self, caller: Caller, body: bodies.CronSearch) -> list[CronRow]:
        return await self._backend.query(
            repository.search, await self._filter(caller, body), body.page
        )

    async def count(self, caller: Caller, body: bodies.CronCount) -> int:
        return await self._backend.query(repository.count, await self._filter(caller, body))

    async def shown(self, row: CronRow, select: list[str] | None = None) -> Mapping[str, Any]:
        stored = await self._backend.documents.load(row.thread, row.document)
        cron = bodies.CronCreate.model_validate(stored["settings"])
        whole = {
            "cron_id": row.id,
            "assistant_id": row.assistant,
            "thread_id": row.thread,
            "user_id": stored["user"] and stored["user"]["identity"],
            "schedule": cron.schedule,
            "timezone": cron.timezone,
            "end_time": row.end_time,
            "payload": stored["settings"],
            "next_run_date": row.next_at,
            "metadata": cron.metadata,
            "on_run_completed": None if row.thread else cron.on_run_completed,
            "enabled": row.is_enabled,
            "created_at": row.created_at,
            "updated_at": row.updated_at,
            "now": datetime.now(UTC),
        }
        return shapes.selected(whole, select or FIELDS[:-1])

    async def fire(self, row: CronRow) -> None:
        """Its ids come from its time, so that two processes, or two tries, make only one run.

        The times that were missed while no worker ran are made up for by this one run.
        """
        stored = await self._backend.documents.load(row.thread, row.document)
        cron = bodies.CronCreate.model_validate(stored["settings"])
        try:
            await self._run(row, cron, stored)
        except UnavailableError:
            raise
        except Exception as error:  # Its thread is busy, or its assistant's factory has failed.
            logger.warning("Cron %s has skipped a run: %s", row.id, error)
        assert row.next_at
        next_at = _next_time(cron, max(row.next_at, datetime.now(UTC)))
        await self._backend.query(repository.move_on, row, next_at)

    async def _run(self, row: CronRow, cron: bodies.CronCreate, stored: dict[str, Any]) -> None:
        id, user = uuid5(row.id, str(row.next_at)), stored["user"] and User(stored["user"])
        assistant = await self._assistants.find(row.assistant, [])
        thread_id = row.thread or uuid5(id, "thread")
        if row.thread is None:
            metadata = stored["thread_metadata"] | stamps_of(assistant) | {"cron_id": str(row.id)}
            is_temporary = cron.on_run_completed == "delete"
            await self._threads.add(thread_id, metadata, user, is_temporary=is_temporary)
        if not (thread := await self._threads.find(thread_id, [])):
            raise not_found("Thread", thread_id)
        body = bodies.RunCreate.model_validate(stored["run"])
        body.metadata = body.metadata | {"cron_id": str(row.id)}
        await self._runs.submit(thread, Order(id, assistant, body, user, {"cron_id": str(row.id)}))

    async def _settled(
        self, caller: Caller, row: CronRow, settings: dict[str, Any]
    ) -> tuple[CronRow, dict[str, Any]]:
        """The row for these settings, and its metadata. No request is at hand when it fires, so the
        app's handlers for a run and a thread are asked now."""
        cron, now = checked(bodies.CronCreate, settings), datetime.now(UTC)
        assistant = await self._assistants.to_run(caller, cron.assistant_id)
        cron.assistant_id = str(assistant.assistant_id)
        given = bodies.RunCreate.model_validate(
            cron.model_dump(include=_OF_RUN, exclude_unset=True)
        )
        run, thread = await self._runs.allow(caller, None, row.thread, assistant, given)
        if row.thread and thread is None:
            raise not_found("Thread", row.thread)
        document = {
            "settings": cron.model_dump(mode="json", exclude_unset=True),
            "run": run.model_dump(exclude_unset=True),
            "user": caller.user and caller.user.without_credentials(),
        }
        if thread is None:
            document["thread_metadata"] = await self._runs.metadata_of_new_thread(
                caller, None, run, is_temporary=cron.on_run_completed == "delete"
            )
        return replace(
            row,
            assistant=assistant.assistant_id,
            graph=assistant.graph_id,
            session=thread.row.session if thread else None,
            updated_at=now,
            next_at=_next_time(cron, now),
            end_time=cron.end_time,
            is_enabled=cron.enabled,
            runs_as=self._backend.digest_of(caller.user),
            document=await self._backend.documents.dump(row.thread, document),
        ), cron.metadata

    async def _filter(self, caller: Caller, body: bodies.CronCount) -> CronFilter:
        assistant = self._assistants.id_of(body.assistant_id) if body.assistant_id else None
        value: dict[str, Any] = (
            {"limit": 0, "offset": 0} | body.model_dump() | {"assistant_id": assistant}
        )
        terms = await caller.allow("crons", "search", value)
        terms += self._backend.documents.containing(value.get("metadata") or {})
        wanted = map(value.get, ("assistant_id", "thread_id", "enabled"))
        return CronFilter(self._namespace, terms, None, *wanted)


def _for_handler(id: UUID, payload: dict[str, Any]) -> dict[str, Any]:
    """A handler may stamp the metadata in either place."""
    payload["metadata"] = metadata = dict(payload.get("metadata") or {})
    timing = {name: payload.get(name) for name in ("schedule", "end_time")}
    return {"cron_id": id, "payload": payload, "metadata": metadata, **timing}


def _settings_in(value: Mapping[str, Any]) -> dict[str, Any]:
    payload: dict[str, Any] = value["payload"]
    return payload | {"metadata": (payload.get("metadata") or {}) | (value.get("metadata") or {})}


def _next_time(cron: bodies.CronCreate, after: datetime) -> datetime | None:
    try:
        zone = ZoneInfo(cron.timezone) if cron.timezone else UTC
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidError("`timezone` must be a name such as Europe/Paris.") from None
    schedule = _NICKNAMES.get(cron.schedule.strip().lower(), cron.schedule.replace("?", "*"))
    try:
        found = next(CronSim(schedule, after.astimezone(zone)), None)
    except CronSimError as error:
        raise InvalidError(
            f"Invalid cron schedule {cron.schedule!r}: {error}. Write it like '*/5 * * * *'."
        ) from None
    return found.astimezone(UTC) if found and found <= (cron.end_time or found) else None
