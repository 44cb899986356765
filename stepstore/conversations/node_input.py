"""Tells which messages of an update are new, by the state that its node was given.

A message with an id is old if the state held that id with the same content. One with no id is old
if the list that it replaces held an equal one, counting repeats.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from stepstore._util.states import Unedited, equal, fields_of, outer_copy, usual_id
from stepstore.conversations import removals
from stepstore.conversations.forms import MessageList, Parsed, Path, id_of, message_lists, read
from stepstore.conversations.records import ToolCall

Selection = Sequence[tuple[MessageList, Sequence[int]]]
"""Each list of messages in a value, with the indexes of its new items."""

_SEARCHED_FOR_A_CALL = 200


@dataclass(frozen=True, slots=True)
class OldMessage:
    message: Parsed
    equals_after: int
    """How many later messages of its list are equal to it."""


@dataclass(frozen=True)
class NodeInput:
    """The state that a node was given, as live objects or as plain data."""

    state: Any = None
    appended: Collection[str] | None = None
    """The keys whose reducer adds an update to what is there. None where that is unknown."""
    lists_messages: bool = True
    """False for a tool of another agent plugin, whose result is read from the model's next input."""
    unedited: Unedited | None = None
    """Where `state` has the very messages that a node may edit in place."""

    @classmethod
    def copy_of(cls, state: Any, appended: Collection[str] | None = None) -> Self:
        """For a node that is yet to run, and may change its lists and dicts in place."""
        state = outer_copy(fields_of(state), 3)
        return cls(state, appended, unedited=Unedited(state))

    @cached_property
    def before(self) -> Any:
        """The state without the node's edits in place."""
        return self.unedited.state() if self.unedited else self.state

    @cached_property
    def _lists(self) -> list[MessageList]:
        return message_lists(self.before)

    @cached_property
    def _ids(self) -> list[list[str | None]]:
        """Those of each list's items."""
        return [[usual_id(item) or id_of(item) for item in old.items] for old in self._lists]

    @cached_property
    def _all_ids(self) -> set[str | None]:
        return set[str | None]().union(*self._ids)

    @cached_property
    def _places(self) -> dict[str | None, list[tuple[MessageList, int]]]:
        places = defaultdict(list)
        for old, ids in zip(self._lists, self._ids, strict=True):
            for index, id in enumerate(ids):
                places[id].append((old, index))
        return places

    def _places_of(self, id: str | None) -> list[tuple[MessageList, int]]:
        """Most ids are new, and a set tells that far sooner than `_places` is made."""
        return self._places[id] if id and id in self._all_ids else []

    def select(self, update: Any, *, is_input: bool = False) -> Selection:
        selection = []
        for listed in message_lists(update) if self.lists_messages else ():
            new, last = list(self._new_indexes(listed)), len(listed.items) - 1
            if is_input and last not in new[-1:] and self._asks_again(listed):
                new.append(last)
            selection.append((listed, new))
        return _once_across_keys(selection)

    def with_id(self, id: str | None) -> OldMessage | None:
        for old, index in self._places_of(id):
            if messages := old.read(index):
                return _old_message(old, index, messages[-1])
        return None

    def withdrawn(self, update: Any, new: Collection[Path]) -> list[OldMessage]:
        """The answers to the user's last message that an update removes, such as a draft.

        `new` are the paths of the update's new messages.
        """
        found: list[OldMessage] = []
        for listed in message_lists(update):
            removed = removals.removed_ids(listed)
            if old := self._replaced_by(listed, removed):
                kept = len(listed.items) - len(removed) - sum(p[:-1] == listed.path for p in new)
                if kept < len(old.items) and (is_kept := removals.kept_of_turn(listed, new)):
                    found += _withdrawn(old, is_kept)
            elif removed:
                for old in self._lists:
                    found += _withdrawn(old, partial(_is_not_among, removed))
        return found

    def _replaced_by(self, listed: MessageList, removed: Collection[str]) -> MessageList | None:
        """Only the conversation, since another list may be a mere view of that."""
        is_plain = self.appended is not None and listed.key not in self.appended
        if not (is_plain or removals.REMOVE_ALL in removed or removals.is_overwrite(listed)):
            return None
        own = [old for old in self._lists if old.key == listed.key and len(old.path) == 1]
        return own[0] if own and (listed.key == "messages" or len(self._lists) == 1) else None

    def call(self, id: str) -> ToolCall | None:
        """The latest tool call with this id."""
        for old in self._lists:
            for _, message in old.backwards(_SEARCHED_FOR_A_CALL):
                if call := next((each for each in message.calls.values() if each.id == id), None):
                    return call
        # A tool's own task may be sent only its call.
        sent = self.state.get("tool_call") if isinstance(self.state, Mapping) else self.state
        for each in sent if isinstance(sent, list) else [sent or self.state]:
            if isinstance(each, Mapping) and each.get("id") == id and "args" in each:
                return ToolCall(id, str(each.get("name")), each["args"])
        return None

    def last_turn(self, key: str | None) -> list[Parsed]:
        """The end of the list under a key, from the last message that is no tool's result."""
        turn: list[Parsed] = []
        for old in (each for each in self._lists if each.key == key):
            for _, message in old.backwards(_SEARCHED_FOR_A_CALL):
                turn.insert(0, message)
                if message.role != "tool":
                    break
        return turn

    def _asks_again(self, listed: MessageList) -> bool:
        """A user may repeat their words. Only a state that is handed back ends with old ones."""
        last = listed.read(len(listed.items) - 1)
        if not last or last[-1].role != "user" or last[-1].id:
            return False
        ends = (old.items[-1] for old in self._lists)
        return len(listed.items) == 1 or not any(_same(listed.items[-1], end) for end in ends)

    def _new_indexes(self, listed: MessageList) -> Sequence[int]:
        items, key = listed.items, listed.key
        own = [old for old in self._lists if old.key == key and key is not None]
        before = own[0].items if own else ()
        if 0 < len(before) < len(items) and all(map(_same, items, before)):
            return range(len(before), len(items))
        appends = len(items) == 1 if self.appended is None else key in self.appended
        appends = appends and not removals.is_overwrite(listed)
        # A conversation lists what it takes over from another key. Any other list may be a mere
        # view of the conversation, such as the part that a model is shown.
        is_conversation = key == "messages" or key in (self.appended or ())
        has_key = isinstance(self.state, Mapping) and key in self.state
        lists = own if is_conversation and has_key else self._lists
        new = [index for index in range(len(items)) if not self._has_id(items[index], lists)]
        for old in () if appends else sorted(lists, key=lambda old: old.key != key):
            if new and (len(items) > 1 or old.key == key):
                new = list(_unmatched(items, new, old.items))
        return new

    def _has_id(self, item: Any, lists: Sequence[MessageList]) -> bool:
        return any(
            _same(item, old.items[index])
            for old, index in self._places_of(id_of(item))
            if any(old is each for each in lists)
        )


