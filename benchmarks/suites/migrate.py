"""Upgrading a store that release 0.1 has filled."""

import time

from benchmarks import fill
from benchmarks.lab import Lab
from benchmarks.report import MB, at_least, figure, targets
from stepstore import migrations
from stepstore.database import Database
from stepstore.usage import repricing
from tests.released.samples import read_sample, run_psql

_STEPS = "SELECT count(*) FROM stepstore.steps"
_RENAME_MODEL = """
UPDATE stepstore._attempt SET usage = jsonb_set(usage, '{0,model}', '"gpt-4o"')
"""
_TABLES = "_scope", "_blob", "_run", "_attempt", "_checkpoint"


async def _revise(url: str) -> float:
    """Do what `store.migrate` does, and return the time between its two parts."""
    database = Database(url, "stepstore", pool_size=1)
    try:
        await migrations.migrate(database)
        revised = time.perf_counter()
        await repricing.fill_in(database)
    finally:
        await database.close()
    return revised


async def migrate(lab: Lab) -> None:
    """`stepstore migrate` from revision 0001, with a million steps and their checkpoints"""
    steps = lab.scaled(1_000_000)
    async with lab.arena("empty") as arena:
        run_psql(arena.url, read_sample("upgrade-0.1")["dump"])
        # A model with a list price, since pricing one takes longer than finding that there is none.
        await arena.sql(_RENAME_MODEL)
        await fill.copy_session(arena, range(1, steps // fill.STEPS), "plain", tables=_TABLES)
        before, size = (await arena.sql(_STEPS))[0][0], await arena.stored()
        await lab.sql("CHECKPOINT")  # Or flushing the fill would be measured.
        began = time.perf_counter()
        revised = await _revise(arena.url)
        seconds = time.perf_counter() - began
        after, growth = (await arena.sql(_STEPS))[0][0], await arena.stored() - size
    targets(
        f"Migrating {before:,} steps from revision 0001 to {migrations.REVISIONS[-1]}",
        [
            figure("The revision, for which the tables are locked", revised - began, "s"),
            figure("In all, with pricing a model call for each step", seconds, "s"),
            figure("Stored before", size / MB, "MB"),
            figure("Growth", growth / MB, "MB"),
            at_least("Steps afterwards", after, before),
        ],
    )
