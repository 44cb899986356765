"""Agents as people write them, with message objects, under each way of running."""

from contextlib import AsyncExitStack
from statistics import median

from temporalio.client import Client

from benchmarks.lab import Lab
from benchmarks.report import MB, at_most, figure, middle, number, ratios, table, targets

WAYS = {
    "floor": {"contender": "floor", "scenario": "floor"},
    "S3 driver": {"contender": "s3-driver"},
    "plugin": {"contender": "stepstore"},
    "plugin with WorkflowSaver": {"contender": "stepstore", "saver": True},
    "store.graphs": {"contender": "stepstore-graphs"},
    "store.graphs, an activity per run": {"contender": "stepstore-graphs", "activity_per": "run"},
}
_SHAPES = {"chat": "objects", "research": "dicts"}
_BY_RUN = "store.graphs, an activity per run"
_TIME = {
    "chat": {
        ("plugin", "S3 driver"): 0.85,
        ("plugin with WorkflowSaver", "S3 driver"): 1,
        ("store.graphs", "S3 driver"): 0.5,
        ("store.graphs", "floor"): 1.5,
        (_BY_RUN, "S3 driver"): 0.1,
    },
    "research": {
        ("store.graphs", "S3 driver"): 0.5,
        ("store.graphs", "floor"): 2.5,
        (_BY_RUN, "S3 driver"): 0.2,
    },
}
_LATENCY = 0.005


async def ways(lab: Lab) -> None:
    """chat as objects and research, under each way of running, beside the S3 driver and the floor"""
    for workload, steps in lab.workloads.items():
        work = {"workload": workload, "steps": steps, "shape": _SHAPES[workload]}
        results = await lab.compare({name: way | work for name, way in WAYS.items()})
        over = {
            base: {name: median(ratios(found, results[base])) for name, found in results.items()}
            for base in ("S3 driver", "floor")
        }
        table(
            f"{workload} as {work['shape']}, {steps} steps",
            ["Way", "Stored, MB", "Seconds", "Over the S3 driver", "Over the floor"],
            (
                [
                    name,
                    *map(number, (middle(found, "stored") / MB, middle(found, "seconds"))),
                    *(number(each[name]) for each in over.values()),
                ]
                for name, found in results.items()
            ),
        )
        targets(
            f"{workload}: time",
            [
                at_most(f"{name}, over the {base}", over[base][name], limit)
                for (name, base), limit in _TIME[workload].items()
            ],
        )


async def long_replay(lab: Lab) -> None:
    """a cold worker's replay of 1,000 steps, with 5 ms to Postgres"""
    # Inline payloads keep a history within Temporal's limit only if the messages are tiny.
    work = {"workload": "words", "steps": lab.scaled(1000)}
    names = ("inline", "s3-driver", "stepstore", "stepstore-graphs")
    client = await Client.connect(lab.servers.stack.temporal_address)
    results: dict[str, list[dict]] = {name: [] for name in names}
    async with AsyncExitStack() as cleanup:
        arenas = [await cleanup.enter_async_context(lab.arena(name)) for name in names]
        for arena in arenas:
            # The peers' replays outlast the usual 10 seconds of a workflow task.
            seconds = 10 if arena.contender.startswith("stepstore") else 120
            await arena.run(scenario="leave_open", task_seconds=seconds, **work)
            cleanup.push_async_callback(client.get_workflow_handle(arena.name).terminate)
        count = "SELECT count(*) FROM stepstore._blob"
        before = [(await arena.sql(count))[0][0] for arena in arenas[2:]]
        for _ in range(lab.rounds):
            for arena in arenas:
                found = await arena.run(scenario="replay", latency=_LATENCY, **work)
                results[arena.contender].append(found)
        after = [(await arena.sql(count))[0][0] for arena in arenas[2:]]
    inline, s3, plugin, compiled = results.values()
    targets(
        f"Replay of {work['steps']:,} steps",
        [
            *(figure(name, middle(found, "seconds"), "s") for name, found in results.items()),
            at_most("Plugin over inline", median(ratios(plugin, inline)), 1.2),
            at_most("store.graphs over the S3 driver", median(ratios(compiled, s3)), 0.25),
            at_most("Blobs written", sum(after) - sum(before), 0),
            at_most("Tasks timed out", plugin[-1]["timeouts"] + compiled[-1]["timeouts"], 0),
        ],
    )
