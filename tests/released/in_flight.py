"""The graphs and workflows of `upgrade-0.2.json.gz`. Release 0.2 ran this very code, so keep it."""

import asyncio
import operator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, TypedDict

from temporalio import activity, workflow
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from langgraph.channels import DeltaChannel, UntrackedValue
    from langgraph.config import get_config
    from langgraph.func import entrypoint, task
    from langgraph.graph import END, START, StateGraph
    from langgraph.runtime import get_runtime
    from langgraph.types import interrupt

    import stepstore
    from tests.released.agents import text

QUEUE = "released"
IDLE_QUEUE = "idle"
"""No worker of release 0.2 polled it."""
LARGE = text("large", 6000)

ran = []
"""The thread and the name of each node that this process has begun."""
held = set()
"""A slow node never ends in these threads."""


@dataclass
class Caller:
    name: str


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    text: str


class Inner(TypedDict, total=False):
    notes: Annotated[list, operator.add]
    text: str


def extend(log, updates):
    return [*(log or ()), *(each for update in updates for each in update)]


class Unstored(TypedDict, total=False):
    """No checkpoint holds either value."""

    log: Annotated[list, DeltaChannel(extend)]
    text: Annotated[str, UntrackedValue]


def thread(name, **more):
    return {"configurable": {"thread_id": name}, **more}


async def begin(name):
    configurable = get_config()["configurable"]
    label = configurable.get("label") or configurable["thread_id"]
    ran.append((label, name))
    if name.startswith("slow") and label in held:
        await asyncio.Event().wait()
    return name


def node(name, key="log"):
    async def run(state):
        return {key: [await begin(name)]}

    return run


def question(name, key="log"):
    async def run(state):
        await begin(name)
        return {key: [f"{name}: {interrupt(name)}"]}

    return run


def chain(schema=State, **nodes):
    builder = StateGraph(schema, context_schema=Caller).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes)))


def beside(builder, **nodes):
    for name, each in nodes.items():
        builder.add_node(name, each).add_edge(START, name)
    return builder


async def last(state):
    await begin("last")
    context, tone = get_runtime().context, get_config()["configurable"].get("tone")
    return {"log": [f"last for {context and context.name}, {tone}, {len(state.get('text', ''))}"]}


def fan():
    builder = chain(first=node("first"), quick=node("quick"), last=last)
    return builder.add_node("slow", node("slow")).add_edge("first", "slow").add_edge("slow", "last")


async def confirm(state):
    answer = interrupt("confirm")
    return {"log": [f"{await begin('slow')} after {answer}"]}


async def count(state):
    number = len(state["log"])
    await begin(f"slow {number}" if number == 6 else str(number))
    return {"log": [number]}


async def fail(state):
    raise KeyError(await begin("fail"))


async def scratch(state):
    return {"log": [await begin("scratch")], "text": LARGE}


async def summary(state):
    return {"text": "+".join(state["notes"])}


async def report(state):
    return {"log": [state["text"]]}


def twice():
    """Calls a subgraph that remembers, in two supersteps. The first also has a slow node."""
    inner = chain(Inner, note=node("note", "notes"), summary=summary).compile(checkpointer=True)
    builder = beside(chain(inner=inner, report=report), slow=node("slow"))
    return builder.add_conditional_edges("report", lambda s: "inner" if len(s["log"]) < 4 else END)


def nested(**nodes):
    return chain(inner=chain(Inner, **nodes, summary=summary).compile(), report=report)


_called = chain(Inner, early=node("early", "notes"), slow=node("slow", "notes")).compile()


async def call_a_graph(state):
    return {"log": (await _called.ainvoke({"notes": ["called"]}))["notes"]}


@task
async def step(name):
    return await begin(name)


@entrypoint()
async def steps(given):
    return [given, await step("early"), await step("slow"), await step("late")]


def graphs():
    asks = {"one": question("one", "notes"), "slow": node("slow", "notes")}
    stops = chain(Inner, early=node("early", "notes"), guarded=node("guarded", "notes"))
    return {
        "fan": fan(),
        "line": chain(first=node("first"), second=node("second")),
        "confirm": chain(confirm=confirm, again=question("again")),
        "asks_twice": nested(**asks, two=question("two", "notes")),
        "asks_beside": beside(chain(ask=question("ask")), slow=node("slow")),
        "stops_beside": beside(
            chain(inner=stops.compile(interrupt_before=["guarded"])), slow=node("slow")
        ),
        "count": chain(count=count).add_edge("count", "count"),
        "fail": chain(fail=fail),
        "untracked": chain(Unstored, scratch=scratch, slow=node("slow"), last=last),
        "twice": twice(),
        "calls": chain(call=call_a_graph),
        "steps": steps,
    }


@activity.defn
async def greet() -> str:
    return "hello"


@workflow.defn(sandboxed=False)
class Own:
    """Does some things, and then waits for a signal."""

    has_signal = False

    @workflow.signal
    def go_on(self) -> None:
        self.has_signal = True

    @workflow.run
    async def run(self, things: list[str]) -> list[str]:
        config = thread(workflow.info().workflow_id)
        if "activity" in things:
            await workflow.execute_activity(greet, start_to_close_timeout=timedelta(minutes=1))
        if "saver" in things:
            await stepstore.WorkflowSaver().aget_tuple(config)
        if "read" in things:
            await stepstore.graph("line").aget_state(config)
        if "graph" in things:
            with suppress(Exception):  # The workflow must not be able to swallow the way out.
                await stepstore.graph("line").ainvoke({"log": []}, config)
        if "continue" in things:
            workflow.continue_as_new([])
        await workflow.wait_condition(lambda: self.has_signal)
        return things


def worker(store, client, task_queue=QUEUE, **options):
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[Own],
        activities=[greet],
        plugins=[store.graphs(graphs(), **options)],
    )
