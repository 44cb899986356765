"""token_usage equals what the providers have billed, however a model is called and a graph is run."""

import asyncio
import operator
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from typing import Annotated, TypedDict

import httpx
import openai
import pytest
from langgraph.graph import MessagesState
from langgraph.types import Command, RetryPolicy, interrupt
from temporalio import activity, common, workflow
from temporalio.worker import Worker

from tests.billing.cases import AGENTS, CASES, GPT, HELLO, claude, gemini, gpt
from tests.billing.conftest import invoice, recorded
from tests.support.agents import Agent, Job, chain, serving
from tests.support.codecs import ENCRYPTING
from tests.support.servers import appears_in

# LangChain dumps the SDKs' responses, whose models do not declare all that providers send.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")

WAYS = ["plugin", "saver", "graphs", "plain"]
RETRIES = common.RetryPolicy(initial_interval=timedelta(milliseconds=10), maximum_attempts=3)


class State(TypedDict, total=False):
    messages: Annotated[list, operator.add]
    history: list
    case: str
    url: str


@asynccontextmanager
async def remote(store, client, graph):
    async with Worker(client, task_queue="graphs", plugins=[store.graphs({"app": graph})]):
        yield store.remote("app", client, task_queue="graphs")


@pytest.fixture
async def start(way, store, client):
    """Takes nodes, and gives a function that runs them in a line as the named session."""
    async with AsyncExitStack() as stack:

        async def start_graph(*nodes):
            if way in ("graphs", "plain"):
                builder = chain(*nodes, state=State)
                retries = RetryPolicy(initial_interval=0.01, jitter=False, retry_on=Exception)
                for spec in builder.nodes.values():
                    spec.retry_policy = retries
                if way == "graphs":
                    app = await stack.enter_async_context(remote(store, client, builder.compile()))
                else:
                    app = builder.compile(checkpointer=store.checkpointer())
                return lambda name, state: app.ainvoke(state, {"configurable": {"thread_id": name}})
            graph = chain(*nodes, state=State, retry_policy=RETRIES)
            queue = await stack.enter_async_context(serving(client, graph))

            def run(name, state):
                job = Job(state, name, "workflow") if way == "saver" else Job(state)
                return client.execute_workflow(Agent.run, job, id=name, task_queue=queue)

            return run

        yield start_graph


async def act(state):
    return await CASES[state["case"]](state["url"]) or {}


async def repeat(state):
    return {"history": state.get("messages", [])}


@pytest.mark.parametrize("way", WAYS)
async def test_every_way_to_call_a_model(start, way, providers, sql):
    run = await start(act, repeat)
    # The ways under Temporal watch clients through the same code, so they share the cases out.
    names = list(CASES) if way == "plain" else list(CASES)[WAYS.index(way) :: 3]

    for name in names:
        await run(f"{name}.", {"case": name, "url": providers.url(name)})

    for name in names:
        assert await recorded(sql, f"{name}.") == invoice(providers, name), name
    calls = await sql("SELECT DISTINCT node, attempt, lost FROM stepstore.model_calls")
    assert calls == [{"node": "act", "attempt": 1, "lost": False}]


async def answer_with_the_whole_list(state):
    state["history"].append(await gpt(state["url"]).ainvoke(HELLO))
    # This one stands for a client that is not watched, and whose answers have no ids.
    usage = {"input_tokens": 100 + len(state["history"]), "output_tokens": 1}
    state["history"].append({"role": "assistant", "content": "ok", "model": "own", "usage": usage})
    return state


@pytest.mark.parametrize("way", WAYS)
async def test_a_history_that_passes_from_session_to_session_counts_once(start, providers, sql):
    run, history = await start(answer_with_the_whole_list), []

    for turn in range(4):
        state = await run(f"turn-{turn}", {"history": history, "url": providers.url("chat")})
        history = state["history"]

    found = await recorded(sql, "turn")
    assert found.pop(("own", None))["input_tokens"] == 101 + 103 + 105 + 107
    assert found == invoice(providers, "chat")


async def answer_twice(state):
    return {"messages": await gpt(state["url"]).abatch(["a", "b"])}


async def add_up(state):
    total = sum(reply.usage_metadata["input_tokens"] for reply in state["messages"])
    usage = {"usage": {"input_tokens": total, "output_tokens": 1}}
    return {"history": [usage, usage | {"model": GPT}]}


@pytest.mark.parametrize("way", ["plain", "graphs"])
async def test_a_later_nodes_total_is_no_call(start, providers, sql):
    run = await start(answer_twice, add_up)
    await run("total", {"url": providers.url("total")})
    assert await recorded(sql, "total") == invoice(providers, "total")


@pytest.mark.parametrize("way", ["plain"])
async def test_a_background_response_counts_once_however_often_it_is_fetched(start, providers, sql):
    reply = openai.OpenAI(base_url=providers.url("slow"), api_key="none").responses.create
    stored = reply(model=GPT, input="Hello").model_dump(mode="json")
    bodies = {"slow": stored | {"background": True}, "old": stored | {"id": "old"}}

    def serve(request):
        return httpx.Response(200, json=bodies[request.url.path.rpartition("/")[2]])

    async def fetch(state):
        http = httpx.AsyncClient(transport=httpx.MockTransport(serve))
        async with openai.AsyncOpenAI(
            base_url=state["url"], api_key="none", http_client=http
        ) as own:
            for name in ("slow", "slow", "old"):
                await own.responses.retrieve(name)

    run = await start(fetch)
    for _ in range(2):
        await run("slow", {"url": providers.url("slow")})
    assert await recorded(sql, "slow") == invoice(providers, "slow")
    assert await sql.column("SELECT lost FROM stepstore.model_calls") == [False]


