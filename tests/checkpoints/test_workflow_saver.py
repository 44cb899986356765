"""`WorkflowSaver`: memory, step history, time travel, forks, deploys and misuse."""

import asyncio
from datetime import timedelta

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import ResetReapplyExcludeType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.langgraph import LangGraphPlugin
from temporalio.worker import Replayer

import stepstore
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.errors import ConfigurationError, NotFoundError, UnavailableError
from tests.checkpoints import scenarios, workflows
from tests.checkpoints.scenarios import DeltaLog, Log, ask_left, count, count_again
from tests.checkpoints.workflows import (
    Asking,
    AskingInMemory,
    AskingOnTheWayOut,
    BreaksAtInterrupt,
    Chat,
    EveryKind,
    LeavesEarly,
    ManyThreads,
    Misuse,
    Turns,
    thread,
)
from tests.support.agents import (
    ACTIVITY,
    IN_WORKFLOW,
    Agent,
    Job,
    chain,
    prose,
    run_agent,
    serving,
    talk,
)
from tests.support.codecs import ENCRYPTING
from tests.support.servers import appears_in, bucket_contents, eventually

T = thread("t")


def counting(state=Log):
    return chain(count, (count_again, IN_WORKFLOW), state=state)


def asking():
    return chain(count, ask_left, count_again, state=Log)


def turn(text):
    return Job({"log": [text]}, thread="t", saver="workflow")


async def start_asking(client, queue, text):
    # A worker that is shutting down can take a task with it, which then waits out this timeout.
    handle = await client.start_workflow(
        "Asking", {"log": [text]}, id=text, task_queue=queue, task_timeout=timedelta(seconds=3)
    )
    await eventually(lambda: handle.query("waiting"))
    return handle


@pytest.mark.parametrize("state", [Log, DeltaLog])
async def test_memory_spans_workflows_workers_and_plain_graphs(store, open_store, connect, state):
    await run_agent(await connect(store), counting(state), turn("a"), "first")
    await counting(state).compile(checkpointer=store.checkpointer()).ainvoke({"log": ["b"]}, T)
    cold = await connect(await open_store())
    result = await run_agent(cold, counting(state), turn("c"), "second")
    assert result["log"] == [
        *("a", "count 1", "again 2", "b", "count 4", "again 5", "c", "count 7", "again 8")
    ]
    session = await store.history.session("t")
    assert (session.runs, session.steps, session.forks) == (2, 6, 0)


async def test_memory_spans_continue_as_new(store, client):
    async with serving(client, chain(count, state=Log), workflows=[Turns]) as queue:
        result = await client.execute_workflow(Turns.run, list("abc"), id="w", task_queue=queue)
    assert result["log"] == ["a", "count 1", "b", "count 3", "c", "count 5"]
    assert len(await store.history.runs("t")) == 3


async def test_a_thread_larger_than_temporals_limit_is_loaded(store, client):
    big = prose(1, 100_000) * 50
    await counting().compile(checkpointer=store.checkpointer()).ainvoke({"log": [big]}, T)
    result = await run_agent(client, counting(), turn("more"))
    assert result["log"] == [big, "count 1", "again 2", "more", "count 4", "again 5"]


@pytest.mark.parametrize("cache", [100, 0], ids=["cache on", "cache off"])
async def test_each_step_has_one_row_of_its_kind(store, client, cache):
    options = {"workflows": [EveryKind], "max_cached_workflows": cache}
    async with serving(client, counting(), **options) as queue:
        await client.execute_workflow(EveryKind.run, id="w", task_queue=queue)
    await store.reconcile(client)
    steps = [*await store.history.steps("first"), *await store.history.steps("second")]
    assert [(s.kind, s.node, s.step, s.delta["log"]) for s in steps] == [
        ("activity", "count", 1, ["count 0"]),
        ("workflow", "count_again", 2, ["again 1"]),
        ("cached", "count", 1, ["count 0"]),
        ("workflow", "count_again", 2, ["again 1"]),
        ("update", "count", 3, ["edited"]),
    ]
    assert {(s.graph, s.workflow_id, s.status) for s in steps} == {("agent", "w", "completed")}


