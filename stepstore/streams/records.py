"""A stream is a numbered row of batches. Each batch is a blob that holds some chunks."""

import ormsgpack

from stepstore.errors import StepstoreError

_FORMAT = 1

PackedChunk = tuple[list[str], str, tuple[str, bytes]]
"""A chunk's namespace, its mode, and its data as a serializer gave it."""


def pack_batch(chunks: list[PackedChunk]) -> bytes:
    return ormsgpack.packb([_FORMAT, chunks])


def unpack_batch(content: bytes) -> list[PackedChunk]:
    version, chunks = ormsgpack.unpackb(content)
    if version != _FORMAT:
        raise StepstoreError(f"A stream has the unknown format {version}. Upgrade stepstore.")
    return list(chunks)
