"""Every patch of another library and every private name that stepstore uses, by feature.

A name is `module:attribute`, or `module:Class().attribute` for an attribute of an instance. A
function has the parameters that we pass or read. `docs/reference/patches.md` shows the patches.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

SUPPORTED = {
    "temporalio": ">=1.38,<1.39",
    "temporalio-langgraph": ">=0.1,<0.2",
    "langgraph": ">=1.3.6,<1.4",
    "langchain-core": ">=1.9.4,<2",
    "aioboto3": ">=15.5,<16",
}
"""The releases whose private names these are. `pyproject.toml` has the same bounds."""
OPTIONAL = {"openai": ">=2.45,<4", "anthropic": ">=0.120,<3", "langfuse": ">=4,<6"}
"""The same for packages that stepstore does not install. Each has an extra of its name."""


@dataclass(frozen=True, eq=False)
class Feature:
    title: str
    when: str
    """When its names are checked, and its patches made."""
    patches: Mapping[str, str] = field(default_factory=dict)
    """What it replaces for the whole process, with the reason."""
    names: Sequence[str] = ()
    """What it only calls, reads, or overrides in a subclass."""
    needs: Sequence["Feature"] = ()
    is_optional: bool = False
    """Whether it is about a package in OPTIONAL."""


def _in(home: str, *names: str) -> list[str]:
    return [f"{home}:{name}" for name in names]


def _keys(*names: str) -> list[str]:
    return [f"langgraph._internal._constants:CONFIG_KEY_{name}" for name in names]


_LOOP_ARGUMENTS = (
    "input, *, stream, config, store, cache, checkpointer, nodes, specs, "
    "trigger_to_nodes, durability"
)
_UPDATE_ARGUMENTS = (
    "checkpointer, config, saved, checkpoint_config, channels, writes, fork_pending, *, is_first"
)
_PUT_ARGUMENTS = "self, prev, delta_write_futs, config, checkpoint, metadata, new_versions"
_OWN_LOOP = (
    "A graph with one of our savers gets a subclass of the loop, which tells the saver each "
    "write's task and the state that the task was given. Any other graph gets LangGraph's own."
)
_NAMES_UPDATES = "Tells the saver which node `update_state` writes as, for the row in `steps`."
_AROUND_TRIES = "Counts the model calls and tool runs of each try at a task."
_SAME_ON_REPLAY = "Inside a workflow, draws {} from the workflow's seed, so a replay gets the same."
_READS_TOKENS = "Reads the token counts in each response. It changes no request and no response."

SAVERS = Feature(
    "Checkpointers",
    "When you make `store.checkpointer()`, `WorkflowSaver()` or `store.graphs(...)`, or a worker "
    "that has Temporal's LangGraph plugin.",
    patches={
        f"langgraph.pregel.main:SyncPregelLoop({_LOOP_ARGUMENTS})": _OWN_LOOP,
        f"langgraph.pregel.main:AsyncPregelLoop({_LOOP_ARGUMENTS})": _OWN_LOOP,
        "langgraph.pregel.main:Pregel._apply_checkpointer_allowlist(self, checkpointer)": (
            "Tells our savers which graph they serve, and so which classes they may revive. "
            "LangGraph's strict mode would do that for every saver in the process."
        ),
        f"langgraph.pregel.main:_store_or_fork_delta_writes({_UPDATE_ARGUMENTS})": _NAMES_UPDATES,
        f"langgraph.pregel.main:_astore_or_fork_delta_writes({_UPDATE_ARGUMENTS})": _NAMES_UPDATES,
        "langgraph.pregel._runner:run_with_retry(task, retry_policy)": _AROUND_TRIES,
        "langgraph.pregel._runner:arun_with_retry(task, retry_policy, stream, configurable)": (
            f"{_AROUND_TRIES} Under `store.graphs` it also hands each task to its activity."
        ),
    },
    names=[
        *_in(
            "langgraph.pregel._loop",
            "PregelLoop._first(self, *, input_keys, updated_channels)",
            "PregelLoop._put_checkpoint(self, metadata)",
            "PregelLoop.put_writes(self, task_id, writes, *, cached)",
            "PregelLoop().checkpointer_put_writes",
            f"SyncPregelLoop._put_checkpoint_after_previous({_PUT_ARGUMENTS})",
            f"AsyncPregelLoop._put_checkpoint_after_previous({_PUT_ARGUMENTS})",
            "PregelLoop.match_cached_writes(self)",
            "PregelLoop.amatch_cached_writes(self)",
        ),
        *_in(
            "langgraph._internal._serde",
            "curated_core_allowlist()",
            "collect_allowlist_from_schemas(*, schemas, channels)",
        ),
        *_keys(
            "CHECKPOINTER", "DURABILITY", "READ", "READ_STATE", "RESUMING", "RUNTIME", "SCRATCHPAD"
        ),
    ],
)

WORKFLOW_SAVER = Feature(
    "Graphs in a workflow",
    "When you make `WorkflowSaver()`, or a worker that has Temporal's LangGraph plugin.",
    patches={
        "langgraph.pregel._checkpoint:uuid6()": _SAME_ON_REPLAY.format("checkpoint ids"),
        "langgraph.channels.transcript:uuid": _SAME_ON_REPLAY.format("transcript ids"),
        **dict.fromkeys(
            [
                "langgraph.graph.message:uuid",
                "langgraph.graph.ui:uuid4()",
                "langgraph.pregel._messages:uuid",
                "langgraph.pregel._messages:uuid4()",
                "langchain_core.utils.utils:uuid4()",
            ],
            _SAME_ON_REPLAY.format("message ids"),
        ),
        "temporalio.langgraph._activity:cache_lookup(key)": (
            "Notes the tasks that the plugin's cache answers, which `steps` shows as `cached`."
        ),
    },
    names=[
        "temporalio.langgraph._interceptor:_workflow_graphs",
        "temporalio.activity:Info._workflow_task",
        "temporalio.workflow:_Runtime.current()",
        "temporalio.workflow:_Runtime.workflow_is_failure_exception(self, err)",
        "temporalio.worker._workflow_instance:_WorkflowInstanceImpl()._current_activation_error",
    ],
    needs=[SAVERS],
)

CACHE_KEYS = Feature(
    "The task cache of Temporal's LangGraph plugin",
    "When you make a worker that has that plugin.",
    patches={
        "temporalio.langgraph._task_cache:dumps(obj, *, default)": (
            "Prints each message once for the cache's keys, and not at every step. "
            "The keys stay the same."
        )
    },
)

GRAPHS = Feature(
    "store.graphs",
    "When you make `store.graphs(...)`.",
    names=[
        "langgraph._internal._config:get_async_callback_manager_for_config(config)",
        *_keys("NODE_ERROR", "REPLAY_STATE", "RESUME_MAP", "SEND", "STREAM", "TASK_ID"),
        *_in("langgraph._internal._constants", "PULL", "PUSH"),
        "langgraph._internal._replay:ReplayState._visited_ns",
        "langgraph._internal._runnable:RunnableSeq(*, trace_policy)",
        "langgraph._internal._scratchpad:PregelScratchpad(*, step, stop, call_counter, "
        "interrupt_counter, subgraph_counter, resume, get_null_resume)",
        "langgraph._internal._typing:MISSING",
        *_in("langgraph.graph.state", "StateGraph()._output_mapper", "StateGraph()._state_mapper"),
        *_in(
            "langgraph.pregel._algo",
            "_proc_input(proc, managed, channels, *, for_execution, scratchpad, input_cache)",
            "local_read(scratchpad, channels, managed, task, select, fresh)",
            "PregelTaskWrites(path, name, writes, triggers)",
        ),
        "langgraph.pregel._executor:AsyncBackgroundExecutor().semaphore",
        "langgraph.pregel._io:read_channels(channels, select)",
        *_in(
            "langgraph.pregel._loop",
            "AsyncPregelLoop.aaccept_push(self, task, write_idx, call)",
            "AsyncPregelLoop.aschedule_error_handler(self, failed_task, error)",
            "PregelLoop.tick(self)",
            "PregelLoop.after_tick(self)",
            "PregelLoop._emit(self, mode, values)",
            "PregelLoop._reapply_writes_to_succeeded_nodes(self, tasks)",
            "PregelLoop._addressed_checkpoint_superseded",
            *("PregelLoop()._addressed", "PregelLoop()._delta_channels_forced_snapshot"),
            *("PregelLoop()._graph_lifecycle_events", "PregelLoop()._reapplied_task_ids"),
            "PregelLoop()._written_task_ids",
        ),
        *_in(
            "langgraph.pregel._messages",
            "StreamMessagesHandler(stream, subgraphs, *, parent_ns)",
            "ensure_message_ids(channels, writes)",
        ),
        *_in("langgraph.pregel._read", "DEFAULT_BOUND", "PregelNode"),
        "langgraph.pregel._retry:_should_retry_on(retry_policy, exc)",
        "langgraph.pregel._runner:PregelRunner(*, submit, put_writes)",
        "langgraph.pregel._task_status:read_task_statuses(pending_writes)",
        "langgraph.pregel._tools:StreamToolCallHandler(stream, subgraphs, *, parent_ns)",
        "langgraph.pregel._write:ChannelWrite",
        *_in(
            "langgraph.pregel.main",
            "_output(stream_mode, print_mode, stream_subgraphs, getter, empty_exc, version, "
            "output_mapper, state_mapper)",
            "_coerce_context(context_schema, context)",
            "_build_server_info(config, parent_runtime)",
        ),
        "temporalio.worker:Worker()._bridge_worker",
        "temporalio.bridge.worker:Worker.record_activity_heartbeat(self, comp)",
        *_in("temporalio.activity", "_Context.current()", "Info._workflow_task"),
        "temporalio.activity:_Definition.from_callable(fn)",
        "temporalio.workflow:_Runtime.current()",
    ],
    needs=[SAVERS],
)

SERVER = Feature(
    "The Agent Server's API",
    "When a `langgraph.json` is loaded.",
    names=[
        *_keys("STRICT_RESUME"),
        *_in(
            "langgraph_sdk", "Auth._authenticate_handler", "Auth._global_handlers", "Auth._handlers"
        ),
        *_in("langgraph_sdk.runtime", "_ExecutionRuntime", "_ReadRuntime"),
    ],
)

OPENAI, ANTHROPIC = (
    Feature(
        f"Model calls through `{package}`",
        f"At the first step after your program has imported `{package}`, unless "
        "`watch_clients=False`.",
        patches={
            f"{package}._base_client:BaseClient._process_response_data"
            "(self, *, data, cast_to, response)": _READS_TOKENS
        },
        is_optional=True,
    )
    for package in ("openai", "anthropic")
)

BOTOCORE, AIOBOTOCORE = (
    Feature(
        f"Bedrock's Converse through `{package}`",
        f"At the first step after `{package}` has been imported, unless `watch_clients=False`.",
        patches={
            f"{package}.client:{client}._make_api_call(self, operation_name, api_params)": (
                _READS_TOKENS
            )
        },
        names=["botocore.eventstream:EventStream._parse_event(self, event)"],
    )
    for package, client in (("botocore", "BaseClient"), ("aiobotocore", "AioBaseClient"))
)

_NEVER = "Never: the code does without a name that is missing."
INPUT_BLOBS = Feature(
    "Storing a step's input without serializing it again",
    _NEVER,
    names=[
        "temporalio.converter:ExternalStorage._retrieve_payload_sequence(self, payloads)",
        "temporalio.converter._extstore:_REFERENCE_MARKER_KEY",
    ],
)
MORE_THREADS = Feature(
    "More threads for synchronous nodes",
    _NEVER,
    names=[
        "asyncio:BaseEventLoop()._default_executor",
        "concurrent.futures.thread:ThreadPoolExecutor()._thread_name_prefix",
    ],
)
LONGER_ACTIVATIONS = Feature(
    "Time to revive a large state before Temporal's deadlock detector fires",
    _NEVER,
    names=[
        "temporalio.worker:Worker()._workflow_worker",
        "temporalio.worker._workflow:_WorkflowWorker()._deadlock_timeout_seconds",
    ],
)
LANGFUSE = Feature(
    "One Langfuse trace for a run's activities",
    _NEVER,
    names=["langfuse.langchain:CallbackHandler()._runs"],
    is_optional=True,
)

FEATURES = [each for each in list(globals().values()) if isinstance(each, Feature)]
