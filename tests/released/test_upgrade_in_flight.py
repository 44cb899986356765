"""Upgrading from release 0.2, on the Postgres and the Temporal that its killed worker left."""

import asyncio
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import pytest
from langgraph.errors import GraphRecursionError
from langgraph.types import Command
from temporalio.client import Client, WorkflowExecutionStatus

from stepstore import Stepstore
from stepstore.errors import (
    NotFoundError,
    RefusedError,
    RunCancelledError,
    ThreadBusyError,
)
from stepstore.graph_runs import private
from stepstore.graphs import run_workflows
from stepstore.graphs.takeover.old_workflow import OldWorkflow
from tests.released import in_flight
from tests.released.in_flight import IDLE_QUEUE, LARGE, QUEUE, Own, thread
from tests.released.samples import CONVERTERS, read_sample, run_psql, temporal_of
from tests.released.test_upgrade import dump
from tests.support.commands import stepstore_command
from tests.support.servers import CLOSED_ADDRESS, Sql, eventually
from tests.web.conftest import ask  # noqa: F401
from tests.web.test_codec_server import post, values_of

_FAN = ["first", "quick", "slow", "last for None, None, 0"]
_MIDDLE = ["earlier", *_FAN, "new", *_FAN[:3], f"last for Ann, warm, {len(LARGE)}"]
_CONFIRMED = ["new", "update", "slow after yes"]
# For each thread: its output's log, the questions in that, and the nodes that ran after the upgrade.
_OUTCOMES = {
    "middle": (_MIDDLE, [], ["slow", "last"]),
    "fork": (["new", *_FAN], [], ["slow", "last"]),
    "exit": (["new", *_FAN], [], ["first", "quick", "slow", "last"]),
    "untaken": (["new", "first", "second"], [], ["first", "second"]),
    "begun": (["new", "first", "second"], [], ["first", "second"]),
    "unstored": (["new", "first", "second"], [], ["second"]),
    "breakpoint": (["new", "first"], [], []),
    "stops_beside": (["new", "slow"], [], ["slow"]),
    "asks_beside": (["new", "slow"], ["ask"], ["slow"]),
    "resumed": (_CONFIRMED, ["again"], ["slow", "again"]),
    "resumed-by-id": (_CONFIRMED, ["again"], ["slow", "again"]),
    "untaken-resume": (_CONFIRMED, ["again"], ["slow", "again"]),
    "unstored-resume": (_CONFIRMED, ["again"], ["again"]),
    "answered": (["new"], ["two"], ["slow", "two"]),
    "twice": (["new", "slow", "note", "note+note"], [], ["slow", "note"]),
    "untracked": (
        ["new", "scratch", "slow", f"last for None, None, {len(LARGE)}"],
        [],
        ["slow", "last"],
    ),
    "rolled-back": (["earlier", *_FAN, "new", *_FAN], [], ["slow", "last"]),
    "calls": (["new", "called", "early", "slow"], [], ["slow"]),
}
_OLD_AND_OPEN = "WorkflowType = 'stepstore.graph' AND ExecutionStatus = 'Running'"


@dataclass
class Left:
    url: str
    address: str
    cursors: dict
    open_store: Any

    async def process(self, namespace="plain"):
        """A store and a client of this release."""
        store = await self.open_store(self.url, data_converter=CONVERTERS[namespace])
        options = {"data_converter": CONVERTERS[namespace], "plugins": [store.plugin()]}
        return store, await Client.connect(self.address, namespace=namespace, **options)

    async def migrate(self):
        assert await Stepstore(self.url).migrate(force=True) == "0002"


@pytest.fixture
async def left(new_database, open_store, tmp_path, monkeypatch):
    sample, url = read_sample("upgrade-0.2"), await new_database("template0")
    run_psql(url, sample["dump"])
    in_flight.ran.clear()
    stores = []

    async def open_one(*args, **options):
        stores.append(await open_store(*args, **options))
        return stores[-1]

    with temporal_of(sample, tmp_path) as address:
        monkeypatch.setenv("TEMPORAL_ADDRESS", address)
        yield Left(url, address, sample["cursors"], open_one)
        for store in stores:
            await store.close()


def nodes_run():
    found = defaultdict(list)
    for label, node in in_flight.ran:
        found[label].append(node)
    return found


def workers(store, client, **options):
    return [in_flight.worker(store, client, queue, **options) for queue in (QUEUE, IDLE_QUEUE)]


