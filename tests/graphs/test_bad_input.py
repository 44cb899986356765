"""What cannot work fails at start-up or at the call, and says why."""

import asyncio
import sys
import threading
import types
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langgraph.channels import UntrackedValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint, task
from langgraph.types import RetryPolicy
from temporalio import common
from temporalio.client import WorkflowFailureError
from temporalio.worker import Worker

import stepstore
from stepstore.errors import ConfigurationError, RemoteError, TooLargeError, UnsendableError
from stepstore.graphs.values import Values
from stepstore.values.serializer import StrictSerializer
from tests.graphs.conftest import Served
from tests.graphs.patterns.parts import EMPTY, Log, chain, says, side_by_side
from tests.graphs.support import THREAD, events
from tests.graphs.workflows import Script

GRAPH = chain(a=says("a"))
ALWAYS = {"retry_policy": RetryPolicy(initial_interval=0.01, retry_on=Exception)}


class Transcript(TypedDict):
    messages: Annotated[list, TranscriptChannel]


async def test_at_start_up(store, client, connect):
    def with_metadata(**metadata):
        return {"app": chain(a=(says("a"), {"metadata": metadata}))}

    for graphs, chosen, message in [
        ({}, {}, "by name"),
        ({"": GRAPH}, {}, "printable"),
        ({"app": RunnableLambda(str)}, {}, "RunnableLambda. Give a StateGraph"),
        ({"app": chain(Transcript, a=says("a"))}, {}, "'messages'.*TranscriptChannel"),
        ({"app": GRAPH}, {"timeout": 3}, "unknown option 'timeout'"),
        ({"app": GRAPH}, {"b": {"task_queue": "x"}}, "'b', which is no node"),
        ({"app": GRAPH}, {"heartbeat_timeout": timedelta()}, "above zero"),
        (with_metadata(start_to_close_timeout=5), {}, "app.a.*timedelta"),
        (with_metadata(retry_policy=RetryPolicy()), {}, "Give a temporalio.common.RetryPolicy"),
        (with_metadata(execute_in="here"), {}, "activity or workflow"),
        ({"app": GRAPH}, {"activity_id": "one"}, "unknown option 'activity_id'"),
        ({"app": chain(**{"é" * 500: says("a")})}, {}, "name that starts 'app.é.*1,004 bytes"),
        (with_metadata(task_queue="x" * 1001), {}, "task_queue that is 1,001 bytes"),
        (with_metadata(priority=common.Priority(fairness_key="x" * 65)), {}, "fairness_key"),
        (with_metadata(retry_policy=common.RetryPolicy(backoff_coefficient=0.5)), {}, "Backoff"),
        (with_metadata(cancellation_type="abandon"), {}, "ActivityCancellationType"),
        (with_metadata(summary_fn="text"), {}, "no function"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            store.graphs(graphs, activity_options=chosen)
    bare, plugin = await connect(), store.graphs({"app": GRAPH})
    with pytest.raises(ConfigurationError, match=r"lacks store\.plugin\(\)"):
        Worker(bare, task_queue="graphs", plugins=[plugin])
    with pytest.raises(ConfigurationError, match=r"store\.plugin\(\)"):
        store.remote("app", bare, task_queue="graphs")
    with pytest.raises(ConfigurationError, match="'app' twice"):
        Worker(client, task_queue="graphs", plugins=[plugin, store.graphs({"app": GRAPH})])
    with pytest.raises(ConfigurationError, match="only inside a workflow"):
        await stepstore.graph("app").ainvoke(EMPTY)


async def test_at_the_call(serve):
    def appends(state):
        state["log"].append(1)

    graphs = {"bound": GRAPH.compile().with_config(THREAD)}
    async with serve(GRAPH, clash=side_by_side(a=appends, b=appends), **graphs) as served:
        app = served.remote()
        for call, message in [
            (lambda: served.remote("nothing").ainvoke(EMPTY), "no graph 'nothing', only"),
            (lambda: served.remote("nothing").aget_state(THREAD), "no graph 'nothing', only"),
            (lambda: served.remote("clash").ainvoke(EMPTY), "'log' in place"),
            (lambda: served.remote("bound").ainvoke(EMPTY), "thread_id from with_config"),
            (lambda: app.ainvoke(EMPTY, {"configurable": "thread"}), "a dict, not a str"),
            (lambda: app.ainvoke(EMPTY, {"callbacks": [BaseCallbackHandler()]}), "with_config"),
            (lambda: app.ainvoke(EMPTY, stream_mode="tokens"), "no stream mode 'tokens'"),
            (lambda: app.ainvoke(EMPTY, control=object()), "does not take 'control'"),
            (lambda: app.ainvoke(EMPTY, if_busy="wait"), "if_busy is 'wait'"),
            (lambda: app.ainvoke(EMPTY, {"run_id": ""}), "A run_id is"),
            (lambda: app.aget_state({}), "takes a thread"),
            (lambda: app.join(THREAD, after="5"), "cursor"),
            (lambda: app.invoke(EMPTY), "ainvoke"),
            (lambda: app.astream_events(EMPTY), "astream_events"),
        ]:
            with pytest.raises(ConfigurationError, match=message):
                await call()


async def test_a_graphs_error_fails_the_workflow_and_not_its_task(serve, store, client):
    async def unknown():
        await stepstore.graph("nothing").ainvoke(EMPTY)

    async def endless():
        await stepstore.graph("endless").ainvoke(EMPTY, {"recursion_limit": 2})

    async def in_a_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(stepstore.graph("broken").ainvoke(EMPTY))

    async def streamed():
        async for _ in stepstore.graph("broken").astream(EMPTY):
            pass

    async def failure_of(served, script):
        handle = await served.start(script)
        with pytest.raises(WorkflowFailureError) as raised:
            await handle.result()
        assert not events(await handle.fetch_history(), "workflow_task_failed")
        return raised.value.cause

    graphs = {"endless": chain(a=says("a")).add_edge("a", "a"), "broken": chain(a=lambda _: 1 / 0)}
    async with serve(**graphs) as served:
        kinds = [
            (await failure_of(served, each)).type
            for each in (unknown, endless, in_a_group, streamed)
        ]
    expected = ConfigurationError, GraphRecursionError, ExceptionGroup, ZeroDivisionError
    assert kinds == [each.__name__ for each in expected]
    async with Worker(client, task_queue="graphs", workflows=[Script]):
        assert "store.graphs" in (await failure_of(Served(store, client), unknown)).message


async def test_a_value_that_cannot_cross_names_its_node_and_key(serve):
    class State(Log):
        connection: object
        session: Annotated[object, UntrackedValue]

    lock, tries = threading.Lock(), []

    def returns(state):
        tries.append(1)
        return {"connection": {"pool": [lock]}}

    def streams(state, writer):
        writer({"lock": lock})

    @entrypoint()
    async def passes(given):
        return {"lock": lock}

    graphs = {
        "returns": chain(State, connect=(returns, ALWAYS)),
        "streams": chain(talk=(streams, ALWAYS)),
        "passes": passes,
    }

    async def in_a_workflow():
        messages = []
        for given, options in [
            ({"connection": lock}, {}),
            ({"session": lock}, {"durability": "exit"}),
            (EMPTY, {"context": {"lock": lock}}),
            (EMPTY, {"config": {"configurable": {"lock": lock}}}),
        ]:
            try:
                await stepstore.graph("app").ainvoke(given, **options)
            except UnsendableError as error:
                messages.append(str(error))
        return messages

    replaying = {"max_cached_workflows": 0}
    async with serve(chain(State, read=says("a")), worker=replaying, **graphs) as served:
        for name, message in {
            "returns": r"key 'connection' from the node 'connect'.*lock at \['pool'\]\[0\]",
            "streams": r"node 'talk'.*lock at \['lock'\]",
            "passes": r"node 'passes'.*lock at .*\['lock'\]",
        }.items():
            with pytest.raises(UnsendableError, match=message):
                await served.remote(name).ainvoke(EMPTY, stream_mode="custom")
        with pytest.raises(UnsendableError, match=r"input of 'app'.*\['connection'\]"):
            await served.remote().ainvoke({"connection": lock})
        messages = await served.in_workflow(in_a_workflow)
    keys = ["['connection']", "'session'", "['context']['lock']", "['configurable']['lock']"]
    assert all(key in text for text, key in zip(messages, keys, strict=True)), messages
    assert tries == [1]


async def test_a_context_never_arrives_without_its_client(serve):
    @dataclass
    class Database:
        url: str

        def __post_init__(self):
            self.connection = threading.Lock()

    def reads(state, runtime):
        return {"log": [runtime.context.connection.locked()]}

    context = Database("url")
    declared = chain(options={"context_schema": Database}, reads=reads)
    async with serve(chain(reads=reads), declared=declared) as served:
        assert await served.remote("declared").ainvoke(EMPTY, context=context) == {"log": [False]}
        for given in ({"context": context}, {"config": {"configurable": {"database": context}}}):
            with pytest.raises(UnsendableError, match="Database, whose 'connection'"):
                await served.remote().ainvoke(EMPTY, **given)
        with pytest.raises(WorkflowFailureError) as failed:
            await served.in_workflow(lambda: stepstore.graph("app").ainvoke(EMPTY, context=context))
        assert failed.value.cause.type == "UnsendableError"


async def test_an_error_of_any_length_or_kind_ends_the_run(serve):
    class Abort(BaseException):
        pass

    long, tries = "x" * 3_000_000, []

    def verbose(state):
        raise ValueError(long) from KeyError(long)

    def aborts(state):
        tries.append(1)
        raise Abort("enough")

    @entrypoint()
    async def body(given):
        raise Abort("enough")

    async with serve(chain(a=verbose), node=chain(a=aborts), body=body) as served:
        with pytest.raises(ValueError, match="xxx") as raised:
            await served.remote().ainvoke(EMPTY)
        assert raised.value.args == (long,)
        with pytest.raises(WorkflowFailureError) as failed:
            await served.in_workflow(lambda: stepstore.graph("app").ainvoke(EMPTY))
        assert (failed.value.cause.type, failed.value.cause.cause.type) == (
            "ValueError",
            "KeyError",
        )
        for name in ("node", "body"):
            with pytest.raises(RemoteError, match="Abort: enough"):
                await served.remote(name).ainvoke(EMPTY)
    assert tries == [1]


async def test_what_is_too_large_fails_once(serve):
    class Halves(TypedDict):
        a: str
        b: str

    @task
    def text_of(size):
        return "x" * size

    @entrypoint()
    async def passes(size):
        return len(await text_of(size))

    graphs = {"returns": chain(a=(says("x" * 60_000), ALWAYS)), "passes": passes}
    grows = chain(a=says("x" * 30_000), b=says("y" * 30_000), c=says("c"))
    graphs["output"] = chain(
        Halves, a=lambda _: {"a": "x" * 30_000}, b=lambda _: {"b": "y" * 30_000}
    )
    async with serve(grows, settings={"max_payload_size": 50_000}, **graphs) as served:
        for name, given in {"returns": EMPTY, "passes": 60_000, "app": EMPTY, "output": {}}.items():
            with pytest.raises(TooLargeError, match="max_payload_size"):
                await served.remote(name).ainvoke(given)


def test_an_exception_is_revived_only_from_an_imported_class(monkeypatch):
    module = types.ModuleType("payments")
    code = """
class Declined(Exception):
    made = 0
    def __init__(self, client):
        Declined.made += 1
        self.client, self.status = client, 402
    def __str__(self):
        return f"declined by {type(self.client).__name__}"
"""
    exec(code, vars(module))
    monkeypatch.setitem(sys.modules, "payments", module)
    values = Values(StrictSerializer(()))
    typed = values.dump_error(module.Declined(threading.Lock()))
    error = values.load_error(typed)
    assert isinstance(error, module.Declined)
    assert (str(error), error.status, module.Declined.made) == ("declined by lock", 402, 1)

    elsewhere = values.load_error((typed[0], typed[1].replace(b"payments", b"tabnanny")))
    assert type(elsewhere) is RemoteError and "tabnanny" not in sys.modules
    assert str(elsewhere) == "tabnanny.Declined: declined by lock"


def test_an_exception_keeps_the_attributes_in_its_slots():
    @dataclass(slots=True)
    class Refused(Exception):
        status: int

    values = Values(StrictSerializer(()))
    assert values.load_error(values.dump_error(Refused(status=402))).status == 402
    assert values.load_error(values.dump_error(ImportError("no", name="numpy"))).name == "numpy"
