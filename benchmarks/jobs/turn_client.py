"""Streams turns, through `store.remote` or an Agent Server's API, and times them."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from statistics import median
from uuid import uuid4

import psutil

from benchmarks import contenders
from benchmarks.jobs import protocol
from benchmarks.lab import TABLE_BYTES, fetch
from benchmarks.turn_agent import TOKENS

_TIMED = 20
_PAUSE = 0.3
_THREADS, _TURNS_EACH = 20, 5
_QUESTION = {"messages": [{"role": "user", "content": "Where is my order?"}]}


@dataclass
class Chat:
    new_thread: Callable[[], Awaitable[str]]
    tokens: Callable[[str], AsyncIterator[str]]
    pause: float = 0
    """The seconds before each turn, which are not timed."""

    async def turn(self, thread: str) -> tuple[float, float]:
        """The seconds to the answer's first token, and to the stream's end."""
        await asyncio.sleep(self.pause)
        began = time.perf_counter()
        times = [time.perf_counter() async for token in self.tokens(thread) if token]
        if len(times) != TOKENS:
            raise SystemExit(f"A turn gave {len(times)} tokens.")
        return times[0] - began, time.perf_counter() - began

    async def turns(self, count: int, thread: str | None = None) -> list[tuple[float, float]]:
        thread = thread or await self.new_thread()
        return [await self.turn(thread) for _ in range(count)]


def over_http(address: str) -> Chat:
    from langgraph_sdk import get_client

    client = get_client(url=address, api_key=None)

    async def new_thread() -> str:
        return (await client.threads.create())["thread_id"]

    async def tokens(thread: str) -> AsyncIterator[str]:
        options = {"input": _QUESTION, "stream_mode": "messages-tuple", "durability": "sync"}
        async for part in client.runs.stream(thread, "agent", **options):
            if part.event == "messages" and part.data[0]["type"] == "AIMessageChunk":
                yield part.data[0]["content"]

    return Chat(new_thread, tokens)


def through(graph) -> Chat:
    async def new_thread() -> str:
        return str(uuid4())

    async def tokens(thread: str) -> AsyncIterator[str]:
        config = {"configurable": {"thread_id": thread}}
        async for message, _ in graph.astream(_QUESTION, config, stream_mode="messages"):
            if message.type != "tool":
                yield message.content

    return Chat(new_thread, tokens)


def in_memory(graph) -> Chat:
    """With no checkpointer, so that nothing but LangGraph's own work grows."""
    threads: dict[str, list] = {}

    async def tokens(thread: str) -> AsyncIterator[str]:
        given = {"messages": [*threads.get(thread, ()), *_QUESTION["messages"]]}
        async for mode, chunk in graph.astream(given, stream_mode=["messages", "values"]):
            if mode == "values":
                threads[thread] = chunk["messages"]
            elif chunk[0].type != "tool":
                yield chunk[0].content

    return replace(through(graph), tokens=tokens)


async def usual(chat: Chat, url: str, long: int) -> dict:
    short, paced = await chat.turns(_TIMED), await replace(chat, pause=_PAUSE).turns(_TIMED)
    began = time.perf_counter()
    await asyncio.gather(*(chat.turns(_TURNS_EACH) for _ in range(_THREADS)))
    figures = {
        "first_token": median(first for first, _ in short),
        "turn": median(whole for _, whole in short),
        "paced_turn": median(whole for _, whole in paced),
        "rate": _THREADS * _TURNS_EACH / (time.perf_counter() - began),
    }
    if long:
        await chat.turns(long, thread := await chat.new_thread())
        before = (await fetch(url, TABLE_BYTES))[0][0]
        figures["late_turn"] = median(whole for _, whole in await chat.turns(_TIMED, thread))
        figures["bytes"] = ((await fetch(url, TABLE_BYTES))[0][0] - before) / _TIMED
    return figures


async def growth(chat: Chat, turns: int, process: int | None) -> dict:
    """The CPU time of a process for the last eighth of the turns, over that for the first."""
    thread, used = await chat.new_thread(), []
    for _ in range(8):
        before = sum(psutil.Process(process).cpu_times()[:2])
        await chat.turns(turns // 8, thread)
        used.append(sum(psutil.Process(process).cpu_times()[:2]) - before)
    return {"growth": used[-1] / used[0], "late_cpu": used[-1] / (turns // 8)}


async def main(
    contender: str,
    url: str,
    name: str,
    data: object,
    address: str | None = None,
    long: int = 0,
    grows: bool = False,
    worker: int | None = None,
) -> dict:
    async with AsyncExitStack() as cleanup:
        if address:
            chat = over_http(address)
        elif contender == "plain":
            from benchmarks.turn_agent import agent

            chat = in_memory(agent)
        else:
            client, store = await contenders.connect(cleanup, contender, url, name, None, {})
            chat = through(store.remote("agent", client, task_queue=name))
        protocol.ready()
        await asyncio.gather(*(chat.turns(2) for _ in range(5)))  # Imports and connections.
        return await (growth(chat, long, worker) if grows else usual(chat, url, long))


if __name__ == "__main__":
    protocol.serve(main)
