"""Finds the model responses in a step's result that the step was not given."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from stepstore.history_sink.billing.usage import (
    HOLDERS,
    counts_holder,
    fields_of,
    read_usage,
    response_id,
)
from stepstore.history_sink.sql_copy import DEEPEST

Response = Mapping[str, Any]

_CONTENT = ("content", "choices", "candidates", "output")
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def snapshot(arguments: Iterable[Any]) -> list[Any]:
    """Enough of a copy that a node which appends to its state in place does not change it."""

    def copied(value: Any) -> Any:
        return value.copy() if type(value) in (list, dict) else value

    return [
        {name: copied(value) for name, value in fields_of(argument).items()} or copied(argument)
        for argument in arguments
    ]


def new_responses(result: Any, given: Any, known_ids: Collection[str] = ()) -> list[Response]:
    """What was `given` is looked at only if the result has a response that is not known."""
    visited: set[int] = set()
    found = [(response_id(each), each) for each in _responses(result, 0, visited)]
    if not (found := [(id, each) for id, each in found if id not in known_ids]):
        return []
    old_ids, old_without_id = set[str](), Counter[str]()
    # So that a step's work does not grow with its state. The session's rows know any older id.
    last = len(visited) + 8 if all(id for id, _ in found) else 0
    for each in _responses(given, 0, set(), last):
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
        if id:
            old_ids.add(id)
    return new


def _fingerprint(response: Response) -> str:
    """Only what survives a reducer that turns a dict into a message and gives it an id."""
    content = next((response[key] for key in _CONTENT if key in response), None) or None
    return json.dumps([content, read_usage(response)[0].totals], default=str, skipkeys=True)


def _responses(value: Any, depth: int, visited: set[int], last: int = 0) -> Iterator[Response]:
    """Unless `last` is 0, only so many items at the end of each list are looked at."""
    if depth > DEEPEST or id(value) in visited:
        return
    visited.add(id(value))
    children: Iterable[Any]
    if isinstance(value, list | tuple):
        children = value[-last:]
    else:
        fields = fields_of(value)
        is_message = "content" in fields and ("role" in fields or "type" in fields)
        if not HOLDERS.isdisjoint(fields) and counts_holder(fields) is not None:
            # An update may carry a total beside the messages that it sums up.
            others = (
                [] if "content" in fields else [v for k, v in fields.items() if k not in HOLDERS]
            )
            inner = [
                each for other in others for each in _responses(other, depth + 1, visited, last)
            ]
            yield from inner or [fields]
            return
        children = [fields.get("artifact")] if is_message else fields.values()
    for child in children:
        if type(child) not in _SCALARS:
            yield from _responses(child, depth + 1, visited, last)
