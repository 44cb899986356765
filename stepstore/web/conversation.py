"""Lays a page of messages out: subagents under their calls, and what happened between messages."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice
from typing import Any

from stepstore.conversations import copies, forms
from stepstore.conversations.records import Message
from stepstore.history.records import Fork, Input, Spend, Step, Turn
from stepstore.web.marks import Search
from stepstore.web.outline import LONGEST_TEXT, Node, Outliner
from stepstore.web.stops import Stop, merged

_CHARACTERS = 2_000_000
_NODES = 30_000
_NODES_OF_ONE = 1000
_MATCHES_IN_FULL = 20

Event = Input | Fork | Stop


@dataclass(frozen=True, slots=True)
class Said:
    message: Message
    outline: Node
    step_key: str | None
    """The step that added it or, for an input, the one that answered or else came next."""
    node: str | None
    spend: Spend | None
    is_brief: bool
    """An agent said it to a subagent, in the role of a user."""
    caller: str | None
    """That agent's name, if its call is on the page and has one."""
    matches: int
    """How many terms of the search it has."""

    @property
    def is_summary(self) -> bool:
        """LangChain's middleware gives its summary of a conversation the role of a user."""
        match self.message.value:
            case {"additional_kwargs": {"lc_source": "summarization"}}:
                return True
        return False


@dataclass(frozen=True, slots=True)
class Answer:
    """What a graph was resumed with."""

    created_at: datetime
    outline: Node
    matches: int


@dataclass(frozen=True, slots=True)
class Subagent:
    """The messages of one run of an agent that a tool called."""

    name: str
    checkpoint_ns: str
    position: int
    spend: Spend | None
    is_under_call: bool
    """False if the call is on an earlier page."""
    rows: list["Row"] = field(default_factory=list)


Row = Said | Answer | Subagent | Stop | Fork | Turn


@dataclass(slots=True)
class _Call:
    message: Message
    name: str
    node: Node
    is_answered: bool = False


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What is known of the session beyond the page's messages."""

    events: Sequence[Event]
    turns: Sequence[Turn]
    steps: Sequence[Step]
    """A page of them."""
    spends: Mapping[str, tuple[str, Spend]]
    """By step: its checkpoint namespace and what it spent."""


