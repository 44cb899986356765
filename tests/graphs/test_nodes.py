"""Nodes as activities: their names, options, retries, heartbeats and cancellation."""

import asyncio
import sys
import threading
import time
from datetime import timedelta
from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from langgraph.types import RetryPolicy as GraphRetryPolicy
from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

import stepstore
from stepstore.errors import NodeLostError, RunCancelledError
from stepstore.graphs.runner import options
from tests.graphs import doomed
from tests.graphs.patterns.parts import EMPTY, Log, chain, says
from tests.graphs.support import THREAD, events
from tests.support.commands import ROOT
from tests.support.servers import eventually

SOON = timedelta(milliseconds=10)
QUICK = GraphRetryPolicy(initial_interval=0.01, jitter=False)


def place(state):
    return {"log": ["inline" if activity.info().is_local else activity.info().task_queue]}


async def test_each_node_is_an_activity_with_its_options(serve):
    @task
    def add():
        return place({})

    @entrypoint()
    async def body(state):
        return {"log": place({})["log"] + (await add())["log"]}

    far = {"task_queue": "other", "start_to_close_timeout": timedelta(seconds=77)}
    graph = chain(
        here=(place, {"metadata": {"execute_in": "workflow"}}),
        inner=(chain(deep=place).compile(), {"metadata": far}),
        body=body,
        last=(place, {"metadata": {"summary_fn": lambda args, kwargs: str(len(args[0]["log"]))}}),
    ).compile()
    chosen = {"start_to_close_timeout": timedelta(seconds=55), "app.body": {"task_queue": "other"}}
    async with (
        serve(graph, options=chosen) as served,
        serve(graph, worker={"task_queue": "other"}),
    ):
        state = await served.remote().ainvoke(EMPTY, THREAD)
    assert state["log"] == ["inline", "inline", "other", "other", "other", "graphs"]
    history = await served.history()
    assert [
        (
            each.activity_type.name,
            each.start_to_close_timeout.seconds,
            each.heartbeat_timeout.seconds,
        )
        for each in events(history, "activity_task_scheduled")
    ] == [("app.deep", 77, 10), ("app.body", 7 * 86_400, 10), ("app.last", 55, 10)]
    assert [
        e.user_metadata.summary.data for e in history.events if e.user_metadata.summary.data
    ] == [b'"5"']


async def test_temporals_retry_policy_decides_on_exceptions(serve):
    errors = {
        "passing": ValueError("again"),
        "listed": KeyError("listed"),
        "final": ApplicationError("final", {"why": 1}, type="Mine", non_retryable=True),
    }
    tries = []

    def fail(state):
        tries.append(state["log"][0])
        raise errors[state["log"][0]]

    policy = RetryPolicy(SOON, maximum_attempts=3, non_retryable_error_types=["KeyError"])
    async with serve(chain(fail=fail), options={"retry_policy": policy}) as served:
        for name, error in errors.items():
            with pytest.raises(type(error), match=name.replace("passing", "again")) as raised:
                await served.remote().ainvoke({"log": [name]})
    assert (raised.value.type, raised.value.details) == ("Mine", ({"why": 1},))
    assert tries == ["passing"] * 3 + ["listed", "final"]


async def test_lost_attempts_and_exceptions_are_counted_apart(serve, monkeypatch):
    monkeypatch.setattr(options, "LOST_ATTEMPTS", 2)
    tries = []

    async def node(state):
        plan, attempt = state["log"][0], activity.info().attempt
        tries.append((plan, activity.info().heartbeat_details))
        activity.heartbeat(attempt)
        if plan[attempt - 1] == "x":
            raise ConnectionError
        await asyncio.sleep(60 if plan[attempt - 1] == "l" else 0)

    limits = {"start_to_close_timeout": timedelta(seconds=1.5)}
    unlimited = {"metadata": {"retry_policy": RetryPolicy(SOON, 1)}}
    graphs = {
        "none": chain(node=node),
        "unlimited": chain(node=(node, unlimited)),
        "own": chain(node=(node, {"retry_policy": QUICK})),
    }
    async with serve(options=limits, **graphs) as served:

        async def outcome(name, plan):
            try:
                await served.remote(name).ainvoke({"log": [plan]})
            except (NodeLostError, ConnectionError) as error:
                return type(error)

        cases = {
            ("none", "l."): None,
            ("none", "ll."): NodeLostError,
            ("unlimited", "xxxx."): None,
            ("unlimited", "xll."): NodeLostError,
            ("own", "lxx."): None,
            ("own", "xxx."): ConnectionError,
        }
        assert await asyncio.gather(*(outcome(*case) for case in cases)) == list(cases.values())
    assert [details for plan, details in tries if plan == "xxxx."] == [[], [1], [2], [3], [4]]


async def test_heartbeats_go_on_while_a_node_blocks(serve):
    def in_thread(state):
        activity.heartbeat("mine")
        time.sleep(3)
        return {"log": [activity.info().attempt]}

    async def on_the_loop(state):
        time.sleep(4)
        return {"log": [activity.info().attempt]}

    graph = chain(in_thread=in_thread, on_the_loop=on_the_loop)
    chosen = {"heartbeat_timeout": timedelta(seconds=2)}
    throttle = {"max_heartbeat_throttle_interval": timedelta(seconds=0.3)}
    async with serve(graph, options=chosen, worker=throttle) as served:
        assert await served.remote().ainvoke(EMPTY) == {"log": [1, 1]}


