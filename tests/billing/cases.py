"""Ways to call a model. Each takes the URL of its account at the providers, and makes an update."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import aioboto3
import anthropic
import boto3
import openai
from deepagents import create_deep_agent
from google import genai
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

GPT, CLAUDE, GEMINI = "gpt-5", "claude-sonnet-4-5", "gemini-2.5-flash"
BEDROCK = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
HELLO = [{"role": "user", "content": "Hello"}]
COMPACTING = {"context_management": {"edits": [{"type": "compact_20260112"}]}}
AWS = {"region_name": "us-east-1", "aws_access_key_id": "none", "aws_secret_access_key": "none"}

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def gpt(url, **options):
    return ChatOpenAI(model=GPT, base_url=url, api_key="none", stream_usage=True, **options)


def claude(url, **options):
    return ChatAnthropic(model=CLAUDE, base_url=url, api_key="none", **options)


def gemini(url, **options):
    return ChatGoogleGenerativeAI(model=GEMINI, base_url=url, api_key="none", **options)


class Answer(BaseModel):
    answer: str


@tool
def lookup(query: str) -> str:
    """Look a reservation up."""
    return f"{query} is confirmed"


def add_model_cases(name, make, **options):
    async def returned(url):
        return {"messages": [await make(url, **options).ainvoke(HELLO)]}

    async def streamed(url):
        async for _ in make(url, **options).astream(HELLO):
            pass

    async def structured(url):
        for streaming in (False, True):
            model = make(url, streaming=streaming, **options).with_structured_output(Answer)
            answer = (await model.ainvoke(HELLO)).answer
        return {"messages": [{"role": "assistant", "content": answer}]}

    CASES.update({f"{name}_{each.__name__}": each for each in (returned, streamed, structured)})


add_model_cases("openai", gpt)
add_model_cases("flex", gpt, service_tier="flex")
add_model_cases("priority", gpt, service_tier="priority", use_responses_api=True)
add_model_cases("anthropic", claude)
add_model_cases("compaction", claude, betas=["compact-2026-01-12"], **COMPACTING)
add_model_cases("gemini", gemini)


@case
async def unparsable_output(url):
    with suppress(ValueError):
        await gpt(url).with_structured_output(Answer).ainvoke("garble")


@case
async def several_candidates(url):
    await gpt(url, n=3).ainvoke(HELLO)


@case
async def overlapping_calls(url):
    batches = [make(url).abatch(["a", "b", "c"]) for make in (gpt, claude, gemini)]
    return {"messages": [m for batch in await asyncio.gather(*batches) for m in batch]}


@case
async def answered_from_cache(url):
    model = gpt(url, cache=InMemoryCache())
    return {"messages": [await model.ainvoke(HELLO), await model.ainvoke(HELLO)]}


class Wrapper(BaseChatModel):
    inner: BaseChatModel

    @property
    def _llm_type(self):
        return "wrapper"

    def _generate(self, messages, *_, **__):
        return ChatResult(generations=[ChatGeneration(message=self.inner.invoke(messages))])


@case
async def wrapped_models(url):
    return {"messages": [await Wrapper(inner=make(url)).ainvoke(HELLO) for make in (gpt, gemini)]}


@case
async def in_a_thread_pool(url):
    from langchain_core.callbacks import CallbackManager

    config = {"callbacks": CallbackManager.configure()}
    with ThreadPoolExecutor() as pool:
        await asyncio.wrap_future(pool.submit(gpt(url).invoke, HELLO, config))


@case
async def openai_client(url):
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
        await client.embeddings.create(
            model="text-embedding-3-small", input="a", encoding_format="float"
        )
        async for _ in await client.responses.create(model=GPT, input="Hello", stream=True):
            pass
        replies = [await client.chat.completions.create(model=GPT, messages=HELLO) for _ in "ab"]
    total = {"input_tokens": sum(reply.usage.prompt_tokens for reply in replies)}
    return {"messages": [replies[0].model_dump(), {"usage": total}]}


@case
async def anthropic_client(url):
    def call():
        client = anthropic.Anthropic(base_url=url, api_key="none")
        with client.messages.stream(model=CLAUDE, max_tokens=9, messages=HELLO) as stream:
            stream.until_done()
        return client.beta.messages.create(model=CLAUDE, max_tokens=9, messages=HELLO, **COMPACTING)

    return {"messages": [(await asyncio.to_thread(call)).model_dump(mode="json")]}


@case
async def gemini_client_beside_a_watched_one(url):
    client = genai.Client(api_key="none", http_options={"base_url": url})
    reply = await asyncio.to_thread(client.models.generate_content, model=GEMINI, contents="Hello")
    return {"messages": [reply.model_dump(mode="json"), await gpt(url).ainvoke(HELLO)]}


@case
async def chunks_of_a_client_that_is_not_watched(url):
    client = genai.Client(api_key="none", http_options={"base_url": url})
    reply = await asyncio.to_thread(client.models.generate_content, model=GEMINI, contents="Hello")
    last = reply.model_dump(mode="json")
    first = last | {"usage_metadata": last["usage_metadata"] | {"candidates_token_count": 1}}
    return {"messages": [first, last]}


@case
async def a_total_that_names_its_model(url):
    replies = await gpt(url).abatch(["a", "b"])
    usage = {"input_tokens": sum(reply.usage_metadata["input_tokens"] for reply in replies)}
    return {"messages": [{"model": GPT, "usage": usage}]}


@case
async def bedrock_converse(url):
    request = {"modelId": BEDROCK, "messages": [{"role": "user", "content": [{"text": "Hello"}]}]}

    def call():
        client = boto3.Session().client("bedrock-runtime", endpoint_url=url, **AWS)
        list(client.converse_stream(**request)["stream"])
        return client.converse(**request)

    async with aioboto3.Session().client("bedrock-runtime", endpoint_url=url, **AWS) as client:
        async for _ in (await client.converse_stream(**request))["stream"]:
            pass
    return {"messages": [await asyncio.to_thread(call)]}


def summarizing_agent(url, **options):
    summary = SummarizationMiddleware(claude(url), trigger=("messages", 4), keep=("messages", 2))
    return create_agent(gpt(url), [lookup], middleware=[summary], **options)


def deep_agent(url, **options):
    """It has a subagent of deepagents, and another within a tool."""
    expert = create_agent(claude(url), [lookup])

    @tool
    async def ask_expert(query: str) -> str:
        """Ask a subagent."""
        return (await expert.ainvoke({"messages": "use lookup"}))["messages"][-1].text

    helper = {
        "name": "helper",
        "description": "Helps.",
        "system_prompt": "Help.",
        "tools": [lookup],
    }
    return create_deep_agent(gpt(url), [ask_expert], subagents=[helper], **options)


AGENTS = {
    "summarizing": (summarizing_agent, ["use lookup", "Thanks", "use lookup", "Bye"]),
    "deep": (deep_agent, ["use ask_expert", "use task"]),
}


@case
async def agents_within_a_node(url):
    messages = []
    for name, (make, turns) in AGENTS.items():
        agent = make(url, checkpointer=InMemorySaver())
        for turn in turns:
            state = await agent.ainvoke({"messages": turn}, {"configurable": {"thread_id": name}})
        messages += state["messages"]
    return {"messages": messages}
