"""Connections that break, hang or turn read-only."""

import asyncio
from urllib.parse import urlsplit

import asyncpg
import pytest

from stepstore import Stepstore
from stepstore.database import Database
from stepstore.errors import UnavailableError
from tests.infrastructure.usage import load, save
from tests.support.servers import Sql, eventually

OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'stepstore'"


@pytest.fixture
async def database(proxy, sql):
    await sql("CREATE TABLE stepstore.note (id int PRIMARY KEY)")
    opened = Database(proxy.url, "stepstore", pool_size=1)
    yield opened
    await opened.close()


async def save_many(store, prefix):
    threads = [f"{prefix}-{number}" for number in range(12)]
    values = await asyncio.gather(*(save(store, thread) for thread in threads))
    return dict(zip(threads, values, strict=True))


async def assert_each_once(store, sql, saved, schema="stepstore"):
    assert {thread: await load(store, thread) for thread in saved} == saved
    counts = await sql.column(f"SELECT checkpoints FROM {schema}.sessions")
    assert counts == [1] * len(saved)


async def test_dropped_connections_are_replaced(store, open_store, sql):
    saved = await save_many(store, "before")
    assert len(await sql(f"SELECT pg_terminate_backend(pid, 30000) {OURS}")) > 1
    saved |= await save_many(store, "after")
    await assert_each_once(await open_store(), sql, saved)


async def test_writes_wait_for_a_restart(tls_postgres, open_store, caplog):
    await Stepstore(tls_postgres.url, schema="restarted").migrate()
    store, reader = [await open_store(tls_postgres.url, schema="restarted") for _ in range(2)]
    saved = await save_many(store, "before")

    async def retrying():
        return "Trying again" in caplog.text

    await asyncio.to_thread(tls_postgres.stop)
    try:
        during = asyncio.create_task(save_many(store, "during"))
        await eventually(retrying)
    finally:
        await asyncio.to_thread(tls_postgres.launch)
    await assert_each_once(reader, Sql(tls_postgres.url), saved | await during, "restarted")


async def test_a_silent_connection_times_out_and_is_replaced(database, proxy):
    (first,) = await database.one("SELECT pg_backend_pid()")
    proxy.silence()
    with pytest.raises(UnavailableError, match="no answer in time"):
        await database.with_timeout(0.3).one("SELECT 1")
    assert (await database.one("SELECT pg_backend_pid()"))[0] != first


async def test_connections_left_read_only_are_replaced(database_url, open_store, sql):
    # The setting reaches only the connections made while it holds, as if to a demoted primary.
    name = urlsplit(database_url).path[1:]
    admin = Sql(database_url.replace(name, "postgres"))
    await admin(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    store = await open_store()
    await asyncio.gather(*(store.holds() for _ in range(10)))
    await admin(f"ALTER DATABASE {name} RESET default_transaction_read_only")
    await store.holds()
    saved = await save_many(store, "after")
    await assert_each_once(await open_store(), sql, saved)


@pytest.mark.parametrize("in_statement", [False, True])
async def test_a_cancelled_task_leaves_no_transaction(database, sql, in_statement):
    async def work(connection):
        await connection.fetch("INSERT INTO stepstore.note VALUES (1)")
        await (connection.fetch("SELECT pg_sleep(600)") if in_statement else asyncio.Future())

    async def none_open():
        return not await sql(f"SELECT pid {OURS} AND xact_start IS NOT NULL")

    waiting = "wait_event = 'PgSleep'" if in_statement else "backend_xid IS NOT NULL"
    task = asyncio.create_task(database.with_timeout(600).transact(work))
    await eventually(lambda: sql(f"SELECT pid {OURS} AND {waiting}"))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await eventually(none_open, 15)
    await database.fetch("INSERT INTO stepstore.note VALUES (2)")
    assert await sql.column("SELECT id FROM stepstore.note") == [2]


async def test_more_ids_than_a_statement_has_parameters(store, client, open_store, sql):
    scope = await store._parts.scopes.open(client.namespace, "many")
    contents = {}
    for start in range(0, 33_000, 1000):
        batch = store._parts.writer.batch()
        for content in (b"%d" % number for number in range(start, start + 1000)):
            contents[await batch.add(scope, content, near=[])] = content
        await batch.commit()
    read = await (await open_store())._parts.reader.read_many(list(contents))
    assert {key: blob.content for key, blob in read.items()} == contents
    await store.gc(client, grace="0s", apply=True)
    assert (await store.gc(client, grace="0s", apply=True)).deleted.count == len(contents)
    assert await sql.value("SELECT count(*) FROM stepstore._blob") == 0


@pytest.mark.parametrize("setting", ["statement_timeout", "lock_timeout"])
async def test_a_statement_that_postgres_gives_up_on_is_sent_once(database_url, sql, setting):
    await sql("CREATE SEQUENCE stepstore.sent")
    await sql(f"ALTER DATABASE {urlsplit(database_url).path[1:]} SET {setting} = '300ms'")
    database, holder = Database(database_url, "stepstore", 10), await asyncpg.connect(database_url)
    await holder.execute("SELECT pg_advisory_lock(1)")

    with pytest.raises(UnavailableError, match=f"Raise `{setting}`") as caught:
        await database.fetch("SELECT pg_advisory_lock(1 + 0 * nextval('stepstore.sent'))")

    assert "Check that it is running" not in str(caught.value)
    assert await holder.fetchval("SELECT last_value FROM stepstore.sent") == 1
    await asyncio.gather(database.close(), holder.close())
