"""Calls that are one activity: `activity_per="run"`, graph factories and entrypoints."""

import asyncio
import threading
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Annotated
from uuid import uuid4

import pytest
from langgraph.channels import UntrackedValue
from langgraph.func import entrypoint, task
from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt
from temporalio import activity
from temporalio.common import RetryPolicy

from stepstore.errors import ConfigurationError, NodeLostError
from tests.graphs.patterns.parts import EMPTY, Log, chain, says
from tests.graphs.production import doomed
from tests.graphs.production.support import (
    PRICES,
    Gate,
    Nodes,
    billed_model,
    checkpoints_of,
    graphs_plugin,
    histories,
    per_node,
    per_run,
    soon,
    thread,
    turn,
)
from tests.graphs.support import THREAD, collect, events

TASKS = 700


async def activities(backend):
    found = await histories(backend.client)
    return [each for history in found for each in events(history, "activity_task_scheduled")]


async def test_a_subgraph_s_change_in_place_outlasts_the_worker_of_its_router(backend):
    gate = Gate()

    def mask(state):
        state["messages"][-1].content = "card ****"

    async def route(state):
        await gate.wait()
        return []

    inner = chain(MessagesState, answer=lambda _: {"messages": "card 4111"}, mask=mask).compile()
    graph = chain(MessagesState, inner=inner).add_conditional_edges("inner", route)
    async with backend.worker(graph):
        call = backend.call({"messages": "hi"}, THREAD)
        await gate.reached()
    gate.open()
    async with backend.worker(graph):
        assert [each.text for each in (await soon(call))["messages"]] == ["hi", "card ****"]


@per_run
async def test_a_run_is_one_activity_with_a_checkpoint_after_each_superstep(backend):
    node, gate = Nodes(), Gate()
    graph = chain(a=node("a"), inner=chain(b=node("b"), slow=node("slow", gate)).compile())
    async with backend.worker(graph, options={"heartbeat_timeout": timedelta(seconds=2)}):
        call = backend.call(EMPTY, THREAD)
        await gate.reached()
        (waiting,) = (await soon(backend.remote().aget_state(THREAD, subgraphs=True))).tasks
        assert (waiting.state.values, waiting.state.next) == ({"log": ["a", "b"]}, ("slow",))
        await asyncio.sleep(3)  # Only heartbeats keep it alive for so long.
        gate.open()
        await soon(call)
    assert gate.arrivals == 1
    (only,) = await activities(backend)
    assert only.heartbeat_timeout.seconds == 2


@per_node
async def test_both_settings_give_the_same_steps_messages_costs_and_streams(backend, sql):
    await sql(PRICES)
    model, history, records = billed_model(), backend.store.history, {}

    def reply(state, writer):
        writer("replying")
        return {"messages": model.invoke(state["messages"])}

    def ask(state):
        return {"messages": [("user", interrupt("more?"))]}

    inner = chain(MessagesState, ask=ask, again=reply).compile()
    for name in ("node", "run"):
        backend.activity_per, chunks = name, []
        async with backend.worker(chain(MessagesState, reply=reply, inner=inner)):
            for given in ({"messages": "hi"}, Command(resume="yes")):
                modes = {"stream_mode": ["updates", "messages", "custom"], "subgraphs": True}
                chunks += await soon(
                    collect(backend.remote().astream(given, thread(name), **modes))
                )
        await backend.store.reconcile(backend.client)
        steps = [step for step in await history.steps(name) if step.node != "inner"]
        records[name] = {
            "steps": [(s.graph, s.node, s.step, s.status, s.tokens, s.cost) for s in steps],
            "deltas": [len(await history.delta(step) or {}) for step in steps],
            "messages": [(m.role, m.text, m.node) for m in await history.messages(name)],
            "runs": [(r.status, r.total_tokens, r.cost) for r in await history.graph_runs(name)],
            "chunks": [
                (len(ns), mode, data[0].content if mode == "messages" else list(data))
                for ns, mode, data in chunks
            ],
        }
    assert records["node"]["runs"] == [("interrupted", 15, 20), ("completed", 15, 20)]
    assert records["run"] == records["node"]


