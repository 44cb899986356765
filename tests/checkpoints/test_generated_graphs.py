"""Both savers hold what InMemorySaver holds, for generated graphs and each durability."""

import asyncio
from typing import Any

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from temporalio import workflow

import stepstore
from tests.checkpoints import generated
from tests.checkpoints.scenarios import Log
from tests.checkpoints.workflows import thread
from tests.support.agents import serving

SEEDS = range(8)


@workflow.defn(sandboxed=False, failure_exception_types=[Exception])
class Generated:
    @workflow.run
    async def run(self, seed: int, durability: str) -> Any:
        return await generated.run(seed, stepstore.WorkflowSaver(), durability, str(seed))


async def compare(found, seed, durability):
    # InMemorySaver also gets values that can still change. It is right only if the graph awaits each
    # put, and no reducer changes a value in place.
    expected = await generated.run(seed, InMemorySaver(), "sync", "t", in_place=False)
    assert found["stops"] == expected["stops"], seed
    if durability != "exit":
        assert found["checkpoints"] == expected["checkpoints"], seed


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
async def test_checkpointer(store, durability):
    for seed in SEEDS:
        found = await generated.run(seed, store.checkpointer(), durability, str(seed))
        await compare(found, seed, durability)


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
async def test_workflow_saver(client, durability):
    async with serving(client, workflows=[Generated]) as queue:
        for seed in SEEDS:
            found = await client.execute_workflow(
                Generated.run, args=[seed, durability], id=str(seed), task_queue=queue
            )
            await compare(found, seed, durability)


@pytest.mark.parametrize("style", ["async", "sync"])
async def test_a_rerun_from_before_a_join_reaches_it(store, style):
    builder = StateGraph(Log)
    for name in ("a", "b1", "b2", "join"):
        builder.add_node(name, lambda _, name=name: {"log": [name]})
    builder.add_edge(START, "a").add_edge(START, "b1").add_edge("b1", "b2")
    app = builder.add_edge(["a", "b2"], "join").compile(store.checkpointer())
    if style == "sync":
        result = await asyncio.to_thread(app.invoke, {"log": []}, thread("t"))
    else:
        result = await app.ainvoke({"log": []}, thread("t"))
    (early,) = [state async for state in app.aget_state_history(thread("t"), filter={"step": 1})]
    assert await app.ainvoke(None, early.config) == result == {"log": ["a", "b1", "b2", "join"]}
