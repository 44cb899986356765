"""How an update removes messages from a list, by LangGraph's conventions."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from stepstore._util.states import fields_of
from stepstore.conversations.forms import MessageList, Parsed, Path, id_of, message_lists

REMOVE_ALL = "__remove_all__"
_OVERWRITES = (("__overwrite__",), ("value",))


def is_overwrite(listed: MessageList) -> bool:
    return listed.path[-1:] in _OVERWRITES


def removed_ids(listed: MessageList) -> set[str]:
    return set(filter(None, map(_removed_id, listed.items)))


def kept_of_turn(listed: MessageList, new: Collection[Path]) -> Callable[[Parsed], bool] | None:
    """For a list that replaces another: a test, made once for each message of that one's last turn.

    None if the list has no old message of the user's to end with. `new` are its new items' paths.
    """
    ids, gists = set[str | None](), Counter[str]()

    def is_kept(message: Parsed) -> bool:
        gist = message.gist()
        gists[gist] -= 1
        return bool(message.id and message.id in ids) or gists[gist] >= 0

    for index, message in listed.backwards():
        is_new = listed.path_of(index) in new
        ids.add(message.id)
        gists[message.gist()] += not is_new
        if message.role == "user":
            return None if is_new else is_kept
    return None


def merged(key: str, updates: Iterable[Any]) -> list[Any]:
    """The messages that these updates of a key leave, if its reducer merges them by id."""
    items: dict[object, Any] = {}
    for listed in (each for update in updates for each in message_lists({key: update})):
        if is_overwrite(listed):
            items.clear()
        for item in listed.items:
            if (removed := _removed_id(item)) == REMOVE_ALL:
                items.clear()
            elif removed:
                items.pop(removed, None)
            else:
                items[id_of(item) or object()] = item
    return list(items.values())


def _removed_id(item: Any) -> str | None:
    fields = fields_of(item)
    id = (
        fields.get("id") if isinstance(fields, Mapping) and fields.get("type") == "remove" else None
    )
    return id if isinstance(id, str) else None
