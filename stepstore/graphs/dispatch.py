"""The workflow's side of a node's activity: builds its input, and applies its result."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from langgraph.errors import GraphInterrupt, NodeError, ParentCommand
from langgraph.types import PregelExecutableTask
from temporalio import exceptions, workflow

from stepstore._util.text import to_bytes
from stepstore.checkpoints import sends
from stepstore.errors import NodeLostError, StepstoreError, TooLargeError, UnsendableError
from stepstore.graphs import options
from stepstore.graphs.catalog import Target
from stepstore.graphs.chunks import load_chunk, message_ids
from stepstore.graphs.records import SharedValue
from stepstore.graphs.values import Values
from stepstore.history_sink.graph_payloads import TaskInput, TaskResult
from stepstore.history_sink.nodes import path_text
from stepstore.upstream import pregel

if TYPE_CHECKING:
    from stepstore.graphs.loop import WorkflowLoop

_PASSED_ON = (pregel.RESUMING, pregel.RESUME_MAP, pregel.DURABILITY)
_LONGEST_SUMMARY = 200


async def run_in_activity(
    loop: "WorkflowLoop",
    target: Target,
    task: PregelExecutableTask,
    routes: list[Any] | None = None,
) -> Any:
    """Add the activity's writes to the task's, and return or raise what it did.

    Given `routes`, which holds the node's output, it runs only the node's conditional edges.
    """
    call = loop.call
    if target.task and "messages" in call.audience.modes:
        call.note_streamed(message_ids([*task.input[0], *task.input[1].values()]))
    try:
        shared = await loop.share(target.node.channels) if target.node else []
    except UnsendableError as error:
        raise UnsendableError(f"The node {task.name!r} cannot start. {error}") from error
    async with call.turn_to_start(is_step=routes is None):
        resume = call.resume.offer(task, call.untaken_resume())
        # Temporal does not compare inputs, so a replay need not make one.
        is_replay = workflow.unsafe.is_replaying_history_events()
        given = b"" if is_replay else _input(loop, target, task, routes, shared, resume)
        try:
            result = await _execute(call.graph.activity_of(target), target, task, given)
        except BaseException:
            call.resume.settle(task, was_taken=False)
            raise
    _apply(loop, task, result)
    # The caller may change what it gets before the writes are serialized, so it has its own copy.
    returned = (call.values.load(value) for name, value in result.writes if name == pregel.RETURN)
    return next(returned, None)


async def _execute(
    name: str, target: Target, task: PregelExecutableTask, given: bytes
) -> TaskResult:
    chosen = options.for_temporal(target.options, target.retry_policies)
    if describe := target.options.get("summary_fn"):
        args, kwargs = task.input if target.task else ((task.input,), {})
        chosen["summary"] = (describe(args, kwargs) or "")[:_LONGEST_SUMMARY]
    try:
        return TaskResult.unpack(await workflow.execute_activity(name, given, **chosen))
    except exceptions.ActivityError as error:
        cause = error.cause
        if isinstance(cause, exceptions.CancelledError):
            raise asyncio.CancelledError from None
        if isinstance(cause, exceptions.ApplicationError):
            if cause.details and (result := TaskResult.read(cause.details[0])):
                return result
            if cause.type == TooLargeError.__name__:
                raise TooLargeError(f"The node {task.name!r} failed. {cause.message}") from error
        raise NodeLostError(
            f"Temporal has given up on the node {task.name!r}: {cause}. Its worker was lost, lacks "
            "the graph, or took longer than the node's activity options allow."
        ) from error


def _input(
    loop: "WorkflowLoop",
    target: Target,
    task: PregelExecutableTask,
    routes: list[Any] | None,
    shared: list[SharedValue],
    resume: Any,
) -> bytes:
    call, address = loop.call, loop.address
    bare = TaskInput(
        graph=call.graph.name,
        key=list(target.key),
        node=task.name,
        role="routers" if routes else "task" if target.task else "node",
        step=loop.step,
        task_id=task.id,
        checkpoint_ns=address.ns,
        checkpoint_id=address.id,
        path=path_text(task.path),
        thread=to_bytes(address.thread),
    )
    given, what = replace(bare, channels={}), f"The input of the node {task.name!r}"
    try:
        for each in shared:
            if each.blob:
                given.channels[each.name], given.store = each.blob, call.outbox.store_id
            else:
                each.typed = each.typed or call.values.dump(each.value, f"{what}, {each.name!r},")
                given.channels[each.name] = each.typed
        if target.node and task.path[0] == pregel.PULL and len(task.path) == 2 and not routes:
            given.reads = target.node.channels
        else:
            given.argument = call.values.dump(routes[0] if routes else task.input, what)
        given.setting = call.values.dump(_setting(loop, target, task, resume), what)
        return call.packed(given, what)
    except StepstoreError as error:
        # Raised here, it would not be raised on replay. So the activity is told to fail with it.
        bare.refusal = call.values.dump_error(error)
        return bare.pack()


def _setting(
    loop: "WorkflowLoop", target: Target, task: PregelExecutableTask, resume: Any
) -> dict[str, Any]:
    call, config = loop.call, task.config
    configurable = config["configurable"]
    runtime, failure = configurable[pregel.RUNTIME], configurable.get(pregel.NODE_ERROR)
    replay = configurable.get(pregel.REPLAY_STATE)
    public = {
        key: value
        for key, value in _not_bound(configurable, loop.level.configurable).items()
        if not str(key).startswith(pregel.PRIVATE_KEY) or key in _PASSED_ON
    }
    metadata = _not_bound(config["metadata"], target.metadata)
    audience = call.audience
    setting = {
        "config": {
            **{key: config.get(key) for key in ("tags", "recursion_limit", "max_concurrency")},
            "metadata": {k: v for k, v in metadata.items() if k not in target.metadata_options},
            "configurable": public,
        },
        "context": runtime.context,
        "previous": runtime.previous if target.wants_previous else None,
        "run_id": runtime.execution_info.run_id,
        "server_info": runtime.server_info,
        "drain": runtime.drain_reason,
        "resume": resume,
        "resumed": configurable[pregel.SCRATCHPAD].resume,
        "stop": loop.stop,
        "timeout": task.timeout,
        "loop_ns": loop.ns,
        "checkpoint_version": loop.checkpoint["v"],
        "unsaved": loop.checkpointer is None,
        "may_have_run": not (loop.made_checkpoint or loop.is_replaying),
        "private": call.saver.private and call.saver.private[1],
        "failure": failure and _failure(call.values, failure),
        "replay": replay and (replay.checkpoint_id, sorted(pregel.visited_by(replay))),
        "audience": audience.modes
        and (audience.modes, audience.subgraphs, audience.stream, audience.version),
    }
    return {key: value for key, value in setting.items() if value is not None}


def _failure(values: Values, failure: NodeError) -> tuple[str, Any]:
    """For an error handler. After a resume, the error is the text that its checkpoint kept."""
    error: Any = failure.error
    return failure.node, error if isinstance(error, str) else values.dump_error(error)


def _not_bound(given: Mapping[str, Any], bound: Mapping[str, Any]) -> dict[str, Any]:
    return {k: value for k, value in given.items() if not (k in bound and bound[k] is value)}


def _apply(loop: "WorkflowLoop", task: PregelExecutableTask, result: TaskResult) -> None:
    call, load, effects = loop.call, loop.call.values.load, result.effects or {}
    configurable = task.config["configurable"]
    call.resume.settle(task, was_taken=bool(effects.get("took_resume")))
    call.note_streamed(effects.get("streamed", ()))
    for ns, mode, data in result.chunks or ():
        call.emit((tuple(ns), mode, load_chunk(call.values, mode, data)))
    if visited := effects.get("visited"):
        pregel.visited_by(configurable[pregel.REPLAY_STATE]).update(visited)
    if reason := effects.get("drain"):
        configurable[pregel.RUNTIME].control.request_drain(reason)
    sent = sends.load_each([value for name, value in result.writes if name == sends.CHANNEL], load)
    task.writes.extend(
        (name, next(sent) if name == sends.CHANNEL else load(value))
        for name, value in result.writes
    )
    for name, value in (result.mutated or {}).items():
        if times := effects.get("reduced", {}).get(name):
            updates = [update for key, update in task.writes if key == name]
            loop.reduce_in_place(name, value, updates, times)
        else:
            loop.mutate(name, load(value))
    if result.error:
        raise call.values.load_error(result.error)
    if result.parent_command:
        raise ParentCommand(load(result.parent_command))
    if result.interrupts:
        raise GraphInterrupt(load(result.interrupts))
