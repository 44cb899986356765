"""One call of a graph in a workflow."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.types import GraphOutput, Interrupt
from langsmith.run_helpers import tracing_context
from temporalio import workflow

from stepstore.errors import ConfigurationError, StepstoreError, TooLargeError
from stepstore.graphs import blocking, state, uuids
from stepstore.graphs.catalog import Graph, without_callbacks
from stepstore.graphs.config import config_of_run, config_of_thread, names_thread
from stepstore.graphs.failures import only_exceptions
from stepstore.graphs.interceptor import current_graphs
from stepstore.graphs.loop import CallSite, WorkflowLoop
from stepstore.graphs.outbox import Outbox
from stepstore.graphs.records import Audience
from stepstore.graphs.resume import ResumeValue
from stepstore.graphs.saver import GraphSaver
from stepstore.history_sink.graph_payloads import Answer, GraphPayload
from stepstore.storage_driver.writer import check_size
from stepstore.upstream import pregel

T = TypeVar("T")

# Temporal ends a run at 51,200 events, without a word to the workflow.
_MOST_EVENTS = 48_000
_ENVELOPE = 1024


class GraphCall:
    def __init__(self, name: str, audience: Audience = Audience()) -> None:  # noqa: B008
        self._graphs = current_graphs(name)
        self.graph, self.values = self._graphs.get(name)
        self.audience = audience
        self.outbox = Outbox(self._graphs.checkpoints, self.values, self._store)
        self.saver = GraphSaver(name, self.outbox, self.values)
        self.resume = ResumeValue()
        self.loops: list[WorkflowLoop] = []
        self.running: set[str] = set()
        """The ids of the tasks that are running in the workflow."""
        self.carried_loops: dict[str, Any] = {}
        self.is_catching_up = False
        """After continue-as-new, workflow code is doing again what the run before did."""
        self.on_continue: Callable[[Any], None] = lambda output: None
        """Told the graph's output so far, which the loop does not stream again."""
        self.interrupts: Sequence[Interrupt] = ()
        """Those that ended the graph, in the order of their tasks."""
        self.pause_after: int | None = None
        """The length of history at which to start no more activities, and so to continue as new."""
        self._thread = ""
        self._in_flight = self._paused = 0
        self._has_started = False
        self._go_on = asyncio.Event()
        self._streamed: set[str] = set()

    def bind(self, config: Any, carried: Mapping[str, Any] | None = None) -> tuple[Graph, Any]:
        """The graph to run, and its config."""
        config = config_of_run(config)
        configurable = config["configurable"]
        if not names_thread(configurable):
            if names_thread(self.graph.root.configurable):
                raise ConfigurationError(
                    f"The graph {self.graph.name!r} has a thread_id from with_config, which only "
                    "its worker knows. Give the thread_id in the config of each call."
                )
            configurable.pop("thread_id", None)
            run = self._graphs.checkpoints
            prefix = carried["private"] if carried else f"call:{run.ids.random_id()}"
            self.saver.private = workflow.info().workflow_id, prefix
            self.saver.known_empty.update(() if carried else [prefix])
        configurable.setdefault("checkpoint_ns", "")
        if carried:
            configurable["checkpoint_ns"] = ""
            for key in ("checkpoint_id", "checkpoint_map"):
                configurable.pop(key, None)
            self.carried_loops, self.is_catching_up = dict(carried["loops"]), True
            self.outbox.chunk_counts.update(carried["chunks"])
            self._streamed.update(carried["streamed"])
        self._thread = self.saver.thread_of(config)[0]
        self._graphs.checkpoints.memory.forget(self._thread)
        graph = without_callbacks(self.graph.root.graph)
        graph.checkpointer = self.saver
        return graph, config

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run LangGraph's code in a task, whose context is this call's."""

        async def hosted() -> T:
            blocking.prepare_event_loop()
            pregel.loop_factory.set(CallSite(self))
            uuids.source.set(self._graphs.uuid_source)
            var_child_runnable_config.set(None)
            # A tracer would do I/O here, and again on each replay. The activities are traced.
            with tracing_context(enabled=False), only_exceptions():
                return await work

        return asyncio.create_task(hosted())

    async def ask(self, method: str, config: Any, arguments: Mapping[str, Any]) -> Answer:
        """Read or update a thread. That needs no node, so all of it is one local activity."""
        config = config_of_thread(config)
        self._graphs.checkpoints.memory.forget(str(config["configurable"]["thread_id"]))
        work = partial(state.perform, self._graphs.storage, self.graph, method, config, arguments)
        return await self.outbox.ask(work, "The thread's state")

    def packed(self, payload: GraphPayload, what: str) -> bytes:
        """The driver would refuse too large a payload only by failing the workflow task."""
        data = payload.pack()
        try:
            check_size(len(data) + _ENVELOPE, self._graphs.storage.max_payload_size)
        except TooLargeError as error:
            raise TooLargeError(f"{what} is too large. {error}") from None
        return data

    def with_ordered_interrupts(self, output: Any) -> Any:
        """LangGraph lists them as they come. In one process, that is the order of their tasks."""
        places = {each.id: place for place, each in enumerate(self.interrupts)}
        ordered = partial(sorted, key=lambda each: places.get(each.id, len(places)))
        if places and isinstance(output, GraphOutput):
            return replace(output, interrupts=tuple(ordered(output.interrupts)))
        if places and isinstance(output, dict) and pregel.INTERRUPT in output:
            return output | {pregel.INTERRUPT: ordered(output[pregel.INTERRUPT])}
        return output

    def untaken_resume(self) -> Any:
        """Only the outermost graph is given a Command."""
        return self.loops[0].untaken_resume() if self.loops else None

    def emit(self, chunk: pregel.Chunk) -> None:
        if self.loops:
            stream: Any = self.loops[0].stream
            stream(chunk)

    def note_streamed(self, message_ids: Iterable[str]) -> None:
        """So that workflow code, such as a subgraph's node, does not stream them as it returns."""
        if len(self.loops) > 1 or self.running:
            self._streamed.update(message_ids)
            manager = self.loops[0].manager if self.loops else None
            for handler in manager.inheritable_handlers if manager else ():
                if isinstance(handler, pregel.StreamMessagesHandler):
                    handler.seen |= self._streamed
        else:
            self._streamed.clear()

    @asynccontextmanager
    async def turn_to_start(self, *, is_step: bool) -> AsyncIterator[None]:
        """Held while an activity runs."""
        async with self._graphs.activity_slots if is_step else nullcontext():
            if self.is_catching_up:
                await workflow.wait_condition(lambda: True)
                self.is_catching_up = False
            if is_step and self._should_pause():
                self._paused += 1
                try:
                    await self._go_on.wait()
                finally:
                    self._paused -= 1
            if (length := workflow.info().get_current_history_length()) > _MOST_EVENTS:
                raise StepstoreError(
                    f"This run has {length:,} events, and Temporal allows few more. Continue as "
                    "new between calls of the graph; ainvoke(None, config) goes on from here."
                )
            self._in_flight += 1
            self._has_started = self._has_started or is_step
            try:
                yield
            finally:
                self._in_flight -= 1

    @property
    def is_paused(self) -> bool:
        is_waiting = self._paused and not self._go_on.is_set()
        return bool(is_waiting) and not self._in_flight and self.outbox.is_idle

    def carry(self) -> dict[str, Any] | None:
        """When paused: what the next run needs. None if this one has to go on, which it then does."""
        if not self._can_continue():
            paused, self._go_on = self._go_on, asyncio.Event()
            paused.set()
            return None
        return {
            "private": self.saver.private and self.saver.private[1],
            "loops": {loop.ns: loop.carry() for loop in self.loops},
            "chunks": dict(self.outbox.chunk_counts),
            "streamed": sorted(self._streamed),
        }

    def _should_pause(self) -> bool:
        info = workflow.info()
        if self.pause_after is None or not self._has_started:
            return False
        is_long = info.get_current_history_length() >= self.pause_after
        return (is_long or info.is_continue_as_new_suggested()) and self._can_continue()

    def _can_continue(self) -> bool:
        is_answered = self.resume.asked.keys() <= self.running
        return is_answered and all(loop.can_continue for loop in self.loops)

    async def _store(self, flush: Any, fence: Any) -> Any:
        storage = self._graphs.storage
        return await storage.store(flush, fence, self._thread, self.values, self.audience)
