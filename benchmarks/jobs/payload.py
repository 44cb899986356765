"""One large payload through the driver and back."""

import asyncio
import hashlib
import random
import time

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
    StorageDriverWorkflowInfo,
)

from benchmarks.contenders import open_store
from benchmarks.jobs import protocol


async def main(contender: str, url: str, name: str, size: int, text: bool, **_: object) -> dict:
    stalls = [0.0]

    async def tick() -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.001)
            stalls.append(time.perf_counter() - before)

    async with open_store(contender, url, name, cache_size=0) as store:
        driver = store.driver()
        context = StorageDriverStoreContext(StorageDriverWorkflowInfo(namespace="default", id=name))
        protocol.ready()
        idle = protocol.memory()
        source = random.Random(0)
        data = source.randbytes(size // 2).hex().encode() if text else source.randbytes(size)
        digest = hashlib.sha256(data).digest()
        payload = Payload(metadata={"encoding": b"binary/plain"}, data=data)
        del data
        ticker = asyncio.create_task(tick())
        await asyncio.sleep(0.01)
        began = time.perf_counter()
        claims = await driver.store(context, [payload])
        (returned,) = await driver.retrieve(StorageDriverRetrieveContext(), claims)
        seconds = time.perf_counter() - began
        await asyncio.sleep(0.01)
        ticker.cancel()
        growth = protocol.peak_memory() - idle
    if hashlib.sha256(returned.data).digest() != digest:
        raise SystemExit("The payload came back changed.")
    return {"seconds": seconds, "growth": growth, "stall": max(stalls)}


if __name__ == "__main__":
    protocol.serve(main)
