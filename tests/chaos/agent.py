"""The agent under test. No two executions of a node return the same thing, so a row or a
checkpoint taken from a rejected attempt cannot pass for the accepted one."""

import asyncio
import hashlib
import json
import operator
import random
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypedDict
from uuid import uuid4

from temporalio import activity, workflow
from temporalio.common import RetryPolicy

with workflow.unsafe.imports_passed_through():
    from langgraph.config import get_stream_writer
    from langgraph.graph import START, StateGraph
    from temporalio.langgraph import LangGraphPlugin, graph

    import stepstore
    from tests.chaos import fan_out

KEPT, PRUNED, COMPILED = "kept", "pruned", "compiled"
"""Names for one graph. Prune expires the second's sessions, and `store.graphs` runs the third."""
QUEUE = "chaos"
TIMEOUT = timedelta(seconds=6)
NODES = ("plan", "search", "fetch")
ACTIVITY_OPTIONS = {
    "heartbeat_timeout": TIMEOUT,
    "retry_policy": RetryPolicy(maximum_interval=timedelta(seconds=2), maximum_attempts=100),
}


class State(TypedDict):
    messages: Annotated[list, operator.add]


def digest(messages):
    return hashlib.sha256(json.dumps(messages, sort_keys=True).encode()).hexdigest()


async def _answer(name, state):
    info = activity.info()
    rng = random.Random(f"{state['messages'][0]['text']}/{name}/{len(state['messages'])}")
    nonce = uuid4().hex
    if info.activity_type.startswith(COMPILED):
        get_stream_writer()({"from": name, "nonce": nonce})
    await asyncio.sleep(rng.uniform(0.05, 0.6))
    # Inline in Temporal, a body in Postgres, or a body in S3.
    text = rng.randbytes(rng.choice([50, 2200, 5000])).hex()
    message = {"from": name, "attempt": info.attempt, "nonce": nonce, "text": text}
    return {"messages": [message | {"saw": digest(state["messages"])}]}


async def plan(state):
    return await _answer("plan", state)


async def search(state):
    return await _answer("search", state)


async def fetch(state):
    return await _answer("fetch", state)


async def stamp(state):
    """Runs in a workflow task. A repeated one has another time, so writes another value."""
    now = workflow.now() if workflow.in_workflow() else datetime.now(UTC)
    return {"messages": [{"from": "stamp", "text": now.isoformat()}]}


def _graph():
    builder = StateGraph(State)
    for node in (plan, search, fetch):
        builder.add_node(node.__name__, node, metadata={"execute_in": "activity"})
    builder.add_node("stamp", stamp, metadata={"execute_in": "workflow"})
    builder.add_edge(START, "plan")
    builder.add_edge("plan", "search")
    builder.add_edge("plan", "fetch")
    builder.add_edge(["search", "fetch"], "stamp")
    return builder


def langgraph_plugin():
    retries = RetryPolicy(maximum_interval=timedelta(seconds=2))
    return LangGraphPlugin(
        graphs={KEPT: _graph(), PRUNED: _graph(), fan_out.GRAPH: fan_out.fan_out_graph()},
        default_activity_options={"start_to_close_timeout": TIMEOUT, "retry_policy": retries},
    )


def graphs_plugin(store):
    return store.graphs({COMPILED: _graph().compile()}, activity_options=ACTIVITY_OPTIONS)


@dataclass
class Task:
    graph: str
    thread: str
    question: str
    turns: int
    """Each turn is a run, which finds the earlier turns only in the thread's checkpoints."""
    remote: bool = False
    """It runs through `store.remote`, and not in ChaosAgent."""

    @property
    def call(self):
        config = {"configurable": {"thread_id": self.thread}}
        return {"messages": [{"from": "user", "text": self.question}]}, config


@workflow.defn
class ChaosAgent:
    @workflow.run
    async def run(self, task: Task) -> list:
        if task.graph == COMPILED:
            app = stepstore.graph(COMPILED)
        else:
            app = graph(task.graph).compile(checkpointer=stepstore.WorkflowSaver(memory=True))
        state = await app.ainvoke(*task.call)
        if task.turns > 1:
            workflow.continue_as_new(replace(task, turns=task.turns - 1))
        return state["messages"]
