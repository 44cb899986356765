"""Runs have ids, and wait their turn on a thread."""

import asyncio
from contextlib import aclosing
from datetime import timedelta
from uuid import uuid4

import pytest
from langgraph.graph import MessagesState
from langgraph.types import interrupt
from temporalio import workflow

import stepstore
from stepstore.errors import (
    ConfigurationError,
    NotFoundError,
    RefusedError,
    RunCancelledError,
    ThreadBusyError,
)
from tests.graphs.patterns.parts import EMPTY, chain, says, side_by_side
from tests.graphs.production.support import (
    PRICES,
    Gate,
    billed_model,
    checkpoints_of,
    histories,
    per_node,
    soon,
    thread,
    turn,
)
from tests.graphs.support import THREAD, collect
from tests.retention.support import listed
from tests.support.servers import appears_in, eventually


def answering(gate=None):
    """A turn that starts with "slow" waits at the gate."""

    async def answer(state):
        asked = state["log"][-1]
        if asked.startswith("slow"):
            await gate.wait()
        if asked.endswith("bad"):
            raise ValueError("no such city")
        return turn(interrupt("sure?") if asked == "ask" else asked.upper())

    return chain(answer=answer)


def answered(*texts):
    return {"log": [entry for text in texts for entry in (text, text.upper())]}


def has_statuses(backend, *statuses):
    async def check():
        return await backend.statuses() == list(statuses)

    return eventually(check, 20)


async def test_a_started_run_is_durable_and_shows_before_a_worker_takes_it(backend, sql):
    caller = await backend.other_caller()
    started = await soon(caller.remote().start(turn("one"), THREAD, stream_mode="updates"))
    await caller.store.close()
    (run,) = await backend.store.history.graph_runs("thread")
    assert (run.graph_run_id, run.graph, run.status) == (started.run_id, "app", "queued")
    assert (run.started_at, run.ended_at, run.duration) == (None, None, None)
    assert await sql.column("SELECT session_id FROM stepstore.sessions") == ["thread"]
    with pytest.raises(ThreadBusyError):
        await soon(backend.remote().start(turn("two"), THREAD))
    async with backend.worker(answering()):
        joined = backend.remote().join(THREAD, run_id=started.run_id)
        assert await soon(collect(joined)) == [{"answer": turn("ONE")}]
        assert await joined == answered("one")


async def test_a_call_with_the_id_of_a_run_follows_that_run(backend):
    gate, run_id, app = Gate(), uuid4(), backend.remote()
    config, other = thread(run_id=run_id), await backend.other_caller()
    async with backend.worker(answering(gate)):
        calls = [backend.call(turn("slow"), config) for _ in range(4)]
        await gate.reached()
        again = await other.remote().start(turn("slow"), config, if_busy="interrupt")
        assert again.run_id == str(run_id)
        with pytest.raises(ConfigurationError, match=str(run_id)):
            await app.start(turn("other"), config, if_busy="enqueue")
        gate.open()
        assert await soon(asyncio.gather(*calls, again)) == [answered("slow")] * 5
        assert await soon(app.ainvoke(turn("two"), THREAD)) == answered("slow", "two")

        assert await soon(app.ainvoke(turn("slow"), config)) == answered("slow")
        with pytest.raises(ConfigurationError, match=str(run_id)):
            await app.ainvoke(turn("other"), config)
        elsewhere = thread("elsewhere", run_id=run_id)
        assert await soon(app.ainvoke(turn("other"), elsewhere)) == answered("other")
    assert gate.arrivals == 1
    assert await backend.statuses() == ["completed"] * 2


@per_node
async def test_a_retried_request_is_known_by_its_input_although_messages_gain_ids(backend):
    model, config = billed_model(), thread(run_id=uuid4())
    graph = chain(MessagesState, reply=lambda state: {"messages": model.invoke(state["messages"])})
    async with backend.worker(graph):
        first = await soon(backend.call({"messages": [("user", "hi")]}, config))
        assert await soon(backend.call({"messages": [("user", "hi")]}, config)) == first


@per_node
async def test_of_callers_that_race_for_a_thread_one_wins(backend):
    callers = [backend, await backend.other_caller()] * 4
    starts = [each.remote().start(turn(f"turn {n}"), THREAD) for n, each in enumerate(callers)]
    outcomes = await soon(asyncio.gather(*starts, return_exceptions=True))
    assert [isinstance(each, ThreadBusyError) for each in outcomes].count(True) == 7
    assert await backend.statuses() == ["queued"]


