"""What is new, whose it is, and what the export takes of it."""

import json
import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt
from temporalio.worker import Worker

from tests.conversations import graphs
from tests.conversations.graphs import (
    Merged,
    Replaced,
    assistant,
    model,
    rows,
    said,
    thread,
    user,
)
from tests.support.agents import chain, prose
from tests.support.codecs import ENCRYPTING
from tests.support.commands import stepstore_command


async def exported(database_url):
    lines = await stepstore_command(database_url, "export", "--format", "conversations")
    found = map(json.loads, lines.out.splitlines())
    return {line["id"]: [each["content"] for each in line["messages"]] for line in found}


async def test_a_copy_never_splices_a_text(run, sql):
    class State(TypedDict):
        out: Annotated[list, operator.add]
        draft: str

    texts = [f"{number}{prose(0, 6000)}" for number in range(3)]

    async def write(state):
        return {"out": [texts[len(state["out"])]], "draft": state["draft"] + "!"}

    builder = chain(write, state=State)
    builder.add_conditional_edges("write", lambda state: "write" if len(state["out"]) < 3 else [])
    await (await run(builder.compile())).ainvoke({"out": [], "draft": texts[0]}, thread("t"))
    assert await sql.column("SELECT delta FROM stepstore.steps ORDER BY step") == [
        {"out": [text], "draft": texts[0] + "!" * count} for count, text in enumerate(texts, 1)
    ]


async def test_old_messages_that_a_node_selects_are_not_listed_again(run, sql):
    given = [(assistant if number % 2 else user)(f"message {number}") for number in range(40)]

    async def select(state):
        return {"messages": [state["messages"][20], state["messages"][5], assistant("new")]}

    await (await run(chain(select, state=Replaced).compile())).ainvoke(
        {"messages": given}, thread("t")
    )
    assert [text for _, text in await said(sql, "t")] == [*(m["content"] for m in given), "new"]


async def test_what_an_entrypoint_returns_of_its_tasks_is_listed_once(run, sql):
    @task
    async def reply(messages):
        return [messages[-1], assistant("ok")]

    @entrypoint()
    async def functional(messages):
        return [*await reply(messages), (await reply(messages))[-1], assistant("bye")]

    await (await run(functional)).ainvoke([user("yes")], thread("t"))
    assert [text for _, text in await said(sql, "t")] == ["yes", "ok", "ok", "bye"]


async def test_the_export_has_no_private_list_and_no_removed_draft(run, sql, database_url):
    class State(TypedDict):
        messages: Annotated[list, add_messages]
        notes: Annotated[list, add_messages]

    async def draft(state):
        notes = [user("Is this rude?"), AIMessage("Polite answer", id="polite")]
        return {"notes": notes, "messages": [assistant("Rude draft")]}

    async def moderate(state):
        return {"messages": [RemoveMessage(id=state["messages"][-1].id), state["notes"][-1]]}

    app = await run(chain(draft, moderate, state=State).compile())
    await app.ainvoke({"messages": "Hi"}, thread("t"))
    assert await exported(database_url) == {"t": ["Hi", "Polite answer"]}
    assert await rows(sql, "SELECT text, state_key FROM stepstore.messages ORDER BY position") == [
        ("Hi", "messages"),
        ("Rude draft", "messages"),
        ("Is this rude?", "notes"),
        ("Polite answer", "messages"),
    ]


