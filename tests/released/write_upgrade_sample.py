"""Writes `upgrade-0.1.json.gz`: Postgres and Temporal as release 0.1 left them, with runs in flight.

It runs only under that release:

    old=$(mktemp -d) && git archive 4aed7b7 stepstore | tar -x -C "$old"
    PYTHONPATH="$old:." python -P -m tests.released.write_upgrade_sample
"""

import asyncio
import base64
import gzip
import json
import os
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from google.protobuf.duration_pb2 import Duration
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.converter import DefaultFailureConverter

from stepstore import Stepstore, migrations
from stepstore.local import LocalStack, programs
from tests.released import agents
from tests.released.agents import QUEUE, Approval, Chat, thread
from tests.released.reading import read_everything
from tests.released.samples import CONVERTERS
from tests.support.servers import Sql, eventually, isolate_environment

_CENTURY = Duration(seconds=100 * 365 * 86400)


class _WithoutTraces(DefaultFailureConverter):
    """A stack trace would put this machine's paths in the sample."""

    def to_failure(self, exception, payload_converter, failure):
        super().to_failure(exception, payload_converter, failure)
        failure.stack_trace = ""


async def connect(stack, store, name):
    service = (await Client.connect(stack.temporal_address)).workflow_service
    await service.register_namespace(
        RegisterNamespaceRequest(namespace=name, workflow_execution_retention_period=_CENTURY)
    )
    await asyncio.sleep(2)
    return await Client.connect(
        stack.temporal_address,
        namespace=name,
        data_converter=replace(CONVERTERS[name], failure_converter_class=_WithoutTraces),
        identity="worker",
        plugins=[store.plugin()],
    )


async def _two_turns(store, client):
    """The second turn continues the thread of the first, and is left waiting."""
    start = {"task_queue": QUEUE}
    first = await client.start_workflow(Approval.run, args=["order", "one"], id="first", **start)
    await first.signal(Approval.approve, "yes")
    await first.result()
    await client.start_workflow(Approval.run, args=["order", "two"], id="waiting", **start)

    async def has_asked():
        saved = await store.checkpointer().aget_tuple(thread("order"))
        return any(channel == "__interrupt__" for _, channel, _ in saved.pending_writes) and (
            len(saved.checkpoint["channel_values"]["messages"]) == 4
        )

    await eventually(has_asked)
    await asyncio.sleep(1)


async def _other_sessions(client):
    for workflow_id, thread_id, steps in [
        ("original", "original", 50),  # The benchmark `migrate` makes copies of this one.
        ("held", "held", 1),
        ("held-workflow", "served", 1),
        ("erased", "erased", 1),
    ]:
        await client.execute_workflow(
            Chat.run, args=[thread_id, steps], id=workflow_id, task_queue=QUEUE
        )
    with suppress(WorkflowFailureError):
        await client.execute_workflow(
            Approval.run, args=["failed", "fail"], id="failed", task_queue=QUEUE
        )


async def _plain_graph(store):
    """A thread from outside Temporal, with a fork and an open interrupt in a subgraph."""
    inner = StateGraph(agents.State).add_node("ask", lambda state: {"log": [interrupt("Sure?")]})
    outer = StateGraph(agents.State).add_node(agents.talk).add_edge(START, "talk")
    outer.add_node("inner", inner.add_edge(START, "ask").compile()).add_edge("talk", "inner")
    app = outer.compile(store.checkpointer(graph="outside"))
    await app.ainvoke({"messages": [("user", "hello")]}, thread("outside"))
    oldest = [state async for state in app.aget_state_history(thread("outside"))][-2]
    await app.ainvoke(None, await app.aupdate_state(oldest.config, {"log": ["forked"]}))


async def _write(stack):
    await Stepstore(stack.database_url).migrate()
    await Sql(stack.database_url)("INSERT INTO stepstore.model_prices VALUES ('model', 3, 15)")
    read = {}
    for name in CONVERTERS:
        async with Stepstore(stack.database_url) as store:
            client = await connect(stack, store, name)
            async with agents.worker(client, build_id="0.1"):
                if name == "plain":
                    await client.execute_workflow(
                        Chat.run, args=["pruned", 1], id="pruned", task_queue=QUEUE
                    )
                    await store.reconcile(client)
                    await store.prune(older_than="0s", apply=True)
                    await _other_sessions(client)
                    await _plain_graph(store)
                await _two_turns(store, client)
            await store.reconcile(client)
            if name == "plain":
                await store.hold("held", reason="audit")
                await store.hold("held-workflow", reason="by workflow id")
                await store.erase("erased", client, apply=True)
                await store.gc(client, apply=True)
            read[name] = await read_everything(store, client)
    return read


def temporal_database(stack):
    stack.temporal.stop()
    path = stack.home / "temporal/temporal.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("DELETE FROM cluster_membership")  # A new server would try to join them.
        database.execute("PRAGMA journal_mode = DELETE")  # So that one file holds it all.
        database.execute("VACUUM")
    return base64.b64encode(path.read_bytes()).decode()


def main():
    assert migrations.REVISIONS == ("0001",), __doc__
    isolate_environment()
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        with LocalStack(Path(home), usual_ports=False) as stack:
            stack.start_postgres()
            stack.start_temporal()
            read = asyncio.run(_write(stack))
            pg_dump = programs.install(programs.POSTGRES) / "pg_dump"
            dump = subprocess.check_output([pg_dump, "--no-owner", stack.database_url], text=True)
            sample = {"dump": dump, "temporal": temporal_database(stack), "read": read}
    path = Path(__file__).with_name("upgrade-0.1.json.gz")
    path.write_bytes(gzip.compress(json.dumps(sample).encode()))


if __name__ == "__main__":
    main()