@per_node
async def test_bad_arguments_start_nothing(backend):
    app = backend.remote()
    with pytest.raises(ConfigurationError, match="enqueue"):
        await app.start(EMPTY, THREAD, if_busy="wait")
    started = await app.start(EMPTY, THREAD)
    with pytest.raises(NotFoundError):
        await soon(app.join(THREAD, run_id=str(uuid4())))
    with pytest.raises(NotFoundError):
        await soon(app.join(thread("another"), run_id=started.run_id))
    assert await backend.statuses() == ["queued"]


async def test_queued_runs_go_in_order_of_arrival_past_a_deploy_a_failure_and_a_cancel(backend):
    gate, app = Gate(), backend.remote()
    async with backend.worker(answering(gate)):
        runs = [await app.start(turn("slow"), THREAD)]
        await gate.reached()
        caller = await backend.other_caller()
        for text in ("bad", "dropped", "two", "three"):
            runs.append(await caller.remote().start(turn(text), THREAD, if_busy="enqueue"))
        await caller.store.close()
        assert await soon(app.cancel(THREAD, run_id=runs[2].run_id))
        assert await backend.statuses() == ["running", "queued", "cancelled", "queued", "queued"]
    async with backend.worker(answering(gate)):
        await gate.reached(2)
        gate.open()
        ended = ["completed", "failed", "cancelled", "completed", "completed"]
        await has_statuses(backend, *ended)  # Nobody waits for them, and they run all the same.
    joins = [app.join(THREAD, run_id=run.run_id) for run in runs]
    first, bad, dropped, _, last = await soon(asyncio.gather(*joins, return_exceptions=True))
    assert first == answered("slow")
    assert (type(bad), type(dropped)) == (ValueError, RunCancelledError)
    assert last == {"log": ["slow", "SLOW", "bad", "two", "TWO", "three", "THREE"]}
    assert not await app.cancel(THREAD, run_id=runs[0].run_id)


async def test_a_queued_run_keeps_its_task_queue_and_survives_a_terminated_workflow(backend):
    gate = Gate()
    far = backend.store.remote("far", backend.client, task_queue="far")
    async with (
        backend.worker(answering(gate)),
        backend.worker(far=chain(far=says("far")), worker={"task_queue": "far"}),
    ):
        first = await backend.remote().start(turn("slow"), THREAD)
        await gate.reached()
        second = await far.start(turn("two"), THREAD, if_busy="enqueue")
        await backend.client.get_workflow_handle("stepstore-thread/thread").terminate()
        assert await soon(second) == {"log": ["slow", "two", "far"]}
        with pytest.raises(RunCancelledError):
            await soon(first)
    assert await backend.statuses() == ["terminated", "completed"]


@pytest.mark.parametrize(
    ("if_busy", "kept", "status"),
    [("interrupt", ["slow"], "cancelled"), ("rollback", [], "rolled_back")],
)
async def test_a_run_can_take_the_place_of_those_before_it(backend, if_busy, kept, status):
    gate, app = Gate(), backend.remote()
    async with backend.worker(answering(gate)):
        running = await app.start(turn("slow"), THREAD)
        await gate.reached()
        queued = await app.start(turn("queued"), THREAD, if_busy="enqueue")
        chunks = app.astream(turn("new"), THREAD, stream_mode="values", if_busy=if_busy)
        assert (await soon(collect(chunks)))[-1] == {"log": [*kept, "new", "NEW"]}
        for replaced in (running, queued):
            with pytest.raises(RunCancelledError):
                await soon(replaced)
        # On an idle thread there is nothing to replace.
        state = await soon(app.ainvoke(turn("last"), THREAD, if_busy=if_busy))
    assert state == {"log": [*kept, "new", "NEW", "last", "LAST"]}
    assert await backend.statuses() == [status, status, "completed", "completed"]


