"""An app that knows nothing of stepstore, so that any Agent Server can run it."""

import asyncio
import operator
import os
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.runtime import Runtime
from langgraph.types import Command, interrupt
from langgraph_sdk.runtime import ServerRuntime


class Parrot(BaseChatModel):
    """Says the last message again, word by word. "use TOOL" makes it call that tool."""

    @property
    def _llm_type(self):
        return "parrot"

    def _chunks(self, messages):
        text = messages[-1].text
        if text.startswith("use "):
            call = {"name": text[4:], "args": '{"text": "abc"}', "id": f"call-{len(messages)}"}
            return [AIMessageChunk("", tool_call_chunks=[call | {"index": 0}])]
        return [AIMessageChunk(f"{word} ") for word in text.split()]

    def _generate(self, messages, *_, **options):
        first, *rest = self._chunks(messages)
        whole = sum(rest, first)
        answer = AIMessage(whole.content, tool_calls=whole.tool_calls)
        return ChatResult(generations=[ChatGeneration(message=answer)])

    async def _astream(self, messages, *_, **options):
        for chunk in self._chunks(messages):
            yield ChatGenerationChunk(message=chunk)


def line(state, *nodes, **options):
    builder = StateGraph(state, **options).add_sequence(nodes)
    return builder.add_edge(START, nodes[0][0] if type(nodes[0]) is tuple else nodes[0].__name__)


async def model(state):
    return {"messages": [await Parrot().ainvoke(state["messages"])]}


def agent(*tools):
    builder = line(MessagesState, model).add_node("tools", ToolNode(tools))
    return builder.add_conditional_edges("model", tools_condition).add_edge("tools", "model")


@tool
def shout(text: str) -> str:
    """Say it loudly."""
    return text.upper()


@tool
async def delegate(text: str) -> str:
    """Ask another agent."""
    return (await chat.ainvoke({"messages": [text]}))["messages"][-1].text


chat = agent(shout).compile()
delegating = agent(delegate).compile()


class Steps(TypedDict, total=False):
    log: Annotated[list, operator.add]
    gate: str
    fail: bool
    leave: bool


async def first(state, runtime: Runtime):
    runtime.stream_writer({"at": "first"})
    return {"log": ["first"]}


async def second(state):
    """It waits for as long as the file `gate` exists."""
    while state.get("gate") and await asyncio.to_thread(os.path.exists, state["gate"]):
        await asyncio.sleep(0.02)
    if state.get("fail"):
        raise ValueError("It broke.")
    if state.get("leave"):
        return Command(graph=Command.PARENT, update={"log": ["left"]})
    return {"log": ["second"]}


def ask(state):
    return {"log": [interrupt({"question": "Go on?"})]}


steps = line(Steps, first, second).compile()
asking = line(Steps, first, ask).compile()
nested = line(Steps, ("inner", asking)).compile()


@dataclass
class Settings:
    tone: str = "plain"
    size: int = 1


class Seen(TypedDict, total=False):
    given: Any
    seen: dict


async def look(state, config: RunnableConfig, runtime: Runtime[Settings]):
    configurable = config["configurable"]
    user = configurable.get("langgraph_auth_user")
    item = await runtime.store.aget(("notes",), "shared")
    keys = ("thread_id", "run_id", "graph_id", "assistant_id", "user_id", "tone", "x-trace")
    seen = {key: configurable.get(key) for key in (*keys, "langgraph_auth_user_id")}
    seen |= {
        "context": runtime.context and vars(runtime.context),
        "user": user and [user.identity, len(user["secret"]), list(user.permissions)],
        "item": item and item.value,
        "greeting": os.environ.get("SERVED_GREETING"),
        "type": type(state.get("given")).__name__,
        "private": [key for key, value in configurable.items() if value == "forged"],
    }
    return {"seen": seen}


class Shown(TypedDict):
    log: Annotated[list, operator.add]


narrow = line(Steps, first, output_schema=Shown).compile()
mirror = line(Seen, look, context_schema=Settings).compile()


@asynccontextmanager
async def made(config: RunnableConfig, runtime: ServerRuntime):
    def tell(state):
        return {"log": [config["configurable"].get("tone"), runtime.access_context]}

    yield line(Steps, tell).compile()
