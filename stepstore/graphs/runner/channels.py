"""A channel's value on its way to an activity, and the channel that is made from it there."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langgraph.channels.base import BaseChannel
from langgraph.channels.untracked_value import UntrackedValue

from stepstore.graphs.runner.lists import RevivedList, RevivedLists
from stepstore.graphs.values import Values
from stepstore.upstream import pregel
from stepstore.values.plain import Typed

Channel = BaseChannel[Any, Any, Any]


def value_of(channel: Channel) -> Any:
    """What a checkpoint would hold. A DeltaChannel and an UntrackedValue leave theirs out."""
    stored = channel.checkpoint()
    return channel.get() if stored is pregel.MISSING and channel.is_available() else stored


def with_value(spec: Channel, value: Any) -> Channel:
    channel = spec.from_checkpoint(value)
    if value is not pregel.MISSING and isinstance(spec, UntrackedValue):
        channel.update([value])
    return channel


def repeat_reads(channel: Channel, updates: list[Any], times: int) -> None:
    """Repeat the effect of a task's routers reading the state with the task's updates applied.

    LangGraph reduces a shallow copy for them, so a reducer that works in place changes the channel.
    """
    for _ in range(times):
        channel.copy().update(updates)


class ReceivedChannels(Mapping[str, Channel]):
    """The state in an activity. A value is revived only if something reads it."""

    def __init__(
        self,
        specs: Mapping[str, Any],
        given: dict[str, Typed],
        values: Values,
        lists: RevivedLists,
        thread: bytes,
    ) -> None:
        self._specs = {name: spec for name, spec in specs.items() if isinstance(spec, BaseChannel)}
        self._given = given
        self._values = values
        self._lists = lists
        self._thread = thread
        self._borrowed: dict[str, RevivedList] = {}
        self._channels: dict[str, Channel] = {}
        self._revived: dict[str, Any] = {}
        self.fresh_reads: Counter[str] = Counter()
        self.size = sum(len(data) for _, data in given.values())

    def __getitem__(self, name: str) -> Channel:
        if name not in self._channels:
            spec, value = self._specs[name], pregel.MISSING
            if name in self._given:
                value = self._revived[name] = self._revive(name)
            self._channels[name] = with_value(spec, value)
        return self._channels[name]

    def __contains__(self, name: object) -> bool:
        return name in self._specs

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def mutated(self, overwritten: set[str], node: str) -> dict[str, Typed]:
        """The values that were changed in place. In plain LangGraph, later nodes see that too.

        Call this last: the unchanged lists go back to the cache, for another activity to use.
        """
        changed, dump = {}, self._values.dump
        unchanged = set()
        for name, borrowed in self._borrowed.items():
            if borrowed.is_unchanged(self._revived[name]):
                unchanged.add(name)
        for name in self._revived.keys() - overwritten - unchanged:
            what = f"The key {name!r}, as the node {node!r} left it,"
            now = dump(self._revived[name], what)
            # A set, or a value in an older format, need not be written as it was read.
            given = self._given[name]
            if now != tuple(given) and now != dump(self._values.load(given), what):
                changed[name] = now
        for name in unchanged:
            self._lists.give_back((self._thread, name), self._borrowed.pop(name))
        return changed

    def only_reduced(
        self, mutated: dict[str, Typed], writes: list[tuple[str, Any]]
    ) -> dict[str, int]:
        """The keys that only a reducer changed in place, each with how often a router made it run."""
        reduced = {}
        for name, now in mutated.items():
            updates = [value for key, value in writes if key == name]
            if updates and (times := self.fresh_reads[name]):
                value = self._values.load(self._given[name])
                with suppress(Exception):
                    repeat_reads(with_value(self._specs[name], value), updates, times)
                    if self._values.dump(value, name) == now:
                        reduced[name] = times
        return reduced

    def _revive(self, name: str) -> Any:
        given, load = self._given[name], self._values.load
        if borrowed := self._lists.borrow((self._thread, name), given, load):
            self._borrowed[name] = borrowed
            return list(borrowed.items)
        return load(given)
