"""Registers the session and the run that a write or a load belongs to."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from cachetools import TTLCache

from stepstore.errors import ErasedError, StepstoreError
from stepstore.storage_driver.blobs import Blobs
from stepstore.storage_driver.scopes import Scope, exact_name
from stepstore.text import name_digest, sql_safe

logger = logging.getLogger("stepstore")

_REMOVED = "SELECT FROM stepstore._tombstone WHERE digest = :digest AND removed_at > :begun"
# Updating the session orders this against prune and erase, which lock its row.
_REGISTER = f"""
WITH allowed AS (SELECT WHERE NOT EXISTS ({_REMOVED})), registered AS (
    INSERT INTO stepstore._run AS old
        (id, session, workflow, workflow_type, started_at, all_activities, due_at)
    SELECT :run, :session, :workflow, :workflow_type, :at, :all_activities,
        CASE WHEN CAST(:workflow AS bigint) IS NOT NULL THEN now() + interval '5 seconds' END
    FROM allowed
    ON CONFLICT (id) DO UPDATE SET session = excluded.session, only_loaded = false
    WHERE old.only_loaded
)
UPDATE stepstore._scope SET active_at = greatest(active_at, :at) FROM allowed WHERE id = :session
RETURNING id
"""
_NOTE_LOAD = """
WITH loaded AS (
    UPDATE stepstore._scope SET loaded_at = now() WHERE digest = :digest AND active_at IS NOT NULL
        AND (loaded_at IS NULL OR loaded_at < now() - interval '1 second')
), reader AS (
    INSERT INTO stepstore._reader SELECT :digest, :workflow
    WHERE CAST(:workflow AS bigint) IS NOT NULL ON CONFLICT DO NOTHING
), registered AS (
    INSERT INTO stepstore._run
        (id, session, workflow, workflow_type, started_at, all_activities, due_at, only_loaded)
    SELECT :run, :workflow, :workflow, :workflow_type, now(), :all_activities,
        now() + interval '5 seconds', true
    WHERE :workflow IS NOT NULL ON CONFLICT DO NOTHING
)
SELECT NOT EXISTS (SELECT FROM stepstore._tombstone WHERE digest = :digest) AS never_removed
"""
_READ_ONLY = ("25006", "42501")
"""The SQLSTATEs of a write on a replica, and of one by a role that may not write."""
_FIRST_SESSION = """
SELECT s.name, s.exact_name FROM stepstore._run r JOIN stepstore._scope s ON s.id = r.session
WHERE r.id = :run
"""


@dataclass(frozen=True, slots=True)
class RunRef:
    workflow_id: str
    run_id: str
    workflow_type: str | None = None


@dataclass(frozen=True, slots=True)
class Place:
    session: Scope
    workflow: Scope | None
    run: UUID


class Places:
    def __init__(self, blobs: Blobs, record_activities: bool) -> None:
        self._blobs = blobs
        self._record_activities = record_activities
        self.watchers: dict[str, list[Callable[[RunRef], None]]] = defaultdict(list)
        """Told of each run that is registered, by namespace."""
        # Registering again each minute keeps the session's `active_at` fresh.
        self._known: TTLCache[object, Place] = TTLCache(10_000, ttl=60)
        self._loaded: TTLCache[object, bool] = TTLCache(10_000, ttl=1)
        """The threads that were just loaded, and whether each has never been pruned or erased."""
        self._read_only_until = 0.0

    async def enter(
        self,
        namespace: str,
        session: str | None,
        run: RunRef | None,
        *,
        begun: datetime,
        at: datetime,
    ) -> Place:
        """Where work goes that began at `begun`. With no session given, the run's own is used."""
        blobs = self._blobs
        key = blobs.generation, namespace, session, run and run.run_id
        if place := self._known.get(key):
            return place
        if session is None:
            assert run
            first = await blobs.database.one(_FIRST_SESSION, {"run": run.run_id})
            session = exact_name(first) if first else run.workflow_id
        digest = name_digest(namespace, session)
        work = {"digest": digest, "begun": begun}
        # Asked first, so that opening a scope does not bring back the id of an erased session. A
        # turn's load has just asked the same, which pays for that load's round trip.
        if not self._loaded.get((blobs.generation, digest, run and run.run_id)):
            await self._refuse_if_removed(work)
        scope = await blobs.scopes.open(namespace, session, in_temporal=run is not None)
        if run:
            workflow = await blobs.scopes.open(namespace, run.workflow_id)
            place = Place(scope, workflow, UUID(run.run_id))
            blobs.hint(namespace, run.workflow_id, scope)
        else:
            place = Place(scope, None, digest)
        ids = {"session": scope.id, "workflow": place.workflow and place.workflow.id}
        if not await blobs.database.fetch(
            _REGISTER, work | ids | self._describe(run) | {"run": place.run, "at": at}
        ):
            await self._refuse_if_removed(work)
        self._watch(namespace, run)
        self._known[key] = place
        return place

    async def note_load(self, namespace: str, session: str, run: RunRef | None) -> None:
        """A checkpointer has loaded a thread, which counts as using it. The thread may be empty."""
        blobs, digest = self._blobs, name_digest(namespace, session)
        key = blobs.generation, digest, run and run.run_id
        if key in self._loaded or time.monotonic() < self._read_only_until:
            return
        try:
            workflow = run and (await blobs.scopes.open(namespace, run.workflow_id)).id
            ids = {"digest": digest, "run": run and run.run_id, "workflow": workflow}
            noted = await blobs.database.one(_NOTE_LOAD, ids | self._describe(run))
        except StepstoreError as error:
            if getattr(error.__cause__, "sqlstate", None) not in _READ_ONLY:
                raise
            if not self._read_only_until:
                logger.warning("This connection cannot write, so prune will not see its loads.")
            self._read_only_until = time.monotonic() + 60
            return
        self._loaded[key] = noted["never_removed"]
        self._watch(namespace, run)

    async def _refuse_if_removed(self, work: dict[str, Any]) -> None:
        if await self._blobs.database.fetch(_REMOVED, work):
            raise ErasedError(
                "This session was pruned or erased after this work began. Start it afresh."
            )

    def _describe(self, run: RunRef | None) -> dict[str, Any]:
        return {
            "workflow_type": run and run.workflow_type and sql_safe(run.workflow_type),
            "all_activities": self._record_activities,
        }

    def _watch(self, namespace: str, run: RunRef | None) -> None:
        if run:
            for watch in self.watchers[namespace]:
                watch(run)

    def forget(self) -> None:
        self._known.clear()
