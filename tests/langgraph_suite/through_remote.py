"""A pytest plugin for LangGraph's own tests. Each graph that a test calls gets a worker in the
test's process, and the call goes to it through `store.remote`."""

import asyncio
import contextvars
import gc
import inspect
import os
from collections import Counter
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import timedelta
from uuid import uuid4

import asyncpg
import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker

from stepstore import Stepstore

_AWAITED = ("ainvoke", "aget_state", "aupdate_state", "abulk_update_state")
_ITERATED = ("astream", "aget_state_history")
_SECONDS_TO_STOP = 30
_in_worker = contextvars.ContextVar("in_worker", default=False)
_calling_tests = set()


def pytest_addoption(parser):
    parser.addoption("--activity-per", default="node")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if inspect.iscoroutinefunction(item.function)]
    gc.freeze()  # Walking all that was imported would pause a test's workers.


def pytest_terminal_summary(terminalreporter, config):
    counts = Counter(
        outcome
        for outcome in ("passed", "failed", "error")
        for report in terminalreporter.stats.get(outcome, ())
        if report.nodeid in _calling_tests
    )
    terminalreporter.write_sep(
        "=",
        f"activity_per={config.option.activity_per}: {len(_calling_tests)} tests call a graph; "
        f"{counts['passed']} pass, {counts['failed']} fail, {counts['error']} fail in teardown",
    )


class Workers:
    """One for each graph, started at its first call."""

    def __init__(self, store, client, activity_per):
        self._store, self._client, self._activity_per = store, client, activity_per
        self._started = {}

    def remote(self, graph):
        if id(graph) not in self._started:
            # The context of a test's call may hold a parent run, which no worker would have.
            context = contextvars.Context()
            context.run(_in_worker.set, True)
            self._started[id(graph)] = context.run(self._start, graph)
        return self._started[id(graph)][0]

    def _start(self, graph):
        queue = uuid4().hex
        worker = Worker(
            self._client,
            task_queue=queue,
            plugins=[self._store.graphs({"app": graph}, activity_per=self._activity_per)],
            graceful_shutdown_timeout=timedelta(),
        )
        remote = self._store.remote("app", self._client, task_queue=queue)
        return remote, worker, asyncio.create_task(worker.run())

    async def stop(self):
        for _, worker, running in self._started.values():
            stopping = asyncio.gather(worker.shutdown(), running)
            if not (await asyncio.wait([stopping], timeout=_SECONDS_TO_STOP))[0]:
                pytest.fail(
                    f"A worker has not stopped. These tasks are left: {asyncio.all_tasks()}"
                )
            await stopping


@asynccontextmanager
async def _new_store():
    """The tests share a namespace, since making one for each would take most of their time."""
    admin = await asyncpg.connect(url := os.environ["STEPSTORE_DATABASE_URL"])
    name = f"test_{uuid4().hex}"
    await admin.execute(f"CREATE DATABASE {name} TEMPLATE migrated")
    async with Stepstore(f"{url.rpartition('/')[0]}/{name}", temporal_rate=1000) as store:
        client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[store.plugin()])
        yield store, client
        # They also share thread ids, so a run that is left open would be in the next test's way.
        for session in await store.history.sessions():
            with suppress(RPCError):
                await client.get_workflow_handle(
                    f"stepstore-thread/{session.session_id}"
                ).terminate()
    await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
    await admin.close()


# LangGraph's snapshots have this parameter in their names.
@pytest.fixture(autouse=True, params=["memory"])
async def async_checkpointer(anyio_backend, request, monkeypatch):
    """Routes the test's calls. The saver is the store's own, so a test can read what they wrote."""
    activity_per = request.config.option.activity_per

    def route(name, workers):
        original = getattr(Pregel, name)

        def method_of(graph):
            if not _in_worker.get():
                _calling_tests.add(request.node.nodeid)
                if workers:
                    return getattr(workers.remote(graph), name)
            return original.__get__(graph)

        async def awaited(graph, *args, **options):
            return await method_of(graph)(*args, **options)

        async def iterated(graph, *args, **options):
            async with aclosing(method_of(graph)(*args, **options)) as items:
                async for item in items:
                    yield item

        monkeypatch.setattr(Pregel, name, awaited if name in _AWAITED else iterated)

    if activity_per == "plain":
        for name in (*_AWAITED, *_ITERATED):
            route(name, None)
        yield InMemorySaver()
        return
    async with _new_store() as (store, client):
        workers = Workers(store, client, activity_per)
        for name in (*_AWAITED, *_ITERATED):
            route(name, workers)
        yield store.checkpointer()
        await workers.stop()


# The rest of the fixtures that LangGraph's conftest would give.


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sync", "async", "exit"])
def durability(request):
    return request.param


@pytest.fixture
def sync_checkpointer():
    return InMemorySaver()


@pytest.fixture
def async_store():
    return InMemoryStore()


@pytest.fixture
def cache():
    return InMemoryCache()
