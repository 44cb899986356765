"""Whether cost stays in proportion as a session grows."""

import json
import time
from statistics import median
from unittest.mock import patch
from uuid import UUID

from benchmarks import workloads
from benchmarks.lab import Arena, Lab
from benchmarks.report import MB, at_most, figure, number, table, targets
from stepstore import Stepstore
from stepstore.database import Connection

_STATES_READ = 64
_READS = 5


async def growth(lab: Lab) -> None:
    """chat at 4,000 steps against 400, with continue-as-new, and cold reads of both"""
    results = {}
    for steps in (lab.scaled(400), lab.scaled(4000)):
        async with lab.arena("stepstore") as arena:
            run = await arena.run(
                workload="chat", steps=steps, steps_a_run=lab.scaled(200), metered=True
            )
            stored = await arena.stored()
            content = len(json.dumps(workloads.messages("chat", steps, lab.data)))
            results[steps] = {
                "Content, MB": content / MB,
                "Stored, MB": stored / MB,
                "Stored for each byte of content": stored / content,
                "Payloads, MB": run["payload_bytes"] / MB,
                "Run, s": run["seconds"],
                "Our time, s": run["our_seconds"],
                "Our time for each payload byte, ns": run["our_seconds"]
                / run["payload_bytes"]
                * 1e9,
                **await cold_reads(arena),
            }
    short, long = results.values()
    table(
        "A long chat",
        ["Figure", *(f"{steps:,} steps" for steps in results)],
        ([name, number(short[name]), number(long[name])] for name in short),
    )
    rises = ("Stored for each byte of content", "Our time for each payload byte, ns")
    targets(
        "A long chat: targets",
        [
            *(at_most(f"{name}: long over short", long[name] / short[name], 1.3) for name in rises),
            at_most(
                "Queries of a cold read", long["Cold read, queries"], short["Cold read, queries"]
            ),
            at_most("Cold read of the last state over whole", long["Cold over whole, last"], 3),
            figure(f"The same, worst of the last {_STATES_READ}", long["Cold over whole, worst"]),
        ],
    )


async def cold_reads(arena: Arena) -> dict[str, float]:
    """A chain's length depends on the state's number, so the states before the last count too."""
    states = await arena.sql(
        "SELECT input FROM stepstore._attempt ORDER BY started_at DESC LIMIT $1", _STATES_READ
    )
    async with Stepstore(arena.url) as store:
        database, reader = store._parts.database, store._parts.reader

        async def seconds(blob: UUID) -> float:
            times = []
            for _ in range(_READS):
                database.clear_caches()
                began = time.perf_counter()
                await reader.read(blob)
                times.append(time.perf_counter() - began)
            return median(times)

        pairs = []
        for (state,) in states:
            whole = await store._parts.writer.put(
                "default", f"whole-{state}", await reader.read(state)
            )
            pairs.append((await seconds(state), await seconds(whole)))
        database.clear_caches()
        with patch.object(Connection, "send", autospec=True, side_effect=Connection.send) as fetch:
            await reader.read(states[0][0])
    ratios = [cold / whole for cold, whole in pairs]
    return {
        "Cold read, queries": fetch.call_count,
        "Cold read of the last state, ms": pairs[0][0] * 1000,
        "The same state stored whole, ms": pairs[0][1] * 1000,
        "Cold over whole, last": ratios[0],
        "Cold over whole, median": median(ratios),
        "Cold over whole, worst": max(ratios),
    }
