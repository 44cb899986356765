"""Exceptions, retries, timeouts and error handlers."""

import asyncio
import json

from langgraph.errors import NodeError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, RetryPolicy, Send, TimeoutPolicy
from pydantic import BaseModel

from tests.graphs.patterns.parts import EMPTY, Log, chain, says, side_by_side
from tests.graphs.probe import count, pattern, runs

QUICK = {"initial_interval": 0.01, "jitter": False}


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"card {card} was declined")
        self.code = code


def fails(times, error):
    def node(state, runtime: Runtime):
        if count("tries") <= times:
            raise error
        return {"log": [runtime.execution_info.node_attempt]}

    return node


@pattern
def an_exception_and_a_second_try():
    async def script(probe):
        error = await probe.invoke(EMPTY)
        probe.note("code", error.code)
        await probe.state()
        await probe.run(None)

    return chain(a=says("a"), pay=fails(1, Declined("1234", code=51))), script


@pattern
def an_exception_in_the_tasks_and_debug_streams():
    inner = chain(pay=fails(9, Declined("1234", code=51))).compile()

    async def outer(state):
        return await inner.ainvoke(state)

    async def script(probe):
        await probe.run(EMPTY, modes=["tasks", "debug"], debug=True)
        await probe.run(EMPTY, modes=["tasks"], version="v2")

    return chain(outer=outer), script


@pattern
def exceptions_of_many_kinds():
    class Number(BaseModel):
        value: int

    def chained():
        raise RuntimeError("outer") from KeyError("inner")

    def grouped():
        raise ExceptionGroup("both", [ValueError(1), Declined("1", code=2)])

    ways = [
        lambda: {}["key"],
        lambda: open("/no/such/file"),  # noqa: SIM115
        lambda: json.loads("{"),
        lambda: b"\xff".decode(),
        lambda: Number(value="x").value,
        chained,
        grouped,
    ]

    async def script(probe):
        for number in range(len(ways)):
            try:
                await probe.app.ainvoke({"log": [number]}, probe.config, durability="exit")
            except Exception as error:
                parts = [getattr(error, name, None) for name in ("errno", "pos", "exceptions")]
                probe.note("error", [type(error), str(error)[:30], error.__cause__, *parts])

    return chain(a=lambda state: ways[state["log"][-1]]()), script


@pattern
def retry_policy_that_succeeds():
    policy = RetryPolicy(max_attempts=3, **QUICK)
    return chain(a=(fails(2, ConnectionError("down")), {"retry_policy": policy})), runs(EMPTY)


@pattern
def retry_policy_that_gives_up():
    policies = [
        RetryPolicy(max_attempts=9, retry_on=KeyError, **QUICK),
        RetryPolicy(max_attempts=2, retry_on=lambda error: error.code == 51, **QUICK),
    ]
    return chain(a=(fails(9, Declined("1", code=51)), {"retry_policy": policies})), runs(EMPTY)


@pattern
def retry_policy_that_does_not_apply():
    node = fails(1, ValueError("a bug")), {"retry_policy": RetryPolicy(**QUICK)}
    return chain(a=node), runs(EMPTY)


@pattern
def error_handler():
    def handle(state, error: NodeError):
        seen = [error.node, type(error.error).__name__, error.error.code, state["log"]]
        return Command(update={"log": [seen]}, goto="after")

    builder = chain(a=says("a"), pay=(fails(1, Declined("1", code=5)), {"error_handler": handle}))
    return builder.add_node("after", says("after")), runs(EMPTY)


@pattern
def error_handlers_of_parallel_nodes():
    def fail(sent):
        raise ValueError(sent)

    async def handle(sent, error: NodeError):
        await asyncio.sleep(sent * 0.3)
        count(f"handle {sent}")
        return {"log": [f"{sent}: {error.error!r}"]}

    builder = StateGraph(Log).add_node("work", fail, error_handler=handle)
    builder.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(4)])
    return builder, runs(EMPTY, parallel=True)


@pattern
def a_failure_keeps_what_its_sibling_finished():
    async def late(state):
        if count("late") == 1:
            await asyncio.sleep(1.5)
            raise ValueError("late")
        return {"log": ["late"]}

    graph = side_by_side(early=lambda state: {"log": [count("early")]}, late=late)
    return graph, runs(EMPTY, None)


@pattern
def node_timeouts():
    async def slow_at_first(state):
        await asyncio.sleep(30 if count("slow") == 1 else 0)
        return {"log": ["in time"]}

    async def idle(state):
        await asyncio.sleep(30)

    def handle(state, error: NodeError):
        return {"log": [type(error.error).__name__, error.error.kind]}

    retried = {"timeout": 0.5, "retry_policy": RetryPolicy(**QUICK)}
    handled = {"timeout": TimeoutPolicy(idle_timeout=0.05), "error_handler": handle}

    async def script(probe):
        probe.compares_history = False  # The error's text has the time that had passed.
        await probe.invoke(EMPTY)

    return chain(a=(slow_at_first, retried), b=(idle, handled)), script


@pattern
def recursion_limit():
    return chain(a=says("a")).add_edge("a", "a"), runs(EMPTY, None, config={"recursion_limit": 3})


@pattern
def a_result_that_is_no_update():
    return chain(a=lambda state: "text"), runs(EMPTY)


@pattern
def a_router_that_fails():
    return chain(a=says("a")).add_conditional_edges("a", lambda state: "x", {}), runs(EMPTY)


@pattern
def a_node_that_cancels_itself():
    async def quits(state):
        raise asyncio.CancelledError

    return chain(a=quits), runs(EMPTY)


@pattern
def no_input_on_an_empty_thread():
    return chain(a=says("a")), runs(None)


@pattern
def an_error_handler_that_fails_and_is_resumed():
    def handle(state, error: NodeError):
        if count("handle") == 1:
            raise RuntimeError("the handler failed")
        return {"log": [error.node, str(error.error)]}

    return chain(pay=(fails(1, ValueError("no")), {"error_handler": handle})), runs(EMPTY, None)


@pattern
def a_message_that_its_reducer_rejects():
    graph = chain(MessagesState, a=lambda state: {"messages": [{"role": "tool", "content": "x"}]})
    return graph, runs({"messages": "hello"})


@pattern
def retries_share_their_first_time():
    first_times = {}

    def node(state, runtime: Runtime):
        info = runtime.execution_info
        first = first_times.setdefault(info.task_id, info.node_first_attempt_time)
        if info.node_attempt == 1:
            raise ConnectionError
        return {"log": [first == info.node_first_attempt_time]}

    return chain(a=(node, {"retry_policy": RetryPolicy(**QUICK)})), runs(EMPTY)
