"""What one step costs Postgres."""

import asyncio

from benchmarks.lab import Arena, Lab
from benchmarks.report import number, table

_SHAPES = {
    "plugin": ("stepstore", {}),
    "plugin, S3 bodies": ("stepstore-s3", {"store_options": {"s3_threshold": 8192}}),
    "plugin and WorkflowSaver": ("stepstore", {"thread": "sizing"}),
    "store.graphs": ("stepstore-graphs", {}),
    "checkpointer alone": ("stepstore", {"job": "plain"}),
}


async def sizing(lab: Lab) -> None:
    """rows, bytes, WAL and Postgres CPU for each step"""
    rows = []
    for workload, steps in lab.workloads.items():
        for shape, (contender, settings) in _SHAPES.items():
            async with lab.arena(contender) as arena:
                before = await _counters(arena)
                await arena.run(workload=workload, steps=steps, **settings)
                after = await _counters(arena)
            costs = [(new - old) / steps for old, new in zip(before, after, strict=True)]
            rows.append([workload, shape, *map(number, costs)])
    head = ["Rows", "Postgres bytes", "S3 bytes", "WAL bytes", "Postgres CPU, ms"]
    table("The cost of one step", ["Workload", "Set-up", *head], rows)


async def _counters(arena: Arena) -> list[float]:
    await asyncio.sleep(0.3)  # A backend's CPU time shows only once the postmaster has reaped it.
    cpu = arena.lab.servers.postgres_cpu_seconds()
    tables = await arena.sql("SELECT relid::regclass::text FROM pg_stat_user_tables")
    counts = " + ".join(f"(SELECT count(*) FROM {name})" for (name,) in tables)
    ((rows, wal),) = await arena.sql(
        f"SELECT {counts}, (pg_current_wal_insert_lsn() - '0/0')::bigint"
    )
    in_s3 = sum(item["Size"] for page in arena.objects() for item in page)
    return [rows, await arena.stored() - in_s3, in_s3, wal, cpu * 1000]
