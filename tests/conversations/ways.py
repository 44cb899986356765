"""Each way of running a graph, behind one function."""

from contextlib import asynccontextmanager
from uuid import uuid4

from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from tests.conversations import graphs
from tests.conversations.graphs import OneTurn
from tests.support.agents import serving

WAYS = ["plain", "saver", "no saver", "graphs", "whole runs"]


@asynccontextmanager
async def running(way, store, connect, builders=None):
    """Yields a function that takes one turn."""
    builders = builders or graphs.builders()
    if way == "plain":
        saver = store.checkpointer()
        apps = {name: each.compile(checkpointer=saver) for name, each in builders.items()}
        yield lambda turn: graphs.take(apps[turn.graph], turn)
        return
    client = await connect(store)
    if way in ("graphs", "whole runs"):
        apps = {name: each.compile() for name, each in builders.items()}
        options = {"activity_per": "run"} if way == "whole runs" else {}
        async with Worker(client, task_queue="graphs", plugins=[store.graphs(apps, **options)]):
            yield lambda turn: graphs.take(
                store.remote(turn.graph, client, task_queue="graphs"), turn
            )
        return
    options = {"workflows": [OneTurn], "langgraph": {"graphs": builders}}
    options["workflow_runner"] = UnsandboxedWorkflowRunner()
    async with serving(client, **options) as queue:

        async def take(turn):
            turn.saver = way == "saver"
            return await client.execute_workflow(
                OneTurn.run, turn, id=uuid4().hex, task_queue=queue
            )

        yield take
