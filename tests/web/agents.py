"""A support desk of agents, with a model that needs no network and bills round numbers."""

import asyncio
import json
from contextlib import asynccontextmanager

from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain.tools import tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.types import interrupt
from temporalio.worker import Worker

WAYS = ("plain", "node", "run")
MAIN_PROMPT = "You run the <b>support</b> desk of an airline."
RESEARCH_PROMPT = "You look bookings up, and report only facts."
BOOKINGS = {
    "ZFA04Y": {"flight": "TP765, Oslo to Lisbon", "status": "cancelled", "fare": {"dollars": 412}},
    "QX7PLM": {"flight": "TP764, Lisbon to Oslo", "status": "on time", "fare": {"dollars": 388}},
}


def _task(brief, agent="researcher"):
    return "task", {"description": brief, "subagent_type": agent}


SCRIPT = {
    "What happened to my two flights, ZFA04Y and QX7PLM?": (
        [_task("Look up ZFA04Y"), _task("Look up QX7PLM")],
        "Your flight to Lisbon was cancelled. The return is on time.",
    ),
    "Look up ZFA04Y": ([("get_booking", {"code": "ZFA04Y"})], "ZFA04Y was cancelled."),
    "Look up QX7PLM": ([("get_booking", {"code": "QX7PLM"})], "QX7PLM is on time."),
    "Please refund the first one.": ([_task("Refund ZFA04Y", "clerk")], "It is refunded."),
    "Refund ZFA04Y": ([("refund", {"code": "ZFA04Y", "dollars": 412})], "Refunded."),
    "And NOPE00?": ([_task("Look up NOPE00")], "Never said."),
    "Look up NOPE00": ([("get_booking", {"code": "NOPE00"})], "There is no such booking."),
    "Move my seat.": ([("pick_seat", {})], "Done."),
    "Hold on.": ([("hold", {})], "Never said."),
}
"""For each thing that a user may say: the calls that the model makes, and then its answer."""
TWO_FLIGHTS = next(iter(SCRIPT))


class Model(BaseChatModel):
    """Each call has 1,000 tokens in and 100 out, which cost $0.0035 at the list price."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, *args, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        asked = next(each.text for each in reversed(messages) if each.type == "human")
        calls, answer = SCRIPT.get(asked, ([], "You are welcome."))
        # Like some real models, it numbers each answer's calls from one.
        calls = [
            {"id": f"call_{n + 1}", "name": name, "args": a} for n, (name, a) in enumerate(calls)
        ]
        is_calling = calls and messages[-1].type == "human"
        message = AIMessage(
            "" if is_calling else answer,
            tool_calls=calls if is_calling else [],
            usage_metadata={"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100},
            response_metadata={"model_name": "gpt-4o", "model_provider": "openai"},
        )
        return ChatResult(generations=[ChatGeneration(message=message)])


@tool
async def get_booking(code: str) -> str:
    """Read a booking."""
    return json.dumps(BOOKINGS[code])


@tool
async def refund(code: str, dollars: int) -> str:
    """Pay a fare back."""
    return f"Paid {dollars} dollars."


@tool
async def pick_seat() -> str:
    """Ask which seat."""
    return interrupt("Window or aisle?")


def desk(model=None):
    helpers = [
        {"name": "researcher", "system_prompt": RESEARCH_PROMPT, "tools": [get_booking]},
        {"name": "clerk", "system_prompt": "Pay.", "tools": [refund]},
    ]
    helpers[1]["interrupt_on"] = {"refund": True}
    return create_deep_agent(
        model or Model(),
        [pick_seat],
        system_prompt=MAIN_PROMPT,
        subagents=[each | {"description": "Helps."} for each in helpers],
        name="support",
    )


def retrying_agent(holding=None):
    """Its `hold` tool sets the event `holding`, and never returns."""

    @tool
    async def hold() -> str:
        """Wait."""
        holding.set()
        await asyncio.Event().wait()

    retry = ToolRetryMiddleware(max_retries=1, initial_delay=0, jitter=False)
    return create_agent(
        Model(), [get_booking, hold], system_prompt=RESEARCH_PROMPT, middleware=[retry], name="solo"
    )


def says(text):
    return {"messages": [{"role": "user", "content": text}]}


def thread(name, **labels):
    return {"configurable": {"thread_id": name}, "metadata": labels}


@asynccontextmanager
async def running(way, store, client, graph):
    """Yields the graph as it is called in one of the WAYS."""
    if way == "plain":
        yield graph.copy({"checkpointer": store.checkpointer()})
        return
    plugin = store.graphs({graph.name: graph}, activity_per=way)
    async with Worker(client, task_queue=way, plugins=[plugin]):
        yield store.remote(graph.name, client, task_queue=way)
