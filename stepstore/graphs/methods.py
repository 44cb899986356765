"""What a graph offers alike in a workflow and from a backend."""

from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, get_args

from langchain_core.runnables import RunnableConfig
from langgraph.types import StateSnapshot, StreamMode

from stepstore.errors import ConfigurationError
from stepstore.graphs import state
from stepstore.graphs.values import Values

MODES = get_args(StreamMode)


class GraphMethods:
    """A subclass supplies `ainvoke`, `astream`, `_ask` and `_values`."""

    async def aget_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        """A thread's state. With `subgraphs`, also that of each subgraph which is waiting."""
        snapshot: StateSnapshot = await self._ask("get_state", config, {"subgraphs": subgraphs})
        return snapshot

    def aget_state_history(
        self,
        config: RunnableConfig,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[StateSnapshot]:
        """A thread's states, newest first: those whose metadata matches `filter`, older than the
        checkpoint `before`, and at most `limit` of them."""
        ask = partial(self._ask, "get_state_history", config)
        return state.history(ask, self._values(), filter, before, limit)

    async def aupdate_state(
        self,
        config: RunnableConfig,
        values: Any,
        as_node: str | None = None,
        task_id: str | None = None,
    ) -> RunnableConfig:
        """Write `values` as if the node `as_node`, in its task `task_id`, had returned them."""
        arguments = {"values": values, "as_node": as_node, "task_id": task_id}
        updated: RunnableConfig = await self._ask("update_state", config, arguments)
        return updated

    async def _ask(self, method: str, config: Any, arguments: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def _values(self) -> Values:
        raise NotImplementedError

    def _only_async(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError(
            "A graph on Temporal has ainvoke, astream, aget_state, aget_state_history and "
            "aupdate_state. In place of astream_events, use astream with the modes messages, "
            "tools and updates."
        )

    invoke = stream = get_state = get_state_history = update_state = _only_async
    astream_events = astream_log = abulk_update_state = _only_async


def modes_of(stream_mode: Any, known: Sequence[str] = MODES) -> tuple[str, ...]:
    modes = (stream_mode,) if isinstance(stream_mode, str) else tuple(stream_mode)
    if unknown := [mode for mode in modes if mode not in known]:
        raise ConfigurationError(
            f"There is no stream mode {unknown[0]!r}. Use any of {', '.join(known)}."
        )
    return modes
