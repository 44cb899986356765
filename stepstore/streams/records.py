"""A stream is a numbered row of batches. Each batch is a blob that holds some chunks."""

from dataclasses import dataclass
from uuid import UUID

import ormsgpack

from stepstore.errors import StepstoreError

_FORMAT = 1

PackedChunk = tuple[list[str], str, tuple[str, bytes]]
"""A chunk's namespace, its mode, and its data as a serializer gave it."""


@dataclass(frozen=True, slots=True)
class Batch:
    position: int
    blob: UUID
    is_stale: bool
    """It is from an attempt that went on after its retry had begun."""


@dataclass(frozen=True, slots=True)
class Origin:
    """The attempt at an activity that made a batch, and the batch's number among its own."""

    activity: UUID
    attempt: int
    number: int


def pack_batch(chunks: list[PackedChunk]) -> bytes:
    return ormsgpack.packb([_FORMAT, chunks])


def unpack_batch(content: bytes) -> list[PackedChunk]:
    version, chunks = ormsgpack.unpackb(content)
    if version != _FORMAT:
        raise StepstoreError(f"A stream has the unknown format {version}. Upgrade stepstore.")
    return list(chunks)
