"""An answer that a step only hands on is no new call, also where no row of its session knows it."""

import itertools
from contextlib import asynccontextmanager
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command

from tests.graphs.conftest import serve  # noqa: F401
from tests.graphs.patterns.parts import EMPTY, Model, calling, chain
from tests.graphs.production.support import thread
from tests.support.rebuilding import lose_rows_and_model_calls

each_way = pytest.mark.parametrize("way", ["saver", "run", "node"])
CALLS = "SELECT count(*) FROM stepstore.model_calls WHERE session_id = $1"
_tokens = itertools.count(1)


def billed(message):
    tokens = next(_tokens)  # Equal counts would pass for a copy of a call that is known.
    usage = {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1}
    fields = {"usage_metadata": usage, "response_metadata": {"model_name": "scripted"}}
    return message.model_copy(update={"id": uuid4().hex, **fields})


def answers(state):
    return {"messages": [billed(AIMessage("ok"))]}


def handing_off(**options):
    @tool
    def hand_off(runtime: ToolRuntime):
        """Hands the conversation to another agent."""
        moved = ToolMessage("moved", tool_call_id=runtime.tool_call_id)
        update = {"messages": [*runtime.state["messages"], moved]}
        return Command(graph=Command.PARENT, update=update)

    model = Model(answer=lambda messages: billed(calling(("hand_off", {}))))
    agent = create_agent(model, [hand_off], **options)
    return chain(MessagesState, agent=agent).compile()


def old_messages(count):
    return [billed(AIMessage(f"old {n}")) for n in range(count)]


@pytest.fixture
def calls_of(serve, open_store, sql):  # noqa: F811
    """How many calls the last turn records, in a copy of a thread that has had the other turns."""

    @asynccontextmanager
    async def running(graph, way):
        if way == "saver":
            async with await open_store() as store:
                yield store, graph.copy({"checkpointer": store.checkpointer()})
        else:
            async with serve(graph, activity_per=way) as served:
                yield served.store, served.remote()
            await served.store.reconcile(served.client)

    async def count(graph, way, first, last):
        async with running(graph, way) as (store, app):
            await app.ainvoke(first, thread())
            await store.checkpointer().acopy_thread("thread", "copy")
            await app.ainvoke(last, thread("copy"))
        return await sql.value(CALLS, "copy")

    return count


@each_way
@pytest.mark.parametrize("checkpointer", [None, False])
async def test_a_tool_that_hands_off_the_state(calls_of, way, checkpointer):
    graph = handing_off(checkpointer=checkpointer)
    assert await calls_of(graph, way, {"messages": old_messages(3)}, {"messages": "hi"}) == 1


async def test_a_handoff_that_the_reconciler_rebuilds(calls_of, monkeypatch):
    lose_rows_and_model_calls(monkeypatch)
    turns = {"messages": old_messages(3)}, {"messages": "hi"}
    assert await calls_of(handing_off(), "node", *turns) == 1


@each_way
async def test_a_node_that_edits_an_answer_in_the_middle(calls_of, way):
    def edit(state):
        return {"messages": [state["messages"][5].model_copy(update={"content": "masked"})]}

    graph = chain(MessagesState, edit=edit, answers=answers).compile()
    assert await calls_of(graph, way, {"messages": old_messages(60)}, {"messages": "hi"}) == 1


@each_way
async def test_a_subgraph_that_returns_its_own_memory(calls_of, way):
    inner = chain(MessagesState, answers=answers).compile(checkpointer=True)

    async def ask(state):
        return {"log": (await inner.ainvoke({"messages": "hi"}))["messages"][1:-2]}

    assert await calls_of(chain(ask=ask).compile(), way, EMPTY, EMPTY) == 1


@each_way
async def test_an_entrypoint_that_returns_its_previous_answers(calls_of, way):
    @entrypoint()
    async def chat(text, *, previous=None):
        return [*(previous or ()), billed(AIMessage(text))]

    assert await calls_of(chat, way, "one", "two") == 1
