"""One right row for each node execution, whatever the shape of the graph."""

import asyncio
from datetime import timedelta

from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.contrib.workflow_streams import WorkflowStream
from temporalio.langgraph import entrypoint as registered_entrypoint
from temporalio.langgraph import graph

from tests.support.agents import (
    ACTIVITY,
    IN_WORKFLOW,
    Agent,
    Job,
    State,
    chain,
    chat,
    chat_graph,
    prose,
    run_agent,
    serving,
)

EMPTY = {"messages": []}


def in_a_thread(state):
    return {"messages": ["sync"]}


async def on_the_loop(state):
    return {"messages": ["async"]}


async def commanding(state):
    return Command(update={"messages": ["command"]})


async def silent(state):
    return None


async def mutating(state):
    state["messages"].append("sneaked in")
    return {"messages": ["last"]}


async def test_rows_are_final_once_the_worker_has_shut_down(client, store, sql, namespace):
    agent = chain(in_a_thread, on_the_loop, commanding, silent, mutating)
    result = await run_agent(client, agent, Job(EMPTY, thread="thread"))

    rows = await sql("SELECT * FROM stepstore.steps ORDER BY step")
    assert [(row["node"], row["step"], row["delta"]) for row in rows] == [
        ("in_a_thread", 1, {"messages": ["sync"]}),
        ("on_the_loop", 2, {"messages": ["async"]}),
        ("commanding", 3, {"messages": ["command"]}),
        ("silent", 4, None),
        ("mutating", 5, {"messages": ["last"]}),
    ]
    assert result["messages"] == ["sync", "async", "command", "last"]
    same = "namespace, session_id, workflow_id, kind, graph, attempt, status, delta_complete"
    assert [
        tuple(row.values()) for row in await sql(f"SELECT DISTINCT {same} FROM stepstore.steps")
    ] == [(namespace, "thread", "run", "activity", "agent", 1, "completed", True)]
    (run,) = await store.history.runs("thread")
    assert (run.status, run.steps, run.history_complete) == ("completed", 5, True)
    last = await store.history.step("thread", 5)
    assert await store.history.input(last) == {"messages": ["sync", "async", "command"]}


async def test_a_row_pins_the_blobs_that_temporal_names(client, sql):
    await run_agent(client, chat_graph(), chat(3, 5000))

    history = (await client.get_workflow_handle("run").fetch_history()).events
    claimed = b"".join(event.SerializeToString() for event in history)
    for row in await sql("SELECT input, result FROM stepstore._attempt WHERE step > 1"):
        assert row["input"].hex.encode() in claimed
        assert row["result"].hex.encode() in claimed


async def fan_out(state):
    return [
        Send("branch", {"n": n, "text": prose(n, state["size"])}) for n in range(state["steps"])
    ]


async def branch(state):
    await asyncio.sleep(0.3 if state["n"] == 0 else 0)
    return {"messages": [{"n": state["n"], "text": state["text"].upper()}]}


async def test_150_sends_of_30_kb_give_150_rows_in_the_order_of_their_paths(client, store):
    agent = StateGraph(State)
    agent.add_node("branch", branch, metadata=dict(ACTIVITY))
    agent.add_conditional_edges(START, fan_out)

    result = await run_agent(client, agent, chat(150, 30_000))

    steps = await store.history.steps("run")
    assert len(result["messages"]) == 150
    assert [step.delta["messages"][0]["n"] for step in steps] == list(range(150))
    assert {(step.step, step.status) for step in steps} == {(1, "completed")}
    assert await store.history.steps("run", limit=2, offset=148) == steps[148:]


async def call_inner(state):
    await graph("inner").compile().ainvoke(state)


async def test_a_subgraphs_steps_stand_between_those_of_its_parent(client, store):
    graphs = {
        "agent": chain(silent, (call_inner, IN_WORKFLOW), commanding),
        "inner": chain(in_a_thread, on_the_loop),
    }
    await run_agent(client, None, Job(EMPTY), langgraph={"graphs": graphs})

    steps = await store.history.steps("run")
    assert [(s.graph, s.node, s.step, s.checkpoint_ns.partition(":")[0]) for s in steps] == [
        ("agent", "silent", 1, ""),
        ("inner", "in_a_thread", 1, "call_inner"),
        ("inner", "on_the_loop", 2, "call_inner"),
        ("agent", "commanding", 3, ""),
    ]


async def approve(state):
    return {"messages": [interrupt("Go ahead?")]}


