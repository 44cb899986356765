"""Runs a node or a task in the loop's own process, with what an activity would have given it."""

import asyncio
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from langgraph.errors import GraphBubbleUp
from langgraph.types import PregelExecutableTask

from stepstore._util.concurrency import setting
from stepstore._util.text import name_digest
from stepstore.checkpoints import graph_changes
from stepstore.checkpoints.attempt_fence import FencedAttempt, fenced_attempt
from stepstore.errors import FencedError, UnsendableError
from stepstore.graph_runs import repository
from stepstore.graph_runs.records import AttemptFence
from stepstore.graphs.failures import only_exceptions
from stepstore.graphs.runner import limits
from stepstore.graphs.runner.catalog import Target
from stepstore.upstream import keys, pregel
from stepstore.upstream.channels import ERROR
from stepstore.upstream.loops import RunHere

if TYPE_CHECKING:
    from stepstore.graphs.runner.loop import RunLoop


class LocalTask:
    """`target` is None for a Functional API task."""

    def __init__(self, loop: "RunLoop", target: Target | None, task: PregelExecutableTask) -> None:
        self._loop, self._run = loop, loop.run
        self._target = target
        if target and task.id in loop.superstep.routing:
            routers = pregel.in_sequence(target.node.flat_writers, target.node)
            config: Any = task.config | {"run_name": f"{task.name} routers"}
            task = replace(task, proc=routers, config=config)
        self._task = task
        self._attempt = 0
        self._failure: Any = None
        """The step of the last failed try. It is stored only if a retry follows, since LangGraph
        writes the final error itself."""

    async def run(self, configurable: dict[str, Any], run_here: RunHere) -> Any:
        loop, run, task = self._loop, self._run, self._task
        attempts, is_whole = loop.superstep.attempts, run.activity_per == "run"
        if is_whole or self._target:
            # Store the task's checkpoint first, with a note that the task may have begun.
            await run.committed(loop, task, counts=True)
        self._attempt = attempts.get(task.id, 1) - 1
        if loop.has_saver:
            task.config["configurable"][keys.CHECKPOINTER] = run.node_saver
        tried = limits.with_proc(task, self._try)
        if is_whole and not (self._target and self._target.holds_tasks):
            tried = limits.limited(run.graph.settings.for_all, tried)
        # `around_task` starts before `_try`, and reads this to bill model calls to the run.
        fenced = setting(fenced_attempt, self._fenced(self._attempt + 1))
        # The local activity waits for a node that runs in it.
        with fenced, run.working(loop, task.id) if is_whole else nullcontext():
            try:
                output = await run_here(tried, configurable)
            except asyncio.CancelledError as error:
                run.note_cancelled(loop, task, error)
                raise
            finally:
                attempts.pop(task.id, None)
        writes = list(graph_changes.without_unknown_nodes(loop.nodes, loop.specs, task.writes))
        task.writes.clear()
        task.writes.extend(writes)
        return output

    async def _try(self, input: Any, config: Any) -> Any:
        loop, run, task = self._loop, self._run, self._task
        attempt = self._attempt = loop.superstep.attempts[task.id] = self._attempt + 1
        fenced = self._fenced(attempt)
        if attempt > 1:
            config = limits.as_retry(task, config)
            if not await run.storage.query(repository.claim, fenced.fence):
                raise FencedError("This run was cancelled, or another worker has taken it over.")
            run.chunks.note_retry(task.name, config["configurable"]["checkpoint_ns"], attempt)
        if self._failure and run.activity_per == "run":
            run.saver.changes.append(self._failure)
            await run.next_commit()  # A step's attempts are numbered by those stored before it.
        metering: AbstractContextManager[None] = nullcontext()
        if not loop.has_saver:
            metering = run.node_saver.around_task(task)
            config = run.node_saver.reporting_reads(config)
        try:
            with setting(fenced_attempt, fenced), metering, only_exceptions():
                output = await task.proc.ainvoke(input, config)
        except GraphBubbleUp:
            raise
        except (Exception, asyncio.CancelledError) as error:
            self._failure = run.step_of(loop, task, [(ERROR, error)])
            raise
        if refusal := run.chunks.refusal:
            run.chunks.refusal = None
            raise UnsendableError(f"The node {task.name!r} cannot stream. {refusal}")
        return output

    def _fenced(self, attempt: int) -> FencedAttempt:
        run = self._run
        # Fences are ordered by time. A microsecond for each try keeps the tries in order, and all
        # of them before those of a worker that takes the run over.
        started_at = run.writer.taken_at + timedelta(microseconds=attempt)
        fence = AttemptFence(
            run.row.id, run.row.session, name_digest(self._task.id), started_at, run.number
        )
        return run.storage.fenced(run.writer.ref, fence)
