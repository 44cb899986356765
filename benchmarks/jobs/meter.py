"""Reads stepstore's own metrics from the Temporal runtime."""

import asyncio
from collections import defaultdict

from temporalio.runtime import MetricBuffer, MetricBufferDurationFormat, Runtime, TelemetryConfig


class Meter:
    def __init__(self) -> None:
        self._buffer = MetricBuffer(500_000, MetricBufferDurationFormat.SECONDS)
        self.runtime = Runtime(telemetry=TelemetryConfig(metrics=self._buffer))
        self._values: dict[str, list[float]] = defaultdict(list)
        self._task = asyncio.create_task(self._keep_up())

    def figures(self) -> dict:
        self._task.cancel()
        self._collect()
        spent = {name: self._values[name] for name in ("store", "retrieve", "record")}
        return {
            "our_seconds": sum(map(sum, spent.values())),
            "write_seconds": sum(spent["store"]) + sum(spent["record"]),
            "payload_bytes": sum(self._values["stepstore_bytes_in"]),
        }

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._collect()

    def _collect(self) -> None:
        for update in self._buffer.retrieve_updates():
            if update.metric.name.startswith("stepstore"):
                name = update.attributes.get("operation", update.metric.name)
                self._values[name].append(update.value)