async def refuse(state):
    raise ApplicationError("no", non_retryable=True)


@pytest.mark.parametrize("place", ["activity", "workflow"])
async def test_a_failed_node_has_one_row_and_leaves_its_checkpoint(store, client, place):
    builder = chain(count, (refuse, {"execute_in": place}), state=Log)
    with pytest.raises(WorkflowFailureError):
        await run_agent(client, builder, turn("a"))
    steps = await store.history.steps("t")
    assert [(s.kind, s.status) for s in steps] == [("activity", "completed"), (place, "failed")]
    app = chain(count, refuse, state=Log).compile(checkpointer=store.checkpointer())
    state = await app.aget_state(T)
    assert (state.values, state.next) == ({"log": ["a", "count 1"]}, ("refuse",))


async def test_time_travel_forks_and_leaves_the_original_whole(store, client):
    await run_agent(client, counting(), turn("a"), "original")
    app = counting().compile(checkpointer=store.checkpointer())
    original = await scenarios.history_of(app, T)
    first, second = await store.history.steps("t")
    assert await store.state_at(first) == {"log": ["a", "count 1"]}

    fork = await app.aupdate_state(await store.config_at(first), {"log": ["edited"]})
    job = Job(None, "t", "workflow", checkpoint_id=fork["configurable"]["checkpoint_id"])
    result = await run_agent(client, counting(), job, "fork")

    assert result == {"log": ["a", "count 1", "edited", "again 3"]}
    assert (await app.aget_state(T)).values == result
    assert (await scenarios.history_of(app, T))[: len(original)] == original
    assert await store.state_at(second) == {"log": ["a", "count 1", "again 2"]}
    assert (await store.history.session("t")).forks == 1


async def test_a_step_without_checkpoints_has_no_state(store, client):
    await run_agent(client, counting(), Job({"log": []}, thread="t"))
    (step,) = await store.history.steps("t")
    assert await store.state_at(step) is None
    with pytest.raises(NotFoundError, match="WorkflowSaver"):
        await store.config_at(step)


async def test_two_live_workflows_fork_a_thread_and_lose_nothing(store, client, caplog):
    async with serving(client, asking(), workflows=[Asking]) as queue:
        handles = [await start_asking(client, queue, text) for text in "ab"]
        assert "has forked" not in caplog.text
        results = []
        for handle in handles:
            await handle.signal("reply", handle.id)
            results.append(await handle.result())
    assert results == [
        {"log": ["a", "count 1", "left a", "again 3"]},
        {"log": ["a", "count 1", "b", "count 3", "left b", "again 5"]},
    ]
    assert "Thread t has forked" in caplog.text
    assert (await store.history.session("t")).forks == 1
    history = await scenarios.history_of(asking().compile(checkpointer=store.checkpointer()), T)
    parents = {state["parent"] for state in history}
    assert [state["values"] for state in history if state["id"] not in parents] == results


async def test_a_later_workflow_resumes_an_interrupt(store, client):
    await run_agent(client, asking(), turn("a"), "first")
    app = asking().compile(checkpointer=store.checkpointer())
    assert [asked.value for asked in (await app.aget_state(T)).interrupts] == ["left?"]
    job = Job(None, "t", "workflow", resumes=["yes"])
    result = await run_agent(client, asking(), job, "second")
    assert result["log"] == ["a", "count 1", "left yes", "again 3"]


@pytest.mark.parametrize("had_plugin", [True, False])
async def test_a_run_begun_under_in_memory_saver_finishes(store, client, connect, had_plugin):
    old = client if had_plugin else await connect()
    options = {"task_queue": "q", "max_cached_workflows": 0}
    async with serving(old, asking(), workflows=[AskingInMemory], **options):
        handle = await start_asking(client, "q", "old")
    async with serving(client, asking(), workflows=[Asking], **options):
        await handle.signal("reply", "yes")
        assert await handle.result() == {"log": ["old", "count 1", "left yes", "again 3"]}
        assert await store.checkpointer().aget_tuple(T) is None
        await start_asking(client, "q", "new")
        assert await store.checkpointer().aget_tuple(T)


