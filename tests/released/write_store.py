"""Writes a small store with this release: `python -m tests.released.write_store VERSION`.

Run it once for each release that changes a stored format, and never again for that version.
"""

import asyncio
import base64
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.worker import Worker

from stepstore import Stepstore
from stepstore.local import LocalStack, programs
from stepstore.storage_driver import bodies, postgres
from tests.released import approval, served
from tests.support.agents import chat, chat_graph, run_agent
from tests.support.codecs import ENCRYPTING
from tests.support.servers import bucket_contents, create_namespace, isolate_environment


async def leave_agents_waiting(store, client):
    async with Worker(client, task_queue="agents", plugins=[store.graphs({"a": approval.agent()})]):
        remote = store.remote("a", client, task_queue="agents")
        plain = approval.agent(store.checkpointer())
        for thread, app in zip(approval.THREADS, (remote, plain), strict=True):
            config = {"configurable": {"thread_id": thread, "user_id": "ann"}}
            async for _ in app.astream({"messages": approval.QUESTION}, config):
                pass
    await store.reconcile(client)


async def write(stack, path):
    await Stepstore(stack.database_url).migrate()
    namespaces = []
    for converter in (DataConverter.default, ENCRYPTING):
        name = await create_namespace(stack.temporal_address)
        async with Stepstore(stack.database_url, s3_url=stack.s3_url, s3_threshold=1900) as store:
            client = await Client.connect(
                stack.temporal_address,
                namespace=name,
                data_converter=converter,
                identity="worker",
                plugins=[store.plugin()],
            )
            # The second workflow loads the thread that the first one wrote.
            for workflow_id, steps in (("first", 5), ("second", 6)):
                job = chat(steps, 5000, thread="thread", saver="workflow")
                result = await run_agent(client, chat_graph(), job, workflow_id)
            history = await client.get_workflow_handle("second").fetch_history()
            await leave_agents_waiting(store, client)
            await served.write(store, client)
            answers = await served.read(store, client)
        namespaces.append(
            {
                "name": name,
                "encrypted": converter is ENCRYPTING,
                "messages": result["messages"],
                "history": history.to_json(),
                "served": answers,
            }
        )
    pg_dump = programs.install(programs.POSTGRES) / "pg_dump"
    dump = subprocess.check_output([pg_dump, "--no-owner", stack.database_url], text=True)
    objects = bucket_contents(stack.s3_client(), "stepstore")
    contents = {
        "dump": dump,
        "objects": {key: base64.b64encode(body).decode() for key, body in objects.items()},
        "namespaces": namespaces,
    }
    path.write_bytes(gzip.compress(json.dumps(contents).encode()))


if __name__ == "__main__":
    isolate_environment()
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        with LocalStack(Path(home), usual_ports=False) as local:
            local.start_postgres()
            local.start_temporal()
            local.start_s3()
            time.sleep(20)  # SeaweedFS holds up the writes of its first seconds.
            os.environ.update(local.aws_environment)
            # So that a small store holds bodies of every kind. Reading does not depend on it.
            bodies.PIECE_SIZE = postgres.PIECE_SIZE = 400
            asyncio.run(write(local, Path(__file__).with_name(f"store-{sys.argv[1]}.json.gz")))
