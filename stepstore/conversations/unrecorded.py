"""Picks out, from a whole state, the messages that a session has not stored yet.

That is how a user's words are found where no saver sees the graph's input, and how a subgraph's
own prompt is told from the messages that it shares with its parent. The rule is to count: the third
"yes" in a list is new if the session has stored only two.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from cachetools import LRUCache

from stepstore._util.concurrency import compute
from stepstore.conversations import record
from stepstore.conversations.forms import message_lists
from stepstore.conversations.listing import digest, id_digest
from stepstore.conversations.node_input import Selection
from stepstore.conversations.read_lists import Item, ReadLists, Tail
from stepstore.conversations.rows import MessageRow, RecordedMessage, StepRow
from stepstore.database import Database
from stepstore.storage_driver.records import Scope

ONLY_NEW = "stepstore_only_new"
"""Marks a prompt whose earlier messages the provider keeps."""

_MOST_FINGERPRINTS = 200_000


@dataclass(frozen=True, slots=True)
class NewMessages:
    selection: Selection
    equals_before: list[int | None]
    """For each, how many equal ones are stored. None if no other writer can be seeing it too."""
    endings: list[int]
    """The fingerprint of each list's last message."""
    answered_at: datetime | None
    """The time of the answer to them, if that is stored already."""
    remember: Callable[[], None]
    """Call it once they are stored."""


class UnrecordedMessages:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._sessions: LRUCache[int, ReadLists] = database.cached(
            LRUCache(_MOST_FINGERPRINTS, lambda s: min(20 + len(s.counts), _MOST_FINGERPRINTS))
        )

    def note(self, session: Scope, rows: Iterable[MessageRow]) -> None:
        """A step or an input has added these messages."""
        cache = self._sessions.get(session.id) or ReadLists()
        for row in (each for each in rows if each.kind == "said"):
            cache.counts[row.fingerprint] += 1
            cache.newest = row.fingerprint
        self._sessions[session.id] = cache

    def clear(self) -> None:
        self._sessions.clear()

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
        cache = self._sessions.get(session.id) or ReadLists()
        tails = await compute(
            size, lambda: [cache.tail_of(session, listed) for listed in message_lists(state)]
        )
        only_new = isinstance(state, dict) and ONLY_NEW in state
        comparison = _Comparison(session, row, cache, tails, opens=opens, only_new=only_new)
        if wanted := comparison.fingerprints_to_look_up():
            found = await record.recorded(
                self._database, row.session, wanted, pending, row.started_at
            )
            if found is None and (opens or comparison.has_ids) and (cache.counts or cache.lists):
                self._sessions.pop(session.id, None)  # The session's content has been deleted.
                return await self.find(session, row, state, size, pending, opens=opens)
            comparison.stored.update(found or {})
        return comparison.result(partial(self._remember, session, cache, tails))

    def _remember(self, session: Scope, cache: ReadLists, tails: Sequence[Tail]) -> None:
        cache = self._sessions.get(session.id) or cache
        for tail in tails:
            cache.advance(tail)
        self._sessions[session.id] = cache


