"""Workers that stop, block or freeze, and runs that are cancelled."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections import Counter

import psutil
import pytest

import stepstore
from stepstore.errors import RunCancelledError
from tests.graphs.patterns.parts import EMPTY, chain, says, side_by_side
from tests.graphs.production import doomed
from tests.graphs.production.support import (
    PATIENCE,
    QUICKLY_MISSED,
    Gate,
    Nodes,
    checkpoints_of,
    soon,
    turn,
    until,
)
from tests.graphs.support import THREAD, collect

CANCEL_SECONDS = 10 + 3
"""What the docs promise, and some slack for a busy machine."""


def tracebacks(caplog, capfd):
    logged = [each for each in caplog.records if each.exc_info and each.levelno >= logging.WARNING]
    printed = [line for line in capfd.readouterr().err.splitlines() if "Traceback" in line]
    return [each.getMessage() for each in logged] + printed


async def test_a_clean_stop_lets_a_node_finish(backend, caplog, capfd):
    started = []

    def slow(state):
        started.append("slow")
        time.sleep(1)
        return turn("slow")

    async def slow_async(state):
        started.append("slow_async")
        await asyncio.sleep(1)
        return turn("slow_async")

    graph = side_by_side(slow=slow, slow_async=slow_async)
    graph.add_node("last", says("last")).add_edge(["slow", "slow_async"], "last")
    async with backend.worker(graph, worker={}):
        call = backend.call(EMPTY, THREAD)
        await until(lambda: len(started) == 2)
    async with backend.worker(graph):
        assert await soon(call) == {"log": ["slow", "slow_async", "last"]}
    assert sorted(started) == ["slow", "slow_async"]
    assert not tracebacks(caplog, capfd)


async def test_a_process_that_is_told_to_stop_prints_no_traceback(backend, tmp_path, capfd):
    journal = tmp_path / "journal"
    async with backend.process(doomed.napping, journal) as process:
        call = backend.call(EMPTY, THREAD)
        await until(journal.exists)
        process.terminate()
        assert await soon(process.wait()) == 0
    assert "Traceback" not in capfd.readouterr().err
    async with backend.worker(doomed.napping(journal)[0]):
        assert await soon(call) == {"log": ["nap", "last"]}
    assert journal.read_text().split() == ["nap"]


async def test_a_node_that_outlasts_the_stop_runs_again_without_a_traceback(backend, caplog, capfd):
    gate = Gate()
    graph = chain(slow=Nodes()("slow", gate))
    async with backend.worker(graph):
        call = backend.call(EMPTY, THREAD)
        await gate.reached()
    gate.open()
    async with backend.worker(graph):
        assert await soon(call) == turn("slow")
    assert not tracebacks(caplog, capfd)


async def test_a_tool_that_blocks_the_event_loop_makes_no_other_run_twice(backend):
    started, effects = Counter(), Counter()

    def tool(name):
        async def run(state):
            started[name] += 1
            if started.total() == 1:  # The others have been handed to this worker by now.
                time.sleep(QUICKLY_MISSED["heartbeat_timeout"].total_seconds() + 3)

            async def effect():
                effects[name] += 1
                await asyncio.sleep(0.5)

            await stepstore.once("effect", effect)
            return turn(name)

        return run

    async with backend.worker(side_by_side(**{name: tool(name) for name in "abc"})):
        assert await soon(backend.call(EMPTY, THREAD)) == {"log": ["a", "b", "c"]}
    assert started == effects == Counter("abc")


async def test_cancel_stops_an_async_node_at_once_and_waits_for_it(backend):
    gate, times = Gate(), {}

    async def think(state):
        try:
            await gate.wait()
        except asyncio.CancelledError:
            times["stopped"] = time.monotonic()
            await asyncio.sleep(0.3)
            times["cleaned up"] = time.monotonic()
            raise

    subagent = chain(think=think).compile(checkpointer=True)

    async def delegate(state):
        return await subagent.ainvoke(state)

    # With the default heartbeat timeout, since a short one would hurry the cancellation.
    async with backend.worker(chain(delegate=delegate), options={}):
        call = backend.call(EMPTY, THREAD)
        await gate.reached()
        asked = time.monotonic()
        assert await soon(backend.remote().cancel(THREAD))
        assert list(times) == ["stopped", "cleaned up"]
        assert times["stopped"] - asked < 2
        with pytest.raises(RunCancelledError):
            await soon(call)


async def test_a_cancelled_node_that_goes_on_can_write_nothing(backend):
    thinking, may_answer, returned = threading.Event(), threading.Event(), []

    def think(asked):
        if asked == "one":
            thinking.set()
            may_answer.wait(2 * PATIENCE)

    app = backend.remote()
    async with backend.worker(doomed.with_a_subagent(think, lambda: returned.append(1))):
        try:
            first = app.astream(turn("one"), THREAD, stream_mode="custom")
            reader = asyncio.ensure_future(collect(first))
            await until(thinking.is_set)
            async with asyncio.timeout(CANCEL_SECONDS):
                assert await app.cancel(THREAD)
            with pytest.raises(RunCancelledError):
                await soon(reader)
            memory = (await soon(backend.call(turn("two"), THREAD)))["log"][-1]
            before = await checkpoints_of(backend.store)
        finally:
            may_answer.set()
        await until(lambda: len(returned) == 2)
        await asyncio.sleep(0.5)  # Its chunk and its result are sent after it has returned.
        assert await checkpoints_of(backend.store) == before
        state = await soon(backend.call(turn("three"), THREAD))
        assert state["log"][-1] == [*memory, "three", "three done"]
        with pytest.raises(RunCancelledError):
            await soon(anext(app.join(THREAD, run_id=first.run_id)))


async def test_cancel_ends_with_no_worker_and_the_run_never_goes_on(backend):
    node, gate = Nodes(), Gate()
    graph = chain(a=node("a"), slow=node("slow", gate))
    async with backend.worker(graph):
        call = backend.call(turn("one"), THREAD)
        await gate.reached()
    async with asyncio.timeout(CANCEL_SECONDS):
        assert await backend.remote().cancel(THREAD)
    with pytest.raises(RunCancelledError):
        await soon(call)
    assert await backend.statuses() == ["cancelled"]
    gate.open()
    second = await backend.remote().start(turn("two"), THREAD)
    async with backend.worker(graph):
        assert await soon(second) == {"log": ["one", "a", "two", "a", "slow"]}
    assert node.finished == ["a", "a", "slow"]


async def test_a_worker_that_thaws_two_turns_later_can_write_nothing(backend, tmp_path):
    graph, options = doomed.with_a_subagent(lambda asked: None), doomed.ON_NODES_QUEUE
    app, marker = backend.remote(), tmp_path / "returned"
    async with (
        backend.worker(graph, options=options),
        backend.process(doomed.freezing, marker, task_queue="nodes") as frozen,
    ):
        first = app.astream(turn("one"), THREAD, stream_mode="custom")
        reader = asyncio.ensure_future(collect(first))
        await until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
        async with backend.worker(graph, options=options, worker={"task_queue": "nodes"}):
            assert await soon(reader) == [f"one in {os.getpid()}"]
            for text in ("two", "three"):
                await soon(backend.call(turn(text), THREAD))
            before = await checkpoints_of(backend.store)
            frozen.send_signal(signal.SIGCONT)
            await until(marker.exists)
            frozen.terminate()
            await soon(frozen.wait())
            assert await checkpoints_of(backend.store) == before
            state = await soon(backend.call(turn("four"), THREAD))
    turns = ["one", "two", "three", "four"]
    assert state["log"][-1] == [entry for text in turns for entry in (text, f"{text} done")]
    assert await collect(app.join(THREAD, run_id=first.run_id)) == await reader
