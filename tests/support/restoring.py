"""Backups of a Temporal dev server."""

import asyncio
import shutil
import sqlite3
from contextlib import closing


def back_up_temporal(stack):
    """Copy the running server's database, as of one moment."""
    live, copy = stack.home / "temporal/temporal.db", stack.home / "temporal.backup"
    with closing(sqlite3.connect(live, timeout=60)) as source, closing(sqlite3.connect(copy)) as to:
        source.backup(to)


async def restore_temporal(stack):
    stack.temporal.find().kill()
    await asyncio.to_thread(stack.temporal.stop)
    for path in (stack.home / "temporal").glob("temporal.db*"):
        path.unlink()
    shutil.copy(stack.home / "temporal.backup", stack.home / "temporal/temporal.db")
    await asyncio.to_thread(stack.start_temporal)
