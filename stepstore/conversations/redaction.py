"""Finds each message in what `redact` has made of a value. SQL gets nothing that it left out."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stepstore._util.json_text import to_json
from stepstore.conversations.forms import Path, value_at


class Redacted:
    def __init__(self, redact: Callable[[Any], Any], value: Any, shown: Any) -> None:
        """`shown` is what `redact` has returned for the `value`."""
        self._redact = redact
        self._value = value
        self._shown = shown
        self._listed: dict[Path, set[str]] = {}

    def item(self, item: Any, path: Path) -> Any:
        """What SQL may see of the message at a path, or None."""
        if value_at(self._value, path) != item:
            # A call that was edited. `redact` is asked again, with the edit in its place.
            edited = _with(self._value, path, item)
            return Redacted(self._redact, edited, self._redact(edited))._find(item, path)
        return self._find(item, path)

    def _find(self, item: Any, path: Path) -> Any:
        if self._keeps_place(path):
            return value_at(self._shown, path)
        # `redact` has dropped some of the list, so indexes no longer match. Redact this message
        # alone, and show the result only if the redacted list holds it too.
        first = tuple(0 if isinstance(key, int) else key for key in path)
        if first not in self._listed:
            self._listed[first] = set(map(_text, _all_at(self._shown, first)))
        if not self._listed[first]:
            return None
        alone = value_at(self._redact(_nested(item, path)), first)
        return alone if _text(alone) in self._listed[first] else None

    def _keeps_place(self, path: Path) -> bool:
        starts = [path[:end] for end in range(len(path))]
        pairs = [(value_at(self._shown, start), value_at(self._value, start)) for start in starts]
        return value_at(self._shown, path) is not None and all(
            isinstance(after, list) and len(after) == len(before)
            for after, before in pairs
            if isinstance(before, list)
        )


def _text(item: Any) -> str:
    return to_json(item, sort_keys=True)


def _all_at(value: Any, path: Path) -> Iterator[Any]:
    """Each index in the path stands for all the items of its list."""
    if not path:
        yield value
    elif isinstance(value, list | tuple) and isinstance(path[0], int):
        for item in value:
            yield from _all_at(item, path[1:])
    elif isinstance(value, Mapping) and path[0] in value:
        yield from _all_at(value[path[0]], path[1:])


def _nested(item: Any, path: Path) -> Any:
    for key in reversed(path):
        item = [item] if isinstance(key, int) else {key: item}
    return item


def _with(value: Any, path: Path, item: Any) -> Any:
    if not path:
        return item
    changed = dict(value) if isinstance(value, Mapping) else list(value)
    changed[path[0]] = _with(value[path[0]], path[1:], item)
    return changed
