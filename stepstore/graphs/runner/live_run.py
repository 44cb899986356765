"""A run whose loops are alive in this process."""

import asyncio
import copy
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackManager
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.runtime import RunControl
from langgraph.types import GraphOutput, PregelExecutableTask

from stepstore._util.text import name_digest
from stepstore.checkpoints.records import Writes
from stepstore.errors import ConfigurationError, GraphChangedError, TooLargeError
from stepstore.graph_runs.records import GraphRunStatus
from stepstore.graphs.call import PrivatePart
from stepstore.graphs.config import thread_of
from stepstore.graphs.failures import only_exceptions
from stepstore.graphs.runner import carrying, refused_resume, tracing
from stepstore.graphs.runner.catalog import ActivityPer, Level, RegisteredGraph
from stepstore.graphs.runner.chunks import Chunks
from stepstore.graphs.runner.dispatch import NodeActivities
from stepstore.graphs.runner.loop import RunLoop
from stepstore.graphs.runner.resume import ResumeValue
from stepstore.graphs.runner.run_writer import CommittedState, Outcome, RunWriter
from stepstore.graphs.runner.saver import LoopSaver
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.history_sink.nodes import as_uuid
from stepstore.upstream import keys, pregel
from stepstore.upstream.channels import ERROR, INTERRUPT

Task = PregelExecutableTask


@dataclass(frozen=True, slots=True)
class _Waiter:
    """A task that waits for the next commit, so that it starts from a stored checkpoint."""

    loop: RunLoop
    task: Task
    counts: bool
    future: "asyncio.Future[None]"