async def test_the_way_out_keeps_runs_in_flight(store, client):
    options = {"task_queue": "q", "max_cached_workflows": 0}
    async with serving(client, asking(), workflows=[Asking], **options):
        old = await start_asking(client, "q", "old")
    async with serving(client, asking(), workflows=[AskingOnTheWayOut], **options):
        for handle in (old, await start_asking(client, "q", "new")):
            await handle.signal("reply", "yes")
            assert await handle.result() == {"log": [handle.id, "count 1", "left yes", "again 3"]}
    head = await store.checkpointer().aget_tuple(T)
    assert head.checkpoint["channel_values"]["log"] == ["old", "count 1", "left yes", "again 3"]


@pytest.mark.parametrize("encrypted", [True, False])
async def test_a_codec_hides_checkpoints(stack, open_store, connect, sql, bucket, encrypted):
    store = await open_store(
        s3_url=f"s3://{bucket}/x",
        s3_threshold=2000,
        data_converter=ENCRYPTING if encrypted else None,
    )
    secret = "the-secret-word"
    config = T | {"metadata": {"note": secret}}
    app = counting().compile(checkpointer=store.checkpointer())
    await app.ainvoke({"log": [secret, prose(1, 20_000)]}, config)
    await app.aupdate_state(T, {"log": [secret]})
    result = await run_agent(await connect(store), counting(), turn(secret))
    assert result["log"].count(secret) == 3
    assert [state async for state in app.aget_state_history(T, filter={"note": secret})]

    assert appears_in(sql.dump(), secret) != encrypted
    # Compression alone hides text, so each body must also bear the codec's mark.
    objects = list(bucket_contents(stack.s3_client(), bucket).values())
    rows = await sql.column("SELECT body FROM stepstore._blob WHERE body IS NOT NULL")
    assert objects and rows
    assert {b"binary/encrypted" in body for body in [*objects, *rows]} == {encrypted}


async def test_misuse_inside_a_workflow_names_the_fix(store, client, monkeypatch):
    monkeypatch.setattr(workflows, "outside", {"store": store, "saver": store.checkpointer()})
    fixes = {
        "make checkpointer": "use stepstore.WorkflowSaver()",
        "use checkpointer": "use stepstore.WorkflowSaver()",
        "once": "only inside an activity",
        "sync": "Use ainvoke",
        "delete": "store.erase()",
        "unknown checkpoint": "aget_state_history",
    }
    async with serving(client, counting(), workflows=[Misuse]) as queue:
        for what, fix in fixes.items():
            assert fix in await client.execute_workflow(Misuse.run, what, id=what, task_queue=queue)


async def test_without_the_plugin_it_names_the_fix(connect):
    client = await connect()
    async with serving(client, counting()) as queue:
        handle = await client.start_workflow(Agent.run, turn("a"), id="w", task_queue=queue)

        async def failures():
            events = (await handle.fetch_history()).events
            failed = (event.workflow_task_failed_event_attributes for event in events)
            return "".join(each.failure.message for each in failed)

        assert "plugins=[store.plugin()]" in await eventually(failures)
        await handle.terminate()


async def test_outside_a_workflow_it_names_the_fix():
    app = counting().compile(checkpointer=stepstore.WorkflowSaver())
    with pytest.raises(ConfigurationError, match=r"use store\.checkpointer\(\)"):
        await app.ainvoke({"log": []}, T)


@pytest.mark.parametrize("cache", [100, 0], ids=["cache on", "cache off"])
async def test_one_workflow_runs_several_threads_at_once(store, client, cache):
    options = {"workflows": [ManyThreads], "max_cached_workflows": cache}
    async with serving(client, counting(), **options) as queue:
        results = await client.execute_workflow(ManyThreads.run, id="w", task_queue=queue)
    app = counting().compile(checkpointer=store.checkpointer())
    for mode, result in zip(["sync", "async", "exit"], results, strict=True):
        assert result == {"log": [mode, "count 1", "again 2", "count 3", "again 4"]}
        assert (await app.aget_state(thread(mode))).values == result
        kinds = [step.kind for step in await store.history.steps(mode)]
        assert kinds == (["activity"] * 2 if mode == "exit" else ["activity", "workflow"] * 2)


