"""Each part of a call is priced, however the call is made, or else the call has no price."""

import asyncio
import re
import subprocess
import sys
from decimal import Decimal
from itertools import product

import anthropic
import httpx2
import openai
import pytest
from google import genai
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI

from tests.billing.cases import CLAUDE, COMPACTING, GEMINI, GPT, HELLO, claude, gemini, gpt
from tests.billing.conftest import invoice, recorded
from tests.support.agents import chain
from tests.support.commands import ROOT

# LangChain dumps the SDKs' responses, whose models do not declare all that providers send.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")

COSTS = "SELECT cost FROM stepstore.model_calls ORDER BY called_at"
OPTIONS = {"responses": {"use_responses_api": True}, "chat": {"stream_usage": True}}


async def in_a_node(store, thread, call):
    async def act(state):
        return {"salt": await asyncio.to_thread(call)}

    app = chain(act).compile(store.checkpointer())
    await app.ainvoke({"messages": []}, {"configurable": {"thread_id": thread}})


def by_client(api, url, model, prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    if api == "gemini":
        client = genai.Client(api_key="none", http_options={"base_url": url})
        create = client.models.generate_content_stream if stream else client.models.generate_content
        reply = create(model=model, contents=prompt)
        return [chunk.model_dump(mode="json") for chunk in (reply if stream else [reply])]
    if api == "anthropic":
        client = anthropic.Anthropic(base_url=url, api_key="none")
        reply = client.messages.create(model=model, max_tokens=9, messages=messages, stream=stream)
    elif api == "responses":
        client = openai.OpenAI(base_url=url, api_key="none")
        reply = client.responses.create(model=model, input=prompt, stream=stream)
    else:
        client = openai.OpenAI(base_url=url, api_key="none")
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = client.chat.completions.create(model=model, messages=messages, **options)
    return len(list(reply)) if stream else reply.model_dump(mode="json")


def by_langchain(api, url, model, prompt, stream, version):
    kind = {"gemini": ChatGoogleGenerativeAI, "anthropic": ChatAnthropic}.get(api, ChatOpenAI)
    options = {"output_version": version, "streaming": stream, **OPTIONS.get(api, {})}
    chat = kind(model=model, base_url=url, api_key="none", **options)
    if api == "anthropic" and re.search("web_search|code_interpreter", prompt):
        chat = chat.bind_tools([{"type": "web_search_20250305", "name": "web_search"}])
    return [chat.invoke(prompt)]


async def in_every_way(store, providers, api, model, prompt, watched):
    """Gives the name of each way, which is also its session and its account."""
    for stream, version in product((False, True), ("client", "v0", "responses/v1", "v1")):
        if version == "responses/v1" and api != "responses":
            continue
        if version == "client" and stream and not watched and api != "gemini":
            continue  # Nothing shows such a call.
        name = f"{version.replace('/', '-')}-{stream}."
        given = (api, providers.url(name), model, prompt, stream)
        if version == "client":
            await in_a_node(store, name, lambda given=given: by_client(*given))
        else:
            await in_a_node(store, name, lambda g=given, v=version: by_langchain(*g, v))
        yield name


@pytest.fixture(params=["watched", "unwatched"])
def watched(request):
    return request.param == "watched"


@pytest.fixture
async def either_store(open_store, namespace, watched):
    return await (open_store() if watched else open_store(watch_clients=False))


@pytest.mark.parametrize("model", ["grok-4", GEMINI])
async def test_reasoning_beside_the_completion_is_output(
    either_store, watched, providers, sql, model
):
    async for way in in_every_way(either_store, providers, "chat", model, "Hello", watched):
        assert await recorded(sql, way) == invoice(providers, way), way


@pytest.mark.parametrize(
    ("api", "model", "prompt"),
    [
        ("responses", GPT, "3 web_search, 1 failed_search, 2 open_page, 2 file_search"),
        ("anthropic", CLAUDE, "3 web_search, 1 failed_search, 1 code_interpreter"),
        ("gemini", GEMINI, "3 web_search"),
        ("gemini", "gemini-3-flash-preview", "3 web_search"),
    ],
)
async def test_hosted_searches_are_priced(
    either_store, watched, providers, sql, api, model, prompt
):
    async for way in in_every_way(either_store, providers, api, model, prompt, watched):
        assert await recorded(sql, way) == invoice(providers, way), way


@pytest.mark.parametrize(
    ("api", "model", "prompt"),
    [
        ("responses", GPT, "1 web_search, 1 code_interpreter"),
        ("responses", GPT, "1 image_generation"),
        ("responses", "gpt-3.5-turbo", "1 web_search"),
        ("chat", "gpt-4o-search-preview", "Hello"),
        ("anthropic", CLAUDE, "1 code_interpreter"),
    ],
)
async def test_a_tool_with_no_price_leaves_its_call_unpriced(
    either_store, watched, providers, sql, api, model, prompt
):
    async for way in in_every_way(either_store, providers, api, model, prompt, watched):
        bill = {key: counts | {"cost": None} for key, counts in providers.bill(way).items()}
        assert await recorded(sql, way) == bill, way
    assert await sql.value("SELECT bool_and(calls = unpriced_calls) FROM stepstore.token_usage")


async def test_a_count_that_was_not_told_leaves_its_call_unpriced(store, namespace, providers, sql):
    url = providers.url("a")
    sound = [{"type": "audio", "base64": "AAAA", "mime_type": "audio/wav"}]

    def call():
        with anthropic.Anthropic(base_url=url, api_key="none").messages.create(
            model=CLAUDE, max_tokens=9, messages=HELLO, stream=True
        ) as cut_off:
            next(cut_off)
        by_langchain("gemini", url, "gemini-2.5-flash-image", "1 image_generation", False, "v1")
        # Only the first of these has a rate for audio.
        for model in ("gemini-3-flash-preview", "gemini-2.5-pro"):
            by_langchain("gemini", url, model, [{"role": "user", "content": sound}], False, "v0")

    await in_a_node(store, "thread", call)
    assert [cost is None for cost in await sql.column(COSTS)] == [True, True, True, False]


async def test_geminis_tier_is_priced(store, namespace, providers, sql):
    url, model = providers.url("a"), "gemini-4-neon"

    def call():
        options = {"model": model, "base_url": url, "api_key": "none", "service_tier": "flex"}
        ChatGoogleGenerativeAI(**options).invoke(HELLO)
        client = genai.Client(api_key="none", http_options={"base_url": url})
        config = {"service_tier": "flex"}
        return client.models.generate_content(model=model, contents="a", config=config).model_dump()

    await in_a_node(store, "thread", call)
    assert await recorded(sql, "thread") == invoice(providers, "a")
    assert list(providers.bill("a")) == [(model, "flex")]


def answering(url, body):
    """A client that takes itself to be at a provider's real address, and sends nothing."""
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=body))
    return openai.OpenAI(
        base_url=url, api_key="none", http_client=httpx2.Client(transport=transport)
    )