class Layout:
    def __init__(
        self, messages: Sequence[Message], around: Surroundings, search: Search, *, is_first: bool
    ) -> None:
        self.rows: list[Row] = []
        self.matches: list[Said] = []
        self._messages, self._around, self._search = messages, around, search
        self._longest = _fair_length([len(message.text) for message in messages])
        self._calls: dict[str | None, list[_Call]] = defaultdict(list)
        self._orphans: list[Subagent] = []
        self._priced: set[str | None] = set()
        self._spent_within = _spent_by_namespace(around.spends)
        events = sorted(around.events, key=lambda event: event.created_at)
        if not is_first:
            events = [e for e in events if messages and e.created_at > messages[0].created_at]
        self._events = events[::-1]

    def build(self, next_page_at: datetime | None) -> None:
        """The events from `next_page_at` on are left for the next page."""
        turns = {turn.position: turn for turn in self._around.turns}
        for index, message in enumerate(self._messages):
            rows = self._place_of(message)
            self._add_events(rows, message.created_at)
            if message.position in turns:
                self.rows.append(turns[message.position])
            rows.append(said := self._said(index))
            nodes = (node for part, node in said.outline.children if part == "call")
            for call, node in reversed(list(zip(message.tool_calls, nodes, strict=False))):
                self._calls[call.id].append(_Call(message, call.name, node))
        self._add_events(self.rows, next_page_at)

    def _place_of(self, message: Message) -> list[Row]:
        """The list that a message goes in."""
        if message.role == "tool" and (call := self._answered_by(message)):
            # Otherwise a result follows its call at once, and needs no pairing.
            is_apart = call.node.nested or len(call.message.tool_calls) > 1
            if is_apart and not call.is_answered:
                call.is_answered = True
                return call.node.nested
        if message.parent_tool_call_id is None:
            return self.rows
        call = self._parent_of(message)
        for each in call.node.nested if call else self._orphans:
            if isinstance(each, Subagent) and _is_within(message.checkpoint_ns, each.checkpoint_ns):
                return each.rows
        ns = message.checkpoint_ns
        # With `checkpointer=True`, all runs of a subagent share a namespace that names no task.
        spend = self._spent_within.get(ns) if ":" in ns else None
        subagent = Subagent(message.agent or "subagent", ns, message.position, spend, bool(call))
        (call.node.nested if call else self.rows).append(subagent)
        if not call:
            self._orphans.append(subagent)
        return subagent.rows

    def _answered_by(self, result: Message) -> _Call | None:
        """Models reuse the ids of calls, and two runs of one subagent may use the same."""
        calls = [
            call
            for call in reversed(self._calls[result.tool_call_id])
            if call.message.parent_tool_call_id == result.parent_tool_call_id
            and (
                not result.parent_tool_call_id or call.message.checkpoint_ns == result.checkpoint_ns
            )
        ]
        latest = [call for call in calls if call.message is calls[0].message]
        return next((call for call in latest if not call.is_answered), calls[0] if calls else None)

    def _parent_of(self, message: Message) -> _Call | None:
        for call in reversed(self._calls[message.parent_tool_call_id]):
            ns = call.message.checkpoint_ns
            if not call.message.parent_tool_call_id or message.checkpoint_ns.startswith(f"{ns}|"):
                return call
        return None

    def _said(self, index: int) -> Said:
        message = self._messages[index]
        if message.role == "tool" and not message.name and (call := self._answered_by(message)):
            message = replace(message, name=call.name)
        matches = self._search.terms_in(_searched(message)) if self._search else 0
        has_room = matches and len(self.matches) < _MATCHES_IN_FULL
        nodes = _NODES_OF_ONE if has_room else min(_NODES_OF_ONE, _NODES // len(self._messages))
        outline = Outliner(self._longest, nodes).message(message, message.value)
        if matches:
            self._search.mark(outline, _searched(message))
        spend = None
        if message.role == "assistant" and message.step_key not in self._priced:
            self._priced.add(message.step_key)
            _, spend = self._around.spends.get(message.step_key or "", ("", None))
        # Without one of our savers, the user's own message may first be seen in a subgraph.
        is_inner = message.parent_tool_call_id or (message.agent and self._around.turns)
        is_brief = bool(message.role == "user" and is_inner and not message.step_key)
        parent = self._parent_of(message) if is_brief and message.parent_tool_call_id else None
        caller = (parent.message.agent or parent.message.name) if parent else None
        said = Said(message, outline, *self._step_of(index), spend, is_brief, caller, matches)
        self.matches += [said] if matches else []
        return said

    def _step_of(self, index: int) -> tuple[str | None, str | None]:
        message, steps = self._messages[index], self._around.steps
        if message.step_key:
            return message.step_key, message.node
        ns, at = message.checkpoint_ns, message.created_at
        for later in islice(self._messages, index, None):
            if later.checkpoint_ns.startswith(ns):
                if later.step_key:
                    return later.step_key, later.node
                if later.checkpoint_ns == ns and later.created_at > at:
                    break  # The next input came before any answer.
        # A later page of steps may begin long after the message.
        if steps and (steps[0].number == 1 or steps[0].started_at < at):
            for step in steps:
                if step.started_at >= at and step.checkpoint_ns == ns:
                    return step.key, step.node
        return None, None

    def _add_events(self, rows: list[Row], until: datetime | None) -> None:
        """An answer goes with the agent that then goes on. Other events are the whole graph's."""
        while self._events and (until is None or self._events[-1].created_at <= until):
            if rows is not self.rows and not isinstance(self._events[-1], Input):
                return
            event, last = self._events.pop(), self.rows[-1] if self.rows else None
            if isinstance(event, Input):
                outline = Outliner(2000, 50).node(event.value, 0)
                if matches := self._search.terms_in(event.value):
                    self._search.mark(outline, event.value)
                rows.append(Answer(event.created_at, outline, matches))
                continue
            if isinstance(event, Stop):
                if isinstance(last, Stop) and merged(last, event):
                    self.rows.pop()
                errors = [event.error, *(each.error for each in event.steps)]
                event.matches = self._search.terms_in(errors)
            self.rows.append(event)


def subagents_in(rows: Sequence[Row]) -> Iterator[str]:
    """Their checkpoint namespaces, in the order of the page."""
    for row in rows:
        if isinstance(row, Subagent):
            yield row.checkpoint_ns
            yield from subagents_in(row.rows)
        elif isinstance(row, Said):
            for _, part in row.outline.children:
                yield from subagents_in(part.nested)


def _is_within(ns: str, outer: str) -> bool:
    """Not so for `tools:id|1` and `tools:id`, which is the second graph that one tool has called."""
    rest = ns.removeprefix(f"{outer}|")
    return ns == outer or (rest != ns and not rest.partition("|")[0].isdecimal())


def _spent_by_namespace(spends: Mapping[str, tuple[str, Spend]]) -> dict[str, Spend]:
    """What each subgraph spent, with those within it."""
    totals: dict[str, Spend] = defaultdict(Spend)
    for ns, spend in spends.values():
        outer = ns
        while outer:
            if _is_within(ns, outer):
                totals[outer] += spend
            outer = outer.rpartition("|")[0]
    return totals


def any_matches(messages: Sequence[Message], search: Search) -> bool:
    return any(search.terms_in(_searched(message)) for message in messages)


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
