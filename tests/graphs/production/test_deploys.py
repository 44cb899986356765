"""A deploy stops the worker in the middle of a node, and starts one with a changed graph."""

import itertools
import operator
import random
import time
from datetime import timedelta
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.common import RetryPolicy
from temporalio.worker import Replayer

import stepstore
from stepstore import errors
from tests.graphs.patterns.parts import EMPTY, Log, chain, says, side_by_side
from tests.graphs.production.support import (
    Gate,
    Nodes,
    checkpoints_of,
    graphs_plugin,
    histories,
    per_node,
    soon,
    turn,
)
from tests.graphs.support import THREAD, collect
from tests.graphs.workflows import Script
from tests.support.agents import prose
from tests.support.servers import eventually


async def stop_at(gate, backend, graph, given=EMPTY):
    """Start a run, and stop its worker once a node has reached the gate."""
    async with backend.worker(graph):
        call = backend.call(given, THREAD)
        await gate.reached()
    return call


async def test_large_keys_in_another_order_keep_their_values(backend):
    texts, gate = {key: prose(key, 20_000) for key in ("contract", "invoice")}, Gate()

    def build(keys, gate=None):
        def read(state):
            return {"log": [{key: state[key] for key in texts}]}

        fields = {**dict.fromkeys(keys, str), "log": Annotated[list, operator.add]}
        nodes = {"fill": lambda state: texts, "wait": Nodes()("wait", gate), "read": read}
        return chain(TypedDict("State", fields), **nodes)

    call = await stop_at(gate, backend, build(["contract", "invoice"], gate))
    async with backend.worker(build(["invoice", "contract"])):
        assert await soon(call) == {**texts, "log": ["wait", texts]}


async def test_subgraphs_whose_nodes_share_a_name_are_not_mixed_up(backend):
    node, gate = Nodes(), Gate()

    def agents(**gates):
        return chain(**{name: chain(model=node(name, gates[name])).compile() for name in gates})

    call = await stop_at(gate, backend, agents(payer=None, writer=gate))
    async with backend.worker(agents(guard=None, payer=None, writer=None)):
        state = await soon(call)
    assert node.finished == ["payer", "writer"]
    assert state == {"log": ["payer", "payer", "writer"]}  # A subgraph returns its whole log.


@pytest.mark.parametrize(
    ("new", "rest"),
    [("front a b slow c", "slow c"), ("renamed b slow c", "slow c"), ("b slow new", "slow new")],
)
async def test_a_run_goes_on_from_its_checkpoint(backend, new, rest):
    node, gate = Nodes(), Gate()
    old = chain(a=node("a"), b=node("b"), slow=node("slow", gate), c=node("c"))
    call = await stop_at(gate, backend, old)
    async with backend.worker(chain(**{name: node(name) for name in new.split()})):
        log = ["a", "b", *rest.split()]
        assert await soon(call) == {"log": log}
        assert node.finished == log
        assert await soon(backend.call(EMPTY, THREAD)) == {"log": [*log, *new.split()]}


async def test_a_run_can_be_cancelled_after_a_deploy(backend):
    node, gate = Nodes(), Gate()
    call = await stop_at(gate, backend, chain(a=node("a"), slow=node("slow", gate)))
    async with backend.worker(chain(front=node("front"), a=node("a"), slow=node("slow", gate))):
        await gate.reached(2)
        assert await soon(backend.remote().cancel(THREAD))
        with pytest.raises(errors.RunCancelledError):
            await soon(call)
        gate.open()
        assert await soon(backend.call(None, THREAD)) == {"log": ["a", "slow"]}


