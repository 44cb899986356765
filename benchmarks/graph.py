"""The agent of every workload. It takes one message a step from a script, in one of several shapes."""

import operator
import time
from typing import Annotated, Any, TypedDict

from langchain_core.messages import convert_to_messages
from langgraph.graph import END, START, StateGraph, add_messages

CONFIG = {"recursion_limit": 100_000}
FILES = 20
script: list[dict] = []
stock: list[dict] = []
"""Messages that an agent may start with."""
step_times: list[float] = []

_ACTIVITY = {"execute_in": "activity"}


def _next(state: dict, count: int) -> dict:
    """`offset` says where in the script an agent goes on after the first message."""
    step_times.append(time.perf_counter())
    return script[count and count + state["offset"]]


async def append(state: dict) -> dict:
    return {"messages": [_next(state, len(state["messages"]))]}


async def append_object(state: dict) -> dict:
    messages = convert_to_messages(state["messages"])
    return {"messages": convert_to_messages([_next(state, len(messages))])}


async def return_whole_list(state: dict) -> dict:
    return {"messages": [*state["messages"], _next(state, len(state["messages"]))]}


async def edit_one_file(state: dict) -> dict:
    """Here `messages` maps a file's name to its lines, and all the files are returned."""
    files, count = state["messages"], len(texts(state))
    name = f"file-{count % FILES:02}"
    return {"messages": {**files, name: [*files.get(name, []), _next(state, count)["content"]]}}


async def again(state: dict) -> str:
    found = state["messages"]
    count = sum(map(len, found.values())) if isinstance(found, dict) else len(found)
    return "append" if count < state["until"] else END


def texts(state: dict) -> list[str]:
    """The content of each message so far, whatever the shape."""
    found = state["messages"]
    if isinstance(found, dict):
        lines = [(n, name, text) for name, file in found.items() for n, text in enumerate(file)]
        return [text or "" for *_, text in sorted(lines, key=lambda line: line[:2])]
    return [(each["content"] if isinstance(each, dict) else each.content) or "" for each in found]


def start(shape: str, messages: Any, until: int, offset: int = 0) -> dict:
    empty = {} if shape == "files" else []
    return {"messages": messages or empty, "until": until, "offset": offset}


def _extend(messages: list | None, updates: list[list]) -> list:
    return [*(messages or ()), *(message for update in updates for message in update)]


def _state(channel: Any) -> type:
    return TypedDict("State", {"messages": channel, "until": int, "offset": int})


def build(shape: str = "dicts") -> StateGraph:
    if shape == "delta-channel":
        from langgraph.channels.delta import DeltaChannel

        channel, node = Annotated[list, DeltaChannel(_extend)], append
    else:
        channel, node = {
            "dicts": (Annotated[list, operator.add], append),
            "objects": (Annotated[list, add_messages], append_object),
            "supervisor": (Annotated[list, add_messages], append_object),
            "whole-list": (list, return_whole_list),
            "files": (dict, edit_one_file),
        }[shape]
    state = _state(channel)
    builder = StateGraph(state)
    if shape == "supervisor":
        worker = (
            StateGraph(state).add_node("work", node, input_schema=state).add_edge(START, "work")
        )
        builder.add_node("append", worker.compile())
    else:
        builder.add_node("append", node, input_schema=state, metadata=dict(_ACTIVITY))
    return builder.add_edge(START, "append").add_conditional_edges("append", again)