async def test_a_closed_stream_has_saved_what_it_yielded(store, client):
    async with serving(client, counting(), workflows=[LeavesEarly]) as queue:
        await client.execute_workflow(LeavesEarly.run, id="w", task_queue=queue)
    state = await counting().compile(checkpointer=store.checkpointer()).aget_state(T)
    assert state.values == {"log": ["count 0"]}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # The open stream.
async def test_a_run_ends_only_after_the_writes_of_a_stream_that_it_left(store, client, durability):
    plain = asking().compile(checkpointer=InMemorySaver())
    await plain.ainvoke({"log": []}, T)
    paused = await plain.aget_state(T)
    resumed = await plain.ainvoke(Command(resume="yes"), T)

    async with serving(client, asking(), workflows=[BreaksAtInterrupt]) as queue:
        results = [
            await client.execute_workflow(
                BreaksAtInterrupt.run, args=[durability, then], id=then, task_queue=queue
            )
            for then in ("return", "continue")
        ]

    app = asking().compile(checkpointer=store.checkpointer())
    state = await app.aget_state(thread("return"))
    assert (state.values, state.next) == (paused.values, paused.next)
    assert [each.value for each in state.interrupts] == [each.value for each in paused.interrupts]
    assert results == [None, resumed]


async def test_a_write_outlasts_an_outage(store, client, monkeypatch):
    write, faults = ThreadWriter.write, [ConnectionError(), UnavailableError(), ConnectionError()]

    async def lose_the_reply(*args):
        await write(*args)
        if faults:
            raise faults.pop()

    monkeypatch.setattr(ThreadWriter, "write", lose_the_reply)
    await run_agent(client, counting(), turn("a"))
    assert not faults
    saved = await scenarios.checkpoints_of(store.checkpointer(), T)
    assert [each["parent"] for each in saved] == [None, *(each["id"] for each in saved[:3])]
    assert [step.kind for step in await store.history.steps("t")] == ["activity", "workflow"]


async def test_a_value_above_the_limit_fails_the_workflow(open_store, connect):
    client = await connect(await open_store(max_payload_size=50_000))
    job = Job({"messages": [], "size": 60_000}, "t", "workflow")
    with pytest.raises(WorkflowFailureError) as failure:
        await run_agent(client, chain((talk, IN_WORKFLOW)), job)
    assert "max_payload_size" in str(failure.value.cause)


async def dawdle(state):
    await asyncio.sleep(state["n"] * 0.4)
    return {"log": [state["n"]]}


def slow_fan_out():
    builder = StateGraph(Log).add_node("square", dawdle, metadata=dict(ACTIVITY))
    builder.add_node(count_again, metadata=dict(IN_WORKFLOW)).add_edge("square", "count_again")
    return builder.add_conditional_edges(START, scenarios.scatter)


async def test_writes_slower_than_a_workflow_task_replay(store, client, monkeypatch):
    write, delays = ThreadWriter.write, [0, 1.5, 0.5, 1.5]

    async def slowly(*args):
        await asyncio.sleep(delays.pop(0) if delays else 0)
        await write(*args)

    monkeypatch.setattr(ThreadWriter, "write", slowly)
    async with serving(client, slow_fan_out()) as queue:
        handle = await client.start_workflow(
            Agent.run, turn("a"), id="w", task_queue=queue, task_timeout=timedelta(seconds=1.5)
        )
        result = await handle.result()
    assert result == {"log": ["a", 0, 1, 2, 3, "again 5"]}
    history = await scenarios.history_of(slow_fan_out().compile(store.checkpointer()), T)
    assert [state["parent"] for state in history] == [None, *(s["id"] for s in history[:3])]
    assert history[-1]["values"] == result
    langgraph = LangGraphPlugin(
        {"agent": slow_fan_out()},
        default_activity_options={"start_to_close_timeout": scenarios.MINUTE},
    )
    await Replayer(
        workflows=[Agent], namespace=client.namespace, plugins=[store.plugin(), langgraph]
    ).replay_workflow(await handle.fetch_history())


