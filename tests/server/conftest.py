"""The tests of the protocol share two servers, with and without `auth`, on one store."""

import asyncio
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
from starlette.applications import Starlette

from stepstore.server import create_app, running_worker
from stepstore.server.config import HttpSection
from stepstore.server.loading import App
from tests.server.support import APP, OTHER_SERVER, OTHER_SERVER_WITH_AUTH, Command, in_process, sdk
from tests.support.servers import Sql, create_namespace, with_database


@pytest.fixture(scope="session")
def serve(stack):
    def start(name, file):
        asyncio.run(Sql(stack.database_url)(f"CREATE DATABASE {name} TEMPLATE migrated"))
        environment = {
            "STEPSTORE_DATABASE_URL": with_database(stack.database_url, name),
            "TEMPORAL_ADDRESS": stack.temporal_address,
            "TEMPORAL_NAMESPACE": asyncio.run(create_namespace(stack.temporal_address)),
        }
        command = running.enter_context(Command(["api", APP / file, "--port", 0], environment))
        return SimpleNamespace(url=command.url, command=command, environment=environment)

    with ExitStack() as running:
        yield start


@pytest.fixture(scope="session")
def plain_server(request):
    if OTHER_SERVER:
        return SimpleNamespace(url=OTHER_SERVER, command=None)
    return request.getfixturevalue("serve")("api", "langgraph.json")


@pytest.fixture(scope="session")
def auth_server(request):
    if OTHER_SERVER:
        return SimpleNamespace(url=OTHER_SERVER_WITH_AUTH, command=None)
    return request.getfixturevalue("serve")("api_with_auth", "with_auth.json")


@pytest.fixture
def url(plain_server):
    """A test fails if the server logs a traceback meanwhile."""
    before = len(plain_server.command.log) if plain_server.command else 0
    yield plain_server.url
    logged = plain_server.command.log[before:] if plain_server.command else ""
    assert "Traceback" not in logged, logged


@pytest.fixture
async def api(url):
    async with sdk(url) as client:
        yield client


@pytest.fixture
async def http(url):
    async with httpx.AsyncClient(base_url=url, timeout=30) as client:
        yield client


@pytest.fixture
def gate(tmp_path):
    (path := tmp_path / "gate").touch()
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture
def embed(store, client, monkeypatch):
    """Makes the API in this process, with changes to the app. `.client()` gives an SDK client."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("SERVED_GREETING", "hello")

    def make(*, auth=None, http=None, store=store, client=client, **options):
        app = App.load(APP)
        config = app.config.model_copy(update={"http": HttpSection(**(http or {}))})
        own_routes = Starlette(routes=app.own_routes.routes)
        app = replace(app, auth=auth, config=config, own_routes=own_routes)
        server = create_app(store, app, client=client, **options)
        server.client = partial(in_process, server)
        server.worker = partial(running_worker, store, app, client=client)
        return server

    return make
