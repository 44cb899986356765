"""Adds up the time spent inside stepstore, and the bytes that it was given."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Meter:
    """Stands in for the store's metrics, since Temporal's meter rounds to whole milliseconds."""

    def __init__(self, store: Any) -> None:
        self._seconds: Counter[str] = Counter()
        self._bytes = 0
        store._parts.metrics.timing = self._timing
        store._parts.metrics.bytes_in = self

    def add(self, size: int) -> None:
        self._bytes += size

    def figures(self) -> dict:
        return {
            "our_seconds": self._seconds.total(),
            "write_seconds": self._seconds["store"] + self._seconds["record"],
            "payload_bytes": self._bytes,
        }

    @contextmanager
    def _timing(self, operation: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[operation] += time.perf_counter() - began
