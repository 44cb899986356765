"""What a graph offers alike in a workflow and from a backend."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from stepstore.errors import ConfigurationError

if TYPE_CHECKING:
    from langchain_core.runnables import RunnableConfig
    from langgraph.types import StateSnapshot, StateUpdate

    from stepstore.graphs.values import Values


class GraphMethods:
    """A subclass supplies `ainvoke`, `astream`, `_read`, `_update` and `_values`."""

    async def aget_state(
        self, config: "RunnableConfig", *, subgraphs: bool = False
    ) -> "StateSnapshot":
        """A thread's state. With `subgraphs`, also that of each subgraph which is waiting."""
        snapshot: StateSnapshot = await self._read("get_state", config, {"subgraphs": subgraphs})
        return snapshot

    async def aget_state_history(
        self,
        config: "RunnableConfig",
        *,
        filter: dict[str, Any] | None = None,
        before: "RunnableConfig | None" = None,
        limit: int | None = None,
    ) -> "AsyncIterator[StateSnapshot]":
        """A thread's states, newest first: those whose metadata matches `filter`, older than the
        checkpoint `before`, and at most `limit` of them."""
        more = True
        while more and (limit is None or limit > 0):
            arguments = {"filter": filter, "before": before, "limit": limit}
            page = await self._read("get_state_history", config, arguments)
            for typed in page["snapshots"]:
                snapshot = self._values().load(typed)
                before = snapshot.config
                yield snapshot
            more, limit = page["more"], limit and limit - len(page["snapshots"])

    async def aupdate_state(
        self,
        config: "RunnableConfig",
        values: Any,
        as_node: str | None = None,
        task_id: str | None = None,
    ) -> "RunnableConfig":
        """Write `values` as if the node `as_node`, in its task `task_id`, had returned them."""
        options = {"as_node": as_node, "task_id": task_id}
        updated: RunnableConfig = await self._update(config, values, options)
        return updated

    async def abulk_update_state(
        self, config: "RunnableConfig", supersteps: "Sequence[Sequence[StateUpdate]]"
    ) -> "RunnableConfig":
        """Write `supersteps` in turn. Each has one checkpoint, with one or more nodes' updates."""
        plain = [[list(update) for update in updates] for updates in supersteps]
        updated: RunnableConfig = await self._update(config, plain, {"is_bulk": True})
        return updated

    async def _read(self, method: str, config: Any, arguments: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    async def _update(self, config: Any, values: Any, options: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def _values(self) -> "Values":
        raise NotImplementedError

    def _only_async(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError(
            "A graph on Temporal has ainvoke, astream, aget_state, aget_state_history, "
            "aupdate_state and abulk_update_state. In place of astream_events, use astream with "
            "the modes messages, tools and updates."
        )

    invoke = stream = get_state = get_state_history = update_state = _only_async
    astream_events = astream_log = bulk_update_state = _only_async
