"""A remote run, as its caller or a later reader follows it."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Self
from uuid import UUID

from langgraph.types import StateSnapshot
from temporalio import exceptions
from temporalio.client import WorkflowFailureError, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from stepstore import errors
from stepstore._util.concurrency import compute
from stepstore.graphs.chunks import load_chunk
from stepstore.graphs.values import Values
from stepstore.history_sink.graph_payloads import Answer
from stepstore.streams.reader import StreamReader
from stepstore.upstream import pregel

logger = logging.getLogger("stepstore")

_PASSING = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED)
_CURSOR = re.compile(r"([0-9a-f]{32})\.(\d{1,9})\.(\d{1,9})")


@dataclass(frozen=True, slots=True)
class Run:
    output: Callable[[], Awaitable[Any]]
    memo: dict[str, Any]
    """What its caller asked to have streamed."""
    has_expired: bool = False

    @classmethod
    def over(cls, snapshot: StateSnapshot) -> Self:
        """A run of which only the thread's state is left."""

        async def output() -> Any:
            if not snapshot.interrupts:
                return snapshot.values
            values = snapshot.values if isinstance(snapshot.values, dict) else {}
            return {**values, pregel.INTERRUPT: list(snapshot.interrupts)}

        memo: dict[str, Any] = {
            "stream": None,
            "modes": [],
            "tagged": False,
            "subgraphs": False,
            "version": "v1",
        }
        return cls(output, memo, has_expired=True)

    @staticmethod
    def stream_of(memo: dict[str, Any]) -> UUID:
        return UUID(memo["stream"])


class RunStream:
    """Iterate over it for a run's chunks, or await it for the run's output.

    Leaving it does not stop the run.
    """

    cursor: str | None
    """Names the last chunk given. `join(config, after=cursor)` goes on with the next."""
    expired: bool
    """Whether the run's chunks are gone. It is known once this has been awaited or iterated."""

    def __init__(
        self,
        find: Callable[[], Awaitable[Run]],
        streams: StreamReader,
        values: Values,
        stream_mode: str | Sequence[str] | None = None,
        subgraphs: bool | None = None,
        after: str | None = None,
    ) -> None:
        if after is not None and not _CURSOR.fullmatch(str(after)):
            raise errors.ConfigurationError("`after` takes the `cursor` of an earlier reader.")
        self.cursor, self.expired = after, False
        self._find = find
        self._finding = asyncio.Lock()
        self._run: Run | None = None
        self._streams = streams
        self._values = values
        self._stream_mode = stream_mode
        self._subgraphs = subgraphs
        self._chunks = self._read()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._output().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        """Stop following the run."""
        await self._chunks.aclose()

    async def _found(self) -> Run:
        # One task may await this while another iterates, and finding a new run starts it.
        async with self._finding:
            if self._run is None:
                self._run = await self._find()
                self.expired = self._run.has_expired
            return self._run

    async def _output(self) -> Any:
        return await (await self._found()).output()

    async def _read(self) -> AsyncGenerator[Any, None]:
        run = await self._found()
        shape = _Shape(run.memo, self._stream_mode, self._subgraphs)
        if run.has_expired or not run.memo["stream"]:
            yield shape.of_output(await run.output(), run.has_expired)
            return
        shape.check_recorded()
        stream, position, skipped = Run.stream_of(run.memo), 0, 0
        if self.cursor and (found := _CURSOR.fullmatch(self.cursor)):
            if found[1] != stream.hex:
                raise errors.NotFoundError(
                    "The thread has had another run since that cursor. Join without `after`."
                )
            position, skipped = int(found[2]), int(found[3])
        output = asyncio.ensure_future(run.output())
        try:
            batches: Any = self._streams.follow(stream, position, output)
            async with aclosing(batches):
                async for at, chunks in batches:
                    for count, (ns, mode, data) in enumerate(chunks, 1):
                        if (at, count) > (position, skipped) and shape.wants(ns, mode):
                            value = await compute(
                                len(data[1]), load_chunk, self._values, mode, data
                            )
                            self.cursor = f"{stream.hex}.{at}.{count}"
                            yield shape.of(tuple(ns), mode, value)
            await output
        finally:
            if not output.cancel() and not output.cancelled():
                output.exception()  # A reader that has left is not told of a failure.


