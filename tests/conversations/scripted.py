"""Graphs that change their conversation as a script in their state says, and a model of them."""

import operator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Annotated, TypedDict

from langchain_core.messages import RemoveMessage, convert_to_messages
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import RetryPolicy
from temporalio.langgraph import graph

from tests.conversations.graphs import QUICK_RETRY, assistant, user
from tests.support.agents import ACTIVITY, IN_WORKFLOW

WORDS = ("ok", "sure", "done")
_tried = set()


class Replaced(TypedDict):
    messages: list
    script: list


class Merged(TypedDict):
    messages: Annotated[list, add_messages]
    script: list


class Added(TypedDict):
    messages: Annotated[list, operator.add]
    script: list


async def work(state):
    (action, *arguments), *rest = state["script"]
    old = state["messages"]
    match action, *arguments:
        case "append", text:
            new = [assistant(text)]
        case "extend", text:
            new = [*old, assistant(text)]
        case "pick", indexes, text:
            new = [*(old[index] for index in indexes), assistant(text)]
        case "name", text:
            new = [*old, assistant(text) | {"id": text}]
        case "rewrite", index, text:
            new = [*old[:index], old[index] | {"content": text}, *old[index + 1 :]]
        case "remove", count:
            new = [RemoveMessage(id=each.id) for each in convert_to_messages(old[:count])]
        case "edit", index, text:
            new = [convert_to_messages(old)[index].model_copy(update={"content": text})]
    return {"messages": new, "script": rest}


async def flaky(state):
    """Its first try at each action fails."""
    (_, name), *rest = state["script"]
    if name not in _tried:
        _tried.add(name)
        raise ConnectionError("Not yet.")
    return await work({**state, "script": rest})


async def call(name, state):
    return await graph(name).compile().ainvoke(state)


async def skip(state):
    return {"script": state["script"][1:]}


async def next_node(state):
    action = state["script"][0][0] if state["script"] else None
    return {None: END, "fail": "flaky", "enter": "inner", "leave": "leave"}.get(action, "work")


STATES = {"replaced": Replaced, "merged": Merged, "added": Added}


def builders(in_temporal):
    """By kind. Temporal's plugin takes no subgraph, so there a node calls one by its name."""
    named = {}
    for (kind, state), depth in product(STATES.items(), range(3)):
        builder = named[kind if depth == 2 else f"{kind}-{depth}"] = StateGraph(state)
        retry = RetryPolicy(initial_interval=0.01, jitter=False)
        retries = {"metadata": ACTIVITY | QUICK_RETRY} if in_temporal else {"retry_policy": retry}
        builder.add_node("work", work, metadata=dict(ACTIVITY))
        builder.add_node("flaky", flaky, **retries)
        builder.add_node("leave", skip, metadata=dict(IN_WORKFLOW))
        if depth:
            inner = f"{kind}-{depth - 1}"
            node = partial(call, inner) if in_temporal else named[inner].compile()
            builder.add_node("inner", node, metadata=dict(IN_WORKFLOW))
        for source in ["work", "flaky", *["inner"] * bool(depth)]:
            builder.add_conditional_edges(source, next_node)
        if depth < 2:
            builder.add_node("enter", skip, metadata=dict(IN_WORKFLOW)).add_edge(START, "enter")
        builder.add_conditional_edges("enter" if depth < 2 else START, next_node)
    return named


@dataclass(eq=False)
class Said:
    role: str
    text: str
    has_id: bool = False


@dataclass
class Model:
    """Writes scripts, and knows what they say."""

    kind: str
    rng: object
    name: str
    said: list = field(default_factory=list)
    state: list = field(default_factory=list)
    count: int = 0

    def turn(self):
        """The user's message, and the script of the answer."""
        self._say("user", self.rng.choice(("yes", "no")))
        return user(self.state[-1].text), self._script(2)

    def _say(self, role, text, **more):
        self.state.append(Said(role, text, **more))
        self.said.append(self.state[-1])
        return text

    def _unique(self):
        self.count += 1
        return f"{self.name} {self.count}"

    def _script(self, depth):
        script = []
        for _ in range(self.rng.randint(1, 3)):
            # With `operator.add`, LangGraph itself doubles the list that a subgraph returns.
            if depth and self.kind != "added" and self.rng.random() < 0.3:
                script += [["enter"], *self._script(depth - 1), ["leave"]]
                continue
            if self.rng.random() < 0.15:
                script.append(["fail", self._unique()])
            script.append(self._action(is_root=depth == 2))
        return script

    def _action(self, is_root):
        rng, state = self.rng, self.state
        named = [index for index, each in enumerate(state) if each.has_id or self.kind == "merged"]
        actions = {
            "added": ["append"],
            "merged": ["append", "append", "extend", "edit", *["remove"] * is_root],
            "replaced": ["extend", "extend", "pick", "pick", "name", *["rewrite"] * bool(named)],
        }
        match action := rng.choice(actions[self.kind]):
            case "append" | "extend":
                return [action, self._say("assistant", rng.choice(WORDS))]
            case "name":
                return [action, self._say("assistant", self._unique(), has_id=True)]
            case "pick":  # Any of the old ones in any order, which covers trimming too.
                indexes = rng.sample(range(len(state)), rng.randint(1, len(state)))
                self.state = [state[index] for index in indexes]
                return [action, indexes, self._say("assistant", self._unique())]
            case "remove":
                del state[: (count := rng.randrange(len(state)))]
                return [action, count]
            case _:
                state[index := rng.choice(named)].text = self._unique()
                return [action, index, state[index].text]