async def test_a_replay_at_a_later_time_continues_the_stored_checkpoint(store, client, monkeypatch):
    # On replay, the SDK merges a task that ended during a slow write with the task after it.
    write, delays = ThreadWriter.write, []

    async def slowly(*args):
        await asyncio.sleep(delays.pop() if delays else 0)
        await write(*args)

    async def say(text, turns):
        async def is_done():
            return await handle.query(Chat.turns_taken) == turns

        await handle.signal(Chat.say, text)
        await eventually(is_done)

    def builder():
        return chain((count_again, IN_WORKFLOW), state=Log)

    monkeypatch.setattr(ThreadWriter, "write", slowly)
    async with serving(client, builder(), workflows=[Chat]) as queue:
        handle = await client.start_workflow(
            Chat.run, id="w", task_queue=queue, task_timeout=timedelta(seconds=2)
        )
        await say("a", turns=1)
        await say("", turns=1)  # It merges only tasks that follow one without commands.
        delays.append(2.2)
        await say("b", turns=2)
    async with serving(client, builder(), workflows=[Chat], task_queue=queue):
        await handle.signal(Chat.say, "c")
        result = await handle.result()
    history = await scenarios.history_of(builder().compile(store.checkpointer()), T)
    assert (
        result == history[-1]["values"] == {"log": ["a", "again 1", "b", "again 3", "c", "again 5"]}
    )
    assert [each["parent"] for each in history] == [None, *(each["id"] for each in history[:8])]


async def test_a_reset_run_forks_from_what_it_inherits(store, client):
    async with serving(client, asking(), workflows=[Asking]) as queue:
        handle = await start_asking(client, queue, "a")
        await handle.signal("reply", "first")
        first = await handle.result()
        events = (await handle.fetch_history()).events
        signal = next(
            e for e in events if e.HasField("workflow_execution_signaled_event_attributes")
        )
        point = next(
            e.event_id
            for e in events[signal.event_id :: -1]
            if e.HasField("workflow_task_completed_event_attributes")
        )
        await client.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace=client.namespace,
                workflow_execution=WorkflowExecution(workflow_id="a"),
                workflow_task_finish_event_id=point,
                reset_reapply_exclude_types=[
                    ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL
                ],
                request_id="reset",
            )
        )
        handle = client.get_workflow_handle("a")
        await handle.signal("reply", "second")
        second = await handle.result()
    assert second == {"log": ["a", "count 1", "left second", "again 3"]}
    history = await scenarios.history_of(asking().compile(checkpointer=store.checkpointer()), T)
    parents = {state["parent"] for state in history}
    assert parents <= {None, *(state["id"] for state in history)}
    assert [state["values"] for state in history if state["id"] not in parents] == [first, second]


async def hang(state):
    await asyncio.Event().wait()


async def test_a_cancelled_workflow_leaves_its_last_checkpoint(store, client):
    app = chain(count, hang, state=Log).compile(checkpointer=store.checkpointer())

    async def hanging():
        return (await app.aget_state(T)).next == ("hang",)

    async with serving(client, chain(count, hang, state=Log)) as queue:
        handle = await client.start_workflow(Agent.run, turn("a"), id="w", task_queue=queue)
        await eventually(hanging)
        await handle.cancel()
        with pytest.raises(WorkflowFailureError):
            await handle.result()
    assert (await app.aget_state(T)).values == {"log": ["a", "count 1"]}
    steps = await store.history.steps("t")
    assert [(s.kind, s.status) for s in steps] == [
        ("activity", "completed"),
        ("activity", "cancelled"),
    ]


async def test_an_erased_thread_starts_afresh(store, client):
    app = counting().compile(checkpointer=store.checkpointer())
    await app.ainvoke({"log": ["old"]}, T)
    await store.erase("t", client, apply=True)
    result = await run_agent(client, counting(), turn("new"))
    assert (await app.aget_state(T)).values == result == {"log": ["new", "count 1", "again 2"]}
