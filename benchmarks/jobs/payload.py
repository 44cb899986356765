"""One large payload: through the driver and back, or recorded as a node's result."""

import asyncio
import hashlib
import json
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any
from uuid import uuid4

from temporalio.api.common.v1 import Payload
from temporalio.testing import ActivityEnvironment

from benchmarks.contenders import open_store
from benchmarks.jobs import protocol
from stepstore.history_sink.attempt import RunningAttempt
from stepstore.history_sink.nodes import Node
from tests.support.payloads import get, put, text_payload


@asynccontextmanager
async def watched() -> AsyncIterator[dict]:
    """Yields the block's figures, which are complete once it has ended."""
    figures = {"stall": 0.0}

    async def tick() -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            figures["stall"] = max(figures["stall"], time.perf_counter() - before)

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0.01)
    began = time.perf_counter()
    yield figures
    figures["seconds"] = time.perf_counter() - began
    await asyncio.sleep(0.01)
    ticker.cancel()


async def round_trip(store: Any, size: int, text: bool) -> dict:
    idle, source = protocol.memory(), random.Random(0)
    data = source.randbytes(size // 2).hex().encode() if text else source.randbytes(size)
    digest = hashlib.sha256(data).digest()
    payload = Payload(metadata={"encoding": b"binary/plain"}, data=data)
    del data
    async with watched() as figures:
        returned = await get(store, await put(store, payload))
    growth = protocol.peak_memory() - idle
    if hashlib.sha256(returned.data).digest() != digest:
        raise SystemExit("The payload came back changed.")
    return figures | {"growth": growth}


async def record(store: Any, size: int, messages: int) -> dict:
    """The interceptor's work on a result, without the SDK's own conversion of it."""
    source = random.Random(0)
    update = [{"content": source.randbytes(size // 2 // messages).hex()} for _ in range(messages)]
    payload = text_payload(json.dumps({"result": {"messages": update}}))
    info = replace(
        ActivityEnvironment().info,
        workflow_run_id=str(uuid4()),
        start_to_close_timeout=timedelta(minutes=1),
        schedule_to_close_timeout=None,
    )
    attempt = RunningAttempt(
        store._parts.database,
        store._parts.sessions,
        store._parts.new_content,
        store._parts.metrics,
        store._parts.calls,
        store._parts.ledger,
        info,
        Node("agent", "node"),
    )
    async with watched() as figures:
        await attempt.completed(payload, len(payload.data))
    if not attempt.handoff.committed:
        raise SystemExit("The result was not recorded.")
    return figures


async def main(contender: str, url: str, name: str, data: object, **work: Any) -> dict:
    async with open_store(contender, url, name, cache_size=0) as store:
        protocol.ready()
        return await (record if "messages" in work else round_trip)(store, **work)


if __name__ == "__main__":
    protocol.serve(main)
