"""`adelete_thread` takes the content of a thread's steps with it."""

import asyncio
from functools import partial

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt
from temporalio import workflow
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.langgraph import graph

from stepstore import WorkflowSaver
from stepstore.errors import ConfigurationError, StepstoreError
from tests.checkpoints.scenarios import Log
from tests.checkpoints.workflows import thread
from tests.graphs.conftest import serve  # noqa: F401
from tests.support.agents import Job, chain, run_agent, serving
from tests.support.servers import eventually

USAGE = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
KEPT = "SELECT node, attempt, started_at, ended_at FROM stepstore.steps ORDER BY started_at"
REWIND_RECONCILER = (
    "UPDATE stepstore._run SET passes = 0, due_at = now(), reconciled_event = 0, resume_event = 1"
)


async def tells(state):
    return {"log": [AIMessage("private", usage_metadata=USAGE).model_dump()]}


async def asks(state):
    return {"log": [interrupt("private?")]}


async def asks_again(state):
    return await asks(state)


async def fails(state):
    raise ValueError("private")


async def assert_no_content(store, sql):
    for step in await store.history.steps("t"):
        history = store.history
        assert (await history.delta(step), await history.input(step)) == (None, None)
        assert await history.interrupts(step) == []
        assert await history.error(step) in (None, "ValueError")
    assert await sql.value("SELECT count(*) FROM stepstore._pin") == 0
    assert "private" not in str(await sql.column("SELECT a::text FROM stepstore._attempt a"))
    assert (await store.history.session("t")).status != "waiting"


@pytest.mark.parametrize("how", ["adelete_thread", "aprune"])
async def test_content_goes_and_timings_stay(store, sql, how):
    saver = store.checkpointer()
    app = chain(tells, asks, asks_again, state=Log).compile(checkpointer=saver)
    await app.ainvoke({"log": []}, thread("t"))
    await app.ainvoke(Command(resume="private"), thread("t"))
    before = await sql(KEPT)
    await (saver.aprune(["t"], strategy="delete") if how == "aprune" else saver.adelete_thread("t"))
    await assert_no_content(store, sql)
    assert await sql(KEPT) == before
    assert await sql.value("SELECT total_tokens FROM stepstore.token_usage") == 3
    statuses = [step.status for step in await store.history.steps("t")]
    assert statuses == ["completed", "interrupted", "completed", "cancelled"]

    await app.ainvoke({"log": []}, thread("t"))
    assert (await store.history.steps("t"))[4].delta["log"][0]["content"] == "private"
    assert (await store.history.session("t")).status == "waiting"


@pytest.mark.parametrize("last", [asks, fails])
async def test_reconciling_does_not_bring_it_back(store, client, sql, last):
    builder = chain(tells, last, state=Log, retry_policy=RetryPolicy(maximum_attempts=1))
    job = Job({"log": []}, "t", "workflow")
    if last is fails:
        with pytest.raises(WorkflowFailureError):
            await run_agent(client, builder, job)
    else:
        await run_agent(client, builder, job)
    # As if no pass had been made yet, and one step's own write had failed.
    await sql("DELETE FROM stepstore._attempt WHERE node = 'tells'")
    await sql("UPDATE stepstore._attempt SET pass = 0")
    await sql(REWIND_RECONCILER)
    await store.checkpointer().adelete_thread("t")
    assert (await store.reconcile(client, everything=True)).failures == {}
    assert [step.node for step in await store.history.steps("t")] == ["tells", last.__name__]
    await assert_no_content(store, sql)

    await run_agent(client, chain(tells, state=Log), job, "next")
    assert (await store.history.steps("t"))[-1].delta["log"][0]["content"] == "private"


def pausing(reached, released):
    """A graph that waits when told to, and then passes its state to a subgraph."""

    async def waits(state):
        if state["log"][-1] == "wait":
            reached.set()
            await released.wait()
        return {"log": [f"after {state['log'][0]}"]}

    async def repeats(state):
        return {"log": [state["log"][0]]}

    async def calls(state):
        return await inner.ainvoke({"log": state["log"][:1]})

    inner = chain(repeats, state=Log).compile()
    return chain(waits, calls, state=Log)