tries = Counter()


async def fail_after_the_call(state):
    reply = await claude(state["url"]).ainvoke(HELLO)
    tries[state["url"]] += 1
    if tries[state["url"]] < 3:
        raise ValueError("No luck.")
    return {"messages": [reply]}


@pytest.mark.parametrize("way", WAYS)
async def test_attempts_that_fail_are_billed_and_marked(start, store, providers, sql):
    run = await start(fail_after_the_call)

    await run("flaky", {"url": providers.url("flaky")})

    assert await recorded(sql, "flaky") == invoice(providers, "flaky")
    lost = await sql.column("SELECT lost FROM stepstore.model_calls ORDER BY called_at")
    assert lost == [True, True, False]
    tokens = sum(charge.input + charge.output for charge in providers.charges)
    assert await sql.value("SELECT sum(tokens) FROM stepstore.attempts") == tokens
    assert await sql.value("SELECT lost_calls FROM stepstore.token_usage") == 2
    assert [step.tokens for step in await store.history.steps("flaky")] == [tokens]


def outlive_the_timeout(state):
    """A thread cannot be cancelled, so its second call comes after its attempt has ended."""
    gpt(state["url"]).invoke(HELLO)
    if activity.info().attempt == 1:
        time.sleep(2.5)
        gemini(state["url"]).invoke(HELLO)
    return {}


async def test_an_attempt_that_temporal_gave_up_on(open_store, connect, providers, sql):
    store = await open_store(data_converter=ENCRYPTING)
    gpt(providers.url("warm")).invoke(HELLO)
    timeout = {"start_to_close_timeout": timedelta(seconds=1.5), "retry_policy": RETRIES}
    client = await connect(store)
    async with serving(client, chain(outlive_the_timeout, state=State, **timeout)) as queue:
        job = Job({"url": providers.url("late")})
        await client.execute_workflow(Agent.run, job, id="late", task_queue=queue)
        while len(providers.bill("late")) < 2:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.2)
    await store.close()

    assert await recorded(sql, "late") == invoice(providers, "late")
    calls = await sql("SELECT DISTINCT attempt, lost FROM stepstore.model_calls")
    assert {(call["attempt"], call["lost"]) for call in calls} >= {(1, True)}
    assert all(call["lost"] for call in calls if call["attempt"] == 1)
    assert not appears_in(sql.dump(), "chatcmpl-")


@pytest.mark.parametrize("way", ["plain", "graphs"])
async def test_agents(store, client, providers, sql, way):
    for name, (make, turns) in AGENTS.items():
        async with AsyncExitStack() as stack:
            if way == "plain":
                app = make(providers.url(name), checkpointer=store.checkpointer())
            else:
                app = await stack.enter_async_context(
                    remote(store, client, make(providers.url(name)))
                )
            config = {"configurable": {"thread_id": name}}
            streamed, *others = ({"messages": turn} for turn in turns)
            async for _ in app.astream(streamed, config, stream_mode="messages", subgraphs=True):
                pass
            for turn, durability in zip(others, ["exit", "async", "sync"], strict=False):
                await app.ainvoke(turn, config, durability=durability)

        assert await recorded(sql, name) == invoice(providers, name)
        assert len(invoice(providers, name)) == 2
    nodes = await sql.column("SELECT DISTINCT node FROM stepstore.model_calls WHERE NOT lost")
    assert {"SummarizationMiddleware.before_model", "model"} <= set(nodes)


async def test_a_subgraph_that_is_interrupted_and_hands_off(open_store, namespace, providers, sql):
    """It runs synchronously, and another process resumes it."""
    url = providers.url("nested")

    def draft(state):
        return {"messages": [gpt(url).invoke(HELLO)]}

    def approve(state):
        gemini(url).invoke(HELLO)
        interrupt("Send it?")
        update = {"messages": [*state["messages"], claude(url).invoke(HELLO)]}
        return Command(graph=Command.PARENT, update=update)

    inner = chain(draft, approve, state=MessagesState).compile()

    def team(state):
        return inner.invoke(state)

    for given in ({"messages": []}, Command(resume="yes")):
        app = chain(team, state=MessagesState).compile((await open_store()).checkpointer())
        await asyncio.to_thread(app.invoke, given, {"configurable": {"thread_id": "nested"}})

    assert await recorded(sql, "nested") == invoice(providers, "nested")
    calls = await sql("SELECT node, lost FROM stepstore.model_calls ORDER BY called_at")
    assert [tuple(call.values()) for call in calls] == [("draft", False), *[("approve", False)] * 3]


@activity.defn
async def classify(url: str) -> str:
    return (await gpt(url).ainvoke(HELLO)).text


@workflow.defn(sandboxed=False)
class Classify:
    @workflow.run
    async def run(self, url: str) -> None:
        for execute in (workflow.execute_activity, workflow.execute_local_activity):
            await execute(classify, url, start_to_close_timeout=timedelta(seconds=30))


async def test_activities_that_are_no_steps_are_billed_too(client, providers, sql):
    async with serving(client, workflows=[Classify], activities=[classify]) as queue:
        await client.execute_workflow(
            Classify.run, providers.url("own"), id="own", task_queue=queue
        )
        assert await recorded(sql, "own") == invoice(providers, "own")
    assert await sql("SELECT FROM stepstore.steps") == []
