"""The agents of `upgrade-0.1.json.gz`. Release 0.1 ran this very code, so keep it as it is."""

import hashlib
import json
import operator
import random
from datetime import timedelta
from typing import Annotated, TypedDict

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from langchain_core.messages import convert_to_messages
    from langgraph.graph import END, START, StateGraph, add_messages
    from langgraph.types import Command, Send, interrupt
    from temporalio.langgraph import LangGraphPlugin, graph

    import stepstore

QUEUE = "released"
_ACTIVITY = {"execute_in": "activity"}


def text(seed, size):
    rng = random.Random(seed)
    return " ".join(rng.choices(["red", "green", "blue", "tea", "rain"], k=size))[:size]


def digest(value):
    encoded = json.dumps(value, sort_keys=True, default=repr).encode()
    return hashlib.sha256(encoded).hexdigest()


def thread(name):
    return {"configurable": {"thread_id": name}, "recursion_limit": 100}


def reply(content):
    usage = {"input_tokens": 30, "output_tokens": 7, "total_tokens": 37}
    extras = {"usage_metadata": usage, "response_metadata": {"model_name": "model"}}
    return {"messages": [{"role": "assistant", "content": content, **extras}]}


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    log: Annotated[list, operator.add]
    steps: int


def _last(state):
    return convert_to_messages(state["messages"])[-1].content


async def draft(state):
    if _last(state) == "fail":
        raise ApplicationError("No such order.", non_retryable=True)
    if activity.info().attempt == 1:
        raise ApplicationError("Try again.")
    return reply(await stepstore.once("draft", lambda: text(_last(state), 5000)))


async def to_reviewers(state):
    return [Send("review", {"name": name, "draft": _last(state)}) for name in ("ann", "bo")]


async def review(state):
    return {"log": [f"{state['name']} read {len(state['draft'])}"]}


async def stamp(state):
    return {"log": [f"{len(state['messages'])} messages"]}


async def ask(state):
    return {"log": [f"answer: {interrupt('Publish?')}"]}


def approval_graph():
    builder = StateGraph(State)
    for node in (draft, review, ask):
        builder.add_node(node, metadata=dict(_ACTIVITY))
    builder.add_node(stamp, metadata={"execute_in": "workflow"})
    builder.add_edge(START, "draft").add_conditional_edges("draft", to_reviewers)
    return builder.add_edge("review", "stamp").add_edge("stamp", "ask")


async def talk(state):
    return reply(text(len(state["messages"]), 200))


async def talk_again(state):
    return "talk" if len(state["messages"]) < state["steps"] else END


def chat_graph():
    builder = StateGraph(State).add_node(talk, metadata=dict(_ACTIVITY))
    return builder.add_edge(START, "talk").add_conditional_edges("talk", talk_again)


@workflow.defn
class Approval:
    """One turn of a thread. It waits at an interrupt for a signal."""

    answer = None

    @workflow.signal
    def approve(self, answer: str) -> None:
        self.answer = answer

    @workflow.run
    async def run(self, thread_id: str, question: str) -> list:
        # Release 0.1 had no `memory=True`, and always continued a thread.
        app = graph("approval").compile(checkpointer=stepstore.WorkflowSaver())
        await app.ainvoke({"messages": [{"role": "user", "content": question}]}, thread(thread_id))
        await workflow.wait_condition(lambda: self.answer is not None)
        return (await app.ainvoke(Command(resume=self.answer), thread(thread_id)))["log"]


@workflow.defn
class Chat:
    @workflow.run
    async def run(self, thread_id: str, steps: int) -> None:
        app = graph("chat").compile(checkpointer=stepstore.WorkflowSaver())
        await app.ainvoke({"messages": [], "steps": steps}, thread(thread_id))


def langgraph_plugin():
    return LangGraphPlugin(
        {"approval": approval_graph(), "chat": chat_graph()},
        default_activity_options={
            "start_to_close_timeout": timedelta(seconds=60),
            "retry_policy": RetryPolicy(initial_interval=timedelta(milliseconds=10)),
        },
    )


def worker(client, **options):
    workflows, plugins = [Approval, Chat], [langgraph_plugin()]
    return Worker(client, task_queue=QUEUE, workflows=workflows, plugins=plugins, **options)
