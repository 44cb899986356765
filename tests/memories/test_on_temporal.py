"""A node's writes are credited to its session, however its graph runs."""

import pytest
from langgraph.store.memory import InMemoryStore
from temporalio.worker import Worker

from tests.memories.support import Note, all_keys, remembering, say
from tests.support.agents import Job, chain, run_agent


@pytest.mark.parametrize("activity_per", ["node", "run"])
async def test_under_store_graphs(store, client, activity_per):
    memories = store.memories()
    graphs = {"ours": remembering(memories), "theirs": remembering(InMemoryStore())}
    plugin = store.graphs(graphs, activity_per=activity_per)
    async with Worker(client, task_queue="queue", plugins=[plugin]):
        ours, theirs = (store.remote(name, client, task_queue="queue") for name in graphs)
        await say(ours, "thread", user_id="ann")
        await say(ours, None, user_id="ann")
        await say(theirs, "elsewhere", user_id="bo")
    assert await all_keys(memories) == ["no thread", "thread"]
    assert (await store.erase("thread")).memories == 1
    plan = await store.erase("elsewhere")
    assert "InMemoryStore" in plan.not_reached[0]
    assert (await store.erase(labels={"user_id": "bo"})).memories == 0
    sessions = (await store.erase(labels={"user_id": "ann"})).sessions
    assert (await store.erase(also=sessions)).memories == 2


async def test_in_an_activity_under_temporals_plugin(store, client):
    memories = store.memories()

    async def remember(state):
        await memories.aput(("notes",), state["text"], {})
        return {}

    remember.__qualname__ = "remember"  # Temporal's plugin refuses a local function.
    agent = chain(remember, state=Note)
    await run_agent(client, agent, Job({"text": "one"}, "thread", "workflow"), "with")
    await run_agent(client, chain(remember, state=Note), Job({"text": "two"}), "without")
    plan = await store.erase("thread", apply=True)
    assert await all_keys(memories) == ["two"]
    assert "which may be a whole conversation" in plan.not_reached[0]
    assert (await store.erase("without", delete_workflows=True, apply=True)).not_reached == []
    assert await all_keys(memories) == []
