"""The two checkpointers."""

from itertools import product
from statistics import median

from benchmarks.lab import Lab
from benchmarks.report import MB, at_most, figure, middle, ratios, targets


async def plain(lab: Lab) -> None:
    """a graph without Temporal, against AsyncPostgresSaver"""
    for (workload, steps), shape in product(lab.workloads.items(), ("dicts", "delta-channel")):
        work = {"job": "plain", "workload": workload, "steps": steps, "shape": shape}
        results = await lab.compare(
            {name: {"contender": name, **work} for name in ("stepstore", "postgres-saver")}
        )
        ours, theirs = results.values()
        targets(
            f"{workload} on a plain graph, {shape}",
            [
                *_figures(results),
                at_most("Bytes over postgres-saver", median(ratios(ours, theirs, "stored")), 1),
                at_most("Time over postgres-saver", median(ratios(ours, theirs)), 1),
            ],
        )


async def saver(lab: Lab) -> None:
    """the time that WorkflowSaver adds to chat"""
    work = {"contender": "stepstore", "workload": "chat", "steps": lab.workloads["chat"]}
    results = await lab.compare({"with": work | {"thread": "chat"}, "without": work})
    ratio = at_most("Time with over without", median(ratios(*results.values())), 1.4)
    targets("chat with WorkflowSaver", [*_figures(results), ratio])


def _figures(results: dict[str, list[dict]]) -> list[list[str]]:
    rows = []
    for name, found in results.items():
        rows.append(figure(f"{name}: stored", middle(found, "stored") / MB, "MB"))
        rows.append(figure(f"{name}: time", middle(found, "seconds"), "s"))
    return rows


async def turns(lab: Lab) -> None:
    """stored bytes of a chat with one workflow for each turn, 200 turns against 100"""
    half, stored = lab.scaled(100), []
    async with lab.arena("stepstore") as arena:
        for done in (0, half):
            steps = 2 * (done + half)
            await arena.run(scenario="turns", workload="chat", first=2 * done, steps=steps)
            stored.append(await arena.stored())
    targets(
        "One workflow for each turn",
        [
            figure(f"Stored after {half} turns", stored[0] / MB, "MB"),
            figure(f"Stored after {2 * half} turns", stored[1] / MB, "MB"),
            at_most("Ratio", stored[1] / stored[0], 2.3),
        ],
    )
