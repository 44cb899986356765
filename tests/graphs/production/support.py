import asyncio
from datetime import timedelta

import pytest
from langchain_core.messages import AIMessage

from tests.graphs.patterns.parts import Model
from tests.support.servers import eventually

PATIENCE = 40
"""Seconds after which a wait counts as a hang."""
QUICKLY_MISSED = {"heartbeat_timeout": timedelta(seconds=3)}
QUICKLY_LEFT = {"sticky_queue_schedule_to_start_timeout": timedelta(seconds=1)}
"""How long Temporal keeps a workflow task for a worker that has gone."""
PRICES = "INSERT INTO stepstore.model_prices VALUES ('scripted', 1000000, 2000000)"
"""With these, a reply of `billed_model` costs 20."""

per_node = pytest.mark.parametrize("activity_per", ["node"])
per_run = pytest.mark.parametrize("activity_per", ["run"])


def graphs_plugin(store, graphs, activity_per, options=None):
    chosen = {} if activity_per == "node" else {"activity_per": activity_per}
    return store.graphs(graphs, activity_options=options, **chosen)


async def soon(awaitable):
    async with asyncio.timeout(PATIENCE):
        return await awaitable


async def until(condition):
    async def holds():
        return condition()

    await eventually(holds, PATIENCE)


def thread(name="thread", **config):
    return {"configurable": {"thread_id": name}, **config}


def turn(text):
    return {"log": [text]}


class Gate:
    """Holds the nodes that reach it until it is opened."""

    def __init__(self):
        self.arrivals = 0
        self._opened = asyncio.Event()

    async def wait(self):
        self.arrivals += 1
        await self._opened.wait()

    def open(self):
        self._opened.set()

    async def reached(self, times=1):
        await until(lambda: self.arrivals >= times)


class Nodes:
    """Makes nodes that log a name, and notes each one that finishes."""

    def __init__(self):
        self.finished = []

    def __call__(self, name, gate=None):
        async def node(state):
            if gate:
                await gate.wait()
            self.finished.append(name)
            return {"log": [name]}

        return node


class BilledModel(Model):
    def _stream(self, messages, stop=None, run_manager=None, **options):
        *chunks, last = super()._stream(messages)
        reply = self._reply(messages)
        last.message.usage_metadata = reply.usage_metadata
        last.message.response_metadata = reply.response_metadata
        yield from (*chunks, last)


def billed_model():
    """Each reply takes 15 tokens."""

    def answer(messages):
        return AIMessage(
            f"about {messages[-1].content}",
            usage_metadata={"input_tokens": 10, "output_tokens": 5, "total_tokens": 15},
            response_metadata={"model_name": "scripted"},
        )

    return BilledModel(answer=answer)


async def checkpoints_of(store, name="thread"):
    """All that a thread has stored, in every namespace."""
    return [each async for each in store.checkpointer().alist(thread(name))]


async def histories(client, workflow_id="stepstore-thread/thread"):
    """The history of a workflow's latest run, and of those that it continued."""
    found, run_id = [], None
    while run_id != "":
        found.append(await client.get_workflow_handle(workflow_id, run_id=run_id).fetch_history())
        started = found[-1].events[0].workflow_execution_started_event_attributes
        run_id = started.continued_execution_run_id
    return found
