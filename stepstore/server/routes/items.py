"""The routes of the Store."""

from typing import Any

from stepstore.server import bodies
from stepstore.server.responses import no_content
from stepstore.server.routes.asked import Asked, Table


async def put(asked: Asked) -> Any:
    await asked.services.items.put(asked.caller, await asked.body(bodies.ItemPut))
    return no_content()


async def get(asked: Asked) -> Any:
    return await asked.services.items.get(asked.caller, asked.query(bodies.ItemGet))


async def delete(asked: Asked) -> Any:
    await asked.services.items.delete(asked.caller, await asked.body(bodies.ItemDelete))
    return no_content()


async def search(asked: Asked) -> Any:
    body = await asked.body(bodies.ItemSearch)
    return {"items": await asked.services.items.search(asked.caller, body)}


async def namespaces(asked: Asked) -> Any:
    body = await asked.body(bodies.NamespaceList)
    return {"namespaces": await asked.services.items.namespaces(asked.caller, body)}


ROUTES: Table = [
    ("PUT", "/store/items", put),
    ("GET", "/store/items", get),
    ("DELETE", "/store/items", delete),
    ("POST", "/store/items/search", search),
    ("POST", "/store/namespaces", namespaces),
]
