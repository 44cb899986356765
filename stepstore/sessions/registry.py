"""Registers the session and the run that a write or a load belongs to."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from cachetools import TTLCache

from stepstore._util.text import escape_id, name_digest
from stepstore.database import Database
from stepstore.errors import ConfigurationError, ErasedError, NotFoundError, StepstoreError
from stepstore.sessions import label_repository, repository, run_repository
from stepstore.sessions.hints import SessionHints
from stepstore.sessions.labels import checked, checked_key
from stepstore.sessions.records import RunContext, RunRef
from stepstore.storage_driver.scopes import Scopes

logger = logging.getLogger("stepstore")

_READ_ONLY = ("25006", "42501")
"""The SQLSTATEs of a write on a replica, and of one by a role that may not write."""


class SessionRegistry:
    def __init__(
        self,
        database: Database,
        scopes: Scopes,
        hints: SessionHints,
        on_run: Callable[[str, RunRef], None],
        record_activities: bool,
    ) -> None:
        """`on_run` is told the namespace of each run that is registered."""
        self._database = database
        self._scopes = scopes
        self._hints = hints
        self._on_run = on_run
        self._record_activities = record_activities
        # Registering again each minute keeps the session's `active_at` fresh.
        self._known: TTLCache[object, RunContext] = database.cached(TTLCache(10_000, ttl=60))
        self._loaded: TTLCache[object, bool] = database.cached(TTLCache(10_000, ttl=1))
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
    ) -> RunContext:
        """Raises ErasedError if the session was removed after the work had `begun`.

        The session counts as active `at` that time. With none given, the run's own is used.
        """
        key = namespace, session, run and run.run_id
        if context := self._known.get(key):
            return context
        if session is None:
            assert run
            session = await self._session_of(run)
        digest = name_digest(namespace, session)
        # Asked first, so that opening a scope does not bring back the id of an erased session. A
        # load in the last second has asked already.
        just_asked = self._loaded.get((digest, run and run.run_id))
        if not just_asked and await repository.was_removed(self._database, digest, begun):
            raise _erased()
        scope = await self._scopes.open(namespace, session, in_temporal=run is not None)
        if run:
            workflow = await self._scopes.open(namespace, run.workflow_id)
            context = RunContext(scope, workflow, UUID(run.run_id))
            self._hints.add(namespace, run.workflow_id, scope)
        else:
            context = RunContext(scope, None, digest)
        workflow_type = run.workflow_type if run else None
        if not await repository.register(
            self._database, context, workflow_type, self._record_activities, begun=begun, at=at
        ):
            raise _erased()
        if run:
            self._on_run(namespace, run)
        self._known[key] = context
        return context

    async def was_removed(
        self, namespace: str, session: str | None, run: RunRef, since: datetime
    ) -> bool:
        """Whether a session, or else the run's own, was pruned or erased since then."""
        digest = name_digest(namespace, session or await self._session_of(run))
        return await repository.was_removed(self._database, digest, since)

    async def note_load(self, namespace: str, session: str, run: RunRef | None) -> None:
        """A checkpointer has loaded a thread, which counts as using it. The thread may be empty."""
        digest = name_digest(namespace, session)
        key = digest, run and run.run_id
        if run:
            self._hints.add(namespace, run.workflow_id, session)
        if key in self._loaded or time.monotonic() < self._read_only_until:
            return
        try:
            workflow = (await self._scopes.open(namespace, run.workflow_id)).id if run else None
            self._loaded[key] = await repository.note_load(
                self._database, digest, run, workflow, self._record_activities
            )
        except StepstoreError as error:
            if getattr(error.__cause__, "sqlstate", None) not in _READ_ONLY:
                raise
            if not self._read_only_until:
                logger.warning("This connection cannot write, so prune will not see its loads.")
            self._read_only_until = time.monotonic() + 60
            return
        if run:
            self._on_run(namespace, run)

    def forget(self) -> None:
        self._known.clear()

    async def _session_of(self, run: RunRef) -> str:
        known = await run_repository.get_run(self._database, run.run_id)
        return known.session if known else run.workflow_id


async def set_labels(
    database: Database, namespace: str, session: str, given: Sequence[Mapping[str, Any]]
) -> None:
    if not all(isinstance(each, Mapping) for each in given):
        raise ConfigurationError('`labels` is a dict, such as {"user_id": "u1"}.')
    labels = {key: value for each in given for key, value in each.items()}
    removed = [checked_key(key) for key, value in labels.items() if value is None]
    kept = checked({key: value for key, value in labels.items() if value is not None})
    if not await label_repository.set_labels(
        database, name_digest(namespace, session), kept, removed
    ):
        raise unknown_session(session, namespace)


def unknown_session(session_id: object, namespace: str) -> NotFoundError:
    return NotFoundError(
        f"There is no session {escape_id(str(session_id))[:200]} in namespace {namespace!r}. "
        "`stepstore sessions` lists those that exist."
    )


def _erased() -> ErasedError:
    return ErasedError("This session was pruned or erased after this work began. Start it afresh.")