class _Comparison:
    """Compares the unread ends of a state's lists with the `stored` messages of its session."""

    def __init__(
        self,
        session: Scope,
        row: StepRow,
        cache: ReadLists,
        tails: Sequence[Tail],
        *,
        opens: bool,
        only_new: bool,
    ) -> None:
        self._session, self._row, self._cache, self._tails = session, row, cache, tails
        self._opens, self._only_new = opens, only_new
        self._starts_subgraph = row.kind == "carried" and bool(row.checkpoint_ns)
        call_id = row.author.tool_call_id if self._starts_subgraph else None
        self._call = digest(session, call_id) if call_id else None
        self._questions = list(filter(self._may_ask_again, tails))
        self.has_ids = row.kind == "carried" and not row.checkpoint_ns
        """In a thread's own checkpoints a message keeps its id, so another id is another message."""
        self.stored: record.Recorded = defaultdict(list)

    def fingerprints_to_look_up(self) -> set[int]:
        """Those about which this process's cache leaves a doubt."""
        unread = [item for tail in self._tails for item in tail.items]
        doubtful = [item for item in unread if item.nth > self._cache.counts[item.fingerprint]]
        asked = [*doubtful, *(item for tail in self._questions for item in tail.ending)]
        if self.has_ids or (doubtful and self._starts_subgraph):
            # A list with nothing unread may be that of a new thread, after a deletion.
            asked += [item for tail in self._tails for item in tail.items or tail.ending]
        return {each for item in asked for each in item.fingerprints}

    def result(self, remember: Callable[[], None]) -> NewMessages:
        selection = []
        equals_before: list[int | None] = []
        taken: set[tuple[int, int]] = set()
        answers: list[RecordedMessage | None] = []
        for tail in self._tails:
            new = {item.index: item for item in tail.items if self._is_new(item)}
            is_prompt = bool(self._call)
            if any(tail is each for each in self._questions):
                *before, question = tail.ending
                if self._is_asked_again(before[0] if before else None, question):
                    new.setdefault(question.index, question)
                    is_prompt |= self._starts_subgraph and not before
            # A state may hold one message under several keys.
            new = {
                at: each for at, each in new.items() if (each.fingerprint, each.nth) not in taken
            }
            taken.update((item.fingerprint, item.nth) for item in new.values())
            if new and self._row.kind == "carried":
                answers.append(self._answer_to(new[max(new)], tail))
            selection.append((tail.listed, list(new)))
            for item in new.values():
                counts = (max(len(self.stored[each]), item.nth - 1) for each in item.fingerprints)
                equals_before += [None if is_prompt else count for count in counts]
        endings = [tail.ending[-1].fingerprint for tail in self._tails if tail.ending]
        answered_at = answers[0].at if answers and answers[0] else None
        return NewMessages(selection, equals_before, endings, answered_at, remember)

    def _is_new(self, item: Item) -> bool:
        equals = self.stored[item.fingerprint]
        if self._is_stored_with_its_id(item):
            return False
        if self.has_ids and item.message.id and equals and all(each.id for each in equals):
            return True
        return item.nth > max(len(equals), self._cache.counts[item.fingerprint])

    def _is_stored_with_its_id(self, item: Item) -> bool:
        id = id_digest(self._session, item.message)
        return bool(id) and any(each.id == id for each in self.stored[item.fingerprint])

    def _may_ask_again(self, tail: Tail) -> bool:
        if not tail.ending or tail.ending[-1].message.role != "user":
            return False
        if self._opens or self._only_new or self._call:
            return True
        is_unread = bool(tail.items) or (self._starts_subgraph and len(tail.ending) == 1)
        return is_unread and tail.ending[-1].fingerprint != self._cache.newest

    def _is_asked_again(self, before: Item | None, question: Item) -> bool:
        """Counting cannot tell a second "yes" from the first, once trimming has removed that."""
        equals, row = self.stored[question.fingerprint], self._row
        if self._is_stored_with_its_id(question):
            return False
        # Each tool call gives its subagent a brief of its own, unless it hands on the user's.
        is_users = question.message.id and equals and not equals[-1].in_subgraph
        if self._call and not before and not is_users:
            return all(each.parent_call != self._call for each in equals)
        if not equals:
            return False
        last = equals[-1]
        follows_answer = before is not None and before.message.role == "assistant"
        answers = self.stored[before.fingerprint] if before and follows_answer else []
        # A saver has stored each question of the root graph, so a subgraph finds none of those new.
        is_roots = self._starts_subgraph and not last.in_subgraph
        if answers and answers[-1].at > last.at and not is_roots:
            return True
        if self._starts_subgraph and before is None:
            # A subagent's prompt, unless it may be the parent's own message, which had no id.
            # The call that led here may be in this very commit, so the cache is asked too.
            if last.in_subgraph:
                return not last.is_newest
            return bool(last.id) and (bool(self._cache.newest) or not last.is_newest)
        if self._only_new:
            # Only another attempt at this very step can have stored it.
            return last.at < row.started_at and (row.attempt == 1 or not last.is_newest)
        return self._opens and not last.is_newest and last.checkpoint_id != row.checkpoint_id

    def _answer_to(self, question: Item, tail: Tail) -> RecordedMessage | None:
        """With `durability="exit"`, activities store their messages before a saver sees the input."""
        later = [item for item in tail.items if item.index > question.index]
        if question.message.role != "user" or not later:
            return None
        # The list may have lost its start, so equal messages are counted from the end.
        nth = sum(item.fingerprint == later[0].fingerprint for item in later)
        equals = self.stored[later[0].fingerprint]
        answer = equals[-nth] if nth <= len(equals) else None
        return answer if answer and (answer.in_subgraph or not self._row.checkpoint_ns) else None
