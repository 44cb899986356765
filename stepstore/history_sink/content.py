"""Puts a step's input, result and error into its row: exact in blobs, and copied for SQL."""

import dataclasses
import logging
from collections.abc import Callable
from copy import deepcopy
from typing import Any
from uuid import UUID

from temporalio.api.common.v1 import Payload
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import ApplicationError

from stepstore._util.concurrency import compute
from stepstore._util.text import sql_safe
from stepstore.database import UnitOfWork
from stepstore.history_sink.nodes import outcome_of
from stepstore.history_sink.rows import AttemptRow
from stepstore.history_sink.sql_copy import copy_for_sql
from stepstore.history_sink.usage import find_usage
from stepstore.history_sink.values import json_payload, payload_value
from stepstore.sessions.namespaces import Namespaces
from stepstore.sessions.records import RunContext
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.driver import to_content
from stepstore.storage_driver.records import Scope
from stepstore.storage_driver.writer import BlobWriter

logger = logging.getLogger("stepstore")


def describe_error(error: BaseException) -> tuple[str, str]:
    """An error's type and message."""
    if isinstance(error, ApplicationError):
        return error.type or type(error).__name__, error.message
    return type(error).__name__, str(error)


class CopyPolicy:
    """Decides what SQL may see."""

    def __init__(
        self,
        namespaces: Namespaces,
        converters: Converters,
        plain_delta: bool | None,
        redact: Callable[[Any], Any] | None,
    ) -> None:
        self._namespaces = namespaces
        self._converters = converters
        self._plain_delta = plain_delta
        self._redact = redact
        self.keeps_copies = plain_delta is True
        """The user wants copies even beside a codec."""
        self.restricts_copies = redact is not None or plain_delta is False

    async def copy_update(self, row: AttemptRow, session: Scope, update: Any, size: int) -> bool:
        """Set the row's delta and usage, and say whether the delta is the exact value."""
        plain = await self.is_plain(session.namespace)

        def copy() -> bool:
            row.usage = find_usage(update, session.digest)
            if update is None:
                return True
            row.delta, row.delta_complete = None, False
            if not plain:
                return False
            try:
                shown = self._redact(deepcopy(update)) if self._redact else update
            except Exception as error:
                # Its message may quote what it was meant to hide.
                logger.warning("`redact` raised %s; that delta is left out.", type(error).__name__)
                return False
            made = copy_for_sql(shown)
            unedited = shown is update or shown == update
            row.delta, row.delta_complete = made.value, made.complete and unedited
            return made.exact and shown is update

        return await compute(size, copy)

    async def copy_error(self, row: AttemptRow, namespace: str, kind: str, message: str) -> bool:
        """Set the row's error, and say whether that is the exact text."""
        if self._redact or not await self.is_plain(namespace):
            row.error = sql_safe(kind[:200])
            return False
        made = copy_for_sql(f"{kind}: {message}")
        row.error = made.value
        return made.exact

    async def is_plain(self, namespace: str) -> bool:
        if self._plain_delta is not None:
            return self._plain_delta
        known = await self._namespaces.rules_for_writing(namespace, in_temporal=False)
        if self._converters.codec(namespace):
            return False
        # A process without the workers' `redact`, such as a cron job, must not undo it.
        return self._redact is not None or not known.restricts_copy


class ActivityContent:
    """Fills one activity's row, and then writes the blobs that it needs."""

    def __init__(
        self,
        writer: BlobWriter,
        converters: Converters,
        policy: CopyPolicy,
        threshold: int,
        row: AttemptRow,
        run: RunContext,
        context: ActivitySerializationContext,
    ) -> None:
        assert run.workflow
        self.result_content: bytes | None = None
        self._batch = writer.batch()
        self._policy = policy
        self._threshold = threshold
        self._row = row
        self._session, self._workflow = run.session, run.workflow
        self._converter = converters.of(context.namespace).with_context(context)
        if converters.needs_context(context.namespace):
            row.codec_context = dataclasses.asdict(context)

    async def commit(self, work: UnitOfWork | None = None) -> None:
        await self._batch.commit(work)

    async def set_input(self, given: Payload | UUID) -> None:
        self._row.input = given if isinstance(given, UUID) else (await self._add(given))[0]

    async def set_result(self, payload: Payload, size: int, is_node: bool) -> None:
        """The caller gives the `size` of the payload's data, since each look at that copies it."""
        row, threshold = self._row, self._threshold
        value = await compute(size, payload_value, payload, self._converter.payload_converter)
        row.status, update, is_all = outcome_of(value) if is_node else ("completed", value, True)
        exact = await self._policy.copy_update(row, self._session, update, size)
        if not (exact and is_all) or size >= threshold or payload.ByteSize() >= threshold:
            row.result, self.result_content = await self._add(payload)

    async def set_error(self, kind: str, message: str) -> None:
        if not await self._policy.copy_error(self._row, self._session.namespace, kind, message):
            self._row.result, _ = await self._add(json_payload(f"{kind}: {message}"))

    async def _add(self, payload: Payload) -> tuple[UUID, bytes]:
        if self._row.codec_context and self._converter.payload_codec:
            (payload,) = await self._converter.payload_codec.encode([payload])
        content = await to_content(payload)
        ciphertext = bool(self._row.codec_context)
        return await self._batch.add(self._workflow, content, ciphertext=ciphertext), content


NewContent = Callable[[AttemptRow, RunContext, ActivitySerializationContext], ActivityContent]
"""`ActivityContent`, with the store's own arguments given."""
