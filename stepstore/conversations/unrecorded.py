"""Picks out, from a whole state, the messages that a session does not have on record.

That is how a user's words are found where no saver sees the graph's input, and how a subgraph's
own prompt is told from the messages that it shares with its parent.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from cachetools import LRUCache

from stepstore._util.concurrency import compute
from stepstore.conversations import record
from stepstore.conversations.forms import MessageList, Parsed, message_lists
from stepstore.conversations.listing import digest, fingerprint, id_digest
from stepstore.conversations.node_input import Selection
from stepstore.conversations.rows import MessageRow, RecordedMessage, StepRow
from stepstore.database import Database
from stepstore.storage_driver.records import Scope

ONLY_NEW = "stepstore_only_new"
"""Marks a prompt whose earlier messages the provider keeps."""

_MOST_FINGERPRINTS = 200_000
_LISTS_OF_A_SESSION = 8


@dataclass(slots=True)
class _Progress:
    """How far a list has been read. It is taken to be the same list while its ends are."""

    length: int = 0
    last: Sequence[int] = ()
    counts: Counter[int] = field(default_factory=Counter)


@dataclass(slots=True)
class _SessionCache:
    """What this process knows of a session. Losing it costs a query, and nothing else."""

    counts: Counter[int] = field(default_factory=Counter)
    newest: int | None = None
    lists: dict[object, _Progress] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Item:
    index: int
    message: Parsed
    fingerprints: Sequence[int]
    nth: int = 0
    """Which one it is, in its list, of those with its fingerprint."""


@dataclass(slots=True)
class _Tail:
    """The part of a list that has not been read before."""

    listed: MessageList
    key: object
    read: _Progress
    start: int
    items: list[_Item]
    ending: list[_Item]
    """The list's last two items, whether or not they were read before."""


@dataclass(frozen=True, slots=True)
class NewMessages:
    selection: Selection
    known: list[int | None]
    """For each new message, how many alike are on record before it. None if no other writer can
    be seeing it too."""
    endings: list[int]
    """The fingerprint of each list's last message."""
    answered_at: datetime | None
    """The time of the answer to them, if that is on record already."""
    remember: Callable[[], None]
    """Call it once they are stored."""


class UnrecordedMessages:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._memories: LRUCache[int, _SessionCache] = database.cached(
            LRUCache(_MOST_FINGERPRINTS, lambda m: min(20 + len(m.counts), _MOST_FINGERPRINTS))
        )

    def note(self, session: Scope, rows: Iterable[MessageRow]) -> None:
        """A step or an input has added these messages."""
        memory = self._memories.get(session.id) or _SessionCache()
        for row in (each for each in rows if each.kind == "said"):
            memory.counts[row.fingerprint] += 1
            memory.newest = row.fingerprint
        self._memories[session.id] = memory

    def clear(self) -> None:
        self._memories.clear()

    async def find(
        self,
        session: Scope,
        row: StepRow,
        state: Any,
        size: int,
        pending: Sequence[StepRow],
        *,
        opens: bool,
    ) -> NewMessages:
        """The state is that at `row`'s start. If it `opens` a graph's run, it is a new turn."""
        memory = self._memories.get(session.id) or _SessionCache()
        tails = await compute(
            size, lambda: [_tail(session, memory, listed) for listed in message_lists(state)]
        )
        doubtful = [
            item
            for tail in tails
            for item in tail.items
            if item.nth > memory.counts[_fingerprint_of(item)]
        ]
        starts_subgraph = row.kind == "carried" and bool(row.checkpoint_ns)
        only_new = isinstance(state, dict) and ONLY_NEW in state
        is_turn = opens or only_new
        call = (
            starts_subgraph and row.author.tool_call_id and digest(session, row.author.tool_call_id)
        )
        questions = [
            each
            for each in tails
            if _may_ask_again(each, memory, is_turn or bool(call), starts_subgraph)
        ]
        asked = [*doubtful, *(item for tail in questions for item in tail.ending)]
        # In a thread's own checkpoints a message keeps its id, so another id is another message.
        ids_hold = row.kind == "carried" and not row.checkpoint_ns
        if ids_hold or (doubtful and starts_subgraph):
            # A list with nothing unread may be that of a new thread, after a deletion.
            asked += [item for tail in tails for item in tail.items or tail.ending]
        recorded: record.Recorded = defaultdict(list)
        if asked:
            fingerprints = {each for item in asked for each in item.fingerprints}
            found = await record.recorded(
                self._database, row.session, fingerprints, pending, row.started_at
            )
            if found is None and (opens or ids_hold) and (memory.counts or memory.lists):
                self._memories.pop(session.id, None)  # Its content has been deleted.
                return await self.find(session, row, state, size, pending, opens=opens)
            recorded = found or recorded

        def is_new(item: _Item) -> bool:
            alike = recorded[_fingerprint_of(item)]
            if ids_hold and item.message.id and alike and all(each.id for each in alike):
                return not has_id(item)
            return item.nth > max(len(alike), memory.counts[_fingerprint_of(item)]) and not has_id(
                item
            )

        def has_id(item: _Item) -> bool:
            id = id_digest(session, item.message)
            return bool(id) and any(each.id == id for each in recorded[_fingerprint_of(item)])

        def is_asked_again(before: _Item | None, question: _Item) -> bool:
            """A count cannot tell, where the earlier one has left the list."""
            alike = recorded[_fingerprint_of(question)]
            if has_id(question):
                return False
            # Each tool call gives its subagent a brief of its own, unless it hands on the user's.
            if (
                call
                and not before
                and not (question.message.id and alike and not alike[-1].in_subgraph)
            ):
                return all(each.parent_call != call for each in alike)
            if not alike:
                return False
            last = alike[-1]
            answers = (
                recorded[_fingerprint_of(before)]
                if before and before.message.role == "assistant"
                else []
            )
            # A saver has recorded each question of the root graph, so none of those is new here.
            is_roots = starts_subgraph and not last.in_subgraph
            if answers and answers[-1].at > last.at and not is_roots:
                return True
            if starts_subgraph and before is None:
                # A subagent's prompt, unless it may be the parent's own message, which had no id.
                # The call that led here may be in this very commit, so memory is asked too.
                if last.in_subgraph:
                    return not last.is_newest
                return bool(last.id) and (bool(memory.newest) or not last.is_newest)
            if only_new:
                # Only another attempt at this very step can have recorded it.
                return last.at < row.started_at and (row.attempt == 1 or not last.is_newest)
            return opens and not last.is_newest and last.checkpoint_id != row.checkpoint_id

        selection = []
        known: list[int | None] = []
        taken: set[tuple[int, int]] = set()
        answers: list[RecordedMessage | None] = []
        for tail in tails:
            new = {item.index: item for item in tail.items if is_new(item)}
            is_prompt = False
            if any(tail is each for each in questions):
                *before, question = tail.ending
                if is_asked_again(before[0] if before else None, question):
                    new.setdefault(question.index, question)
                    is_prompt = starts_subgraph and not before
            # A state may hold one message under several keys.
            new = {
                at: item
                for at, item in new.items()
                if (_fingerprint_of(item), item.nth) not in taken
            }
            taken.update((_fingerprint_of(item), item.nth) for item in new.values())
            if new and row.kind == "carried":
                answers.append(_answer_to(new[max(new)], tail, recorded, bool(row.checkpoint_ns)))
            selection.append((tail.listed, list(new)))
            for item in new.values():
                counts = (max(len(recorded[each]), item.nth - 1) for each in item.fingerprints)
                known += [None if is_prompt or call else count for count in counts]
        endings = [_fingerprint_of(tail.ending[-1]) for tail in tails if tail.ending]
        answered_at = answers[0].at if answers and answers[0] else None
        remember = partial(self._remember, session, memory, tails)
        return NewMessages(selection, known, endings, answered_at, remember)

    def _remember(self, session: Scope, memory: _SessionCache, tails: Sequence[_Tail]) -> None:
        memory = self._memories.get(session.id) or memory
        for tail in tails:
            read = tail.read
            if read.length != tail.start or not tail.items:
                continue  # A parallel node has read further.
            for item in tail.items:
                read.counts[_fingerprint_of(item)] = item.nth
                memory.counts[_fingerprint_of(item)] = max(
                    memory.counts[_fingerprint_of(item)], item.nth
                )
            read.length, read.last = tail.items[-1].index + 1, tail.items[-1].fingerprints
            memory.lists.pop(tail.key, None)
            memory.lists[tail.key] = read
            if len(memory.lists) > _LISTS_OF_A_SESSION:
                del memory.lists[next(iter(memory.lists))]
        self._memories[session.id] = memory