async def status_of(client, workflow_id):
    described = await client.get_workflow_handle(workflow_id).describe()
    return described.workflow_type, described.status.name


@pytest.mark.parametrize(("namespace", "activity_per"), [("plain", "node"), ("encrypted", "run")])
async def test_racing_workers_finish_every_run_from_where_it_stood(left, namespace, activity_per):
    await left.migrate()
    sql, (store, client) = Sql(left.url), await left.process(namespace)
    await store.checkpointer().adelete_thread("deleted")
    one, idle = workers(store, client, activity_per=activity_per)
    other, _ = workers(*await left.process(namespace), activity_per=activity_per)
    app, line = (store.remote(name, client, task_queue=QUEUE) for name in ("fan", "line"))

    async def all_have_ended():
        is_open = "SELECT FROM stepstore.graph_runs WHERE ended_at IS NULL"
        return not ((await client.count_workflows(_OLD_AND_OPEN)).count or await sql(is_open))

    async with one, other, idle:
        await eventually(all_have_ended)  # With no reader to take any over.
        ran, outcomes = nodes_run(), {}
        for name in _OUTCOMES:
            output = await app.join(thread(name))
            questions = [each.value for each in output.get("__interrupt__", ())]
            outcomes[name] = output["log"], questions, ran.pop(name, [])
        outcomes["exit"][2][1:3] = sorted(outcomes["exit"][2][1:3])
        assert outcomes == _OUTCOMES
        assert await app.join(thread("steps")) == ["new", "early", "slow", "late"]
        # Its tasks had all run, while the first write was held up.
        assert (await app.join(thread("unstored-task")))[1:] == ["early", "slow", "late"]
        assert ran == {
            "no-thread": ["slow", "last"],
            "count": ["slow 6", "7", "8"],
            "steps": ["slow", "late"],
        }

        (call,) = await sql.column(
            "SELECT graph_run_id FROM stepstore.graph_runs WHERE session_id LIKE 'stepstore-call/%'"
        )
        assert (await app.join(None, run_id=call))["log"] == ["new", *_FAN]
        errors = {"count": GraphRecursionError, "unstored-error": KeyError}
        for name, error in (errors | {"cancelled": RunCancelledError}).items():
            with pytest.raises(error):
                await app.join(thread(name))
        for name in ("update", "untaken-update"):
            states = [each async for each in line.aget_state_history(thread(name))]
            assert states[0].values["log"] == ["new", "first", "second", "update"]
            assert [each.metadata["source"] for each in states].count("update") == 1
        assert (await line.aget_state(thread("breakpoint"))).next == ("second",)
        begun = [each async for each in line.aget_state_history(thread("begun"))]
        assert [each.metadata["step"] for each in begun] == [2, 1, 0, -1]
        assert (await app.aget_state(thread("deleted"))).values == {}
        asks = store.remote("asks_twice", client, task_queue=QUEUE)
        answered = await asks.ainvoke(Command(resume="no"), thread("answered"))
        assert answered["log"] == ["new", "one: yes+slow+two: no"]

    rest = app.join(thread("middle"), after=left.cursors[namespace]["middle"])
    assert [name async for chunk in rest for name in chunk] == ["quick", "slow", "last"]
    assert not (await store.reconcile(client, everything=True)).failures
    steps = await store.history.steps("unstored")
    assert [(each.node, each.status) for each in steps] == [
        ("first", "completed"),
        ("second", "completed"),
    ]
    assert (await store.history.session("middle")).forks == 0