async def test_a_rollback_removes_checkpoints_and_messages_and_keeps_the_bill(backend, sql):
    await sql(PRICES)
    gate, model, app, history = Gate(), billed_model(), backend.remote(), backend.store.history

    async def reply(state):
        await stepstore.once("charge", lambda: "charged")
        return {"messages": await model.ainvoke(state["messages"])}

    async def wait(state):
        if any(each.content == "regret" for each in state["messages"]):
            await gate.wait()

    async def note(state):
        return {"messages": [("ai", "noted")]}

    inner = side_by_side(MessagesState, note=note, wait=wait).compile()

    async def has_noted():
        return [each.text for each in await history.messages("thread")].count("noted") == 2

    async with backend.worker(chain(MessagesState, reply=reply, inner=inner)):
        await soon(app.ainvoke({"messages": "one"}, THREAD))
        before = await checkpoints_of(backend.store)
        regretted = await app.start({"messages": "regret"}, THREAD)
        await gate.reached()
        await eventually(has_noted, 20)
        state = await soon(app.ainvoke({"messages": "two"}, THREAD, if_busy="rollback"))
    texts = ["one", "about one", "noted", "two", "about two", "noted"]
    assert [each.content.strip() for each in state["messages"]] == texts
    assert [each.text.strip() for each in await history.messages("thread")] == texts
    after = await checkpoints_of(backend.store)
    assert "regret" not in repr(after) and all(each in after for each in before)
    assert len(after) == 2 * len(before) and (await history.session("thread")).forks == 0

    run = (await history.graph_runs("thread"))[1]
    assert (run.status, run.total_tokens, run.cost) == ("rolled_back", 15, 20)
    steps = "SELECT node FROM stepstore.steps WHERE graph_run_id = $1 AND status = 'completed'"
    assert {"reply", "note"} <= set(await sql.column(steps, regretted.run_id))
    assert not (await backend.store.verify(backend.client, deep=True)).problems


@per_node
async def test_a_rollback_is_refused_on_a_held_session_and_stops_nothing(backend):
    gate, app = Gate(), backend.remote()
    async with backend.worker(answering(gate)):
        running = await app.start(turn("slow"), THREAD)
        await gate.reached()
        await backend.store.hold("thread")
        with pytest.raises(RefusedError, match=r"h[eo]ld"):
            await soon(app.start(turn("new"), THREAD, if_busy="rollback"))
        gate.open()
        assert await soon(running) == answered("slow")
    assert await backend.statuses() == ["completed"]


def calling(text, **options):
    async def script():
        try:
            return await stepstore.graph("app").ainvoke(turn(text), THREAD, **options)
        except (ThreadBusyError, RunCancelledError) as error:
            return type(error).__name__

    return script


@pytest.mark.parametrize("first_from", ["backend", "workflow"])
async def test_a_thread_is_busy_for_workflows_and_backends_alike(backend, first_from):
    gate = Gate()
    async with backend.worker(answering(gate)):
        if first_from == "backend":
            first = backend.call(turn("slow"), THREAD)
        else:
            first = asyncio.ensure_future(backend.in_workflow(calling("slow")))
        await gate.reached()
        assert await soon(backend.in_workflow(calling("refused"))) == "ThreadBusyError"
        with pytest.raises(ThreadBusyError):
            await soon(backend.call(turn("refused"), THREAD))

        second = await backend.start(calling("two", if_busy="enqueue"))
        await has_statuses(backend, "running", "queued")
        third = await backend.remote().start(turn("three"), THREAD, if_busy="enqueue")
        gate.open()
        assert await soon(asyncio.gather(first, second.result(), third)) == [
            answered(*["slow", "two", "three"][:count]) for count in (1, 2, 3)
        ]
    assert (await backend.store.history.session("thread")).forks == 0


async def test_a_workflow_and_a_backend_can_replace_each_others_runs(backend):
    gate = Gate()
    async with backend.worker(answering(gate)):
        first = backend.call(turn("slow one"), THREAD)
        await gate.reached()
        second = await backend.start(calling("slow two", if_busy="rollback"))
        await gate.reached(2)
        state = await soon(backend.call(turn("three"), THREAD, if_busy="interrupt"))
        assert state == {"log": ["slow two", "three", "THREE"]}
        assert await soon(second.result()) == "RunCancelledError"
        with pytest.raises(RunCancelledError):
            await soon(first)


async def test_a_closed_workflow_or_an_abandoned_stream_holds_no_thread(backend):
    gate, abandoned = Gate(), []

    async def abandons():
        async for _ in stepstore.graph("app").astream(turn("slow"), THREAD, stream_mode="values"):
            break
        abandoned.append(True)
        await workflow.wait_condition(lambda: False)

    async def is_free():
        try:
            return await backend.remote().ainvoke(turn("next"), THREAD)
        except ThreadBusyError:
            return None

    async with backend.worker(answering(gate)):
        terminated = await backend.start(calling("slow"))
        await gate.reached()
        await terminated.terminate()
        assert await soon(backend.call(turn("two"), THREAD)) == {"log": ["slow", "two", "TWO"]}

        gate.open()
        await backend.start(abandons)
        await eventually(lambda: asyncio.sleep(0, abandoned), 20)
        assert (await eventually(is_free, 20))["log"][-2:] == ["next", "NEXT"]


