"""Writes `upgrade-0.2.json.gz`: Postgres and Temporal as a killed worker of release 0.2 left them.

It runs only under that release:

    old=$(mktemp -d) && git archive 4ddb1ff stepstore | tar -x -C "$old"
    PYTHONPATH="$old:." python -P -m tests.released.write_in_flight_sample
"""

import asyncio
import gzip
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch
from uuid import UUID

from langgraph.types import Command

from stepstore import Stepstore, migrations
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.local import LocalStack, programs
from tests.released import in_flight
from tests.released.in_flight import IDLE_QUEUE, LARGE, QUEUE, Caller, Own, held, ran, thread
from tests.released.samples import CONVERTERS
from tests.released.write_upgrade_sample import connect, temporal_database
from tests.support.servers import eventually, isolate_environment

OWN = ("graph", "read", "saver", "activity", "saver graph", "graph continue")

_stalls = {}
"""For a namespace and thread: the node after whose start its next write hangs, and whether that
write is stored first."""
_stalled = set()
_left = []
_write = ThreadWriter.write


async def _stalling_write(self, namespace, changes, *args, **options):
    key = namespace, changes[0].address.thread
    node, is_stored = _stalls.get(key, ("", False))
    stalls = key in _stalled or (key in _stalls and (node is None or (key[1], node) in ran))
    if is_stored or not stalls:
        await _write(self, namespace, changes, *args, **options)
    if stalls:
        _stalled.add(key)
        await asyncio.Event().wait()


class Leaver:
    def __init__(self, store, client):
        self.store, self.client, self.cursors = store, client, {}

    def app(self, name, queue=QUEUE):
        return self.store.remote(name, self.client, task_queue=queue, keep_chunks="36500d")

    async def slow(self, label, call, node="slow"):
        """Leave a call in its slow node."""

        async def has_begun():
            return (label, node) in ran[before:]

        before = len(ran)
        held.add(label)
        _left.append(asyncio.ensure_future(call))
        await eventually(has_begun)

    async def stalled(self, name, call, node, *, is_stored):
        """Leave a call in the middle of a workflow task."""

        async def has_stalled():
            return key in _stalled

        _stalls[key := (self.client.namespace, name)] = node, is_stored
        _left.append(asyncio.ensure_future(call))
        await eventually(has_stalled)

    async def read(self, name, stream):
        async for _ in stream:
            self.cursors.setdefault(name, stream.cursor)

    async def leave(self):
        app, new = self.app, {"log": ["new"]}
        await app("fan").ainvoke({"log": ["earlier"]}, thread("middle"))
        config = thread("middle", tone="warm", run_id=UUID(int=7))
        given = {"log": ["new"], "text": LARGE}
        stream = app("fan").astream(given, config, stream_mode="updates", context=Caller("Ann"))
        await self.slow("middle", self.read("middle", stream))
        await self.slow("no-thread", app("fan").ainvoke(new, {"label": "no-thread"}))
        await self.slow("exit", app("fan").ainvoke(new, thread("exit"), durability="exit"))
        await self.slow("deleted", app("fan").ainvoke(new, thread("deleted")))
        await app("fan").ainvoke({"log": ["earlier"]}, thread("rolled-back"))
        await self.slow("rolled-back", app("fan").ainvoke(new, thread("rolled-back")))
        await self.slow("steps", app("steps").ainvoke("new", thread("steps")))
        for name in ("asks_beside", "stops_beside", "twice", "calls", "untracked"):
            await self.slow(name, app(name).ainvoke(new, thread(name)))

        counting = app("count")
        counting.most_events = 20
        call = counting.ainvoke({"log": []}, thread("count", recursion_limit=9))
        await self.slow("count", call, "slow 6")

        for name in ("resumed", "resumed-by-id", "untaken-resume", "unstored-resume"):
            (asked,) = (await app("confirm").ainvoke(new, thread(name)))["__interrupt__"]
            resume = {asked.id: "yes"} if name == "resumed-by-id" else "yes"
            command = Command(resume=resume, update={"log": ["update"]})
            queue = IDLE_QUEUE if name == "untaken-resume" else QUEUE
            call = app("confirm", queue).ainvoke(command, thread(name))
            if name == "untaken-resume":
                _left.append(asyncio.ensure_future(call))
            elif name == "unstored-resume":
                await self.stalled(name, call, "slow", is_stored=False)
            else:
                await self.slow(name, call)
        await app("asks_twice").ainvoke(new, thread("answered"))
        call = app("asks_twice").ainvoke(Command(resume="yes"), thread("answered"))
        await self.slow("answered", call)

        await app("fan").ainvoke(new, thread("fork"))
        states = [each async for each in app("fan").aget_state_history(thread("fork"))]
        (earlier,) = (each.config for each in states if "slow" in each.next)
        await self.slow("fork", app("fan").ainvoke(None, earlier))

        for name in ("update", "untaken-update"):
            await app("line").ainvoke(new, thread(name))
        await self.read("ended", app("line").astream(new, thread("ended"), stream_mode="updates"))
        with suppress(KeyError):
            await app("fail").ainvoke(new, thread("failed"))
        for things in OWN:
            name = things.replace(" ", "-")
            await self.client.start_workflow(Own.run, things.split(), id=name, task_queue=QUEUE)

        idle, update = app("line", IDLE_QUEUE), {"log": ["update"]}
        calls = [
            idle.ainvoke(new, thread("untaken")),
            idle.ainvoke(new, thread("cancelled")),
            idle.aupdate_state(thread("untaken-update"), update),
            idle.aget_state(thread("ended")),
        ]
        _left.extend(map(asyncio.ensure_future, calls))
        for name, graph, node, is_stored, options in [
            ("begun", "line", None, True, {}),
            ("unstored", "line", "first", False, {}),
            ("unstored-error", "fail", "fail", False, {}),
            ("unstored-task", "steps", "early", False, {}),
            ("breakpoint", "line", "first", True, {"interrupt_before": ["second"]}),
        ]:
            call = app(graph).ainvoke(new, thread(name), **options)
            await self.stalled(name, call, node, is_stored=is_stored)
        call = app("line").aupdate_state(thread("update"), update)
        await self.stalled("update", call, None, is_stored=True)
        await asyncio.sleep(3)
        await self.client.get_workflow_handle("stepstore-thread/cancelled").cancel()


