"""A worker that a test can freeze, kill or trace. It stops cleanly on SIGTERM."""

import asyncio
import pkgutil
import signal
import sys

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.worker import Worker

from stepstore import Stepstore
from tests.graphs.production.support import QUICKLY_LEFT, graphs_plugin


async def main(url, task_queue, activity_per, setup, *arguments):
    graph, options = pkgutil.resolve_name(setup)(*arguments)
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with Stepstore(url) as store:
        address = ClientConfig.load_client_connect_config(disable_file=True)
        client = await Client.connect(**address, plugins=[store.plugin()])
        async with Worker(
            client,
            task_queue=task_queue,
            plugins=[graphs_plugin(store, {"app": graph}, activity_per, options)],
            # A frozen worker takes a task with each poll that it has open.
            max_concurrent_activities=1,
            **QUICKLY_LEFT,
        ):
            print("ready", flush=True)
            await stop.wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
