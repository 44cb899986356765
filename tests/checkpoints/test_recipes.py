"""Runs the code of docs/guides/recipes.md and docs/tutorial.md."""

import asyncio
import json
import re
import sys
from importlib import import_module
from types import SimpleNamespace

import httpx
import pytest
from langchain_core.messages import RemoveMessage
from langgraph.store.memory import InMemoryStore

from stepstore.errors import StepstoreError
from tests.checkpoints import recipe_services
from tests.support.commands import ROOT
from tests.support.servers import appears_in, eventually


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    page = "".join(
        (ROOT / f"docs/{name}.md").read_text() for name in ("guides/recipes", "tutorial")
    )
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


def chat_worker(recipes, store, client):
    return recipes.serve.worker(store, client, {"chat": recipes.chat.chat_graph()})


async def test_the_tutorial(recipes, store, namespace, database_url, monkeypatch, capsys):
    monkeypatch.setenv("STEPSTORE_DATABASE_URL", database_url)
    worker = asyncio.create_task(recipes.run_worker.main())
    try:
        for program in (recipes.run_plain, recipes.run_remote):
            await program.main()
            assert capsys.readouterr().out == (
                "Approve? {'order': 'A7', 'dollars': 30}\nRefunded 30 dollars for order A7."
            )
    finally:
        worker.cancel()
        await asyncio.wait([worker])
    plain, remote = [await store.history.messages(f"ticket-{number}") for number in (1, 2)]
    assert [m.role for m in remote] == ["user", *["assistant", "tool"] * 2, "assistant"]
    assert [m.text for m in remote] == [m.text for m in plain]


async def test_one_conversation_moves_through_the_three_shapes(recipes, store, client):
    assert await recipes.plain.say(store, "t", "one") == "one"
    async with chat_worker(recipes, store, client), recipes.turns.worker(client):
        assert await recipes.serve.say(store, client, "t", "two") == "one two"
        turn = client.execute_workflow("Turn", args=["t", "three"], id="w", task_queue="turns")
        assert await turn == "one two three"
        assert await recipes.serve.say(store, client, "t", "four") == "one two three four"
    assert [step.kind for step in await store.history.steps("t")] == ["graph", *["activity"] * 3]


async def test_memory_across_threads(recipes, store, client):
    app, user = store.remote("recall", client, task_queue="agents"), recipes.recall.User("ada")
    graphs = {"recall": recipes.recall.recall_graph(InMemoryStore())}
    async with recipes.serve.worker(store, client, graphs):
        for text in ("likes tea", "hello"):
            state = await app.ainvoke({"messages": text}, recipes.chat.thread(text), context=user)
    assert [message.content for message in state["messages"]] == ["hello", "Known: likes tea"]


@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_human_approval(recipes, store, client, answer):
    async def questions():
        app = store.remote("claim", client, task_queue="agents")
        return [
            asked.value for asked in (await app.aget_state(recipes.chat.thread("t"))).interrupts
        ]

    recipe_services.refunds.clear()
    graphs = {"claim": recipes.approval.claim_graph()}
    async with recipes.serve.worker(store, client, graphs, [recipes.approval_workflow.Refund]):
        handle = await client.start_workflow("Refund", args=["t", 30], id="w", task_queue="agents")
        assert await eventually(questions) == ["Refund 30?"]
        await store.reconcile(client)
        assert (await store.history.session("t")).status == "waiting"
        await handle.signal("decide", answer)
        assert await handle.result() == ("receipt for 30" if answer == "yes" else None)
    assert recipe_services.refunds == ([30] if answer == "yes" else [])


async def test_forks(recipes, store, client):
    async with chat_worker(recipes, store, client):
        for text in ("one", "two"):
            await recipes.serve.say(store, client, "t", text)
        assert await recipes.forks.ask_instead(store, client, "t", 1, "other") == "one other"
    original = await store.state_at(await store.history.step("t", 2))
    assert original["messages"][-1]["content"] == "one two"


async def test_encryption(recipes, stack, namespace, store, open_store, sql):
    converter = recipes.encryption.converter
    client = await recipes.serve.connect(store, stack.temporal_address, converter)
    async with chat_worker(recipes, store, client):
        await recipes.serve.say(store, client, "t", "swordfish")
    with_key = await open_store(data_converter=converter)
    assert await recipes.plain.say(with_key, "t", "again") == "swordfish again"
    assert not appears_in(sql.dump(), "swordfish")
    for thread_id in ("t", "new"):
        with pytest.raises(StepstoreError, match="data_converter"):
            await recipes.plain.say(await open_store(), thread_id, "no key")


async def test_a_chat_backend(recipes, store, client):
    def events(response):
        found = re.findall(r"event: (.*)\nid: (.*)\ndata: (.*)\n\n", response.text)
        return [(name, json.loads(data)) for name, _, data in found], found[-1][1]

    transport = httpx.ASGITransport(recipes.backend.backend(store, client))
    async with (
        httpx.AsyncClient(transport=transport, base_url="http://backend") as web,
        chat_worker(recipes, store, client),
    ):
        assert (await web.get("/chats/t")).json() == []
        for text in ("one", "two", "two"):
            answer = await web.put(f"/chats/t/{text}", json={"text": text})
        said, cursor = events(answer)
        assert said == [("text", "one two"), ("done", None)]
        assert (await web.put("/chats/t/two", json={"text": "other"})).status_code == 400
        assert (await web.get("/chats/t/two")).text == answer.text
        rest = await web.get("/chats/t/two", headers={"last-event-id": cursor})
        assert events(rest)[0] == [("done", None)]
        assert events(await web.get("/chats/t/three"))[0] == [("failed", "NotFoundError")]
        assert (await web.delete("/chats/t/two")).json() == {"stopped": False}
        history = (await web.get("/chats/t")).json()
        assert [message["text"] for message in history] == ["one", "one", "two", "one two"]

        app, thread = store.remote("chat", client, task_queue="agents"), recipes.chat.thread("t")
        last = (await app.aget_state(thread)).values["messages"][-1]
        await app.aupdate_state(thread, {"messages": [RemoveMessage(last.id)]})
        assert (await web.get("/chats/t")).json() == history[:-1]
