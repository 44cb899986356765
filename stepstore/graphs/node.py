"""Runs one node, or one Functional API task, in its activity, as LangGraph's loop would have."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from langgraph.channels.base import BaseChannel
from langgraph.channels.last_value import LastValue
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt, NodeError, ParentCommand
from langgraph.runtime import ExecutionInfo, RunControl, Runtime
from langgraph.types import PregelExecutableTask
from temporalio import activity

from stepstore._util.concurrency import compute
from stepstore._util.text import from_bytes
from stepstore.checkpoints import sends
from stepstore.graphs.catalog import RegisteredGraph, Target
from stepstore.graphs.channels import ReceivedChannels
from stepstore.graphs.chunks import NodeChunks, held_message_ids
from stepstore.graphs.failures import only_exceptions
from stepstore.graphs.records import Audience
from stepstore.graphs.storage import GraphStorage
from stepstore.history_sink.attempt import current_attempt
from stepstore.history_sink.graph_payloads import TaskInput, TaskResult
from stepstore.history_sink.messages.held import Held
from stepstore.history_sink.values import Typed
from stepstore.upstream import pregel
from stepstore.upstream.langgraph import appended_to

# In plain LangGraph a retry calls its tasks anew, since their numbers go on counting.
_CALLS_IN_AN_ATTEMPT = 1_000_000


class NodeRun:
    @classmethod
    async def prepare(
        cls,
        graph: RegisteredGraph,
        target: Target,
        given: TaskInput,
        storage: GraphStorage,
        failures: int,
    ) -> Self:
        state = await storage.state_of(given)
        return cls(graph, target, given, state, storage, failures)

    def __init__(
        self,
        graph: RegisteredGraph,
        target: Target,
        given: TaskInput,
        state: dict[str, Typed],
        storage: GraphStorage,
        failures: int,
    ) -> None:
        assert given.setting and given.thread is not None
        self._graph, self._target, self._given = graph, target, given
        self._values = graph.values
        self._info = activity.info()
        self._setting = setting = self._values.load(given.setting)
        specs = target.level.graph.channels
        self._channels = ReceivedChannels(specs, state, self._values, storage.lists, given.thread)
        self._managed = {k: spec for k, spec in specs.items() if not isinstance(spec, BaseChannel)}
        self._size = self._channels.size + len(given.argument[1] if given.argument else b"")
        self._writes: deque[tuple[str, Any]] = deque()
        self._own_writes_from = 0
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
        private = (thread, setting["private"]) if "private" in setting else None
        self._saver = storage.checkpointer(graph, private)
        self._audience = Audience(*setting["audience"])
        self._is_heard = self._audience.subgraphs or not setting["loop_ns"]
        self._chunks = NodeChunks(graph, self._audience, partial(storage.add_chunks, thread))
        self._control = RunControl()
        self._replay = pregel.replay_state(*setting["replay"]) if "replay" in setting else None

    async def finish(self) -> tuple[TaskResult, Exception | None]:
        """The result, and the exception if the node failed."""
        task = await compute(self._size, self._task)
        raised: Exception | None = None
        async with self._chunks.flowing(self._given.node, task.config):
            try:
                with only_exceptions():
                    await pregel.run_task(task, partial(self._task_calls, task))
            except Exception as error:
                raised = error
        if (attempt := current_attempt.get()) and attempt.node:
            returned = raised.args[0].update if isinstance(raised, ParentCommand) else None
            attempt.meter.read_result([returned, *(value for _, value in self._writes)])
        result = await compute(self._size, self._result, raised)
        return result, raised if result.error else None

    def _task(self) -> PregelExecutableTask:
        given, target = self._given, self._target
        config = self._config()
        node = target.node
        if node is None:
            runnable: Any = pregel.get_runnable_for_task(target.task.func)
        elif given.role == "routers":
            first, *rest = node.writers
            note = pregel.RunnableCallable(self._skip_writes, trace=False, recurse=False)
            runnable = pregel.RunnableSeq(first, note, *rest)
            config["run_name"] = f"{given.node} routers"
        else:
            runnable = node.node
        argument = self._values.load(given.argument) if given.argument else self._read_state()
        if (attempt := current_attempt.get()) and attempt.node:
            held = argument if node else next(iter(argument[0]), argument[1])
            appended = appended_to(target.level.graph.channels) if node else None
            attempt.given.held = Held.copy_of(held, appended)
            attempt.meter.set_input(*([argument] if node else [*argument[0], argument[1]]))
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
            writers=node.flat_writers if node else (),
            timeout=None if given.role == "routers" else self._setting.get("timeout"),
        )

    def _config(self) -> Any:
        setting, level = self._setting, self._target.level
        config: Any = {key: value for key, value in setting["config"].items() if value is not None}
        config["metadata"] = self._target.metadata | config["metadata"]
        configurable = config["configurable"] = level.configurable | config["configurable"]
        path = config["metadata"]["langgraph_path"]
        is_sent = self._given.role == "node" and len(path) == 3 and path[-1] is False
        configurable |= {
            pregel.TASK_ID: self._given.task_id,
            pregel.SEND: self._writes.extend,
            pregel.READ: pregel.reader(
                self._channels, self._managed, self._pad, self._writes, self._channels.fresh_reads
            ),
            pregel.READ_STATE: self._state_for_sent_node if is_sent else None,
            pregel.CHECKPOINTER: self._saver,
            pregel.SCRATCHPAD: self._pad,
            pregel.RUNTIME: self._runtime(configurable),
            pregel.REPLAY_STATE: self._replay,
            pregel.RETRYING: self._info.attempt > 1,
        }
        if "failure" in setting:
            failed, error = setting["failure"]
            if not isinstance(error, str):
                error = self._values.load_error(error)
            configurable[pregel.NODE_ERROR] = NodeError(failed, error)
        if self._audience.subgraphs:
            configurable[pregel.STREAM] = pregel.stream_of(self._chunks.put, self._audience.modes)
        config |= {"run_name": self._given.node, "callbacks": [*level.callbacks, *self._handlers()]}
        return config | {"callbacks": pregel.callback_manager(config)}

    def _runtime(self, configurable: dict[str, Any]) -> Runtime[Any]:
        setting, given = self._setting, self._given
        if "drain" in setting:
            self._control.request_drain(setting["drain"])
        return Runtime(
            context=setting.get("context"),
            store=self._graph.root.graph.store,
            stream_writer=self._write_custom,
            previous=setting.get("previous"),
            execution_info=ExecutionInfo(
                checkpoint_id=given.checkpoint_id,
                checkpoint_ns=configurable["checkpoint_ns"],
                task_id=given.task_id,
                thread_id=configurable.get("thread_id"),
                run_id=setting.get("run_id"),
            ),
            server_info=setting.get("server_info"),
            control=self._control,
        )

    def _handlers(self) -> list[Any]:
        modes, subgraphs, put = self._audience.modes, self._audience.subgraphs, self._chunks.put
        handlers: list[Any] = []
        if "messages" in modes:
            handlers.append(pregel.StreamMessagesHandler(put, subgraphs, parent_ns=()))
            # In one process, the handler would have met these in earlier steps.
            if self._is_heard:
                handlers[0].seen.update(held_message_ids(self._channels))
        if "tools" in modes:
            handlers.append(pregel.StreamToolCallHandler(put, subgraphs, parent_ns=()))
        return handlers

    def _write_custom(self, data: Any) -> None:
        if self._is_heard and "custom" in self._audience.modes:
            ns = get_config()["configurable"]["checkpoint_ns"].split("|")[:-1]
            self._chunks.put((tuple(ns), "custom", data))

    def _read_state(self) -> Any:
        assert self._target.node
        return pregel.node_input(self._target.node, self._channels, self._managed, self._pad)

    def _state_for_sent_node(self) -> Any:
        """A tool may return much of the state that it asks for, and that is then not new."""
        state = self._read_state()
        if (attempt := current_attempt.get()) and attempt.node:
            attempt.given.held = Held.copy_of(state, appended_to(self._target.level.graph.channels))
        return state

    def _null_resume(self, consume: bool = False) -> Any:
        if consume and self._resume:
            self._effects["took_resume"] = True
            return self._resume.pop()
        return self._resume[0] if self._resume else None

    def _skip_writes(self, output: Any) -> Any:
        """The workflow has made the writes so far. The routers only need to see them."""
        self._own_writes_from = len(self._writes)
        return output

    async def _task_calls(self, task: PregelExecutableTask) -> pregel.TaskCalls:
        """The tasks that this one calls run here, and save their results as they finish."""
        setting, configurable = self._setting, task.config["configurable"]
        place = {"checkpoint_ns": setting["loop_ns"], "checkpoint_id": self._given.checkpoint_id}
        config: Any = {"configurable": {"thread_id": configurable.get("thread_id"), **place}}
        saver = None if setting["unsaved"] else self._saver
        saved = None
        if saver and (setting["may_have_run"] or self._info.attempt > 1):
            saved = await saver.aget_tuple(config)
        modes = self._audience.modes if self._is_heard else ()
        return pregel.TaskCalls(
            self._target.level.graph,
            config,
            checkpoint_version=setting["checkpoint_version"],
            pending_writes=[
                write
                for write in (saved and saved.pending_writes) or ()
                if write[0] != pregel.NULL_TASK_ID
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
        writes = list(self._writes)[self._own_writes_from :]
        writes = [write for write in writes if write[0] not in (pregel.ERROR, pregel.NO_WRITES)]
        # Ids that are drawn here are in history, and so in the step's row and in every replay.
        # A message that LangGraph rejects is no failure of the node: the workflow raises that.
        with suppress(Exception):
            pregel.ensure_message_ids(specs, writes)

        def packed(name: str, value: Any) -> Typed:
            part = {sends.CHANNEL: "A Send", pregel.RETURN: "The result"}.get(name)
            return dump(value, f"{part or f'The key {name!r}'} from the node {node!r}")

        sent = iter(sends.shrink(packed(*write) for write in writes if write[0] == sends.CHANNEL))
        result = TaskResult(
            [(k, next(sent) if k == sends.CHANNEL else packed(k, value)) for k, value in writes]
        )
        if isinstance(raised, GraphInterrupt):
            result.interrupts = dump(raised.args[0], f"The interrupt of the node {node!r}")
        elif isinstance(raised, ParentCommand):
            result.parent_command = dump(raised.args[0], f"The Command from the node {node!r}")
        elif raised:
            result.error = self._values.dump_error(raised)
        result.chunks = self._chunks.kept() or None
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


class _Attempt:
    """Gives a node Temporal's attempt and first time, where LangGraph would begin anew."""

    def __init__(self, runnable: Any, info: activity.Info) -> None:
        self._runnable = runnable
        self._info = info

    async def ainvoke(self, input: Any, config: Any) -> Any:
        runtime = config["configurable"][pregel.RUNTIME]
        counted = replace(
            runtime.execution_info,
            node_attempt=self._info.attempt,
            node_first_attempt_time=self._info.scheduled_time.timestamp(),
        )
        patch = {pregel.RUNTIME: runtime.override(execution_info=counted)}
        config = config | {"configurable": config["configurable"] | patch}
        return await self._runnable.ainvoke(input, config)
