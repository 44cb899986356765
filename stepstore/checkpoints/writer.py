"""Writes checkpoints, pending writes and their steps to one thread, in one statement."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from cachetools import LRUCache

from stepstore.checkpoints.changeset import Changeset, Known
from stepstore.checkpoints.fence import ADVANCE, Fence, rewind
from stepstore.checkpoints.reader import ref_of
from stepstore.checkpoints.records import Put, Writes
from stepstore.errors import ErasedError
from stepstore.history_sink import rows
from stepstore.history_sink.places import RunRef
from stepstore.history_sink.sink import Sink
from stepstore.text import escape_id

logger = logging.getLogger("stepstore")

_BEFORE_ANY_ERASURE = datetime(1970, 1, 1, tzinfo=UTC)
_AFTER_ANY_ERASURE = datetime(9999, 1, 1, tzinfo=UTC)

_STEP_COLUMNS = ", ".join(name for name in rows.NAMES if name != "attempt")
_CHECKPOINT_COLUMNS = (
    "ref, document, run, graph_run, session, written_at, mirror_number, ancestors_needed, ns, id, "
    "parent_id"
)
_WRITE = f"""
WITH allowed AS ({{allowed}}), active AS (
    UPDATE stepstore._scope SET active_at = :at WHERE id = :session AND active_at IS NULL
), given AS (
    SELECT * FROM jsonb_populate_recordset(
        CAST(NULL AS stepstore._checkpoint), CAST(:checkpoints AS jsonb))
    WHERE EXISTS (SELECT FROM allowed)
), checkpoints AS (
    INSERT INTO stepstore._checkpoint ({_CHECKPOINT_COLUMNS}) SELECT {_CHECKPOINT_COLUMNS} FROM given
    ON CONFLICT (ref) DO UPDATE SET document = excluded.document,
        ancestors_needed = excluded.ancestors_needed
), pins AS (
    INSERT INTO stepstore._checkpoint_value
    SELECT * FROM unnest(CAST(:pin_refs AS uuid[]), CAST(:pin_blobs AS uuid[]))
    WHERE EXISTS (SELECT FROM allowed) ON CONFLICT DO NOTHING
), writes AS (
    INSERT INTO stepstore._checkpoint_write (checkpoint, blob, run, session, mirror_number)
    SELECT *, CAST(:run AS uuid), :session, CAST(:number AS int)
    FROM unnest(CAST(:write_refs AS uuid[]), CAST(:write_blobs AS uuid[]))
    WHERE EXISTS (SELECT FROM allowed)
), steps AS (
    INSERT INTO stepstore._attempt ({_STEP_COLUMNS}, pass, attempt)
    SELECT {_STEP_COLUMNS}, -1, 1 + (
        SELECT count(*) FROM stepstore._attempt earlier
        WHERE (earlier.run, earlier.key) = (step_given.run, step_given.key)
            AND earlier.status IN ('failed', 'cancelled') AND earlier.ended_at < step_given.ended_at)
    FROM {rows.GIVEN} step_given WHERE EXISTS (SELECT FROM allowed)
    ON CONFLICT DO NOTHING
)
SELECT EXISTS (SELECT FROM allowed) AS written, {{forked}} AS forked
"""
_PLAIN = _WRITE.format(allowed="SELECT", forked="false")
_FENCED = _WRITE.format(
    allowed=ADVANCE,
    forked="""EXISTS (
    SELECT FROM given, LATERAL (
        SELECT FROM stepstore._checkpoint other
        WHERE (other.session, other.ns) = (:session, given.ns) AND other.id <> given.id
            AND other.id > coalesce(given.parent_id, '')
            AND other.parent_id IS NOT DISTINCT FROM given.parent_id
            AND other.run IS DISTINCT FROM given.run
        LIMIT 1
    ) sibling)""",
)


class ThreadWriter:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._blobs = sink.blobs
        self._known: LRUCache[object, Known] = LRUCache(4096)

    async def write(
        self,
        namespace: str,
        changes: Sequence[Put | Writes],
        run: RunRef | None = None,
        fence: Fence | None = None,
        *,
        begun: datetime | None = None,
    ) -> None:
        """Write changes, which are all to one thread. A copy says when its work had `begun`."""
        first = changes[0]
        at = begun or datetime.now(UTC)
        enter = partial(self._sink.places.enter, namespace, first.address.thread, run, at=at)
        try:
            place = await enter(begun=begun or _BEFORE_ANY_ERASURE)
        except ErasedError:
            if begun or await self._continues_erased(namespace, first):
                raise
            place = await enter(begun=_AFTER_ANY_ERASURE)
        while True:
            changeset = Changeset(self._sink, place, fence.number if fence else None, self._known)
            for change in changes:
                await (
                    changeset.put(change) if isinstance(change, Put) else changeset.writes(change)
                )
            (outcome,) = await changeset.batch.commit(
                _FENCED if fence else _PLAIN,
                changeset.params() | {"at": at} | (fence.params() if fence else {}),
            )
            if outcome["written"]:
                break
            assert fence
            await self.rewind(fence, must_exist=True)
        if outcome["forked"]:
            logger.warning(
                "Thread %s has forked: workflow %s continued a checkpoint that another writer had "
                "continued already. Both branches are kept, and the newer is the head.",
                escape_id(first.address.thread),
                escape_id(run.workflow_id if run else ""),
            )
        self._known.update(changeset.learned)

    async def _continues_erased(self, namespace: str, change: Put | Writes) -> bool:
        """Such work must not bring the thread back. No clock can tell it from a fresh start."""
        origin = change.parent_id if isinstance(change, Put) else change.continues()
        return origin is not None and not await self._blobs.database.fetch(
            "SELECT FROM stepstore._checkpoint WHERE ref = :ref",
            {"ref": ref_of(namespace, replace(change.address, id=origin))},
        )

    async def rewind(self, fence: Fence, *, must_exist: bool = False) -> None:
        await rewind(self._blobs.database, fence, must_exist=must_exist)
