"""Reads a session's messages exactly: from the SQL copy where that is exact, and else from blobs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from uuid import UUID

from stepstore._util.concurrency import chunks
from stepstore.conversations import branch
from stepstore.conversations import queries as conversations
from stepstore.conversations.forms import state_key
from stepstore.conversations.listing import NewMessage, calls_by_place, locate, part_of
from stepstore.conversations.records import Message, ToolCall
from stepstore.conversations.rows import Mention
from stepstore.database import Database
from stepstore.history import queries
from stepstore.history.exact import ExactValues
from stepstore.history.records import step_key
from stepstore.history_sink.recorder import input_key
from stepstore.history_sink.rows import AttemptKey, id_in_key
from stepstore.sessions.records import SessionRef

_PAGE = 100

_Read = tuple[Mention, NewMessage]


class MessageReader:
    """Reads the messages of one session."""

    def __init__(self, database: Database, exact: ExactValues, session: SessionRef) -> None:
        self._database = database
        self._exact = exact
        self._session = session

    async def page(self, limit: int | None, offset: int) -> list[Message]:
        listed = await conversations.page(self._database, self._session.id, limit, offset)
        return await self._messages(await self._read(listed))

    async def conversation(self) -> list[Message]:
        """The root graph's own messages, on the branch of the thread's head."""
        database, session = self._database, self._session.id
        mentions = await conversations.mentions(database, session)
        inputs = (
            (each.key, str(each.checkpoint_id)) for each in mentions if each.step_kind == "input"
        )
        opened = {id for key, id in inputs if key == input_key("input", "", id)}
        checkpoints = await conversations.root_checkpoints(database, session)
        mentions = branch.of_head(mentions, checkpoints, opened)
        mentions = branch.of_root(mentions, await conversations.root_nodes(database, session))
        read = await self._read([each for each in mentions if each.kind != "withdrawn"])
        keys = [_state_key(each, new) for each, new in read]
        key = branch.conversation_key(zip(keys, (each.role for each, _ in read), strict=True))
        last = {each.position: each.kind for each in mentions}
        own = [
            (each, new)
            for (each, new), own_key in zip(read, keys, strict=True)
            if last[each.position] != "withdrawn" and (key is None or own_key in (None, key))
        ]
        return await self._messages(own)

    async def _read(self, mentions: Sequence[Mention]) -> list[_Read]:
        found: dict[int, NewMessage] = {}
        elsewhere: dict[AttemptKey, list[int]] = defaultdict(list)
        for index, each in enumerate(mentions):
            if each.copy is None:
                elsewhere[AttemptKey(each.run, each.key, each.attempt)].append(index)
            else:
                found[index] = part_of(each.copy, each.place)
        for keys in chunks(list(elsewhere), _PAGE):
            rows = await queries.stored_rows(self._database, self._session, keys)
            await self._exact.preload(rows)
            for row in rows:
                key = AttemptKey(row._location.run, row._location.key, row.attempt)
                # Its content may have been deleted since the list was read.
                if (value := await self._exact.delta(row)) is not None:
                    found |= {i: locate(value, mentions[i].place) for i in elsewhere[key]}
        return [(each, found[index]) for index, each in enumerate(mentions) if index in found]

    async def _messages(self, read: Sequence[_Read]) -> list[Message]:
        """Each message once: where it first comes, and as it last is."""
        order = await queries.step_order(self._database, self._session) if read else []
        numbers = {(key.run, key.key): number for number, key in order}
        parents = await self._parent_calls(read)
        messages: dict[int, Message] = {}
        for each, new in read:
            if each.kind != "ran":
                messages[each.position] = _message(each, new, numbers, parents)
        for each, new in read:
            if each.kind == "ran" and (made := messages.get(each.position)):
                ran = {call.id: call for call in new.message.calls.values()}
                calls = [ran.get(call.id, call) for call in made.tool_calls]
                messages[each.position] = replace(made, tool_calls=calls)
        return list(messages.values())

    async def _parent_calls(self, read: Sequence[_Read]) -> dict[int | None, str | None]:
        """Each call's id by its digest. A codec hides it from SQL, so its message is read."""
        database, session = self._database, self._session.id
        digests = {each.first_parent_call for each, _ in read if each.first_parent_call}
        known = {each.position: new for each, new in read if each.kind != "ran"}
        ids: dict[int | None, str | None] = {}
        calls = await conversations.calls(database, session, list(digests)) if digests else []
        for digest, position, place in calls:
            if position not in known:
                first = (await conversations.page(database, session, 1, position - 1))[:1]
                known |= {each.position: new for each, new in await self._read(first)}
            if position in known and (call := calls_by_place(known[position].message).get(place)):
                ids[digest] = call.id
        return ids


def _state_key(listed: Mention, found: NewMessage) -> str | None:
    """None where no graph's state holds it, as in the result of an ordinary activity."""
    if listed.kind == "ran" or (listed.step_kind == "activity" and listed.step is None):
        return None
    return state_key(found.path) or listed.state_key


def _message(
    listed: Mention,
    found: NewMessage,
    numbers: Mapping[tuple[UUID, str], int],
    parents: Mapping[int | None, str | None],
) -> Message:
    message, is_step = found.message, listed.first_is_step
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
        created_at=listed.created_at,
        run_id=listed.run_id,
        activity_id=id_in_key(listed.first_key) if is_step else None,
        node=listed.first_node,
        step=listed.first_step if is_step else None,
        step_number=numbers.get((listed.first_run, listed.first_key)),
        step_key=step_key(listed.first_run, listed.first_key) if is_step else None,
        checkpoint_ns=listed.first_ns or "",
        state_key=listed.shown_key or state_key(found.path),
        agent=listed.first_agent,
        parent_tool_call_id=parents.get(listed.first_parent_call),
        provider_calls=[each for each in message.provider_events if isinstance(each, ToolCall)],
        value=found.item,
    )