async def test_the_address_and_the_request_fill_in_what_a_response_leaves_out(
    store, namespace, sql
):
    def chat(url, model, **usage):
        usage = {"prompt_tokens": 1000, "completion_tokens": 100, **usage}
        client = answering(url, {"model": model, "choices": [], "usage": usage})
        client.chat.completions.create(model=model, messages=HELLO)

    def call():
        chat("https://api.x.ai/v1", "grok-4", completion_tokens_details={"reasoning_tokens": 50})
        extras = {"reasoning_tokens": 2000, "citation_tokens": 500, "num_search_queries": 4}
        chat("https://api.perplexity.ai", "sonar-deep-research", total_tokens=1100, **extras)
        details = {"text_tokens": 100, "image_tokens": 200}
        usage = {"input_tokens": 300, "input_tokens_details": details, "output_tokens": 1000}
        client = answering("https://api.openai.com/v1", {"data": [], "usage": usage})
        client.images.generate(model="gpt-image-1", prompt="a")
        # This provider does not list the model, and its maker's price is not the bill.
        chat("https://api.cerebras.ai/v1", "deepseek-chat")

    await in_a_node(store, "thread", call)
    assert await store.update_prices() == 0
    costs = [Decimal("0.00525"), Decimal("0.0298"), Decimal("0.0425"), None]
    assert await sql.column(COSTS) == costs