async def test_a_finished_node_of_an_unfinished_superstep_does_not_run_again(backend):
    node, gate = Nodes(), Gate()

    async def quick_is_stored():
        stored = await checkpoints_of(backend.store)
        steps = await backend.store.history.steps("thread")
        is_written = any(write[2] == ["quick"] for write in stored[0].pending_writes)
        return is_written or any((s.node, s.status) == ("quick", "completed") for s in steps)

    async with backend.worker(side_by_side(quick=node("quick"), slow=node("slow", gate))):
        call = backend.call(EMPTY, THREAD)
        await gate.reached()
        await eventually(quick_is_stored)
    new = side_by_side(new=node("new"), quick=node("quick"), slow=node("slow"))
    async with backend.worker(new):
        assert await soon(call) == {"log": ["quick", "slow"]}
    assert node.finished == ["quick", "slow"]


async def test_a_users_workflow_goes_on_and_replays_with_any_graph(backend):
    node, gate = Nodes(), Gate()

    async def script():
        app = stepstore.graph("app")
        await app.ainvoke(EMPTY, THREAD)
        return await collect(app.astream(turn("again"), THREAD))

    async def slow(state):
        return await node("slow", gate if "again" in state["log"] else None)(state)

    async with backend.worker(chain(a=node("a"), slow=slow)):
        handle = await backend.start(script)
        await gate.reached()
    async with backend.worker(chain(front=node("front"), slow=node("slow"), end=node("end"))):
        assert await soon(handle.result()) == [{name: turn(name)} for name in ("a", "slow", "end")]
    assert node.finished == ["a", "slow", "a", "slow", "end"]

    store = backend.store
    unrelated = graphs_plugin(store, {"app": chain(other=says("other"))}, backend.activity_per)
    replayer = Replayer(workflows=[Script], plugins=[store.plugin(), unrelated])
    await replayer.replay_workflow(await handle.fetch_history())


async def test_checkpointed_entries_keep_what_their_reducer_stamped(backend):
    def stamp(old, new):
        return old + [[entry, time.time(), random.random()] for entry in new]

    class State(TypedDict):
        log: Annotated[list, stamp]

    node, gate = Nodes(), Gate()
    graph = chain(State, a=node("a"), slow=node("slow", gate), b=node("b"))
    call = await stop_at(gate, backend, graph, turn("in"))
    stored = (await checkpoints_of(backend.store))[0].checkpoint["channel_values"]["log"]
    gate.open()
    async with backend.worker(graph):
        log = (await soon(call))["log"]
    assert [entry for entry, *_ in log] == ["in", "a", "slow", "b"]
    assert log[:2] == stored


def ask(state):
    return {"log": [interrupt("ok?")]}


def asking(name):
    return chain(a=says("a"), **{name: ask})


def asking_in_a_subgraph(name):
    return chain(inner=asking(name).compile())


def asking_in_a_called_graph(name):
    inner = chain(middle=asking(name).compile()).compile()

    async def call(state):
        return await inner.ainvoke(state)

    return chain(call=call)


def an_asking_subgraph(name):
    return chain(**{name: asking("ask").compile()})


def stopping_before(name):
    return chain(a=says("a"), **{name: says("yes")}).compile(interrupt_before=[name])


def sending_to(name):
    builder = chain(a=says("a")).add_node(name, ask)
    return builder.add_conditional_edges("a", lambda state: [Send(name, state)])


def joining_in(name):
    builder = StateGraph(Log).add_node("a", says("a")).add_edge(START, "a")
    builder.add_node("pause", lambda state: None).add_edge(START, "pause")
    builder.add_node("ask", lambda state: interrupt("ok?") and None).add_edge("pause", "ask")
    return builder.add_node(name, says("yes")).add_edge(["a", "ask"], name)


def joining_from(name):
    builder = StateGraph(Log).add_node(name, says("a")).add_edge(START, name)
    builder.add_node("pause", lambda state: None).add_edge(START, "pause")
    builder.add_node("ask", lambda state: interrupt("ok?") and None).add_edge("pause", "ask")
    return builder.add_node("merge", says("yes")).add_edge([name, "ask"], "merge")


