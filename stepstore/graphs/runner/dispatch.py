"""The loop's side of its nodes' activities: builds their inputs, and applies their results."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any
from uuid import UUID

from langgraph.errors import GraphInterrupt, NodeError, ParentCommand
from langgraph.types import PregelExecutableTask
from temporalio import exceptions

from stepstore._util.concurrency import in_thread
from stepstore._util.text import to_bytes
from stepstore.errors import NodeLostError, TooLargeError, UnsendableError
from stepstore.graph_runs.payloads import TaskInput, TaskResult
from stepstore.graphs.runner import carrying, options, tracing
from stepstore.graphs.runner.catalog import Target
from stepstore.graphs.runner.loop_values import SharedValue
from stepstore.graphs.runner.node import known_configurable, known_metadata
from stepstore.graphs.workflow.contract import ActivityArguments, ActivityResult
from stepstore.history_sink.events import STOPPED
from stepstore.history_sink.nodes import path_text
from stepstore.upstream import keys, pregel
from stepstore.upstream.channels import RETURN
from stepstore.values import sends
from stepstore.values.plain import pack_value

if TYPE_CHECKING:
    from stepstore.graphs.runner.live_run import LiveRun
    from stepstore.graphs.runner.loop import RunLoop

NO_SUCH_NODE = "NotFoundError"
"""The type of the failure from a worker that lacks an activity, as the SDK names it."""
_PASSED_ON = (keys.RESUMING, keys.RESUME_MAP, keys.DURABILITY, keys.LOADED_AT)
_LONGEST_SUMMARY = 200
_LARGEST_INLINE = 1024
_ENVELOPE = 1024
# How often an activity is started anew because no worker had its node. Each time takes some seconds,
# so in a rolling deploy the new workers have about a minute to come up.
_MOST_REISSUES = 10


@dataclass(frozen=True, slots=True)
class OpenTask:
    loop: "RunLoop"
    target: Target
    task: PregelExecutableTask
    resume: Any
    result: "asyncio.Future[ActivityResult]"

    @property
    def only_routes(self) -> bool:
        return self.target.is_plumbing or self.task.id in self.loop.superstep.routing


class NodeActivities:
    def __init__(self, run: "LiveRun") -> None:
        self._run = run
        self._values = run.graph.values
        self.open: dict[str, OpenTask] = {}
        """The tasks that wait for an activity, by its key."""

    async def run(self, loop: "RunLoop", target: Target, task: PregelExecutableTask) -> None:
        """Add the activity's writes to the task's, and raise what it raised."""
        run, reissued = self._run, loop.superstep.reissued
        resume = run.resume.offer(task, carrying.untaken_resume(run.loops[0]))
        try:
            while True:
                key = f"{task.id}.{reissued.get(task.id, 0)}"
                waiting = self.open[key] = OpenTask(loop, target, task, resume, asyncio.Future())
                if not waiting.only_routes:
                    run.saver.in_activities.add(task.id)
                try:
                    ended: ActivityResult = await loop.wait(task.id, waiting.result)
                finally:
                    del self.open[key]
                if not _never_ran(ended) or reissued.get(task.id, 0) == _MOST_REISSUES:
                    break
                reissued[task.id] = reissued.get(task.id, 0) + 1
                run.is_dirty = True
            result = _task_result(task, ended)
        except BaseException:
            run.resume.settle(task, was_taken=False)
            raise
        self._apply(loop, task, result)

    def apply_earlier(self, loop: "RunLoop", task: PregelExecutableTask, result: bytes) -> Any:
        """Like `run`, for an activity of another workflow. A Functional API task gives its value."""
        self._run.saver.in_activities.add(task.id)
        self._apply(loop, task, TaskResult.unpack(result))
        return dict(task.writes).get(RETURN)

    def deliver(self, results: dict[str, ActivityResult]) -> list[ActivityResult]:
        """Hand each result to the task that waits for it, and remove it from `results`."""
        delivered = []
        for key in [key for key in results if key in self.open]:
            waiting = self.open[key]
            delivered.append(results.pop(key))
            waiting.loop.wake(waiting.task.id, waiting.result, delivered[-1])
        return delivered

    async def hand_out(
        self, running: Collection[str], room: int
    ) -> dict[str, tuple[str, ActivityArguments]]:
        """The next activities, each with its type. A task whose input cannot be sent fails here."""
        handed = {}
        for key in list(islice((key for key in self.open if key not in running), room)):
            if waiting := self.open.get(key):
                try:
                    given = await self._input(key, waiting)
                    chosen = _options(waiting)
                except Exception as error:
                    refusal = TaskResult(error=self._values.dump_error(error))
                    self._run.saver.in_activities.discard(waiting.task.id)
                    waiting.loop.wake(
                        waiting.task.id, waiting.result, ActivityResult(0, refusal.pack(), None)
                    )
                    return {}
                handed[key] = (
                    self._run.graph.activity_of(waiting.target),
                    ActivityArguments(given, chosen),
                )
        return handed

    async def _input(self, key: str, waiting: OpenTask) -> bytes:
        run, loop, target, task = self._run, waiting.loop, waiting.target, waiting.task
        address, what = loop.address, f"The input of the node {task.name!r}"
        given = TaskInput(
            graph=run.graph.name,
            key=list(target.key),
            node=task.name,
            role="routers" if waiting.only_routes else "node",
            step=loop.step,
            task_id=task.id,
            checkpoint_ns=address.ns,
            checkpoint_id=address.id,
            path=path_text(task.path),
            thread=to_bytes(address.thread),
            run=run.row.id.bytes,
            plan=run.number,
            key_in_plan=key,
        )
        shared = loop.values.share(target.node.channels)
        if unstored := [each for each in shared if each.stored is None]:
            try:
                await run.storage.patiently(self._store, loop, unstored)
            except UnsendableError as error:
                raise UnsendableError(f"The node {task.name!r} cannot start. {error}") from error
        for each in shared:
            assert each.stored
            is_blob = isinstance(each.stored, UUID)
            given.channels[each.name] = each.stored.bytes if is_blob else each.stored  # type: ignore[union-attr,assignment]
        given.store = await run.storage.bodies.store_id() if given.blobs else None
        if pregel.reads_state(task) and not waiting.only_routes:
            given.reads = target.node.channels
        else:
            given.argument = self._values.dump(task.input, what)
        given.setting = self._values.dump(self._setting(waiting), what)
        packed = given.pack()
        try:
            # The driver would refuse too large a payload only by failing the workflow task.
            run.storage.writer.check_size(len(packed) + _ENVELOPE)
        except TooLargeError as error:
            raise TooLargeError(f"{what} is too large. {error}") from None
        return packed

    async def _store(self, loop: "RunLoop", shared: list[SharedValue]) -> None:
        """Set each value's `stored`. One that the checkpoint holds is not serialized again."""
        storage, row = self._run.storage, self._run.row
        document = loop.has_saver and await storage.threads.document(row.namespace, loop.address)
        batch, found = storage.writer.batch(), []
        for each in shared:
            version, stored = (document and document.channels.get(each.name)) or (None, None)
            if not (stored and each.is_in_checkpoint and version == each.version):
                stored = await in_thread(self._values.dump, each.value, f"The key {each.name!r}")
                if len(stored[1]) > _LARGEST_INLINE:
                    # The blob belongs to the workflow, so gc spares it while that is open.
                    scope = (await self._run.writer.context()).workflow
                    assert scope
                    stored = await batch.add(scope, pack_value(stored))
            found.append(stored)
        await batch.commit()
        for each, stored in zip(shared, found, strict=True):
            each.stored = stored

    def _setting(self, waiting: OpenTask) -> dict[str, Any]:
        run, loop, target, task = self._run, waiting.loop, waiting.target, waiting.task
        config: Any = task.config
        configurable = config["configurable"]
        runtime, failure = configurable[keys.RUNTIME], configurable.get(keys.NODE_ERROR)
        replay = configurable.get(keys.REPLAY_STATE)
        own = _not_in(configurable, known_configurable(target, run.call))
        metadata = _not_in(config["metadata"], known_metadata(target, run.call))
        streamed = replace(run.row.streamed, modes=sorted(run.chunks.modes))
        setting = {
            "config": {
                **{key: config.get(key) for key in ("tags", "recursion_limit", "max_concurrency")},
                "metadata": {k: v for k, v in metadata.items() if k not in target.own_options},
                "configurable": {
                    key: value
                    for key, value in own.items()
                    if not str(key).startswith(keys.PREFIX) or key in _PASSED_ON
                },
            },
            "previous": runtime.previous,
            "run_id": runtime.execution_info.run_id,
            "drain": runtime.drain_reason,
            "resume": waiting.resume,
            "resumed": configurable[keys.SCRATCHPAD].resume,
            "stop": loop.last_step,
            "timeout": task.timeout,
            "loop_ns": loop.ns,
            "checkpoint_version": loop.checkpoint["v"],
            "unsaved": not loop.has_saver,
            "may_have_run": not (loop.made_checkpoint or loop.superstep.replays),
            "is_reissued": task.id in loop.superstep.reissued or None,
            "private": run.row.own_ns,
            "failure": failure and self._failure(failure),
            "replay": replay and (replay.checkpoint_id, sorted(pregel.visited_by(replay))),
            "streamed": astuple(streamed),
            "trace": tracing.parent_of(loop.manager),
        }
        return {key: value for key, value in setting.items() if value is not None}

    def _failure(self, failure: NodeError) -> tuple[str, Any]:
        """For an error handler. After a resume, the error is the text that its checkpoint kept."""
        error: Any = failure.error
        return failure.node, error if isinstance(error, str) else self._values.dump_error(error)

    def _apply(self, loop: "RunLoop", task: PregelExecutableTask, result: TaskResult) -> None:
        run, load, effects = self._run, self._values.load, result.effects or {}
        configurable = task.config["configurable"]
        run.resume.settle(task, was_taken=bool(effects.get("took_resume")))
        run.note_streamed(effects.get("streamed", ()))
        if visited := effects.get("visited"):
            pregel.visited_by(configurable[keys.REPLAY_STATE]).update(visited)
        if reason := effects.get("drain"):
            configurable[keys.RUNTIME].control.request_drain(reason)
        task.writes.clear()
        task.writes.extend(sends.load_writes(result.writes, load))
        for name, value in (result.mutated or {}).items():
            if name not in loop.channels:
                continue  # A deploy has removed the key.
            if times := effects.get("reduced", {}).get(name):
                updates = [update for key, update in task.writes if key == name]
                loop.values.reduce_in_place(name, value, updates, times)
            else:
                loop.values.mutate(name, load(value))
        if result.error:
            raise self._values.load_error(result.error)
        if result.parent_command:
            raise ParentCommand(load(result.parent_command))
        if result.interrupts:
            raise GraphInterrupt(load(result.interrupts))