async def search_and_run_code(store, providers):
    def call():
        for prompt in ("3 web_search", "1 code_interpreter", "Hello"):
            by_client("responses", providers.url(prompt[0]), GPT, prompt, False)

    await in_a_node(store, "thread", call)


async def test_a_later_price_has_every_part(store, namespace, providers, sql):
    await search_and_run_code(store, providers)
    await sql("UPDATE stepstore._model_call SET list_cost = NULL")

    assert await store.update_prices() == 2
    searched, plain = (invoice(providers, account)[GPT, None]["cost"] for account in "3H")
    assert await sql.column(COSTS) == [searched, None, plain]


async def test_own_prices_leave_no_tool_out(store, client, providers, sql):
    await search_and_run_code(store, providers)
    searched, ran, plain = (charge.output for charge in providers.charges)
    await sql("INSERT INTO stepstore.model_prices VALUES ('gpt-5', 0, 1e6)")

    async def check(*costs):
        totals = "SELECT ARRAY[sum(cost), sum(unpriced_calls)] FROM stepstore.token_usage"
        assert await sql.value(totals) == [sum(filter(None, costs)), costs.count(None)]

    for removed in (False, True):
        if removed:
            await store.erase("thread", apply=True)
        await store.update_prices(currency="USD")
        await sql("UPDATE stepstore.model_prices SET per_tool_use = NULL")
        await check(searched + Decimal("0.03"), None, plain)
        await store.update_prices(currency="EUR")
        await check(None, None, plain)
        await sql("UPDATE stepstore.model_prices SET per_tool_use = 2")
        await check(searched + 6, ran + 2, plain)


async def test_without_patches_what_langchain_drops_is_unpriced(
    open_store, namespace, providers, sql
):
    url = providers.url("a")

    def call():
        list(gpt(url).stream(HELLO, stream_usage=False))
        list(claude(url, betas=["compact-2026-01-12"], **COMPACTING).stream(HELLO))
        gemini(url).invoke(HELLO)

    await in_a_node(await open_store(watch_clients=False), "thread", call)
    assert [cost is None for cost in await sql.column(COSTS)] == [True, True, False]


UNPATCHED = """
import asyncio, sys
import aiobotocore.client, anthropic, botocore.client, openai
from langgraph.graph import MessagesState, StateGraph
from stepstore import Stepstore
from tests.billing.cases import GPT, HELLO, claude, gpt

def methods():
    bases = [openai._base_client.BaseClient, anthropic._base_client.BaseClient]
    bases += [botocore.client.BaseClient, aiobotocore.client.AioBaseClient]
    return [dict(vars(base)) for base in bases]

async def main(database_url, url):
    async def answer(state):
        await gpt(url, streaming=True).ainvoke(HELLO)
        client = openai.AsyncOpenAI(base_url=url, api_key="none")
        reply = await client.chat.completions.create(model=GPT, messages=HELLO)
        return {"raw": reply.model_dump(), "messages": [await claude(url).ainvoke(HELLO)]}

    class State(MessagesState):
        raw: dict

    before = methods()
    async with Stepstore(database_url, watch_clients=False) as store:
        app = StateGraph(State).add_node(answer).set_entry_point("answer")
        await app.compile(store.checkpointer()).ainvoke({"messages": []}, {"thread_id": "own"})
    assert methods() == before

asyncio.run(main(*sys.argv[1:]))
"""


async def test_watch_clients_false_patches_no_sdk(store, namespace, database_url, providers, sql):
    """A patch lasts as long as its process, so this needs a new one."""
    command = [sys.executable, "-c", UNPATCHED, database_url, providers.url("a")]
    ended = await asyncio.to_thread(
        subprocess.run, command, cwd=ROOT, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert await recorded(sql, "own") == invoice(providers, "a")
