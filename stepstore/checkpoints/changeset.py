"""Turns changes to a thread into blobs and rows."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

from stepstore._util.concurrency import compute
from stepstore._util.text import name_digest, sql_safe
from stepstore.checkpoints import repository
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import (
    Address,
    Document,
    NewCheckpoint,
    Put,
    StepNote,
    Writes,
    ref_of,
)
from stepstore.conversations.tool_runs import edited_calls
from stepstore.database import UnitOfWork
from stepstore.history_sink import rows
from stepstore.history_sink.copy_policy import contained
from stepstore.history_sink.details import StepDetails
from stepstore.history_sink.recorder import Recorder, add_durations
from stepstore.history_sink.repository import add_saver_steps
from stepstore.sessions.labels import Labels
from stepstore.sessions.records import RunContext
from stepstore.sessions.repository import note_other_store
from stepstore.storage_driver.chains import SMALLEST_PART
from stepstore.storage_driver.writer import BlobBatch
from stepstore.upstream.channels import RETURN
from stepstore.upstream.langgraph import store_in
from stepstore.values.plain import Typed, pack_value, pack_writes, update_of

_LARGEST_INLINE = 512


@dataclass(slots=True)
class Known:
    """What a checkpoint's successor can reuse, or be a diff from."""

    blob: UUID | None = None
    document: Document | None = None
    writes: list[UUID] = field(default_factory=list)
    snapshots: Mapping[str, UUID] = field(default_factory=dict)
    """The last blob of each channel that has none here, as a DeltaChannel between its snapshots."""