def _fingerprint_of(item: _Item) -> int:
    return item.fingerprints[-1]


def _tail(session: Scope, memory: _SessionCache, listed: MessageList) -> _Tail:
    parsed: dict[int, _Item | None] = {}

    def item_at(index: int) -> _Item | None:
        if index not in parsed:
            messages = listed.read(index) if 0 <= index < len(listed.items) else []
            fingerprints = [fingerprint(session, message) for message in messages]
            parsed[index] = _Item(index, messages[-1], fingerprints) if messages else None
        return parsed[index]

    first = item_at(0)
    key = listed.path, first and _fingerprint_of(first)
    read = memory.lists.get(key) or _Progress()
    start, last_read = read.length, read.last
    if not ((last := item_at(start - 1)) and last.fingerprints == last_read):
        read, start = _Progress(), 0
    items, counts = [], Counter[int]()
    for item in filter(None, map(item_at, range(start, len(listed.items)))):
        counts[_fingerprint_of(item)] += 1
        nth = read.counts[_fingerprint_of(item)] + counts[_fingerprint_of(item)]
        items.append(_Item(item.index, item.message, item.fingerprints, nth))
    count = len(listed.items)
    ending = list(filter(None, map(item_at, (count - 2, count - 1))))
    return _Tail(listed, key, read, start, items, ending)


def _answer_to(
    question: _Item, tail: _Tail, recorded: Mapping[int, list[RecordedMessage]], in_subgraph: bool
) -> RecordedMessage | None:
    """With `durability="exit"`, activities record their messages before a saver sees the input."""
    later = [item for item in tail.items if item.index > question.index]
    if question.message.role != "user" or not later:
        return None
    # The list may have lost its start, so those alike are counted from the end.
    nth = sum(_fingerprint_of(item) == _fingerprint_of(later[0]) for item in later)
    alike = recorded.get(_fingerprint_of(later[0]), [])
    answer = alike[-nth] if nth <= len(alike) else None
    return answer if answer and (answer.in_subgraph or not in_subgraph) else None


def _may_ask_again(tail: _Tail, memory: _SessionCache, opens: bool, starts_subgraph: bool) -> bool:
    if not tail.ending or tail.ending[-1].message.role != "user":
        return False
    is_unread = bool(tail.items) or (starts_subgraph and len(tail.ending) == 1)
    return opens or (is_unread and _fingerprint_of(tail.ending[-1]) != memory.newest)
