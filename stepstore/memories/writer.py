"""Commits puts and deletes, and notes which session or user made them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from temporalio import activity

from stepstore._util.text import name_digest
from stepstore.database import Database, UnitOfWork
from stepstore.database.pool import seconds_for
from stepstore.history_sink.recorder import Recorder
from stepstore.memories import repository
from stepstore.memories.records import NewItem, Writer, user_digest
from stepstore.sessions.namespaces import Namespaces
from stepstore.sessions.records import RunRef
from stepstore.sessions.registry import SessionRegistry
from stepstore.storage_driver.records import Scope


@dataclass(frozen=True, slots=True)
class Author:
    """Who makes a write: a user of the API, or the node of a graph, or nobody who is known."""

    user: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    node_started_at: datetime | None = None


class ItemWriter:
    def __init__(
        self,
        database: Database,
        namespaces: Namespaces,
        sessions: SessionRegistry,
        recorder: Recorder,
    ) -> None:
        self._database = database
        self._namespaces = namespaces
        self._sessions = sessions
        self._recorder = recorder

    async def write(
        self, namespace: str, items: Sequence[NewItem], deleted: Sequence[UUID], author: Author
    ) -> None:
        work = UnitOfWork()
        if items:
            await self._namespaces.admit(namespace, in_temporal=False)
            writer = await self._writer(work, namespace, author)
            repository.put(work, namespace, items, writer)
            self._namespaces.require_codec_if_any(work, namespace)
        if deleted:
            repository.delete(work, deleted)
        size = sum(len(item.content.body) for item in items)
        await work.commit(self._database.with_timeout(seconds_for(size)))

    async def _writer(self, work: UnitOfWork, namespace: str, author: Author) -> Writer | None:
        labels = self._recorder.label_keys.of_config(author.config)
        if author.user is None and (session := await self._session(namespace, author)):
            # With another library's checkpointer, nothing else would label the session.
            await self._recorder.add_labels(work, session, labels)
            return Writer(name_digest(namespace, session.name), session.id)
        user = author.user or labels.get("user_id")
        return Writer(user_digest(namespace, user)) if user else None

    async def _session(self, namespace: str, author: Author) -> Scope | None:
        """Raises ErasedError if the session was erased while the node ran."""
        config, now = author.config, datetime.now(UTC)
        given = (config.get("configurable") or {}).get("thread_id")
        thread = None if given in (None, "") else str(given)
        info = activity.info() if activity.in_activity() else None
        if info and info.workflow_id and info.namespace == namespace:
            run = RunRef(info.workflow_id, str(info.workflow_run_id), info.workflow_type)
            # A graph without a thread has its workflow for a session.
            thread = thread or (info.workflow_id if config else None)
            begun = info.scheduled_time
        elif thread:
            run, begun = None, author.node_started_at or now
        else:
            return None
        return (await self._sessions.enter(namespace, thread, run, begun=begun, at=now)).session
