"""Messages of every form and graphs of every shape, on a plain graph."""

import json
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from langgraph_swarm import create_handoff_tool, create_swarm

from stepstore.conversations.openai_format import to_openai
from tests.conversations import graphs
from tests.conversations.graphs import (
    Merged,
    Replaced,
    assistant,
    calling,
    chat,
    model,
    rows,
    said,
    thread,
    user,
)
from tests.support.agents import chain, prose


async def nothing(state):
    return None


OPENAI_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
PARTS = [
    {"part_kind": "text", "content": "One"},
    {"part_kind": "tool-call", "tool_name": "f", "args": '{"a": 1}', "tool_call_id": "c"},
]
FORMS = {
    "openai": [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url"}]},
        {"role": "assistant", "content": "One", "tool_calls": [OPENAI_CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "Two"},
    ],
    "anthropic": [
        ("system", "Be brief"),
        "Hi",
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "text", "text": "One"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c", "content": [{"text": "Two"}]},
            ],
        },
    ],
    "responses": [
        {"type": "message", "role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "Two"},
    ],
    "bedrock": [
        {"role": "system", "content": [{"text": "Be brief"}]},
        {"role": "user", "content": [{"text": "Hi"}]},
        {
            "role": "assistant",
            "content": [
                {"text": "One"},
                {"toolUse": {"toolUseId": "c", "name": "f", "input": {"a": 1}}},
            ],
        },
        {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": "c", "content": [{"text": "Two"}]}}],
        },
    ],
    "pydantic": [
        {
            "kind": "request",
            "parts": [
                {"part_kind": "system-prompt", "content": "Be brief"},
                {"part_kind": "user-prompt", "content": "Hi"},
            ],
        },
        {"kind": "response", "parts": PARTS},
        {
            "kind": "request",
            "parts": [{"part_kind": "tool-return", "tool_call_id": "c", "content": "Two"}],
        },
    ],
}


async def test_every_form_reads_alike_in_sql_and_exactly(store, sql):
    for name, messages in FORMS.items():
        await chat(store, name, *messages, node=nothing)
        reply = "" if name == "responses" else "One"
        expected = [("system", "Be brief"), ("user", "Hi"), ("assistant", reply), ("tool", "Two")]
        assert await said(sql, name) == expected, name
        exported = to_openai(await store.history.messages(name))
        assert exported[3] == {"role": "tool", "tool_call_id": "c", "content": "Two"}, name
        (call,) = exported[2]["tool_calls"]
        assert (call["id"], json.loads(call["function"]["arguments"])) == ("c", {"a": 1})
    calls = await rows(sql, "SELECT name, arguments, status FROM stepstore.tool_calls")
    assert calls == [("f", {"a": 1}, "success")] * len(FORMS)
    ids = "SELECT DISTINCT tool_call_id FROM stepstore.tool_calls"
    assert await rows(sql, ids) == [("c",)]


async def test_calls_with_no_id_are_answered_in_order(store, sql):
    calls = [{"text": None, "function_call": {"name": "f", "args": {"a": n}}} for n in (1, 2)]
    results = [{"functionResponse": {"name": "f", "response": {"b": n}}} for n in (1, 2)]
    gemini = [
        {"role": "model", "parts": [{"text": "Hm", "thought": True}, *calls]},
        {"role": "user", "parts": results},
    ]
    older = [
        assistant(None) | {"function_call": {"name": "g", "arguments": '{"a": 3}'}},
        {"role": "function", "name": "g", "content": '{"b": 3}'},
    ]
    await chat(store, "t", *gemini, *older, node=nothing)
    query = "SELECT arguments, result_position FROM stepstore.tool_calls ORDER BY 2"
    assert await rows(sql, query) == [({"a": 1}, 2), ({"a": 2}, 3), ({"a": 3}, 5)]
    exported = to_openai(await store.history.messages("t"))
    ids = [call["id"] for each in exported for call in each.get("tool_calls", ())]
    assert [each["content"] for each in exported] == [
        None,
        '{"b": 1}',
        '{"b": 2}',
        None,
        '{"b": 3}',
    ]
    assert [each["tool_call_id"] for each in exported if each["role"] == "tool"] == ids
    assert len(set(ids) - {None}) == 3


