"""One sweep of gc."""

import os
import time

from temporalio.client import Client

from benchmarks.jobs import protocol
from stepstore import Stepstore


async def main(url: str, namespace: str, **_: object) -> dict:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], namespace=namespace)
    async with Stepstore(url) as store:
        protocol.ready()
        began = time.perf_counter()
        plan = await store.gc(client, grace="0s", apply=True)
        seconds = time.perf_counter() - began
    return {"seconds": seconds, "histories": plan.histories_read, "deleted": plan.deleted.count}


if __name__ == "__main__":
    protocol.serve(main)
