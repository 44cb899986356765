"""However a state is shaped, a step stores about what it adds."""

import random
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest
from langchain_core.documents import Document
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.types import Command, Send
from temporalio.worker import Worker

from stepstore.history_sink.update_diff import leave_out
from stepstore.storage_driver import chains
from stepstore.storage_driver.chains import Blob, DiffChain
from tests.support.agents import prose

STORED = "SELECT sum(stored_size) FROM stepstore._sized_blob"
A, B, C = (prose(seed, 1000) for seed in "abc")


def copied(value, before, **options):
    return leave_out({"key": value}, {"key": before}, (), **options)["key"]


@pytest.mark.parametrize(
    ("before", "value", "expected"),
    [
        ([A, B], [C, A, B], [C]),
        ([A, B], [B, C], [C]),
        ([A, B], [B, A], []),
        ([A], [A, A], [A]),
        ([1, 5, 9], [1, 3, 5, 9], [3]),
        ({"x", "y"}, ["z", "y", "x"], ["z"]),
        (
            [Document(A), Document(B)],
            [vars(Document(text)) for text in (C, A, B)],
            [vars(Document(C))],
        ),
        (
            [{"text": A, "score": 1}, {"text": B, "score": 2}],
            [{"text": B, "score": 3}, {"text": A, "score": 1}],
            [{"score": 3}],
        ),
        ([{"id": 1, "notes": [A]}], [{"id": 1, "notes": [A, B]}], [{"id": 1, "notes": [B]}]),
        ([{"id": 1, "text": A}], [{"id": 2, "text": B}], [{"id": 2, "text": B}]),
        (A, A + "!", A + "!"),
        ([A], [A + "!"], [A + "!"]),
        ({"text": A + B}, {"text": A + "!" + B}, {"text": A + "!" + B}),
        (A, B, B),
    ],
    ids=[
        *("prepended", "window", "sorted", "repeated", "numbers", "set", "objects", "rescored"),
        *("nested", "replaced", "longer text", "similar item", "edited text", "other text"),
    ],
)
def test_a_copy_has_only_what_is_new(before, value, expected):
    assert copied(value, before) == expected


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def planned(content, recent):
    """`recent` is oldest first."""
    overlap = chains.find_overlap(content, recent[::-1])
    return Blob(chains.plan(uuid4(), len(content), *overlap), content)


def test_a_state_that_is_held_twice_takes_no_old_versions_as_parts():
    recent, state = [], b""
    for step in range(30):
        state += noise(step, 2000)
        recent += [planned(bytes([copy]) + state, recent) for copy in range(3)]
        recent.append(twice := planned(state + state, recent))
        assert twice.chain.base
        assert len(twice.chain.parts) <= 8


def test_the_keys_of_a_state_do_not_hide_its_last_version():
    keys = [noise(key, 3000) for key in range(8)]
    last = planned(b"".join(keys), [])
    keys = [key + noise(key, 900) for key in keys]
    recent = [last, *(planned(key, []) for key in keys)]
    assert planned(b"".join(keys), recent).chain.base is last.chain


def test_a_costly_part_is_given_up_before_the_base():
    base = DiffChain(uuid4(), 50_000)
    part = DiffChain(uuid4(), 5000, 1, DiffChain(uuid4(), 9_000_000))
    assert chains.plan(uuid4(), 55_000, base, [part]).dependencies == [base]


def test_what_several_parts_depend_on_counts_once():
    base = DiffChain(uuid4(), 500_000)
    parts = [DiffChain(uuid4(), 5000, 1, base) for _ in range(50)]
    assert chains.plan(uuid4(), 500_000, base, parts).dependencies == [base, *parts]


def looping(channel, update, steps):
    class State(TypedDict):
        key: channel
        step: int

    def node(state):
        return {"key": update(state.get("key"), state["step"]), "step": state["step"] + 1}

    builder = StateGraph(State).add_node(node).add_edge(START, "node")
    return builder.add_conditional_edges("node", lambda s: "node" if s["step"] < steps else END)


def merge(files, updates):
    return {name: text for each in (files or {}, *updates) for name, text in each.items()}


async def run(store, builder):
    config = {"recursion_limit": 999, "configurable": {"thread_id": "t"}}
    return await builder.compile(store.checkpointer()).ainvoke({"step": 0}, config)


@pytest.mark.parametrize(
    ("channel", "update"),
    [
        (bytes, lambda old, step: (old or b"") + noise(step, 3000)),
        (Annotated[dict, DeltaChannel(merge)], lambda old, n: {**old, str(n): noise(n, 3000)}),
    ],
    ids=["ordinary", "DeltaChannel"],
)
async def test_a_value_that_is_returned_whole_is_stored_in_one_chain(store, sql, channel, update):
    await run(store, looping(channel, update, 24))
    assert await sql.value(STORED) < 3 * 24 * 3000


async def test_a_snapshot_is_a_diff_from_one_long_before(store, sql):
    def extend(log, updates):
        return sum(updates, log or [])

    channel = Annotated[list, DeltaChannel(extend, snapshot_frequency=140)]
    await run(store, looping(channel, lambda _, step: [noise(step, 100)], 280))
    bases = await sql.column("SELECT base FROM stepstore._blob WHERE size > 28000")
    assert bases
    assert all(bases)


class Files(TypedDict):
    messages: list
    files: dict


def write_file(state: Annotated[dict, InjectedState], call: Annotated[str, InjectedToolCallId]):
    """Adds a file, and returns all of them."""
    done = ToolMessage("done", tool_call_id=call)
    return Command(update={"files": state["files"] | {"new": A}, "messages": [done]})


async def test_a_tool_that_returns_the_state_it_read_copies_what_it_added(store, client):
    call = {"name": "write_file", "args": {}, "id": "1", "type": "tool_call"}
    builder = StateGraph(Files).add_node("tools", ToolNode([write_file]))
    builder.add_conditional_edges(START, lambda _: [Send("tools", [call])])
    async with Worker(client, task_queue="q", plugins=[store.graphs({"agent": builder})]):
        given = {"messages": [], "files": {"old": prose("old", 5000)}}
        app = store.remote("agent", client, task_queue="q")
        await app.ainvoke(given, {"configurable": {"thread_id": "t"}})
    (step,) = await store.history.steps("t")
    assert step.delta["files"] == {"new": A}
