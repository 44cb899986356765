import asyncio
import random
import threading

import pytest
from temporalio.api.common.v1 import Payload

from stepstore._util.concurrency import LARGE, in_thread
from stepstore.storage_driver import diff
from stepstore.storage_driver.driver import to_content


@pytest.mark.parametrize("unknown_field", [b"", b"\x78\x01"])
@pytest.mark.parametrize("metadata", [{}, {"encoding": b"binary/plain", "a": b"", "z": b"1"}])
async def test_large_content_is_what_protobuf_would_write(metadata, unknown_field):
    payload = Payload(metadata=metadata, data=b"x" * (LARGE + 1))
    payload.MergeFromString(unknown_field)
    assert await to_content(payload) == payload.SerializeToString(deterministic=True)


async def test_work_in_threads_waits_for_an_event_loop_that_is_behind():
    began = threading.Semaphore(0)
    pieces = asyncio.gather(*(in_thread(began.release) for _ in range(5)))
    await asyncio.sleep(0)
    # Waiting here holds the event loop.
    assert [began.acquire(timeout=wait) for wait in (30, 30, 0.2)] == [True, True, False]
    await pieces
    assert all(began.acquire(blocking=False) for _ in range(3))


def test_a_value_that_goes_in_pieces_depends_on_its_base_and_shows_damage():
    base = random.Random(0).randbytes(17_000_000)
    content = base + b"more"
    whole, small = diff.encode(content, []), diff.encode(content, [base])
    assert len(small) < 10_000
    assert diff.decode(whole, [], len(content)) == content
    assert diff.decode(small, [base], len(content)) == content
    for body, size in [(whole[:-9], 0), (b"", 0), (whole, -1), (whole, 1)]:
        with pytest.raises(ValueError):
            diff.decode(body, [], len(content) + size)
