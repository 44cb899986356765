"""Agents from LangChain's libraries, unchanged, with the real clients of two providers."""

import copy
import json
from dataclasses import dataclass

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    SummarizationMiddleware,
    ToolCallLimitMiddleware,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm
from pydantic import BaseModel

import stepstore
from tests.graphs.probe import Probe
from tests.graphs.providers import providers

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


@dataclass
class Customer:
    name: str


class Receipt(BaseModel):
    amount: int


@tool
def refund(amount: int, runtime: ToolRuntime[Customer]) -> str:
    """Pay money back."""
    runtime.stream_writer(amount)
    return f"refunded {amount} to {runtime.context.name}"


def says(*calls):
    text = "; ".join(f"call {name} {json.dumps(arguments)}" for name, arguments in calls)
    return {"messages": [{"role": "user", "content": text or "thanks"}]}


def with_middleware(model):
    middleware = [
        HumanInTheLoopMiddleware({"refund": True}),
        SummarizationMiddleware(model, trigger=("messages", 6), keep=("messages", 2)),
        ModelCallLimitMiddleware(thread_limit=4, run_limit=3),
        ToolCallLimitMiddleware(run_limit=5),
    ]
    agent = create_agent(
        model, [refund], middleware=middleware, response_format=ToolStrategy(Receipt)
    )
    turns = [says(("refund", {"amount": 5}), ("Receipt", {"amount": 5})), APPROVE]
    return (
        agent,
        [*turns, says(("Receipt", {"amount": 0})), *turns],
        ["refunded 5 to Ann", "Receipt(amount=5)", "summary", "limits exceeded"],
    )


def deep_agent(model):
    helper = {"name": "clerk", "description": "Pays.", "system_prompt": "Pay.", "tools": [refund]}
    agent = create_deep_agent(model, subagents=[helper | {"interrupt_on": {"refund": True}}])
    job = {"description": 'call refund {"amount": 7}', "subagent_type": "clerk"}
    write = "write_file", {"file_path": "/notes.txt", "content": "owed seven"}
    turns = [says(write, ("task", job)), APPROVE, says(("read_file", {"file_path": "/notes.txt"}))]
    return agent, turns, ["refunded 7 to Ann", "owed seven"]


def supervisor(model):
    clerk = create_agent(model, [refund], name="clerk")
    turns = [says(("transfer_to_clerk", {}), ("refund", {"amount": 3})), says()]
    return create_supervisor([clerk], model=model).compile(), turns, ["refunded 3 to Ann"]


def swarm(model):
    front = create_agent(model, [create_handoff_tool(agent_name="clerk")], name="front")
    clerk = create_agent(model, [refund, create_handoff_tool(agent_name="front")], name="clerk")
    turns = [says(("transfer_to_clerk", {})), says(("refund", {"amount": 2}))]
    team = create_swarm([front, clerk], default_active_agent="front")
    return team.compile(), turns, ["refunded 2 to Ann"]


@pytest.fixture
def model(request):
    with providers() as url:
        if request.param == "openai":
            yield ChatOpenAI(model="gpt-4o", base_url=url, api_key="none", max_retries=0)
        else:
            yield ChatAnthropic(
                model="claude-sonnet-4-5", base_url=url, api_key="none", max_retries=0
            )


@pytest.mark.parametrize("model", ["openai", "anthropic"], indirect=True)
@pytest.mark.parametrize("build", [with_middleware, deep_agent, supervisor, swarm])
async def test_it_gives_what_plain_langgraph_gives(serve, model, build, request):
    graph, turns, expected = build(model)

    async def follow(app, thread):
        probe = Probe(app, thread)
        for turn in turns:
            modes = ["messages", "custom"]
            await probe.run(turn, modes=modes, context=Customer("Ann"), parallel=True)
        await probe.state()
        return probe.notes

    plain = copy.copy(graph)
    plain.checkpointer = InMemorySaver()
    notes = await follow(plain, "the-first")
    assert not [note for note in notes if note.startswith("error")]
    assert [text for text in expected if text not in str(notes)] == []
    async with serve(graph) as served:
        if "openai" in request.node.name:
            found = await follow(served.remote(), "the-second")
        else:
            found = await served.in_workflow(lambda: follow(stepstore.graph("app"), "the-second"))
    for given, wanted in zip(found, notes, strict=True):
        assert given == wanted, f"\n{given}\n{wanted}"
