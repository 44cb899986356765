"""A worker that is killed in the 25th of 30 nodes."""

import asyncio
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import Worker

from stepstore import Stepstore
from tests.graphs.patterns.parts import chain

OPTIONS = {"heartbeat_timeout": timedelta(seconds=2)}


def thirty_nodes(journal, dies_in=None):
    def node(number):
        def run(state):
            with journal.open("a") as file:
                print(number, file=file)
            if number == dies_in:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"log": [number]}

        return run

    return chain(**{f"node{number}": node(number) for number in range(1, 31)})


async def main(url, address, namespace, journal):
    async with Stepstore(url) as store:
        client = await Client.connect(address, namespace=namespace, plugins=[store.plugin()])
        plugin = store.graphs({"app": thirty_nodes(Path(journal), 25)}, activity_options=OPTIONS)
        sticky = {"sticky_queue_schedule_to_start_timeout": timedelta(seconds=1)}
        await Worker(client, task_queue="graphs", plugins=[plugin], **sticky).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
