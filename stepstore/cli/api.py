"""The commands that serve an app which has a `langgraph.json`."""

import asyncio
import gc
import os
import signal
import socket
import sys
from contextlib import ExitStack, nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stepstore._util.settings import API_QUEUE, variable
from stepstore.cli.context import Local, Namespace, Opened, asynchronous, needing_extra, open_store
from stepstore.cli.output import note, say
from stepstore.cli.serving import ui_of_local_stack
from stepstore.errors import ConfigurationError

if TYPE_CHECKING:
    from stepstore.server.config import AppConfig

app = typer.Typer()


class ActivityPer(StrEnum):
    run = "run"
    node = "node"


ACTIVITY_PER = "Whether each whole run is a Temporal activity, or each node."
File = Annotated[Path, typer.Argument(help="The app's langgraph.json, or its folder.")]
Host = Annotated[str, typer.Option(help="Any address but loopback needs an `auth` or a token.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
Token = Annotated[
    str | None,
    typer.Option(
        help="A secret that callers must give, if there is no `auth`. Or STEPSTORE_TOKEN."
    ),
]
AllowHost = Annotated[
    list[str] | None, typer.Option(help="Another host name to answer to. Repeatable.")
]
AllowOrigin = Annotated[
    list[str] | None, typer.Option(help="Another site that may call it. Repeatable.")
]
Per = Annotated[ActivityPer, typer.Option(help=ACTIVITY_PER)]
TaskQueue = Annotated[str, typer.Option(help="The task queue of the app's workers.")]
_VIEWER_PORT = 8240


@app.command()
@asynchronous
async def dev(
    file: File = Path("langgraph.json"),
    host: Host = "127.0.0.1",
    port: Port = 2024,
    reload: Annotated[bool, typer.Option(help="Start the app again when its files change.")] = True,
    activity_per: Per = ActivityPer.run,
    task_queue: TaskQueue = API_QUEUE,
    token: Token = None,
    allow_host: AllowHost = None,
    allow_origin: AllowOrigin = None,
    namespace: Namespace = None,
) -> None:
    """Develop an app: the local stack, its API, a worker and the viewer. Runs survive a reload."""
    with needing_extra("server", "The API"):
        from stepstore.server import loading, reloading
        from stepstore.web import server

    before = set(os.environ)
    config = loading.prepare(file := loading.config_file(file))
    from_file = set(os.environ) - before  # Each new process reads these afresh.
    token = _token_for(config, host, token)
    options = ["--activity-per", activity_per, "--task-queue", task_queue, "--host", host]
    options += [f"--allow-host={each}" for each in allow_host or ()]
    options += [f"--allow-origin={each}" for each in allow_origin or ()]
    with server.listen(host, port) as listener:
        async with open_store(temporal=True, namespace=namespace) as opened:
            await opened.client()
            environment = {k: v for k, v in os.environ.items() if k not in from_file}
            environment |= {"STEPSTORE_TOKEN": token} if token else {}
            if opened.stack:
                environment["STEPSTORE_DATABASE_URL"] = opened.stack.database_url
            command = [sys.executable, "-m", "stepstore", "api", str(file), *options]
            stop = _told_to_stop()
            async with reloading.Reloader(command, environment, listener, note) as reloader:
                if not await reloader.start():
                    raise typer.Exit(1)
                say(f"API:          {server.url_of(listener)}")
                viewing = asyncio.create_task(_viewer(opened, token, stop))
                await (reloader.watch(file, config, stop) if reload else stop.wait())
                await viewing


@app.command()
@asynchronous
async def api(
    file: File = Path("langgraph.json"),
    host: Host = "127.0.0.1",
    port: Port = 2024,
    worker: Annotated[bool, typer.Option(help="Also run the graphs in this process.")] = True,
    activity_per: Per = ActivityPer.run,
    task_queue: TaskQueue = API_QUEUE,
    token: Token = None,
    allow_host: AllowHost = None,
    allow_origin: AllowOrigin = None,
    namespace: Namespace = None,
    local: Local = False,
    inherited: Annotated[tuple[int, int] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve an app's graphs behind the Agent Server's API. Any number of these can run."""
    with needing_extra("server", "The API"):
        from stepstore.server import access, create_app, loading, running_worker, serving
        from stepstore.web import server

    config = loading.prepare(file := loading.config_file(file))
    token = _token_for(config, host, token)
    # `stepstore dev` passes its socket, and a line on which it waits to hear that this is ready.
    with socket.socket(fileno=inherited[0]) if inherited else server.listen(host, port) as listener:
        loaded = loading.App.load(file)
        async with open_store(temporal=True, namespace=namespace, local=local) as opened:
            store, client = opened.store, await opened.client()
            if not (token or config.auth) and await store.namespace_hides_content():
                raise ConfigurationError(access.HIDDEN_CONTENT)
            shared: dict[str, Any] = {"client": client, "task_queue": task_queue}
            hosts = [*filter(None, [host]), *(allow_host or ())]
            served = create_app(
                store, loaded, token=token, hosts=hosts, origins=allow_origin or (), **shared
            )
            await served.open()
            working = running_worker(store, loaded, activity_per=activity_per.value, **shared)

            def on_ready() -> None:
                gc.freeze()  # Walking all that was imported would hold up a request now and then.
                if inherited:
                    _report_to_dev(inherited[1], stop)
                else:
                    say(f"API: {server.url_of(listener)}")

            stop = _told_to_stop()
            await serving.serve(
                served, listener, working if worker else nullcontext(), stop, on_ready, note
            )


async def run_graphs(
    file: Path, activity_per: ActivityPer, task_queue: str, namespace: str | None, local: bool
) -> None:
    with needing_extra("server", "--graphs"):
        from stepstore.server import loading, running_worker

    loaded = loading.App.load(file)
    async with open_store(temporal=True, namespace=namespace, local=local) as opened:
        client, stop = await opened.client(), _told_to_stop()
        options: dict[str, Any] = {"task_queue": task_queue, "activity_per": activity_per.value}
        async with running_worker(opened.store, loaded, client=client, **options):
            gc.freeze()
            note(f"Serving {task_queue} in namespace {client.namespace}. Ctrl-C stops it.")
            await stop.wait()


def _report_to_dev(line: int, stop: asyncio.Event) -> None:
    """If `stepstore dev` is killed, its end of the line closes, and this process stops too."""
    loop = asyncio.get_running_loop()

    def on_close() -> None:
        loop.remove_reader(line)
        stop.set()

    os.write(line, b"1")
    loop.add_reader(line, on_close)


def _token_for(config: "AppConfig", host: str, token: str | None) -> str | None:
    """The variable is read only now, since the app's `.env` may set it."""
    from stepstore.server.access import needs_token
    from stepstore.web.access import is_loopback

    token = token or variable("STEPSTORE_TOKEN")
    if not (token or config.auth or is_loopback(host)):
        raise needs_token(host or "every address")
    return token


def _told_to_stop() -> asyncio.Event:
    """Set by SIGTERM or Ctrl-C. A second Ctrl-C ends the process without waiting for its nodes."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    interrupt = signal.getsignal(signal.SIGINT)

    def on_signal(*_: object) -> None:
        signal.signal(signal.SIGINT, interrupt)
        loop.call_soon_threadsafe(stop.set)

    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, on_signal)
    return stop


async def _viewer(opened: Opened, token: str | None, stop: asyncio.Event) -> None:
    from stepstore.server.serving import Uvicorn
    from stepstore.web import create_app, server

    ui = ui_of_local_stack(opened.stack)
    if ui:
        say(f"Temporal UI:  {ui}")
    with ExitStack() as stack:
        try:
            origins = [ui.replace("127.0.0.1", "localhost")] if ui else []
            viewer = create_app(opened.store, token=token, origins=origins, temporal_ui=ui)
        except ConfigurationError as error:
            return note(str(error))
        try:
            listener = stack.enter_context(server.listen("127.0.0.1", _VIEWER_PORT))
        except ConfigurationError:
            listener = stack.enter_context(server.listen("127.0.0.1", 0))
        say(f"Viewer:       {server.url_of(listener)}/")
        running = Uvicorn(server.server_for(viewer).config)
        viewing = asyncio.create_task(running.serve([listener]))
        await stop.wait()
        running.should_exit = True
        return await viewing
