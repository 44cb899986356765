"""A tool call that a person edits at an approval is on record as it ran."""

import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.graph import StateGraph
from langgraph.types import Command

from tests.conversations.graphs import Merged, calling, model, rows, thread
from tests.support.agents import prose
from tests.support.codecs import ENCRYPTING

CALLS = "SELECT name, arguments, status FROM stepstore.tool_calls ORDER BY position"


@tool
def refund(amount: int):
    """Pays back."""
    return "paid"


@tool
def voucher(card: str):
    """Gives a voucher."""
    return "given"


def agent(text="", **options):
    asking = calling("refund", amount=900).model_copy(update={"content": text})
    approval = HumanInTheLoopMiddleware({"refund": True})
    replies = model(asking, "Done", "Bye")
    return create_agent(replies, [refund, voucher], middleware=[approval], **options)


async def converse(app):
    edit = {"type": "edit", "edited_action": {"name": "voucher", "args": {"card": "4111"}}}
    for given in ({"messages": "Refund me"}, Command(resume={"decisions": [edit]})):
        await app.ainvoke(given, thread("t"))
    await app.ainvoke({"messages": "Thanks"}, thread("t"))


async def assert_listed_as_it_ran(store):
    messages = await store.history.messages("t")
    roles = ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert [m.role for m in messages] == roles
    assert [m.position for m in messages if m.edited] == [2]
    assert [(c.name, c.arguments) for c in messages[1].tool_calls] == [
        ("voucher", {"card": "4111"})
    ]


@pytest.mark.parametrize("nested", [False, True])
async def test_an_edited_call_is_listed_as_it_ran(nested, run, store, sql):
    graph = agent()
    if nested:
        graph = StateGraph(Merged).add_node("inner", graph).set_entry_point("inner").compile()
    await converse(await run(graph))
    await assert_listed_as_it_ran(store)
    assert await rows(sql, CALLS) == [("voucher", {"card": "4111"}, "success")]
    asked = next(step for step in await store.history.steps("t") if step.node == "model")
    assert asked.delta["messages"][0]["tool_calls"][0]["args"] == {"amount": 900}


@pytest.mark.parametrize("text", ["", prose(1, 5000)], ids=["short", "long"])
async def test_an_edit_follows_redact_and_a_codec(text, store, open_store, sql):
    def redact(value):
        return json.loads(json.dumps(value).replace("4111", "[card]"))

    await converse(agent(text, checkpointer=store.checkpointer()))
    for options, call in [
        ({"redact": redact}, ("voucher", {"card": "[card]"}, "success")),
        ({"data_converter": ENCRYPTING}, (None, None, "success")),
    ]:
        later = await open_store(**options)
        await later.rekey()
        await assert_listed_as_it_ran(later)
        assert await rows(sql, CALLS) == [call]
        assert await later.history.sessions(search="4111") == []
