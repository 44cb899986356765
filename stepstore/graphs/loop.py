"""LangGraph's loop as it runs in a workflow: one for the graph, and one for each subgraph call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from langgraph.channels.delta import DeltaChannel
from langgraph.channels.untracked_value import UntrackedValue
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import PregelExecutableTask

from stepstore.checkpoints.records import Address
from stepstore.errors import ConfigurationError
from stepstore.graphs import blocking
from stepstore.graphs.catalog import Target
from stepstore.graphs.channels import repeat_reads, value_of, with_value
from stepstore.graphs.chunks import held_message_ids
from stepstore.graphs.dispatch import run_in_activity
from stepstore.graphs.proxies import CacheProxy, StoreProxy
from stepstore.graphs.records import SharedValue
from stepstore.history_sink.values import Typed
from stepstore.upstream import pregel

if TYPE_CHECKING:
    from stepstore.graphs.call import GraphCall

_TRIGGERS = ("branch:", "join:", pregel.TASKS)
_FROM_ACTIVITIES = {"messages", "custom", "tools"}
# Workflows replay the local activities that follow from this number, so it must not change.
_RESULTS_BETWEEN_PAUSES = 100


@dataclass(frozen=True, slots=True)
class CallSite:
    """The workflow code that is running, which may call a graph or a task."""

    call: "GraphCall"
    loop: "WorkflowLoop | None" = None
    target: Target | None = None

    def __call__(self, input: Any, **options: Any) -> "WorkflowLoop":
        return WorkflowLoop(self, input, **options)


class WorkflowLoop(pregel.HostedLoop):
    def __init__(self, site: CallSite, input: Any, *, store: Any, cache: Any, **options: Any):
        self.call, self._parent = site.call, site.loop
        self._caller = site.loop if site.target and not site.target.is_subgraph else None
        """The loop of the entrypoint, or other code, that called this graph."""
        self.level = site.call.graph.root
        if site.target:
            self.level = site.target.level_of(options["nodes"])
            _check_nested(site.target, options["config"], options["stream"].modes)
        if store is not None and not isinstance(store, StoreProxy):
            store = StoreProxy(store, self.call.outbox, _forbid_continuing)
        cache = None if cache is None else CacheProxy(cache, self.call.outbox)
        super().__init__(input, store=store, cache=cache, **options)
        self.ns: str = self.config["configurable"].get("checkpoint_ns") or ""
        self._shared: dict[str, SharedValue] = {}
        self._mutated: dict[str, Any] = {}
        """For each channel that was changed in place, its version then."""
        self._mutated_by_nodes: set[str] = set()
        """Those that a node's own code has changed in this superstep."""
        self._own_stream = options["stream"]
        """That of its caller alone. `stream` also leads to the readers of the graphs around it."""
        self._is_streamed = bool(self._caller) and not pregel.is_invoked(self.level.graph, options)
        self._is_unrepeatable = False
        """Something has happened in this superstep that its stored writes do not bring back."""
        self._results_reused = 0

    @property
    def made_checkpoint(self) -> bool:
        """Whether the current checkpoint is new, so that nothing can have run from it before."""
        return self.checkpoint["id"] != self.checkpoint_id_saved

    @property
    def address(self) -> Address:
        return Address(*self.call.saver.thread_of(self.config), self.checkpoint["id"])

    async def __aenter__(self) -> Self:
        saver, parent = self.call.saver, self._parent
        # With `checkpointer=True` a namespace has no task id, and lasts as long as the thread.
        if parent and parent.made_checkpoint and self.level.graph.checkpointer is not True:
            saver.known_empty.add(saver.thread_of(self.config)[1])
        await super().__aenter__()
        self.call.loops.append(self)
        if parent and self.call.audience.subgraphs and "messages" in self.call.audience.modes:
            # An earlier run streamed what a resumed subgraph holds. Only its activities meet that.
            self.call.note_streamed(held_message_ids(self.channels))
        return self

    async def __aexit__(self, kind: Any, error: Any, traceback: Any) -> bool | None:
        self.call.loops.remove(self)
        if isinstance(error, GraphInterrupt) and not self._parent:
            self.call.interrupts = error.args[0]
        # A next run would count the retries from zero, and an entrypoint would call this again.
        has_failed = error and not isinstance(error, GraphBubbleUp)
        if self._parent and (has_failed or (self._caller and not self._can_be_called_again)):
            self._parent.forbid_continuing()
        is_handled = None
        try:
            is_handled = await super().__aexit__(kind, error, traceback)
        finally:
            # GeneratorExit may come from the garbage collector, in another workflow's thread.
            if kind is not GeneratorExit:
                try:
                    await self.call.outbox.flush()
                except Exception:
                    if error is None or is_handled:
                        raise
        return is_handled

    def start(self, proceed: Callable[[], None]) -> None:
        if carried := self.call.carried_loops.pop(self.ns, None):
            self._continue(carried, proceed)
        else:
            self.call.resume.asked.update(self.pending_interrupts())
            proceed()

    def tick(self) -> bool:
        try:
            return super().tick()
        finally:
            self.is_muted = False
            if self.call.resume.asked and (asked := self.pending_interrupts()):
                self.call.resume.forget_if_dropped(asked, self.tasks)

    def after_tick(self) -> None:
        for task_id, *_ in self.checkpoint_pending_writes if self.call.resume.asked else ():
            self.call.resume.asked.pop(task_id, None)
        self._is_unrepeatable = False
        self._mutated_by_nodes.clear()
        super().after_tick()

    async def aaccept_push(self, task: Any, write_idx: int, call: Any = None) -> Any:
        task = await super().aaccept_push(task, write_idx, call)
        if task and task.writes and task.cache_key:
            # A result from the cache is yet to be serialized, and the caller may change it.
            values = self.call.values
            task = replace(task, writes=values.load(values.dump(task.writes, "A cached result")))
        if task and task.writes:
            # A resumed entrypoint goes through all its finished tasks, and never has to wait.
            self._results_reused += 1
            if self._results_reused % _RESULTS_BETWEEN_PAUSES == 0:
                await self.call.outbox.outside(_nothing, "Nothing")
        return task

    async def run_task(
        self, task: PregelExecutableTask, configurable: dict[str, Any], run_here: pregel.RunHere
    ) -> Any:
        try:
            if function := self.functions.pop(task.id, None):
                site: Any = pregel.loop_factory.get()
                target = site.target.target_of(function)
            else:
                target = self.level.targets[task.name]
            if target.in_workflow:
                output = await self._run_in_workflow(target, task, configurable, run_here)
            else:
                task.writes.clear()
                self.call.saver.in_activities.add(task.id)
                output = await run_in_activity(self, target, task)
        except BaseException:
            self.forbid_continuing()
            raise
        if any(self._is_stored_in_part(name) for name, _ in task.writes):
            self.forbid_continuing()
        return output

    async def _run_in_workflow(
        self,
        target: Target,
        task: PregelExecutableTask,
        configurable: dict[str, Any],
        run_here: pregel.RunHere,
    ) -> Any:
        # A subgraph flushes by itself, and an input is applied to no value that is still queued.
        is_subgraph = target.runnable and target.levels
        if not (is_subgraph or (task.name == START and not self._has(DeltaChannel))):
            await self.call.outbox.flush()
        configurable = {**configurable, pregel.CALL: blocking.either_way(configurable[pregel.CALL])}
        commands = _Commands()
        local = replace(task, proc=target.runnable) if target.runnable else task
        if target.has_routers:
            writers: Any = [*target.node.writers[:1], commands]  # type: ignore[union-attr]
            local = replace(local, writers=writers)
        self.call.running.add(task.id)
        try:
            with pregel.setting(pregel.loop_factory, CallSite(self.call, self, target)):
                output = await run_here(local, configurable)
            if target.has_routers:
                await run_in_activity(self, target, task, routes=commands or [output])
            return output
        finally:
            self.call.running.discard(task.id)

    async def share(self, reads: list[str] | str) -> list[SharedValue]:
        """The state for an activity. Once this returns, the checkpoint before it is durable."""
        shared = []
        for name, channel in self.channels.items():
            is_internal = name.startswith(_TRIGGERS) or name == START
            if (is_internal and name != reads and name not in reads) or not channel.is_available():
                continue
            version, old = self._version(name), self._shared.get(name)
            if not old or old.version != version:
                is_stored = self.checkpointer and not self._is_mutated(name)
                checkpoint = self.address if is_stored else None
                value = SharedValue(name, value_of(channel), version, checkpoint)
                self._shared[name] = value
                self.call.outbox.add_value(value)
            shared.append(self._shared[name])
        await self.call.outbox.flush()
        return shared

    def mutate(self, name: str, value: Any) -> None:
        if name in self._mutated_by_nodes:
            raise ConfigurationError(
                f"Two nodes of one superstep changed the key {name!r} in place, and each had its "
                "own copy. Return the change as an update, and give the key a reducer."
            )
        self._mutated_by_nodes.add(name)
        self._set(name, value)

    def reduce_in_place(self, name: str, result: Typed, updates: list[Any], times: int) -> None:
        """A reducer made `result` in an activity. Unlike a node's change, that can be repeated."""
        if self._is_mutated(name):
            repeat_reads(self.channels[name], updates, times)
            self._shared.pop(name, None)
        else:
            self._set(name, self.call.values.load(result))

    @property
    def can_continue(self) -> bool:
        """Whether another run could go on from the store, and do nothing twice."""
        is_saved = self.checkpointer is not None and self.durability != "exit"
        goes_back = self.is_replaying or (self._parent and self._replay_state)
        return is_saved and not (goes_back or self._is_unrepeatable or self._is_streamed)

    @property
    def _can_be_called_again(self) -> bool:
        """Whether its last checkpoint gives a second call all that the first one got."""
        has_own_checkpoints = self.checkpointer and self.level.graph.checkpointer is not True
        return bool(has_own_checkpoints) and not self._is_streamed

    def forbid_continuing(self) -> None:
        """Keep the run from continuing as new until this superstep has ended."""
        self._is_unrepeatable = True

    def carry(self) -> dict[str, Any]:
        """What that run needs besides the checkpoint."""
        unfinished = (task for task in self.tasks.values() if task.id in self.call.running)
        waiting = (task for task in self.tasks.values() if not task.writes)
        pads = {t.id: t.config["configurable"][pregel.SCRATCHPAD] for t in (*unfinished, *waiting)}
        replay = self._replay_state
        return {
            "stop": self.stop,
            "values": {
                name: value_of(channel)
                for name, channel in self.channels.items()
                if channel.is_available()
                and (self._is_stored_in_part(name) or self._is_mutated(name))
            },
            "resumes": {task_id: pad.resume for task_id, pad in pads.items() if pad.resume},
            "resuming": self.config["configurable"].get(pregel.RESUMING),
            "replay": replay and (replay.checkpoint_id, sorted(pregel.visited_by(replay))),
        }

    def _continue(self, carried: dict[str, Any], proceed: Callable[[], None]) -> None:
        self.is_muted, self.stop = True, carried["stop"]
        answered = {pregel.NULL_TASK_ID, *carried["resumes"]}
        writes = self.checkpoint_pending_writes
        writes[:] = [w for w in writes if w[1] != pregel.RESUME or w[0] not in answered]
        writes += [(task_id, pregel.RESUME, given) for task_id, given in carried["resumes"].items()]
        self.config["configurable"][pregel.RESUMING] = True
        proceed()
        for name, value in carried["values"].items():
            self._set(name, value)
        configurable = self.config["configurable"]
        # Only an entrypoint runs again what it had begun, and must find its graphs where they were.
        configurable[pregel.RESUMING] = carried["resuming"] or pregel.PREVIOUS in self.channels
        if carried["replay"]:
            configurable[pregel.REPLAY_STATE] = pregel.replay_state(*carried["replay"])
        # Its caller missed the earlier run's chunks, and it may be that no node writes again.
        self.last_values = self.read_output()
        if self._parent:
            self._own_stream((self.checkpoint_ns, "values", self.last_values))
        else:
            self.call.on_continue(self.last_values)

    @property
    def _replay_state(self) -> pregel.ReplayState | None:
        return self.config["configurable"].get(pregel.REPLAY_STATE)

    def _set(self, name: str, value: Any) -> None:
        self.channels[name] = with_value(self.channels[name], value)  # type: ignore[index]
        self._mutated[name] = self._version(name)
        self._shared.pop(name, None)
        # In one process the change shows in this chunk too, which may become the graph's output.
        if not isinstance(self.output_keys, str) and name in (self.last_values or ()):
            self.last_values[name] = self.channels[name].get()

    def _version(self, name: str) -> Any:
        return self.checkpoint["channel_versions"].get(name)

    def _is_mutated(self, name: str) -> bool:
        return name in self._mutated and self._mutated[name] == self._version(name)

    def _is_stored_in_part(self, name: str) -> bool:
        """LangGraph stores no UntrackedValue, and also takes those out of a Send's argument."""
        if name == pregel.TASKS:
            return self._has(UntrackedValue)
        return isinstance(self.channels.get(name), UntrackedValue)

    def _has(self, kind: type) -> bool:
        return any(isinstance(channel, kind) for channel in self.channels.values())


class _Commands(list[Any]):
    """A writer that keeps the Command which a subgraph sent to its parent."""

    def invoke(self, command: Any, config: Any) -> None:
        self.append(command)


def _check_nested(caller: Target, config: Any, modes: set[str]) -> None:
    if pregel.TASK_ID not in config["configurable"]:
        problem = "with a thread of its own"
    elif asked := sorted(modes & _FROM_ACTIVITIES):
        problem = f"with the stream mode {asked[0]}"
    else:
        return
    raise ConfigurationError(
        f"{caller.name!r} runs in the workflow, where it cannot call a graph {problem}. "
        "Call that graph in a @task or in a node."
    )


def _forbid_continuing() -> None:
    """After continue-as-new, the workflow code that is running would use the Store again."""
    site: Any = pregel.loop_factory.get()
    if site and site.loop:
        site.loop.forbid_continuing()


async def _nothing() -> None:
    return None
