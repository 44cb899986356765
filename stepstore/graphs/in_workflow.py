"""`stepstore.graph`: a graph of the worker's, for a workflow of your own."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from temporalio import workflow

from stepstore.graphs.call import GraphCall
from stepstore.graphs.catalog import Graph
from stepstore.graphs.interceptor import GraphUseError, current_graphs, from_graph
from stepstore.graphs.methods import GraphMethods, modes_of
from stepstore.graphs.records import Audience
from stepstore.graphs.values import Values


def graph(name: str) -> "WorkflowGraph":
    """The graph that `store.graphs` has under `name`, with checkpoints on. Call it in a workflow."""
    if workflow.in_workflow():
        current_graphs(name)
    return WorkflowGraph(name)


class WorkflowGraph(GraphMethods):
    """A graph whose nodes run as activities of the current workflow."""

    def __init__(self, name: str) -> None:
        self.name = name

    async def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Any:
        """Run the graph until it ends or is interrupted. The arguments are LangGraph's."""
        with from_graph():
            mode = options.get("stream_mode", "values")
            call = self._call(() if mode == "values" else mode, options)
            app, config = _bind(call, config, options)
            output = await call.start(app.ainvoke(input, config, **options))
            return call.with_ordered_interrupts(output)

    def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> "ChunkIterator":
        """Run the graph, and give its chunks. A node's own chunks come when it has ended."""
        with from_graph():
            call = self._call(options.get("stream_mode"), options)
            app, config = _bind(call, config, options)
            return ChunkIterator(call, app.astream(input, config, **options))

    def _call(self, stream_mode: Any = (), options: Mapping[str, Any] = {}) -> GraphCall:
        if workflow.in_workflow() and workflow.unsafe.is_read_only():
            raise GraphUseError(
                "A query or a validator cannot wait for a graph. Return a copy of the state that "
                "the workflow keeps, or read the thread with store.remote(...).aget_state."
            )
        if stream_mode is None:
            stream_mode = current_graphs(self.name).graphs[self.name].root.graph.stream_mode
        return GraphCall(self.name, Audience(modes_of(stream_mode), bool(options.get("subgraphs"))))

    async def _ask(self, method: str, config: Any, arguments: Mapping[str, Any]) -> Any:
        with from_graph():
            call = self._call()
            return call.values.value_of(await call.ask(method, config, arguments))

    def _values(self) -> Values:
        return current_graphs(self.name).get(self.name)[1]


def _bind(call: GraphCall, config: Any, options: Mapping[str, Any]) -> tuple[Graph, Any]:
    app, config = call.bind(config)
    call.values.check_whole(call.values.left_out([options.get("context"), config]))
    return app, config


class ChunkIterator:
    """Runs LangGraph's generator in a task of its own, one chunk at a time.

    Dropped in the middle, a generator would be closed by the garbage collector, outside the
    workflow. This one just stays where it is.
    """

    def __init__(self, call: GraphCall, chunks: AsyncIterator[Any]) -> None:
        self._call = call
        self._chunks: Any = chunks
        self._task: asyncio.Task[None] | None = None
        self._wanted = asyncio.Event()
        self._next: asyncio.Future[Any]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._next = asyncio.get_running_loop().create_future()
        self._task = self._task or self._call.start(self._produce())
        self._wanted.set()
        try:
            await workflow.wait([self._next, self._task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if self._next.done():
            return self._next.result()
        if not self._task.cancelled():
            with from_graph():
                self._task.result()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancel the nodes that are running, and wait until what has finished is stored."""
        if self._task and self._task.cancel():
            await workflow.wait([self._task])

    async def _produce(self) -> None:
        async for chunk in self._chunks:
            self._wanted.clear()
            self._next.set_result(chunk)
            try:
                await self._wanted.wait()
            except asyncio.CancelledError as cancellation:
                await self._chunks.athrow(cancellation)
