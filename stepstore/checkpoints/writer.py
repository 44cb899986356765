"""Writes checkpoints, pending writes and their steps to one thread, in one statement."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from uuid import UUID

from cachetools import LRUCache

from stepstore._util.text import escape_id
from stepstore.checkpoints import repository, statuses
from stepstore.checkpoints.changeset import Changeset, Known
from stepstore.checkpoints.fence import rewind
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import (
    Address,
    Document,
    Fence,
    Predecessor,
    Put,
    StatusChange,
    Writes,
    ref_of,
    sequence_of_plan,
    time_of,
)
from stepstore.database import Database, UnitOfWork
from stepstore.errors import ErasedError, FencedError
from stepstore.graph_runs.records import AttemptFence
from stepstore.graph_runs.repository import require_attempt
from stepstore.history_sink.copy_policy import CopyPolicy
from stepstore.history_sink.recorder import Recorder
from stepstore.sessions.records import RunContext, RunRef
from stepstore.sessions.registry import SessionRegistry
from stepstore.sessions.repository import keep_listed
from stepstore.storage_driver.writer import BlobBatch, BlobWriter
from stepstore.usage.ledger import Ledger

logger = logging.getLogger("stepstore")

_BEFORE_ANY_ERASURE = datetime(1970, 1, 1, tzinfo=UTC)
_AFTER_ANY_ERASURE = datetime(9999, 1, 1, tzinfo=UTC)


class ThreadWriter:
    def __init__(
        self,
        database: Database,
        sessions: SessionRegistry,
        blobs: BlobWriter,
        reader: ThreadReader,
        recorder: Recorder,
        policy: CopyPolicy,
        ledger: Ledger,
    ) -> None:
        self._policy = policy
        self._database = database
        self._sessions = sessions
        self._blobs = blobs
        self._reader = reader
        self._recorder = recorder
        self._ledger = ledger
        self._known: LRUCache[object, Known] = database.cached(LRUCache(4096))

    async def write(
        self,
        namespace: str,
        changes: Sequence[Put | Writes],
        run: RunRef | None = None,
        fence: Fence | None = None,
        *,
        begun: datetime | None = None,
        attempt: AttemptFence | None = None,
    ) -> None:
        """Write changes, which are all to one thread.

        An import or a copy of a thread gives the time at which it had `begun`, so that it fails if
        the thread is erased meanwhile.
        """
        first = changes[0]
        at = begun or datetime.now(UTC)
        enter = partial(self._sessions.enter, namespace, first.address.thread, run, at=at)
        try:
            context = await enter(begun=begun or _BEFORE_ANY_ERASURE)
        except ErasedError:
            if begun or await self._continues_erased(namespace, first):
                raise
            context = await enter(begun=_AFTER_ANY_ERASURE)
        sequence = fence.sequence if fence else sequence_of_plan(attempt.plan if attempt else 0)
        predecessor = None if begun else self._predecessor(namespace, context.session.id, first)
        while True:
            work = UnitOfWork()
            if attempt:
                require_attempt(work, attempt)
            if fence:
                repository.advance_fence(work, fence, predecessor)
            elif predecessor:
                repository.require_predecessor(work, predecessor)
            graph_run = attempt.run if attempt else None
            await self.commit(work, context, run, changes, at, sequence, graph_run)
            if work.is_true("allowed"):
                break
            if fence:  # First, since a superseded task's predecessor has been undone, not deleted.
                await self.rewind(fence, refused=True)
            if work.is_true("deleted"):
                raise ErasedError(
                    f"Thread {escape_id(first.address.thread)} was deleted after this work had "
                    "loaded it, and a write would bring it back. Start it afresh."
                )
            if attempt:
                raise FencedError(
                    "This attempt at a node was cancelled or replaced, so it stores no checkpoint."
                )
        if work.is_true("forked"):
            logger.warning(
                "Thread %s has forked: workflow %s continued a checkpoint that another writer had "
                "continued already. Both branches are kept, and the newer is the head.",
                escape_id(first.address.thread),
                escape_id(run.workflow_id if run else ""),
            )

    async def commit(
        self,
        work: UnitOfWork,
        context: RunContext,
        run: RunRef | None,
        changes: Sequence[Put | Writes],
        at: datetime,
        sequence: int | None = None,
        graph_run: UUID | None = None,
        add_more: Callable[[BlobBatch], Awaitable[None]] | None = None,
    ) -> None:
        """Write changes with some work, if its guard allows.

        The blobs of `add_more` come after those of the changes, and so can be diffs from them.
        """
        batch, session = self._blobs.batch(), context.session
        changeset = Changeset(
            batch, self._reader, self._recorder, context, sequence, self._known, graph_run
        )
        for change in changes:
            await (changeset.put(change) if isinstance(change, Put) else changeset.writes(change))
        keep_listed(work, context, at)
        if status := statuses.newest(changes):
            repository.add_status(work, context, sequence, status)
        await self._ledger.add_group(work, (session.namespace, session.name, run), context)
        if add_more:
            await add_more(batch)
        await changeset.commit(work)
        if work.is_true("allowed"):
            self._known.update(changeset.learned)

    async def set_status(
        self, namespace: str, thread: str, run: RunRef | None, change: StatusChange
    ) -> None:
        """For a change that comes with no write. It does not make a session of a new thread."""
        error = change.error and await self._policy.error_text(namespace, *change.error)
        await repository.set_status(
            self._database, namespace, thread, run, change, error, outside_temporal=run is None
        )

    async def document(self, namespace: str, address: Address) -> Document | None:
        """That of a checkpoint, from memory if this writer has just written it."""
        if (known := self._known.get(ref_of(namespace, address))) and known.document:
            return known.document
        found = await self._reader.document(namespace, address)
        return found[1] if found else None

    def _predecessor(
        self, namespace: str, session: int, change: Put | Writes
    ) -> Predecessor | None:
        """A run holds its thread's whole state, which it must not store again after a deletion."""
        address = change.address
        if isinstance(change, Put) and change.parent_id:
            return Predecessor(
                session, ref_of(namespace, replace(address, id=change.parent_id)), None
            )
        own = change.continues() if isinstance(change, Writes) else None
        # A subgraph with nothing stored yet holds what the root graph gave it.
        ns, predecessor = (
            (address.ns, own) if own or not address.ns else ("", change.root.checkpoint_id)
        )
        if not (made_at := time_of(predecessor)):
            return None
        ref = ref_of(namespace, Address(address.thread, ns, str(predecessor)))
        return Predecessor(session, ref, change.root.loaded_at or made_at)

    async def _continues_erased(self, namespace: str, change: Put | Writes) -> bool:
        """Such work must not bring the thread back. No clock can tell it from a fresh start."""
        predecessor = change.parent_id if isinstance(change, Put) else change.continues()
        if predecessor is None:
            return False
        ref = ref_of(namespace, replace(change.address, id=predecessor))
        return not await repository.document_of(self._database, ref)

    def forget_messages(self) -> None:
        """For when steps have been undone."""
        self._recorder.forget()

    async def rewind(self, fence: Fence, *, refused: bool = False) -> None:
        if await rewind(self._database, fence, refused=refused):
            self.forget_messages()