async def test_an_interrupt_and_its_resume_are_two_steps(client, store):
    await run_agent(client, chain(approve), Job(EMPTY, "asked", "memory"), "first")
    await run_agent(client, chain(approve), Job(EMPTY, "answered", "memory", ["yes"]), "second")

    asking, going_on = await store.history.steps("answered")
    assert (asking.status, asking.step, asking.delta) == ("interrupted", 1, None)
    assert (going_on.status, going_on.step, going_on.delta) == (
        "completed",
        1,
        {"messages": ["yes"]},
    )
    assert [each["value"] for each in await store.history.interrupts(asking)] == ["Go ahead?"]
    sessions = {session.session_id: session.status for session in await store.history.sessions()}
    assert sessions == {"asked": "waiting", "answered": "completed"}


@task
async def square(number):
    return [number, number * number]


@entrypoint()
async def squares(numbers):
    return await asyncio.gather(*(square(number) for number in numbers))


@workflow.defn(sandboxed=False)
class Functional:
    @workflow.run
    async def run(self) -> list:
        return await registered_entrypoint("squares").ainvoke([2, 3])


async def test_each_functional_task_is_a_step(client, store):
    langgraph = {
        "entrypoints": {"squares": squares},
        "tasks": [square],
        "activity_options": {"square": dict(ACTIVITY)},
    }
    async with serving(client, workflows=[Functional], langgraph=langgraph) as queue:
        await client.execute_workflow(Functional.run, id="run", task_queue=queue)

    steps = await store.history.steps("run")
    assert [(s.graph, s.node, await store.history.input(s), s.delta) for s in steps] == [
        ("squares", "square", 2, [2, 4]),
        ("squares", "square", 3, [3, 9]),
    ]


async def streaming(state):
    get_stream_writer()({"token": prose(0, 10_000)})
    return {"messages": ["streamed"]}


@workflow.defn(sandboxed=False)
class Streaming:
    def __init__(self):
        self.stream = WorkflowStream()

    @workflow.run
    async def run(self) -> list:
        return [update async for update in graph("agent").compile().astream(EMPTY)]


async def test_a_streaming_node_is_one_step(client, store):
    options = {"workflows": [Streaming], "langgraph": {"streaming_topic": "tokens"}}
    async with serving(client, chain(streaming), **options) as queue:
        updates = await client.execute_workflow(Streaming.run, id="run", task_queue=queue)

    (step,) = await store.history.steps("run")
    assert updates == [{"streaming": step.delta}]
    assert step.status == "completed"


@workflow.defn(sandboxed=False)
class Family:
    @workflow.run
    async def run(self, generation: int) -> None:
        await graph("agent").compile().ainvoke(chat(1, 5000).input)
        if generation == 0:
            await workflow.execute_child_workflow(Agent.run, chat(2, 5000), id="child")
            workflow.continue_as_new(1)


async def test_children_are_sessions_and_continued_runs_are_not(client, store):
    async with serving(client, chat_graph(), workflows=[Family, Agent]) as queue:
        await client.execute_workflow(Family.run, 0, id="parent", task_queue=queue)

    runs = await store.history.runs("parent")
    assert [(run.status, run.steps) for run in runs] == [("continued_as_new", 1), ("completed", 1)]
    assert [step.status for step in await store.history.steps("child")] == ["completed"] * 2


async def test_steps_inherited_through_a_reset_stay_out_of_totals(client, store, sql):
    async with serving(client, chat_graph()) as queue:
        handle = await client.start_workflow(Agent.run, chat(3, 5000), id="run", task_queue=queue)
        await handle.result()
        events = (await handle.fetch_history()).events
        tasks = [e for e in events if e.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED]
        reset = await client.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace=client.namespace,
                workflow_execution=WorkflowExecution(workflow_id="run"),
                workflow_task_finish_event_id=tasks[2].event_id,
                request_id="reset",
            )
        )
        await client.get_workflow_handle("run", run_id=reset.run_id).result()

    rows = await sql("SELECT * FROM stepstore.steps WHERE run_id = $1 ORDER BY step", reset.run_id)
    assert [row["inherited_from_run_id"] for row in rows] == [handle.result_run_id] * 2 + [None]
    assert {row["status"] for row in rows} == {"completed"}
    assert (await store.history.session("run")).steps == 4
    assert await sql.value("SELECT runs FROM stepstore.node_stats") == 4


async def test_an_activity_id_that_is_used_again_loses_no_step(client, sql):
    reused = {"activity_id": "same", "start_to_close_timeout": timedelta(seconds=30)}
    await run_agent(client, chain(in_a_thread, on_the_loop, **reused), Job(EMPTY))

    rows = await sql("SELECT activity_id, node, status FROM stepstore.steps ORDER BY step")
    assert [tuple(row.values()) for row in rows] == [
        ("same", "in_a_thread", "completed"),
        ("same", "on_the_loop", "completed"),
    ]
