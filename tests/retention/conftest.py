import asyncio
from contextlib import nullcontext

import pytest
from temporalio.client import WorkflowFailureError

from stepstore.database.pool import Connection
from tests.retention.support import listed
from tests.retention.workflows import UNCACHED, Courier, Errand, is_waiting
from tests.support.agents import chat_graph, serving
from tests.support.servers import bucket_contents, eventually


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
        """Start `work`, and return its task once it has reached the barrier."""
        task, reached = asyncio.create_task(work), asyncio.create_task(self.reached.wait())
        await asyncio.wait([task, reached], return_when=asyncio.FIRST_COMPLETED)
        reached.cancel()
        assert not task.done(), f"It ended before the barrier with {task.result()}"
        return task


@pytest.fixture
def barrier_before(monkeypatch):
    """Stops the first statement that contains some text, until the barrier is opened."""

    def place(text):
        barrier, send = Barrier(), Connection.send

        async def stopping(self, sql, values):
            if text in sql:
                await barrier.stop_once()
            return await send(self, sql, values)

        monkeypatch.setattr(Connection, "send", stopping)
        return barrier

    return place


@pytest.fixture
def send_courier(client):
    """Runs an errand until it ends or waits, on a worker that has shut down on return."""

    async def send(workflow_id, **errand):
        async with serving(client, chat_graph(), workflows=[Courier], **UNCACHED) as queue:
            run = await client.start_workflow(
                Courier.run, Errand(**errand), id=workflow_id, task_queue=queue
            )
            if errand.get("then") == "wait":
                await eventually(lambda: is_waiting(run))
            else:
                fails = errand.get("then") == "fail"
                with pytest.raises(WorkflowFailureError) if fails else nullcontext():
                    await run.result()
        await listed(client, run.first_execution_run_id)
        return run

    return send
