import asyncio
import os
import shutil
import sys
from contextlib import AsyncExitStack

import httpx
import pytest
from playwright.async_api import async_playwright

from stepstore.web import create_app, server
from tests.support.commands import ROOT
from tests.support.servers import eventually


@pytest.fixture
async def page():
    """A page in Chromium, which must load nothing from elsewhere and raise no dialog or error."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium: tests/install-system-packages"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium,
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        page = await browser.new_page(viewport={"width": 1280, "height": 800})
        requested, dialogs = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("dialog", lambda dialog: dialogs.append(dialog.message) or dialog.dismiss())
        page.on("pageerror", lambda error: dialogs.append(str(error)))
        yield page
        await browser.close()
    assert [url for url in requested if not url.startswith("http://127.0.0.1:")] == []
    assert dialogs == []


@pytest.fixture
async def host():
    """Serves an ASGI app on a free port, and returns its URL."""
    running = []

    async def start(app):
        listener, one = server.listen("127.0.0.1", 0), server.server_for(app)
        running.append((one, asyncio.create_task(one.serve([listener]))))

        async def started():
            return one.started

        await eventually(started)
        return server.url_of(listener)

    yield start
    for one, task in reversed(running):
        one.should_exit = True
        await task


@pytest.fixture
async def ask():
    """Makes an HTTP client that calls a store's app directly."""
    async with AsyncExitStack() as clients:

        async def make(store, peer="127.0.0.1", **options):
            transport = httpx.ASGITransport(create_app(store, **options), client=(peer, 1))
            return await clients.enter_async_context(
                httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
            )

        yield make


@pytest.fixture
async def serve(stack, database_url, namespace):
    """Starts the real `stepstore serve`, and returns its URL. It must stop cleanly."""
    processes = []

    async def start(*arguments, **environment):
        environment |= {"STEPSTORE_DATABASE_URL": database_url, "STEPSTORE_HOME": str(stack.home)}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "stepstore", "serve", "--port", "0", *arguments),
            env=os.environ | environment,
            cwd=ROOT,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        processes.append(process)
        async for line in process.stdout:
            if line.startswith(b"Codec server:"):
                return line.split()[-1].decode()
        raise AssertionError(await process.stderr.read())

    yield start
    for process in processes:
        process.terminate()
        _, errors = await process.communicate()
        assert (process.returncode, errors) == (0, b"")