class Changeset:
    """Collects the blobs and rows of one write."""

    def __init__(
        self,
        batch: BlobBatch,
        reader: ThreadReader,
        recorder: Recorder,
        context: RunContext,
        sequence: int | None,
        known: Mapping[object, Known],
        graph_run: UUID | None = None,
    ) -> None:
        self._graph_run = graph_run
        self.learned: dict[object, Known] = {}
        self._batch = batch
        self._reader = reader
        self._recorder = recorder
        self._known = known
        self._namespace = context.session.namespace
        self._context = context
        self._sequence = sequence
        self._checkpoints: dict[UUID, NewCheckpoint] = {}
        self._pins: list[tuple[UUID, UUID]] = []
        self._writes: list[tuple[UUID, UUID]] = []
        self._steps: list[rows.AttemptRow] = []
        self._labels: list[Labels] = []
        self._graph_store: object = None
        self._on_commit: list[Callable[[], None]] = []

    async def put(self, put: Put) -> None:
        session, address = self._context.session, put.address
        parent = Known()
        if put.parent_id:
            parent = await self._with_document(Address(address.thread, address.ns, put.parent_id))
        inherited = parent.document.channels if parent.document else {}
        channels: dict[str, tuple[Any, Typed | UUID | None]] = {}
        for name, version in put.versions.items():
            old_version, old = inherited.get(name, (None, None))
            if name not in put.changed and version == old_version:
                channels[name] = version, old
                continue
            value = put.changed[name] if name in put.changed else put.unchanged(name)
            if value is None or len(value[1]) <= _LARGEST_INLINE:
                channels[name] = version, value
                continue
            # A subgraph's first value, or a DeltaChannel's snapshot, has its last version elsewhere.
            previous = old if isinstance(old, UUID) else parent.snapshots.get(name)
            near = parent.writes[::-1] if isinstance(old, UUID) else None
            blob = await self._batch.add(session, pack_value(value), previous=previous, near=near)
            channels[name] = version, blob
        known, ref = self._about(address), ref_of(self._namespace, address)
        known.document = Document(put.head, put.metadata, channels)
        known.snapshots = _snapshots(parent, known.document)
        known.blob = await self._batch.add(
            session, known.document.pack(), previous=parent.blob, near=()
        )
        self._pins += [(ref, blob) for blob in known.document.blobs]
        self._checkpoints[ref] = NewCheckpoint(
            ref,
            known.blob,
            name_digest(put.metadata_run) if put.metadata_run else None,
            put.written_at,
            put.ancestors_needed,
            sql_safe(address.ns),
            address.id,
            put.parent_id,
        )
        self._labels.append(self._recorder.label_keys.of_config(put.config))
        self._graph_store = self._graph_store or store_in(put.config)
        await self.inputs(put.inputs, known.document.blobs)
        for step in put.steps:
            content = pack_writes(step.key, "", step.writes)
            await self._step(step, await self._batch.add(session, content, near=()), len(content))

    async def writes(self, writes: Writes) -> None:
        known = self._about(writes.address)
        content = pack_writes(*writes.task)
        # A node may return a whole channel again, or what its siblings return.
        near = [*known.writes[:-5:-1], *(known.document.blobs if known.document else ())]
        # Writes can arrive before their checkpoint, and then the state has to be sought.
        is_sought = (writes.repeats_result or not known.document) and len(content) >= SMALLEST_PART
        blob = await self._batch.add(
            self._context.session, content, near=None if is_sought else near
        )
        known.writes.append(blob)
        if not writes.is_only_a_step:
            self._writes.append((ref_of(self._namespace, writes.address), blob))
        self._labels.append(self._recorder.label_keys.of_config(writes.config))
        await self.inputs(writes.inputs, [blob])
        if writes.step:
            await self._step(writes.step, blob, len(content))

    async def commit(self, work: UnitOfWork) -> None:
        context = self._context
        run = context.run if context.workflow else None
        writer = context.session.id, run, self._sequence, self._graph_run
        if self._checkpoints:
            repository.add_checkpoints(work, *writer, list(self._checkpoints.values()))
        if self._pins:
            repository.pin_values(work, self._pins)
        if self._writes:
            repository.add_writes(work, *writer, self._writes)
        if self._steps:
            add_saver_steps(work, self._steps)
        await self._recorder.add_labels(work, context.session, *self._labels)
        store_class = type(self._graph_store)
        if self._graph_store is not None and store_class.__module__ != "stepstore.memories.store":
            note_other_store(work, context.session.id, store_class.__name__)  # For erase to report.
        await self._batch.commit(work)
        for callback in self._on_commit if work.is_true("allowed") else ():
            callback()

    async def inputs(self, notes: Sequence[StepNote], near: Sequence[UUID] = ()) -> None:
        """`near` are blobs that may hold the same values."""
        session = self._context.session
        for note in notes:
            size = sum(len(value[1]) for _, value in note.writes)
            value = await compute(size, update_of, note.writes)
            row: rows.AttemptRow | None = replace(self._row(note), node=None)
            assert row
            exact = False
            if note.kind == "carried":
                row, remember = await self._recorder.row_for_state(
                    row, session, value, size, self._steps, opens=False
                )
                self._on_commit.append(remember)
            else:
                exact = await self._recorder.add_update(
                    row, session, value, size, note.node_input, self._steps
                )
            if row and not exact:
                content = pack_writes("", "", note.writes)
                row.result = await self._batch.add(session, content, near=near)
            self._steps += [row] if row else []
            await self._edited_calls(note)

    async def _step(self, note: StepNote, blob: UUID, size: int) -> None:
        recorder, row = self._recorder, self._row(note)
        row.result = blob
        details = StepDetails.observed(note.system_prompts, note.tool_runs)
        remember = await recorder.details.add(self._batch, row, self._context.session, details)
        self._on_commit.append(remember)
        if note.error:
            await recorder.policy.copy_error(row, self._namespace, *note.error)
        else:
            update = await compute(size, update_of, note.writes)
            exact = await recorder.add_update(
                row, self._context.session, update, size, note.node_input, self._steps
            )
            add_durations(row, self._context.session, note.tool_runs)
            if exact and note.status == "completed" and any(blob == b for _, b in self._writes):
                row.result = None  # `delta` says it all, so the blob may go with its checkpoint.
        self._steps.append(row)
        await self._edited_calls(note)

    async def _edited_calls(self, note: StepNote) -> None:
        session = self._context.session
        with contained():
            if calls := edited_calls(note.tool_runs, note.node_input):
                at = self._row(note)
                row = await self._recorder.row_for_edited_calls(at, session, calls, self._steps)
                content = pack_writes("", "", [(RETURN, ("json", json.dumps(calls).encode()))])
                row.result = await self._batch.add(session, content, near=())
                self._steps.append(row)

    def _row(self, note: StepNote) -> rows.AttemptRow:
        return rows.AttemptRow(
            run=self._context.run,
            key=note.key,
            attempt=1,
            session=self._context.session.id,
            kind=note.kind,
            status=note.status,
            started_at=note.started_at,
            ended_at=note.ended_at,
            write_sequence=self._sequence,
            graph_run=self._graph_run,
        ).of(note.node)

    def _about(self, address: Address) -> Known:
        """A copy to change, which the writer keeps only if the statement commits."""
        key = ref_of(self._namespace, address)
        if key not in self.learned:
            old = self._known.get(key) or Known()
            self.learned[key] = replace(old, writes=list(old.writes))
        return self.learned[key]

    async def _with_document(self, address: Address) -> Known:
        known = self._about(address)
        if not known.document and (found := await self._reader.document(self._namespace, address)):
            known.blob, known.document = found
        return known


def _snapshots(parent: Known, document: Document) -> Mapping[str, UUID]:
    dropped = {
        name: value
        for name, (_, value) in (parent.document.channels if parent.document else {}).items()
        if isinstance(value, UUID) and document.channels.get(name, (None, None))[1] is None
    }
    return {**parent.snapshots, **dropped} if dropped else parent.snapshots
