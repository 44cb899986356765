"""Commits what a run has done, in one statement with the move of its fence."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from datetime import UTC, datetime
from typing import Any, Self
from uuid import UUID, uuid4

import ormsgpack

from stepstore._util.text import name_digest
from stepstore.checkpoints.records import Change, Put, Writes, sequence_of_plan
from stepstore.database import UnitOfWork
from stepstore.errors import ErasedError, FencedError, StepstoreError, TooLargeError
from stepstore.graph_runs import repository
from stepstore.graph_runs.payloads import Answer
from stepstore.graph_runs.records import Ending, GraphRunStatus, Progress, RunRow
from stepstore.graphs.runner.catalog import ActivityPer
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.values import Values
from stepstore.history_sink.content import describe_error
from stepstore.sessions.records import RunContext, RunRef
from stepstore.storage_driver.writer import BlobBatch
from stepstore.streams.records import PackedChunk
from stepstore.streams.writer import add_chunks
from stepstore.values.plain import Typed

_FORMAT = 1


@dataclass(frozen=True, slots=True)
class CommittedState:
    """Where a run stood at one commit. The run's row has the latest, and each plan has its own."""

    number: int
    confirmed: int
    """The number of the latest plan with an ended activity. Temporal's history must have that plan."""
    activity_per: ActivityPer
    loops: Typed
    last_results: dict[str, int] = field(default_factory=dict)
    """A digest of each of the results that the loops got last, by the activity's key."""

    def pack(self) -> bytes:
        return ormsgpack.packb([_FORMAT, *astuple(self)])

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        version, *fields = ormsgpack.unpackb(data)
        if version != _FORMAT:
            raise StepstoreError(
                f"A run's state has the unknown format {version}. Upgrade stepstore."
            )
        return cls(*fields)


@dataclass(frozen=True, slots=True)
class Outcome:
    status: GraphRunStatus
    answer: Answer
    error: tuple[str, str] | None = None
    """Its type and message."""

    @classmethod
    def of_value(cls, values: Values, value: Any, status: GraphRunStatus = "completed") -> Self:
        return cls(status, Answer(values.dump(value, "The graph's output")))

    @classmethod
    def of_error(cls, values: Values, error: Exception) -> Self:
        described = type(error).__name__, ""
        with suppress(Exception):  # Its `__str__` may raise.
            described = describe_error(error)
        return cls("failed", Answer(error=values.dump_error(error)), described)


class RunWriter:
    def __init__(self, storage: GraphStorage, row: RunRow, ref: RunRef, taken_at: datetime) -> None:
        """`taken_at` is when Temporal started the task that works on the run now."""
        self.row = row
        self.ref = ref
        self.taken_at = taken_at
        self.version = row.version
        self._storage = storage

    async def context(self) -> RunContext:
        return await self._storage.enter(
            self.row.namespace, self.row.thread, self.ref, self.taken_at
        )

    async def commit(
        self,
        changes: Sequence[Change] = (),
        chunks: Sequence[PackedChunk] = (),
        *,
        state: bytes | None = None,
        outcome: Outcome | None = None,
        closed: Sequence[str] = (),
        now: datetime | None = None,
        is_asking: bool = False,
        plan: int = 0,
    ) -> None:
        """Raises FencedError if the run is to stop, or if another loop has written since.

        The attempts that the activities with the `closed` keys have begun by `now` are shut out.
        """
        storage, row, version = self._storage, self.row, uuid4()
        in_root = (c.address.id for c in changes if isinstance(c, Put) and self._is_root(c))
        progress = Progress(
            self.version,
            version,
            self.taken_at,
            UUID(self.ref.run_id),
            state and await storage.seal(row.namespace, row.thread, state),
            max(in_root, default=None),
            is_asking,
            made_progress=any(isinstance(c, Put) or not c.is_only_a_step for c in changes),
        )
        error = outcome and outcome.error
        error_text = await storage.policy.error_text(row.namespace, *error) if error else None

        async def write() -> bool:
            context, work = await self.context(), UnitOfWork()

            async def add_more(batch: BlobBatch) -> None:
                if chunks:
                    await add_chunks(work, batch, context.session, row.id, version, list(chunks))
                ending = None
                if outcome:
                    output = await batch.add(context.session, outcome.answer.pack())
                    ending = Ending(outcome.status, error_text, output)
                repository.advance(work, row, progress, ending)

            if closed and now and not outcome:
                repository.close_tasks(work, row.id, list(map(name_digest, closed)), now)
            async with storage.turn_to_commit(changes):
                at = datetime.now(UTC)
                await storage.threads.commit(
                    work, context, self.ref, changes, at, sequence_of_plan(plan), row.id, add_more
                )
            return work.is_true("allowed")

        try:
            is_written = await storage.patiently(write)
        except ErasedError:
            is_written = False
        # The statement may have been sent twice, if the answer to the first was lost.
        if not (
            is_written or ((found := await storage.queue.get(row.id)) and found.version == version)
        ):
            raise FencedError("This run was cancelled, or another worker has taken it over.")
        self.version = version
        if chunks:
            storage.streams.note_write(row.id)

    async def fail(self, values: Values, error: Exception) -> Outcome:
        outcome = Outcome.of_error(values, error)
        try:
            await self.commit(outcome=outcome)
        except TooLargeError as refusal:
            outcome = Outcome.of_error(values, refusal)
            await self.commit(outcome=outcome)
        return outcome

    async def record_steps(self, steps: Sequence[Writes]) -> None:
        """Record the steps of cancelled tasks. They are in no checkpoint, so no fence applies."""
        with suppress(StepstoreError):
            context, at = await self.context(), datetime.now(UTC)
            await self._storage.threads.commit(
                UnitOfWork(), context, self.ref, steps, at, None, self.row.id
            )

    def _is_root(self, change: Put) -> bool:
        return change.address.ns == (self.row.own_ns or "")
