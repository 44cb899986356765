"""Sessions that take turns at the driver, each storing its state and then a result that it adds."""

import random

from temporalio.api.common.v1 import Payload

from benchmarks.jobs import protocol
from benchmarks.lab import fetch
from stepstore import Stepstore
from tests.support import payloads

_RESULT_SIZE = 200_000
_STORED = "SELECT sum(stored_size) FROM stepstore._sized_blob"


async def main(
    url: str, sessions: int, size: int, steps: int, cache_size: int = 0, **_: object
) -> dict:
    source = random.Random(0)
    states = [source.randbytes(size // 2).hex().encode() for _ in range(sessions)]
    async with Stepstore(url, **({"cache_size": cache_size} if cache_size else {})) as store:
        protocol.ready()
        for step in range(steps + 1):
            for number, state in enumerate(states):
                result = source.randbytes(_RESULT_SIZE // 2).hex().encode()
                for data in (state, result):
                    await payloads.put(store, Payload(data=data), f"session-{number}", "default")
                states[number] += result
            if not step:
                at_first = (await fetch(url, _STORED))[0][0]
    return {"step_bytes": ((await fetch(url, _STORED))[0][0] - at_first) / steps / sessions}


if __name__ == "__main__":
    protocol.serve(main)
