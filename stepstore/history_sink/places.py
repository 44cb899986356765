"""Registers the session and the run that a write belongs to."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from cachetools import TTLCache

from stepstore.errors import ErasedError
from stepstore.storage_driver.blobs import Blobs
from stepstore.storage_driver.scopes import Scope, exact_name
from stepstore.text import name_digest, sql_safe

# Updating the session orders this against prune and erase, which lock its row.
_REGISTER = """
WITH active AS (
    UPDATE stepstore._scope SET active_at = greatest(active_at, :at) WHERE id = :session
)
INSERT INTO stepstore._run (id, session, workflow, workflow_type, started_at, all_activities, due_at)
VALUES (:run, :session, :workflow, :workflow_type, :at, :all_activities,
    CASE WHEN CAST(:workflow AS bigint) IS NOT NULL THEN now() + interval '5 seconds' END)
ON CONFLICT (id) DO NOTHING
"""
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
        if await blobs.database.fetch(
            "SELECT FROM stepstore._tombstone WHERE digest = :digest AND removed_at > :begun",
            {"digest": digest, "begun": begun},
        ):
            raise ErasedError(
                "This session was pruned or erased after this work began. Start it afresh."
            )
        scope = await blobs.scopes.open(namespace, session, in_temporal=run is not None)
        if run:
            workflow = await blobs.scopes.open(namespace, run.workflow_id)
            place = Place(scope, workflow, UUID(run.run_id))
            blobs.hint(namespace, run.workflow_id, scope)
        else:
            place = Place(scope, None, digest)
        await blobs.database.fetch(
            _REGISTER,
            {
                "run": place.run,
                "session": scope.id,
                "workflow": place.workflow and place.workflow.id,
                "workflow_type": run and run.workflow_type and sql_safe(run.workflow_type),
                "at": at,
                "all_activities": self._record_activities,
            },
        )
        if run:
            for watch in self.watchers[namespace]:
                watch(run)
        self._known[key] = place
        return place

    async def note_load(self, namespace: str, session: str, run: RunRef | None) -> None:
        """A checkpointer has loaded a thread, which counts as using it."""
        await self._blobs.database.fetch(
            "UPDATE stepstore._scope SET active_at = now() "
            "WHERE digest = :digest AND active_at < now() - interval '1 minute'",
            {"digest": name_digest(namespace, session)},
        )

    def forget(self) -> None:
        self._known.clear()
