"""Each tool call has the arguments that it ran with and its true status, in every form."""

import asyncio
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from tests.conversations.graphs import Merged, assistant, calling, chat, model, rows, thread, user
from tests.support.codecs import ENCRYPTING

CALLS = "SELECT name, arguments, status FROM stepstore.tool_calls"
EDIT = {"type": "edit", "edited_action": {"name": "refund", "args": {"amount": 10}}}


@tool
def refund(amount: int):
    """Pays back."""
    return f"paid {amount}"


async def nothing(state):
    return None


async def assert_ten_were_paid(store, sql):
    assert await rows(sql, CALLS) == [("refund", {"amount": 10}, "success")]
    messages = await store.history.messages("t")
    assert [(m.role, m.edited) for m in messages[:3]] == [
        ("user", False),
        ("assistant", True),
        ("tool", False),
    ]
    assert messages[1].tool_calls[0].arguments == {"amount": 10}
    assert (await store.history.conversation("t"))[1].tool_calls == messages[1].tool_calls
    assert "paid 10" in messages[2].text


@pytest.mark.parametrize("mode", ["per call", "uuid", "exit"])
async def test_a_reviewers_edit_is_on_record(mode, run, store, open_store, sql):
    asking = calling("refund", amount=9000)
    asking.id = str(uuid4()) if mode == "uuid" else None
    options = {"interrupt_mode": "per_call"} if mode == "per call" else {}
    approval = HumanInTheLoopMiddleware({"refund": True}, **options)
    app = await run(create_agent(model(asking, "Done"), [refund], middleware=[approval]))
    answer = EDIT if mode == "per call" else {"decisions": [EDIT]}
    for given in ({"messages": "Refund me"}, Command(resume=answer)):
        await app.ainvoke(given, thread("t"), durability="exit" if mode == "exit" else None)
    await assert_ten_were_paid(store, sql)

    hidden = await open_store(data_converter=ENCRYPTING)
    await hidden.rekey()
    assert await rows(sql, CALLS) == [(None, None, "success")]
    assert (await hidden.history.messages("t"))[1].tool_calls[0].arguments == {"amount": 10}


async def test_a_middlewares_edit_is_on_record(run, store, sql):
    @wrap_tool_call
    async def cap(request, handler):
        return await handler(
            request.override(tool_call=request.tool_call | {"args": {"amount": 10}})
        )

    agent = create_agent(model(calling("refund", amount=9000), "Done"), [refund], middleware=[cap])
    await (await run(agent)).ainvoke({"messages": "Refund me"}, thread("t"))
    await assert_ten_were_paid(store, sql)


async def test_an_edit_in_place_of_a_message_that_had_no_id_is_on_record(run, store, sql):
    def review(state):
        state["messages"][-1].tool_calls[0]["args"]["amount"] = 10
        return {"messages": state["messages"][-1:]}

    builder = StateGraph(Merged).add_sequence(
        [
            ("ask", lambda _: {"messages": [calling("refund", amount=9000).model_dump()]}),
            review,
            ("tools", ToolNode([refund])),
        ]
    )
    app = await run(builder.add_edge(START, "ask").compile())
    await app.ainvoke({"messages": "Refund me"}, thread("t"))
    await assert_ten_were_paid(store, sql)


async def test_calls_with_empty_ids_are_answered_and_timed_apart(run, sql):
    @tool
    async def wait(seconds: float):
        """Waits."""
        await asyncio.sleep(seconds)
        return "waited"

    def asking(*calls):
        return AIMessage("", tool_calls=[{"id": id, "name": "wait", "args": a} for id, a in calls])

    replies = [
        asking(("", {"seconds": 0}), ("", {"seconds": "no"}), ("", {"seconds": 0.001})),
        asking(("slow", {"seconds": 0.2})),
        "Done",
    ]
    app = await run(create_agent(model(*replies), [wait]))
    await app.ainvoke({"messages": "Go"}, thread("t"))
    query = "SELECT arguments, status, duration FROM stepstore.tool_calls ORDER BY result_position"
    found = await rows(sql, query)
    assert [(given["seconds"], status) for given, status, _ in found] == [
        *((0, "success"), ("no", "error"), (0.001, "success"), (0.2, "success"))
    ]
    assert found[-1][2].total_seconds() >= 0.2


