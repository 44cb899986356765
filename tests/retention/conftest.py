import asyncio

import pytest

from stepstore.database.pool import Connection
from tests.support.servers import bucket_contents


@pytest.fixture
def in_s3(bucket):
    """Store settings that send every body to S3."""
    return {"s3_url": f"s3://{bucket}/blobs", "s3_threshold": 0}


@pytest.fixture
def objects(stack, bucket):
    s3 = stack.s3_client()
    return lambda: bucket_contents(s3, bucket)


class Barrier:
    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    async def stop_once(self):
        if not self.reached.is_set():
            self.reached.set()
            await self.opened.wait()

    async def behind(self, work):
        """Start `work`, and return its task once it stands at the barrier."""
        task, reached = asyncio.create_task(work), asyncio.create_task(self.reached.wait())
        await asyncio.wait([task, reached], return_when=asyncio.FIRST_COMPLETED)
        reached.cancel()
        assert not task.done(), f"It ended before the barrier with {task.result()}"
        return task


@pytest.fixture
def barrier_before(monkeypatch):
    """Stops the first statement that contains some text, until the barrier is opened."""

    def place(text):
        barrier, fetch = Barrier(), Connection.fetch

        async def stopping(self, sql, params=None):
            if text in sql:
                await barrier.stop_once()
            return await fetch(self, sql, params)

        monkeypatch.setattr(Connection, "fetch", stopping)
        return barrier

    return place
