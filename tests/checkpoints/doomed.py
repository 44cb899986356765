"""A worker that kills its own process at a chosen point, and the code that it runs."""

import asyncio
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

from langgraph.graph import END, START, StateGraph
from temporalio import activity
from temporalio.client import Client

from stepstore import Stepstore
from stepstore.checkpoints.writer import ThreadWriter
from tests.checkpoints.scenarios import Log, count
from tests.checkpoints.workflows import OneActivity, thread
from tests.support.agents import ACTIVITY, IN_WORKFLOW, Agent, serving

QUEUE = "doomed"
doomed = False


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def muse(state):
    return {"log": ["stale" if doomed else "fresh"]}


async def muse_again(state):
    return "muse" if state["log"][-1] == "stale" and len(state["log"]) < 8 else END


def musing_graph():
    """On the worker that will die, a workflow task writes more checkpoints, with other values."""
    builder = StateGraph(Log)
    builder.add_node("count", count, metadata=dict(ACTIVITY))
    builder.add_node("muse", muse, metadata=dict(IN_WORKFLOW))
    builder.add_edge(START, "count")
    builder.add_edge("count", "muse")
    builder.add_conditional_edges("muse", muse_again)
    return builder


def die_after_stale_writes():
    write = ThreadWriter.write
    stale = []

    async def write_then_die(self, namespace, changes, *args, **options):
        await write(self, namespace, changes, *args, **options)
        stale.append("stale" in repr(changes))
        if sum(stale) == 4:
            die()

    ThreadWriter.write = write_then_die


def thirty_nodes(store, journal):
    def node(number):
        async def run(state):
            with Path(journal).open("a") as file:
                print(number, file=file)
            if doomed and number == 25:
                die()
            activity.heartbeat()
            return {"log": [number]}

        return f"node{number}", run

    builder = StateGraph(Log).add_sequence([node(number) for number in range(1, 31)])
    app = builder.add_edge(START, "node1").compile(checkpointer=store.checkpointer())

    @activity.defn
    async def whole_graph() -> dict:
        config = thread("t") | {"recursion_limit": 100}
        begun = (await app.aget_state(config)).created_at
        return await app.ainvoke(None if begun else {"log": []}, config, durability="sync")

    return whole_graph


def worker(client, store, journal):
    return serving(
        client,
        musing_graph(),
        task_queue=QUEUE,
        workflows=[Agent, OneActivity],
        activities=[thirty_nodes(store, journal)],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    )


async def main():
    global doomed
    doomed = True
    die_after_stale_writes()
    async with Stepstore(sys.argv[1]) as store:
        client = await Client.connect(
            os.environ["TEMPORAL_ADDRESS"], namespace=store.namespace, plugins=[store.plugin()]
        )
        async with worker(client, store, sys.argv[2]):
            await asyncio.sleep(120)
