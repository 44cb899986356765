"""A step's delta is what LangGraph's `updates` stream gives, whatever the node returned."""

import json
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.graph import START, StateGraph
from langgraph.types import CachePolicy, Command, Overwrite
from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from temporalio.converter import DataConverter
from temporalio.langgraph._activity import ActivityOutput

from stepstore.history_sink.nodes import outcome_of
from tests.checkpoints.workflows import thread
from tests.support.agents import IN_WORKFLOW, Job, chain, run_agent
from tests.support.commands import stepstore_command


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    n: int


class Update(BaseModel):
    log: list


def reply(text):
    return {"role": "assistant", "content": text, "usage": {"input_tokens": 1, "output_tokens": 2}}


TWO = [
    Command(update={"log": [reply("first")], "n": 1}),
    Command(update={"log": [reply("second")]}),
]
SHAPES = {
    "two commands": TWO,
    "two keys": [Command(update={"log": [1]}), Command(update={"n": 1}), Command()],
    "commands and dicts": [{"log": [1]}, Command(update={"log": [2]})],
    "pairs": Command(update=[("log", [1]), ("n", 1)]),
    "repeated pairs": Command(update=[("log", [1]), ("log", [2])]),
    "overwrite": {"log": Overwrite([1])},
    "model": Update(log=[1]),
    "models": [Command(update=Update(log=[1])), Command(update=Update(log=[2]))],
}


def returning(result, **options):
    return StateGraph(State).add_node("node", lambda _: result, **options).add_edge(START, "node")


def streamed(result):
    (chunk,) = returning(result).compile().stream({"log": []}, stream_mode="updates")
    return to_jsonable_python(chunk["node"])


async def test_graph_cached_and_update_steps(store):
    for name, result in SHAPES.items():
        builder = returning(result, cache_policy=CachePolicy())
        app = builder.compile(checkpointer=store.checkpointer(), cache=InMemoryCache())
        for turn in "ab":
            await app.ainvoke({"log": []}, thread(name + turn))
        await app.aupdate_state(thread(name + "b"), result, as_node="node")
        steps = [step for turn in "ab" for step in await store.history.steps(name + turn)]
        assert [step.kind for step in steps] == ["graph", "cached", "update"]
        for step in steps:
            assert step.delta == await store.history.delta(step) == streamed(result), name


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.filterwarnings(
    "ignore:If you're using Pydantic"
)  # Temporal's advice on its converter.
def test_an_activitys_output(name):
    field = "langgraph_command" if isinstance(SHAPES[name], Command) else "result"
    output = ActivityOutput(**{field: SHAPES[name]})
    (payload,) = DataConverter.default.payload_converter.to_payloads([output])
    assert outcome_of(json.loads(payload.data))[1] == streamed(SHAPES[name])


async def in_workflow(state):
    return TWO


async def in_activity(state):
    return Command(update=[("log", [reply("third")]), ("log", [reply("fourth")])])


async def test_steps_of_a_workflow(store, client, sql, database_url):
    builder = chain((in_workflow, IN_WORKFLOW), in_activity, state=State)
    await run_agent(client, builder, Job({"log": []}, "t", "workflow"))
    steps = await store.history.steps("t")
    expected = [streamed(TWO), streamed(await in_activity({}))]
    assert [step.delta for step in steps] == expected
    assert [await store.history.delta(step) for step in steps] == expected
    assert await sql.value("SELECT total_tokens FROM stepstore.token_usage") == 6
    assert (await stepstore_command(database_url, "show", "t")).code == 0
    shown = await stepstore_command(database_url, "show", "t", "--step", 1)
    assert "first" in shown.out and "second" in shown.out
