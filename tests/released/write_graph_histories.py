"""Records histories of `store.graphs` for later releases to replay. Give it this release's version."""

import asyncio
import gzip
import json
import os
import socket
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from temporalio.client import Client

from stepstore import Stepstore
from stepstore.local import LocalStack
from stepstore.testing.local import Environment
from tests.graphs import patterns  # noqa: F401
from tests.graphs.probe import PATTERNS, Probe
from tests.graphs.scripts import SCRIPTS
from tests.graphs.workflows import Follow
from tests.support.servers import isolate_environment

RECORDED = (
    *("map_reduce", "node_cache", "custom_stream", "error_handler", "delta_channel"),
    *("parallel_interrupts_resumed_by_id", "state_changed_in_place", "a_node_in_the_workflow"),
    *("a_router_after_a_subgraph", "sends_to_a_subgraph_that_asks", "command_to_the_parent"),
    *("interrupts_in_tasks", "synchronous_entrypoint", "an_entrypoint_that_calls_graphs"),
)
"""A change to one of these patterns would fail its replay, so add another pattern instead."""
MOST_EVENTS = 12
"""So that short runs continue as new."""


def recorded_graphs():
    graphs = {}
    for name in RECORDED:
        graphs[name], SCRIPTS[name] = PATTERNS[name]()
    return graphs


async def record(stack):
    await Stepstore(stack.database_url).migrate()
    # With every payload inline, a replay needs no store.
    async with Stepstore(stack.database_url, threshold=1_000_000) as store:
        client = await Client.connect(stack.temporal_address, plugins=[store.plugin()])
        env = Environment(store, client, stack.database_url)

        async def run(name):
            await Probe(env.remote(name), f"remote-{name}").follow(SCRIPTS[name])
            args = [name, f"own-{name}"]
            await env.client.execute_workflow(Follow.run, args=args, id=name, task_queue="test")

        async with env.worker(recorded_graphs(), workflows=[Follow]):
            await asyncio.gather(*map(run, RECORDED))
        await asyncio.sleep(2)  # Temporal lists a run a little after it has begun.
        return [
            [history.workflow_id, history.to_json_dict()]
            async for history in env.client.list_workflows().map_histories()
        ]


if __name__ == "__main__":
    isolate_environment()
    with (
        tempfile.TemporaryDirectory() as home,
        # Tracebacks and identities would name this machine and its folders.
        patch("traceback.format_tb", return_value=[]),
        patch("stepstore.graphs.workflow.remote_workflow._MOST_EVENTS", MOST_EVENTS),
    ):
        os.chmod(home, 0o755)
        with LocalStack(Path(home), usual_ports=False) as local:
            local.start_postgres()
            local.start_temporal()
            recorded = asyncio.run(record(local))
    text = json.dumps(recorded).replace(f"@{socket.gethostname()}", "@host")
    path = Path(__file__).with_name(f"graphs-{sys.argv[1]}.json.gz")
    path.write_bytes(gzip.compress(text.encode(), mtime=0))
