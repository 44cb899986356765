"""A session's status and error say what is so, however its graph is run."""

import asyncio
import threading
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.errors import GraphRecursionError, InvalidUpdateError
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from temporalio import workflow
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.langgraph import graph
from temporalio.worker import Worker

from stepstore import StepstoreError
from stepstore.checkpoints import keep_alive
from tests.retention.test_waiting import PAUSES, ask, draft, fail, line, send
from tests.retention.workflows import UNCACHED
from tests.support.agents import Job, chain, config_for, saver_for, serving
from tests.support.codecs import ENCRYPTING
from tests.support.commands import stepstore_command
from tests.support.servers import appears_in, eventually

EMPTY = {"messages": []}
SECRET = "card 4111"


def thread(name, **more):
    return {"configurable": {"thread_id": name}, **more}


async def shown(store, name):
    session = await store.history.session(name)
    return session.status, session.error


async def waiting(sql):
    """The view lists each session once, and finds the waiting ones with and without a filter."""
    rows = await sql("SELECT session_id, status FROM stepstore.sessions ORDER BY 1")
    assert len(rows) == await sql.value("SELECT count(*) FROM stepstore._session")
    found = await sql.column(
        "SELECT session_id FROM stepstore.sessions WHERE status = 'waiting' ORDER BY 1"
    )
    assert found == [row["session_id"] for row in rows if row["status"] == "waiting"]
    return found


@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
async def test_a_plain_graph_waits_at_each_kind_of_pause(store, sql, durability):
    for name, (builder, breakpoints) in PAUSES.items():
        app = builder.compile(checkpointer=store.checkpointer(), **breakpoints)
        await app.ainvoke(EMPTY, thread(name), durability=durability)
        assert await waiting(sql) == [name]
        answer = Command(resume="Sent") if "interrupt" in name else None
        await app.ainvoke(answer, thread(name), durability=durability)
        assert await shown(store, name) == ("completed", None)


@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_a_graph_that_only_seems_to_stop_is_completed(store, durability):
    handled = StateGraph(MessagesState).add_node(fail, error_handler=draft).add_edge(START, "fail")
    for name, app in {
        "after the last": line(draft).compile(store.checkpointer(), interrupt_after=["draft"]),
        "handled": handled.compile(store.checkpointer()),
    }.items():
        await app.ainvoke(EMPTY, thread(name), durability=durability)
        assert (await app.aget_state(thread(name))).next == ()
        assert await shown(store, name) == ("completed", None)

    @task
    async def consult(text):
        return interrupt(text)

    @entrypoint(checkpointer=store.checkpointer())
    async def approve(text):
        return [await consult(text), await consult("Sure?")]

    for given, status in [
        ("Go?", "waiting"),
        (Command(resume=1), "waiting"),
        (Command(resume=2), "completed"),
    ]:
        await approve.ainvoke(given, thread("t"), durability=durability)
        assert await shown(store, "t") == (status, None)


async def test_a_plain_graph_runs_and_is_cancelled(store):
    entered = asyncio.Event()

    async def hang(state):
        entered.set()
        await asyncio.Event().wait()

    app = line(draft, hang).compile(store.checkpointer(), interrupt_before=["hang"])
    await app.ainvoke(EMPTY, thread("t"))
    resumed = asyncio.create_task(app.ainvoke(None, thread("t")))
    await entered.wait()
    assert await shown(store, "t") == ("running", None)
    resumed.cancel()
    await asyncio.wait([resumed])
    assert await shown(store, "t") == ("cancelled", None)

    app = line(draft, hang).compile(store.checkpointer())
    async with aclosing(app.astream(EMPTY, thread("left"), durability="sync")) as stream:
        await anext(stream)
        assert await shown(store, "left") == ("running", None)
    assert await shown(store, "left") == ("cancelled", None)


async def lose_way(state):
    raise ApplicationError(SECRET, type="NoRoute")


