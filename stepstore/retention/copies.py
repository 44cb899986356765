"""Brings the SQL copies of earlier steps in line with a codec or `redact` that was added later."""

import json
from functools import partial
from typing import Any

from temporalio.converter import ActivitySerializationContext

from stepstore.database import Row
from stepstore.history_sink import values
from stepstore.history_sink.content import CopyPolicy
from stepstore.history_sink.reads import History
from stepstore.history_sink.records import Step
from stepstore.history_sink.rows import AttemptRow
from stepstore.retention.job import Job
from stepstore.storage_driver.driver import to_content
from stepstore.storage_driver.scopes import Scope
from stepstore.work import chunks

HAS_COPY = "(delta IS NOT NULL OR error LIKE '%: %')"
"""True of an attempt's row that shows content. An error without its message is only a type."""

_WITH_COPIES = f"""
SELECT 0 AS number, run, key, attempt, CAST(CAST(xmin AS text) AS bigint) AS version
FROM stepstore._attempt WHERE session = :session AND {HAS_COPY}
"""
# A row that a worker, the reconciler or prune has changed meanwhile is left for the next round.
_REPLACE = """
UPDATE stepstore._attempt SET delta = CAST(:delta AS jsonb), delta_complete = :complete,
    error = :error, result = :result
WHERE (run, key, attempt) = (:run, :key, :attempt) AND CAST(CAST(xmin AS text) AS bigint) = :version
RETURNING run
"""
_PAGE = 200


class Copies(History):
    def __init__(self, job: Job, policy: CopyPolicy) -> None:
        super().__init__(job.blobs, lambda: "")
        self._job = job
        self._policy = policy

    async def renew(self, session: Row) -> int:
        """Copy each of a session's steps as this process would. Returns how many changed."""
        changed, done = 0, set()
        for _ in range(3):
            listed = await self._job.fetch(_WITH_COPIES, session=session["scope"])
            rows = {
                key: r for r in listed if (key := (r["run"], r["key"], r["attempt"])) not in done
            }
            if not rows:
                break
            for page in chunks(list(rows.values()), _PAGE):
                for step in await self._steps(session, page):
                    key = step._location.run, step._location.key, step.attempt
                    renew = partial(self._renew, step, rows[key])
                    if (outcome := await self._blobs.persist(renew, 10)) is not None:
                        done.add(key)
                        changed += outcome
        return changed

    async def _renew(self, step: Step, row: Row) -> bool | None:
        """Whether the copy changed. None if someone else changed the row first."""
        session = await self._open(step, step.session_id)
        new = AttemptRow(
            row["run"],
            row["key"],
            step.attempt,
            session.id,
            step.kind,
            step.status,
            step.started_at,
        )
        result = step._location.result
        if step.error:
            new.error = step.error.partition(": ")[0]
            # Outside activities, the blob is the task's writes, which need not hold its error.
            is_only_value = not result or (
                step.kind != "activity" and await self.error(step) == step.error
            )
        else:
            new.delta_complete, is_only_value = False, not result
            if await self._policy.is_plain(step.namespace):
                await self._policy.copy_update(new, session, await self.delta(step), 0)
            if new.delta == step.delta and new.delta is not None:
                return False
        batch = self._blobs.batch()
        if is_only_value:
            owner = step.workflow_id if step.kind == "activity" else None
            scope = await self._open(step, owner) if owner else session
            result = await batch.add(scope, await self._content(step), near=())
        params = {
            "delta": None if new.delta is None else json.dumps(new.delta),
            "complete": step.delta_complete if step.error else new.delta_complete,
            "error": new.error,
            "result": result,
        }
        return True if await batch.commit(_REPLACE, {**row, **params}) else None

    async def _open(self, step: Step, name: str) -> Scope:
        return await self._blobs.scopes.open(step.namespace, name, in_temporal=False)

    async def _content(self, step: Step) -> bytes:
        """The blob from which `delta` or `error` reads the value that is now only in the row."""
        value: Any = step.error or step.delta
        if step.kind != "activity":
            channel = "__error__" if step.error else "__return__"
            writes = [(channel, ("json", json.dumps(value).encode()))]
            return values.pack_writes(step._location.key, "", writes)
        is_update = step._location.is_node and not step.error
        payload = values.json_payload({"result": value} if is_update else value)
        if context := step._location.codec_context:
            converter = self._blobs.converters.of(step.namespace)
            if codec := converter.with_context(
                ActivitySerializationContext(**context)
            ).payload_codec:
                (payload,) = await codec.encode([payload])
        return await to_content(payload)
