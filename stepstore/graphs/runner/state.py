"""Reads and updates a thread for a graph, with LangGraph's own methods."""

import copy
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from langgraph.types import StateSnapshot, StateUpdate

from stepstore._util.concurrency import in_thread
from stepstore.checkpoints.records import Query, Saved
from stepstore.errors import ConfigurationError
from stepstore.graphs.call import PrivatePart
from stepstore.graphs.config import only_address
from stepstore.graphs.runner import rewinding
from stepstore.graphs.runner.catalog import Graph, RegisteredGraph
from stepstore.graphs.runner.run_writer import Outcome, RunWriter
from stepstore.graphs.runner.saver import LoopSaver
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.values import Values

_SNAPSHOTS_AT_ONCE = 16
_PAGE_SIZE = 4 * 1024 * 1024


async def read(
    storage: GraphStorage,
    registered: RegisteredGraph,
    method: str,
    config: Any,
    arguments: Mapping[str, Any],
) -> Any:
    graph = copy.copy(registered.root.graph)
    graph.checkpointer = storage.checkpointer(registered)
    if method == "get_state":
        snapshot = await graph.aget_state(config, **arguments)
        # An empty thread's has the whole config, and what `with_config` bound.
        empty = StateSnapshot({}, (), only_address(config), None, None, None, (), ())
        return (
            snapshot._replace(config=only_address(snapshot.config)) if snapshot.metadata else empty
        )
    if method == "get_state_history":
        return await _page(graph, registered.values, config, **arguments)
    raise ConfigurationError(f"This worker does not know the method {method!r}. Upgrade it.")


async def update(
    storage: GraphStorage,
    registered: RegisteredGraph,
    writer: RunWriter,
    call: PrivatePart,
    values: Any,
) -> Outcome:
    """Its last checkpoint is committed with the end of its run, so that a repeat cannot add another."""
    if writer.row.status == "running":  # An earlier try was lost between two checkpoints.
        await rewinding.undo_after(storage, writer, 0)

    async def read(query: Query) -> list[Saved]:
        if saver.changes:  # LangGraph reads each checkpoint back before it makes the next.
            await writer.commit(saver.take(), plan=1)
        return await storage.read_thread(writer.row.namespace, writer.ref, query)

    graph = copy.copy(registered.root.graph)
    saver = LoopSaver(registered, storage.label_keys, read, lambda: datetime.now(UTC), "workflow")
    graph.checkpointer = saver
    config: Any = call.config
    if call.options.get("is_bulk"):
        supersteps = [[StateUpdate(*update) for update in updates] for updates in values]
        updated = await graph.abulk_update_state(config, supersteps)
    else:
        updated = await graph.aupdate_state(config, values, **call.options)
    outcome = Outcome.of_value(registered.values, only_address(updated))
    await writer.commit(saver.take(), outcome=outcome)
    return outcome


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
