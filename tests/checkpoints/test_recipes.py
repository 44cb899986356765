"""Runs the programs of the tutorial and the guides: the blocks whose first line names a file."""

import asyncio
import json
import re
import sys
from importlib import import_module
from types import SimpleNamespace

import httpx
import pytest
from langchain_core.messages import RemoveMessage
from temporalio.worker import Worker

from stepstore.errors import StepstoreError
from tests.checkpoints import recipe_services
from tests.support.commands import ROOT
from tests.support.servers import appears_in, eventually

GUIDES = "graphs runs chat-backend workflows temporal-plugin checkpoints once encryption"
PAGES = ["tutorial", *(f"guides/{name}" for name in GUIDES.split())]
THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in PAGES)
    files = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", pages, re.DOTALL))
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
async def client(recipes, store, namespace):
    return await recipes.chat.connect(store)


async def say(app, text, thread_id="t"):
    state = await app.ainvoke({"messages": text}, {"configurable": {"thread_id": thread_id}})
    return state["messages"][-1].text


def plain(recipes, store):
    return recipes.chat.builder.compile(store.checkpointer())


def remote(store, client, name="chat"):
    return store.remote(name, client, task_queue="agents")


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


async def test_the_guides_programs(recipes, store, namespace, database_url, monkeypatch, capsys):
    monkeypatch.setenv("STEPSTORE_DATABASE_URL", database_url)
    for program, printed in [
        (recipes.chat, "Hello\n"),
        (recipes.follow, "Hello"),
        (recipes.plain, "Hello Wait\n"),
        (recipes.booking, "Bought a ticket.\n('T1', '12A')\n"),
    ]:
        await program.main()
        assert capsys.readouterr().out == printed


async def test_one_conversation_moves_through_the_three_shapes(recipes, store, client):
    assert await say(plain(recipes, store), "one") == "one"
    async with recipes.chat.worker(store, client), recipes.turns.worker(client):
        app = remote(store, client)
        assert await say(app, "two") == "one two"
        turn = client.execute_workflow("Turn", args=["t", "three"], id="w", task_queue="turns")
        assert await turn == "one two three"
        assert await say(app, "four") == "one two three four"
        steps = await store.history.steps("t")
        assert [step.kind for step in steps] == ["graph", *["activity"] * 3]

        earlier = await store.config_at(steps[0])
        fork = await app.aupdate_state(earlier, {"messages": "other"}, as_node="__start__")
        assert (await app.ainvoke(None, fork))["messages"][-1].text == "one other"
    assert (await store.state_at(steps[1]))["messages"][-1]["content"] == "one two"


@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_human_approval(recipes, store, client, answer):
    async def questions():
        state = await remote(store, client, "refund").aget_state(THREAD)
        return [asked.value for asked in state.interrupts]

    recipe_services.refunds.clear()
    graphs = store.graphs({"refund": recipes.approval.refund_graph()})
    workflows = [recipes.approval_workflow.Refund]
    async with Worker(client, task_queue="agents", workflows=workflows, plugins=[graphs]):
        handle = await client.start_workflow("Refund", args=["t", 30], id="w", task_queue="agents")
        assert await eventually(questions) == ["Refund 30?"]
        await store.reconcile(client)
        assert (await store.history.session("t")).status == "waiting"
        await handle.signal("decide", answer)
        assert await handle.result() == ("receipt for 30" if answer == "yes" else None)
    assert recipe_services.refunds == ([30] if answer == "yes" else [])


async def test_encryption(recipes, namespace, store, open_store, sql):
    converter = recipes.encryption.converter
    with_key = await open_store(data_converter=converter)
    client = await recipes.chat.connect(with_key)
    async with recipes.chat.worker(with_key, client):
        await say(remote(with_key, client), "swordfish")
    without_client = await open_store(data_converter=converter)
    assert await say(plain(recipes, without_client), "again") == "swordfish again"
    assert not appears_in(sql.dump(), "swordfish")
    for thread_id in ("t", "new"):
        with pytest.raises(StepstoreError, match="data_converter"):
            await say(plain(recipes, store), "no key", thread_id)


async def test_a_chat_backend(recipes, store, client):
    def events(response):
        found = re.findall(r"event: (.*)\nid: (.*)\ndata: (.*)\n\n", response.text)
        return [(name, json.loads(data)) for name, _, data in found], found[-1][1]

    transport = httpx.ASGITransport(recipes.backend.backend(store, client))
    async with (
        httpx.AsyncClient(transport=transport, base_url="http://backend") as web,
        recipes.chat.worker(store, client),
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

        app = remote(store, client)
        last = (await app.aget_state(THREAD)).values["messages"][-1]
        await app.aupdate_state(THREAD, {"messages": [RemoveMessage(last.id)]})
        assert (await web.get("/chats/t")).json() == history[:-1]
