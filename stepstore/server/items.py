"""The Store's items, as the app's `Auth` lets a caller reach them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

from langgraph.store.base import NOT_PROVIDED, Item

from stepstore.server import bodies
from stepstore.server.auth import Caller
from stepstore.server.backend import Backend
from stepstore.server.errors import InvalidError

Path = tuple[str, ...]


class Items:
    def __init__(self, backend: Backend) -> None:
        self._memories = backend.memories

    async def put(self, caller: Caller, body: bodies.ItemPut) -> None:
        value = body.model_dump() | {"namespace": tuple(body.namespace)}
        path, own = await _allowed(caller, "put", value)
        if not path:
            raise InvalidError("`namespace` cannot be empty.")
        memories = self._memories.as_user(caller.user and caller.user.identity)
        ttl = NOT_PROVIDED if body.ttl is None else body.ttl
        with _as_invalid():
            await memories.aput(own + path, value["key"], value["value"], value["index"], ttl=ttl)

    async def get(self, caller: Caller, wanted: bodies.ItemGet) -> Any:
        given = tuple(wanted.namespace.split(".")) if wanted.namespace else ()
        value = {"namespace": given, "key": wanted.key}
        path, own = await _allowed(caller, "get", value)
        with _as_invalid():
            item = await self._memories.aget(
                own + path, value["key"], refresh_ttl=wanted.refresh_ttl
            )
        return item and _shown(item, own)

    async def delete(self, caller: Caller, body: bodies.ItemDelete) -> None:
        value = {"namespace": tuple(body.namespace), "key": body.key}
        path, own = await _allowed(caller, "delete", value)
        with _as_invalid():
            await self._memories.adelete(own + path, value["key"])

    async def search(self, caller: Caller, body: bodies.ItemSearch) -> list[Any]:
        options = ("filter", "query", "limit", "offset")
        value = body.model_dump(include={*options}) | {"namespace": tuple(body.namespace_prefix)}
        path, own = await _allowed(caller, "search", value)
        with _as_invalid():
            found = await self._memories.asearch(
                own + path, refresh_ttl=body.refresh_ttl, **{name: value[name] for name in options}
            )
        return [_shown(item, own) for item in found]

    async def namespaces(self, caller: Caller, body: bodies.NamespaceList) -> list[Path]:
        value: dict[str, Any] = body.model_dump(exclude={"prefix"}) | {
            "namespace": tuple(body.prefix)
        }
        value["suffix"] = tuple(body.suffix) or None
        path, own = await _allowed(caller, "list_namespaces", value)
        with _as_invalid():
            found = await self._memories.alist_namespaces(
                prefix=own + path or None,
                suffix=value["suffix"],
                max_depth=value["max_depth"] and value["max_depth"] + len(own),
                limit=value["limit"],
                offset=value["offset"],
            )
        return [each[len(own) :] for each in found]


async def _allowed(caller: Caller, action: str, value: dict[str, Any]) -> tuple[Path, Path]:
    """The namespace as the handler has left it, and the label that goes before it.

    An item has no metadata for a filter to match. So that such a handler still keeps users apart,
    each filter has namespaces of its own, as under `owner=alice`.
    """
    asked = value["namespace"]
    wanted = await caller.filter_for("store", action, value)
    path = tuple(value["namespace"] or ())
    return path, (_label(wanted),) if wanted and path == asked else ()


def _label(wanted: Mapping[str, Any]) -> str:
    return urlencode(sorted(wanted.items())).replace(".", "%2E")


def _shown(item: Item, own: Path) -> dict[str, Any]:
    return item.dict() | {"namespace": item.namespace[len(own) :]}


@contextmanager
def _as_invalid() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidError(str(error)) from None
