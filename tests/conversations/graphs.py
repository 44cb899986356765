"""Graphs that keep a conversation in each usual way, and that also run under Temporal's plugin."""

import operator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated, Any, TypedDict

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage, convert_to_messages
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import END, START, StateGraph, add_messages
    from langgraph.types import Command, Send, interrupt
    from temporalio import activity
    from temporalio.common import RetryPolicy
    from temporalio.langgraph import graph

    import stepstore
    from tests.support.agents import ACTIVITY, chain


class Merged(TypedDict, total=False):
    messages: Annotated[list, add_messages]


class Added(TypedDict, total=False):
    messages: Annotated[list, operator.add]


class Replaced(TypedDict, total=False):
    messages: list


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *args, **kwargs):
        return self


def model(*replies):
    return Scripted(messages=iter(replies))


def calling(name, **arguments):
    return AIMessage("", tool_calls=[{"id": f"call-{name}", "name": name, "args": arguments}])


async def say_ok(state):
    return {"messages": [assistant("ok")]}


async def say_pair(state):
    return {"messages": [user("tick"), assistant("tock")]}


async def say_pair_again(state):
    return await say_pair(state)


async def whole_list(state):
    return {"messages": [*state["messages"], assistant("ok")]}


async def in_place(state):
    state["messages"].append(assistant("ok"))
    return state


async def unchanged(state):
    return state


async def keep_last(state):
    return {"messages": [*state["messages"][-1:], assistant("ok")]}


async def call_tools(state):
    number = len(state["messages"])
    calls = [{"id": f"c{n}", "name": "look_up", "args": {"code": f"ZX{n}Q7"}} for n in (1, 2)]
    return {"messages": [AIMessage("", id=f"ai-{number}", tool_calls=calls)]}


async def each_call(state):
    return [
        Send("run_tool", call) for call in convert_to_messages(state["messages"])[-1].tool_calls
    ]


async def run_tool(call):
    status = "error" if call["id"] == "c2" else "success"
    return {
        "messages": [ToolMessage(f"about {call['id']}", tool_call_id=call["id"], status=status)]
    }


async def forget_all(state):
    removed = [RemoveMessage(id=m.id) for m in convert_to_messages(state["messages"])]
    return {"messages": [*removed, AIMessage("summary")]}


async def ask(state):
    return {"messages": [assistant(f"answered {interrupt('Go on?')['verdict']}")]}


async def fail_once(state):
    if activity.in_activity() and activity.info().attempt == 1:
        raise RuntimeError("Not yet.")
    return {"messages": [assistant("ok")]}


def tools():
    builder = StateGraph(Merged)
    for node in (call_tools, run_tool, say_ok):
        builder.add_node(node.__name__, node, metadata=dict(ACTIVITY))
    builder.add_edge(START, "call_tools")
    builder.add_conditional_edges("call_tools", each_call)
    builder.add_edge("run_tool", "say_ok")
    builder.add_edge("say_ok", END)
    return builder


QUICK_RETRY = {"retry_policy": RetryPolicy(initial_interval=timedelta(milliseconds=10))}
YES_OK = [("user", "yes"), ("assistant", "ok")]
TICKS = [("user", "tick"), ("assistant", "tock")]

CASES = {
    "merged": (lambda: chain(say_ok, state=Merged), YES_OK),
    "added": (lambda: chain(say_ok, state=Added), YES_OK),
    "pairs": (lambda: chain(say_pair, say_pair_again, state=Added), [YES_OK[0], *TICKS, *TICKS]),
    "whole": (lambda: chain(unchanged, whole_list, unchanged_again, state=Replaced), YES_OK),
    "merged-whole": (lambda: chain(whole_list, state=Merged), YES_OK),
    "in-place": (lambda: chain(in_place, state=Replaced), YES_OK),
    "window": (lambda: chain(keep_last, state=Replaced), YES_OK),
    "retried": (lambda: chain((fail_once, QUICK_RETRY), state=Added), YES_OK),
    "summary": (
        lambda: chain(say_ok, forget_all, state=Merged),
        [*YES_OK, ("assistant", "summary")],
    ),
    "tools": (
        tools,
        [YES_OK[0], ("assistant", ""), ("tool", "about c1"), ("tool", "about c2"), YES_OK[1]],
    ),
}
"""Each graph, and what one turn adds to its conversation when the user says "yes"."""


async def unchanged_again(state):
    return state


def builders():
    return {name: build() for name, (build, _) in CASES.items()} | {"ask": chain(ask, state=Merged)}


@dataclass
class Turn:
    graph: str
    input: Any
    config: dict
    saver: bool = False
    resumes: list = field(default_factory=list)


@workflow.defn
class OneTurn:
    @workflow.run
    async def run(self, turn: Turn) -> Any:
        saver = stepstore.WorkflowSaver(memory=True) if turn.saver else InMemorySaver()
        return await take(graph(turn.graph).compile(checkpointer=saver), turn)


async def take(app, turn):
    result = await app.ainvoke(turn.input, turn.config)
    for answer in turn.resumes:
        result = await app.ainvoke(Command(resume=answer), turn.config)
    return result


def thread(name, **labels):
    return {"configurable": {"thread_id": name, **labels}}


async def chat(store, name, *messages, node=say_ok, **labels):
    """One turn on a plain graph."""
    app = chain(node, state=Added).compile(checkpointer=store.checkpointer(graph="chat"))
    return await app.ainvoke({"messages": list(messages)}, thread(name, **labels))


async def said(sql, session):
    query = "SELECT role, text FROM stepstore.messages WHERE session_id = $1 ORDER BY position"
    return await rows(sql, query, session)


async def rows(sql, query, *arguments):
    return [tuple(row.values()) for row in await sql(query, *arguments)]


async def all_copies(sql):
    """Every column that can hold content, as one text."""
    return await sql.value(
        """
        SELECT concat_ws(' ', (SELECT array_agg((delta, error)) FROM stepstore._attempt),
            (SELECT array_agg((state_key, copy_path, message_id, name, tool_call_id, text))
                FROM stepstore._message),
            (SELECT array_agg((tool_call_id, name, arguments)) FROM stepstore._tool_call))
        """
    )
