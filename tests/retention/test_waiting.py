"""Prune spares a session that someone has yet to resume."""

import asyncio

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from stepstore.errors import ConfigurationError
from tests.retention.support import save, session_ids, talk
from tests.retention.workflows import UNCACHED, Patient, is_waiting
from tests.support.agents import Job, chain, run_agent, serving
from tests.support.codecs import ENCRYPTING
from tests.support.servers import eventually

CONFIG = {"configurable": {"thread_id": "thread"}}


async def draft(state):
    return {"messages": [AIMessage("A draft")]}


async def ask(state):
    return {"messages": [interrupt("Send it?")]}


async def send(state):
    return {"messages": [AIMessage("Sent")]}


async def fail(state):
    raise ValueError("It failed.")


async def hang(state):
    await asyncio.Event().wait()


def line(*nodes):
    return chain(*nodes, state=MessagesState)


def around(subgraph):
    builder = StateGraph(MessagesState).add_node("inner", subgraph).add_node(draft)
    return builder.add_edge(START, "inner").add_edge(START, "draft")


def joined(**options):
    builder = StateGraph(MessagesState).add_node("a", draft).add_node("b", draft)
    builder.add_node(send, **options).add_edge(["a", "b"], "send")
    return builder.add_edge(START, "a").add_edge(START, "b")


def fanned():
    return line(draft).add_node(send).add_conditional_edges("draft", lambda s: [Send("send", s)])


BEFORE = {"interrupt_before": ["send"]}
PAUSES = {
    "interrupt": (line(draft, ask), {}),
    "before": (line(draft, send), BEFORE),
    "after": (line(draft, send), {"interrupt_after": ["draft"]}),
    "before a join": (joined(), BEFORE),
    "before a deferred join": (joined(defer=True), BEFORE),
    "before a Send": (fanned(), BEFORE),
    "interrupt in a subgraph": (around(line(draft, ask).compile()), {}),
    "before in a subgraph": (around(line(draft, send).compile(**BEFORE)), {}),
}


FORGET_STATUSES = "DELETE FROM stepstore._thread"
"""Leaves threads as revision 0001 stored them."""


@pytest.mark.parametrize("has_status", [True, False])
@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_a_paused_thread_stays_until_it_is_resumed(store, sql, durability, has_status):
    for name, (builder, breakpoints) in PAUSES.items():
        app = builder.compile(checkpointer=store.checkpointer(), **breakpoints)
        config = {"configurable": {"thread_id": name}}
        await app.ainvoke({"messages": [HumanMessage("Hi")]}, config, durability=durability)
        if not has_status:
            await sql(FORGET_STATUSES)
        for options in ({}, {"content_only": True}, {"content_only": True, "keep_checkpoints": 1}):
            plan = await store.prune(older_than="0s", apply=True, **options)
            assert (plan.sessions, plan.kept_waiting) == (0, 1), name
        await store.prune(older_than="0s", keep_checkpoints=1, apply=True)

        answer = Command(resume="Sent") if "interrupt" in name else None
        result = await app.ainvoke(answer, config, durability=durability)
        texts = [message.content for message in result["messages"]]
        assert (texts[0], "Sent" in texts) == ("Hi", True), name
        assert (await store.prune(older_than="0s", apply=True)).examples == [name]


async def test_an_entrypoint_and_an_edited_pause_wait_too(store, sql):
    @entrypoint(checkpointer=store.checkpointer())
    async def approve(text):
        return interrupt(text)

    await approve.ainvoke("Send it?", {"configurable": {"thread_id": "entrypoint"}})
    app = line(draft, send).compile(checkpointer=store.checkpointer(), **BEFORE)
    await app.ainvoke({"messages": []}, CONFIG)
    await app.aupdate_state(CONFIG, {"messages": ["An edit"]})
    assert (await store.prune(older_than="0s", apply=True)).kept_waiting == 2
    await store.prune(older_than="0s", include_waiting=True, apply=True)
    assert await session_ids(sql) == []


async def test_a_thread_that_failed_was_seeded_or_missed_a_join_is_not_waiting(store):
    def run(builder, thread):
        app = builder.compile(checkpointer=store.checkpointer())
        return app.ainvoke({"messages": []}, {"configurable": {"thread_id": thread}})

    with pytest.raises(ValueError, match="It failed"):
        await run(line(draft, fail), "failed")
    await run(line(draft).add_node(ask).add_node(send).add_edge(["draft", "ask"], "send"), "join")
    app = line(draft).compile(checkpointer=store.checkpointer())
    await app.aupdate_state(CONFIG, {"messages": ["A profile"]}, as_node=START)
    assert (await store.prune(older_than="0s")).sessions == 3


@pytest.mark.parametrize(("node", "kept"), [(ask, 1), (hang, 0)])
async def test_a_terminated_run_leaves_it_waiting_only_if_it_was(client, store, sql, node, kept):
    started = "SELECT 1 FROM stepstore.steps WHERE node = 'hang'"
    async with serving(client, chain(node), workflows=[Patient], **UNCACHED) as queue:
        job = Job({"messages": []}, "thread", "workflow")
        run = await client.start_workflow(Patient.run, job, id="run", task_queue=queue)
        await eventually(lambda: is_waiting(run) if kept else sql(started))
        await run.terminate()
    await store.reconcile()
    assert await sql.value("SELECT status FROM stepstore.sessions") == "terminated"
    plan = await store.prune(older_than="0s")
    assert (plan.kept_waiting, plan.sessions) == (kept, 1 - kept)


async def test_without_checkpoints_its_steps_decide(client, store):
    await run_agent(client, chain(ask), Job({"messages": []}, "thread", "memory"))
    assert (await store.prune(older_than="0s")).kept_waiting == 1


async def test_a_thread_that_cannot_be_read_stays(store, open_store, sql):
    await talk(await open_store(data_converter=ENCRYPTING), "encoded", namespace="encoded")
    assert (await store.prune(older_than="0s", namespace="encoded")).sessions == 1
    await sql(FORGET_STATUSES)
    with pytest.raises(ConfigurationError, match=r"STEPSTORE_DATA_CONVERTER.*--include-waiting"):
        await store.prune(older_than="0s", namespace="encoded", apply=True)
    await save(store, "damaged", "text")
    await sql("UPDATE stepstore._blob SET body = 'damaged'")
    assert (await store.prune(older_than="0s", apply=True)).kept_unreadable == 1
    assert await session_ids(sql) == ["damaged", "encoded"]
