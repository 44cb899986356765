"""A step's exact values, read from the blobs that its row pins."""

from collections.abc import Collection
from typing import Any
from uuid import UUID

from temporalio.converter import ActivitySerializationContext

from stepstore._util.concurrency import compute
from stepstore.conversations.held import Held
from stepstore.history_sink import values
from stepstore.history_sink.agent_plugins import with_whole_prompt
from stepstore.history_sink.given import Given, given_to
from stepstore.history_sink.graph_payloads import GraphPayload, TaskInput, TaskResult
from stepstore.history_sink.nodes import Node, member, outcome_of, received_by
from stepstore.history_sink.records import INPUT_KINDS, Step
from stepstore.sessions.labels import LabelKeys
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.driver import from_content
from stepstore.storage_driver.reader import BlobReader


class ExactValues:
    def __init__(self, reader: BlobReader, converters: Converters) -> None:
        self._reader = reader
        self._converters = converters

    async def input(self, step: Step) -> Any:
        """What a `step` received. None unless it ran as an activity; see `store.state_at`."""
        value = await self.argument(step)
        if given := TaskInput.read(value):
            return await given.received(self._read_blobs)
        return received_by(value) if value is not None and step._location.is_node else value

    async def given(self, node: Node | None, argument: Any, keys: LabelKeys) -> Given:
        """What a `node` was given, from its activity's stored `argument`. Labels have these `keys`."""
        given = given_to(node, [argument], keys)
        if task := TaskInput.read(argument):
            given.held = Held(await task.received(self._read_blobs))
        return given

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
            return values.update_of(await self._writes(step))
        value = await self._value(step, step._location.result)
        return outcome_of(value)[1] if step._location.is_node else value

    async def interrupts(self, step: Step) -> list[Any]:
        """What an interrupted `step` asked: each interrupt's `id` and `value`."""
        if not step._location.result or step.error or not step._location.is_node:
            return []
        if step.kind != "activity":
            asked = (value for name, value in await self._writes(step) if name == "__interrupt__")
            return [item for value in asked for item in values.typed_value(value)]
        value = await self._value(step, step._location.result)
        if result := TaskResult.read(value):
            return list(values.typed_value(result.interrupts)) if result.interrupts else []
        return list(member(value, "langgraph_interrupts") or [])

    async def error(self, step: Step) -> str | None:
        """A `step`'s exact error text, also where SQL shows only its type."""
        return await self._error(step, step.error, step._location.result)

    async def readable(self, data: bytes) -> Any:
        """The `data` of a payload that `store.graphs` put in Temporal's history, as plain data."""
        return await GraphPayload.unpack(data).readable(self._read_blobs)

    async def _read_blobs(self, ids: Collection[UUID]) -> dict[UUID, bytes]:
        return {key: blob.content for key, blob in (await self._reader.read_many(ids)).items()}

    async def _error(self, step: Step, copy: str | None, blob: UUID | None) -> str | None:
        if not (copy and blob):
            return copy
        if step.kind == "activity":
            return str(await self._value(step, blob))
        writes = values.unpack_writes(await self._reader.read(blob))[2]
        return next((str(values.typed_value(v)) for name, v in writes if name == "__error__"), copy)

    async def _writes(self, step: Step) -> list[tuple[str, values.Typed]]:
        assert step._location.result
        return values.unpack_writes(await self._reader.read(step._location.result))[2]

    async def _value(self, step: Step, blob: UUID) -> Any:
        content = await self._reader.read(blob)
        payload = await from_content(content)
        converter = self._converters.of(step.namespace)
        if context := step._location.codec_context:
            converter = converter.with_context(ActivitySerializationContext(**context))
            if converter.payload_codec:
                (payload,) = await converter.payload_codec.decode([payload])
        return await compute(
            len(content), values.payload_value, payload, converter.payload_converter
        )
