"""The routes of assistants."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import fields
from operator import attrgetter
from typing import Any

from langgraph.pregel import Pregel

from stepstore.graphs.runner.catalog import Graph
from stepstore.server import bodies, shapes
from stepstore.server.assistants import Assistant
from stepstore.server.responses import no_content
from stepstore.server.routes.asked import Asked, Table, page_response
from stepstore.server.run_config import config_for

_FIELDS = [each.name for each in fields(Assistant)]


async def create(asked: Asked) -> Any:
    body = await asked.body(bodies.AssistantCreate)
    return await asked.services.assistants.create(asked.caller, body)


async def get(asked: Asked) -> Any:
    return await asked.services.assistants.get(asked.caller, _name(asked))


async def update(asked: Asked) -> Any:
    body = await asked.body(bodies.AssistantUpdate)
    return await asked.services.assistants.update(asked.caller, _name(asked), body)


async def delete(asked: Asked) -> Any:
    services, wanted = asked.services, asked.query(bodies.AssistantDelete)
    id = await services.assistants.to_delete(asked.caller, _name(asked))
    if wanted.delete_threads:
        await services.threads.delete_of_assistant(asked.caller, id)
    await services.assistants.delete(id)
    return no_content()


async def search(asked: Asked) -> Any:
    body = await asked.body(bodies.AssistantSearch)
    shapes.check_select(body.select, _FIELDS)
    found = await asked.services.assistants.search(asked.caller, body)
    found.sort(key=attrgetter(body.sort_by, "assistant_id"), reverse=body.sort_order == "desc")
    rest = found[body.offset :]
    shown = [
        {name: getattr(each, name) for name in body.select or _FIELDS}
        for each in rest[: body.limit]
    ]
    return page_response(shown, body, len(rest))


async def count(asked: Asked) -> Any:
    body = await asked.body(bodies.AssistantCount)
    return len(await asked.services.assistants.search(asked.caller, body))


async def versions(asked: Asked) -> Any:
    body = await asked.body(bodies.Versions)
    found = await asked.services.assistants.versions(asked.caller, _name(asked), body.metadata)
    return found[body.offset : body.offset + body.limit]


async def use_version(asked: Asked) -> Any:
    version = (await asked.body(bodies.Latest)).version
    return await asked.services.assistants.use_version(asked.caller, _name(asked), version)


async def drawing(asked: Asked) -> Any:
    xray = asked.query(bodies.Drawing).xray
    async with _graph(asked) as (_, graph):
        return shapes.drawing(await graph.aget_graph(xray=xray))


async def schemas(asked: Asked) -> Any:
    async with _graph(asked) as (name, graph):
        return shapes.schemas(name, graph)


async def subgraphs(asked: Asked) -> Any:
    namespace, recurse = (
        asked.request.path_params.get("namespace"),
        asked.query(bodies.Drawing).recurse,
    )
    async with _graph(asked) as (name, graph):
        found = graph.get_subgraphs(namespace=namespace, recurse=recurse)
        return {ns: shapes.schemas(name, each) for ns, each in found if isinstance(each, Pregel)}


def _name(asked: Asked) -> str:
    return str(asked.request.path_params["assistant_id"])


@asynccontextmanager
async def _graph(asked: Asked) -> AsyncIterator[tuple[str, Graph]]:
    assistant = await get(asked)
    config, _ = config_for(assistant, asked.caller.user)
    async with asked.services.states.opened(assistant, config, "assistants.read") as registered:
        yield assistant.graph_id, registered.root.graph


ROUTES: Table = [
    ("POST", "/assistants", create),
    ("POST", "/assistants/search", search),
    ("POST", "/assistants/count", count),
    ("GET", "/assistants/{assistant_id}", get),
    ("PATCH", "/assistants/{assistant_id}", update),
    ("DELETE", "/assistants/{assistant_id}", delete),
    ("POST", "/assistants/{assistant_id}/versions", versions),
    ("POST", "/assistants/{assistant_id}/latest", use_version),
    ("GET", "/assistants/{assistant_id}/graph", drawing),
    ("GET", "/assistants/{assistant_id}/schemas", schemas),
    ("GET", "/assistants/{assistant_id}/subgraphs", subgraphs),
    ("GET", "/assistants/{assistant_id}/subgraphs/{namespace}", subgraphs),
]