def _options(waiting: OpenTask) -> options.Options:
    target = waiting.target
    given = target.options
    if target.holds_tasks and not waiting.only_routes:
        # Timeouts and retries that were set for all nodes apply to each of its tasks instead.
        given = options.without_limits(given) | target.own_options
    chosen = options.for_temporal(given, target.retry_policies)
    if describe := given.get("summary_fn"):
        chosen["summary"] = (describe((waiting.task.input,), {}) or "")[:_LONGEST_SUMMARY]
    return chosen


def _own_failure(ended: ActivityResult) -> exceptions.ApplicationError | None:
    cause = getattr(ended.error, "cause", None)
    return cause if isinstance(cause, exceptions.ApplicationError) else None


def _never_ran(ended: ActivityResult) -> bool:
    failure = _own_failure(ended)
    return bool(failure and not failure.details and failure.type in (STOPPED, NO_SUCH_NODE))


def _task_result(task: PregelExecutableTask, ended: ActivityResult) -> TaskResult:
    if ended.error is None:
        return TaskResult.unpack(ended.data)
    if failure := _own_failure(ended):
        if failure.details and (result := TaskResult.read(failure.details[0])):
            return result
        if failure.type == TooLargeError.__name__:
            raise TooLargeError(f"The node {task.name!r} failed. {failure.message}")
    raise NodeLostError(
        f"Temporal has given up on the node {task.name!r}: {getattr(ended.error, 'cause', '')}. Its "
        "worker was lost, lacks the graph, or took longer than the node's activity options allow."
    )


def _not_in(given: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    return {k: value for k, value in given.items() if not (k in known and known[k] is value)}