def _withdrawn(old: MessageList, is_kept: Callable[[Parsed], bool]) -> list[OldMessage]:
    """Trimming is no withdrawal. It removes the user's message too, or else earlier tool calls."""
    answers: list[OldMessage] = []
    keeps_later = False
    for index, message in old.backwards():
        if message.role == "user":
            return answers if is_kept(message) else []
        if is_kept(message):
            keeps_later = True
        elif not (keeps_later and (message.calls or message.role == "tool")):
            answers.append(_old_message(old, index, message))
    return []


def _is_not_among(ids: Collection[str], message: Parsed) -> bool:
    return message.id not in ids


def _old_message(old: MessageList, index: int, message: Parsed) -> OldMessage:
    later = old.items[index + 1 : index + 1 + _SEARCHED_FOR_A_CALL]
    gist = _id_and_gist(old.items[index])[1]
    return OldMessage(message, sum(_id_and_gist(item)[1] == gist for item in later))


def _once_across_keys(selection: Selection) -> Selection:
    """A node may put one message under several keys, such as `messages` and `last_reply`."""
    if len({listed.key for listed, new in selection if new}) < 2:
        return selection
    first_keys: dict[tuple[str | None, str], str | None] = {}

    def is_first(listed: MessageList, index: int) -> bool:
        return first_keys.setdefault(_id_and_gist(listed.items[index]), listed.key) == listed.key

    # The usual key has the first claim, and then any list.
    ranked = sorted(selection, key=lambda each: (each[0].key != "messages", each[0].alone))
    return [(listed, [i for i in new if is_first(listed, i)]) for listed, new in ranked]


def _id_and_gist(item: Any) -> tuple[str | None, str]:
    parsed = read(item, shorthand=True)
    return parsed[-1].id if parsed else None, "\0".join(each.gist() for each in parsed)


def _same(item: Any, old: Any) -> bool:
    if equal(item, old):
        return True
    (item_id, gist), (old_id, old_gist) = _id_and_gist(item), _id_and_gist(old)
    if not gist or gist != old_gist:
        return False
    if item_id and old_id:
        return item_id == old_id and equal(_other_blocks(item), _other_blocks(old))
    return True


def _other_blocks(item: Any) -> list[Any]:
    return [block for message in read(item) for block in message.other_blocks]


def _unmatched(items: Sequence[Any], indexes: Sequence[int], old: Sequence[Any]) -> Iterator[int]:
    """Each held message stands for one equal item, unless their ids tell them apart."""
    taken = set(map(id_of, items)) - {None}
    ids: dict[str, list[str | None]] = defaultdict(list)
    for old_id, gist in map(_id_and_gist, old):
        if gist and old_id not in taken:
            ids[gist].append(old_id)
    for index in indexes:
        item_id, gist = _id_and_gist(items[index])
        alike = ids[gist]
        if None in alike:
            alike.remove(None)
        elif alike and not item_id:
            alike.pop()
        else:
            yield index
