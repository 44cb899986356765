import asyncio
import os
import sys
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import pytest
from temporalio.worker import Worker

from tests.graphs.conftest import Served
from tests.graphs.production.support import QUICKLY_LEFT, QUICKLY_MISSED, graphs_plugin, soon
from tests.graphs.workflows import Script
from tests.support.commands import ROOT


class Backend(Served):
    """A caller with its own store, which outlives the workers that it starts."""

    def __init__(self, store, client, open_store, connect, database_url, activity_per):
        super().__init__(store, client)
        self.activity_per = activity_per
        self._open_store, self._connect, self._database_url = open_store, connect, database_url
        self._calls = []

    def call(self, *args, name="app", **options):
        """`ainvoke` in the background."""
        self._calls.append(asyncio.ensure_future(self.remote(name).ainvoke(*args, **options)))
        return self._calls[-1]

    async def other_caller(self, **settings):
        store = await self._open_store(**settings)
        return Served(store, await self._connect(store))

    async def statuses(self, thread="thread"):
        return [run.status for run in await self.store.history.graph_runs(thread)]

    @asynccontextmanager
    async def worker(self, app=None, *, options=QUICKLY_MISSED, worker=None, **graphs):
        """Leaving this stops the worker in the middle of its nodes, unless `worker` is given."""
        own = await self.other_caller()
        graphs = graphs if app is None else {"app": app, **graphs}
        plugin = graphs_plugin(own.store, graphs, self.activity_per, options)
        at_once = {"graceful_shutdown_timeout": timedelta(milliseconds=10)}
        given = {"task_queue": "graphs", **QUICKLY_LEFT, **(at_once if worker is None else worker)}
        async with Worker(own.client, workflows=[Script], plugins=[plugin], **given):
            yield

    @asynccontextmanager
    async def process(self, setup, *arguments, task_queue="graphs", environment=None):
        """A worker in another process. `setup(*arguments)` gives its graph and activity options."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.graphs.production.worker"),
            *(self._database_url, task_queue, self.activity_per),
            *(f"{setup.__module__}:{setup.__name__}", *map(str, arguments)),
            cwd=ROOT,
            env=os.environ | (environment or {}),
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            assert await soon(process.stdout.readline()) == b"ready\n"
            yield process
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def close(self):
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)


@pytest.fixture(params=["node", "run"])
def activity_per(request):
    return request.param


@pytest.fixture
async def backend(store, client, open_store, connect, database_url, activity_per):
    made = Backend(store, client, open_store, connect, database_url, activity_per)
    yield made
    await made.close()
