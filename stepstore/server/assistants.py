"""Assistants: a graph with a config and a context, in versions. Each graph has a default one."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4, uuid5

from stepstore.api_rows import assistant_repository as repository
from stepstore.api_rows.records import AssistantRow, Terms
from stepstore.errors import NotFoundError
from stepstore.server import bodies
from stepstore.server.auth import Caller
from stepstore.server.backend import Backend
from stepstore.server.errors import ConflictError, ForbiddenError, InvalidError, not_found

_DEFAULTS = UUID("6ba7b821-9dad-11d1-80b4-00c04fd430c8")
"""With this, a default assistant has the id that it has on any other Agent Server."""
_STORED = ("graph_id", "name", "description", "config", "context", "metadata")


@dataclass(frozen=True, slots=True)
class Assistant:
    assistant_id: UUID
    created_at: datetime
    updated_at: datetime
    version: int
    graph_id: str
    name: str
    description: str | None
    config: dict[str, Any]
    context: dict[str, Any]
    metadata: dict[str, Any]


class Assistants:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._namespace = backend.namespace
        at = backend.documents.created_at
        self._defaults = {
            (id := uuid5(_DEFAULTS, name)): Assistant(
                id, at, at, 1, name, name, graph.description, {}, {}, {"created_by": "system"}
            )
            for name, graph in backend.app.config.graphs.items()
        }

    def id_of(self, name: str) -> UUID:
        """A graph's name stands for its default assistant."""
        try:
            return uuid5(_DEFAULTS, name) if name in self._backend.graphs else UUID(name)
        except ValueError:
            raise InvalidError(
                f"Invalid assistant {name[:200]!r}. Give an assistant's UUID, or one of the graphs "
                f"{', '.join(self._backend.graphs)}."
            ) from None

    async def find(self, id: UUID, terms: Terms) -> Assistant:
        """No filter hides a default assistant, which is nobody's."""
        return self._defaults.get(id) or await self._assistant(await self._row(id, terms))

    async def get(self, caller: Caller, name: str) -> Assistant:
        id = self.id_of(name)
        return await self.find(id, await caller.allow("assistants", "read", {"assistant_id": id}))

    async def to_run(self, caller: Caller, name: str) -> Assistant:
        """Whoever may create a run may use a default assistant for it."""
        assistant = self._defaults.get(self.id_of(name)) or await self.get(caller, name)
        self._check_graph(assistant.graph_id)
        return assistant

    async def search(self, caller: Caller, wanted: bodies.AssistantCount) -> list[Assistant]:
        """All that match. Their names pass through the codec, so SQL cannot sort by those."""
        value: dict[str, Any] = {"limit": 0, "offset": 0} | wanted.model_dump()
        terms = await caller.allow("assistants", "search", value)
        documents = self._backend.documents
        terms += documents.containing(value.get("metadata") or {})
        rows = await self._backend.query(repository.matching, self._namespace, terms)
        found = [await self._assistant(row) for row in rows]
        found += [
            a for a in self._defaults.values() if {*terms} <= {*documents.terms_of(a.metadata)}
        ]
        return [
            each
            for each in found
            if value.get("graph_id") in (None, each.graph_id)
            and (wanted.name or "").casefold() in each.name.casefold()
        ]

    async def create(self, caller: Caller, body: bodies.AssistantCreate) -> Assistant:
        id = body.assistant_id or uuid4()
        value = _for_handler(body) | {"assistant_id": id, "if_exists": body.if_exists}
        terms = await caller.allow("assistants", "create", value)
        blank: dict[str, Any] = {
            "name": "Untitled",
            "description": None,
            "config": {},
            "context": {},
            "metadata": {},
        }
        stored = await self._sealed(_changed(blank, value))
        if id not in self._defaults and await self._backend.query(
            repository.add, self._namespace, id, self._backend.digest_of(caller.user), *stored
        ):
            return await self.find(id, [])
        if body.if_exists == "do_nothing":
            terms = terms or await caller.allow("assistants", "read", {"assistant_id": id})
            try:
                return await self.find(id, terms)
            except NotFoundError:
                pass
        raise ConflictError(f"Assistant {id} already exists.")

    async def update(self, caller: Caller, name: str, body: bodies.AssistantUpdate) -> Assistant:
        value = _for_handler(body) | {"assistant_id": (id := self.id_of(name))}
        terms = await caller.allow("assistants", "update", value)
        while True:
            row = await self._own_row(id, terms)
            old = await self._backend.documents.load(None, row.document)
            stored = await self._sealed(_changed(old, value))
            if await self._backend.query(repository.add_version, self._namespace, row, *stored):
                return await self.find(id, [])

    async def versions(
        self, caller: Caller, name: str, metadata: Mapping[str, Any]
    ) -> list[Assistant]:
        """The newest first."""
        assistant, documents = await self.get(caller, name), self._backend.documents
        wanted = {*documents.containing(metadata)}
        found = await self._versions(assistant.assistant_id) or [assistant]
        return [each for each in found if wanted <= {*documents.terms_of(each.metadata)}]

    async def use_version(self, caller: Caller, name: str, version: int) -> Assistant:
        value = {"assistant_id": (id := self.id_of(name)), "version": version, "metadata": {}}
        await self._own_row(id, await caller.allow("assistants", "update", value))
        chosen = next((each for each in await self._versions(id) if each.version == version), None)
        if chosen is None:
            raise not_found("Version", version)
        terms = self._backend.terms_of(chosen.metadata)
        await self._backend.query(repository.use_version, self._namespace, id, version, terms)
        return await self.find(id, [])

    async def to_delete(self, caller: Caller, name: str) -> UUID:
        id = self.id_of(name)
        await self._own_row(id, await caller.allow("assistants", "delete", {"assistant_id": id}))
        return id

    async def delete(self, id: UUID) -> None:
        await self._backend.query(repository.delete, self._namespace, id)

    def _check_graph(self, name: str) -> None:
        if name not in self._backend.graphs:
            raise NotFoundError(
                f"Graph {name[:200]!r} not found. This app has {', '.join(self._backend.graphs)}."
            )

    async def _sealed(self, document: dict[str, Any]) -> tuple[bytes, Terms]:
        self._check_graph(document["graph_id"])
        terms = self._backend.terms_of(document["metadata"])
        return await self._backend.documents.dump(None, document), terms

    async def _row(self, id: UUID, terms: Terms) -> AssistantRow:
        if row := await self._backend.query(repository.get, self._namespace, id, terms):
            return row
        raise not_found("Assistant", id)

    async def _own_row(self, id: UUID, terms: Terms) -> AssistantRow:
        if id in self._defaults:
            raise ForbiddenError("A graph's default assistant is read-only. Create another.")
        return await self._row(id, terms)

    async def _versions(self, id: UUID) -> list[Assistant]:
        rows = await self._backend.query(repository.versions, self._namespace, id)
        return [await self._assistant(row) for row in rows]

    async def _assistant(self, row: AssistantRow) -> Assistant:
        stored = await self._backend.documents.load(None, row.document)
        return Assistant(row.id, row.created_at, row.updated_at, row.version, **stored)


def _for_handler(body: bodies.AssistantUpdate) -> dict[str, Any]:
    config = body.config.model_dump(exclude_unset=True) if body.config else None
    return {name: getattr(body, name) for name in _STORED} | {"config": config}


def _changed(old: dict[str, Any], value: Mapping[str, Any]) -> dict[str, Any]:
    """Metadata is merged. A context or a `configurable` that is given alone sets the other too."""
    given = {name: value[name] for name in _STORED if value.get(name) is not None}
    new = old | given | {"metadata": old["metadata"] | given.get("metadata", {})}
    configurable = given.get("config", {}).get("configurable")
    if configurable and "context" not in given:
        new["context"] = configurable
    elif "context" in given and not configurable and (given["context"] or old["context"]):
        new["config"] = new["config"] | {"configurable": given["context"]}
    return new