async def test_a_reader_that_comes_back_after_the_next_run_gets_the_rest_of_its_own(backend):
    def talk(state, writer):
        for number in range(3):
            writer(f"{state['log'][-1]} {number}")

    app, elsewhere = backend.remote(), (await backend.other_caller()).remote()
    async with backend.worker(chain(talk=talk)):
        async with aclosing(app.astream(turn("one"), THREAD, stream_mode="custom")) as chunks:
            assert await soon(anext(chunks)) == "one 0"
        await soon(chunks)
        for next_run in (app.ainvoke, lambda *call: collect(app.astream(*call))):
            await soon(next_run(turn("next"), THREAD))
            rest = elsewhere.join(THREAD, after=chunks.cursor)
            assert await soon(collect(rest)) == ["one 1", "one 2"]
            assert await rest == turn("one")


async def test_each_run_has_its_status_times_and_bill(backend, sql):
    await sql(PRICES)
    gate, model, app = Gate(), billed_model(), backend.remote()
    graph = answering(gate).add_node("bill", lambda state: model.invoke("hi") and None)
    async with backend.worker(graph.add_edge("answer", "bill")):
        started = [await app.start(turn("slow"), THREAD)]
        await gate.reached()
        started += [await app.start(turn(t), THREAD, if_busy="enqueue") for t in ("bad", "ask")]
        await asyncio.sleep(0.5)
        gate.open()
        await soon(started[-1])
    runs = await backend.store.history.graph_runs("thread")
    assert [(run.graph_run_id, run.status) for run in runs] == [
        (each.run_id, status)
        for each, status in zip(started, ["completed", "failed", "interrupted"], strict=True)
    ]
    slow, bad, ask = runs
    assert (slow.error, ask.error) == (None, None) and "no such city" in bad.error
    assert (slow.total_tokens, slow.cost) == (15, 20) and not (bad.total_tokens or bad.cost)
    assert min(slow.duration, bad.queue_time) >= timedelta(seconds=0.5)
    assert slow.ended_at <= bad.started_at <= bad.ended_at <= ask.started_at
    for run in runs:
        assert run.queue_time == run.started_at - run.created_at
        assert run.duration == run.ended_at - run.started_at
        assert (run.namespace, run.session_id) == (backend.client.namespace, "thread")
        assert (run.graph, run.workflow_id) == ("app", "stepstore-thread/thread")

    rows = await sql("SELECT * FROM stepstore.graph_runs ORDER BY created_at")
    for column in ("graph_run_id", "status", "error", "queue_time", "duration", "cost"):
        assert [row[column] for row in rows] == [getattr(run, column) for run in runs]
    steps = await sql.column("SELECT graph_run_id FROM stepstore.steps ORDER BY started_at")
    assert steps == [run.graph_run_id for run in (slow, slow, bad, ask)]
    assert await sql.column("SELECT graph_run_id FROM stepstore.model_calls") == [slow.graph_run_id]


@per_node
@pytest.mark.parametrize("how", ["erase", "prune"])
async def test_retention_covers_runs_and_spares_those_that_wait(backend, sql, how):
    store, app, run_id = backend.store, backend.remote(), uuid4()
    async with backend.worker(answering()):
        with pytest.raises(ValueError, match="no such city"):
            await soon(app.ainvoke(turn("bad"), thread(run_id=run_id)))
    waiting = await app.start(turn("later"), thread("waiting"))
    await listed(backend.client, (await histories(backend.client))[0].run_id)
    await store.reconcile(backend.client)
    assert await backend.statuses() == ["failed"]
    if how == "erase":
        await store.erase("thread", backend.client, delete_workflows=True, apply=True)
    else:
        await store.prune(older_than="0s", apply=True)
    for _ in range(2):
        await store.gc(backend.client, grace="0s", apply=True)
    assert await sql.column("SELECT session_id FROM stepstore.graph_runs") == ["waiting"]
    assert not appears_in(sql.dump(), str(run_id))
    async with backend.worker(answering()):
        assert await soon(waiting) == answered("later")
