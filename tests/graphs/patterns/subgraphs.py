"""Graphs as nodes, and graphs called inside nodes."""

import time
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel, EphemeralValue, UntrackedValue
from langgraph.config import get_stream_writer
from langgraph.errors import NodeError
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, Send, interrupt

from tests.graphs.patterns.interrupts import asks
from tests.graphs.patterns.parts import EMPTY, Log, Model, chain, says, side_by_side
from tests.graphs.probe import count, pattern, runs


def counts(name):
    return lambda state: {"log": [f"{name} {count(name)}"]}


@pattern
def three_levels():
    inner = chain(x=says("x"), y=says("y")).compile()
    middle = chain(m=says("m"), inner=inner).compile()
    return chain(a=says("a"), middle=middle, b=says("b")), runs(EMPTY)


@pattern
def one_subgraph_as_two_nodes():
    inner = chain(x=counts("x")).compile()
    return chain(first=inner, second=inner.with_config(tags=["again"])), runs(EMPTY)


@pattern
def a_subgraph_with_its_own_keys():
    class Inner(Log):
        scratch: str

    inner = chain(Inner, x=lambda _: {"scratch": "s"}, y=lambda state: {"log": [state["scratch"]]})
    return chain(inner=inner.compile()), runs(EMPTY, subgraphs=False)


@pattern
def an_interrupt_in_a_subgraph():
    inner = chain(x=counts("x"), ask=asks("one?"), again=asks("two?")).compile()

    async def script(probe):
        await probe.run(EMPTY)
        state = await probe.state(subgraphs=True)
        await probe.update({"log": ["edit"]}, state.tasks[0].state.config)
        await runs(None, Command(resume=1), Command(resume=2))(probe)

    return chain(a=counts("a"), inner=inner), script


@pattern
def a_breakpoint_in_a_subgraph():
    inner = chain(x=counts("x"), y=counts("y")).compile(interrupt_before=["y"])
    return chain(inner=inner), runs(EMPTY, None)


@pattern
def command_to_the_parent():
    def leave(state):
        return Command(graph=Command.PARENT, goto="other", update={"log": ["from inside"]})

    def route(state):
        time.sleep(0.01)
        count("route")
        return "extra" if "from inside" in state["log"] else END

    builder = chain(inner=chain(leave=leave, never=says("never")).compile())
    builder.add_node("other", says("other")).add_node("extra", says("extra"))
    return builder.add_conditional_edges("inner", route), runs(EMPTY, parallel=True)


@pattern
def command_to_the_parent_from_a_called_graph():
    inner = chain(leave=lambda _: Command(graph=Command.PARENT, goto="b", update={"log": ["x"]}))
    called = inner.compile()
    builder = chain(a=lambda state: called.invoke(state)).add_node("b", says("b"))
    return builder, runs(EMPTY)


@pattern
def a_router_after_a_subgraph():
    def route(state):
        time.sleep(0.01)
        return "inner" if count("route") < 2 else [Send("last", len(state["log"]))]

    builder = chain(inner=chain(x=says("x" * 600)).compile())
    builder.add_node("last", lambda sent: {"log": [sent]})
    return builder.add_conditional_edges("inner", route), runs(EMPTY)


@pattern
def routers_read_each_kind_of_key_that_a_subgraph_gives():
    def extend(state, writes):
        return [*state, *(item for write in writes for item in write)]

    class State(MessagesState):
        notes: Annotated[list, DeltaChannel(extend)]
        passing: Annotated[str, EphemeralValue]
        unsaved: Annotated[str, UntrackedValue]
        seen: list

    class Inner(State):
        private: str

    def work(state):
        reply = AIMessage("x" * 600, id=str(len(state["messages"])))
        return {"messages": reply, "notes": ["n"], "passing": "p", "unsaved": "u", "private": "p"}

    def route(state):
        time.sleep(0.01)
        return Send("look", {"seen": sorted(state), "size": len(state["messages"])})

    builder = StateGraph(State).add_node("look", lambda sent: {"seen": [sent]})
    for name, checkpointer in (("own", None), ("lasting", True), ("unkept", False)):
        inner = StateGraph(Inner, output_schema=State).add_node("work", work, input_schema=Inner)
        builder.add_node(name, inner.set_entry_point("work").compile(checkpointer=checkpointer))
        builder.add_conditional_edges(name, route)
    builder.add_conditional_edges(START, lambda state: state["seen"][0])
    return builder, runs(*({"seen": [name]} for name in ("own", "lasting", "unkept", "lasting")))