@per_run
async def test_nodes_share_live_objects(backend):
    class State(Log):
        lock: Annotated[object, UntrackedValue]

    lock = threading.Lock()
    nodes = {"a": lambda state: {"lock": lock}, "b": lambda state: turn(state["lock"] is lock)}
    graph = chain(State, options={"output_schema": Log}, **nodes)
    async with backend.worker(graph):
        assert await soon(backend.call(EMPTY, THREAD)) == turn(True)


@per_run
async def test_a_lost_worker_counts_against_the_limit_only_until_the_next_checkpoint(
    backend, tmp_path
):
    journal = tmp_path / "journal"
    call = backend.call(EMPTY, THREAD)
    for name in "bd":
        async with backend.process(doomed.dying, journal, name) as process:
            assert await soon(process.wait()) == -9
    graph, options = doomed.dying(journal)
    async with backend.worker(graph, options=options):
        assert await soon(call) == {"log": list("abcde")}
    assert journal.read_text().split() == list("abbcdde")


@per_run
async def test_a_node_that_kills_every_worker_ends_the_run(backend, tmp_path):
    journal = tmp_path / "journal"
    call = backend.call(EMPTY, THREAD)
    for _ in range(2):
        async with backend.process(doomed.dying, journal, "b") as process:
            assert await soon(process.wait()) == -9
    graph, options = doomed.dying(journal)
    async with backend.worker(graph, options=options):
        with pytest.raises(NodeLostError):
            await soon(call)
        assert await soon(backend.call(None, THREAD)) == {"log": list("abcde")}
    assert journal.read_text().split() == list("abbbcde")


async def test_a_timeout_for_all_nodes_bounds_each_node_or_task_and_never_a_run(backend):
    async def nap(seconds):
        naps.append(seconds)
        await asyncio.sleep(seconds)

    @entrypoint()
    async def tasks(seconds):
        for _ in range(4):
            await nap_task(seconds)
        return "rested"

    naps, nap_task = [], task(nap)
    nodes = chain(**dict.fromkeys("abcd", lambda state: asyncio.run(nap(0.7))))

    async def hang(state):
        await asyncio.sleep(600)

    options = {
        "start_to_close_timeout": timedelta(seconds=2),
        "retry_policy": RetryPolicy(maximum_attempts=1),
    }
    async with backend.worker(options=options, nodes=nodes, tasks=tasks, hangs=chain(hang=hang)):
        calls = [backend.call(EMPTY, name="nodes"), backend.call(0.7, name="tasks")]
        stuck = [backend.call(EMPTY, name="hangs"), backend.call(600, name="tasks")]
        assert await soon(asyncio.gather(*calls)) == [EMPTY, "rested"]
        for call in stuck:
            with pytest.raises(NodeLostError, match=r"hang|nap"):
                await soon(call)
    assert naps.count(0.7) == 8


@task
def double(number):
    return 2 * number


@entrypoint()
def doubles(number):
    return double(number).result()


async def test_options_that_no_activity_could_take_are_refused(store):
    far, plain = {"task_queue": "gpu"}, chain(render=says("a"))
    marked = chain(render=(says("a"), {"metadata": far}))
    for graph, activity_per, options, named in [
        (doubles, "node", {"double": far}, "double"),
        (doubles, "run", {"app.double": far}, "double"),
        (plain, "run", {"render": far}, "render"),
        (marked, "run", None, "render"),
        (chain(inner=marked.compile()), "run", None, "render"),
        (lambda config: plain, "node", {"render": far}, "render"),
        (plain, "step", None, "activity_per"),
    ]:
        with pytest.raises(ConfigurationError, match=named):
            graphs_plugin(store, {"app": graph}, activity_per, options)