async def test_synchronous_nodes_do_not_wait_for_threads(serve):
    barrier = threading.Barrier(40, timeout=60)
    graph = StateGraph(Log).add_node("meet", lambda sent: {"log": [barrier.wait()]})
    graph.add_conditional_edges(START, lambda state: [Send("meet", n) for n in range(40)])
    async with serve(graph) as served:
        assert sorted((await served.remote().ainvoke(EMPTY))["log"]) == list(range(40))


async def test_a_reducer_may_take_as_long_as_a_large_state_needs(serve):
    def slowly(old, new):
        time.sleep(2.5 if new else 0)
        return old + new

    class State(TypedDict):
        log: Annotated[list, slowly]

    async with serve(chain(State, a=says("a"))) as served, asyncio.timeout(60):
        assert await served.remote().ainvoke(EMPTY, THREAD) == {"log": ["a"]}
        assert not events(await served.history(), "workflow_task_failed")


async def test_a_cancellation_reaches_the_node_and_the_thread_goes_on(serve):
    seen = []

    async def slow(state):
        seen.append("started")
        try:
            await asyncio.sleep(60 if len(seen) == 1 else 0)
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    async def has(word):
        return word in seen

    async with serve(chain(a=says("a"), slow=slow, b=says("b"))) as served:
        app = served.remote()
        caller = asyncio.ensure_future(app.ainvoke(EMPTY, THREAD))
        await eventually(lambda: has("started"))
        assert await app.cancel(THREAD) and not await app.cancel(THREAD)
        with pytest.raises(RunCancelledError):
            await caller
        await eventually(lambda: has("cancelled"), 15)
        assert events(await served.history(), "workflow_execution_canceled")
        assert await app.ainvoke(None, THREAD) == {"log": ["a", "b"]}


async def test_a_killed_worker_runs_no_earlier_node_again(
    serve, store, client, database_url, stack, tmp_path
):
    journal, app = tmp_path / "journal", store.remote("app", client, task_queue="graphs")
    arguments = database_url, stack.temporal_address, client.namespace, journal
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", doomed.__name__, *arguments, cwd=ROOT
    )
    chunks = app.astream(EMPTY, THREAD)
    first = await anext(chunks)
    assert await process.wait() == -9
    async with serve(doomed.thirty_nodes(journal), options=doomed.OPTIONS):
        updates = [first, *[chunk async for chunk in chunks]]
    assert updates == [{f"node{number}": {"log": [number]}} for number in range(1, 31)]
    assert journal.read_text().split() == [*map(str, [*range(1, 26), *range(25, 31)])]
    steps = await store.history.steps("thread")
    assert [step.attempt for step in steps] == [1] * 24 + [2] + [1] * 5


@pytest.mark.parametrize("remembers", [None, True])
async def test_a_retry_continues_a_graph_that_the_node_called(serve, remembers):
    ran = []

    def step(name, fails_at):
        def run(state):
            ran.append(name)
            if len(ran) in fails_at:
                raise ConnectionError
            return {"log": [name]}

        return run

    inner = chain(x=step("x", ()), y=step("y", [3])).compile(checkpointer=remembers)

    def call(state):
        step("call", [6])(state)
        return {"log": ["".join(inner.invoke(EMPTY)["log"])]}

    async with serve(chain(call=(call, {"retry_policy": QUICK}))) as served:
        await served.remote().ainvoke(EMPTY, THREAD)
        state = await served.remote().ainvoke(EMPTY, THREAD)
    assert ran == ["call", "x", "y", "call", "y", "call", "call", "x", "y"]
    assert state["log"] == ["xy", "xyxy" if remembers else "xy"]


async def test_once_holds_through_a_retry_and_an_interrupt(serve):
    charges = []

    async def pay(state):
        receipt = await stepstore.once("charge", lambda: charges.append(1) or len(charges))
        if activity.info().attempt == 1:
            raise ConnectionError
        return {"log": [receipt, interrupt("ok?")]}

    async with serve(chain(pay=(pay, {"retry_policy": QUICK}))) as served:
        await served.remote().ainvoke(EMPTY, THREAD)
        assert await served.remote().ainvoke(Command(resume="ok"), THREAD) == {"log": [1, "ok"]}


async def test_bound_callbacks_hear_what_they_hear_in_plain_langgraph(serve):
    started = []

    class Tracer(BaseCallbackHandler):
        def on_chain_start(self, *args, name, **options):
            started.append(name)

    inner = chain(x=says("x")).compile().with_config(callbacks=[Tracer()])
    graph = chain(a=says("a"), inner=inner).compile().with_config(callbacks=[Tracer()])
    async with serve(graph) as served:
        await served.remote().ainvoke(EMPTY)
    heard, started[:] = list(started), []
    await graph.ainvoke(EMPTY)
    assert "x" in heard and heard == started


async def test_a_worker_may_have_only_an_entrypoint_with_no_tasks(serve):
    @entrypoint()
    async def total(number, *, previous=None):
        return number + (previous or 0)

    async with serve(total) as served:
        assert [await served.remote().ainvoke(2, THREAD) for _ in range(2)] == [2, 4]
