"""Edges, Commands, Sends, caches and time travel."""

import asyncio
import time
from typing import Literal, TypedDict

from langgraph.cache.memory import InMemoryCache
from langgraph.config import get_stream_writer
from langgraph.graph import END, START, StateGraph
from langgraph.types import CachePolicy, Command, Send, StreamWriter

from tests.graphs.patterns.parts import EMPTY, Log, chain, says, side_by_side
from tests.graphs.probe import count, pattern, runs


@pattern
def routers_that_block_and_that_wait():
    def blocking(state):
        time.sleep(0.01)
        count("blocking")
        return len(state["log"]) > 1

    async def waiting(state):
        await asyncio.to_thread(count, "waiting")
        return ["b", "c"] if state["log"] else "a"

    builder = StateGraph(Log).add_node("a", says("a")).add_node("b", says("b"))
    builder.add_node("c", says("c")).add_conditional_edges(START, waiting)
    builder.add_conditional_edges("a", blocking, {True: END, False: "a"})
    return builder, runs(EMPTY, EMPTY, parallel=True)


@pattern
def polling_with_the_same_input():
    class State(TypedDict):
        ready: bool

    builder = chain(State, poll=lambda state: {"ready": count("poll") == 3})
    builder.add_conditional_edges("poll", lambda state: END if state["ready"] else "poll")
    return builder, runs({"ready": False})


@pattern
def commands():
    def first(state) -> Command[Literal["second"]]:
        return Command(update={"log": ["first"]}, goto="second")

    def second(state):
        return [Command(update={"log": ["x"]}), Command(update=[("log", ["y"])], goto="third")]

    def third(state):
        return Command(goto=[Send("fourth", {"n": 1}), END])

    builder = chain(first=first).add_node(second).add_node(third)
    builder.add_node("fourth", lambda sent: {"log": [sent]})
    return builder, runs(EMPTY, Command(update={"log": ["outside"]}, goto="third"))


@pattern
def map_reduce():
    document = "a long document " * 500
    builder = StateGraph(Log).add_node(
        "work", lambda sent: {"log": [sent["n"] * len(sent["text"])]}
    )
    builder.add_node("reduce", lambda state: {"log": [sum(state["log"])]}).add_edge(
        "work", "reduce"
    )
    builder.add_conditional_edges(
        START, lambda state: [Send("work", {"n": n, "text": document}) for n in range(6)]
    )
    return builder, runs(EMPTY, parallel=True)


@pattern
def branches_that_join():
    builder = side_by_side(a=says("a"), b=says("b")).add_node("b2", says("b2")).add_edge("b", "b2")
    builder.add_node("join", lambda state: {"log": [len(state["log"])]})
    return builder.add_edge(["a", "b2"], "join"), runs(EMPTY, parallel=True)


@pattern
def deferred_node():
    builder = side_by_side(a=says("a"), b=says("b")).add_node("b2", says("b2")).add_edge("b", "b2")
    builder.add_node("last", lambda state: {"log": [len(state["log"])]}, defer=True)
    return builder.add_edge("a", "last").add_edge("b2", "last"), runs(EMPTY, parallel=True)


@pattern
def max_concurrency():
    async def work(sent):
        started = count("started")
        await asyncio.sleep(0.02)
        return {"log": [started - count("ended")]}

    builder = StateGraph(Log).add_node(work)
    builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(3)])
    return builder, runs(EMPTY, config={"max_concurrency": 1})


@pattern
def node_cache():
    class State(TypedDict):
        key: str
        value: int

    policy = CachePolicy(key_func=lambda state: state["key"])
    builder = chain(State, costly=(lambda _: {"value": count("costly")}, {"cache_policy": policy}))

    async def script(probe):
        for key in "aba":
            await probe.run({"key": probe.thread + key})

    return builder.compile(cache=InMemoryCache()), script


@pattern
def custom_stream():
    def sync(state, writer: StreamWriter):
        writer({"done": 0.5})
        writer("nearly")

    async def later(state):
        get_stream_writer()((1, 2))
        return {"log": ["later"]}

    here = {"metadata": {"execute_in": "workflow"}}
    return chain(sync=sync, later=later, here=(later, here)), runs(EMPTY, modes=["custom"])


@pattern
def tasks_checkpoints_and_debug_streams():
    graph = chain(a=says("a"), b=says("b"))
    return graph, runs(EMPTY, modes=["tasks", "checkpoints", "debug"])


@pattern
def each_form_of_stream():
    async def script(probe):
        forms = [{"stream_mode": "values"}, {"stream_mode": ["updates"]}, {"subgraphs": True}]
        for options in [{}, *forms]:
            probe.note(
                "chunks", [c async for c in probe.app.astream(EMPTY, probe.config, **options)]
            )
        await probe.invoke(EMPTY, stream_mode="updates")

    return chain(a=says("a")), script


@pattern
def update_state_runs_routers():
    def route(state):
        time.sleep(0.01)
        return "left" if "go left" in state["log"] else "right"

    builder = chain(a=says("a")).add_node("left", says("left")).add_node("right", says("right"))

    async def script(probe):
        await probe.state()
        await probe.run(EMPTY, interrupt_after=["a"])
        await probe.update({"log": ["go left"]})
        await probe.state()
        await probe.run(None)
        await probe.update({"log": ["x"]}, as_node="nobody")

    return builder.add_conditional_edges("a", route), script


@pattern
def replay_and_fork():
    def step(state):
        return {"log": [count("step")]}

    async def script(probe):
        await probe.run(EMPTY)
        before_b = next(each for each in await probe.history() if each.next == ("b",))
        await probe.run(None, before_b.config)
        fork = await probe.update({"log": ["forked"]}, before_b.config)
        await probe.run(None, fork)
        await probe.state(before_b.config)
        await probe.history(before=before_b.config, limit=1)
        await probe.history(filter={"source": "update"})

    return chain(a=step, b=step), script


@pattern
def each_durability():
    async def script(probe):
        for durability in ("sync", "exit", "async"):
            await probe.run({"log": ["x" * 2000]}, durability=durability)

    return chain(a=says("a"), b=lambda state: {"log": [len(state["log"])]}), script


@pattern
def a_history_of_several_pages():
    builder = chain(a=(says("a"), {"metadata": {"execute_in": "workflow"}}))
    builder.add_conditional_edges("a", lambda state: "a" if len(state["log"]) < 20 else END)

    async def script(probe):
        await probe.invoke(EMPTY)
        await probe.history(limit=17)

    return builder, script