async def test_a_backend_meets_the_runs_before_any_worker_does(left):
    await left.migrate()
    store, client = await left.process()
    app = store.remote("fan", client, task_queue=QUEUE)
    line = store.remote("line", client, task_queue=IDLE_QUEUE)

    with pytest.raises(ThreadBusyError, match="has a run already"):
        await app.ainvoke({"log": ["rejected"]}, thread("fork"))
    queued = await line.start({"log": ["queued"]}, thread("untaken"), if_busy="enqueue")
    instead = await line.start({"log": ["instead"]}, thread("begun"), if_busy="interrupt")
    undoing = await line.start({"log": ["undoing"]}, thread("rolled-back"), if_busy="rollback")
    config = thread("middle", run_id=UUID(int=7))
    retried = await app.start({"log": ["new"], "text": LARGE}, config, stream_mode="updates")
    joined = app.join(thread("unstored"))
    reader = asyncio.ensure_future(joined)
    assert await line.cancel(thread("untaken-resume"))
    await eventually(lambda: asyncio.sleep(0, joined.run_id))

    # What ended under 0.2 needs no worker.
    assert (await app.join(thread("ended")))["log"] == ["new", "first", "second"]
    rest = app.join(thread("ended"), after=left.cursors["plain"]["ended"])
    assert [chunk async for chunk in rest] == [{"second": {"log": ["second"]}}]
    with pytest.raises(NotFoundError):
        await app.join(thread("ended"), after=left.cursors["plain"]["middle"])
    with pytest.raises(KeyError):
        await app.join(thread("failed"))
    assert not await app.cancel(thread("ended"))

    one, idle = workers(store, client)
    async with one, idle:
        assert (await queued)["log"] == ["new", "first", "second", "queued", "first", "second"]
        assert (await instead)["log"] == ["instead", "first", "second"]
        assert (await undoing)["log"] == ["earlier", *_FAN, "undoing", "first", "second"]
        assert (await retried)["log"] == _MIDDLE
        assert (await reader)["log"] == ["new", "first", "second"]
        assert (await app.join(thread("fork")))["log"] == ["new", *_FAN]
        await store.checkpointer().adelete_thread("ended")
        with pytest.raises(NotFoundError):
            await app.join(thread("ended"))
    assert "untaken-resume" not in nodes_run()
    assert len(await store.history.graph_runs("middle")) == 1


