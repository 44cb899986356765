"""Each pattern gives what plain LangGraph gives, in each way of running it."""

import asyncio
import copy
from contextvars import ContextVar
from itertools import zip_longest
from uuid import uuid4

import pytest
import pytest_asyncio
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

from stepstore import Stepstore
from stepstore.graphs.runner import whole_run
from stepstore.graphs.runner.live_run import LiveRun
from stepstore.graphs.runner.live_runs import LiveRuns
from tests.graphs import patterns  # noqa: F401
from tests.graphs.probe import PATTERNS, Probe, calls
from tests.graphs.scripts import SCRIPTS
from tests.graphs.workflows import Follow
from tests.support.servers import Sql, create_namespace, with_database

pytestmark = pytest.mark.asyncio(loop_scope="module")
WAYS = {
    "remote": "node",
    "thrown": "node",
    "continued": "node",
    "cached": "node",
    "replayed": "replayed",
    "whole": "run",
    "whole-thrown": "run",
}
"""The task queue of each. `cached` and `replayed` call the graph from a workflow."""
CONTINUED = {
    *("agent_with_approval", "map_reduce", "max_concurrency", "recursion_limit", "delta_channel"),
    *("parallel_interrupts_resumed_by_id", "state_changed_in_place", "a_failure_in_a_subgraph"),
}
"""These also run with a continue-as-new after each activity, and in a cached workflow."""
ONLY_IN_MEMORY = {"state_changed_in_place", "changed_in_place_to_equal_values"}
"""A whole run that moves to another worker loses their changes in place, as a resume does."""


class SaverWithoutSecrets(InMemorySaver):
    """As under store.graphs, its metadata takes only the labels from `configurable`."""

    def put(self, config, *arguments):
        kept = ("thread_id", "checkpoint_ns", "checkpoint_id", "user_id", "tenant_id")
        configurable = {k: v for k, v in config["configurable"].items() if k in kept}
        return super().put(config | {"configurable": configurable}, *arguments)


class WithoutExit:
    """A plain graph on which, as under store.graphs, durability="exit" acts as "sync"."""

    def __init__(self, graph):
        self._graph = graph

    def __getattr__(self, name):
        def call(*arguments, **options):
            if options.get("durability") == "exit":
                options["durability"] = "sync"
            return getattr(self._graph, name)(*arguments, **options)

        return call


def throw_loops_away(patch):
    """On a thread whose name says so, no loop outlives the first nodes that it starts."""
    keep, working, drive = LiveRuns.keep, LiveRun.working, whole_run._drive
    has_started = ContextVar("has_started")

    def keep_or_drop(live_runs, live):
        live_runs.drop(live) if "thrown" in live.row.thread else keep(live_runs, live)

    async def drive_briefly(live, fence):
        has_started.set(live.__dict__.setdefault("has_started", asyncio.Event()))
        await drive(live, fence)

    def work_and_leave(live, *arguments):
        if "thrown" in live.row.thread:
            live.__dict__.setdefault("has_started", asyncio.Event()).set()
        return working(live, *arguments)

    patch.setattr(LiveRuns, "keep", keep_or_drop)
    patch.setattr(LiveRun, "working", work_and_leave)
    patch.setattr(whole_run, "_drive", drive_briefly)
    patch.setattr(activity, "wait_for_worker_shutdown", lambda: has_started.get().wait())
    is_suggested = "is_continue_as_new_suggested"
    patch.setattr(workflow.Info, is_suggested, lambda info: "continued-" in info.workflow_id)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(stack):
    """A store and a client, with every pattern on each kind of worker."""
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

        def worker(queue, activity_per, **options):
            plugins = [store.graphs(graphs, activity_per=activity_per)]
            return Worker(client, task_queue=queue, workflows=[Follow], plugins=plugins, **options)

        with pytest.MonkeyPatch.context() as patch:
            throw_loops_away(patch)
            async with (
                worker("node", "node"),
                worker("replayed", "node", max_cached_workflows=0),
                worker("run", "run"),
            ):
                yield store, client, graphs


@pytest.mark.parametrize("name", PATTERNS)
async def test_it_gives_what_plain_langgraph_gives(served, name):
    store, client, graphs = served
    graph = graphs[name]
    plain = copy.copy(graph.compile() if isinstance(graph, StateGraph) else graph)
    plain.checkpointer = SaverWithoutSecrets()
    left_out = dict.fromkeys(["continued", "cached"], name not in CONTINUED)
    left_out["whole-thrown"] = name in ONLY_IN_MEMORY
    threads = {way: f"{way}-{name}" for way in ("plain", *WAYS) if not left_out.get(way)}

    def follow(way):
        if way in ("cached", "replayed"):
            options = {"args": [name, threads[way]], "id": uuid4().hex, "task_queue": WAYS[way]}
            return client.execute_workflow(Follow.run, **options)
        app = (
            WithoutExit(plain)
            if way == "plain"
            else store.remote(name, client, task_queue=WAYS[way])
        )
        return Probe(app, threads[way]).follow(SCRIPTS[name])

    async with asyncio.timeout(100):
        notes = dict(zip(threads, await asyncio.gather(*map(follow, threads)), strict=True))
    assert notes["plain"]
    for way, thread in threads.items():
        for given, expected in zip_longest(notes[way], notes["plain"]):
            assert given == expected, f"{way}\n{given}\n{expected}"
        assert calls[thread] == calls[threads["plain"]], way