async def assert_nothing_private(sql):
    for table in ("_pin", "_checkpoint", "_message"):
        assert await sql.value(f"SELECT count(*) FROM stepstore.{table}") == 0
    assert "private" not in str(await sql("SELECT * FROM stepstore._attempt"))


@pytest.mark.parametrize("way", ["sync", "async", "exit", "remote"])
async def test_a_run_under_way_does_not_bring_it_back(serve, open_store, sql, way):  # noqa: F811
    reached, released = asyncio.Event(), asyncio.Event()
    builder = pausing(reached, released)

    async def is_stored():
        return (await app.aget_state(thread("t"))).next == ("waits",)

    async with serve(builder) as served:
        app, options = (
            builder.compile(checkpointer=served.store.checkpointer()),
            {"durability": way},
        )
        if way == "remote":
            app, options = served.remote(), {}
        await app.ainvoke({"log": ["private"]}, thread("t"), **options)
        turn = asyncio.create_task(app.ainvoke({"log": ["wait"]}, thread("t"), **options))
        await reached.wait()
        if way == "async":
            await eventually(is_stored)
        await (await open_store()).checkpointer().adelete_thread("t")
        released.set()
        with pytest.raises(StepstoreError, match="was deleted"):
            await turn
        assert (await app.aget_state(thread("t"))).values == {}
        await assert_nothing_private(sql)

        for words in ("new", "again"):
            state = await app.ainvoke({"log": [words]}, thread("t"), **options)
        assert state["log"][0] == "new"
        assert (await app.aget_state(thread("t"))).values == state


@workflow.defn(sandboxed=False)
class TwoTurns:
    @workflow.run
    async def run(self, durability: str, first: str, second: str) -> None:
        app = graph("agent").compile(checkpointer=WorkflowSaver(memory=True))
        await app.ainvoke({"log": ["private"]}, thread("t"), durability=durability)
        for words in (first, second):
            await app.ainvoke({"log": [words]}, thread("t"), durability=durability)


async def deletes_when_told(state):
    if state["log"][-1] == "delete":
        await DELETER[0].adelete_thread("t")
    return {"log": [f"after {state['log'][0]}"]}


async def repeats_the_first(state):
    return {"log": [state["log"][0]]}


DELETER = []


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
async def test_nor_do_the_next_activities_of_a_workflow(store, client, sql, durability):
    DELETER[:] = [store.checkpointer()]
    builder = chain(deletes_when_told, repeats_the_first, state=Log)
    async with serving(client, builder, workflows=[TwoTurns]) as queue:
        run = partial(client.execute_workflow, TwoTurns.run, task_queue=queue)
        with pytest.raises(WorkflowFailureError):
            await run(args=[durability, "delete", "more"], id="deleted")
        await assert_nothing_private(sql)
        await sql("DELETE FROM stepstore._attempt WHERE kind = 'activity'")
        await sql(REWIND_RECONCILER)
        assert (await store.reconcile(client, everything=True)).failures == {}
        assert len(await store.history.steps("t")) >= 3
        await assert_nothing_private(sql)

        await run(args=[durability, "new", "more"], id="afresh")
    assert [step.delta for step in await store.history.steps("t")][-6:] == 3 * [
        {"log": ["after private"]},
        {"log": ["private"]},
    ]


async def test_one_id_is_not_taken_for_a_list_of_its_characters(store):
    saver = store.checkpointer()
    await chain(tells, state=Log).compile(checkpointer=saver).ainvoke({"log": []}, thread("1"))
    for call in (saver.aprune("12", strategy="delete"), saver.adelete_for_runs("12")):
        with pytest.raises(ConfigurationError, match=r"\['12'\]"):
            await call
    assert await saver.aget_tuple(thread("1"))


async def test_words_that_come_again_are_listed_again(store, open_store):
    async def answers(state):
        return {"messages": [AIMessage("Hello")]}

    app = chain(answers, state=MessagesState).compile(checkpointer=store.checkpointer())
    for _ in range(2):
        await app.ainvoke({"messages": "Hi"}, thread("t"), durability="exit")
        assert [each.text for each in await store.history.messages("t")] == ["Hi", "Hello"]
        await (await open_store()).checkpointer().adelete_thread("t")
