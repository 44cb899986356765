"""Brings the SQL copies of earlier steps in line with a codec or `redact` that was added later."""

import json
from copy import deepcopy
from dataclasses import astuple
from functools import partial
from typing import Any

from temporalio.converter import ActivitySerializationContext

from stepstore.conversations import copies
from stepstore.conversations import repository as conversations
from stepstore.database import LONG, Database, UnitOfWork
from stepstore.history.exact import ExactValues
from stepstore.history.records import Step
from stepstore.history.revising import revise_steps
from stepstore.history_sink import repository
from stepstore.history_sink.copy_policy import CopyPolicy
from stepstore.history_sink.rows import AttemptKey, AttemptRow
from stepstore.sessions.records import INPUT_KINDS, SessionRef
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.driver import to_content
from stepstore.storage_driver.records import Scope
from stepstore.storage_driver.scopes import Scopes
from stepstore.storage_driver.writer import BlobWriter
from stepstore.upstream.channels import ERROR, RETURN
from stepstore.values import plain


class CopyRenewer:
    def __init__(
        self,
        database: Database,
        exact: ExactValues,
        scopes: Scopes,
        writer: BlobWriter,
        converters: Converters,
        policy: CopyPolicy,
    ) -> None:
        self._database = database.with_timeout(LONG)
        self._exact = exact
        self._scopes = scopes
        self._writer = writer
        self._converters = converters
        self._policy = policy

    async def renew(self, session: SessionRef) -> int:
        """Clear or redact the copy of each step of a session. Returns how many changed."""
        changed = 0

        async def revise(step: Step, key: AttemptKey, version: int) -> bool:
            nonlocal changed
            outcome = await self._database.with_retries(
                partial(self._renew, step, key, version), 10
            )
            changed += bool(outcome) and step.kind not in INPUT_KINDS
            return outcome is not None

        await revise_steps(self._database, session, revise, only_copies=True)
        return changed

    async def _renew(self, step: Step, key: AttemptKey, version: int) -> bool | None:
        """Whether the copy changed. None if someone else changed the row first."""
        session = await self._scope(step, step.session_id)
        new = AttemptRow(
            key.run, key.key, key.attempt, session.id, step.kind, step.status, step.started_at
        )
        result = step._location.result
        if step.error:
            new.error = step.error.partition(": ")[0]
            # Outside activities, the blob is the task's writes, which need not hold its error.
            is_only_in_row = not result or (
                step.kind != "activity" and await self._exact.error(step) == step.error
            )
        else:
            new.delta_complete = False
            is_only_in_row = not (result or (step.kind in INPUT_KINDS and step._location.input))
            stored = await conversations.stored_messages(self._database, *astuple(key))
            new.messages = deepcopy(stored)
            copies.clear(new.messages)
            if await self._policy.is_plain(step.namespace):
                words = await repository.stored_words(self._database, key)
                exact = await self._exact.delta(step)
                self._policy.copy_again(new, exact, was_complete=step.delta_complete)
                if (new.delta, new.words, new.messages) == (step.delta, words, stored):
                    return False
        batch = self._writer.batch()
        if is_only_in_row:  # The copy is about to go, so the exact value first moves to a blob.
            owner = step.workflow_id if step.kind == "activity" else None
            scope = await self._scope(step, owner) if owner else session
            result = await batch.add(scope, await self._blob_content(step), near=())
        new.result = result
        if step.error:
            new.delta_complete = step.delta_complete
        work = UnitOfWork()
        repository.replace_copy(work, new, version)
        await batch.commit(work)
        return work.is_true("allowed") or None

    async def _scope(self, step: Step, name: str) -> Scope:
        return await self._scopes.open(step.namespace, name, in_temporal=False)

    async def _blob_content(self, step: Step) -> bytes:
        """The step's delta or error, in the form in which a worker would have stored its blob."""
        value: Any = step.error or step.delta
        if step.kind != "activity":
            channel = ERROR if step.error else RETURN
            writes = [(channel, ("json", json.dumps(value).encode()))]
            return plain.pack_writes(step._location.key, "", writes)
        is_update = step._location.is_node and not step.error
        payload = plain.json_payload({"result": value} if is_update else value)
        if context := step._location.codec_context:
            converter = self._converters.of(step.namespace)
            if codec := converter.with_context(
                ActivitySerializationContext(**context)
            ).payload_codec:
                (payload,) = await codec.encode([payload])
        return await to_content(payload)
