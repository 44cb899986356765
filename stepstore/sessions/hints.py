"""Which session a workflow serves, so that its blobs can be diffs from that session's."""

from uuid import UUID

from cachetools import LRUCache

from stepstore.database import Database
from stepstore.sessions import repository
from stepstore.storage_driver.records import Scope
from stepstore.storage_driver.repository import find_scope


class SessionHints:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._sessions: LRUCache[tuple[str, str], str | int] = LRUCache(10_000)

    def add(self, namespace: str, workflow_id: str, session: str | Scope) -> None:
        self._sessions[namespace, workflow_id] = session if isinstance(session, str) else session.id

    async def related_scopes(self, scope: Scope) -> list[int]:
        session = self._sessions.get((scope.namespace, scope.name), scope.id)
        if isinstance(session, str):
            # Looked up and not opened: a hint must not bring back the id of an erased session.
            session = await find_scope(self._database, scope.namespace, session) or scope.id
            self._sessions[scope.namespace, scope.name] = session
        return list(dict.fromkeys([session, scope.id]))

    async def latest_blobs(self, scope: Scope, smallest: int, largest: int) -> list[UUID]:
        session = (await self.related_scopes(scope))[0]
        return await repository.latest_blobs(self._database, scope.id, session, smallest, largest)

    async def results_after(self, blob: UUID, most: int, most_bytes: int) -> list[UUID]:
        return await repository.results_after(self._database, blob, most, most_bytes)
