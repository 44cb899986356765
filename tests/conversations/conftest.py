from contextlib import AsyncExitStack

import pytest
from temporalio.worker import Worker


@pytest.fixture(params=["plain", "graphs"])
async def run(request, store, connect):
    """Gives a graph that is ready to call, in either way that takes any graph."""
    async with AsyncExitStack() as workers:

        async def start(graph):
            if request.param == "plain":
                return graph.copy({"checkpointer": store.checkpointer()})
            client, plugin = await connect(store), store.graphs({"app": graph})
            await workers.enter_async_context(Worker(client, task_queue="q", plugins=[plugin]))
            return store.remote("app", client, task_queue="q")

        yield start