async def test_a_crash_between_any_two_steps_of_a_takeover_loses_nothing(left, monkeypatch):
    async def crash(*args, **options):
        raise RuntimeError("The process has died.")

    await left.migrate()
    store, client = await left.process()
    app = store.remote("line", client, task_queue=QUEUE)
    for name, owner, step, status in [
        ("begun", private, "seal", "RUNNING"),
        ("unstored", OldWorkflow, "terminate", "RUNNING"),
        ("resumed", run_workflows, "start", "TERMINATED"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, step, crash)
            with pytest.raises(RuntimeError, match="has died"):
                await app.join(thread(name))
        assert await status_of(client, f"stepstore-thread/{name}") == ("stepstore.graph", status)

    async with in_flight.worker(*await left.process()):
        for name in ("begun", "unstored", "resumed"):

            async def has_ended(name=name):
                return [each.ended_at for each in await store.history.graph_runs(name)] not in (
                    [],
                    [None],
                )

            await eventually(has_ended)
            log, _, nodes = _OUTCOMES[name]
            assert ((await app.join(thread(name)))["log"], nodes_run()[name]) == (log, nodes)


def listed(text):
    return set(re.findall(r"(?m)^  ([\w-]+) \(Own, namespace (\w+)\)$", text))


async def test_migrate_refuses_while_a_workflow_that_called_a_graph_is_open(left, stack):
    before = dump(left.url)
    callers = {(name, each) for name in ("graph", "read", "saver-graph") for each in CONVERTERS}

    refused = await stepstore_command(left.url, "migrate")
    assert refused.code != 0
    assert "must first end, or continue as new, under 0.2" in refused.err
    # Without the codec, a workflow that also has a WorkflowSaver looks like one that has only that.
    assert listed(refused.err) == callers - {("saver-graph", "encrypted")}
    with pytest.raises(RefusedError) as refusal:
        await Stepstore(left.url, data_converter=CONVERTERS["encrypted"]).migrate()
    assert listed(str(refusal.value)) == callers
    for address in (CLOSED_ADDRESS, stack.temporal_address):
        unsure = await stepstore_command(left.url, "migrate", TEMPORAL_ADDRESS=address)
        assert unsure.code != 0
        assert "Only Temporal can tell" in unsure.err
    printed = await stepstore_command(None, "migrate", "--sql", "--after", "0002")
    assert "migrate --check" in printed.err
    assert listed((await stepstore_command(left.url, "migrate", "--check")).err)

    for name, namespace in callers:
        client = await Client.connect(left.address, namespace=namespace)
        await client.get_workflow_handle(name).terminate()
    assert (await stepstore_command(left.url, "migrate", "--check")).code == 0
    assert dump(left.url) == before
    assert await Stepstore(left.url).migrate(client) == "0002"


async def test_migrate_needs_no_temporal_for_remote_runs_and_for_the_plugin_alone(new_database):
    sql = Sql(url := await new_database("template0"))
    run_psql(url, read_sample("upgrade-0.2")["dump"])
    await sql(
        "DELETE FROM stepstore._run WHERE workflow IN (SELECT id FROM stepstore._scope "
        "WHERE name IN ('graph', 'read', 'saver', 'saver-graph', 'graph-continue'))"
    )
    is_open = "SELECT workflow_id FROM stepstore.runs WHERE status = 'running'"
    assert {"activity", "stepstore-thread/middle"} <= set(await sql.column(is_open))
    assert (await stepstore_command(url, "migrate", TEMPORAL_ADDRESS=CLOSED_ADDRESS)).code == 0


async def test_a_workflow_that_slips_through_fails_only_its_task(left):
    await left.migrate()
    store, client = await left.process()

    async def failure_of(handle):
        events = (await handle.fetch_history()).events
        failed = (each.workflow_task_failed_event_attributes.failure.message for each in events)
        return next(filter(None, failed), None)

    async with in_flight.worker(store, client):
        handles = {
            name: client.get_workflow_handle_for(Own.run, name)
            for name in ("graph", "read", "saver-graph", "saver", "activity", "graph-continue")
        }
        for handle in handles.values():
            await handle.signal(Own.go_on)
        for name in ("graph", "read", "saver-graph"):
            handle = handles.pop(name)
            message = await eventually(lambda handle=handle: failure_of(handle))
            assert "under release 0.2" in message
            assert "Terminate it and start it again" in message
            assert (await handle.describe()).status == WorkflowExecutionStatus.RUNNING
        assert [await each.result() for each in handles.values()] == [["saver"], ["activity"], []]


async def test_retention_the_reconciler_and_the_codec_server_read_its_histories(left, ask):  # noqa: F811
    await left.migrate()
    sql, (store, client) = Sql(left.url), await left.process("encrypted")
    shown = (
        "SELECT node, status FROM stepstore.steps WHERE namespace = 'encrypted' "
        "AND session_id = 'middle' AND status = 'completed' ORDER BY started_at, node"
    )
    assert not (await store.reconcile(client, everything=True)).failures
    steps = await sql(shown)
    assert len(steps) == 6
    # The rows of its open run have to be made again from the history.
    handle = client.get_workflow_handle("stepstore-thread/middle")
    run = UUID((await handle.describe()).run_id)
    await sql("DELETE FROM stepstore._attempt WHERE run = $1", run)
    await sql(
        "UPDATE stepstore._run SET reconciled_event = 0, reconciled_event_at = NULL, "
        "resume_event = 1 WHERE id = $1",
        run,
    )
    assert not (await store.reconcile(client)).failures
    assert sorted(map(str, await sql(shown))) == sorted(map(str, steps))

    # Now only Temporal's history holds this thread's blobs.
    await store.checkpointer().adelete_thread("middle")
    blobs = await sql.value("SELECT count(*) FROM stepstore._blob")
    for _ in range(2):
        assert not (await store.gc(client, grace="0s", apply=True)).failures
    assert await sql.value("SELECT count(*) FROM stepstore._blob") < blobs
    assert (await store.verify(client, deep=True)).ok

    cold, _ = await left.process("encrypted")
    http, events = await ask(cold, token="secret"), (await handle.fetch_history()).events
    inputs = [
        events[0].workflow_execution_started_event_attributes.input.payloads[0],
        *(
            p
            for each in events
            for p in each.activity_task_scheduled_event_attributes.input.payloads
        ),
        *(
            p
            for each in events
            for p in each.activity_task_completed_event_attributes.result.payloads
        ),
    ]
    http.headers["X-Namespace"] = "encrypted"
    call, *tasks, first, quick = values_of(await post(http, "/decode", inputs))
    assert (call["graph"], call["input"]["text"]) == ("fan", LARGE)
    assert [(each["node"], each["input"]["text"]) for each in tasks] == [
        (node, LARGE) for node in ("first", "quick", "slow")
    ]
    assert [first["update"], quick["update"]] == [{"log": ["first"]}, {"log": ["quick"]}]

    await sql(
        "UPDATE stepstore._blob SET body = 'damaged' WHERE scope = (SELECT id FROM stepstore._scope "
        "WHERE (namespace, name) = ('encrypted', 'stepstore-thread/middle'))"
    )
    report = await (await left.process("encrypted"))[0].verify(client, deep=True)
    assert any("stepstore-thread/middle" in each for each in report.runs)
