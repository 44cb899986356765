"""A job reads its settings as a line of JSON, says that it is ready, and prints its figures."""

import asyncio
import gc
import json
import os
import resource
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path


def serve(job: Callable[..., Awaitable[dict] | dict]) -> None:
    figures = job(**json.loads(sys.stdin.readline()))
    if asyncio.iscoroutine(figures):
        figures = asyncio.run(figures)
    print(json.dumps({"peak_memory": peak_memory()} | figures), flush=True)
    # A workflow that was left open would fill the screen with errors as Python shuts down.
    os._exit(0)


def ready() -> None:
    gc.collect()  # Or the one that the imports have made due would fall in some timings only.
    print("ready", flush=True)


async def told_to_stop() -> None:
    await asyncio.to_thread(sys.stdin.read)


def peak_memory() -> int:
    # On Linux, `ru_maxrss` starts from the parent's peak. On macOS it counts bytes.
    return _status("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory() -> int:
    return _status("VmRSS") or peak_memory()


def _status(field: str) -> int | None:
    path = Path("/proc/self/status")
    if not path.exists():
        return None
    return int(path.read_text().partition(f"{field}:")[2].split()[0]) * 1024
