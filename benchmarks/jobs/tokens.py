"""Streams a reply through `store.remote`, and times each token from its node to its reader."""

import asyncio
import time
from contextlib import AsyncExitStack
from statistics import quantiles

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph
from temporalio.worker import Worker

from benchmarks import contenders
from benchmarks.jobs import protocol

_TOKENS = 200
_PAUSE = 0.015


class Clock(GenericFakeChatModel):
    """Each token is the time at which it was made."""

    async def _astream(self, *_: object, **__: object):
        for _ in range(_TOKENS):
            await asyncio.sleep(_PAUSE)
            yield ChatGenerationChunk(message=AIMessageChunk(f"{time.time()} "))


async def reply(state: MessagesState) -> dict:
    return {"messages": [await Clock(messages=iter(())).ainvoke(state["messages"])]}


async def main(contender: str, url: str, name: str, data: object, reads: bool) -> dict:
    """One process is the worker, and another `reads`."""
    async with AsyncExitStack() as cleanup:
        client, store = await contenders.connect(cleanup, contender, url, name, None, {})
        if not reads:
            graph = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
            async with Worker(client, task_queue=name, plugins=[store.graphs({"chat": graph})]):
                protocol.ready()
                await protocol.told_to_stop()
            return {}
        protocol.ready()
        config = {"configurable": {"thread_id": name}}
        app = store.remote("chat", client, task_queue=name)
        chunks = app.astream({"messages": "Hello"}, config, stream_mode="messages")
        delays = [time.time() - float(token.text) async for token, _ in chunks if token.text]
        if len(delays) != _TOKENS:
            raise SystemExit(f"The reader got {len(delays)} tokens.")
        run = await client.get_workflow_handle(f"stepstore-thread/{name}").describe()
    cuts = quantiles(delays, n=100, method="inclusive")
    return {"median": cuts[49], "p99": cuts[98], "events": run.history_length}


if __name__ == "__main__":
    protocol.serve(main)
