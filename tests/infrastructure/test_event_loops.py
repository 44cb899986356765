"""A store that is used from more than one event loop."""

import asyncio

import pytest
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import create_async_engine
from temporalio.worker import Worker

from stepstore import Stepstore
from stepstore.errors import ConfigurationError, UnavailableError
from tests.checkpoints.scenarios import Log, count
from tests.checkpoints.workflows import thread
from tests.infrastructure.usage import load, save
from tests.support.agents import Agent, chain
from tests.support.servers import CLOSED_ADDRESS

ENDED = "second event loop.*has ended.*for each event loop"
RUNNING = "second event loop.*another thread.*for each event loop"


async def in_new_loop(coroutine):
    return await asyncio.to_thread(asyncio.run, coroutine)


def engine_for(url, **options):
    return create_async_engine(url.replace("postgresql:", "postgresql+asyncpg:"), **options)


async def offload(client):
    """Temporal's SDK wraps whatever a storage driver raises."""
    try:
        await client.start_workflow("w", "x" * 50_000, id="w", task_queue="q")
    except Exception as error:
        raise error.__cause__ from None


async def make_worker(client):
    Worker(client, task_queue="q", workflows=[Agent])


def uses_of(store, client):
    app = chain(count, state=Log).compile(checkpointer=store.checkpointer())
    return [
        lambda: store.history.steps("t"),
        lambda: save(store, "other"),
        lambda: app.ainvoke({"log": []}, thread("other")),
        lambda: offload(client),
        lambda: make_worker(client),
        store.open,
        lambda: store._parts.s3.check_bucket(),
    ]


async def test_while_the_first_loop_runs(open_store, connect, bucket):
    store = await open_store(s3_url=f"s3://{bucket}")
    saved = await save(store, "t")
    for use in [
        *uses_of(store, await connect(store)),
        store.migrate,
        store.close,
        lambda: connect(store),
    ]:
        with pytest.raises(ConfigurationError, match=RUNNING):
            await in_new_loop(use())
    assert await load(store, "t") == saved


async def test_after_the_first_loop_has_ended(database_url, connect, bucket):
    store = Stepstore(database_url, s3_url=f"s3://{bucket}")
    client = await in_new_loop(connect(store))
    for use in uses_of(store, client):
        with pytest.raises(ConfigurationError, match=ENDED):
            await use()
    with pytest.raises(ConfigurationError, match="has ended"):
        await asyncio.to_thread(store.checkpointer().get_tuple, thread("t"))
    await store.close()
    async with store:
        assert await save(store, "t") == await load(store, "t")


async def test_a_closed_store_opens_on_another_loop(database_url, bucket):
    store = Stepstore(database_url, s3_url=f"s3://{bucket}")

    async def crowd():
        # Enough at once to wait for every lock, which ties a lock to its loop.
        await asyncio.gather(*(store.holds() for _ in range(20)))
        await asyncio.gather(*(store._parts.s3.check_bucket() for _ in range(40)))
        async with store:
            await asyncio.to_thread(store.checkpointer().get_tuple, thread("t"))

    await in_new_loop(store.migrate())
    await in_new_loop(crowd())
    await crowd()


async def test_a_loop_that_never_connected_leaves_the_store_free():
    store = Stepstore(f"postgresql://app@{CLOSED_ADDRESS}/agents")
    for _ in range(2):
        with pytest.raises(UnavailableError):
            await in_new_loop(store.holds())


async def test_a_users_engine_changes_loops_only_once_it_is_disposed_of(database_url):
    engine = engine_for(database_url)

    async def use(dispose):
        async with Stepstore(engine) as store:
            await store.holds()
        if dispose:
            await engine.dispose()

    await in_new_loop(use(dispose=True))
    await in_new_loop(use(dispose=False))
    with pytest.raises(ConfigurationError, match=r"second event loop.*engine\.dispose"):
        await use(dispose=False)


async def test_an_engine_without_a_pool_works_on_any_loop(database_url, open_store):
    store = await open_store(engine_for(database_url, poolclass=NullPool))
    assert await in_new_loop(store.holds()) == await store.holds()
