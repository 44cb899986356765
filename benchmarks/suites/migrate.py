"""Upgrading a store that release 0.1 has filled."""

import time

from benchmarks import fill
from benchmarks.lab import Lab
from benchmarks.report import MB, at_least, figure, targets
from stepstore import Stepstore, migrations
from tests.released.samples import read_sample, run_psql

_STEPS = "SELECT count(*) FROM stepstore.steps"
_TABLES = "_scope", "_blob", "_run", "_attempt", "_checkpoint"


async def migrate(lab: Lab) -> None:
    """`stepstore migrate` from revision 0001, with a million steps and their checkpoints"""
    steps = lab.scaled(1_000_000)
    async with lab.arena("empty") as arena:
        run_psql(arena.url, read_sample("upgrade-0.1")["dump"])
        await fill.copy_session(arena, range(1, steps // fill.STEPS), "plain", tables=_TABLES)
        before, size = (await arena.sql(_STEPS))[0][0], await arena.stored()
        await lab.sql("CHECKPOINT")  # Or flushing the fill would be measured.
        began = time.perf_counter()
        await Stepstore(arena.url).migrate()
        seconds = time.perf_counter() - began
        after, growth = (await arena.sql(_STEPS))[0][0], await arena.stored() - size
    targets(
        f"Migrating {before:,} steps from revision 0001 to {migrations.REVISIONS[-1]}",
        [
            figure("Time, for which the tables are locked", seconds, "s"),
            figure("Stored before", size / MB, "MB"),
            figure("Growth", growth / MB, "MB"),
            at_least("Steps afterwards", after, before),
        ],
    )
