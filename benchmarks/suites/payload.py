"""The largest payloads."""

import random

from temporalio.client import Client

from benchmarks.lab import Lab
from benchmarks.report import MB, at_most, figure, middle, targets
from benchmarks.suites.core import OURS
from benchmarks.suites.turn import AGENT
from stepstore import Stepstore


async def payload(lab: Lab) -> None:
    """a 100 MB payload's round trip: memory, and stalls of the event loop"""
    size = lab.scaled(100) * MB
    work = {"job": "payload", "size": size}
    results = await lab.compare(
        {
            f"{name}, {kind}": {"contender": name, "text": text, **work}
            for name in OURS
            for kind, text in (("hex text", True), ("random bytes", False))
        }
    )
    rows = []
    for name, found in results.items():
        rows.append(figure(f"{name}: time", middle(found, "seconds"), "s"))
        rows.append(at_most(f"{name}: memory over size", middle(found, "growth") / size, 5))
        rows.append(at_most(f"{name}: longest stall", middle(found, "stall") * 1000, 100, "ms"))
    results = await lab.compare(
        {
            f"A node's result, {kind}": {"contender": "stepstore", "messages": count, **work}
            for kind, count in (("1,000 messages", 1000), ("one string", 1))
        }
    )
    for name, found in results.items():
        rows.append(at_most(f"{name}: longest stall", middle(found, "stall") * 1000, 100, "ms"))
    targets(f"A {size // MB} MB payload", rows)


async def big_message(lab: Lab) -> None:
    """the worker's memory for a turn whose question is 50 MB"""
    size, rows = lab.scaled(50) * MB, []
    question = {"messages": [("user", random.Random(0).randbytes(size // 2).hex())]}
    for per in ("run", "node"):
        async with lab.arena("stepstore") as arena, Stepstore(arena.url) as store:
            address = lab.servers.stack.temporal_address
            client = await Client.connect(address, plugins=[store.plugin()])
            async with arena.beside("turn_worker", agent=AGENT, per=per) as worker:
                app = store.remote("agent", client, task_queue=arena.name)
                await app.ainvoke(question, {"configurable": {"thread_id": "big"}})
        growth = worker["peak_memory"] - worker["idle_memory"]
        rows.append(at_most(f"By {per}: the worker's growth over the size", growth / size, 8))
    targets(f"A {size // MB} MB message", rows)
