"""Each pattern gives what plain LangGraph gives, in each way of running it."""

import asyncio
import copy
from itertools import zip_longest
from uuid import uuid4

import pytest
import pytest_asyncio
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from temporalio.client import Client
from temporalio.worker import Worker

from stepstore import Stepstore
from tests.graphs import patterns  # noqa: F401
from tests.graphs.probe import PATTERNS, Probe, calls
from tests.graphs.scripts import SCRIPTS
from tests.graphs.workflows import Follow
from tests.support.servers import Sql, create_namespace, with_database

pytestmark = pytest.mark.asyncio(loop_scope="module")
CONTINUED = {
    *("agent_with_approval", "map_reduce", "max_concurrency", "recursion_limit", "delta_channel"),
    *("async_entrypoint", "parallel_interrupts_resumed_by_id", "state_changed_in_place"),
    "a_failure_in_a_subgraph",
    "a_last_node_that_only_changes_the_state_in_place",
    "a_subgraph_whose_last_node_writes_nothing",
    "an_entrypoint_that_invokes_graphs_in_turn",
    "an_entrypoint_that_does_what_no_checkpoint_keeps",
    "untracked_values_in_sends_and_beside_a_subgraph",
}
"""These also run with a continue-as-new before every activity but the first."""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(stack):
    """A store and a client, with every pattern on a worker that caches and on one that does not."""
    name = f"test_{uuid4().hex}"
    await Sql(stack.database_url)(f"CREATE DATABASE {name} TEMPLATE migrated")
    graphs = {}
    for pattern, build in PATTERNS.items():
        graphs[pattern], SCRIPTS[pattern] = build()
    async with Stepstore(with_database(stack.database_url, name)) as store:
        namespace = await create_namespace(stack.temporal_address)
        client = await Client.connect(
            stack.temporal_address, namespace=namespace, plugins=[store.plugin()]
        )
        options = {"workflows": [Follow], "plugins": [store.graphs(graphs)]}
        async with (
            Worker(client, task_queue="cached", **options),
            Worker(client, task_queue="replayed", max_cached_workflows=0, **options),
        ):
            yield store, client, graphs


@pytest.mark.parametrize("name", PATTERNS)
async def test_it_gives_what_plain_langgraph_gives(served, name):
    store, client, graphs = served
    graph = graphs[name]
    plain = copy.copy(graph.compile() if isinstance(graph, StateGraph) else graph)
    plain.checkpointer = InMemorySaver()
    ways = ["plain", "remote", "cached", "replayed", *(["continued"] if name in CONTINUED else [])]
    threads = {way: f"{way}-{name}" for way in ways}

    def follow(way):
        if way in ("cached", "replayed"):
            args = [name, threads[way]]
            return client.execute_workflow(Follow.run, args=args, id=uuid4().hex, task_queue=way)
        app = plain if way == "plain" else store.remote(name, client, task_queue="cached")
        if way == "continued":
            app.most_events = 1
        return Probe(app, threads[way]).follow(SCRIPTS[name])

    async with asyncio.timeout(100):
        notes = dict(zip(threads, await asyncio.gather(*map(follow, threads)), strict=True))
    assert notes["plain"]
    for way, thread in threads.items():
        for given, expected in zip_longest(notes[way], notes["plain"]):
            assert given == expected, f"{way}\n{given}\n{expected}"
        assert calls[thread] == calls[threads["plain"]], way
