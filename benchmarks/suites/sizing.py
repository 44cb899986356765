"""What one step costs Postgres."""

import asyncio
from itertools import pairwise

from benchmarks.lab import Arena, Lab
from benchmarks.report import MB, number, table

_SHAPES = {
    "plugin": ("stepstore", {}),
    "plugin, S3 bodies": ("stepstore-s3", {"store_options": {"s3_threshold": 8192}}),
    "plugin and WorkflowSaver": ("stepstore", {"thread": "sizing"}),
    "checkpointer alone": ("stepstore", {"job": "plain"}),
}
_SIZES = """
WITH size AS (
    SELECT sum(pg_total_relation_size(relid)) AS total, sum(pg_indexes_size(relid)) AS indexes,
        sum(pg_relation_size(relid, 'fsm')) AS maps,
        (SELECT coalesce(sum(octet_length(body)), 0) FROM stepstore._blob) AS bodies,
        (SELECT coalesce(sum(pg_column_size(delta)), 0) FROM stepstore._attempt) AS copies
    FROM pg_stat_user_tables
)
SELECT part.* FROM size, LATERAL (VALUES
    ('Bodies', bodies::bigint), ('The jsonb copies of deltas', copies),
    ('The rest of the rows, and unused space', (total - indexes - maps - bodies - copies)::bigint),
    ('Indexes', indexes::bigint), ('Free space maps', maps::bigint), ('In all', total::bigint)
) part
"""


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
    table("The cost of one step", ["Workload", "DiffChain", *head], rows)


async def pages(lab: Lab) -> None:
    """where chat's stored bytes are, and what the same chat adds to a store that is in use"""
    work = {"workload": "chat", "steps": lab.workloads["chat"]}
    async with lab.arena("stepstore") as arena:
        sizes = [dict(await arena.sql(_SIZES))]
        for _ in range(2):
            await arena.run(**work)
            sizes.append(dict(await arena.sql(_SIZES)))
    table(
        "What each of two chats adds, MB",
        ["Part", "First", "Second"],
        (
            [name, *(number((new[name] - old[name]) / MB) for old, new in pairwise(sizes))]
            for name in sizes[0]
        ),
    )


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