@pattern
def sends_to_a_subgraph_that_asks():
    inner = chain(x=says("x"), ask=lambda state: {"log": [interrupt(state["log"][0])]}).compile()
    builder = StateGraph(Log).add_node("inner", inner)
    builder.add_conditional_edges(START, lambda _: [Send("inner", {"log": [n]}) for n in range(3)])

    async def script(probe):
        await probe.run(EMPTY, parallel=True)
        answers = {each.id: -each.value for each in (await probe.state()).interrupts}
        await probe.run(Command(resume=answers), parallel=True)

    return builder, script


@pattern
def subgraphs_that_remember_or_save_nothing():
    class Memory(TypedDict):
        turns: int
        log: list

    def turn(state):
        return {"turns": state.get("turns", 0) + 1, "log": [state.get("turns")]}

    keeps, forgets = (chain(Memory, turn=turn).compile(checkpointer=each) for each in (True, False))
    return chain(keeps=keeps, forgets=forgets), runs(EMPTY, EMPTY)


@pattern
def a_graph_called_in_a_node():
    inner = chain(x=counts("x"), ask=asks("ok?")).compile()

    async def twice(state):
        first = await inner.ainvoke(EMPTY)
        return {"log": [first["log"], (await inner.ainvoke(EMPTY))["log"]]}

    async def script(probe):
        await probe.run(EMPTY)
        await probe.state(subgraphs=True)
        await runs(Command(resume=1), Command(resume=2))(probe)

    return chain(twice=twice), script


@pattern
def a_graph_called_in_a_synchronous_node():
    inner = chain(x=counts("x"), ask=asks("ok?")).compile(checkpointer=True)
    graph = chain(call=lambda state: {"log": [inner.invoke(EMPTY)["log"]]})
    return graph, runs(EMPTY, Command(resume=1), EMPTY, Command(resume=2))


@pattern
def a_failure_in_a_subgraph():
    def flaky(state):
        if count("flaky") <= 3:
            raise ConnectionError("down")
        return {"log": ["up"]}

    def handle(state, error: NodeError):
        return {"log": [repr(error.error)]}

    inner = chain(x=counts("x"), flaky=flaky).compile()
    retried = {"retry_policy": RetryPolicy(initial_interval=0.01, jitter=False)}
    builder = chain(handled=(inner, {"error_handler": handle})).add_node(
        "retried", inner, **retried
    )
    return builder, runs(EMPTY, Command(goto="retried"))


@pattern
def resuming_a_subgraph_that_failed():
    def flaky(state):
        return {"log": [1 / (count("flaky") - 1)]}

    return chain(inner=chain(x=counts("x"), flaky=flaky).compile()), runs(EMPTY, None)


@pattern
def replay_through_a_subgraph():
    inner = chain(x=counts("x"), ask=asks("ok?")).compile()

    async def script(probe):
        await runs(EMPTY, Command(resume=1))(probe)
        before = next(each for each in await probe.history() if each.next == ("inner",))
        await probe.run(None, before.config)
        await probe.run(Command(resume=2))

    return chain(a=counts("a"), inner=inner), script


@pattern
def context_and_store_reach_a_subgraph():
    def look(state, runtime: Runtime):
        return {"log": [runtime.context, type(runtime.store).__name__]}

    inner = chain(look=look).compile()
    graph = side_by_side(inner=inner, called=lambda state: inner.invoke(state))
    return graph.compile(store=InMemoryStore()), runs(EMPTY, context={"a": 1}, parallel=True)


@pattern
def streams_from_inside_subgraphs():
    model = Model(answer=lambda messages: f"reply number {len(messages)}")

    async def talk(state):
        get_stream_writer()("talking")
        return {"messages": [await model.ainvoke(state["messages"])]}

    inner = chain(MessagesState, talk=talk, add=lambda _: {"messages": [("ai", "added")]}).compile()

    async def called(state):
        return await inner.ainvoke(state)

    async def script(probe):
        for subgraphs in (True, False):
            given = {"messages": ["hi"]}
            await probe.run(given, modes=["messages", "custom"], subgraphs=subgraphs, parallel=True)

    return chain(MessagesState, inner=inner, called=called, talk=talk), script


@pattern
def a_resumed_subgraph_streams_no_message_twice():
    inner = chain(
        MessagesState,
        propose=lambda state: {"messages": [AIMessage("a plan")]},
        ask=lambda state: {"messages": [interrupt("agreed?")]},
    )
    graph = chain(MessagesState, inner=inner.compile())
    return graph, runs({"messages": "plan"}, Command(resume="yes"), modes=["messages"])


@pattern
def a_subgraph_whose_last_node_writes_nothing():
    inner = chain(a=says("a"), notify=lambda state: None).compile()
    return chain(inner=inner, b=says("b")), runs(EMPTY)
