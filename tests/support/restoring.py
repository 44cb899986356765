"""Backups of a Temporal dev server."""

import asyncio
import os
import shutil


def back_up_temporal(stack):
    """Copy the running server's files as of one moment, as a snapshot of its disk would.

    SQLite's own backup takes a lock. If that fails one of the server's commits, the server answers
    "shard status unknown" until it is restarted.
    """
    server, backup = stack.temporal.find(), stack.home / "temporal.backup"
    shutil.rmtree(backup, ignore_errors=True)
    server.suspend()
    try:
        os.waitid(os.P_PID, server.pid, os.WSTOPPED)
        shutil.copytree(stack.home / "temporal", backup)
    finally:
        server.resume()


async def restore_temporal(stack):
    stack.temporal.find().kill()
    await asyncio.to_thread(stack.temporal.stop)
    shutil.rmtree(stack.home / "temporal")
    shutil.copytree(stack.home / "temporal.backup", stack.home / "temporal")
    await asyncio.to_thread(stack.start_temporal)