class _Shape:
    """Which chunks a reader gets, and in which of LangGraph's forms."""

    def __init__(self, memo: dict[str, Any], stream_mode: Any, subgraphs: bool | None) -> None:
        self._memo = memo
        self._is_tagged = memo["tagged"] if stream_mode is None else isinstance(stream_mode, list)
        self._subgraphs = memo["subgraphs"] if subgraphs is None else subgraphs
        modes = memo["modes"] if stream_mode is None else stream_mode
        self._modes = [modes] if isinstance(modes, str) else modes
        """None for the graph's default mode, which only the worker knows."""

    def check_recorded(self) -> None:
        recorded = self._memo["modes"] or ["updates"]
        missing = [mode for mode in self._modes or () if mode not in (*recorded, "retries")]
        if missing or self._subgraphs > self._memo["subgraphs"]:
            raise errors.ConfigurationError(
                f"This run does not stream {missing[0] if missing else 'its subgraphs'}. Its "
                f"caller chose stream_mode={list(recorded)}, subgraphs={self._memo['subgraphs']}."
            )

    def wants(self, ns: Sequence[str], mode: str) -> bool:
        # The tasks that a node calls write under its namespace, and reach every reader.
        is_heard = self._subgraphs or not ns or not self._memo["subgraphs"]
        return is_heard and (mode != "retries" if self._modes is None else mode in self._modes)

    def of(self, ns: tuple[str, ...], mode: str, data: Any) -> Any:
        if self._memo["version"] == "v2":
            return data
        parts = [*([ns] if self._subgraphs else []), *([mode] if self._is_tagged else []), data]
        return tuple(parts) if parts[1:] else data

    def of_output(self, output: Any, has_expired: bool) -> Any:
        """The one chunk of a run that has no others: its output, as the last of its values."""
        if self._memo["version"] == "v2":
            return {
                "type": "values",
                "ns": (),
                "data": output.value,
                "interrupts": output.interrupts,
            }
        if self._is_tagged or self._modes in ([], (), ["values"], ("values",)):
            if has_expired:
                logger.warning("The chunks of a run have expired. Its reader gets the final state.")
            return self.of((), "values", output)
        if has_expired:
            raise errors.ChunksExpiredError(output)
        raise errors.ConfigurationError(
            "This run was started by ainvoke, so it streams nothing. Use `await join(config)`."
        )


async def outcome_of(handle: WorkflowHandle[Any, Any], values: Values) -> Any:
    """What the workflow's graph returned. Raises what it raised."""
    try:
        answer = Answer.unpack(await _result(handle))
    except WorkflowFailureError as failure:
        cause = failure.cause
        if isinstance(cause, exceptions.CancelledError | exceptions.TerminatedError):
            raise errors.RunCancelledError("The run was stopped before it had ended.") from failure
        if not isinstance(cause, exceptions.ApplicationError):
            raise errors.StepstoreError(f"The run's workflow failed: {cause}") from failure
        if not (cause.details and (found := Answer.read(cause.details[0]))):
            is_setup = cause.type == errors.ConfigurationError.__name__
            kind = errors.ConfigurationError if is_setup else errors.StepstoreError
            raise kind(cause.message) from failure
        answer = found
    return await compute(len(answer.value[1]) if answer.value else 0, values.value_of, answer)


async def wait_until_closed(handle: WorkflowHandle[Any, Any]) -> None:
    try:
        await _result(handle)
    except WorkflowFailureError:
        return


async def _result(handle: WorkflowHandle[Any, Any]) -> Any:
    while True:
        try:
            return await handle.result()
        except RPCError as error:
            if error.status not in _PASSING:
                raise
        await asyncio.sleep(1)
