"""A fan-out whose results add up to more than a history may hold."""

import asyncio
import operator
import random
from datetime import timedelta
from pathlib import Path
from typing import Annotated, TypedDict

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    from langgraph.graph import START, StateGraph
    from langgraph.types import Send
    from temporalio.langgraph import graph

GRAPH, BRANCHES, SIZE = "fan-out", 100, 600_000
PATIENCE = timedelta(minutes=3)


def result_of(number):
    return random.Random(number).randbytes(SIZE // 600).hex() * 300


class State(TypedDict):
    folder: str
    attempts: Annotated[list, operator.add]
    text: Annotated[str, lambda old, new: ""]


async def scatter(state):
    return [Send("branch", {"folder": state["folder"], "number": n}) for n in range(BRANCHES)]


async def branch(state):
    """Says that it is at work, and returns once the file `go` is there."""
    Path(state["folder"], str(state["number"])).touch()
    while not Path(state["folder"], "go").exists():
        activity.heartbeat()
        await asyncio.sleep(0.5)
    return {"attempts": [activity.info().attempt], "text": result_of(state["number"])}


def fan_out_graph():
    options = {"start_to_close_timeout": PATIENCE, "heartbeat_timeout": PATIENCE / 6}
    builder = StateGraph(State).add_node(branch, metadata={"execute_in": "activity", **options})
    return builder.add_conditional_edges(START, scatter)


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, folder: str) -> list:
        return (await graph(GRAPH).compile().ainvoke({"folder": folder}))["attempts"]
