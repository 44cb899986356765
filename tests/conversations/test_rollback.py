"""A run that is rolled back takes its messages, its edits and its words with it."""

import asyncio

from langchain_core.messages import HumanMessage
from temporalio.worker import Worker

from tests.conversations.graphs import Merged, assistant, rows, thread
from tests.support.agents import chain
from tests.support.servers import eventually


async def test_an_edit_of_a_rolled_back_run_shows_the_earlier_version_again(store, client, sql):
    async def answer(state):
        if state["messages"][-1].text != "Change it":
            return {"messages": [assistant("ok")]}
        return {"messages": [HumanMessage("Wombat", id=state["messages"][0].id)]}

    async def linger(state):
        if state["messages"][-1].text == "Change it":
            await asyncio.Event().wait()

    query = "SELECT text, edited FROM stepstore.messages ORDER BY position"
    plugin = store.graphs({"app": chain(answer, linger, state=Merged)})
    async with Worker(client, task_queue="q", plugins=[plugin]):
        app = store.remote("app", client, task_queue="q")
        await app.ainvoke({"messages": "Hi"}, thread("t"))
        undone = asyncio.create_task(app.ainvoke({"messages": "Change it"}, thread("t")))
        await eventually(
            lambda: sql("SELECT 1 FROM stepstore.messages WHERE text = 'Wombat' AND edited")
        )
        await app.ainvoke({"messages": "Bye"}, thread("t"), if_busy="rollback")
        await asyncio.gather(undone, return_exceptions=True)
    expected = [(text, False) for text in ("Hi", "ok", "Bye", "ok")]
    assert await rows(sql, query) == expected

    # The reconciler now writes that run's steps again.
    await sql(
        "DELETE FROM stepstore._attempt WHERE kind = 'activity' AND graph_run IN "
        "(SELECT id FROM stepstore._graph_run WHERE status = 'rolled_back')"
    )
    await sql(
        "UPDATE stepstore._run SET due_at = now(), reconciled_event = 0, resume_event = 1 "
        "WHERE workflow IS NOT NULL"
    )
    assert (await store.reconcile(client)).corrected
    assert await rows(sql, query) == expected
    assert await store.history.sessions(search="wombat") == []
