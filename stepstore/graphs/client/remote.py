"""`store.remote`: a graph that runs on Temporal's workers, called from a backend."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import GraphOutput

from stepstore._util.concurrency import compute, in_thread
from stepstore._util.text import escape_id
from stepstore.errors import NotFoundError
from stepstore.graph_runs.payloads import Answer
from stepstore.graph_runs.records import IfBusy, RunRow, Streamed
from stepstore.graphs.call import Call, PrivatePart, make_call
from stepstore.graphs.client import as_subgraph
from stepstore.graphs.client.as_subgraph import ParentTask
from stepstore.graphs.client.run_stream import Cursor, FoundRun, RunStream
from stepstore.graphs.client.runs import RemoteRuns, session_without_thread
from stepstore.graphs.config import config_of_thread, normalized, only_address, run_name, thread_of
from stepstore.graphs.methods import GraphMethods
from stepstore.graphs.outcomes import missing_output
from stepstore.graphs.stream_shape import modes_of, streamed_for
from stepstore.graphs.takeover.old_workflow import OldWorkflow
from stepstore.graphs.values import Values
from stepstore.streams.reader import StreamReader
from stepstore.upstream.channels import INTERRUPT
from stepstore.values.serializer import AllowedTypes, StrictSerializer

Modes = str | Sequence[str]


class RemoteGraph(GraphMethods):
    """A graph of a worker's `store.graphs`. Each call is a run, which outlives its caller.

    Besides LangGraph's arguments, a call takes `if_busy`, for a thread that has a run: `reject`,
    `enqueue`, `interrupt` or `rollback`. The `run_id` of its config is the run's id.
    """

    def __init__(
        self, name: str, runs: RemoteRuns, streams: StreamReader, allowed_types: AllowedTypes
    ) -> None:
        self.name = name
        self._runs = runs
        self._streams = streams
        self._serialized = Values(StrictSerializer(allowed_types))

    async def ainvoke(
        self,
        input: Any,
        config: RunnableConfig | None = None,
        *,
        stream_mode: Modes = "values",
        if_busy: IfBusy = "reject",
        **options: Any,
    ) -> Any:
        """Run the graph until it ends or is interrupted."""
        options |= {"invokes": True, "if_busy": if_busy}
        if stream_mode == "values":
            return await self._run(input, config, (), options)
        return [each async for each in self._run(input, config, stream_mode, options)]

    def astream(
        self,
        input: Any,
        config: RunnableConfig | None = None,
        *,
        stream_mode: Modes | None = None,
        if_busy: IfBusy = "reject",
        **options: Any,
    ) -> RunStream:
        """Run the graph, and give its chunks as they are made. It starts when it is first read."""
        return self._run(input, config, stream_mode, options | {"if_busy": if_busy})

    async def start(
        self,
        input: Any,
        config: RunnableConfig | None = None,
        *,
        stream_mode: Modes | None = None,
        if_busy: IfBusy = "reject",
        **options: Any,
    ) -> RunStream:
        """Like `astream`, but it returns once the run is durable, and needs no worker for that."""
        stream = self.astream(input, config, stream_mode=stream_mode, if_busy=if_busy, **options)
        await stream._found()
        return stream

    def join(
        self,
        config: RunnableConfig | None,
        *,
        run_id: object = None,
        stream_mode: Modes | None = None,
        subgraphs: bool | None = None,
        after: str | None = None,
    ) -> RunStream:
        """Follow a run. Await this for its output, or iterate for its chunks.

        It is the run of that `run_id`, or that of the cursor `after`, or else the thread's latest.
        `stream_mode` and `subgraphs` choose among what the run's own caller asked for. `after`
        is the `cursor` of an earlier reader; without it, the chunks start at the first.
        """
        if stream_mode is not None:
            modes_of(stream_mode)
        cursor = None if after is None else Cursor.parse(after)
        find = partial(self._find, config, *_thread_and_name(config, run_id), cursor)
        return RunStream(find, self._streams, self._serialized, stream_mode, subgraphs, cursor)

    async def cancel(self, config: RunnableConfig | None, *, run_id: object = None) -> bool:
        """Stop the run of that `run_id`, or else the one that has the thread, and wait for its end.

        False if there was no such run, or if it had ended by itself. Queued runs go on.
        """
        thread, name = _thread_and_name(config, run_id)
        runs = self._runs
        find = partial(runs.find, thread, name) if name else partial(runs.first_in_queue, thread)
        run = await runs.with_takeover(thread, find)
        if run is None or run.has_ended:
            return False
        ended = await runs.stop(run)
        await runs.first_in_queue(thread)
        return bool(ended and ended.stop)

    def _run(self, input: Any, config: Any, stream_mode: Any, options: dict[str, Any]) -> RunStream:
        streamed_for(stream_mode, False, options.get("version") or "v1")  # Refused at the call.
        options = options | {"stream_mode": stream_mode}
        parent = None
        if as_subgraph.is_from_node(config):
            parent, config = ParentTask.of(config), as_subgraph.detached(config, self._serialized)
        if parent:
            config["configurable"]["thread_id"] = parent.child_thread
            options.setdefault("context", parent.context(self._serialized))

        async def submit(input: Any) -> RunRow:
            call = await self._call("run", input, config, options)
            return await self._runs.submit(call, parent.thread if parent else None)

        async def start() -> FoundRun:
            return await self._found(await submit(input), config)

        async def start_or_resume() -> FoundRun:
            assert parent
            run = await self._runs.find(parent.child_thread, None)
            if run is None:
                run = await submit(input)
            elif run.status == "interrupted":
                waiting = as_subgraph.interrupts_in(await self._output(run, config))
                run = await submit(parent.resume(waiting))
            elif run.has_ended and run.status != "completed":
                run = await submit(None if run.checkpoint_id else input)
            found = await self._found(run, config)
            return replace(found, output=partial(self._output, run, config, pauses=True), end=None)

        find = start_or_resume if parent else start
        return RunStream(
            find, self._streams, self._serialized, stream_mode or None, options.get("subgraphs")
        )

    async def _call(self, method: str, input: Any, config: Any, options: Mapping[str, Any]) -> Call:
        return await in_thread(
            make_call, self._serialized, self.name, method, input, config, options
        )

    async def _find(
        self, config: Any, thread: str, name: str | None, cursor: Cursor | None
    ) -> FoundRun:
        runs = self._runs

        async def find() -> RunRow | None:
            if name or not cursor:
                return await runs.find(thread, name)
            run = await runs.queue.get(cursor.run)
            is_own = run and (run.namespace, run.thread) == (runs.client.namespace, thread)
            return run if is_own else None

        run = await runs.with_takeover(thread, find)
        if run and not run.is_cleared:
            return await self._found(run, config)
        old = None if run or name else await runs.ended_before_upgrade(thread)
        if old and (cursor is None or cursor.run == old.id):
            return await self._found_in_temporal(old)
        if name or cursor:
            raise NotFoundError(f"Thread {escape_id(thread)} has no such run to join.")
        # Something other than this release's store.graphs may have written the thread.
        if run or (await self.aget_state(config)).metadata is None:
            raise NotFoundError(f"Thread {escape_id(thread)} has had no run to join.")
        output = partial(self._state_as_output, config, "v1")
        return FoundRun(None, None, Streamed([]), output, has_expired=True)

    async def _found(self, run: RunRow, config: Any) -> FoundRun:
        has_expired = False
        if run.streamed.has_chunks and run.ended_ago is not None:
            has_expired = run.ended_ago > run.keep or not await self._streams.exists(run.id)
        output, end = partial(self._output, run, config), partial(self._end, run, config)
        return FoundRun(run.id, run.name, run.streamed, output, has_expired, end)

    async def _found_in_temporal(self, old: OldWorkflow) -> FoundRun:
        async def output() -> Any:
            return await self._value_of(await old.answer())

        has_expired, closed_at = False, old.described.close_time
        if old.streamed.has_chunks and closed_at:
            is_old = datetime.now(UTC) - closed_at > old.keep
            has_expired = is_old or not await self._streams.exists(old.id)
        return FoundRun(old.id, None, old.streamed, output, has_expired)

    async def _value_of(self, answer: Answer) -> Any:
        size = len(answer.value[1]) if answer.value else 0
        return await compute(size, self._serialized.value_of, answer)

    async def _end(self, run: RunRow, config: Any) -> None:
        ended = await self._runs.until_ended(run)
        if not (ended and ended.status in ("completed", "interrupted") and not ended.is_cleared):
            await self._output(ended or run, config)

    async def _output(self, run: RunRow, config: Any, *, pauses: bool = False) -> Any:
        """What the graph returned. Raises what it raised, and if it `pauses` its interrupts too."""
        ended = await self._runs.until_ended(run)
        if ended and ended.output:
            output = await self._value_of(await self._runs.answer(ended.output))
        elif ended and ended.status in ("completed", "interrupted") and not ended.is_cleared:
            place = {"thread_id": ended.thread, "checkpoint_ns": ended.own_ns or ""}
            place |= {"checkpoint_id": ended.checkpoint_id} if ended.checkpoint_id else {}
            given = normalized(config)
            at_its_end = given | {"configurable": given["configurable"] | place}
            output = await self._state_as_output(at_its_end, ended.streamed.version)
        else:
            raise missing_output(ended)
        if pauses and ended.status == "interrupted":
            as_subgraph.pause(as_subgraph.interrupts_in(output))
        return output

    async def _state_as_output(self, config: Any, version: str) -> Any:
        snapshot = await self.aget_state(config)
        if version == "v2":
            return GraphOutput(snapshot.values, snapshot.interrupts)
        if not snapshot.interrupts:
            return snapshot.values
        values = snapshot.values if isinstance(snapshot.values, dict) else {}
        return {**values, INTERRUPT: list(snapshot.interrupts)}

    async def _update(self, config: Any, values: Any, options: Mapping[str, Any]) -> Any:
        call = await self._call("update_state", values, config, {**options, "stream_mode": ()})
        run = await self._runs.submit(call)
        waits = [self._output(run, config), self._runs.require_worker(run)]
        output, watchdog = map(asyncio.ensure_future, waits)
        try:
            await asyncio.wait([output, watchdog], return_when=asyncio.FIRST_COMPLETED)
            return output.result() if output.done() and not watchdog.done() else watchdog.result()
        finally:
            output.cancel()
            watchdog.cancel()

    async def _read(self, method: str, config: Any, arguments: Mapping[str, Any]) -> Any:
        values, what = self._serialized, f"The call of {self.name!r}"
        if as_subgraph.is_from_node(config):
            config = as_subgraph.detached(config, values)
        config = config_of_thread(config)
        address = only_address(config)
        public = {**arguments, "config": address}
        if "before" in public:
            public["before"] = only_address(public["before"])
        # A factory may need the rest to make its graph.
        has_more = config["configurable"] != address["configurable"]
        request = PrivatePart(config).pack(values, what) if has_more else None
        thread = str(thread_of(config))
        answer = await self._runs.read(
            self.name, method, thread, values.dump(public, what), request
        )
        return await self._value_of(answer)

    def _values(self) -> Values:
        return self._serialized


def _thread_and_name(config: Any, run_id: object) -> tuple[str, str | None]:
    """A call without a thread is found by its run id alone."""
    given = normalized(config)
    name = run_name(given.get("run_id") if run_id is None else run_id)
    if name and thread_of(given) is None:
        return session_without_thread(name), name
    return str(thread_of(config_of_thread(config))), name
