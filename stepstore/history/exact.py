"""A step's exact values, read from the blobs that its row pins."""

from collections.abc import Iterable, Sequence
from typing import Any
from uuid import UUID

from temporalio.converter import ActivitySerializationContext

from stepstore._util.concurrency import compute
from stepstore.graph_runs.payloads import GraphPayload, TaskInput, TaskResult
from stepstore.history.records import Step
from stepstore.history_sink.agent_plugins import with_whole_prompt
from stepstore.history_sink.details import StepDetails
from stepstore.history_sink.nodes import member, outcome_of, received_by
from stepstore.sessions.records import INPUT_KINDS
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.driver import from_content
from stepstore.storage_driver.reader import BlobReader
from stepstore.upstream.channels import ERROR, INTERRUPT
from stepstore.values import plain


class ExactValues:
    def __init__(self, reader: BlobReader, converters: Converters) -> None:
        self._reader = reader
        self._converters = converters

    async def input(self, step: Step) -> Any:
        """What a `step` received. None unless it ran as an activity; see `store.input_at`."""
        value = await self.argument(step)
        if given := TaskInput.read(value):
            return await given.received(self._reader.contents)
        return received_by(value) if value is not None and step._location.is_node else value

    async def argument(self, step: Step) -> Any:
        """The whole input of a `step`'s activity, with the config that Temporal's plugin adds."""
        return await self._value(step, step._location.input) if step._location.input else None

    async def delta(self, step: Step) -> Any:
        """The exact update that a `step` returned, as plain data."""
        if step.kind in INPUT_KINDS and step._location.input:
            given = await self.input(step)
            is_prompt = str(step.kind) == "carried" and not step._location.is_node
            return with_whole_prompt(given) if is_prompt else given
        if not step._location.result or step.error:
            return step.delta
        if step.kind != "activity":
            return plain.update_of(await self._writes(step))
        value = await self._value(step, step._location.result)
        return outcome_of(value)[1] if step._location.is_node else value

    async def interrupts(self, step: Step) -> list[Any]:
        """What an interrupted `step` asked: each interrupt's `id` and `value`."""
        if not step._location.result or step.error or not step._location.is_node:
            return []
        if step.kind != "activity":
            asked = (value for name, value in await self._writes(step) if name == INTERRUPT)
            return [item for value in asked for item in plain.typed_value(value)]
        value = await self._value(step, step._location.result)
        if result := TaskResult.read(value):
            return list(plain.typed_value(result.interrupts)) if result.interrupts else []
        return list(member(value, "langgraph_interrupts") or [])

    async def error(self, step: Step) -> str | None:
        """A `step`'s exact error text, also where SQL shows only its type."""
        return await self._error(step, step.error, step._location.result)

    async def details(self, steps: Sequence[Step]) -> list[StepDetails]:
        """The system prompts and the tools of each of some `steps`, read together."""
        blobs = [step._location.details for step in steps]
        contents = await self._reader.contents(set(filter(None, blobs)))
        unpacked = {blob: StepDetails.unpack(content) for blob, content in contents.items()}
        return [unpacked[blob] if blob else StepDetails() for blob in blobs]

    async def preload(self, steps: Iterable[Step]) -> None:
        """Fetch what some `steps` returned in one query, so that reading each finds it cached."""
        blobs = (
            (step.kind in INPUT_KINDS and step._location.input) or step._location.result
            for step in steps
        )
        await self._reader.read_many(set(filter(None, blobs)), as_bases=False)

    async def readable(self, data: bytes) -> Any:
        """The `data` of a payload that `store.graphs` put in Temporal's history, as plain data."""
        return await GraphPayload.unpack(data).readable(self._reader.contents)

    async def _error(self, step: Step, copy: str | None, blob: UUID | None) -> str | None:
        if not (copy and blob):
            return copy
        if step.kind == "activity":
            return str(await self._value(step, blob))
        writes = plain.unpack_writes(await self._reader.read(blob))[2]
        return next((str(plain.typed_value(v)) for name, v in writes if name == ERROR), copy)

    async def _writes(self, step: Step) -> list[tuple[str, plain.Typed]]:
        assert step._location.result
        return plain.unpack_writes(await self._reader.read(step._location.result))[2]

    async def _value(self, step: Step, blob: UUID) -> Any:
        content = await self._reader.read(blob)
        payload = await from_content(content)
        converter = self._converters.of(step.namespace)
        if context := step._location.codec_context:
            converter = converter.with_context(ActivitySerializationContext(**context))
            if converter.payload_codec:
                (payload,) = await converter.payload_codec.decode([payload])
        return await compute(
            len(content), plain.payload_value, payload, converter.payload_converter
        )
