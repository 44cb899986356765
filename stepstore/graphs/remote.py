"""`store.remote`: a graph that runs on Temporal's workers, called from a backend."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from stepstore._util.concurrency import in_thread
from stepstore._util.text import escape_id
from stepstore.checkpoints.serde import AllowedTypes, StrictSerializer
from stepstore.errors import ConfigurationError, NotFoundError, ThreadBusyError
from stepstore.graphs.chunks import is_interrupt
from stepstore.graphs.config import config_of_run, config_of_thread, names_thread
from stepstore.graphs.methods import MODES, GraphMethods, modes_of
from stepstore.graphs.run_stream import Run, RunStream, outcome_of, wait_until_closed
from stepstore.graphs.values import Values
from stepstore.graphs.workflow import WORKFLOW_TYPE
from stepstore.history_sink.graph_payloads import Request
from stepstore.sessions.remote_ids import remote_workflow_id
from stepstore.streams.reader import StreamReader

_MEMO = "stepstore"
_MODES = (*MODES, "retries")
_OPTIONS = {"context", "debug", "durability", "interrupt_after", "interrupt_before", "output_keys"}


class RemoteGraph(GraphMethods):
    """A graph of a worker's `store.graphs`. Each call is a workflow, which outlives its caller."""

    most_events = 4000
    """A run continues as new at about this length, where it still replays in a few seconds."""

    def __init__(
        self,
        name: str,
        client: Client,
        task_queue: str,
        streams: StreamReader,
        was_deleted: Callable[[str, datetime], Awaitable[bool]],
        keep_chunks: timedelta,
        allowed_types: AllowedTypes,
    ) -> None:
        self.name = name
        self._client = client
        self._task_queue = task_queue
        self._streams = streams
        self._was_deleted = was_deleted
        self._keep_chunks = keep_chunks
        self._serialized = Values(StrictSerializer(allowed_types))

    async def ainvoke(
        self,
        input: Any,
        config: RunnableConfig | None = None,
        *,
        stream_mode: str | Sequence[str] = "values",
        **options: Any,
    ) -> Any:
        """Run the graph until it ends or is interrupted. The arguments are LangGraph's."""
        if stream_mode == "values":
            return await self._run(input, config, True, (), **options)
        return [each async for each in self._run(input, config, True, stream_mode, **options)]

    def astream(
        self,
        input: Any,
        config: RunnableConfig | None = None,
        *,
        stream_mode: str | Sequence[str] | None = None,
        **options: Any,
    ) -> RunStream:
        """Run the graph, and give its chunks as they are made. The arguments are LangGraph's."""
        return self._run(input, config, False, stream_mode, **options)

    def _run(
        self,
        input: Any,
        config: Any,
        invokes: bool,
        stream_mode: Any,
        subgraphs: bool = False,
        version: str = "v1",
        **options: Any,
    ) -> RunStream:
        options = {key: value for key, value in options.items() if value is not None}
        if unknown := sorted(options.keys() - _OPTIONS):
            raise ConfigurationError(
                f"A remote graph does not take {unknown[0]!r}. Besides stream_mode, subgraphs and "
                f"version, it takes {', '.join(sorted(_OPTIONS))}."
            )
        if version not in ("v1", "v2"):
            raise ConfigurationError(f"There is no stream version {version!r}. Use v1 or v2.")
        modes = None if stream_mode is None else modes_of(stream_mode, _MODES)
        stream = None if modes == () else uuid4()
        arguments = {
            "input": input,
            "config": config_of_run(config),
            "options": options,
            "invokes": invokes,
            "modes": modes,
            "subgraphs": bool(subgraphs),
            "stream": stream,
            "version": version,
            "keep": self._keep_chunks,
            "most_events": self.most_events,
        }
        # Only the worker knows which classes it may call.
        if left_out := self._serialized.left_out([options.get("context"), arguments["config"]]):
            arguments["left_out"] = left_out
        memo = {
            "stream": stream and stream.hex,
            "modes": modes,
            "tagged": isinstance(stream_mode, list),
            "subgraphs": bool(subgraphs),
            "version": version,
            "keep": self._keep_chunks.total_seconds(),
        }

        async def start() -> Run:
            handle = await self._start("run", arguments, memo)
            return Run(partial(outcome_of, handle, self._serialized), memo)

        return RunStream(start, self._streams, self._serialized)

    def join(
        self,
        config: RunnableConfig,
        *,
        stream_mode: str | Sequence[str] | None = None,
        subgraphs: bool | None = None,
        after: str | None = None,
    ) -> RunStream:
        """Follow the thread's latest run. Await this for its output, or iterate for its chunks.

        `stream_mode` and `subgraphs` choose among what the run's own caller asked for. `after`
        is the `cursor` of an earlier reader; without it, the chunks start at the first.
        """
        if stream_mode is not None:
            modes_of(stream_mode, _MODES)
        find = partial(self._latest_run, config_of_thread(config))
        return RunStream(find, self._streams, self._serialized, stream_mode, subgraphs, after)

    async def cancel(self, config: RunnableConfig) -> bool:
        """Stop the thread's run, and wait until it has ended. False if it had none."""
        found = await self._describe(config_of_thread(config))
        if not found or found.status != WorkflowExecutionStatus.RUNNING:
            return False
        first = found.raw_info.first_run_id or None
        try:
            await self._client.get_workflow_handle(found.id, first_execution_run_id=first).cancel()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return False
        await wait_until_closed(self._client.get_workflow_handle(found.id, run_id=found.run_id))
        return True

    async def _latest_run(self, config: Any) -> Run:
        found = await self._describe(config)
        memo = await found.memo_value(_MEMO, None) if found else None
        name = str(config["configurable"]["thread_id"])
        if found and found.close_time and await self._was_deleted(name, found.start_time):
            found = None
        if not (found and memo and memo["method"] == "run"):
            # Temporal has dropped the run, or an update or a deletion has come after it.
            snapshot = await self.aget_state(config)
            if snapshot.metadata is None:
                raise NotFoundError(f"Thread {escape_id(name)} has had no run to join.")
            return Run.over(snapshot)
        handle = self._client.get_workflow_handle(found.id, run_id=found.run_id)
        has_expired = False
        is_over = found.close_time and found.status != WorkflowExecutionStatus.CONTINUED_AS_NEW
        if memo["stream"] and is_over and found.close_time:
            is_old = datetime.now(UTC) - found.close_time > timedelta(seconds=memo["keep"])
            has_expired = is_old or not await self._streams.exists(Run.stream_of(memo))
        return Run(partial(outcome_of, handle, self._serialized), memo, has_expired)

    async def _describe(self, config: Any) -> WorkflowExecutionDescription | None:
        try:
            return await self._client.get_workflow_handle(workflow_id_of(config)).describe()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None

    async def _ask(self, method: str, config: Any, arguments: Mapping[str, Any]) -> Any:
        handle = await self._start(method, {"config": config_of_thread(config), **arguments}, {})
        return await outcome_of(handle, self._serialized)

    def _values(self) -> Values:
        return self._serialized

    async def _start(self, method: str, arguments: dict[str, Any], memo: dict[str, Any]) -> Any:
        workflow_id = workflow_id_of(arguments["config"])
        if method not in ("run", "update_state"):
            workflow_id += f"/read/{uuid4()}"
        typed = await in_thread(self._serialized.dump, arguments, f"The call of {self.name!r}")
        start = partial(
            self._client.start_workflow,
            WORKFLOW_TYPE,
            Request(self.name, method, typed).pack(),
            id=workflow_id,
            task_queue=self._task_queue,
            memo={_MEMO: {"v": 1, "graph": self.name, "method": method, **memo}},
        )
        try:
            try:
                handle = await start()
            except WorkflowAlreadyStartedError as busy:
                # A chunk reaches its reader before the run has closed, and the answer may too.
                earlier = self._client.get_workflow_handle(workflow_id, run_id=busy.run_id)
                if not await self._has_streamed_interrupt(await earlier.describe()):
                    raise
                await wait_until_closed(earlier)
                handle = await start()
        except WorkflowAlreadyStartedError:
            thread = escape_id(str(arguments["config"]["configurable"]["thread_id"]))
            raise ThreadBusyError(
                f"Thread {thread} has a run already. Follow it with join(config), or stop it with "
                "cancel(config)."
            ) from None
        return self._client.get_workflow_handle(workflow_id, run_id=handle.result_run_id)

    async def _has_streamed_interrupt(self, run: WorkflowExecutionDescription) -> bool:
        """If so, it ends with its current superstep."""
        memo = await run.memo_value(_MEMO, {})
        if not memo.get("stream"):
            return False
        chunks = await self._streams.latest(Run.stream_of(memo))
        return await in_thread(lambda: any(is_interrupt(each, memo["version"]) for each in chunks))


def workflow_id_of(config: Any) -> str:
    """Temporal keeps a workflow id to one open run, and so a thread too."""
    if not names_thread(config["configurable"]):
        return f"stepstore-call/{uuid4()}"
    return remote_workflow_id(str(config["configurable"]["thread_id"]))