async def test_an_entrypoint_need_not_be_deterministic(backend):
    given = []

    @task
    async def note(request, number):
        given.append((request, number))

    @entrypoint()
    async def batch(count):
        request = uuid4()
        for number in range(count):
            await note(request, number)
        return request

    async with backend.worker(batch, options={}), asyncio.timeout(150):
        request = await backend.call(TASKS, THREAD)
    assert sorted(given) == [(request, number) for number in range(TASKS)]
    assert len(await activities(backend)) == 1
    steps = await backend.store.history.steps("thread")
    assert [step.status for step in steps if step.node == "note"] == ["completed"] * TASKS


async def test_an_entrypoints_body_may_use_the_network(backend):
    requests = []

    async def respond(reader, writer):
        requests.append(await reader.readline())
        writer.write(b"a reply")
        writer.close()

    @entrypoint()
    async def chat(question):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(question.encode())
        reply = await reader.read()
        writer.close()
        return reply.decode()

    async with await asyncio.start_server(respond, "127.0.0.1") as server, backend.worker(chat):
        assert await soon(backend.call("a question\n", THREAD)) == "a reply"
    assert requests == [b"a question\n"]


async def test_a_deploy_repeats_only_the_running_task_of_an_entrypoint(backend):
    node, gate = Nodes(), Gate()

    @task
    async def work(name):
        await node(name, gate if name == "slow" else None)({})
        return name

    @entrypoint()
    async def steps(names):
        return [await work(name) for name in names]

    async with backend.worker(steps):
        call = backend.call(["a", "b", "slow", "c"], THREAD)
        await gate.reached()
    gate.open()
    async with backend.worker(steps):
        assert await soon(call) == node.finished == ["a", "b", "slow", "c"]


def for_tenant(config):
    tenant = config["configurable"]["tenant"]
    return chain(
        greet=lambda state: turn(f"{tenant} in {activity.info().activity_id}"),
        ask=lambda state: turn(interrupt("ok?")),
    )


async def for_tenant_later(config):
    await asyncio.sleep(0)
    return for_tenant(config).compile()


@per_node
@pytest.mark.parametrize("factory", [for_tenant, for_tenant_later])
async def test_a_factory_builds_each_calls_graph_from_its_config(backend, factory):
    async with backend.worker(factory):
        for tenant in ("acme", "initech"):
            config = {"configurable": {"thread_id": "thread", "tenant": tenant}}
            await soon(backend.call(EMPTY, config))
            (only,) = await activities(backend)
            assert (await soon(backend.remote().aget_state(config))).next == ("ask",)
            state = await soon(backend.call(Command(resume="yes"), config))
            assert state["log"][-2:] == [f"{tenant} in {only.activity_id}", "yes"]


@per_node
async def test_a_factory_holds_its_resource_for_the_run_and_always_releases_it(backend):
    seen, gate = [], Gate()

    @asynccontextmanager
    async def connected(config):
        async def use(state):
            seen.append("use")
            if state["log"][-1] == "fail":
                raise ValueError("failed")
            if state["log"][-1] == "wait":
                await gate.wait()

        if config["configurable"].get("is_down"):
            raise ConnectionError("no such server")
        seen.append("open")
        try:
            yield chain(a=use, b=use).compile()
        finally:
            seen.append("close")

    async with backend.worker(connected):
        await soon(backend.call(turn("fine"), THREAD))
        with pytest.raises(ValueError, match="failed"):
            await soon(backend.call(turn("fail"), THREAD))
        backend.call(turn("wait"), THREAD)
        await gate.reached()
        await soon(backend.remote().cancel(THREAD))
        assert seen == ["open", "use", "use", "close", *["open", "use", "close"] * 2]

        before = await checkpoints_of(backend.store)
        with pytest.raises(ConnectionError, match="no such server"):
            await soon(backend.call(EMPTY, {"configurable": {"thread_id": "thread", "is_down": 1}}))
        assert await checkpoints_of(backend.store) == before
    assert await backend.statuses() == ["completed", "failed", "cancelled", "failed"]
