"""Many agents at once on one worker."""

import asyncio
from statistics import median

import asyncpg

from benchmarks.lab import Arena, Lab
from benchmarks.report import MB, at_least, at_most, figure, middle, ratios, targets
from benchmarks.suites.core import PEERS

_STEPS = 20
_POOL_SIZE = 10
_WAVES = 8


async def crowd(lab: Lab) -> None:
    """100 concurrent chat agents on one worker: steps a second, and connections"""
    agents = lab.scaled(100)
    results: dict[str, list[dict]] = {name: [] for name in ("list", "stepstore", *PEERS)}
    for _ in range(lab.rounds):
        for name, found in results.items():
            async with lab.arena(name) as arena:
                found.append(await _run(arena, agents))
    ours = results["stepstore"]
    rows = [
        figure(name, agents * _STEPS / middle(found, "seconds"), "steps/s")
        for name, found in results.items()
    ]
    for name, least in {"list": 0.8, **dict.fromkeys(PEERS, 1)}.items():
        rows.append(at_least(f"Rate over {name}", median(ratios(results[name], ours)), least))
    rows.append(at_most("Connections", max(run["connections"] for run in ours), _POOL_SIZE))
    targets(f"{agents} concurrent agents of {_STEPS} steps", rows)


async def _run(arena: Arena, agents: int) -> dict:
    counts = [0]
    connection = await asyncpg.connect(arena.lab.servers.stack.database_url)

    async def count() -> None:
        query = "SELECT count(*) FROM pg_stat_activity WHERE datname = $1 AND client_port > 0"
        while True:
            counts.append(await connection.fetchval(query, arena.name))
            await asyncio.sleep(0.25)

    counter = asyncio.create_task(count())
    try:
        result = await arena.run(
            scenario="crowd",
            workload="chat",
            steps=_STEPS,
            agents=agents,
            store_options={"pool_size": _POOL_SIZE},
        )
    finally:
        counter.cancel()
        connection.terminate()
    return result | {"connections": max(counts)}


async def memory(lab: Lab) -> None:
    """whether a worker's memory levels off over waves of 100 agents"""
    result = await lab.measure(
        "stepstore",
        scenario="crowd",
        workload="chat",
        steps=_STEPS,
        agents=lab.scaled(100),
        waves=_WAVES,
    )
    sizes = result["memory"]
    rows = [figure(f"After wave {n}", size / MB, "MB") for n, size in enumerate(sizes, 1)]
    rows.append(at_most("Last wave over the one two before", sizes[-1] / sizes[-3], 1.05))
    targets("A worker's memory", rows)
