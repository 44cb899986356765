"""Finds the model responses in a step's result that the step was not given."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepstore._util.states import usual_id
from stepstore.usage.fields import dict_of
from stepstore.usage.usage import HOLDERS, has_counts, read_usage, response_id

Response = Mapping[str, Any]

_DEEPEST = 64
_CONTENT = ("content", "choices", "candidates", "output")
_LATEST = 16
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def new_responses(result: Any, given: Any, known_ids: Collection[str] = ()) -> list[Response]:
    """What was `given` is looked at only if the result has a response that is not known."""
    in_result = _Search()
    found = _last_of_each_id(in_result.responses(result))
    if not (found := [(id, each) for id, each in found if id not in known_ids]):
        return []
    clues = {clue for id, each in found for clue in (id, each.get("content")) if type(clue) is str}
    old_ids, old_without_id = set[str](), Counter[str]()
    for each in _Search(len(in_result.visited) + 8, in_result.visited, clues).responses(given):
        if id := response_id(each):
            old_ids.add(id)
        else:
            old_without_id[_fingerprint(each)] += 1
    new = []
    for id, each in found:
        if id in old_ids:
            continue
        if old_without_id and old_without_id[fingerprint := _fingerprint(each)]:
            old_without_id[fingerprint] -= 1
            continue
        new.append(each)
    return new


def is_bare(response: Response) -> bool:
    """It has counts, but neither an id nor an answer. So it may be a total of other responses."""
    return not response_id(response) and response.keys().isdisjoint(_CONTENT)


def models_in(given: Any) -> set[str | None]:
    """Those of the latest whole responses in a step's input."""
    found = _Search(_LATEST).responses(given)
    return {read_usage(each)[0].model for each in found if not is_bare(each)}


def _last_of_each_id(responses: Iterable[Response]) -> list[tuple[str | None, Response]]:
    """The chunks of a stream share an id, and their counts are running totals."""
    found = {response_id(each) or place: each for place, each in enumerate(responses)}
    return [(key if isinstance(key, str) else None, each) for key, each in found.items()]


def _fingerprint(response: Response) -> str:
    """Only what survives a reducer that turns a dict into a message and gives it an id."""
    content = next((response[key] for key in _CONTENT if key in response), None) or None
    return json.dumps([content, read_usage(response)[0].totals], default=str, skipkeys=True)


@dataclass(slots=True)
class _Search:
    last: int = 0
    """Unless this is 0, only so many items at the end of each list are read, and two at its start."""
    wanted: Collection[int] = ()
    """The identities of items that are read wherever they are."""
    clues: Collection[str] | None = None
    """If set, a message of plain text is passed over unless its id or its text is among these.
    An item whose id is among them is read wherever it is."""
    visited: set[int] = field(default_factory=set)

    def responses(self, value: Any, depth: int = 0) -> Iterator[Response]:
        if depth > _DEEPEST or id(value) in self.visited:
            return
        self.visited.add(id(value))
        if isinstance(value, list | tuple):
            yield from self._among(self._worth_reading(value), depth)
            return
        fields = dict_of(value)
        is_message = "content" in fields and ("role" in fields or "type" in fields)
        if (
            not HOLDERS.isdisjoint(fields)
            and not (is_message and self._is_passed_over(fields))
            and has_counts(fields)
        ):
            # An update may carry a total beside the messages that it sums up.
            is_answer = "content" in fields or "choices" in fields
            others = () if is_answer else (fields[k] for k in fields if k not in HOLDERS)
            yield from list(self._among(others, depth)) or [fields]
        else:
            yield from self._among(
                [fields.get("artifact")] if is_message else fields.values(), depth
            )

    def _worth_reading(self, items: Sequence[Any]) -> Sequence[Any]:
        if not self.last or len(items) <= self.last + 2:
            return items
        wanted, clues = self.wanted, self.clues
        # The rows of a copied or imported thread do not know an old response, however far back.
        same = (
            [x for x in items if id(x) in wanted or usual_id(x) in clues]
            if clues is not None
            else ()
        )
        return [*items[:2], *same, *items[-self.last :]]

    def _among(self, children: Iterable[Any], depth: int) -> Iterator[Response]:
        for child in children:
            if type(child) not in _SCALARS:
                yield from self.responses(child, depth + 1)

    def _is_passed_over(self, message: Response) -> bool:
        text = message["content"]
        if self.clues is None or not (type(text) is str and text):
            return False
        return text not in self.clues and response_id(message) not in self.clues
