import operator
from typing import Annotated, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.graph import START, StateGraph

EMPTY = {"log": []}


class Log(TypedDict):
    log: Annotated[list, operator.add]


def says(text):
    return lambda state: {"log": [text]}


def chain(schema=Log, /, *, options={}, **nodes):  # noqa: B006
    """A builder whose nodes run one after another. A node may be (function, its options)."""
    builder, previous = StateGraph(schema, **options), START
    for name, node in nodes.items():
        action, own = node if isinstance(node, tuple) else (node, {})
        builder.add_node(name, action, **own).add_edge(previous, name)
        previous = name
    return builder


def side_by_side(schema=Log, /, **nodes):
    builder = StateGraph(schema)
    for name, node in nodes.items():
        action, own = node if isinstance(node, tuple) else (node, {})
        builder.add_node(name, action, **own).add_edge(START, name)
    return builder


class Model(BaseChatModel):
    """Answers by a function of the messages, so it keeps no count of its own."""

    answer: object

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _reply(self, messages):
        reply = self.answer(messages)
        return AIMessage(reply) if isinstance(reply, str) else reply

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        reply = self._reply(messages)
        for word in reply.content.split():
            yield ChatGenerationChunk(message=AIMessageChunk(f"{word} "))
        yield ChatGenerationChunk(message=AIMessageChunk("", tool_calls=reply.tool_calls))


def calling(*calls):
    """An AI message that calls tools, each given as its name and arguments."""
    listed = [{"name": n, "args": args, "id": f"{n}-{at}"} for at, (n, args) in enumerate(calls)]
    return AIMessage("", tool_calls=listed)
