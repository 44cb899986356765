"""What only `store.graphs` does: live tokens, and states and crowds beyond Temporal's plugin."""

from benchmarks.lab import Lab
from benchmarks.report import MB, at_least, at_most, figure, targets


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
    theirs = await lab.measure("s3-driver", **crowd)
    targets(
        "Large states",
        [
            figure("20 MB: a step", 1 / large["rate"], "s"),
            at_most("20 MB: workflow tasks that failed", large["failed_tasks"], 0),
            figure("100 agents: steps a second", ours["rate"]),
            at_least("100 agents: over the S3 driver", ours["rate"] / theirs["rate"], 2),
            *(
                figure(f"Memory, wave {n}", each / MB, "MB")
                for n, each in enumerate(ours["memory"], 1)
            ),
        ],
    )
