"""Reads a session's messages exactly: from the SQL copy where that is exact, and else from blobs."""

from collections import defaultdict
from collections.abc import Mapping
from uuid import UUID

from stepstore._util.concurrency import chunks
from stepstore.database import Database
from stepstore.history_sink import queries
from stepstore.history_sink.exact import ExactValues
from stepstore.history_sink.messages.entries import NewMessage, locate, part_of
from stepstore.history_sink.records import Message, step_key
from stepstore.history_sink.rows import AttemptKey, ListedMessage, id_in_key
from stepstore.sessions.records import SessionRef

_PAGE = 200


async def read_messages(
    database: Database, exact: ExactValues, session: SessionRef, limit: int | None, offset: int
) -> list[Message]:
    listed = await queries.messages(database, session, limit, offset)
    found: dict[int, NewMessage] = {}
    elsewhere: dict[AttemptKey, list[ListedMessage]] = defaultdict(list)
    for each in listed:
        if each.message is None:
            elsewhere[each.source].append(each)
        else:
            found[each.position] = part_of(each.message, each.place)
    for keys in chunks(list(elsewhere), _PAGE):
        for row in await queries.stored_rows(database, session, keys):
            # Its content may have been deleted since the list was read.
            if (value := await exact.delta(row)) is not None:
                for each in elsewhere[
                    AttemptKey(row._location.run, row._location.key, row.attempt)
                ]:
                    found[each.position] = locate(value, each.place)
    order = await queries.step_order(database, session) if listed else []
    numbers = {(key.run, key.key): number for number, key in order}
    return [
        _message(each, found[each.position], numbers) for each in listed if each.position in found
    ]


def _message(
    listed: ListedMessage, found: NewMessage, numbers: Mapping[tuple[UUID, str], int]
) -> Message:
    message = found.message
    return Message(
        position=listed.position,
        role=message.role,
        text=message.text,
        message_id=message.id,
        name=message.name,
        tool_calls=list(message.calls.values()),
        tool_call_id=message.tool_call_id,
        failed=message.failed,
        edited=listed.edited,
        created_at=listed.ended_at,
        run_id=listed.run_id,
        activity_id=id_in_key(listed.key) if listed.is_step else None,
        node=listed.node,
        step=listed.step if listed.is_step else None,
        step_number=numbers.get((listed.run, listed.key)),
        step_key=step_key(listed.run, listed.key) if listed.is_step else None,
        checkpoint_ns=listed.checkpoint_ns or "",
        value=found.item,
    )