class One(TypedDict):
    value: int


def clashing():
    builder = StateGraph(One)
    for name in "ab":
        builder.add_node(name, lambda state: {"value": 1}).add_edge(START, name)
    return builder


@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_a_plain_graph_fails_with_its_error(store, durability):
    at_start = StateGraph(MessagesState).add_node(draft).add_conditional_edges(START, lose_way)
    for builder, kind, words in [
        (line(draft, fail), ValueError, "ValueError: It failed."),
        (line(draft).add_conditional_edges("draft", lose_way), ApplicationError, SECRET),
        (at_start, ApplicationError, f"NoRoute: {SECRET}"),
        (line(draft).add_edge("draft", "draft"), GraphRecursionError, "limit of 3"),
        (clashing(), InvalidUpdateError, "only one value"),
    ]:
        with pytest.raises(kind):
            await builder.compile(store.checkpointer()).ainvoke(
                EMPTY, thread(words, recursion_limit=3), durability=durability
            )
        status, error = await shown(store, words)
        assert (status, words in error) == ("failed", True)
    await line(draft).compile(store.checkpointer()).ainvoke(EMPTY, thread(SECRET))
    assert await shown(store, SECRET) == ("completed", None)
    await store.prune(older_than="0s", content_only=True, include_waiting=True, apply=True)
    assert await shown(store, "ValueError: It failed.") == ("failed", "ValueError")


