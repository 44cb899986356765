"""Graphs made from a seed, with every kind of channel, and what a saver holds after running one."""

import json
import operator
import random
import re
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels import AnyValue, EphemeralValue, Topic, UntrackedValue
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.graph.message import add_messages
from langgraph.types import Command, Send, interrupt

from tests.checkpoints.scenarios import plain


def state_class(in_place):
    def extend(old, new):
        return operator.iadd(old if in_place else list(old), new)

    def merge(old, new):
        return operator.ior(old if in_place else dict(old), new)

    def extend_all(old, writes):
        return extend(old, [item for write in writes for item in write])

    fields = {
        "added": Annotated[list, operator.add],
        "extended": Annotated[list, extend],
        "first_write": Annotated[
            Any, extend
        ],  # It has no empty value, so it keeps its first write.
        "merged": Annotated[dict, merge],
        "topic": Annotated[list, Topic(str)],
        "gathered": Annotated[list, Topic(str, accumulate=True)],
        "delta": Annotated[list, DeltaChannel(extend_all, snapshot_frequency=3)],
        "messages": Annotated[list, add_messages],
        "any": Annotated[str, AnyValue],
        "passing": Annotated[str, EphemeralValue(str, guard=False)],
        "untracked": Annotated[str, UntrackedValue(str, guard=False)],
        "last": list,
    }
    return TypedDict("State", fields, total=False)


SHARED = ["added", "extended", "first_write", "merged", "topic", "gathered", "delta", "messages"]
SHARED += ["any", "passing", "untracked"]


def update(channels, text):
    values = {
        "merged": {text: [text]},
        "messages": [AIMessage(text, id=text)],
        **dict.fromkeys(["topic", "gathered", "any", "passing", "untracked"], text),
    }
    return {name: values.get(name, [text]) for name in channels}


def build(rng, in_place, depth=0):
    """Layers of nodes. Edges and joins may skip layers, so a join can wait for several steps."""
    builder, earlier = StateGraph(state_class(in_place)), []

    def node(name, channels, asks=False, sends=0):
        async def run(state):
            text = f"{name} {state.get('n', len(state.get('added', ())))}"
            if asks:
                text += interrupt(name)
            to = [Send("sent", {"n": n, "text": "shared " * 700}) for n in range(sends)]
            return Command(update=update(channels, text), goto=to)

        return run

    def calling(child):
        async def call(state):
            return {"added": (await child.ainvoke({"added": ["in"]}))["added"][-1:]}

        return call

    builder.add_node("sent", node("sent", rng.sample(SHARED, 2)))
    for layer in range(rng.randint(2, 4 - 2 * depth)):
        names = [f"n{depth}{layer}{index}" for index in range(rng.randint(1, 3 - depth))]
        for name in names:
            channels = rng.sample(SHARED, 4) + (["last"] if name.endswith("00") else [])
            action = node(name, channels, rng.random() < 0.15, rng.choice([0, 0, 0, 3]))
            if depth == 0 and rng.random() < 0.2:
                action = calling(build(rng, in_place, 1).compile())
            builder.add_node(name, action, defer=bool(earlier) and rng.random() < 0.15)
            if not earlier:
                builder.add_edge(START, name)
            elif len(earlier) > 1 and rng.random() < 0.6:
                builder.add_edge([earlier[-1], rng.choice(earlier[:-1])], name)
            else:
                builder.add_edge(rng.choice(earlier[-2:]), name)
        earlier += names
    return builder


async def run(seed, saver, durability, thread, *, in_place=True):
    """Two turns. Gives the state at each stop, and every checkpoint."""
    app = build(random.Random(seed), in_place).compile(checkpointer=saver)
    config, stops = {"configurable": {"thread_id": thread}}, []
    for turn in ("one", "two"):
        given = {"added": [turn]}
        while given:
            await app.ainvoke(given, config, durability=durability)
            state = await app.aget_state(config)
            state.values.pop("untracked", None)  # LangGraph keeps it only under "exit".
            stops.append(_text([state.values, state.next, [i.value for i in state.interrupts]]))
            given = state.interrupts and Command(resume={i.id: turn for i in state.interrupts})
    saved = [each async for each in saver.alist(config)]
    steps = {each.checkpoint["id"]: each.metadata["step"] for each in saved}
    return {"stops": stops, "checkpoints": sorted(_describe(each, steps) for each in saved)}


def _describe(saved, steps):
    def numbers(versions):
        return {name: int(str(version).partition(".")[0]) for name, version in versions.items()}

    checkpoint, parent = saved.checkpoint, saved.parent_config
    return _text(
        {
            "at": [saved.config["configurable"]["checkpoint_ns"], saved.metadata["step"]],
            "parent": parent and steps[parent["configurable"]["checkpoint_id"]],
            "values": checkpoint["channel_values"],
            "versions": numbers(checkpoint["channel_versions"]),
            "seen": {node: numbers(seen) for node, seen in checkpoint["versions_seen"].items()},
            "writes": sorted(_text(write[1:]) for write in saved.pending_writes),
        }
    )


def _text(value):
    def ordered(item):
        if isinstance(item, set):
            return sorted(item)
        if isinstance(item, Send):
            return [item.node, item.arg["n"], len(item.arg["text"])]
        return plain(item)

    text = json.dumps(value, sort_keys=True, default=ordered)
    return re.sub(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", "id", text)