async def test_the_export_follows_the_head_and_what_subgraphs_pass_on(run, database_url):
    replies = iter(["One", "Two", "Three", "Again", "Last"])

    async def answer(state):
        return {"messages": [assistant(next(replies))]}

    private = chain(graphs.say_ok, state=Merged).compile()

    async def consult(state):
        await private.ainvoke({"messages": "Private question"})

    builder = StateGraph(Merged).add_node("inner", chain(answer, state=Merged).compile())
    builder.add_node(consult).add_edge(START, "consult").add_edge("consult", "inner")
    app = await run(builder.compile())
    await app.ainvoke({"messages": "Hi"}, thread("t"))
    greeted = (await app.aget_state(thread("t"))).config
    for text in ("This way", "That way"):
        await app.ainvoke({"messages": text}, greeted)
    assert await exported(database_url) == {"t": ["Hi", "One", "That way", "Three"]}

    latest, before_answer = [each async for each in app.aget_state_history(thread("t"), limit=2)]
    state = await app.ainvoke(None, before_answer.config)
    assert await exported(database_url) == {"t": [each.text for each in state["messages"]]}

    await app.ainvoke({"messages": "Back"}, latest.config)
    assert await exported(database_url) == {"t": ["Hi", "One", "That way", "Three", "Back", "Last"]}


@pytest.mark.parametrize("in_one_task", [False, True])
async def test_a_subagents_messages_name_it_and_its_call(in_one_task, run, store, open_store, sql):
    named, unnamed = (
        create_agent(model("Found", "Found"), name="finder"),
        create_agent(model("Sum")),
    )

    @tool
    async def research(topic: str):
        """Asks a subagent."""
        agent = unnamed if topic == "All" else named
        return (await agent.ainvoke({"messages": topic}))["messages"][-1].text

    topics = {"a": "Owls", "b": "Owls", "c": "All"}
    calls = [{"id": id, "name": "research", "args": {"topic": each}} for id, each in topics.items()]
    asking = AIMessage("", tool_calls=calls)
    graph = create_agent(model(asking, "Done"), [research], name="main")
    if in_one_task:
        builder = StateGraph(Merged).add_node("ask", lambda _: {"messages": [asking]})
        builder.add_node("tools", ToolNode([research])).add_edge(START, "ask")
        graph = builder.add_edge("ask", "tools").compile()
    await (await run(graph)).ainvoke({"messages": "Go"}, thread("t"))

    expected = [(id, "finder", text) for id in "ab" for text in ("Owls", "Found")]
    expected += [("c", "research", "All"), ("c", "research", "Sum")]
    query = (
        "SELECT parent_tool_call_id, agent, text FROM stepstore.messages WHERE agent IS NOT NULL"
    )
    assert await rows(sql, f"{query} ORDER BY 1, position") == expected
    calls = "SELECT agent, state_key, status FROM stepstore.tool_calls"
    assert await rows(sql, calls) == [(None, "messages", "success")] * 3

    hidden = await open_store(data_converter=ENCRYPTING)
    await hidden.rekey()
    assert {id for id, _, _ in await rows(sql, query)} == {None}
    later = [m for m in await hidden.history.messages("t", offset=2) if m.agent]
    later.sort(key=lambda m: m.parent_tool_call_id)
    assert [(m.parent_tool_call_id, m.agent, m.text) for m in later] == expected


async def test_a_call_without_a_thread_is_the_root_graphs(store, connect, sql):
    client, graph = await connect(store), create_agent(model("Done"))
    async with Worker(client, task_queue="q", plugins=[store.graphs({"app": graph})]):
        await store.remote("app", client, task_queue="q").ainvoke({"messages": "Go"})
    listed = await rows(sql, "SELECT text, agent FROM stepstore.messages ORDER BY position")
    assert listed == [("Go", None), ("Done", None)]


async def test_parallel_subgraphs_that_ask_and_say_the_same_are_each_listed(run, sql):
    async def ask(state):
        return {"messages": [assistant(interrupt("Go on?"))]}

    inner = chain(graphs.say_ok, ask, state=Merged).compile()
    builder = StateGraph(Merged).add_node("inner", inner)
    app = await run(
        builder.add_conditional_edges(START, lambda s: [Send("inner", s)] * 3).compile()
    )
    for _ in range(2):
        asked = (await app.ainvoke({"messages": [user("yes")]}, thread("t")))["__interrupt__"]
        state = await app.ainvoke(Command(resume={each.id: "ok" for each in asked}), thread("t"))
    assert [text for _, text in await said(sql, "t")] == ["yes", *["ok"] * 6] * 2
    assert len(state["messages"]) == 14
