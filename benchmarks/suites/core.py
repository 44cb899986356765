"""Offload and step history under Temporal."""

from contextlib import AsyncExitStack
from statistics import median

from temporalio.client import Client

from benchmarks.lab import Lab
from benchmarks.report import MB, at_most, figure, middle, number, ratios, table, targets

PEERS = ("s3-driver", "stepledger")
OURS = ("stepstore", "stepstore-s3")
_STORED_MB = {"chat": 1.08, "research": 3.7}
_STORED_MB_ACROSS_WORKERS = {"chat": 2.2, "research": 7}
_TIME = {"chat": 1.2, "research": 1.15}


async def peers(lab: Lab) -> None:
    """chat and research beside the peers: stored bytes, time and peak memory"""
    for workload, steps in lab.workloads.items():
        work = {"workload": workload, "steps": steps}
        results = await lab.compare(
            {name: {"contender": name, **work} for name in ("list", *OURS, *PEERS)}
        )
        times = {name: ratios(found, results["list"]) for name, found in results.items()}
        results["postgres-saver"] = [await lab.measure("postgres-saver", "plain", **work)]
        table(
            f"{workload}, {steps} steps",
            ["Contender", "Stored", "Seconds", "Time over list (range)", "Peak memory"],
            (_row(name, found, times.get(name)) for name, found in results.items()),
        )
        rows = []
        for name in OURS:
            ours = results[name]
            stored = middle(ours, "stored") / MB
            rows.append(at_most(f"{name}: stored", stored, _STORED_MB[workload], "MB"))
            rows.append(at_most(f"{name}: time over list", median(times[name]), _TIME[workload]))
            for peer in PEERS:
                ratio = median(ratios(ours, results[peer]))
                rows.append(at_most(f"{name}: time over {peer}", ratio, 1))
            if workload == "research":
                more = middle(ours, "peak_memory") - middle(results["s3-driver"], "peak_memory")
                rows.append(at_most(f"{name}: memory above s3-driver", more / MB, 150, "MB"))
        targets(f"{workload}: targets", rows)


def _row(name: str, results: list[dict], times: list[float] | None) -> list[str]:
    return [
        name,
        number(middle(results, "stored") / MB, "MB") if name != "list" else "",
        number(middle(results, "seconds")),
        f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})" if times else "no Temporal",
        number(middle(results, "peak_memory") / MB, "MB"),
    ]


async def workers(lab: Lab) -> None:
    """stored bytes with two workers, and with a restart in mid-run"""
    rows = []
    for workload, steps in lab.workloads.items():
        work, limit = {"workload": workload, "steps": steps}, _STORED_MB_ACROSS_WORKERS[workload]
        async with lab.arena("stepstore") as arena:
            async with arena.beside(scenario="serve", **work) as second:
                await arena.run(**work)
            name = f"{workload}, two workers (the second ran {second['nodes_run']} of {steps})"
            rows.append(at_most(name, await arena.stored() / MB, limit, "MB"))
        async with lab.arena("stepstore") as arena:
            first = await arena.run(scenario="first_half", **work)
            await arena.run(scenario="second_half", **work)
            name = f"{workload}, restart after step {first['nodes_run']}"
            rows.append(at_most(name, await arena.stored() / MB, limit, "MB"))
    targets("Stored bytes across workers", rows)


async def codec(lab: Lab) -> None:
    """stored bytes under an AES-GCM payload codec"""
    result = await lab.measure("stepstore-aes", workload="research", steps=lab.scaled(20))
    row = at_most("2 MB of source text over 20 steps, stored", result["stored"] / MB, 1.5, "MB")
    targets("AES-GCM codec", [row])


async def replay(lab: Lab) -> None:
    """replay of the research run on a cold worker, against the S3 driver"""
    work = {"workload": "research", "steps": lab.workloads["research"]}
    results: dict[str, list[dict]] = {"stepstore": [], "s3-driver": []}
    client = await Client.connect(lab.servers.stack.temporal_address)
    async with AsyncExitStack() as cleanup:
        arenas = [await cleanup.enter_async_context(lab.arena(name)) for name in results]
        for arena in arenas:
            await arena.run(scenario="leave_open", **work)
            cleanup.push_async_callback(client.get_workflow_handle(arena.name).terminate)
        for _ in range(lab.rounds):
            for arena in arenas:
                results[arena.contender].append(await arena.run(scenario="replay", **work))
    targets(
        "Replay of research on a cold worker",
        [
            *(figure(name, middle(found, "seconds"), "s") for name, found in results.items()),
            at_most("Time over s3-driver", median(ratios(*results.values())), 1),
            at_most("Workflow tasks timed out", results["stepstore"][-1]["timeouts"], 0),
        ],
    )
