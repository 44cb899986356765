"""The worker of an app: its graphs, and the chores that are due."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

from temporalio.client import Client
from temporalio.worker import Worker

from stepstore._util import temporal
from stepstore._util.settings import API_QUEUE
from stepstore.server.backend import Backend
from stepstore.server.chores import Chores
from stepstore.server.graphs import with_store
from stepstore.server.loading import App, AppOrPath
from stepstore.server.services import Services
from stepstore.store import Stepstore


@asynccontextmanager
async def running_worker(
    store: Stepstore,
    config: AppOrPath = "langgraph.json",
    *,
    client: Client | None = None,
    task_queue: str = API_QUEUE,
    activity_per: Literal["node", "run"] = "run",
    **options: Any,
) -> AsyncIterator[Worker]:
    """Run an app's graphs, crons, delayed runs and webhooks. Leaving the block drains it.

    Args:
        config: The app's `langgraph.json`.
        client: One with the store's plugin. By default the TEMPORAL_* variables give one.
        activity_per: Whether each node is an activity, or each whole run.
        options: More arguments of Temporal's Worker.
    """
    app = App.load(config)
    client = client or await temporal.connect([store.plugin()])
    backend = await Backend.open(store, app, client, task_queue)
    graphs = with_store(app, backend.memories)
    plugin = store.graphs(graphs, activity_per=activity_per, allowed_types=app.allowed_types)
    plugins = [plugin, *options.pop("plugins", ())]
    chores = Chores(Services(backend))
    async with Worker(client, task_queue=task_queue, plugins=plugins, **options) as worker:
        doing = asyncio.create_task(chores.run())
        try:
            yield worker
        finally:
            doing.cancel()
            with suppress(asyncio.CancelledError):
                await doing
