"""Metrics, sent through the Temporal runtime's meter to wherever the user exports that."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from temporalio.common import MetricMeter


class Metrics:
    def __init__(self) -> None:
        self.send_to(MetricMeter.noop)

    def send_to(self, meter: MetricMeter) -> None:
        counter = meter.create_counter
        self.bytes_in = counter("stepstore_bytes_in", "Bytes handed over for storage")
        self.bytes_stored = counter("stepstore_bytes_stored", "Bytes of bodies written")
        self.cache_hits = counter("stepstore_cache_hits", "Blob reads served from memory")
        self.cache_misses = counter("stepstore_cache_misses", "Blob reads that queried Postgres")
        self.failed_step_writes = counter(
            "stepstore_failed_step_writes", "Step rows left for the reconciler to write"
        )
        self.reconcile_lag = meter.create_gauge_float(
            "stepstore_reconcile_lag", "How long the most overdue run has waited", "s"
        )
        self._latency = meter.create_histogram_timedelta(
            "stepstore_latency", "Time to store, retrieve or record", "duration"
        )

    @contextmanager
    def timing(self, operation: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            elapsed = timedelta(seconds=time.perf_counter() - started)
            self._latency.record(elapsed, {"operation": operation})
