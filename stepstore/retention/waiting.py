"""Tells whether a thread is paused until someone resumes it."""

from uuid import UUID

from stepstore.checkpoints import statuses
from stepstore.checkpoints.records import Document
from stepstore.database import Database
from stepstore.retention import queries
from stepstore.storage_driver.reader import BlobReader
from stepstore.upstream.channels import is_trigger
from stepstore.values.plain import unpack_value, unpack_writes


async def is_waiting(database: Database, reader: BlobReader, session: int) -> bool | None:
    """None if the session has no checkpoint. Steps cannot tell, since a breakpoint makes no step."""
    if not (head := await queries.thread_head(database, session)):
        return None
    if head.status in ("waiting", "completed") and not head.cut_short:
        return head.status == "waiting"
    # Revision 0001 stored no status, and a thread that was edited or cut off may yet be resumed.
    blobs = await reader.read_many([head.document, *head.writes])
    document = Document.unpack(blobs[head.document].content)
    tasks = [unpack_writes(blobs[blob].content) for blob in head.writes]
    written = [(task_id, [channel for channel, _ in writes]) for task_id, _, writes in tasks]
    triggers = {
        name: unpack_value(await reader.read(value)) if isinstance(value, UUID) else value
        for name, (_, value) in document.channels.items()
        if value and is_trigger(name) and not head.cut_short
    }
    return statuses.of_stored(document.head, triggers, written) == "waiting"
