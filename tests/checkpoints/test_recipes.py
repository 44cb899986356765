"""Runs the code of docs/recipes.md."""

import re
import sys
from decimal import Decimal
from importlib import import_module
from types import SimpleNamespace

import httpx
import pytest

from stepstore.errors import StepstoreError
from tests.checkpoints import recipe_services
from tests.checkpoints.workflows import Configured
from tests.support.commands import ROOT
from tests.support.servers import appears_in, eventually


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    page = (ROOT / "docs/recipes.md").read_text()
    files = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", page, re.DOTALL))
    assert len(files) == page.count("```python")
    files["models"] = f"from {recipe_services.__name__} import model"
    files["payments"] = f"from {recipe_services.__name__} import refund"
    for name, code in files.items():
        (folder / f"{name}.py").write_text(code)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("AGENT_KEY", "ab" * 32)
        yield SimpleNamespace(**{name: import_module(name) for name in files})
    for name in files:
        del sys.modules[name]


@pytest.fixture
async def client(recipes, store, stack, namespace):
    return await recipes.serve.connect(store, stack.temporal_address)


def chat_worker(recipes, client, *workflows, activities=()):
    graphs = {"chat": recipes.chat.chat_graph()}
    return recipes.serve.worker(client, graphs, [recipes.turns.Turn, *workflows], activities)


async def run(client, workflow, *args):
    return await client.execute_workflow(workflow, args=args, id="w", task_queue="agents")


async def test_one_conversation_moves_through_the_three_shapes(recipes, store, client):
    shape = recipes.one_activity
    activities = [shape.ChatActivities(store).take_turn]
    assert await recipes.plain.say(store, "t", "one") == "one"
    async with chat_worker(recipes, client, shape.OneActivityTurn, activities=activities):
        assert await run(client, "OneActivityTurn", "t", "flaky") == "one flaky"
        assert await run(client, "OneActivityTurn", "t", "two") == "one flaky two"
        assert await run(client, "Turn", "t", "three") == "one flaky two three"
    steps = await store.history.steps("t")
    assert [(step.kind, step.attempt) for step in steps] == [
        *(("graph", 1), ("graph", 2), ("graph", 1), ("activity", 1))
    ]


async def test_a_node_reads_another_thread(recipes, store, client):
    await recipes.plain.say(store, "profile-ada", "likes tea")
    graphs = {"agent": recipes.recall.recall_graph(store)}
    async with recipes.serve.worker(client, graphs, [Configured]):
        state = await run(client, "Configured", {"messages": []}, {"metadata": {"user": "ada"}})
    assert [message["content"] for message in state["messages"]] == ["Known: likes tea"]


@pytest.mark.parametrize("approved", [True, False])
async def test_human_approval(recipes, store, client, approved):
    recipe_services.refunds.clear()
    graphs = {"claim": recipes.approval.claim_graph()}
    async with recipes.serve.worker(client, graphs, [recipes.approval_workflow.Refund]):
        handle = await client.start_workflow("Refund", args=["t", 30], id="w", task_queue="agents")
        asked = await eventually(lambda: recipes.approval.open_questions(store, "t"))
        assert asked == ["Refund 30?"]
        await store.reconcile(client)
        assert (await store.history.session("t")).status == "waiting"
        await handle.signal("decide", approved)
        result = await handle.result()
    assert result.get("receipt") == ("receipt for 30" if approved else None)
    assert recipe_services.refunds == ([30] if approved else [])


async def test_forks(recipes, store, client):
    async with chat_worker(recipes, client, recipes.forks.Continue):
        for text in ("one", "two"):
            await run(client, "Turn", "t", text)
        assert await recipes.forks.ask_instead(store, client, "t", 1, "other") == "one other"
    original = await store.state_at(await store.history.step("t", 2))
    assert original["messages"][-1]["content"] == "one two"


async def test_a_tool_calling_agent(recipes, store, client):
    graphs = {"chat": recipes.agent.agent_graph()}
    async with recipes.serve.worker(client, graphs, [recipes.turns.Turn]):
        assert await run(client, "Turn", "t", "6 times 7?") == "It is 42."
    assert [step.node for step in await store.history.steps("t")] == ["think", "tools", "think"]
    app = recipes.agent.agent_graph().compile(checkpointer=store.checkpointer())
    messages = (await app.aget_state(recipes.chat.thread("t"))).values["messages"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "ai"]


async def test_pydantic_state(recipes, store, client):
    orders = recipes.orders
    order = orders.Order(items=[orders.Item(name="tea", price=Decimal("1.10"))] * 3)
    graphs = {"order": orders.order_graph()}
    async with recipes.serve.worker(client, graphs, [recipes.orders_workflow.Checkout]):
        for _ in range(2):
            result = await run(client, recipes.orders_workflow.Checkout.run, "t", order)
    assert result == orders.Order(items=order.items, total=Decimal("3.30"))
    assert await orders.read_order(store, "t") == result


async def test_encryption(recipes, stack, namespace, store, open_store, sql):
    converter = recipes.encryption.converter
    client = await recipes.serve.connect(store, stack.temporal_address, converter)
    async with chat_worker(recipes, client):
        await run(client, "Turn", "t", "swordfish")
    with_key = await open_store(data_converter=converter)
    assert await recipes.plain.say(with_key, "t", "again") == "swordfish again"
    assert not appears_in(sql.dump(), "swordfish")
    for thread_id in ("t", "new"):
        with pytest.raises(StepstoreError, match="data_converter"):
            await recipes.plain.say(await open_store(), thread_id, "no key")


async def test_a_chat_backend(recipes, store, client):
    transport = httpx.ASGITransport(recipes.backend.backend(store, client))
    async with httpx.AsyncClient(transport=transport, base_url="http://backend") as web:
        async with chat_worker(recipes, client):
            for text in ("one", "two"):
                answer = await web.post("/chats/t", json={"text": text})
        assert answer.json() == {"text": "one two"}
        history = (await web.get("/chats/t")).json()
        assert [message["text"] for message in history] == ["one", "one", "two", "one two"]
        assert (await web.get("/chats")).json() == [{"id": "t", "status": "completed"}]
        await client.start_workflow("Turn", args=["t", "x"], id="chat-t", task_queue="agents")
        assert (await web.post("/chats/t", json={"text": "y"})).status_code == 409