async def test_refusals_custom_tools_and_failures(store, sql):
    custom = {"id": "c", "type": "custom", "custom": {"name": "shell", "input": "ls"}}
    failure = {"part_kind": "tool-return", "tool_call_id": "c", "outcome": "failed"}
    again = {
        "part_kind": "retry-prompt",
        "tool_name": None,
        "tool_call_id": "x",
        "content": "Again",
    }
    given = [
        AIMessage("", additional_kwargs={"refusal": "No"}),
        assistant([{"type": "refusal", "refusal": "Never"}]),
        assistant(None) | {"tool_calls": [custom]},
        {"kind": "request", "parts": [failure | {"content": [{"type": "flight"}]}, again]},
    ]
    await chat(store, "t", *given, node=nothing)
    assert await said(sql, "t") == [
        *(("assistant", text) for text in ("No", "Never", "")),
        ("tool", '[{"type": "flight"}]'),
        ("user", "Again"),
    ]
    calls = await rows(sql, "SELECT name, arguments, status FROM stepstore.tool_calls")
    assert calls == [("shell", "ls", "error")]


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_messages_under_other_keys_are_listed_once(durability, run, sql):
    class State(TypedDict, total=False):
        documents: list
        history: list
        last: dict

    async def answer(state):
        documents = [{"about": {"number": number}} for number in range(3000)]
        reply = assistant("ok")
        return {"documents": documents, "history": [*state["history"], reply], "last": reply}

    app = await run(chain(answer, state=State).compile())
    state = {"history": []}
    for _ in range(2):
        given = {"history": [*state["history"], user("yes")]}
        state = await app.ainvoke(given, thread("t"), durability=durability)
    assert await said(sql, "t") == graphs.YES_OK * 2


async def test_a_question_precedes_its_answer_when_only_the_exit_is_saved(run, sql):
    app = await run(create_agent(model("One", "Two", "Three"), []))
    for text in ("yes", "yes", "no"):
        await app.ainvoke({"messages": text}, thread("t"), durability="exit")
    assert [text for _, text in await said(sql, "t")] == ["yes", "One", "yes", "Two", "no", "Three"]


async def test_words_may_come_again_after_trimming_when_only_the_exit_is_saved(run, sql):
    answers = iter(["One", "Two", "Three"])

    async def answer(state):
        old = [RemoveMessage(id=message.id) for message in state["messages"][:-1]]
        return {"messages": [*old, AIMessage(next(answers))]}

    app = await run(chain(answer, state=Merged).compile())
    for _ in range(3):
        await app.ainvoke({"messages": "yes"}, thread("t"), durability="exit")
    assert [text for _, text in await said(sql, "t")] == [
        "yes",
        "One",
        "yes",
        "Two",
        "yes",
        "Three",
    ]


async def test_a_late_result_is_exported_after_its_call(store):
    cancelled = {"role": "tool", "tool_call_id": "call-book", "content": "Cancelled"}
    await chat(store, "t", calling("book"), user("Never mind"), cancelled)
    exported = to_openai(await store.history.messages("t"))
    assert [each["content"] for each in exported] == [None, "Cancelled", "Never mind", "ok"]


async def test_a_summary_is_listed_but_not_exported(store, sql):
    summary = SummarizationMiddleware(model("Sum"), trigger=("messages", 3), keep=("messages", 1))
    saver = store.checkpointer()
    agent = create_agent(model("One", "Two"), [], middleware=[summary], checkpointer=saver)
    for text in ("a", "b"):
        await agent.ainvoke({"messages": text}, thread("t"))
    assert len(await said(sql, "t")) == 5
    exported = to_openai(await store.history.messages("t"))
    assert [each["content"] for each in exported] == ["a", "One", "b", "Two"]


