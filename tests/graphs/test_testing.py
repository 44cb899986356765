"""`stepstore.testing`, as a user's own project meets it."""

import os
import subprocess
import sys

from tests.support.commands import ROOT

TESTS = """
import pytest
from langgraph.graph import MessagesState, StateGraph
from stepstore.testing import environment

graph = StateGraph(MessagesState).add_node("reply", lambda state: {"messages": "hello"})
graph.set_entry_point("reply")

@pytest.mark.asyncio
async def test_with_the_fixture(stepstore_env):
    async with stepstore_env.worker({"app": graph}):
        app = stepstore_env.remote("app")
        state = await app.ainvoke({"messages": "hi"}, {"configurable": {"thread_id": "t"}})
    assert len(state["messages"]) == 2
    assert len(await stepstore_env.store.history.steps("t")) == 1

@pytest.mark.asyncio
async def test_with_the_context_manager():
    async with environment(threshold=0) as (store, client):
        assert not await store.history.sessions()
        assert not (await client.count_workflows()).count
"""


async def test_each_test_gets_its_own_store_and_leaves_nothing(stack, tmp_path, sql):
    databases = "SELECT datname FROM pg_database ORDER BY 1"
    before = await sql.column(databases)
    (tmp_path / "test_mine.py").write_text(TESTS)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "stepstore.testing"],
        cwd=tmp_path,
        env=os.environ | {"STEPSTORE_HOME": str(stack.home), "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout
    assert await sql.column(databases) == before
