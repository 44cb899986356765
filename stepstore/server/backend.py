"""What the API's threads, runs, assistants and crons all work with."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar
from uuid import UUID

from temporalio.client import Client

from stepstore.api_rows.documents import Documents
from stepstore.api_rows.records import Terms
from stepstore.database import Database
from stepstore.errors import ConfigurationError
from stepstore.graphs.client.runs import RemoteRuns
from stepstore.graphs.runner.catalog import Served, register
from stepstore.memories.records import user_digest
from stepstore.plugin import has_plugin
from stepstore.server import bodies
from stepstore.server.errors import InvalidError
from stepstore.server.graphs import memories_of, with_store
from stepstore.server.json_values import StoredValues
from stepstore.server.loading import App
from stepstore.server.users import User
from stepstore.store import Stepstore
from stepstore.wiring import Parts

T = TypeVar("T")

KEEP_CHUNKS = timedelta(hours=24)


@dataclass(frozen=True)
class Backend:
    app: App
    parts: Parts
    database: Database
    namespace: str
    remote: RemoteRuns
    documents: Documents
    values: StoredValues
    memories: Any
    graphs: Mapping[str, Served]

    @classmethod
    async def open(cls, store: Stepstore, app: App, client: Client, task_queue: str) -> Self:
        if not has_plugin(client):
            raise ConfigurationError(
                "The API needs a client with stepstore's plugin: "
                "Client.connect(..., plugins=[store.plugin()])."
            )
        await store.open()
        parts, namespace = store._parts, client.namespace
        documents = Documents(parts.database, parts.converters, parts.namespaces, namespace)
        await parts.database.with_retries(documents.open)
        memories = memories_of(store, app, namespace)
        return cls(
            app,
            parts,
            parts.database,
            namespace,
            parts.remote_runs(client, task_queue, KEEP_CHUNKS),
            documents,
            parts.database.cached(StoredValues()),
            memories,
            register(with_store(app, memories), "node", {}, app.allowed_types),
        )

    async def query(self, statement: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Call a function of a repository."""
        return await self.database.with_retries(partial(statement, self.database, *arguments))

    def digest_of(self, user: User | None) -> UUID | None:
        """By this, `erase` finds what a user has outside any session."""
        return user_digest(self.namespace, user.identity) if user else None

    def terms_of(self, metadata: dict[str, Any]) -> Terms:
        try:
            return self.documents.terms_of(bodies.within_limit(metadata))
        except ValueError as error:
            raise InvalidError(f"With what it has already, {error}.") from None
