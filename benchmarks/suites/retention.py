"""gc as the store grows."""

from benchmarks import fill
from benchmarks.lab import Arena, Lab
from benchmarks.report import MB, at_most, figure, middle, number, table, targets
from tests.support.servers import create_namespace

_BLOBS_FOR_EACH_HISTORY = 1000


async def gc(lab: Lab) -> None:
    """sweeps of 10,000 and 100,000 blobs, and how long they hold up a running agent"""
    few, many = lab.scaled(10_000), lab.scaled(100_000)
    sweeps = {}
    for blobs in (few, many):
        namespace = await create_namespace(lab.servers.stack.temporal_address)
        async with lab.arena("stepstore") as filled:
            await _fill(filled, namespace, blobs)
            rounds = [await _two_sweeps(filled, namespace) for _ in range(lab.rounds)]
            sweeps[blobs] = [
                {key: middle(same, key) for key in same[0]} for same in zip(*rounds, strict=True)
            ]
            if blobs == many:
                agent = await _beside_an_agent(filled, namespace)
    table(
        "gc: the first sweep marks, and the second deletes",
        ["Blobs", "Sweep", "Seconds", "Peak memory, MB", "Histories read", "Blobs deleted"],
        (
            map(
                number,
                (blobs, nth, r["seconds"], r["peak_memory"] / MB, r["histories"], r["deleted"]),
            )
            for blobs, found in sweeps.items()
            for nth, r in enumerate(found, 1)
        ),
    )
    rows = [
        at_most(f"Sweep {nth}: time, large over small", large["seconds"] / small["seconds"], 12)
        for nth, (small, large) in enumerate(zip(sweeps[few], sweeps[many], strict=True), 1)
    ]
    rows += [
        at_most("Peak memory", max(r["peak_memory"] for r in sweeps[many]) / MB, 300, "MB"),
        at_most("Histories read by the second sweep", sweeps[many][1]["histories"], 0),
        at_most("Longest wait between an agent's steps", agent["longest_gap"], 1, "s"),
        figure("Steps that the agent ran meanwhile", agent["nodes_run"]),
    ]
    targets("gc: targets", rows)


async def _two_sweeps(filled: Arena, namespace: str) -> list[dict]:
    async with filled.lab.arena("stepstore", copy_of=filled) as arena:
        return [await arena.run("sweep", namespace=namespace) for _ in range(2)]


async def _fill(arena: Arena, namespace: str, blobs: int) -> None:
    """Steps pin half of the blobs, and nothing needs the other half."""
    await fill.record_original(arena, namespace)
    each = (await arena.sql("SELECT count(*) FROM stepstore._blob"))[0][0]
    runs = max(blobs // _BLOBS_FOR_EACH_HISTORY - 1, 1)
    await arena.run(
        scenario="crowd", workload="research", steps=1, agents=1, waves=runs, namespace=namespace
    )
    real = (await arena.sql("SELECT count(*) FROM stepstore._blob"))[0][0]
    half = (blobs - real) // each // 2
    await fill.copy_session(arena, range(1, half + 1), namespace)
    await fill.copy_session(arena, range(half + 1, 2 * half + 1), namespace, tables=fill.ONLY_BLOBS)


async def _beside_an_agent(arena: Arena, namespace: str) -> dict:
    work = {"workload": "notes", "steps": fill.STEPS, "namespace": namespace}
    async with arena.beside(scenario="repeat", **work) as agent:
        for _ in range(2):
            await arena.run("sweep", namespace=namespace)
    return agent
