"""Real servers for the whole run; a fresh database, namespace and bucket for each test."""

import asyncio
import gc
import os
import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

import pytest
from hypothesis import settings

from stepstore import Stepstore
from stepstore.local import LocalStack
from stepstore.local.stack import BUCKET
from tests.support.proxy import TcpProxy
from tests.support.servers import Sql, create_namespace, isolate_environment, with_database

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
isolate_environment()
os.environ["STEPSTORE_TEMPORAL_RATE"] = "1000"  # No other caller shares these servers.


def pytest_collection_finish():
    gc.freeze()  # Walking all that was imported would pause a test's workers for a second or more.


@pytest.fixture(scope="session")
def stack():
    home = Path(tempfile.mkdtemp(prefix="stepstore-test-"))
    home.chmod(0o755)
    with LocalStack(home, usual_ports=False) as running:
        running.start_postgres()
        running.start_temporal()
        running.temporal.stop_seconds = 0  # Otherwise it waits for open polls.
        # No test cuts the machine's power, and each makes and drops a database.
        for statement in ("ALTER SYSTEM SET fsync = off", "SELECT pg_reload_conf()"):
            asyncio.run(Sql(running.database_url)(statement))
        asyncio.run(Sql(running.database_url)("CREATE DATABASE migrated"))
        asyncio.run(Stepstore(with_database(running.database_url, "migrated")).migrate())
        yield running
    shutil.rmtree(home)


@pytest.fixture
async def new_database(stack):
    """Makes a database and returns its URL. With `template="template0"` it is unmigrated."""
    admin, names = Sql(stack.database_url), []

    async def make(template="migrated"):
        names.append(f"test_{uuid4().hex}")
        await admin(f"CREATE DATABASE {names[-1]} TEMPLATE {template}")
        return with_database(stack.database_url, names[-1])

    yield make
    for name in names:
        await admin(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
async def database_url(new_database):
    return await new_database()


@pytest.fixture
async def proxy(database_url):
    """A TcpProxy whose `url` leads to the test's database."""
    port = urlsplit(database_url).port
    async with TcpProxy(port) as running:
        running.url = database_url.replace(f":{port}/", f":{running.port}/")
        yield running


@pytest.fixture
def sql(database_url):
    return Sql(database_url)


@pytest.fixture(scope="session")
def s3_server(stack):
    stack.start_s3()
    # For its first 15 seconds, SeaweedFS 4.18 holds up every write after the first.
    for key in ("first", "second"):
        stack.s3_client().put_object(Bucket=BUCKET, Key=key, Body=bytes(4096))


@pytest.fixture
def bucket(stack, s3_server, monkeypatch):
    """The name of an empty bucket, with the AWS_* variables set to reach it."""
    for name, value in stack.aws_environment.items():
        monkeypatch.setenv(name, value)
    name = f"test-{uuid4().hex}"
    stack.s3_client().create_bucket(Bucket=name)
    return name


@pytest.fixture
async def namespace(stack, monkeypatch):
    """A new Temporal namespace, which the TEMPORAL_* variables name."""
    name = await create_namespace(stack.temporal_address)
    monkeypatch.setenv("TEMPORAL_ADDRESS", stack.temporal_address)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", name)
    return name


@pytest.fixture
async def open_store(database_url):
    """Opens a store with the given settings. Each has its own caches, like another process."""
    async with AsyncExitStack() as stores:

        async def open_one(url=database_url, **options):
            options.setdefault("temporal_rate", 1000)
            return await stores.enter_async_context(Stepstore(url, **options))

        yield open_one


@pytest.fixture
async def store(open_store):
    return await open_store()


@pytest.fixture
def connect(stack, namespace):
    """Connects a client that has the given store's plugin, or none."""
    from temporalio.client import Client

    async def connect_one(store=None, **options):
        options = {"namespace": namespace, "plugins": [store.plugin()] if store else []} | options
        return await Client.connect(stack.temporal_address, **options)

    return connect_one


@pytest.fixture
async def client(connect, store):
    return await connect(store)
