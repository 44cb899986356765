"""Lays a page of messages out, with the answers and forks that came between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any

from stepstore.conversations import copies, forms, words
from stepstore.conversations.records import Message
from stepstore.history.records import Fork, Input, Step
from stepstore.web.outline import LONGEST_TEXT, Node, Outliner

_CHARACTERS = 2_000_000
_NODES = 30_000


@dataclass(frozen=True, slots=True)
class Said:
    message: Message
    outline: Node
    step_key: str | None
    """The step that added it or, for an input, one that followed."""
    node: str | None
    matches: bool
    """It has a word that was searched for."""


@dataclass(frozen=True, slots=True)
class Answer:
    """What a graph was resumed with."""

    created_at: datetime
    outline: Node


def lay_out(
    messages: Sequence[Message],
    events: Sequence[Input | Fork],
    steps: Sequence[Step],
    search: str,
    *,
    is_first: bool,
    is_last: bool,
) -> list[Said | Answer | Fork]:
    """Of the `events`, only those in the time of these messages are shown."""
    tools = {}
    longest = _fair_length([len(message.text) for message in messages])
    nodes = min(1000, _NODES // max(len(messages), 1))
    pending = sorted(events, key=lambda event: event.created_at, reverse=True)
    rows: list[Said | Answer | Fork] = []

    def add_events(until: datetime | None) -> None:
        while pending and (until is None or pending[-1].created_at <= until):
            event = pending.pop()
            if isinstance(event, Fork):
                rows.append(event)
            else:
                rows.append(Answer(event.created_at, Outliner(2000, 50).node(event.value, 0)))

    for index, message in enumerate(messages):
        add_events(message.created_at)
        if index == 0 and not is_first:
            rows.clear()
        tools.update({call.id: call.name for call in message.tool_calls})
        if message.role == "tool" and not message.name:
            message = replace(message, name=tools.get(message.tool_call_id))
        outline = Outliner(longest, nodes).message(message, message.value)
        matches = bool(search) and words.has_a_term(_searched(message), search)
        rows.append(Said(message, outline, *_step_of(messages, index, steps), matches))
    if is_last:
        add_events(None)
    return rows


def _searched(message: Message) -> list[Any]:
    """A message's value has what its provider's tools returned, and may have other messages."""
    own = (each for each in forms.read(message.value, shorthand=True) if each.text == message.text)
    calls = [[call.name, call.arguments] for call in message.tool_calls]
    return [*map(copies.searchable, islice(own, 1)), calls]


def _fair_length(lengths: Sequence[int]) -> int:
    """The most that a message may show. Only the longest ones are cut to fit the page."""
    left = _CHARACTERS
    for done, length in enumerate(sorted(lengths)):
        share = left // (len(lengths) - done)
        if min(length, LONGEST_TEXT) > share:
            return share
        left -= min(length, LONGEST_TEXT)
    return 2 * LONGEST_TEXT  # A message's calls have room beside its text.


def _step_of(
    messages: Sequence[Message], index: int, steps: Sequence[Step]
) -> tuple[str | None, str | None]:
    message = messages[index]
    if message.step_key:
        return message.step_key, message.node
    following = next((step for step in steps if step.started_at >= message.created_at), None)
    # The first of a later page of steps may be long after it.
    if following and (following.number == 1 or following is not steps[0]):
        return following.key, following.node
    later = ((each.step_key, each.node) for each in messages[index:] if each.step_key)
    return next(later, (None, None))
