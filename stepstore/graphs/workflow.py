"""The workflow behind `store.remote`."""

import asyncio
from functools import partial
from typing import Any

from langgraph.types import GraphOutput
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from stepstore.errors import TooLargeError
from stepstore.graphs.call import GraphCall
from stepstore.graphs.chunks import pack_chunk
from stepstore.graphs.failures import as_message
from stepstore.graphs.records import Audience
from stepstore.history_sink.graph_payloads import Answer, Request
from stepstore.history_sink.values import typed_value
from stepstore.upstream import pregel

WORKFLOW_TYPE = "stepstore.graph"


@workflow.defn(name=WORKFLOW_TYPE, sandboxed=False)
class GraphWorkflow:
    @workflow.run
    async def run(self, data: bytes) -> bytes:
        try:
            request = Request.unpack(data)
        except Exception as error:
            raise ApplicationError(str(error), type=type(error).__name__) from None
        call = GraphCall(request.graph)
        try:
            arguments = call.values.load(request.arguments)
            if request.method == "run":
                answer = await _Run(call, request, arguments).finish()
            else:
                answer = await call.ask(request.method, arguments.pop("config"), arguments)
        except Exception as error:
            answer = Answer(error=call.values.dump_error(error))
        try:
            packed = call.packed(answer, f"The graph's {'error' if answer.error else 'output'}")
        except TooLargeError as error:
            answer = Answer(error=call.values.dump_error(error))
            packed = answer.pack()
        if answer.error:
            described = typed_value(answer.error)
            raise ApplicationError(as_message(described["message"]), packed, type=described["name"])
        return packed


class _Run:
    def __init__(self, call: GraphCall, request: Request, arguments: dict[str, Any]) -> None:
        self._call = call
        self._request = request
        self._arguments = arguments
        call.values.check_whole(arguments.get("left_out", ()))
        call.pause_after = arguments["most_events"]
        self._graph, self._config = call.bind(arguments["config"], arguments.get("carried"))
        modes = arguments["modes"]
        call.audience = Audience(
            (self._graph.stream_mode,) if modes is None else tuple(modes),
            arguments["subgraphs"],
            arguments["stream"],
            arguments["version"],
            arguments["keep"],
        )
        self._output: Any = None
        self._interrupts: list[Any] = []

    async def finish(self) -> Answer:
        call = self._call
        if call.audience.stream:
            call.outbox.open_stream()
        task = call.start(self._stream())
        try:
            while not task.done():
                await workflow.wait_condition(lambda: task.done() or call.is_paused)
                if not task.done() and (carried := call.carry()):
                    self._continue_as_new(carried)
        except asyncio.CancelledError:
            task.cancel()
            await workflow.wait([task])
            raise
        try:
            task.result()
        finally:
            await call.outbox.flush_chunks()
        if workflow.unsafe.is_replaying():
            return Answer()
        output = call.with_ordered_interrupts(self._result())
        return Answer(call.values.dump(output, "The graph's output"))

    async def _stream(self) -> None:
        call, audience, arguments = self._call, self._call.audience, self._arguments
        pack = partial(pack_chunk, call.values, self._graph, audience.version)
        if call.is_catching_up:
            call.on_continue = self._note_output
        modes: Any = dict.fromkeys([*audience.modes, "values", "updates"])
        options = arguments["options"]
        if arguments["invokes"]:
            options = {"output_keys": self._graph.output_channels, **options}
        chunks: Any = self._graph.astream(
            arguments.pop("input", None),
            self._config,
            stream_mode=[mode for mode in modes if mode != "retries"],
            subgraphs=audience.subgraphs,
            **options,
        )
        async for chunk in chunks:
            ns, mode, data = chunk if audience.subgraphs else ((), *chunk)
            if not ns and mode == "values":
                self._output = data
            elif not ns and mode == "updates" and isinstance(data, dict):
                self._interrupts += data.get(pregel.INTERRUPT, ())
            if mode in audience.modes and not (mode == "custom" and call.is_catching_up):
                call.outbox.add_chunk((ns, mode, data), pack)

    def _note_output(self, output: Any) -> None:
        self._output = output

    def _result(self) -> Any:
        """What `ainvoke` gives."""
        output, interrupts, keys = self._output, self._interrupts, self._graph.output_channels
        if "output_keys" not in self._arguments["options"] and not isinstance(keys, str) and output:
            output = {key: value for key, value in output.items() if key in keys}
        if self._call.audience.version == "v2":
            value = pregel.as_part(self._graph, ((), "values", output))["data"]
            return GraphOutput(value, tuple(interrupts))
        if not interrupts:
            return output
        return {**(output if isinstance(output, dict) else {}), pregel.INTERRUPT: interrupts}

    def _continue_as_new(self, carried: dict[str, Any]) -> None:
        request = self._request
        if not workflow.unsafe.is_replaying():
            arguments = self._arguments | {"carried": carried}
            request.arguments = self._call.values.dump(arguments, "The graph's state")
        workflow.continue_as_new(self._call.packed(request, "What the run hands to the next"))