async def test_odd_messages_fail_no_node_and_stay_text(store, sql):
    broken_call = {"id": "c", "function": {"name": "f", "arguments": '{"a": \\u0000'}}
    odd = [
        None,
        {"role": ["user"], "content": "no role"},
        {"role": "user", "type": {}, "content": {"a": b"bytes"}, "id": [1], "tool_calls": 3},
        {"role": "assistant", "content": [None, 4, {"type": []}], "tool_calls": [5, broken_call]},
        user("nul \0 and '); DROP TABLE x; --"),
        user("start " + prose(1, 5_000_000)[:50_000] + " QK7P2M " + "x" * 5_000_000),
    ]
    await chat(store, "t", *odd)
    listed = await said(sql, "t")
    assert [role for role, _ in listed] == ["user", "assistant", "user", "user", "assistant"]
    assert listed[2][1] == "nul \N{SYMBOL FOR NULL} and '); DROP TABLE x; --"
    assert len(listed[3][1]) == 1025
    complete = await rows(sql, "SELECT text_complete FROM stepstore.messages ORDER BY position")
    assert [flag for (flag,) in complete][2:] == [False, False, True]
    assert [m.text for m in await store.history.messages("t")][2:4] == [
        each["content"] for each in odd[4:]
    ]
    ((arguments, status),) = await rows(sql, "SELECT arguments, status FROM stepstore.tool_calls")
    assert (arguments, status) == ('{"a": \\u0000', "pending")
    for word in ("START", "qk7p2m"):
        assert len(await store.history.sessions(search=word)) == 1


async def test_messages_beyond_the_cut_of_a_large_delta_keep_their_text(store, sql):
    texts = [f"{number} {prose(number, 1000)}" for number in range(300)]
    await chat(store, "t", *map(user, texts), node=nothing)
    assert [text for _, text in await said(sql, "t")] == texts


async def test_a_swarm_lists_each_call_once(run, sql):
    @tool
    def book(seat: str):
        """Books a seat."""
        return f"booked {seat}"

    handoff = create_handoff_tool(agent_name="bob")
    alice = create_agent(model(calling(handoff.name)), [handoff], name="alice")
    bob = create_agent(model(calling("book", seat="1A"), "Done", "Bye"), [book], name="bob")
    swarm = create_swarm([alice, bob], default_active_agent="alice")
    app = await run(swarm.compile())
    for text in ("Book it", "Thanks"):
        state = await app.ainvoke({"messages": text}, thread("t"))

    listed = await rows(sql, "SELECT text, message_id FROM stepstore.messages ORDER BY position")
    assert [text for text, _ in listed] == [m.text for m in state["messages"]]
    # Under `store.graphs` a tool's result gets its id only in the workflow.
    assert all(
        id in (m.id, m.type == "tool" and None)
        for (_, id), m in zip(listed, state["messages"], strict=True)
    )
    calls = await rows(sql, "SELECT name, status FROM stepstore.tool_calls ORDER BY position")
    assert calls == [(handoff.name, "success"), ("book", "success")]


async def test_a_subagent_is_listed_but_not_exported(run, store, sql):
    researcher = create_agent(model("Found it"))

    @tool
    async def research(topic: str):
        """Asks the subagent."""
        return (await researcher.ainvoke({"messages": topic}))["messages"][-1].text

    replies = model(calling("research", topic="Owls"), "Done")
    agent = await run(create_agent(replies, [research]))
    await agent.ainvoke({"messages": "Go"}, thread("t"))
    assert [text for _, text in await said(sql, "t")] == [
        *("Go", "", "Owls", "Found it", "Found it", "Done")
    ]
    exported = to_openai(await store.history.conversation("t"))
    assert [each["role"] for each in exported] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("prompt", [str, HumanMessage, lambda text: [user(text)]])
