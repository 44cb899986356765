"""A remote graph that a node calls with its own config acts as a subgraph."""

from contextlib import asynccontextmanager

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from stepstore import errors
from tests.graphs.patterns.parts import EMPTY, Log, chain
from tests.graphs.production.support import Nodes, checkpoints_of, per_node, soon, turn
from tests.graphs.support import THREAD
from tests.support.servers import eventually


@pytest.fixture(params=["plain", "temporal"])
def nested(request, backend):
    """Serves a child, and gives the parent that is built around a node which calls it."""

    async def delegate(state, config):
        return turn((await backend.remote("child").ainvoke(state, config))["log"])

    @asynccontextmanager
    async def serve_both(child, around=lambda node: chain(delegate=node)):
        parent = around(delegate)
        async with backend.worker(parent, child=child):
            if request.param == "plain":
                yield parent.compile(checkpointer=backend.store.checkpointer())
            else:
                yield backend.remote()

    return serve_both


def questions(state):
    return [each.value for each in state["__interrupt__"]]


async def test_the_parent_pauses_and_resumes_with_the_remote_graph(nested):
    node = Nodes()
    child = chain(
        draft=node("draft"),
        ask=lambda state: {"log": [interrupt("first?"), interrupt("second?")]},
        confirm=lambda state: turn(interrupt("third?")),
    )
    async with nested(child) as app:
        state = await soon(app.ainvoke(turn("in"), THREAD))
        for question, answer in [("first?", "1"), ("second?", "2"), ("third?", "3")]:
            assert questions(state) == [question]
            state = await soon(app.ainvoke(Command(resume=answer), THREAD))
        assert state == {"log": ["in", ["in", "draft", "1", "2", "3"]]}
        assert node.finished == ["draft"]
        # The next turn is another task, so its call starts afresh.
        assert questions(await soon(app.ainvoke(EMPTY, THREAD))) == ["first?"]
        assert node.finished == ["draft"] * 2


@per_node
async def test_parallel_calls_have_a_thread_each_and_are_resumed_by_id(nested):
    def fanning_out(node):
        builder = StateGraph(Log).add_node("delegate", node)
        return builder.add_conditional_edges(
            START, lambda s: [Send("delegate", turn(n)) for n in "ab"]
        )

    child = chain(ask=lambda state: turn(interrupt(state["log"][0])))
    async with nested(child, fanning_out) as app:
        asked = (await soon(app.ainvoke(EMPTY, THREAD)))["__interrupt__"]
        answers = {each.id: each.value.upper() for each in asked}
        state = await soon(app.ainvoke(Command(resume=answers), THREAD))
    assert state == {"log": [["a", "A"], ["b", "B"]]}


@per_node
async def test_the_calls_thread_is_erased_with_the_parent(nested, backend, sql):
    async def all_are_listed_as_closed():
        counts = ("ExecutionStatus = 'Running'", "ExecutionStatus != 'Running'")
        running, closed = [(await backend.client.count_workflows(each)).count for each in counts]
        return closed and not running

    async with nested(chain(a=Nodes()("private"))) as app:
        await soon(app.ainvoke(EMPTY, THREAD))
    sessions = "SELECT session_id FROM stepstore.sessions"
    assert len(await sql.column(sessions)) == 2
    await eventually(all_are_listed_as_closed)
    await backend.store.erase("thread", backend.client, delete_workflows=True, apply=True)
    assert await sql.column(sessions) == []
    assert await sql.value("SELECT count(*) FROM stepstore.graph_runs") == 0


async def test_a_hold_on_the_parent_covers_the_calls_thread(nested, backend, sql):
    store, sessions = backend.store, "SELECT session_id FROM stepstore.sessions"
    async with nested(chain(a=Nodes()("private"))) as app:
        await soon(app.ainvoke(EMPTY, THREAD))
    await store.reconcile(backend.client)
    (child,) = set(await sql.column(sessions)) - {"thread"}
    await store.hold("thread")
    assert (await store.prune(older_than="0s", apply=True)).kept_held == 2
    with pytest.raises(errors.RefusedError):
        await store.checkpointer().adelete_thread(child)
    with pytest.raises(errors.NotFoundError, match="not held"):
        await store.release(child)
    assert await checkpoints_of(store, child)