class LiveRun:
    def __init__(
        self,
        storage: GraphStorage,
        graph: RegisteredGraph,
        writer: RunWriter,
        call: PrivatePart,
        activity_per: ActivityPer,
        state: CommittedState | None,
    ) -> None:
        self.storage, self.graph, self.writer, self.call = storage, graph, writer, call
        self.row = row = writer.row
        self.activity_per = activity_per
        self.number, self.confirmed = (state.number, state.confirmed) if state else (0, 0)
        self.last_results = state.last_results if state else {}
        self.state = state.pack() if state else None
        """The packed CommittedState of the last commit."""
        self.outcome: Outcome | None = None
        """Set once the end of the run is committed."""
        self.changed = asyncio.Event()
        self.is_dirty = False
        """Whether a loop has moved since the last commit."""
        self.loops: list[RunLoop] = []
        self.running_here = 0
        """How many nodes and tasks are running in this process."""
        self._carried: dict[str, Any] = graph.values.load(state.loops) if state else {}
        self.carried_loops: dict[str, carrying.Carried] = self._carried.get("loops", {})
        self.earlier_results: dict[str, bytes] = self._carried.pop("results", {})
        """By task id: what the activities of a run from release 0.2 gave, and it had not stored."""
        self.resume = ResumeValue(*self._carried.get("resume", ()))
        self.chunks = Chunks(graph, row.streamed, self.changed.set)
        self.activities = NodeActivities(self)
        threadless = (row.thread, row.own_ns) if row.own_ns else None
        self.node_saver = storage.checkpointer(graph, threadless)
        self.node_saver.clock = self.now
        kind: Any = "graph" if activity_per == "run" else "workflow"
        self.saver = LoopSaver(graph, storage.label_keys, self._read, self.now, kind, storage.lists)
        self.saver.threadless = threadless
        if row.own_ns and not state:
            self.saver.known_empty.add(row.own_ns)
        self._clock = writer.taken_at, time.monotonic()
        self._control = RunControl()
        self._handlers = self.chunks.handlers()
        self._streamed: set[str] = set(self._carried.get("streamed", ()))
        self._trace: tracing.Parent | None = self._carried.get("trace")
        self._root: RunLoop | None = None
        self._waiters: list[_Waiter] = []
        self._commit_waiters: list[asyncio.Future[None]] = []
        self._cancelled_steps: list[Writes] = []
        self._main: asyncio.Task[Outcome]

    def start(self, input: Any) -> None:
        """`input` is None for a reloaded run, whose checkpoint has the input already."""
        self._main = asyncio.create_task(self._run(input))
        self._main.add_done_callback(lambda _: self.changed.set())

    async def close(self, *, record_steps: bool = False) -> None:
        """Cancel the loops and the nodes that run in this process. Nothing more is committed."""
        if self._main.cancel():
            await asyncio.wait([self._main])
        if record_steps and self._cancelled_steps:
            await self.writer.record_steps(self._cancelled_steps)

    def now(self) -> datetime:
        """By Temporal's clock, which the steps of activities bear."""
        return self._clock[0] + timedelta(seconds=time.monotonic() - self._clock[1])

    def set_clock(self, at: datetime) -> None:
        self._clock = max(at, self.now()), time.monotonic()

    # The Planner calls these, or for a whole run its activity.

    @property
    def has_returned(self) -> bool:
        return self._main.done()

    @property
    def is_idle(self) -> bool:
        return self._main.done() or bool(self._root and self._root.is_idle)

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    @property
    def needs_commit(self) -> bool:
        return self.is_dirty or self._main.done() or bool(self._commit_waiters)

    def can_start(self, starts_nodes: bool) -> bool:
        return any(starts_nodes or pregel.is_call(each.task) for each in self._waiters)

    def next_deadline(self) -> float | None:
        """In seconds from now."""
        first = min((at for loop in self.loops for at in loop.deadlines()), default=None)
        return None if first is None else first - time.time()

    async def until_idle(self) -> None:
        while not self.is_idle:
            self.changed.clear()
            await self.changed.wait()
        # Asked to drain any earlier, a reloaded loop would not make the tasks that are running.
        if reason := self._carried.pop("drain", None):
            self._control.request_drain(reason)

    async def commit(self, *, starts_nodes: bool, closed: Sequence[str] = ()) -> None:
        """Store what the idle loops have done. Then let the waiting tasks go on.

        Without `starts_nodes`, only the tasks that a running node has called go on.
        """
        passing = [w for w in self._waiters if starts_nodes or pregel.is_call(w.task)]
        self._waiters = [w for w in self._waiters if not (starts_nodes or pregel.is_call(w.task))]
        for each in passing:
            if each.counts:
                attempts = each.loop.superstep.attempts
                attempts[each.task.id] = attempts.get(each.task.id, 0) + 1
        waiting, self._commit_waiters = self._commit_waiters, []
        self.is_dirty = False
        changes, chunks = self.saver.take(), self.chunks.take()
        try:
            outcome = self._outcome()
            state = None if outcome else self._state()
            if outcome and outcome.error and outcome.error[0] == GraphChangedError.__name__:
                changes = await refused_resume.take_back(self.storage, self.row, changes)
            await self.writer.commit(
                changes,
                chunks,
                state=state,
                outcome=outcome,
                closed=closed,
                now=self.now(),
                is_asking=self.chunks.has_question,
                plan=self.number + 1,
            )
        except TooLargeError as error:
            self.outcome = await self.writer.fail(self.graph.values, error)
            return
        self.number, self.state, self.outcome = self.number + 1, state, outcome
        if outcome and not outcome.error:
            self.saver.give_lists_back()
        for each in passing if not outcome else ():
            each.loop.wake(each.task.id, each.future)
        for future in waiting:
            if not future.done():
                future.set_result(None)

    # The loops call these.

    def hosting(self, level: Level, caller: tuple[RunLoop, str] | None) -> dict[str, Any]:
        """With this in its `configurable`, the graph of `level` gets a RunLoop."""
        return {keys.LOOP_FACTORY: partial(self._new_loop, level, caller)}

    async def committed(self, loop: RunLoop, task: Task, *, counts: bool = False) -> None:
        """Wait for the next commit. With `counts`, the commit also records an attempt at the task."""
        self._waiters.append(waiter := _Waiter(loop, task, counts, asyncio.Future()))
        await loop.wait(task.id, waiter.future)

    async def next_commit(self) -> None:
        """Wait for the next commit, from a task that is running in this process."""
        self._commit_waiters.append(future := asyncio.Future[None]())
        self.changed.set()
        await future

    @contextmanager
    def working(self, loop: RunLoop, task_id: str) -> Iterator[None]:
        self.running_here += 1
        try:
            with loop.waiting(task_id):
                yield
        finally:
            self.running_here -= 1

    def step_of(self, loop: RunLoop, task: Task, writes: Any) -> Writes | None:
        place = loop.config["configurable"] | {"checkpoint_id": loop.checkpoint["id"]}
        return self.saver.step_of({"configurable": place}, task, writes)

    def add_step(self, loop: RunLoop, task: Task, writes: Any) -> None:
        """Record a step of a subgraph that has no saver, which would have recorded it."""
        if task.id not in self.saver.in_activities and (step := self.step_of(loop, task, writes)):
            self.saver.changes.append(step)

    def note_cancelled(self, loop: RunLoop, task: Task, error: BaseException) -> None:
        if self._main.cancelling() and (step := self.step_of(loop, task, [(ERROR, error)])):
            self._cancelled_steps.append(step)

    def note_streamed(self, message_ids: Iterable[str]) -> None:
        """Remember these messages, or the node that holds a subgraph would stream them again."""
        if "messages" not in self.chunks.modes or len(self.loops) < 2:
            self._streamed.clear()
            return
        new = set(message_ids) - self._handlers[0].seen
        self._streamed |= new
        self._handlers[0].seen |= new

    async def _read(self, query: Any) -> Any:
        return await self.storage.read_thread(self.row.namespace, self.writer.ref, query)

    def _state(self) -> bytes:
        carried = {
            "loops": {loop.ns: each for loop in self.loops if (each := carrying.carry(loop))},
            "resume": self.resume.carry() if any(self.resume.carry()) else None,
            "streamed": sorted(self._streamed),
            "trace": self._trace,
            "drain": self._control.drain_reason,
        }
        loops = self.graph.values.dump({k: v for k, v in carried.items() if v}, "The run's state")
        state = CommittedState(
            self.number + 1, self.confirmed, self.activity_per, loops, self.last_results
        ).pack()
        self.storage.writer.check_size(len(state))
        return state

    def _outcome(self) -> Outcome | None:
        # A node that runs here is itself failed for a chunk that cannot be serialized.
        if refusal := self.saver.refusal or (None if self.running_here else self.chunks.refusal):
            return Outcome.of_error(self.graph.values, refusal)
        return self._main.result() if self._main.done() else None

    # The graph itself

    async def _run(self, input: Any) -> Outcome:
        values = self.graph.values
        var_child_runnable_config.set(None)
        try:
            with only_exceptions(), tracing.under(self._trace):
                values.check_whole(self.call.left_out)
                graph = copy.copy(self.graph.root.graph)
                graph.checkpointer = self.saver
                options = dict(self.call.options)
                # Each checkpoint is committed before the next nodes start, whatever was asked for.
                if options.pop("durability", None) == "sync":
                    options["durability"] = "sync"
                if self.call.invokes:
                    options.setdefault("output_keys", graph.output_channels)
                options |= {"context": self.call.context, "control": self._control}
                # Its chunks go to `self.chunks`, at the moment when they are made.
                async for _ in graph.astream(input, self._config(), stream_mode=[], **options):
                    pass
            assert self._root
            status: GraphRunStatus = "completed" if self._root.is_done else "interrupted"
            return Outcome.of_value(values, self._output(), status)
        except Exception as error:
            return Outcome.of_error(values, error)

    def _config(self) -> Any:
        config = self.call.config | {"configurable": dict(self.call.config["configurable"])}
        if thread_of(config) is None:
            if thread_of({"configurable": self.graph.root.configurable}) is not None:
                raise ConfigurationError(
                    f"The graph {self.graph.name!r} has a thread_id from with_config, which only "
                    "its worker knows. Give the thread_id in the config of each call."
                )
            config["configurable"].pop("thread_id", None)
        config["configurable"].setdefault("checkpoint_ns", "")
        config["configurable"] |= self.hosting(self.graph.root, None)
        # A reloaded loop is traced as a child of the first, which has the run's id.
        config["run_id"] = None if self.state else self._run_id
        if self._trace:
            config["callbacks"] = AsyncCallbackManager([], parent_run_id=self._trace[0])
        return config

    @property
    def _run_id(self) -> UUID | None:
        given = self.call.config.get("run_id")
        return None if given is None else as_uuid(given) or name_digest(self.row.thread, str(given))

    def _new_loop(
        self, level: Level, caller: tuple[RunLoop, str] | None, input: Any, **options: Any
    ) -> RunLoop | None:
        if options["nodes"] is not level.graph.nodes:
            return None
        if caller:
            return RunLoop(self, level, caller, input, **options)
        printed, chunks, config = options["stream"], self.chunks, options["config"]

        def put(chunk: pregel.Chunk) -> None:
            if chunk[1] in chunks.modes:
                chunks.put(chunk)
            if chunk[1] in printed.modes:
                printed(chunk)

        options["stream"] = pregel.stream_of(put, {"values", *chunks.modes, *printed.modes})
        self._trace = self._trace or tracing.parent_of(options["manager"])
        options["manager"].inheritable_handlers.extend(self._handlers)
        if "messages" in chunks.modes:
            self._handlers[0].seen |= self._streamed
        configurable = config["configurable"]
        runtime = configurable[keys.RUNTIME]
        configurable[keys.RUNTIME] = runtime.override(stream_writer=chunks.write_custom)
        config["run_id"] = self._run_id
        self._root = RunLoop(self, level, None, input, **options)
        if chunks.subgraphs:
            self._root.config["configurable"][keys.STREAM] = pregel.stream_of(
                chunks.put, chunks.modes
            )
        return self._root

    def _output(self) -> Any:
        """What `ainvoke` gives."""
        assert self._root
        graph, interrupts = self.graph.root.graph, self._root.interrupts
        output = None if self._root.last_values is pregel.MISSING else self._root.last_values
        names = graph.output_channels
        if "output_keys" not in self.call.options and not isinstance(names, str) and output:
            output = {key: value for key, value in output.items() if key in names}
        if self.row.streamed.version == "v2":
            value = pregel.as_part(graph, ((), "values", output))["data"]
            return GraphOutput(value, tuple(interrupts))
        if not interrupts:
            return output
        return {**(output if isinstance(output, dict) else {}), INTERRUPT: interrupts}