async def test_a_subagent_may_be_told_the_same_again(prompt, store, sql):
    researcher = create_agent(model("Found", "Found"))

    @tool
    async def research(topic: str):
        """Asks the subagent."""
        await researcher.ainvoke({"messages": prompt(topic)})
        return "Sent"

    replies = [each for _ in range(2) for each in (calling("research", topic="Owls"), "Done")]
    agent = create_agent(model(*replies), [research], checkpointer=store.checkpointer())
    for _ in range(2):
        await agent.ainvoke({"messages": [user("Owls")]}, thread("t"))
    turn = ["Owls", "", "Owls", "Found", "Sent", "Done"]
    assert [text for _, text in await said(sql, "t")] == turn * 2


async def test_images_and_files_are_exported(store):
    inline = "data:image/png;base64,QQ=="
    image = {"type": "image_url", "image_url": {"url": inline}}
    forms = [
        image,
        {"type": "image", "base64": "QQ==", "mime_type": "image/png"},
        {"type": "image", "url": inline},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QQ=="}},
        {"type": "input_image", "image_url": inline},
    ]
    document = {"type": "file", "base64": "QQ==", "mime_type": "application/pdf"}
    others = [
        {"type": "input_file", "file_id": "f1"},
        {"type": "audio", "base64": "QQ==", "mime_type": "audio/wav"},
        {"type": "text-plain", "text": "Notes"},
    ]
    await chat(store, "t", user(["See", *forms, document, *others, {"type": ["odd"]}, 5]))
    assert to_openai(await store.history.messages("t"))[0]["content"] == [
        {"type": "text", "text": "See"},
        *[image] * len(forms),
        {"type": "file", "file": {"file_data": "data:application/pdf;base64,QQ=="}},
        {"type": "file", "file": {"file_id": "f1"}},
        {"type": "input_audio", "input_audio": {"data": "QQ==", "format": "wav"}},
        {"type": "text", "text": "Notes"},
    ]


async def test_a_subgraph_and_an_entrypoint_pass_on_messages_with_no_id(store, sql):
    outer = StateGraph(Replaced)
    outer.add_node("inner", chain(graphs.whole_list, state=Replaced).compile())
    outer.add_edge(START, "inner")
    app, history = outer.compile(checkpointer=store.checkpointer()), []

    @task
    async def reply(messages):
        return assistant("ok")

    @entrypoint(checkpointer=store.checkpointer())
    async def functional(messages, *, previous=None):
        messages = [*(previous or []), *messages]
        return [*messages, await reply(messages)]

    for _ in range(3):
        history = (await app.ainvoke({"messages": [*history, user("yes")]}, thread("t")))[
            "messages"
        ]
        await functional.ainvoke([user("yes")], thread("f"))
    assert await said(sql, "t") == await said(sql, "f") == graphs.YES_OK * 3


async def test_edits_updates_commands_and_exit_durability(store, sql):
    app = chain(graphs.ask, state=Merged).compile(checkpointer=store.checkpointer())
    await app.ainvoke({"messages": HumanMessage("Frist", id="1")}, thread("t"))
    await app.aupdate_state(thread("t"), {"messages": [HumanMessage("First", id="1")]}, START)
    await app.ainvoke(None, thread("t"))
    (asked,) = (await app.aget_state(thread("t"))).interrupts
    answer = {asked.id: {"verdict": "yes"}}
    await app.ainvoke(Command(resume=answer, update={"messages": [user("And this")]}), thread("t"))
    listed = await rows(sql, "SELECT text, edited FROM stepstore.messages ORDER BY position")
    assert listed == [
        ("First", True),
        ("And this", False),
        ("answered yes", False),
    ]
    assert [e.value for e in await store.history.inputs("t") if e.kind == "resume"] == [answer]

    app = chain(graphs.say_ok, state=Replaced).compile(checkpointer=store.checkpointer())
    await app.ainvoke({"messages": [user("yes")]}, thread("u"))
    await app.aupdate_state(thread("u"), {"messages": [assistant("ok"), user("more")]})
    assert await said(sql, "u") == [*graphs.YES_OK, ("user", "more")]

    app = chain(graphs.say_ok, state=Merged).compile(checkpointer=store.checkpointer())
    for _ in range(2):
        await app.ainvoke({"messages": [user("yes")]}, thread("exit"), durability="exit")
    assert await said(sql, "exit") == graphs.YES_OK * 2


