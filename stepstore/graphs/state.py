"""Reads and updates a thread for a graph, outside the workflow, with LangGraph's own methods."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from langgraph.types import StateSnapshot

from stepstore._util.concurrency import in_thread
from stepstore.checkpoints.records import Fence
from stepstore.errors import ConfigurationError
from stepstore.graphs.catalog import Graph, RegisteredGraph, without_callbacks
from stepstore.graphs.storage import GraphStorage
from stepstore.graphs.values import Values

_SNAPSHOTS_AT_ONCE = 16
_PAGE_SIZE = 4 * 1024 * 1024


async def perform(
    storage: GraphStorage,
    registered: RegisteredGraph,
    method: str,
    config: Any,
    arguments: Mapping[str, Any],
    fence: Fence,
) -> Any:
    graph = without_callbacks(registered.root.graph)
    graph.checkpointer = storage.checkpointer(registered, fence=fence)
    if method == "update_state":
        return await graph.aupdate_state(config, **arguments)
    if method == "get_state":
        snapshot = await graph.aget_state(config, **arguments)
        # An empty thread's has what `with_config` bound, which stays on the worker.
        return (
            snapshot
            if snapshot.metadata
            else StateSnapshot({}, (), config, None, None, None, (), ())
        )
    if method == "get_state_history":
        return await _page(graph, registered.values, config, **arguments)
    raise ConfigurationError(f"This worker does not know the method {method!r}. Upgrade it.")


async def _page(
    graph: Graph, values: Values, config: Any, filter: Any, before: Any, limit: int | None
) -> dict[str, Any]:
    page: list[Any] = []
    size = 0
    while limit is None or len(page) < limit:
        wanted = min(_SNAPSHOTS_AT_ONCE, _SNAPSHOTS_AT_ONCE if limit is None else limit - len(page))
        expected = len(page) + wanted
        async for each in graph.aget_state_history(
            config, filter=filter, before=before, limit=wanted
        ):
            page.append(await in_thread(values.dump, each, "The thread's state"))
            before, size = each.config, size + len(page[-1][1])
            if size > _PAGE_SIZE:
                return {"snapshots": page, "more": True}
        if len(page) < expected:
            break
    return {"snapshots": page, "more": False}


async def history(
    ask: Callable[[dict[str, Any]], Awaitable[Any]],
    values: Values,
    filter: dict[str, Any] | None,
    before: Any,
    limit: int | None,
) -> AsyncIterator[StateSnapshot]:
    """A thread's history. `ask` has one page of it read."""
    more = True
    while more and (limit is None or limit > 0):
        page = await ask({"filter": filter, "before": before, "limit": limit})
        for typed in page["snapshots"]:
            snapshot = values.load(typed)
            before = snapshot.config
            yield snapshot
        more, limit = page["more"], limit and limit - len(page["snapshots"])