SEARCH = {"type": "search", "query": "okapi"}
OPENAI = [
    {"type": "web_search_call", "id": "ws", "status": "completed", "action": SEARCH},
    {"type": "mcp_call", "id": "m", "name": "ask", "arguments": '{"a": 1}', "error": "tapir"},
]
ANTHROPIC = [
    {"type": "server_tool_use", "id": "ws", "name": "web_search", "input": SEARCH},
    {
        "type": "web_search_tool_result",
        "tool_use_id": "ws",
        "content": [{"encrypted_content": "x9"}],
    },
    {"type": "mcp_tool_use", "id": "m", "name": "ask", "input": {}, "partial_json": '{"a": 1}'},
    {"type": "mcp_tool_result", "tool_use_id": "m", "is_error": True, "content": "tapir"},
]


def standard(blocks, provider):
    message = AIMessage(blocks, response_metadata={"model_provider": provider})
    return AIMessage(content_blocks=message.content_blocks)


def pydantic_ai(kind, id, name, **fields):
    return {"part_kind": f"builtin-tool-{kind}", "tool_call_id": id, "tool_name": name, **fields}


PROVIDERS = {
    "openai items": OPENAI,
    "openai blocks": [AIMessage(OPENAI)],
    "openai first format": [AIMessage("", additional_kwargs={"tool_outputs": OPENAI})],
    "openai standard": [standard(OPENAI, "openai")],
    "anthropic": [assistant(ANTHROPIC)],
    "anthropic paused": [assistant(ANTHROPIC[:3]), assistant(ANTHROPIC[3:])],
    "anthropic standard": [standard(ANTHROPIC, "anthropic")],
    "pydantic ai": [
        {
            "kind": "response",
            "parts": [
                pydantic_ai("call", "ws", "web_search", args=SEARCH),
                pydantic_ai("return", "ws", "web_search", content=[]),
                pydantic_ai("call", "m", "ask", args='{"a": 1}'),
                pydantic_ai("return", "m", "ask", content="tapir", outcome="failed"),
            ],
        }
    ],
}


async def test_a_providers_own_tools_are_calls_in_every_form(store, sql):
    for name, messages in PROVIDERS.items():
        await chat(store, name, user("Look"), *messages)
        assert await rows(sql, f"{CALLS} WHERE session_id = $1 ORDER BY name DESC", name) == [
            ("web_search", SEARCH, "success"),
            ("ask", {"a": 1}, "error"),
        ], name
        listed = await store.history.messages(name)
        assert [call.id for each in listed for call in each.provider_calls] == ["ws", "m"]
    assert len(await store.history.sessions(search="okapi tapir")) == len(PROVIDERS)
    assert await store.history.sessions(search="x9") == []


async def test_each_providers_failures_and_open_calls(store, sql):
    failed = {"type": "web_search_tool_result_error", "error_code": "max_uses_exceeded"}
    gemini = [
        {"executableCode": {"code": "1/0"}},
        {"codeExecutionResult": {"outcome": "OUTCOME_FAILED"}},
    ]
    unnamed = [{"id": "", "function": {"name": name, "arguments": "{}"}} for name in ("g", "h")]
    files, nova = {"id": "j", "toolType": "FILE_SEARCH"}, {"toolUseId": "n"}
    given = [
        assistant([ANTHROPIC[0], ANTHROPIC[1] | {"content": failed}]),
        OPENAI[0] | {"id": "open", "status": "searching"},
        {"type": "shell_call", "call_id": "s", "status": "completed", "action": {"commands": []}},
        {"type": "shell_call_output", "call_id": "s", "output": []},
        {"role": "model", "parts": [*gemini, {"functionCall": {"name": "f", "args": {}}}]},
        {
            "role": "user",
            "parts": [{"functionResponse": {"name": "f", "response": {"error": "No"}}}],
        },
        {"role": "model", "parts": [{key: files} for key in ("toolCall", "toolResponse")]},
        assistant(
            [{"toolUse": nova | {"name": "nova"}}, {"toolResult": nova | {"status": "error"}}]
        ),
        assistant(None) | {"tool_calls": unnamed},
        {"role": "tool", "tool_call_id": "", "content": "Yes"},
        {"role": "tool", "tool_call_id": "", "content": "No", "status": "error"},
    ]
    await chat(store, "t", *given, node=nothing)
    assert await rows(
        sql, "SELECT name, status FROM stepstore.tool_calls ORDER BY position, 1"
    ) == [
        ("web_search", "error"),
        ("web_search", "pending"),
        ("shell", "success"),
        ("code_interpreter", "error"),
        ("f", "error"),
        ("file_search", "success"),
        ("nova", "error"),
        ("g", "success"),
        ("h", "error"),
    ]