async def test_redact_covers_text_calls_inputs_and_search(open_store, sql):
    def redact(update):
        shown = [m for m in update["messages"] if m["role"] != "system"]
        return json.loads(json.dumps({"messages": shown}).replace("4111", "[card]"))

    store = await open_store(redact=redact)
    call = {"id": "c", "function": {"name": "pay", "arguments": '{"card": "4111"}'}}
    given = [{"role": "system", "content": "Rules"}, user("Use 4111"), assistant(None)]
    given[2]["tool_calls"] = [call]
    await chat(store, "t", *given, user_id="u1")
    assert [text for _, text in await said(sql, "t")] == [None, "Use [card]", "", "ok"]
    assert [m.text for m in await store.history.messages("t")] == ["Rules", "Use 4111", "", "ok"]
    kept = await graphs.all_copies(sql)
    assert not any(word in kept for word in ("4111", "Rules"))
    assert await store.history.sessions(search="4111") == []
    (session,) = await store.history.sessions(search="card")
    assert session.labels == {}


@pytest.mark.parametrize("size", [10, 6000])
@pytest.mark.parametrize(
    ("redact", "texts"),
    [
        (lambda value: {} if value.get("access", {}).get("private") else value, [None] * 4),
        (lambda value: {"messages": value["messages"][-1:]}, [None, "yes", None, "ok"]),
    ],
    ids=["by a flag", "by place"],
)
async def test_what_redact_drops_for_its_surroundings_stays_out(
    redact, texts, size, open_store, sql
):
    class State(graphs.Added):
        access: dict

    async def answer(state):
        replies = [assistant(f"SECRET {prose(1, size)}"), assistant("ok")]
        return {"access": state["access"], "messages": replies}

    store = await open_store(redact=redact)
    app = chain(answer, state=State).compile(checkpointer=store.checkpointer())
    given = {"access": {"private": True}, "messages": [user("SECRET"), user("yes")]}
    await app.ainvoke(given, thread("t"))
    assert [text for _, text in await said(sql, "t")] == texts
    assert "SECRET" not in await graphs.all_copies(sql)
    assert len(await store.history.messages("t")) == 4


async def test_a_copy_leaves_out_what_the_input_held(store, open_store, sql):
    class State(TypedDict):
        messages: list
        files: dict

    async def edit(state):
        number = len(state["messages"])
        files = state["files"] | {f"{number % 5}.txt": prose(number, 1000)}
        return {"messages": [*state["messages"], AIMessage(prose(-number, 400))], "files": files}

    builder = chain(edit, state=State)
    builder.add_conditional_edges("edit", lambda s: "edit" if len(s["messages"]) < 20 else [])
    app = builder.compile(checkpointer=store.checkpointer())
    state = await app.ainvoke({"messages": [], "files": {}}, thread("t"))

    first, *_, last = await store.history.steps("t")
    assert first.delta_complete
    assert not last.delta_complete
    assert (len(last.delta["messages"]), list(last.delta["files"])) == (1, ["4.txt"])
    assert (await store.history.delta(last))["files"] == state["files"]
    assert [text for _, text in await said(sql, "t")] == [m.text for m in state["messages"]]

    # A `redact` that comes later reaches each message, and brings no old one back.
    def shout(value):
        return {"messages": [m | {"content": m["content"].upper()} for m in value["messages"]]}

    later = await open_store(redact=shout)
    assert [(await later.rekey()).copies for _ in range(2)] == [20, 0]
    assert len((await store.history.steps("t"))[-1].delta["messages"]) == 1
    assert [text for _, text in await said(sql, "t")] == [m.text.upper() for m in state["messages"]]


async def test_a_copied_thread_has_its_conversation(store, sql):
    await chat(store, "t", user("yes"), user_id="u1")
    await store.checkpointer().acopy_thread("t", "copy")
    assert await said(sql, "copy") == graphs.YES_OK
    assert (await store.history.session("copy")).labels == {"user_id": "u1"}
