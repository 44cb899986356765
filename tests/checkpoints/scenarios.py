"""Graphs that use LangGraph's harder features, each with a script that drives it."""

import json
import operator
import re
from datetime import timedelta
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic_core import to_jsonable_python
from temporalio.langgraph import graph

from tests.support.agents import ACTIVITY, IN_WORKFLOW, chain, prose

MINUTE = timedelta(minutes=1)


class Log(TypedDict):
    log: Annotated[list, operator.add]


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class DeltaLog(TypedDict):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=4)]


class Transcript(TypedDict):
    messages: Annotated[list, TranscriptChannel(list)]


async def reply(state):
    return {"messages": [{"role": "assistant", "content": prose(len(state["messages"]), 900)}]}


async def forget_oldest(state):
    return {"messages": [RemoveMessage(state["messages"][0].id), AIMessage("forgot one")]}


async def forget_newest(state):
    # The id crosses Temporal's history, so it must be the same when the workflow is replayed.
    return {"messages": [{"type": "remove", "content": "", "id": state["messages"][-2]["id"]}]}


async def count(state):
    return {"log": [f"count {len(state['log'])}"]}


async def count_again(state):
    return {"log": [f"again {len(state['log'])}"]}


async def ask_left(state):
    return {"log": [f"left {interrupt('left?')}"]}


async def ask_right(state):
    return {"log": [f"right {interrupt('right?')}"]}


async def ask_inside(state):
    return {"log": [f"inside {interrupt('inside?')}"]}


async def run_child(state):
    return {"log": (await graph("child").compile().ainvoke(state))["log"][-2:]}


async def scatter(state):
    return [Send("square", {"n": n}) for n in range(4)]


async def square(state):
    return {"log": [state["n"] ** 2]}


async def double(n):
    return n * 2


def parallel_questions():
    builder = StateGraph(Log)
    for node, place in ((ask_left, ACTIVITY), (ask_right, ACTIVITY), (ask_inside, IN_WORKFLOW)):
        builder.add_node(node.__name__, node, metadata=dict(place))
        builder.add_edge(START, node.__name__)
    return builder


def fan_out():
    builder = StateGraph(Log)
    builder.add_node("square", square, metadata=dict(ACTIVITY))
    builder.add_node("count", count, metadata=dict(ACTIVITY))
    builder.add_conditional_edges(START, scatter)
    builder.add_edge("square", "count")
    return builder


def plugin_options():
    """Builds the graphs anew, because Temporal's plugin changes those that it is given."""
    doubling = task(double)

    @entrypoint()
    async def total(numbers, *, previous=None):
        doubled = [await future for future in [doubling(n) for n in numbers]]
        return sum(doubled) + interrupt("add?") + (previous or 0)

    return {
        "graphs": {
            "messages": chain(
                reply, (forget_oldest, IN_WORKFLOW), forget_newest, state=MessagesState
            ),
            "interrupts": parallel_questions(),
            "subgraph": chain(count, (run_child, IN_WORKFLOW), state=Log),
            "child": chain(count_again, ask_left, state=Log),
            "send": fan_out(),
            "delta": chain(count, (count_again, IN_WORKFLOW), state=DeltaLog),
            "fork": chain(count, count_again, state=Log),
        },
        "entrypoints": {"functional": total},
        "tasks": [doubling],
        "activity_options": {"double": dict(ACTIVITY)},
    }


async def messages(app, config):
    for text in ("hello", "more"):
        await app.ainvoke({"messages": [("user", text)]}, config)


async def interrupts(app, config):
    asked = (await app.ainvoke({"log": []}, config))["__interrupt__"]
    ids = {question.value: question.id for question in asked}
    await app.ainvoke(Command(resume={ids["right?"]: "R"}), config)
    await app.ainvoke(Command(resume={ids["left?"]: "L", ids["inside?"]: "I"}), config)


async def subgraph(app, config):
    await app.ainvoke({"log": []}, config)
    await app.ainvoke(Command(resume="yes"), config)


async def send(app, config):
    await app.ainvoke({"log": []}, config)


async def delta(app, config):
    for turn in range(3):
        await app.ainvoke({"log": [turn]}, config)
    await app.aupdate_state(config, {"log": ["edited"]})


async def fork(app, config):
    await app.ainvoke({"log": []}, config)
    middle = [state async for state in app.aget_state_history(config)][1]
    await app.ainvoke(None, await app.aupdate_state(middle.config, {"log": ["edited"]}))


async def functional(app, config):
    for numbers in ([1, 2], [3]):
        await app.ainvoke(numbers, config)
        await app.ainvoke(Command(resume=100), config)


SCRIPTS = {f.__name__: f for f in (messages, interrupts, subgraph, send, delta, fork, functional)}


def plain(value):
    return to_jsonable_python(value, fallback=repr)


async def history_of(app, config):
    """Every state of a thread, oldest first."""
    return [
        {
            "id": state.config["configurable"]["checkpoint_id"],
            "parent": state.parent_config and state.parent_config["configurable"]["checkpoint_id"],
            "values": plain(state.values),
            "next": list(state.next),
            "tasks": plain([(t.id, t.name, t.result, t.interrupts) for t in state.tasks]),
            "source": [state.metadata["source"], state.metadata["step"]],
        }
        async for state in app.aget_state_history(config)
    ][::-1]


async def checkpoints_of(saver, config):
    """Every checkpoint as it is saved, those of subgraphs too."""
    saved = [item async for item in saver.alist(config)]
    return [
        plain(
            {
                "ns": item.config["configurable"]["checkpoint_ns"],
                "id": item.checkpoint["id"],
                "parent": item.parent_config
                and item.parent_config["configurable"]["checkpoint_id"],
                "values": item.checkpoint["channel_values"],
                "writes": item.pending_writes,
            }
        )
        for item in sorted(saved, key=lambda item: item.checkpoint["id"])
    ]


def without_ids(value):
    """Replaces each id with a number, in order of appearance, so that two runs can be compared."""
    numbers = {}
    return json.loads(
        re.sub(
            r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}",
            lambda found: f"id{numbers.setdefault(found[0], len(numbers))}",
            json.dumps(value, sort_keys=True),
        )
    )
