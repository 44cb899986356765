import asyncio
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from json import loads
from pathlib import Path

import httpx
import pytest
from langgraph_sdk import Auth, get_client
from langgraph_sdk.client import LangGraphClient

from tests.support.commands import ROOT

APP = Path(__file__).with_name("app")
OTHER_SERVER = os.environ.get("AGENT_SERVER_URL")
"""Another Agent Server that serves app/langgraph.json, such as `langgraph dev`, to check the tests."""
OTHER_SERVER_WITH_AUTH = os.environ.get("AGENT_SERVER_WITH_AUTH_URL")
only_ours = pytest.mark.skipif(bool(OTHER_SERVER), reason="Other servers differ here.")


class Command:
    """The real `stepstore`, in a process that stays up."""

    def __init__(self, arguments, environment, cwd=ROOT):
        self._log = tempfile.NamedTemporaryFile(prefix="stepstore-api-")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", "stepstore", *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""} | environment,
            cwd=cwd,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern):
        deadline = time.monotonic() + 120
        while not (found := re.search(pattern, self.log)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.05)
        return found

    @property
    def url(self):
        return self.wait_for(r"API: +(\S+)")[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.log)
        self._log.close()


@asynccontextmanager
async def sdk(url, user=None):
    headers = {"Authorization": f"Bearer {user}:secret-of-{user}"} if user else None
    async with get_client(url=url, api_key=None, headers=headers) as client:
        yield client


def in_process(app, **options):
    """An SDK client that calls an ASGI app directly. It gets a body only once that is whole."""
    transport = httpx.ASGITransport(app, client=options.pop("client", ("127.0.0.1", 1)))
    options = {"base_url": "http://localhost"} | options
    return LangGraphClient(httpx.AsyncClient(transport=transport, **options))


async def new_thread(api, **options):
    return (await api.threads.create(**options))["thread_id"]


async def until(ask, seconds=30):
    async with asyncio.timeout(seconds):
        while not (found := await ask()):
            await asyncio.sleep(0.03)
    return found


async def until_status(api, run, status):
    async def has_it():
        return (await api.runs.get(run["thread_id"], run["run_id"]))["status"] == status

    await until(has_it)


async def until_at_gate(api, thread):
    async def is_there():
        return (await api.threads.get_state(thread))["next"] == ["second"]

    await until(is_there)


async def held_run(api, gate, thread=None, **options):
    """A run of `steps` that has reached its second node, and waits there while `gate` exists."""
    thread = thread or await new_thread(api)
    run = await api.runs.create(thread, "steps", input={"gate": str(gate)}, **options)
    await until_at_gate(api, thread)
    return run


async def status_of(call):
    with pytest.raises(httpx.HTTPStatusError) as raised:
        await call
    return raised.value.response.status_code


def data_of(parts, event):
    return [part.data for part in parts if part.event == event]


@contextmanager
def webhook_receiver(*statuses):
    """Its URL, and the requests that it has had. It answers with these statuses, and then 200."""
    received, answers = [], iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = loads(self.rfile.read(int(self.headers["content-length"])))
            received.append((self.path, self.headers, body))
            self.send_response(next(answers, 200))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", received
        server.shutdown()


def auth_of_names():
    auth = Auth()

    @auth.authenticate
    def authenticate(headers, method, path):
        assert b"x-name" in headers, f"No name for {method} {path}."
        return headers[b"x-name"].decode()

    return auth
