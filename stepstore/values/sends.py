"""Serializes a fan-out's `Send`s so that what they share is held once.

Each Send is serialized by itself, and a large one is kept as its difference from an earlier one.
Working on bytes finds shared content at any depth and inside any class.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import ormsgpack

from stepstore.storage_driver import chains, diff
from stepstore.upstream.channels import SENDS
from stepstore.values.plain import Typed

LIST = "sends-1"
_DIFFERENCE = "send-difference-1"

_LARGE = 4096
_MOST_BASES = 64
_MOST_VISITED = 256


def shrink(sends: Iterable[Typed]) -> list[Typed]:
    kept: list[Typed] = []
    bases: deque[tuple[int, bytes]] = deque(maxlen=_MOST_BASES)
    for kind, data in sends:
        stored = kind, data
        if len(data) >= _LARGE:
            # Scanning all of every base would take too long, so only the newest gets that.
            if base := chains.most_similar(data, ((each, each[1]) for each in bases), scanned=1)[0]:
                body = diff.encode(data, [base[1]])
                stored = _DIFFERENCE, ormsgpack.packb([base[0], kind, len(data), body])
            if len(stored[1]) > len(data) // 64:
                bases.appendleft((len(kept), data))
        kept.append(stored)
    return kept


def dump_writes(
    writes: Sequence[tuple[str, Any]], dump: Callable[[str, Any], Typed]
) -> list[tuple[str, Typed]]:
    """A task's writes. `dump` is given each channel's name and its value."""
    sent = iter(shrink(dump(name, value) for name, value in writes if name == SENDS))
    return [(name, next(sent) if name == SENDS else dump(name, value)) for name, value in writes]


def load_writes(
    writes: Sequence[tuple[str, Typed]], load: Callable[[Typed], Any]
) -> list[tuple[str, Any]]:
    sent = load_each([value for name, value in writes if name == SENDS], load)
    return [(name, next(sent) if name == SENDS else load(value)) for name, value in writes]


def dump_list(sends: Sequence[Any], dump: Callable[[Any], Typed]) -> Typed:
    kept = shrink(map(dump, sends))
    if any(kind == _DIFFERENCE for kind, _ in kept):
        return LIST, ormsgpack.packb(kept)
    return dump(sends)


def load_list(data: bytes, load: Callable[[Typed], Any]) -> list[Any]:
    return list(load_each([(kind, item) for kind, item in ormsgpack.unpackb(data)], load))


def load_each(kept: Sequence[Typed], load: Callable[[Typed], Any]) -> Iterator[Any]:
    """The Sends that `shrink` was given."""
    differences = {
        index: ormsgpack.unpackb(data)
        for index, (kind, data) in enumerate(kept)
        if kind == _DIFFERENCE
    }
    bases = {base: b"" for base, *_ in differences.values()}
    texts: dict[str | bytes, str | bytes] = {}
    for index, (kind, data) in enumerate(kept):
        if index in differences:
            base, kind, size, body = differences[index]
            data = diff.decode(body, [bases[base]], size)
        if index in bases:
            bases[index] = data
        send = load((kind, data))
        if index in differences or index in bases:
            _reuse_texts(send, texts)
        yield send


def _reuse_texts(send: Any, texts: dict[str | bytes, str | bytes]) -> None:
    """Hold equal long strings once. Containers stay apart, since a node may change its own."""

    def reused(value: Any) -> Any:
        if type(value) in (str, bytes):
            return texts.setdefault(value, value) if len(value) >= _LARGE else value
        if len(holders) < _MOST_VISITED:
            holders.append(value)
        return value

    holders: list[Any] = []
    if hasattr(send, "arg"):
        send.arg = reused(send.arg)
    for holder in holders:
        if type(holder) is list:
            holder[:_MOST_VISITED] = map(reused, holder[:_MOST_VISITED])
        elif type(fields := getattr(holder, "__dict__", holder)) is dict:
            fields.update({k: reused(v) for k, v in islice(fields.items(), _MOST_VISITED)})
