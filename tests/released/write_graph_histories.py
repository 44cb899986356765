"""Records histories of `store.graphs` for later releases to replay. Give it this release's version."""

import asyncio
import gzip
import json
import socket
import sys
from pathlib import Path
from unittest.mock import patch

from stepstore.testing import environment
from tests.graphs import patterns  # noqa: F401
from tests.graphs.probe import PATTERNS, Probe
from tests.graphs.scripts import SCRIPTS
from tests.graphs.workflows import Follow

RECORDED = (
    *("map_reduce", "node_cache", "custom_stream", "error_handler", "delta_channel"),
    *("parallel_interrupts_resumed_by_id", "state_changed_in_place", "a_node_in_the_workflow"),
    *("a_router_after_a_subgraph", "sends_to_a_subgraph_that_asks", "command_to_the_parent"),
    *("interrupts_in_tasks", "synchronous_entrypoint", "an_entrypoint_that_calls_graphs"),
)
"""A change to one of these patterns would fail its replay, so add another pattern instead."""


def recorded_graphs():
    graphs = {}
    for name in RECORDED:
        graphs[name], SCRIPTS[name] = PATTERNS[name]()
    return graphs


async def record():
    # With every payload inline, a replay needs no store.
    async with environment(threshold=1_000_000) as env:

        async def run(name):
            app = env.remote(name)
            app.most_events = 12
            await Probe(app, f"remote-{name}").follow(SCRIPTS[name])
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
    # Tracebacks and identities would name this machine and its folders.
    with patch("traceback.format_tb", return_value=[]):
        text = json.dumps(asyncio.run(record())).replace(f"@{socket.gethostname()}", "@host")
    path = Path(__file__).with_name(f"graphs-{sys.argv[1]}.json.gz")
    path.write_bytes(gzip.compress(text.encode(), mtime=0))
