"""The graph that deploys change, under both settings of `activity_per`.

Each message says which release wrote it, and what its node was given.
"""

import asyncio
import operator
import random
from typing import Annotated, TypedDict
from uuid import uuid4

from langgraph.graph import START, StateGraph

from tests.chaos.agent import ACTIVITY_OPTIONS, digest

CHATS = {"node": "chat-by-node", "run": "chat-by-run"}
SECRET = "chaos-secret-"

_CORE = {"think": ["left", "right"], "left": ["answer"], "right": ["answer"]}
_RELEASES = (
    {START: ["think"], **_CORE, "answer": []},
    {START: ["guard"], "guard": ["think"], **_CORE, "answer": ["review"], "review": []},
    {START: ["screen"], "screen": ["think"], **_CORE, "answer": ["review"], "review": []},
)


def edges_of(release):
    """Deploys add a node at each end, then rename the first, then remove both, and so on."""
    return _RELEASES[release % len(_RELEASES)]


class Notes(TypedDict):
    turns: Annotated[list, operator.add]


async def _take_note(state):
    await asyncio.sleep(0.2)


def _node(name, release, subagent):
    async def node(state, config, runtime):
        turn, nonce = state["messages"][-1]["turn"], uuid4().hex
        rng = random.Random(f"{state['topic']}/{name}")
        message = {"from": name, "turn": turn, "release": release, "nonce": nonce}
        # The second chunk comes from a node that a cancel may have overtaken.
        runtime.stream_writer(message)
        await asyncio.sleep(rng.uniform(0.05, 0.5))
        runtime.stream_writer(message)
        if name == "think":
            message = message | {"notes": (await subagent.ainvoke({"turns": [turn]}))["turns"]}
        given = [state["topic"], config["configurable"]["token"], runtime.context["token"]]
        message = message | {"saw": digest(state["messages"]), "given": digest(given)}
        return {"messages": [message | {"text": rng.randbytes(rng.choice([50, 2200])).hex()}]}

    return node


def _graph(release):
    keys = [("messages", Annotated[list, operator.add]), ("topic", str)]
    builder = StateGraph(TypedDict("Chat", dict(keys[::-1] if release % 2 else keys)))
    notes = StateGraph(Notes).add_node("note", _take_note).add_edge(START, "note")
    subagent = notes.compile(checkpointer=True)
    for name, following in edges_of(release).items():
        if name != START:
            builder.add_node(name, _node(name, release, subagent))
        for each in following:
            if each != "answer":
                builder.add_edge(name, each)
    return builder.add_edge(["left", "right"], "answer").compile()


def chat_plugins(store, release):
    return [
        store.graphs({name: _graph(release)}, activity_per=per, activity_options=ACTIVITY_OPTIONS)
        for per, name in CHATS.items()
    ]
