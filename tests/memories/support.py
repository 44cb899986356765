import random
from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.store.base import BaseStore

DIMS = 8


class Note(TypedDict):
    text: str


def embed(texts):
    """Stands in for a model: texts that share words are near each other."""
    return [
        [sum(numbers) for numbers in zip(*map(_of_word, text.split() or [""]), strict=True)]
        for text in texts
    ]


def _of_word(word):
    seeded = random.Random(word)
    return [seeded.uniform(-1, 1) for _ in range(DIMS)]


INDEX = {"embed": embed, "dims": DIMS, "fields": ["text", "notes[*]"]}


def keys(items):
    return [item.key for item in items]


def remembering(memories, *, key=None, **options):
    """A graph whose one node puts its input's text, by default under its thread's id."""

    async def remember(state, config, store: BaseStore):
        name = key or config["configurable"].get("thread_id", "no thread")
        await store.aput(("notes",), name, {"text": state["text"]})
        return {}

    builder = StateGraph(Note).add_node(remember).add_edge(START, "remember")
    return builder.compile(store=memories, **options)


async def say(graph, thread, text="a note", **configurable):
    given = {"thread_id": thread} if thread else {}
    await graph.ainvoke({"text": text}, {"configurable": given | configurable})


async def all_keys(memories):
    return sorted(keys(await memories.asearch((), limit=100)))


async def expire(sql, key):
    await sql("UPDATE stepstore._memory SET expires_at = now() WHERE key = $1", key)