WAITS = [
    *(asking, asking_in_a_subgraph, asking_in_a_called_graph, an_asking_subgraph),
    *(stopping_before, sending_to, joining_in, joining_from),
]


@pytest.mark.parametrize("build", WAITS)
async def test_renaming_what_a_thread_waits_for_is_an_error_that_changes_nothing(backend, build):
    answer = None if build is stopping_before else Command(resume="yes")
    async with backend.worker(old=build("approve"), new=build("confirm")):
        await soon(backend.call(EMPTY, THREAD, name="old"))
        before = await checkpoints_of(backend.store)
        with pytest.raises(errors.StepstoreError, match="approve") as raised:
            await soon(backend.call(answer, THREAD, name="new"))
        assert isinstance(raised.value, errors.GraphChangedError)
        assert await checkpoints_of(backend.store) == before
        assert await soon(backend.call(answer, THREAD, name="old")) == {"log": ["a", "yes"]}


async def test_new_input_starts_afresh_on_a_thread_whose_waiting_node_is_gone(backend):
    async with backend.worker(old=asking("approve"), new=chain(b=says("b"))):
        await soon(backend.call(EMPTY, THREAD, name="old"))
        assert await soon(backend.call(EMPTY, THREAD, name="new")) == {"log": ["a", "b"]}


async def test_renaming_a_running_node_fails_the_run_and_the_old_code_finishes_it(
    backend, activity_per
):
    node, gate = Nodes(), Gate()
    old = chain(a=node("a"), render=node("render", gate), b=node("b"))
    if activity_per == "node":  # Under this policy, Temporal would offer the node for ever.
        old.nodes["render"].metadata = {"retry_policy": RetryPolicy(timedelta(seconds=0.2))}
    call = await stop_at(gate, backend, old)
    async with backend.worker(chain(a=node("a"), draw=node("draw"), b=node("b"))):
        with pytest.raises(errors.StepstoreError, match="render") as raised:
            await soon(call)
    assert isinstance(raised.value, errors.GraphChangedError)
    gate.open()
    async with backend.worker(old):
        assert await soon(backend.call(None, THREAD)) == {"log": ["a", "render", "b"]}
    assert node.finished == ["a", "render", "b"]


@per_node
@pytest.mark.parametrize("place", ["first", "second", "third"])
async def test_a_reset_takes_a_run_back_with_its_subagents(backend, place):
    gate, numbers = Gate(), itertools.count()
    subagent = chain(note=lambda state: None).compile(checkpointer=True)

    def calling(name):
        async def node(state):
            notes = (await subagent.ainvoke({"log": [name]}))["log"]
            return {"log": [[name, next(numbers), notes]]}

        return node

    inner = chain(second=calling("second"), third=calling("third")).compile()
    graph = chain(first=calling("first"), inner=inner, last=Nodes()("last", gate))
    async with backend.worker(graph):
        run = await backend.remote().start(EMPTY, THREAD)
        await gate.reached()
        (history,) = await histories(backend.client)
        started = next(
            event.event_id
            for event in history.events
            if event.activity_task_scheduled_event_attributes.activity_type.name == f"app.{place}"
        )
        after = next(
            event.event_id
            for event in history.events[started:]
            if event.HasField("workflow_task_completed_event_attributes")
        )
        await backend.client.workflow_service.reset_workflow_execution(
            ResetWorkflowExecutionRequest(
                namespace=backend.client.namespace,
                workflow_execution=WorkflowExecution(workflow_id=history.workflow_id),
                workflow_task_finish_event_id=after,
                request_id="reset",
            )
        )
        await gate.reached(2)
        gate.open()
        log = (await soon(run))["log"]
    kept = ["first", "second", "third"].index(place) + 1
    numbered = [*range(kept), *range(3, 6 - kept)]
    entries = zip(["first", "second", "third"], numbered, strict=True)
    assert log[1:] == [*([name, number, [name]] for name, number in entries), "last"]
    assert (await backend.store.history.session("thread")).forks == 0
