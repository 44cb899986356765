"""Tells from a thread's newest checkpoint whether it is paused until someone resumes it."""

from typing import Any
from uuid import UUID

from stepstore.checkpoints.records import Document, unpack_value
from stepstore.database import Database
from stepstore.history_sink.values import Typed, typed_value, unpack_writes
from stepstore.retention import queries
from stepstore.storage_driver.reader import BlobReader
from stepstore.upstream.langgraph import SENDS_CHANNEL


async def is_waiting(database: Database, reader: BlobReader, session: int) -> bool | None:
    """None if the session has no checkpoint. Its steps cannot tell: a breakpoint leaves none."""
    if not (head := await queries.thread_head(database, session)):
        return None
    blobs = await reader.read_many([head.document, *head.writes])
    last_written = {}
    for blob in head.writes:
        task_id, _, writes = unpack_writes(blobs[blob].content)
        last_written[task_id] = {channel for channel, _ in writes}
    channels = set().union(*last_written.values())
    if "__interrupt__" in channels:
        return True
    if "__error__" in channels or head.cut_short:
        return False
    return await _has_next_node(reader, Document.unpack(blobs[head.document].content))


async def _has_next_node(reader: BlobReader, document: Document) -> bool:
    async def value_of(stored: Typed | UUID) -> Any:
        if isinstance(stored, UUID):
            stored = unpack_value(await reader.read(stored))
        return typed_value(stored)

    # update_state on a new thread also names a next node, but no graph has run there to pause.
    if not any(typed_value(document.head).get("versions_seen", {}).values()):
        return False
    for name, (_, stored) in document.channels.items():
        if not stored:
            continue
        if name.startswith("branch:"):
            return True
        if name == SENDS_CHANNEL and await value_of(stored):
            return True
        # The channel `join:a+b:c` holds the names of the nodes that have arrived.
        if name.startswith("join:") and (arrived := await value_of(stored)):
            if isinstance(arrived[-1], bool):  # A deferred node's also has a flag.
                arrived = arrived[0]
            if len("+".join(arrived)) == len(name.split(":")[1]):
                return True
    return False
