"""A store that already holds a million steps."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from statistics import median

import httpx

from benchmarks import fill
from benchmarks.lab import Arena, Lab
from benchmarks.report import MB, at_least, at_most, figure, middle, ratios, targets
from stepstore import Stepstore

_PAGES = {"Session list": "/", "Session page": f"/session?id={fill.SESSION}"}
_VIEWS = 15
_STEPS_WRITTEN = 150


@asynccontextmanager
async def _filled(lab: Lab, steps: int) -> AsyncIterator[Arena]:
    async with lab.arena("stepstore") as arena:
        await fill.record_original(arena)
        await fill.copy_session(arena, range(1, steps // fill.STEPS))
        yield arena


async def million(lab: Lab) -> None:
    """a step's write and the viewer's pages, with a million steps stored"""
    steps = lab.scaled(1_000_000)
    async with _filled(lab, steps) as large, _filled(lab, 1000) as small:
        stored = await large.stored()
        await lab.sql("CHECKPOINT")  # Or flushing the fill would be measured.
        work = {"workload": "notes", "steps": _STEPS_WRITTEN, "metered": True}
        rows = await _pages(small, large)
        empty, full = [], []
        for _ in range(lab.rounds):
            empty.append(await lab.measure("stepstore", **work))
            full.append(await large.run(**work))
    for name, found in (("empty", empty), ("full", full)):
        milliseconds = middle(found, "write_seconds") / _STEPS_WRITTEN * 1000
        rows.append(figure(f"A step's write, {name} store", milliseconds, "ms"))
    ratio = median(ratios(full, empty, "write_seconds"))
    rows += [at_most("Write, full over empty", ratio, 1.2), figure("Stored", stored / MB, "MB")]
    targets(f"{steps:,} steps in {steps // fill.STEPS:,} sessions", rows)


async def _pages(small: Arena, large: Arena) -> list[list[str]]:
    rows = []
    for name, path in _PAGES.items():
        few, many = await _view(small, path), await _view(large, path)
        rows.append(figure(f"{name}, 1,000 steps", few * 1000, "ms"))
        rows.append(figure(f"{name}, full store", many * 1000, "ms"))
        rows.append(at_most(f"{name}, full over 1,000", many / few, 3))
    return rows


async def _view(arena: Arena, path: str) -> float:
    from stepstore.web import create_app

    times = []
    async with Stepstore(arena.url) as store:
        transport = httpx.ASGITransport(create_app(store))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as browser:
            for _ in range(_VIEWS):
                began = time.perf_counter()
                (await browser.get(path)).raise_for_status()
                times.append(time.perf_counter() - began)
    return median(times)


async def export(lab: Lab) -> None:
    """the memory of `stepstore export` over a million steps"""
    steps = lab.scaled(1_000_000)
    async with _filled(lab, steps) as arena:
        result = await arena.run("export")
    targets(
        f"Export of {steps:,} steps",
        [
            at_least("Lines", result["lines"], steps),
            figure("Time", result["seconds"], "s"),
            at_most("Peak memory", result["peak_memory"] / MB, 200, "MB"),
        ],
    )
