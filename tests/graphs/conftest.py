from contextlib import asynccontextmanager
from uuid import uuid4

import pytest
from temporalio.worker import Worker

from tests.graphs.scripts import SCRIPTS
from tests.graphs.workflows import Script


class Served:
    """A worker with some graphs."""

    def __init__(self, store, client):
        self.store, self.client = store, client

    def remote(self, name="app", **options):
        return self.store.remote(name, self.client, task_queue="graphs", **options)

    async def start(self, script, workflow_id=None):
        """Run an async function as a workflow."""
        name = uuid4().hex
        SCRIPTS[name] = script
        return await self.client.start_workflow(
            Script.run, name, id=workflow_id or name, task_queue="graphs"
        )

    async def in_workflow(self, script, workflow_id=None):
        return await (await self.start(script, workflow_id)).result()

    async def history(self, thread="thread"):
        return await self.client.get_workflow_handle(f"stepstore-thread/{thread}").fetch_history()


@pytest.fixture
def serve(open_store, connect):
    """Starts a worker with its own store. A graph without a name is `app`."""

    @asynccontextmanager
    async def serve_graphs(
        app=None,
        *,
        settings={},  # noqa: B006
        options=None,
        worker={},  # noqa: B006
        activity_per="node",
        **graphs,
    ):
        store = await open_store(**settings)
        client = await connect(store)
        plugin = store.graphs(
            graphs if app is None else {"app": app, **graphs},
            activity_per=activity_per,
            activity_options=options,
        )
        given = {"task_queue": "graphs", "workflows": [Script], **worker}
        async with Worker(client, **given | {"plugins": [plugin, *given.get("plugins", ())]}):
            yield Served(store, client)

    return serve_graphs
