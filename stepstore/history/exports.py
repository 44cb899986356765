"""The reads of `store.history` that go through the steps of many sessions."""

from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from stepstore._util.concurrency import chunks
from stepstore._util.json_text import to_json
from stepstore._util.text import name_digest
from stepstore.database import LONG
from stepstore.history import change_queries, queries
from stepstore.history.base import Moment, Reads, as_time
from stepstore.history.cursor import Cursor
from stepstore.history.records import (
    Changes,
    Step,
)
from stepstore.history_sink.rows import AttemptKey, id_in_key
from stepstore.sessions import label_repository
from stepstore.sessions import repository as sessions
from stepstore.sessions.labels import checked
from stepstore.sessions.records import SessionRef

_STREAM_PAGE = 200


class Exports(Reads):
    async def stream(
        self,
        session_id: object = None,
        *,
        namespace: str | None = None,
        labels: Mapping[str, Any] | None = None,
        graph: str | None = None,
        status: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> AsyncIterator[Step]:
        """Every matching step of one session or of all, in bounded memory.

        Args:
            graph: Only this graph's steps.
            status: Only steps with this status.
            since: Only steps that ended then or later. One that still runs counts by its start.
            until: Only steps that started before then.
        """
        since, until = as_time(since), as_time(until)
        async for session in self._one_or_all(session_id, namespace, labels, since, until):
            order = await queries.step_order(
                self._database, session, graph=graph, status=status, since=since, until=until
            )
            async for step in self._paged(session, order):
                yield step

    async def changes(
        self,
        cursor: str | None = None,
        *,
        session_id: object = None,
        namespace: str | None = None,
        labels: Mapping[str, Any] | None = None,
        graph: str | None = None,
        status: str | None = None,
    ) -> Changes:
        """The steps that were added or corrected since an earlier result's `cursor`, or else all.

        Each step's final form comes at least once, so keep the last one of each `Step.key`.

        Args:
            graph: Only this graph's steps.
            status: Only steps with this status.
        """
        database, namespace = (
            self._database.with_timeout(LONG),
            self._namespace_or_default(namespace),
        )
        only = None if session_id is None else str(session_id)
        about = await change_queries.store_id(database), namespace, only, checked(labels or {})
        subject = name_digest(to_json([*about, graph, status], sort_keys=True)).hex
        earlier = None if cursor is None else Cursor.from_text(cursor, subject)
        # Taken first, so that whatever changes while the steps are read comes again next time.
        now = await change_queries.cursor_now(database, subject, namespace)

        async def changed(earlier: Cursor) -> AsyncIterator[Step]:
            found = await change_queries.changed_steps(database, namespace, earlier)
            if labels:
                wanted = set(await label_repository.labelled(database, namespace, checked(labels)))
                found = {session: keys for session, keys in found.items() if session in wanted}
            for session, keys in found.items():
                if only in (None, session.name):
                    order = await queries.step_order(database, session, graph=graph, status=status)
                    if keys is not None:
                        order = [(n, k) for n, k in order if (k.run, id_in_key(k.key)) in keys]
                    async for step in self._paged(session, order):
                        yield step

        everything = partial(self.stream, only, labels=labels, graph=graph, status=status)
        return Changes(
            changed(earlier) if earlier else everything(namespace=namespace), now.to_text()
        )

    async def _paged(
        self, session: SessionRef, order: Sequence[tuple[int, AttemptKey]]
    ) -> AsyncIterator[Step]:
        for page in chunks(order, _STREAM_PAGE):
            for step in await queries.steps(self._database, session, page):
                yield step

    async def _one_or_all(
        self,
        session_id: object,
        namespace: str | None,
        labels: Mapping[str, Any] | None,
        since: datetime | None,
        until: datetime | None,
    ) -> AsyncIterator[SessionRef]:
        if labels:
            namespace = self._namespace_or_default(namespace)
            for session in await label_repository.labelled(
                self._database, namespace, checked(labels)
            ):
                if session_id is None or session.name == str(session_id):
                    yield session
            return
        if session_id is not None:
            yield await self._find(session_id, namespace)
            return
        namespace = self._namespace_or_default(namespace)
        if since or until:
            for session in await sessions.sessions_with_steps(
                self._database, namespace, since, until
            ):
                yield session
            return
        async for session in sessions.sessions_in(self._database, namespace):
            yield session
