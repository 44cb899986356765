"""LangGraph's loop as a run hosts it: one for the graph, and one for each call of a subgraph.

A loop is *idle* when each of its unfinished tasks waits for something outside it, such as an
activity. Only then are its checkpoints and chunks committed, together with the rest of its state
(see `carrying.py`). From that commit, another process can make the same loop.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.types import Interrupt, PregelExecutableTask

from stepstore.checkpoints import graph_changes
from stepstore.checkpoints.records import Address
from stepstore.graphs.runner import carrying, options
from stepstore.graphs.runner.catalog import Level, Target
from stepstore.graphs.runner.chunks import message_ids_in_state
from stepstore.graphs.runner.local_tasks import LocalTask
from stepstore.graphs.runner.loop_values import LoopValues
from stepstore.graphs.runner.superstep import Superstep
from stepstore.upstream import keys, pregel
from stepstore.upstream.channels import ERROR
from stepstore.upstream.hosted_loop import HostedLoop
from stepstore.upstream.loops import RunHere
from stepstore.values.plain import Typed

if TYPE_CHECKING:
    from stepstore.graphs.runner.live_run import LiveRun

Task = PregelExecutableTask


class RunLoop(HostedLoop):
    def __init__(
        self,
        run: "LiveRun",
        level: Level,
        caller: "tuple[RunLoop, str] | None",
        input: Any,
        **options: Any,
    ) -> None:
        """`caller` is the loop and the task that run this graph as a subgraph."""
        super().__init__(input, **options)
        self.run, self.level, self._caller = run, level, caller
        self.values = LoopValues(self, run.graph.values)
        self.superstep = Superstep(run.now())
        self.interrupts: list[Interrupt] = []
        """The interrupts that ended the loop, in the order of their tasks."""
        self.stored_values: dict[str, Typed | None] = {}
        """Once a subgraph's loop has ended: the values of its last checkpoint."""
        self._carried = run.carried_loops.pop(self.ns, None)
        self._unfinished: set[str] = set()
        self._waiting: set[str] = set()
        self._calls: set[str] = set()
        self._returned: dict[str, RunLoop] = {}
        """By task id: the loop of a subgraph that has just returned its output."""
        self._has_failed = False
        self._chunks_before = 0
        self._free_slots = self.config.get("max_concurrency")
        self._wanting_slots: deque[tuple[str, asyncio.Future[None]]] = deque()

    @property
    def address(self) -> Address:
        return Address(*self.run.saver.thread_of(self.config), self.checkpoint["id"])

    @property
    def is_idle(self) -> bool:
        # After a failure the loop is about to end, unless it first waits for tasks that were called.
        goes_on = not self._has_failed or bool(self._calls)
        return goes_on and bool(self._unfinished) and len(self._waiting) == len(self._unfinished)

    def deadlines(self) -> Iterator[float]:
        """When something in this loop happens by itself."""
        yield from self.superstep.deadlines.values()
        if seconds := self.level.graph.step_timeout:
            yield self.superstep.began + seconds

    # HostedLoop's methods

    def address_to_load(self) -> dict[str, str]:
        saver, parent = self.run.saver, self._caller and self._caller[0]
        # LangGraph's own chunks name the thread, also for a call that has none.
        place = {"thread_id": saver.thread_of(self.config)[0]}
        if self._carried:
            place["checkpoint_id"] = self._carried["checkpoint_id"]
        # With `checkpointer=True` a namespace has no task id, and lasts as long as the thread.
        elif parent and parent.made_checkpoint and self.level.graph.checkpointer is not True:
            saver.known_empty.add(saver.thread_of(self.config)[1])
        return place

    def on_exit(self, error: BaseException | None) -> None:
        self.run.loops.remove(self)
        self.stored_values = self.run.saver.stored.pop(self.address.ns, {})
        self._unfinished.clear()
        self._note_change()
        if self._caller and error is None:
            self._caller[0]._returned[self._caller[1]] = self
        if isinstance(error, GraphInterrupt):
            ended = (self.superstep.ended.get(task_id) for task_id in self.tasks)
            asked = (each.args[0] for each in ended if isinstance(each, GraphInterrupt))
            self.interrupts = [each for interrupts in asked for each in interrupts]

    def start(self, proceed: Callable[[], None]) -> None:
        if self._carried:
            self.is_muted = True
            carrying.restore(self, self._carried, proceed)
        else:
            graph_changes.check_resumable(self)
            for task_id, interrupts in self.pending_interrupts().items():
                self.run.resume.asked[task_id] = {each.id for each in interrupts}
            proceed()
            self.superstep.replays = self.is_replaying
        self.run.loops.append(self)

    def make_tasks(self, proceed: Callable[[], bool]) -> bool:
        self.run.is_dirty = True
        try:
            has_tasks = proceed()
        except Exception as error:
            # LangGraph gives no chunk of a state from which it cannot make the next tasks.
            if not (self._caller or isinstance(error, GraphInterrupt)):
                self.run.chunks.keep_only(self._chunks_before)
            raise
        finally:
            self.is_muted = False
        if self._carried:
            carrying.restore_tasks(self, self._carried)
            self._carried = None
        self.run.saver.note_step_start(self.config, self.superstep.started_at)
        if self.run.resume.asked and (asked := self.pending_interrupts()):
            self.run.resume.forget_if_dropped(asked, self.tasks)
        chunks = self.run.chunks
        if has_tasks and self._caller and chunks.subgraphs and "messages" in chunks.modes:
            # A subgraph's nodes may have streamed these messages from other processes. The node that
            # holds the subgraph must not stream them again when it returns them.
            self.run.note_streamed(message_ids_in_state(self.channels))
        return has_tasks

    def before_tasks(self) -> None:
        if not self._unfinished:
            self._unfinished = {task.id for task in self.tasks.values() if not task.writes}

    def after_tasks(self) -> None:
        # A node that ended before a deploy may lead to one that is gone.
        graph_changes.check_writes(self, (w for task in self.tasks.values() for w in task.writes))
        for task_id, *_ in self.pending_writes if self.run.resume.asked else ():
            self.run.resume.asked.pop(task_id, None)
        self.run.saver.in_activities.difference_update(self.tasks)
        self.superstep = Superstep(self.run.now())
        self.values.start_superstep()
        self._chunks_before = len(self.run.chunks)

    def on_call(self, task: Task) -> None:
        self._unfinished.add(task.id)
        self._calls.add(task.id)

    def on_handled(self, failed: Task, error: BaseException, handler: Task | None) -> None:
        self.superstep.handled[failed.id] = error
        if handler:
            self._unfinished.add(handler.id)
        self._finish(failed.id)

    def put_writes(self, task_id: str, writes: Any, proceed: Callable[[], None]) -> None:
        self.run.is_dirty = True
        task = self.tasks.get(task_id)
        if task_id not in self.superstep.reloaded:
            proceed()
            if task and writes and not self.has_saver:
                self.run.add_step(self, task, writes)
        if task is None:
            return
        error = next((value for name, value in writes if name == ERROR), None)
        if error is None or pregel.is_call(task) or is_invalid_resume(error):
            self._finish(task_id)
        elif not self.nodes[task.name].error_handler_node:
            self._has_failed = True
            self._finish(task_id)

    # Running tasks

    async def run_task(self, task: Task, configurable: Any, run_here: RunHere) -> Any:
        try:
            if task.id in self.superstep.reloaded:
                raise self.superstep.ended[task.id]
            async with asyncio.timeout(self._step_time_left()):
                return await self._in_slot(task, configurable, run_here)
        except Exception as error:
            # An interrupt or a Command for the parent ends the task but not the superstep. No
            # pending write says so, and a reloaded loop would otherwise run the task again.
            if isinstance(error, GraphBubbleUp) or is_invalid_resume(error):
                if not pregel.is_call(task):
                    self.superstep.ended[task.id] = error
                has_writes = isinstance(error, GraphInterrupt) and error.args[0]
                if isinstance(error, GraphBubbleUp) and not has_writes:
                    self.run.is_dirty = True
                    self._finish(task.id)
            raise

    async def wait(self, task_id: str, future: "asyncio.Future[Any]") -> Any:
        """Count a task as waiting until `wake` is called for this future."""
        with self.waiting(task_id):
            return await future

    def wake(self, task_id: str, future: "asyncio.Future[Any]", result: Any = None) -> None:
        if not future.done():
            future.set_result(result)
            self._set_waiting(task_id, False)

    @contextmanager
    def waiting(self, task_id: str) -> Iterator[None]:
        self._set_waiting(task_id, True)
        try:
            yield
        finally:
            self._set_waiting(task_id, False)

    async def _in_slot(self, task: Task, configurable: Any, run_here: RunHere) -> Any:
        if self._free_slots is None:
            return await self._run(task, configurable, run_here)
        if self._free_slots:
            self._free_slots -= 1
        else:
            self._wanting_slots.append((task.id, slot := asyncio.Future[None]()))
            await self.wait(task.id, slot)
        try:
            return await self._run(task, configurable, run_here)
        finally:
            while self._wanting_slots and self._wanting_slots[0][1].done():
                self._wanting_slots.popleft()
            if self._wanting_slots:
                self.wake(*self._wanting_slots.popleft())
            else:
                self._free_slots += 1

    async def _run(self, task: Task, configurable: Any, run_here: RunHere) -> Any:
        run, step = self.run, self.superstep
        if result := run.earlier_results.pop(task.id, None):
            return run.activities.apply_earlier(self, task, result)
        if pregel.is_call(task):
            return await LocalTask(self, None, task).run(configurable, run_here)
        target = self.level.targets[task.name]
        if target.is_plumbing and not target.has_routers:
            return await run_here(task, configurable)
        if target.is_hosted(run.activity_per):
            if task.id in step.routing:
                assert target.inner
                output = await carrying.whole_output(self, task.id, target.inner.graph)
            else:
                output = await self._run_subgraph(target, task, configurable, run_here)
                returned = self._returned.pop(task.id, None)
                if not target.has_routers:
                    return output
                if returned and (stored := carrying.stored_output(returned, output)):
                    step.stored_outputs[task.id] = stored
                step.routing[task.id] = output
            task = replace(task, input=output, timeout=None)
        else:
            step.forget_output(
                task.id
            )  # In case a deploy has put a function in a subgraph's place.
        try:
            if run.activity_per == "run" or target.is_inline:
                return await LocalTask(self, target, task).run(configurable, run_here)
            return await run.activities.run(self, target, task)
        finally:
            step.forget_output(task.id)

    async def _run_subgraph(
        self, target: Target, task: Task, configurable: Any, run_here: RunHere
    ) -> Any:
        """Retries and the timeout are counted in `superstep`, so that they outlast a reload."""
        step, commands = self.superstep, _Commands()
        once = replace(task, retry_policy=())
        if target.has_routers:
            first: Any = target.node.writers[0]
            proc = pregel.in_sequence([target.node.bound, first], target.node)
            once = replace(once, proc=proc, writers=[commands])  # type: ignore[list-item]
        for _ in range(step.failures.get(task.id, 0)):
            # LangGraph gives each try a checkpoint namespace of its own.
            task.config["configurable"][keys.SCRATCHPAD].subgraph_counter()
        while True:
            if task.id in step.failures:
                configurable = {**configurable, keys.RESUMING: True}
            await self._pause(task.id)
            assert target.inner
            if target.inner.graph.checkpointer is True:
                await self.run.committed(self, task)  # It will read its earlier checkpoints.
            try:
                hosting = self.run.hosting(target.inner, (self, task.id))
                output = await run_here(self._with_time_left(once), configurable | hosting)
                return commands[0] if commands else output
            except GraphBubbleUp:
                raise
            except Exception as error:
                step.deadlines.pop(task.id, None)
                failures = step.failures.get(task.id, 0) + 1
                if (delay := options.next_delay(task.retry_policy, error, failures)) is None:
                    raise
                step.failures[task.id] = failures
                step.deadlines[task.id] = time.time() + delay.total_seconds()
                step.pausing.add(task.id)
            finally:
                if task.id not in step.pausing:
                    step.deadlines.pop(task.id, None)

    async def _pause(self, task_id: str) -> None:
        step = self.superstep
        if task_id in step.pausing:
            future = asyncio.Future[None]()
            seconds = step.deadlines[task_id] - time.time()
            asyncio.get_running_loop().call_later(seconds, self.wake, task_id, future)
            await self.wait(task_id, future)
            step.pausing.remove(task_id)
            del step.deadlines[task_id]

    def _with_time_left(self, task: Task) -> Task:
        limit: Any = task.timeout and task.timeout.run_timeout
        if not (task.timeout and limit):
            return task
        deadlines = self.superstep.deadlines
        if task.id not in deadlines:
            seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
            deadlines[task.id] = time.time() + seconds
            return task
        left = max(deadlines[task.id] - time.time(), 0.001)
        return replace(task, timeout=replace(task.timeout, run_timeout=left))

    def _step_time_left(self) -> float | None:
        """What is left of `step_timeout` in a reloaded loop, where LangGraph's timer starts anew."""
        seconds = self.level.graph.step_timeout
        is_timed = seconds and self.superstep.is_reloaded
        return self.superstep.began + seconds - time.time() if seconds and is_timed else None

    def _finish(self, task_id: str) -> None:
        for tasks in (self._unfinished, self._waiting, self._calls):
            tasks.discard(task_id)
        self._note_change()

    def _set_waiting(self, task_id: str, is_waiting: bool) -> None:
        if is_waiting and task_id in self._unfinished:
            self._waiting.add(task_id)
        else:
            self._waiting.discard(task_id)
        self._note_change()

    def _note_change(self) -> None:
        if self._caller:
            self._caller[0]._set_waiting(self._caller[1], self.is_idle)
        else:
            self.run.changed.set()


class _Commands(list[Any]):
    """A writer that keeps the Command which a subgraph sent to its parent."""

    def invoke(self, command: Any, config: Any) -> None:
        self.append(command)
