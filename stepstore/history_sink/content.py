"""Puts a step's input, result and error into its row: exact in blobs, and copied for SQL."""

import dataclasses
from collections.abc import Callable
from uuid import UUID

from temporalio.api.common.v1 import Payload
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import ApplicationError

from stepstore._util.concurrency import LARGE, compute
from stepstore._util.credentials import Credentials
from stepstore.conversations.node_input import NodeInput
from stepstore.conversations.tool_runs import ToolRuns, edited_calls
from stepstore.database import UnitOfWork
from stepstore.history_sink import repository
from stepstore.history_sink.copy_policy import contained
from stepstore.history_sink.details import StepDetails
from stepstore.history_sink.nodes import Node, outcome_of
from stepstore.history_sink.recorded_input import RecordedInput
from stepstore.history_sink.recorder import Recorder, add_durations, input_key, input_row
from stepstore.history_sink.rows import AttemptRow
from stepstore.sessions.records import RunContext
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.driver import to_content
from stepstore.storage_driver.writer import BlobWriter
from stepstore.values.plain import json_payload, payload_value


def describe_error(error: BaseException) -> tuple[str, str]:
    """An error's type and message."""
    if isinstance(error, ApplicationError):
        return error.type or type(error).__name__, error.message
    return type(error).__name__, Credentials(error).mask_text(str(error))


class ActivityContent:
    """Fills one activity's row, and then writes the blobs that it needs."""

    def __init__(
        self,
        writer: BlobWriter,
        converters: Converters,
        recorder: Recorder,
        threshold: int,
        row: AttemptRow,
        run: RunContext,
        context: ActivitySerializationContext,
    ) -> None:
        assert run.workflow
        self.result_content: bytes | None = None
        self._batch = writer.batch()
        self._recorder = recorder
        self._recorded = RecordedInput()
        self._inputs: list[AttemptRow] = []
        self._on_commit: list[Callable[[], None]] = []
        self._threshold = threshold
        self._row = row
        self._input_blobs: tuple[UUID, ...] = ()
        self._session, self._workflow = run.session, run.workflow
        self._converter = converters.of(context.namespace).with_context(context)
        if converters.needs_context(context.namespace):
            row.codec_context = dataclasses.asdict(context)

    async def commit(self, work: UnitOfWork | None = None) -> None:
        if self._row.input and self._input_blobs:
            work = work or UnitOfWork()
            repository.pin_input_values(work, self._row.input, self._input_blobs)
        await self._batch.commit(await self._with_inputs(work))
        for callback in self._on_commit:
            callback()

    async def set_input(self, given: Payload | UUID, node: Node | None) -> None:
        self._input_blobs = node.input_blobs if node else ()
        self._row.input = given if isinstance(given, UUID) else (await self._add(given))[0]

    async def add_input(self, recorded: RecordedInput, *, again: bool = False) -> None:
        """Call it after `set_input`. With `again`, this attempt has stored its inputs already."""
        self._recorded, row = recorded, self._row
        row.loaded_at = recorded.loaded_at
        if again or recorded.has_saver or row.inherited_from or not row.input:
            return
        # Only a run's first state is all new, and so may be much work.
        size = LARGE + 1 if recorded.opens else 0
        state, remember = await self._recorder.row_for_state(
            row, self._session, recorded.node_input.state, size, opens=recorded.opens
        )
        self._on_commit.append(remember)
        if state:
            state.input, state.codec_context = row.input, row.codec_context
            self._inputs.append(state)
        for answer in recorded.resumes:
            (payload,) = self._converter.payload_converter.to_payloads([answer])
            value = payload_value(payload, self._converter.payload_converter)
            resume = input_row(row, "resume")
            resume.input, _ = await self._add(payload)
            resume.key = input_key(
                "resume", str(row.checkpoint_id), self._session.digest(payload.data).hex
            )
            resume.step, resume.codec_context = None, row.codec_context
            await self._recorder.add_update(
                resume, self._session, value, payload.ByteSize(), NodeInput()
            )
            self._inputs.append(resume)

    async def set_result(self, payload: Payload, size: int, is_node: bool) -> None:
        """The caller gives the `size` of the payload's data, since each look at that copies it."""
        row, threshold = self._row, self._threshold
        value = await compute(size, payload_value, payload, self._converter.payload_converter)
        row.status, update, is_all = outcome_of(value) if is_node else ("completed", value, True)
        exact = await self._recorder.add_update(
            row, self._session, update, size, self._recorded.node_input, self._inputs
        )
        if not (exact and is_all) or size >= threshold or payload.ByteSize() >= threshold:
            row.result, self.result_content = await self._add(payload)

    async def set_tool_runs(self, runs: ToolRuns) -> None:
        """Call it after `set_result`."""
        add_durations(self._row, self._session, runs)
        with contained():
            if calls := edited_calls(runs, self._recorded.node_input):
                row = await self._recorder.row_for_edited_calls(
                    self._row, self._session, calls, self._inputs
                )
                row.input, _ = await self._add(json_payload(calls))
                row.codec_context = self._row.codec_context
                self._inputs.append(row)

    async def set_details(self, details: StepDetails) -> None:
        remember = await self._recorder.details.add(self._batch, self._row, self._session, details)
        self._on_commit.append(remember)

    async def set_error(self, kind: str, message: str) -> None:
        if not await self._recorder.policy.copy_error(
            self._row, self._session.namespace, kind, message
        ):
            self._row.result, _ = await self._add(json_payload(f"{kind}: {message}"))

    async def _with_inputs(self, work: UnitOfWork | None) -> UnitOfWork | None:
        if self._inputs or self._recorded.labels:
            work = work or UnitOfWork()
            await self._recorder.add_labels(work, self._session, self._recorded.labels)
            if self._inputs:
                repository.add_saver_steps(work, self._inputs)
        return work

    async def _add(self, payload: Payload) -> tuple[UUID, bytes]:
        if self._row.codec_context and self._converter.payload_codec:
            (payload,) = await self._converter.payload_codec.encode([payload])
        content = await to_content(payload)
        ciphertext = bool(self._row.codec_context)
        return await self._batch.add(self._workflow, content, ciphertext=ciphertext), content


NewContent = Callable[[AttemptRow, RunContext, ActivitySerializationContext], ActivityContent]
"""`ActivityContent`, with the store's own arguments given."""
