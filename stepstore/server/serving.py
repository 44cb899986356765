"""Runs the API and its worker until they are told to stop, and then drains both."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

import uvicorn

from stepstore._util.concurrency import Progress
from stepstore.errors import ConfigurationError
from stepstore.server.app import AgentServer

# With a worker's 20 seconds for its nodes, this stays below the 30 that Kubernetes and ECS allow.
_SECONDS_FOR_STREAMS, _SECONDS_FOR_THE_REST = 4, 3
# Longer than a load balancer's, which would otherwise reuse a connection just as it is closed.
_KEEP_ALIVE_SECONDS = 75


class Uvicorn(uvicorn.Server):
    """It leaves signals to its caller, who has more to stop."""

    def capture_signals(self) -> Any:
        return nullcontext()


async def serve(
    server: AgentServer,
    listener: socket.socket,
    worker: AbstractAsyncContextManager[object],
    stop: asyncio.Event,
    on_ready: Callable[[], None],
    say: Progress,
) -> None:
    """After `stop` it takes no new request. Open streams go on while the worker's nodes finish."""
    config = uvicorn.Config(
        server, log_level="warning", access_log=False, timeout_keep_alive=_KEEP_ALIVE_SECONDS
    )
    running = Uvicorn(config)
    async with worker:
        serving = asyncio.create_task(running.serve([listener]))
        serving.add_done_callback(lambda _: stop.set())
        while not (running.started or stop.is_set()):
            await asyncio.sleep(0.01)
        if running.started:
            on_ready()
        await stop.wait()
        running.should_exit = True
        say("Stopping. The nodes that are running get up to 20 seconds to finish.")
    await asyncio.wait([serving], timeout=_SECONDS_FOR_STREAMS)
    logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # It logs each broken-off stream.
    server.end_streams()
    await asyncio.wait([serving], timeout=_SECONDS_FOR_THE_REST)
    running.force_exit = True
    await serving
    if not running.started:
        raise ConfigurationError("The lifespan of the app's `http.app` has failed.")
