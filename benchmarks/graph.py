"""The agent of every workload: one node, which appends one message a step."""

import operator
import time
from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph

CONFIG = {"recursion_limit": 100_000}
script: list[dict] = []
step_times: list[float] = []


class State(TypedDict):
    messages: Annotated[list, operator.add]
    until: int
    offset: int
    """Where in the script this agent goes on after the first message, so that agents differ."""


async def append(state: State) -> dict:
    step_times.append(time.perf_counter())
    count = len(state["messages"])
    return {"messages": [script[count and count + state["offset"]]]}


async def again(state: State) -> str:
    return "append" if len(state["messages"]) < state["until"] else END


def build() -> StateGraph:
    builder = StateGraph(State)
    builder.add_node("append", append, metadata={"execute_in": "activity"})
    builder.add_edge(START, "append")
    builder.add_conditional_edges("append", again)
    return builder
