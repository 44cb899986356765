"""Remembers how far each list of messages has been read, so that a step reads only its new end."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from stepstore.conversations.forms import MessageList, Parsed
from stepstore.conversations.listing import fingerprint
from stepstore.storage_driver.records import Scope

_LISTS_OF_A_SESSION = 8


@dataclass(frozen=True, slots=True)
class Item:
    """An item of a list. One that holds several messages goes by its last."""

    index: int
    message: Parsed
    fingerprints: Sequence[int]
    nth: int = 0
    """Which one it is, in its list, of those with its fingerprint."""

    @property
    def fingerprint(self) -> int:
        return self.fingerprints[-1]


@dataclass(slots=True)
class _Progress:
    """A list is taken to be the same list while its first item and its last read one are."""

    length: int = 0
    last: Sequence[int] = ()
    counts: Counter[int] = field(default_factory=Counter)


@dataclass(slots=True)
class Tail:
    """The part of a list that has not been read before."""

    listed: MessageList
    key: object
    progress: _Progress
    start: int
    items: list[Item]
    ending: list[Item]
    """The list's last two items, whether or not they were read before."""


@dataclass(slots=True)
class ReadLists:
    """What this process knows of a session's messages. Losing it only costs a query."""

    counts: Counter[int] = field(default_factory=Counter)
    """How many messages with each fingerprint are known to be stored."""
    newest: int | None = None
    lists: dict[object, _Progress] = field(default_factory=dict)

    def tail_of(self, session: Scope, listed: MessageList) -> Tail:
        parsed: dict[int, Item | None] = {}

        def item_at(index: int) -> Item | None:
            if index not in parsed:
                messages = listed.read(index) if 0 <= index < len(listed.items) else []
                fingerprints = [fingerprint(session, message) for message in messages]
                parsed[index] = Item(index, messages[-1], fingerprints) if messages else None
            return parsed[index]

        first, length = item_at(0), len(listed.items)
        key = listed.path, first and first.fingerprint
        progress = self.lists.get(key) or _Progress()
        start, last_read = progress.length, progress.last
        if not ((last := item_at(start - 1)) and last.fingerprints == last_read):
            progress, start = _Progress(), 0
        items, counts = [], Counter[int]()
        for item in filter(None, map(item_at, range(start, length))):
            counts[item.fingerprint] += 1
            nth = progress.counts[item.fingerprint] + counts[item.fingerprint]
            items.append(Item(item.index, item.message, item.fingerprints, nth))
        ending = list(filter(None, map(item_at, (length - 2, length - 1))))
        return Tail(listed, key, progress, start, items, ending)

    def advance(self, tail: Tail) -> None:
        """Call it once the tail's messages are stored."""
        progress = tail.progress
        if progress.length != tail.start or not tail.items:
            return  # A parallel node has read further.
        for item in tail.items:
            progress.counts[item.fingerprint] = item.nth
            self.counts[item.fingerprint] = max(self.counts[item.fingerprint], item.nth)
        progress.length, progress.last = tail.items[-1].index + 1, tail.items[-1].fingerprints
        self.lists.pop(tail.key, None)
        self.lists[tail.key] = progress
        if len(self.lists) > _LISTS_OF_A_SESSION:
            del self.lists[next(iter(self.lists))]
