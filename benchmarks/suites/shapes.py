"""Stored bytes of states that do not simply grow at their end, or that outgrow the cache."""

from benchmarks.lab import Lab
from benchmarks.report import MB, at_most, figure, number, table, targets

_WAYS = {
    "plain": {"contender": "stepstore", "job": "plain"},
    "plugin": {"contender": "stepstore"},
    "store.graphs": {"contender": "stepstore-graphs"},
}
# Each shape, with the appending graph that it is held against, and by what factor.
_SHAPES = {
    "dicts": None,
    "objects": None,
    "whole-list": ("dicts", 2),
    "files": ("dicts", 2),
    "supervisor": ("objects", 4),
}
_ROOMY = 800 * 1024 * 1024


async def shapes(lab: Lab) -> None:
    """stored bytes of whole lists, files and subgraphs, at 150 and 300 steps"""
    half, rows, checks = lab.scaled(150), [], []
    for way, settings in _WAYS.items():
        stored = {}
        for shape, yardstick in _SHAPES.items():
            if (way, shape) == ("plugin", "supervisor"):
                continue  # Temporal's plugin refuses a subgraph as a node.
            work = settings | {"workload": "chat", "shape": shape}
            few, many = [(await lab.measure(steps=n, **work))["stored"] for n in (half, 2 * half)]
            stored[shape] = many
            rows.append([way, shape, *map(number, (few / MB, many / MB))])
            checks.append(at_most(f"{way}, {shape}: twice the steps", many / few, 2.3))
            if yardstick:
                name, factor = yardstick
                checks.append(at_most(f"{way}, {shape}: over {name}", many / stored[name], factor))
    table("Stored, MB", ["Way", "Shape", f"{half} steps", f"{2 * half} steps"], rows)
    targets("Shapes", checks)


async def cache(lab: Lab) -> None:
    """stored bytes of a 70 MB state, and of 80 live sessions, against a cache that holds them"""
    rows = []
    for name, work in {
        "A 70 MB state": {"sessions": 1, "size": lab.scaled(70) * MB, "steps": 4},
        "80 sessions of 1 MB": {"sessions": lab.scaled(80), "size": MB, "steps": 6},
    }.items():
        usual = await lab.measure("stepstore", "crowding", **work)
        warm = await lab.measure("stepstore", "crowding", cache_size=_ROOMY, **work)
        rows.append(figure(f"{name}: a step", usual["step_bytes"] / 1000, "kB"))
        rows.append(
            at_most(f"{name}: over a warm cache", usual["step_bytes"] / warm["step_bytes"], 2)
        )
    targets("Beyond the cache", rows)
