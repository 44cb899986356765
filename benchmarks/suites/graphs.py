"""What only `store.graphs` does: live tokens, and states and crowds beyond Temporal's plugin."""

import asyncio
import operator
import time
from contextlib import suppress
from typing import Annotated

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from temporalio.client import Client
from temporalio.worker import Worker

from benchmarks.lab import Lab
from benchmarks.report import MB, at_least, at_most, figure, number, table, targets
from stepstore import Stepstore


async def tokens(lab: Lab) -> None:
    """the delay of a reply's 200 tokens, from a worker to a reader in another process"""
    async with lab.arena("stepstore") as arena, arena.beside("tokens", reads=False):
        found = await arena.run("tokens", reads=True)
    targets(
        "A streamed reply",
        [
            figure("Delay, median", 1000 * found["median"], "ms"),
            at_most("Delay, 99th percentile", 1000 * found["p99"], 100, "ms"),
            at_most("History events", found["events"], 39),
        ],
    )


async def heavy(lab: Lab) -> None:
    """20 MB of small messages, and 100 agents at once with 1 MB each"""
    work = {"workload": "notes", "shape": "objects", "scenario": "loaded"}
    large = await lab.measure("stepstore-graphs", steps=5, size=lab.scaled(20) * MB, **work)
    crowd = work | {"steps": 8, "size": MB, "agents": lab.scaled(100)}
    ours = await lab.measure("stepstore-graphs", waves=3, **crowd)
    # The peer's rate is at most this, since it may never finish.
    steps, patience = 2, 120
    theirs = {"rate": crowd["agents"] * steps / patience}
    async with lab.arena("s3-driver") as arena:
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(None) as limit,
                arena.beside(**crowd | {"steps": steps}) as ran,
            ):
                limit.reschedule(asyncio.get_running_loop().time() + patience)
            theirs = ran
    targets(
        "Large states",
        [
            figure("20 MB: a step", 1 / large["rate"], "s"),
            at_most("20 MB: workflow tasks that failed", large["failed_tasks"], 0),
            figure("100 agents: steps a second", ours["rate"]),
            at_most("100 agents: workflow tasks that failed", ours["failed_tasks"], 0),
            figure(
                f"S3 driver: steps a second{'' if 'memory' in theirs else ', at most'}",
                theirs["rate"],
            ),
            at_least("100 agents: over the S3 driver", ours["rate"] / theirs["rate"], 2),
            *(
                figure(f"Memory, wave {n}", each / MB, "MB")
                for n, each in enumerate(ours["memory"], 1)
            ),
        ],
    )


async def long_run(lab: Lab) -> None:
    """20,000 steps through store.remote, stopped once by the recursion limit"""
    steps = lab.scaled(20_000)
    limit, thread = steps - 10, {"configurable": {"thread_id": "long"}}

    async def count(state: int) -> int:
        return state + 1

    async def again(state: int) -> str:
        return "count" if state < steps else END

    graph = StateGraph(int).add_node(count).add_edge(START, "count")
    graph.add_conditional_edges("count", again)
    async with lab.arena("stepstore") as arena, Stepstore(arena.url) as store:
        client = await Client.connect(lab.servers.stack.temporal_address, plugins=[store.plugin()])
        async with Worker(client, task_queue=arena.name, plugins=[store.graphs({"count": graph})]):
            app, began = store.remote("count", client, task_queue=arena.name), time.perf_counter()
            with suppress(GraphRecursionError):
                await app.ainvoke(0, thread | {"recursion_limit": limit})
            stopped = (await app.aget_state(thread)).values
            finished = await app.ainvoke(None, thread)
            seconds = time.perf_counter() - began
        session = await store.history.session("long")
    if (stopped, finished, session.steps) != (limit, steps, steps):
        raise RuntimeError(
            f"It stopped at {stopped}, ended at {finished}, in {session.steps} steps."
        )
    targets(f"{steps:,} steps", [figure("Time", seconds, "s"), figure("Runs", session.runs)])


async def fan_out(lab: Lab) -> None:
    """2,000 and 10,000 Sends through store.remote, beside plain LangGraph"""

    async def work(index: int) -> list[int]:
        return [index]

    graph = StateGraph(Annotated[list, operator.add]).add_node(work)
    graph.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(state[0])])

    async def cost(app, sends: int) -> list[str]:
        began, used = time.perf_counter(), time.process_time()
        if await app.ainvoke([sends], {"thread_id": f"{id(app)}-{sends}"}) != [
            sends,
            *range(sends),
        ]:
            raise RuntimeError("The run returned the wrong state.")
        return [number(time.perf_counter() - began), number(time.process_time() - used)]

    sizes = lab.scaled(2000), lab.scaled(10_000)
    plain = graph.compile(checkpointer=InMemorySaver())
    rows = [["Plain LangGraph", n, *await cost(plain, n)] for n in sizes]
    for per in ("node", "run"):
        async with lab.arena("stepstore") as arena, Stepstore(arena.url) as store:
            address = lab.servers.stack.temporal_address
            client = await Client.connect(address, plugins=[store.plugin()])
            graphs = store.graphs({"wide": graph}, activity_per=per)
            async with Worker(client, task_queue=arena.name, plugins=[graphs]):
                app = store.remote("wide", client, task_queue=arena.name)
                rows += [[f"An activity per {per}", n, *await cost(app, n)] for n in sizes]
    table("A fan-out", ["Way", "Sends", "Seconds", "CPU seconds of the worker"], rows)
