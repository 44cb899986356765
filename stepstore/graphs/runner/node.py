"""Runs one node in its activity, as LangGraph's loop would have."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from langgraph.channels.base import BaseChannel
from langgraph.channels.last_value import LastValue
from langgraph.errors import GraphInterrupt, NodeError, ParentCommand
from langgraph.runtime import ExecutionInfo, RunControl, Runtime
from langgraph.types import PregelExecutableTask
from temporalio import activity

from stepstore._util.concurrency import compute
from stepstore._util.text import from_bytes
from stepstore.checkpoints import graph_changes
from stepstore.conversations.node_input import NodeInput
from stepstore.errors import FencedError, UnsendableError
from stepstore.graph_runs.payloads import TaskInput, TaskResult
from stepstore.graph_runs.records import Streamed
from stepstore.graphs.call import PrivatePart
from stepstore.graphs.failures import only_exceptions
from stepstore.graphs.runner import limits, tracing
from stepstore.graphs.runner.catalog import RegisteredGraph, Target
from stepstore.graphs.runner.channels import ReceivedChannels
from stepstore.graphs.runner.chunks import message_ids_in_state
from stepstore.graphs.runner.node_stream import NodeStream, Store
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.history_sink.attempt import current_attempt
from stepstore.upstream import keys, pregel
from stepstore.upstream.channels import ERROR, NO_WRITES, NULL_TASK_ID, SENDS
from stepstore.upstream.langgraph import appended_to
from stepstore.values import sends
from stepstore.values.plain import Typed

# A Functional API task is known by its number among its node's calls. In plain LangGraph a retry
# goes on counting, and so runs its tasks anew. Here each attempt starts this much higher.
_CALLS_IN_AN_ATTEMPT = 1_000_000


class NodeRun:
    def __init__(
        self,
        graph: RegisteredGraph,
        target: Target,
        given: TaskInput,
        state: dict[str, Typed],
        call: PrivatePart,
        storage: GraphStorage,
        store_chunks: Store,
        failures: int,
        is_retry: bool,
    ) -> None:
        assert given.setting and given.thread is not None
        self._graph, self._target, self._given = graph, target, given
        self._call, self._is_retry = call, is_retry
        self._values = graph.values
        self._info = activity.info()
        self._setting = setting = self._values.load(given.setting)
        specs = target.level.graph.channels
        self._channels = ReceivedChannels(specs, state, self._values, storage.lists, given.thread)
        self._managed = {k: spec for k, spec in specs.items() if not isinstance(spec, BaseChannel)}
        self._size = self._channels.size + len(given.argument[1] if given.argument else b"")
        self._writes: deque[tuple[str, Any]] = deque()
        self._effects: dict[str, Any] = {}
        self._resume = [setting["resume"]] if "resume" in setting else []
        self._pad = pregel.scratchpad(
            given.step,
            setting["stop"],
            setting["resumed"],
            self._null_resume,
            failures * _CALLS_IN_AN_ATTEMPT,
        )
        thread = from_bytes(given.thread)
        threadless = (thread, setting["private"]) if "private" in setting else None
        self._saver = storage.checkpointer(graph, threadless)
        self._stream = NodeStream(graph, Streamed(*setting["streamed"]), store_chunks)
        self._chunks = self._stream.chunks
        self._has_readers = self._chunks.subgraphs or not setting["loop_ns"]
        self._control = RunControl()
        self._replay = pregel.replay_state(*setting["replay"]) if "replay" in setting else None

    async def finish(self) -> tuple[TaskResult, Exception | None]:
        """The result, and the exception if the node failed."""
        raised: Exception | None = None
        with tracing.under(self._setting.get("trace")):
            task = await compute(self._size, self._task)
            if self._is_retry:
                task_ns = task.config["configurable"]["checkpoint_ns"]
                self._chunks.note_retry(task.name, task_ns, self._info.attempt)
            async with self._stream.flowing():
                try:
                    with only_exceptions():
                        await pregel.run_task(task, partial(self._task_calls, task))
                except FencedError:
                    raise
                except Exception as error:
                    raised = error
        if refusal := self._chunks.refusal:
            raise UnsendableError(f"The node {task.name!r} cannot stream. {refusal}")
        if (attempt := current_attempt.get()) and attempt.node:
            returned = raised.args[0].update if isinstance(raised, ParentCommand) else None
            attempt.meter.read_result([returned, *(value for _, value in self._writes)])
        result = await compute(self._size, self._result, raised)
        return result, raised if result.error else None

    def _task(self) -> PregelExecutableTask:
        given, target = self._given, self._target
        config = self._config()
        node = target.node
        runnable: Any = node.node
        if given.role == "routers":
            runnable = pregel.in_sequence(node.flat_writers, node)
            config["run_name"] = f"{given.node} routers"
        argument = self._values.load(given.argument) if given.argument else self._read_state()
        if (attempt := current_attempt.get()) and attempt.node:
            attempt.recorded_input.node_input = NodeInput.copy_of(
                argument, appended_to(target.level.graph.channels)
            )
            attempt.meter.set_input(argument, self._setting.get("previous"))
        return PregelExecutableTask(
            name=given.node,
            input=argument,
            proc=_Attempt(runnable, self._info),  # type: ignore[arg-type]
            writes=self._writes,
            config=config,
            triggers=config["metadata"]["langgraph_triggers"],
            retry_policy=(),
            cache_key=None,
            id=given.task_id,
            path=config["metadata"]["langgraph_path"],
            writers=node.flat_writers,
            timeout=None if given.role == "routers" else self._setting.get("timeout"),
        )

    def _config(self) -> Any:
        setting, level = self._setting, self._target.level
        config: Any = {key: value for key, value in setting["config"].items() if value is not None}
        config["metadata"] = known_metadata(self._target, self._call) | config["metadata"]
        configurable = known_configurable(self._target, self._call) | config["configurable"]
        config["configurable"] = configurable
        path = config["metadata"]["langgraph_path"]
        is_sent = self._given.role == "node" and len(path) == 3 and path[-1] is False
        configurable |= {
            keys.TASK_ID: self._given.task_id,
            keys.SEND: self._writes.extend,
            keys.READ: pregel.reader(
                self._channels, self._managed, self._pad, self._writes, self._channels.fresh_reads
            ),
            keys.READ_STATE: self._state_for_sent_node if is_sent else None,
            keys.CHECKPOINTER: self._saver,
            keys.SCRATCHPAD: self._pad,
            keys.RUNTIME: self._runtime(config),
            keys.REPLAY_STATE: self._replay,
            keys.RETRYING: self._is_retry or "is_reissued" in setting,
        }
        if self._target.holds_tasks:
            configurable[keys.TASK_RUNNER] = partial(limits.for_calls, self._graph.settings.for_all)
        if "failure" in setting:
            failed, error = setting["failure"]
            if not isinstance(error, str):
                error = self._values.load_error(error)
            configurable[keys.NODE_ERROR] = NodeError(failed, error)
        if self._chunks.subgraphs:
            configurable[keys.STREAM] = pregel.stream_of(self._chunks.put, self._chunks.modes)
        config |= {"run_name": self._given.node, "callbacks": [*level.callbacks, *self._handlers()]}
        manager = pregel.callback_manager(config)
        if trace := setting.get("trace"):
            manager.parent_run_id = trace[0]
            manager.add_tags([f"graph:step:{self._given.step}"], inherit=False)
        return config | {"callbacks": manager}

    def _runtime(self, config: Any) -> Runtime[Any]:
        setting, given, configurable = self._setting, self._given, config["configurable"]
        if "drain" in setting:
            self._control.request_drain(setting["drain"])
        return Runtime(
            # LangGraph gives a node None for an empty context.
            context=pregel.as_context(self._graph.root.graph, self._call.context) or None,
            store=self._graph.root.graph.store,
            stream_writer=self._chunks.write_custom if self._has_readers else lambda _: None,
            previous=setting.get("previous"),
            execution_info=ExecutionInfo(
                checkpoint_id=given.checkpoint_id,
                checkpoint_ns=configurable["checkpoint_ns"],
                task_id=given.task_id,
                thread_id=configurable.get("thread_id"),
                run_id=setting.get("run_id"),
            ),
            server_info=pregel.server_info(config),
            control=self._control,
        )

    def _handlers(self) -> list[Any]:
        handlers = self._chunks.handlers()
        # In one process, the handler would know these from earlier steps, and not stream them.
        if "messages" in self._chunks.modes and self._has_readers:
            handlers[0].seen.update(message_ids_in_state(self._channels))
        return handlers

    def _read_state(self) -> Any:
        return pregel.node_input(self._target.node, self._channels, self._managed, self._pad)

    def _state_for_sent_node(self) -> Any:
        """A tool asks for the state. Note it as its input, so that messages it returns are not new."""
        state = self._read_state()
        if (attempt := current_attempt.get()) and attempt.node:
            attempt.recorded_input.node_input = NodeInput.copy_of(
                state, appended_to(self._target.level.graph.channels)
            )
            attempt.meter.add_input(state)
        return state

    def _null_resume(self, consume: bool = False) -> Any:
        if consume and self._resume:
            self._effects["took_resume"] = True
            return self._resume.pop()
        return self._resume[0] if self._resume else None

    async def _task_calls(self, task: PregelExecutableTask) -> pregel.TaskCalls:
        """The tasks that this one calls run here, and save their results as they finish."""
        setting, configurable = self._setting, task.config["configurable"]
        place = {"checkpoint_ns": setting["loop_ns"], "checkpoint_id": self._given.checkpoint_id}
        config: Any = {"configurable": {"thread_id": configurable.get("thread_id"), **place}}
        saver = None if setting["unsaved"] else self._saver
        saved = None
        if saver and (setting["may_have_run"] or self._is_retry):
            saved = await saver.aget_tuple(config)
        modes = self._chunks.modes if self._has_readers else ()
        return pregel.TaskCalls(
            self._target.level.graph,
            config,
            checkpoint_version=setting["checkpoint_version"],
            pending_writes=[
                write
                for write in (saved and saved.pending_writes) or ()
                if write[0] != NULL_TASK_ID
            ],
            channels=self._channels,
            managed=self._managed,
            pad=self._pad,
            checkpointer=saver,
            store=self._graph.root.graph.store,
            stream=pregel.stream_of(self._chunks.put, modes),
        )

    def _result(self, raised: Exception | None) -> TaskResult:
        node, dump, specs = self._given.node, self._values.dump, self._target.level.graph.channels
        own = (write for write in self._writes if write[0] not in (ERROR, NO_WRITES))
        writes = list(
            graph_changes.without_unknown_nodes(self._target.level.graph.nodes, specs, own)
        )
        # Give new messages their ids here, so that the result and the step's row have them.
        # A message that LangGraph rejects is no failure of the node: the loop raises that.
        with suppress(Exception):
            pregel.ensure_message_ids(specs, writes)

        def packed(name: str, value: Any) -> Typed:
            part = "A Send" if name == SENDS else f"The key {name!r}"
            return dump(value, f"{part} from the node {node!r}")

        result = TaskResult(sends.dump_writes(writes, packed))
        if isinstance(raised, GraphInterrupt):
            result.interrupts = dump(raised.args[0], f"The interrupt of the node {node!r}")
        elif isinstance(raised, ParentCommand):
            result.parent_command = dump(raised.args[0], f"The Command from the node {node!r}")
        elif raised:
            result.error = self._values.dump_error(raised)
        overwritten = {name for name, _ in writes if type(specs.get(name)) is LastValue}
        mutated = self._channels.mutated(set() if raised else overwritten, node)
        result.mutated = mutated or None
        effects = self._effects | {
            "reduced": self._channels.only_reduced(mutated, list(self._writes)),
            "streamed": list(self._chunks.message_ids),
            "visited": self._replay and sorted(pregel.visited_by(self._replay)),
            "drain": self._control.drain_reason,
        }
        result.effects = {key: value for key, value in effects.items() if value} or None
        return result


def known_metadata(target: Target, call: PrivatePart) -> dict[str, Any]:
    """What every worker has of a node's metadata, so that its input need not hold it."""
    return target.metadata | (call.config.get("metadata") or {})


def known_configurable(target: Target, call: PrivatePart) -> dict[str, Any]:
    """The same for its `configurable`, which may hold secrets."""
    known: dict[str, Any] = target.level.configurable | call.config["configurable"]
    return known


class _Attempt:
    """Gives a node Temporal's attempt and first time, where LangGraph would begin anew."""

    def __init__(self, runnable: Any, info: activity.Info) -> None:
        self._runnable = runnable
        self._info = info

    async def ainvoke(self, input: Any, config: Any) -> Any:
        runtime = config["configurable"][keys.RUNTIME]
        counted = replace(
            runtime.execution_info,
            node_attempt=self._info.attempt,
            node_first_attempt_time=self._info.scheduled_time.timestamp(),
        )
        patch = {keys.RUNTIME: runtime.override(execution_info=counted)}
        config = config | {"configurable": config["configurable"] | patch}
        return await self._runnable.ainvoke(input, config)
