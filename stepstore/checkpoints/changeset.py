"""Turns changes to a thread into blobs and rows."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from stepstore.checkpoints.reader import ref_of
from stepstore.checkpoints.records import Address, Document, Put, StepNote, Writes, pack_value
from stepstore.history_sink import rows
from stepstore.history_sink.places import Place
from stepstore.history_sink.sink import Sink
from stepstore.history_sink.values import Typed, pack_writes, update_of
from stepstore.storage_driver import delta
from stepstore.storage_driver.batch import BlobBatch
from stepstore.text import name_digest, sql_safe

_LARGEST_INLINE = 512


@dataclass(slots=True)
class Known:
    """What a checkpoint's successor can reuse or lean on."""

    blob: UUID | None = None
    document: Document | None = None
    writes: list[UUID] = field(default_factory=list)


class Changeset:
    """Collects the blobs and rows of one write."""

    def __init__(
        self, sink: Sink, place: Place, number: int | None, known: Mapping[object, Known]
    ) -> None:
        self.batch: BlobBatch = sink.blobs.batch()
        self.learned: dict[object, Known] = {}
        self._sink = sink
        self._known = known
        self._namespace = place.session.namespace
        self._place = place
        self._run = place.run if place.workflow else None
        self._number = number
        self._checkpoints: dict[UUID, dict[str, Any]] = {}
        self._pins: list[tuple[UUID, UUID]] = []
        self._writes: list[tuple[UUID, UUID]] = []
        self._steps: list[rows.AttemptRow] = []

    async def put(self, put: Put) -> None:
        session, address = self._place.session, put.address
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
            blob = await self.batch.add(
                session,
                pack_value(value),
                previous=old if isinstance(old, UUID) else None,
                near=parent.writes[::-1],
            )
            channels[name] = version, blob
        known, ref = self._about(address), ref_of(self._namespace, address)
        known.document = Document(put.head, put.metadata, channels)
        known.blob = await self.batch.add(
            session, known.document.pack(), previous=parent.blob, near=()
        )
        self._pins += [(ref, blob) for blob in known.document.blobs]
        self._checkpoints[ref] = {
            "ref": ref,
            "document": known.blob,
            "run": self._run,
            "graph_run": put.graph_run and name_digest(put.graph_run),
            "session": session.id,
            "written_at": put.written_at,
            "mirror_number": self._number,
            "ancestors_needed": put.ancestors_needed,
            "ns": sql_safe(address.ns),
            "id": address.id,
            "parent_id": put.parent_id,
        }
        for step in put.steps:
            content = pack_writes(step.key, "", step.writes)
            await self._step(step, await self.batch.add(session, content, near=()), len(content))

    async def writes(self, writes: Writes) -> None:
        known = self._about(writes.address)
        content = pack_writes(*writes.task)
        # A node may return a whole channel again, or what its siblings return.
        near = [*known.writes[:-5:-1], *(known.document.blobs if known.document else ())]
        blob = await self.batch.add(self._place.session, content, near=near)
        known.writes.append(blob)
        self._writes.append((ref_of(self._namespace, writes.address), blob))
        if writes.step:
            await self._step(writes.step, blob, len(content))

    def params(self) -> dict[str, Any]:
        return {
            "session": self._place.session.id,
            "run": self._run,
            "number": self._number,
            "checkpoints": json.dumps(list(self._checkpoints.values()), default=str),
            "pin_refs": [ref for ref, _ in self._pins],
            "pin_blobs": [blob for _, blob in self._pins],
            "write_refs": [ref for ref, _ in self._writes],
            "write_blobs": [blob for _, blob in self._writes],
            "attempts": rows.as_json(self._steps),
        }

    async def _step(self, note: StepNote, blob: UUID, size: int) -> None:
        place, policy = self._place, self._sink.policy
        row = rows.AttemptRow(
            run=place.run,
            key=note.key,
            attempt=1,
            session=place.session.id,
            kind=note.kind,
            status=note.status,
            started_at=note.started_at,
            ended_at=note.ended_at,
            result=blob,
            mirror_number=self._number,
        ).of(note.node)
        if note.error:
            await policy.copy_error(row, self._namespace, *note.error)
        else:
            update = await delta.compute(size, update_of, note.writes)
            exact = await policy.copy_update(row, place.session, update, size)
            if exact and note.status == "completed" and any(blob == b for _, b in self._writes):
                row.result = None  # `delta` says it all, so the blob may go with its checkpoint.
        self._steps.append(row)

    def _about(self, address: Address) -> Known:
        """A copy to change, which the writer keeps only if the statement commits."""
        key = self._sink.blobs.generation, self._place.session.id, address
        if key not in self.learned:
            old = self._known.get(key) or Known()
            self.learned[key] = Known(old.blob, old.document, list(old.writes))
        return self.learned[key]

    async def _with_document(self, address: Address) -> Known:
        known, blobs = self._about(address), self._sink.blobs
        if known.document is None and (
            row := await blobs.database.one(
                "SELECT document FROM stepstore._checkpoint WHERE ref = :ref",
                {"ref": ref_of(self._namespace, address)},
            )
        ):
            known.blob = row["document"]
            known.document = Document.unpack(await blobs.reader.read(row["document"]))
        return known
