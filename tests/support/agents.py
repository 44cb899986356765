"""Small graphs, and a workflow that runs any of them."""

import operator
import random
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated, Any, TypedDict
from uuid import uuid4

from temporalio import workflow
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import END, START, StateGraph
    from langgraph.types import Command
    from temporalio.langgraph import LangGraphPlugin, graph

    import stepstore

ACTIVITY = {"execute_in": "activity"}
IN_WORKFLOW = {"execute_in": "workflow"}


def prose(seed, size):
    """Text that compresses about as well as real text, and differs for each seed."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(300)]
    return " ".join(rng.choices(words, k=size // 3 + 1))[:size]


class State(TypedDict, total=False):
    messages: Annotated[list, operator.add]
    steps: int
    size: int
    salt: str


async def talk(state):
    text = prose(f"{state.get('salt')}{len(state['messages'])}", state["size"])
    return {"messages": [{"role": "assistant", "content": text}]}


async def talk_again(state):
    return "talk" if len(state["messages"]) < state["steps"] else END


def chat_graph():
    """Appends messages of `size` characters until there are `steps` of them."""
    builder = StateGraph(State)
    builder.add_node("talk", talk, metadata=dict(ACTIVITY))
    builder.add_edge(START, "talk")
    builder.add_conditional_edges("talk", talk_again)
    return builder


def chain(*nodes, state=State, **options):
    """A line of activity nodes. A node given as (function, metadata) has options of its own."""
    builder, previous = StateGraph(state), START
    for node in nodes:
        function, metadata = node if isinstance(node, tuple) else (node, {})
        builder.add_node(function.__name__, function, metadata=ACTIVITY | options | metadata)
        builder.add_edge(previous, function.__name__)
        previous = function.__name__
    return builder


@dataclass
class Job:
    input: Any
    thread: Any = None
    saver: str | None = None
    """Either "memory" for InMemorySaver, or "workflow" for a WorkflowSaver with memory."""
    resumes: list = field(default_factory=list)
    checkpoint_id: str | None = None


def saver_for(job):
    if job.saver == "workflow":
        return stepstore.WorkflowSaver(memory=True)
    return {"memory": InMemorySaver, None: lambda: None}[job.saver]()


def config_for(job):
    configurable = {"thread_id": job.thread, "checkpoint_id": job.checkpoint_id}
    given = {key: value for key, value in configurable.items() if value is not None}
    return {"recursion_limit": 10_000, "configurable": given}


@workflow.defn
class Agent:
    @workflow.run
    async def run(self, job: Job) -> Any:
        app = graph("agent").compile(checkpointer=saver_for(job))
        result = await app.ainvoke(job.input, config_for(job))
        for answer in job.resumes:
            result = await app.ainvoke(Command(resume=answer), config_for(job))
        return result


@asynccontextmanager
async def serving(client, agent=None, *, workflows=(Agent,), langgraph=None, **options):
    """A worker for the graph `agent`. Yields its task queue."""
    plugin = LangGraphPlugin(
        **{"graphs": {"agent": agent} if agent else {}, **(langgraph or {})},
        default_activity_options={"start_to_close_timeout": timedelta(seconds=60)},
    )
    if options.get("max_cached_workflows") == 0:
        # Otherwise runs evict each other during local activities, and wait out their task timeouts.
        options.setdefault("max_concurrent_workflow_tasks", 1)
    options.setdefault("task_queue", f"queue-{uuid4().hex}")
    async with Worker(client, workflows=workflows, plugins=[plugin], **options):
        yield options["task_queue"]


async def run_agent(client, agent, job, workflow_id="run", **options):
    """Run a graph on a worker of its own, which has shut down on return."""
    async with serving(client, agent, **options) as queue:
        return await client.execute_workflow(Agent.run, job, id=workflow_id, task_queue=queue)


def chat(steps, size, salt="", **options):
    return Job({"messages": [], "steps": steps, "size": size, "salt": salt}, **options)