async def test_a_synchronous_graph_has_statuses_too(store):
    def divide(state):
        return {"value": 1 // state["value"]}

    app = chain(divide, state=One).compile(store.checkpointer(), interrupt_before=["divide"])
    await asyncio.to_thread(app.invoke, {"value": 0}, thread("t"))
    assert await shown(store, "t") == ("waiting", None)
    with pytest.raises(ZeroDivisionError):
        await asyncio.to_thread(app.invoke, None, thread("t"))
    assert (await shown(store, "t"))[0] == "failed"
    await asyncio.to_thread(app.update_state, thread("t"), {"value": 1}, as_node="divide")
    assert await shown(store, "t") == ("completed", None)


async def test_update_state_settles_a_question_unless_it_would_be_asked_again(store, sql):
    app = line(draft, ask, send).compile(store.checkpointer())
    for as_node, status in [("draft", "waiting"), ("ask", "idle"), (END, "completed")]:
        await app.ainvoke(EMPTY, thread(as_node))
        await app.aupdate_state(thread(as_node), None if as_node == END else EMPTY, as_node)
        assert await shown(store, as_node) == (status, None)
    assert await waiting(sql) == ["draft"]


async def test_a_status_costs_a_run_that_ends_well_no_statement(store, monkeypatch):
    calls = []
    monkeypatch.setattr(store._parts.thread_writer, "set_status", lambda *args: calls.append(args))
    app = line(draft, ask, send).compile(store.checkpointer())
    await app.ainvoke(EMPTY, thread("t"))
    await app.ainvoke(Command(resume="Yes"), thread("t"))
    assert (calls, await shown(store, "t")) == ([], ("completed", None))


@dataclass
class Plan:
    graph: str
    job: Job
    options: dict[str, Any]
    then: str = ""


@workflow.defn(sandboxed=False)
class Planned:
    def __init__(self):
        self.fixed = False

    @workflow.signal
    def fix(self):
        self.fixed = True

    @workflow.run
    async def run(self, plan: Plan) -> None:
        app = graph(plan.graph).compile(checkpointer=saver_for(plan.job))
        given = Command(resume=plan.job.resumes[0]) if plan.job.resumes else plan.job.input
        await app.ainvoke(given, config_for(plan.job), **plan.options)
        if plan.then == "fail":
            raise ApplicationError(SECRET, type="Declined")
        if plan.then == "bug" and not self.fixed:
            raise KeyError(SECRET)
        if plan.then:
            await workflow.wait_condition(lambda: False)


def planning(client):
    graphs = {
        "asks": line(draft, ask),
        "sends": line(draft, send),
        "fails": chain(fail, state=MessagesState, retry_policy=RetryPolicy(maximum_attempts=1)),
        "routes": line(draft).add_conditional_edges("draft", lose_way),
    }
    return serving(client, workflows=[Planned], langgraph={"graphs": graphs}, **UNCACHED)


async def start(client, queue, name, graph, saver, then="", given=EMPTY, resumes=(), **options):
    plan = Plan(graph, Job(given, name, saver, list(resumes)), options, then)
    return await client.start_workflow(Planned.run, plan, id=name, task_queue=queue)


async def test_a_workflow_waits_until_it_is_answered_or_settled(store, client, sql):
    async with planning(client) as queue:

        async def run(*args, **options):
            await (await start(client, queue, *args, **options)).result()
            await store.reconcile()

        await run("before", "sends", "workflow", interrupt_before=["send"], durability="sync")
        await run("settled", "asks", "workflow")
        await run("unsaved", "asks", "memory")
        assert await waiting(sql) == ["before", "settled", "unsaved"]

        await run("before", "sends", "workflow", given=None, interrupt_before=["send"])
        outside = line(draft, ask).compile(store.checkpointer())
        await outside.aupdate_state(thread("settled"), EMPTY, as_node="ask")
        await run("unsaved", "sends", "memory")
    assert await sql.column("SELECT status FROM stepstore.sessions") == ["completed"] * 3
    assert await sql("SELECT FROM stepstore._may_be_waiting") == []


@pytest.mark.parametrize("saver", [None, "workflow"])
async def test_a_run_shows_why_it_failed_or_is_stuck(store, client, sql, database_url, saver):
    expected = {
        "router": ("failed", f"NoRoute: {SECRET}"),
        "workflow": ("failed", f"Declined: {SECRET}"),
        "node": ("failed", "ValueError: It failed."),
        "stuck": ("running", f"Workflow task failing with KeyError: '{SECRET}'"),
    }

    async def shows(name, wanted):
        await store.reconcile()
        listed = await sql("SELECT FROM stepstore.sessions WHERE session_id = $1", name)
        return listed and await shown(store, name) == wanted

    async with planning(client) as queue:
        stuck = await start(client, queue, "stuck", "sends", saver, "bug")
        for name, drawn, then in [
            ("router", "routes", ""),
            ("workflow", "sends", "fail"),
            ("node", "fails", ""),
        ]:
            with pytest.raises(WorkflowFailureError):
                await (await start(client, queue, name, drawn, saver, then)).result()
        await eventually(lambda: shows("stuck", expected["stuck"]))
        rows = await sql("SELECT workflow_id, status, error FROM stepstore.runs")
        assert {row["workflow_id"]: (row["status"], row["error"]) for row in rows} == expected
        assert {name: await shown(store, name) for name in expected} == expected
        await stuck.signal(Planned.fix)
        await eventually(lambda: shows("stuck", ("running", None)))
        await stuck.terminate()
    await store.reconcile()
    if not saver:
        assert SECRET in (await stepstore_command(database_url, "show", "workflow")).out
    await store.prune(older_than="0s", content_only=True, apply=True)
    assert await shown(store, "workflow") == ("failed", "Declined")


async def test_compiled_graphs_wait_fail_and_complete(store, client, sql):
    paused = ["before", "before in a subgraph", "interrupt in a subgraph"]
    graphs = {name.replace(" ", "_"): PAUSES[name][0].compile(**PAUSES[name][1]) for name in paused}
    routes = line(draft).add_conditional_edges("draft", lose_way).compile()
    plugin = store.graphs({**graphs, "routes": routes})
    async with Worker(client, task_queue="graphs", plugins=[plugin]):
        apps = {name: store.remote(name, client, task_queue="graphs") for name in graphs}
        await asyncio.gather(*(app.ainvoke(EMPTY, thread(name)) for name, app in apps.items()))
        await store.reconcile()
        assert await waiting(sql) == sorted(apps)
        (asked, *_) = await store.history.questions("interrupt_in_a_subgraph")
        assert (await store.history.interrupts(asked))[0]["value"] == "Send it?"
        await apps["before_in_a_subgraph"].ainvoke(None, thread("before_in_a_subgraph"))
        await apps["before"].aupdate_state(thread("before"), EMPTY, as_node="send")
        with pytest.raises(ApplicationError):
            await store.remote("routes", client, task_queue="graphs").ainvoke(EMPTY, thread("r"))
    await store.reconcile()
    for name in ("before", "before_in_a_subgraph"):
        assert await shown(store, name) == ("completed", None)
    status, error = await shown(store, "r")
    assert (status, SECRET in error) == ("failed", True)


async def test_a_codec_leaves_only_the_type_of_an_error(open_store, connect, sql):
    store = await open_store(data_converter=ENCRYPTING)
    client = await connect(store)
    async with planning(client) as queue:
        with pytest.raises(WorkflowFailureError):
            await (await start(client, queue, "run", "routes", "workflow")).result()
    app = line(draft).add_conditional_edges("draft", lose_way).compile(store.checkpointer())
    with pytest.raises(ApplicationError):
        await app.ainvoke(EMPTY, thread("plain"))
    await store.reconcile()
    assert await sql.column("SELECT error FROM stepstore.sessions") == ["NoRoute"] * 2
    assert not appears_in(sql.dump(), SECRET)


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("is_alive", [True, False])
async def test_a_plain_graph_that_gives_no_sign_of_life_is_unknown(
    store, sql, monkeypatch, is_async, is_alive
):
    async def status():
        return await sql.value("SELECT min(status) FROM stepstore.sessions")

    async def is_running():
        return await status() == "running"

    monkeypatch.setattr(keep_alive, "_SECONDS", 0.05 if is_alive else 3600)
    release = threading.Event()
    builder = StateGraph(MessagesState).add_node("work", lambda _: release.wait(60) and {})
    app = builder.add_edge(START, "work").compile(store.checkpointer())
    invoke = app.ainvoke if is_async else partial(asyncio.to_thread, app.invoke)
    running = asyncio.create_task(invoke(EMPTY, thread("t")))
    await eventually(is_running)
    await sql("UPDATE stepstore._thread SET changed_at = now() - interval '6 minutes'")
    if is_alive:
        await eventually(is_running)
    else:
        assert await status() == "unknown"
    release.set()
    await running
    assert await status() == "completed"
    assert not [task for task in asyncio.all_tasks() if "keep_alive" in repr(task)]


def extend(log, updates):
    return [*log, *(item for update in updates for item in update)]


class Deltas(TypedDict):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]
    unused: Annotated[list, DeltaChannel(extend)]


async def test_state_at_gives_a_delta_channel_whole_or_raises(store):
    builder = StateGraph(Deltas)
    builder.add_sequence([(n, lambda _, n=n: {"log": [n]} if n != "d" else {}) for n in "abcdefg"])
    app = builder.add_edge(START, "a").compile(store.checkpointer())
    await app.ainvoke({"log": ["given"]}, thread("t"))
    await app.aupdate_state(thread("t"), {"log": ["edit"]})
    outcomes = set()
    for step in await store.history.steps("t"):
        truth = (await app.aget_state(await store.config_at(step))).values["log"]
        try:
            assert await store.state_at(step) == {"log": truth}
            outcomes.add("value")
        except StepstoreError as error:
            assert "DeltaChannel 'log'. Use graph.aget_state" in str(error)
            log = (await store.state_at(step, unreduced=True))["log"]
            assert extend(log.get("snapshot", []), log["updates"]) == truth
            outcomes.add("error")
    assert outcomes == {"value", "error"}
