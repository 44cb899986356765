"""`stepstore.graph`: a graph of the worker's, for a workflow of your own."""

import asyncio
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from temporalio import workflow

from stepstore.checkpoints.run_checkpoints import current_checkpoints
from stepstore.errors import StepstoreError
from stepstore.graph_runs.payloads import Answer, Plan
from stepstore.graphs.config import thread_of
from stepstore.graphs.methods import GraphMethods
from stepstore.graphs.stream_shape import Shape, load_chunk, streamed_for
from stepstore.graphs.workflow.contract import NewCall, Read
from stepstore.graphs.workflow.follower import PlanFollower
from stepstore.graphs.workflow.interceptor import (
    GraphUseError,
    WorkerLink,
    current_link,
    from_graph,
)
from stepstore.streams.records import PackedChunk
from stepstore.upstream.temporal import fail_workflow_task

if TYPE_CHECKING:
    from langchain_core.runnables import RunnableConfig

    from stepstore.graphs.values import Values

_FOLLOWS_PLANS = "stepstore-follows-plans"
"""The patch that marks a run whose calls of `stepstore.graph` are not those of release 0.2."""
# Temporal ends a run at 51,200 events, without a word to the workflow.
_MOST_EVENTS = 48_000


def graph(name: str) -> "WorkflowGraph":
    """The graph that `store.graphs` has under `name`, with checkpoints on. Call it in a workflow."""
    if workflow.in_workflow():
        current_link(name)
    return WorkflowGraph(name)


class WorkflowGraph(GraphMethods):
    """A graph whose nodes run as activities of the current workflow."""

    def __init__(self, name: str) -> None:
        self.name = name

    async def ainvoke(
        self,
        input: Any,
        config: "RunnableConfig | None" = None,
        *,
        stream_mode: Any = "values",
        **options: Any,
    ) -> Any:
        """Run the graph until it ends or is interrupted. It takes what `store.remote`'s does."""
        if stream_mode == "values":
            return await self._call("run", input, config, (), options | {"invokes": True}).output()
        chunks = self._call("run", input, config, stream_mode, options | {"invokes": True})
        return [chunk async for chunk in chunks]

    def astream(
        self,
        input: Any,
        config: "RunnableConfig | None" = None,
        *,
        stream_mode: Any = None,
        **options: Any,
    ) -> "WorkflowRun":
        """Run the graph, and give its chunks. A node's own chunks come when it has ended."""
        return self._call("run", input, config, stream_mode, options)

    async def _update(self, config: Any, values: Any, options: Mapping[str, Any]) -> Any:
        return await self._call("update_state", values, config, (), options).output()

    async def _read(self, method: str, config: Any, arguments: Mapping[str, Any]) -> Any:
        request = Read(self.name, method, {"config": config, **arguments})
        return _value_of(self._values(), Answer.unpack(await self._link().perform(request)))

    def _values(self) -> "Values":
        return current_link(self.name).values(self.name)

    def _call(
        self, method: str, input: Any, config: Any, stream_mode: Any, options: Mapping[str, Any]
    ) -> "WorkflowRun":
        link = self._link()
        with from_graph():
            streamed = streamed_for(
                stream_mode, options.get("subgraphs"), options.get("version", "v1")
            )
        given = {**options, "stream_mode": stream_mode}
        previous = workflow.info().continued_run_id
        new = NewCall(
            self.name, method, input, config, given, self._values(), link.awaited, previous
        )
        follower = PlanFollower(link, workflow.uuid4(), new, wants_chunks=streamed.has_chunks)
        return WorkflowRun(link, follower, Shape(streamed), self._values(), thread_of(config))

    def _link(self) -> WorkerLink:
        link = current_link(self.name)
        if workflow.unsafe.is_read_only():
            raise GraphUseError(
                "A query or a validator cannot wait for a graph. Return a copy of the state that "
                "the workflow keeps, or read the thread with store.remote(...).aget_state."
            )
        if not workflow.patched(_FOLLOWS_PLANS):
            error = StepstoreError(
                "This workflow called stepstore.graph under release 0.2, which this release cannot "
                "replay. Terminate it and start it again: its threads are whole, and "
                "ainvoke(None, config) goes on with one."
            )
            fail_workflow_task(error)
            raise error
        return link


class WorkflowRun:
    """A call's chunks. The run goes on only while the workflow asks for them."""

    def __init__(
        self,
        link: WorkerLink,
        follower: PlanFollower,
        shape: Shape,
        values: "Values",
        thread: str | None,
    ) -> None:
        self._link = link
        self._thread = thread
        self._follower = follower
        self._shape = shape
        self._values = values
        self._info = workflow.info()
        self._loop = asyncio.get_running_loop()  # Each workflow instance has its own.
        self._chunks: deque[PackedChunk] = deque()
        self._is_closed = False

    async def output(self) -> Any:
        while not self._follower.has_ended:
            await self._next_plan()
        assert self._follower.plan and self._follower.plan.answer
        return _value_of(self._values, Answer.unpack(self._follower.plan.answer))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._is_closed:
            while self._chunks:
                ns, mode, data = self._chunks.popleft()
                if self._shape.wants(ns, mode):
                    return self._shape.of(tuple(ns), mode, load_chunk(self._values, mode, data))
            if self._follower.has_ended:
                self._is_closed = True
                await self.output()
            else:
                self._chunks += (await self._next_plan()).chunks or ()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancel the run. What has finished is stored."""
        self._is_closed = True
        if self._follower.plan:
            await self._follower.stop()

    def __del__(self) -> None:
        # A `break` drops the stream. So does an eviction, but that cancels every task first. When
        # an object is dropped need not be the same on replay, so this must issue no command.
        is_own = workflow.in_workflow() and asyncio.get_running_loop() is self._loop
        if is_own and self._follower.plan and not self._follower.has_ended:
            task = asyncio.current_task()
            if task and not task.cancelling():
                self._link.host.stream_dropped(self._follower.run, self._info)

    async def _next_plan(self) -> Plan:
        if (length := self._info.get_current_history_length()) > _MOST_EVENTS:
            await self._follower.stop()
            with from_graph():
                raise StepstoreError(
                    f"This run has {length:,} events, and Temporal allows few more. Continue as "
                    "new between calls of the graph; ainvoke(None, config) goes on from here."
                )
        self._link.awaited.append(run := self._follower.run)
        saved = current_checkpoints()  # A WorkflowSaver may use the same thread, before and after.
        try:
            if saved and not self._follower.plan:
                await saved.finish_writing()
            return await self._follower.next_plan()
        finally:
            if saved and self._thread:
                saved.memory.forget(self._thread)
            self._link.awaited.remove(run)


def _value_of(values: "Values", answer: Answer) -> Any:
    """A value that this worker's code cannot revive fails only the task, since a deploy cures it."""
    if answer.error:
        error = values.load_error(answer.error)
        with from_graph():
            raise error
    return answer.value and values.load(answer.value)