async def _write_sample(stack):
    await Stepstore(stack.database_url).migrate()
    cursors = {}
    for name in CONVERTERS:
        ran.clear()
        held.clear()
        await (store := Stepstore(stack.database_url, record_activities=True)).open()
        leaver = Leaver(store, await connect(stack, store, name))
        _left.append(asyncio.ensure_future(in_flight.worker(store, leaver.client).run()))
        await leaver.leave()
        cursors[name] = leaver.cursors
    # Nothing else runs from here on, as if the process had been killed.
    stack.temporal.stop_seconds = 1
    temporal = temporal_database(stack)
    pg_dump = programs.install(programs.POSTGRES) / "pg_dump"
    dump = subprocess.check_output([pg_dump, "--no-owner", stack.database_url], text=True)
    sample = {"dump": dump, "temporal": temporal, "cursors": cursors}
    path = Path(__file__).with_name("upgrade-0.2.json.gz")
    path.write_bytes(gzip.compress(json.dumps(sample).encode()))


def main():
    assert migrations.REVISIONS == ("0001", "0002"), __doc__
    isolate_environment()
    os.chmod(home := tempfile.mkdtemp(), 0o755)
    with (
        LocalStack(Path(home), usual_ports=False) as stack,
        patch.object(ThreadWriter, "write", _stalling_write),
        patch("traceback.format_tb", return_value=[]),  # It would name this machine's folders.
    ):
        stack.start_postgres()
        stack.start_temporal()
        asyncio.new_event_loop().run_until_complete(_write_sample(stack))
    shutil.rmtree(home)
    os._exit(0)


if __name__ == "__main__":
    main()
