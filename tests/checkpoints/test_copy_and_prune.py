"""What a copied or a pruned thread shows is true of it."""

from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph

from stepstore.checkpoints.writer import ThreadWriter
from stepstore.errors import NotFoundError, RefusedError
from tests.checkpoints.scenarios import Log
from tests.checkpoints.workflows import thread
from tests.support.agents import chain


def extend(old, writes):
    return [*old, *(item for write in writes for item in write)]


class Staggered(TypedDict):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]
    notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]


async def both(state):
    return {"log": [len(state["log"])], "notes": [len(state["notes"])]}


async def answers(state):
    return {"log": ["answer"]}


async def history(app, name):
    states = app.aget_state_history(thread(name))
    return {each.config["configurable"]["checkpoint_id"]: each.values async for each in states}


@pytest.mark.parametrize("durability", ["sync", "exit"])
async def test_an_ancestor_that_lost_its_own_state_is_not_shown(store, durability):
    saver = store.checkpointer()
    app = chain(both, state=Staggered).compile(checkpointer=saver)
    known = {}
    for turn in range(12):
        state = await app.ainvoke({"log": ["turn"]}, thread("t"), durability=durability)
        assert (len(state["log"]), len(state["notes"])) == (2 * turn + 2, turn + 1)
        known = await history(app, "t") | known
        await saver.aprune(["t"])
        assert (await history(app, "t")).items() <= known.items()

    shown = await history(app, "t")
    for gone in known.keys() - shown.keys():
        with pytest.raises(NotFoundError):
            await app.aget_state({"configurable": {"thread_id": "t", "checkpoint_id": gone}})
    await saver.acopy_thread("t", "copy")
    assert await history(app, "copy") == shown
    assert (await app.aget_state(thread("copy"))).values == state


async def test_a_long_thread_is_copied_in_groups_of_limited_size(store, monkeypatch):
    saver, write, groups = store.checkpointer(), ThreadWriter.write, []
    inner = chain(answers, state=Log).compile()
    outer = StateGraph(Log).add_node("inner", inner).add_edge(START, "inner")
    app = outer.compile(checkpointer=saver)
    for said in [*"abcdefghij", "x" * 1_500_000]:
        await app.ainvoke({"log": [said]}, thread("t"))
    third = [each async for each in app.aget_state_history(thread("t"))][-3]
    await app.ainvoke({"log": ["a fork"]}, third.config)

    async def noted(writer, namespace, changes, **options):
        puts = [each for each in changes if hasattr(each, "changed")]
        groups.append([sum(len(v[1]) for v in put.changed.values() if v) for put in puts])
        await write(writer, namespace, changes, **options)

    async def stored(name):
        found = [each async for each in saver.alist(thread(name))]
        return [(each.checkpoint, each.metadata, each.pending_writes) for each in found]

    monkeypatch.setattr(ThreadWriter, "write", noted)
    await saver.acopy_thread("t", "copy")
    assert await stored("copy") == await stored("t")
    assert await history(app, "copy") == await history(app, "t")
    assert sum(map(len, groups)) == 72
    assert len(groups) < 12
    assert all(sum(group) < 4_200_000 for group in groups if group[1:])


async def test_a_copy_belongs_to_whom_its_source_does(store):
    saver = store.checkpointer()
    app = chain(answers, state=Log).compile(checkpointer=saver)
    await app.ainvoke({"log": []}, thread("t") | {"metadata": {"user_id": "guest", "tenant_id": 1}})
    await store.label("t", user_id="u1", tenant_id=None, plan="pro")
    await saver.acopy_thread("t", "copy")
    assert (await store.history.session("copy")).labels == {"user_id": "u1", "plan": "pro"}
    assert (await store.erase(labels={"user_id": "u1"})).sessions == ["copy", "t"]

    await app.ainvoke({"log": []}, thread("copy") | {"metadata": {"user_id": "u2"}})
    assert (await store.erase(labels={"user_id": "u2"})).sessions == ["copy"]


async def test_a_copy_is_not_mixed_into_another_thread(store):
    saver = store.checkpointer()
    app = chain(answers, state=Log).compile(checkpointer=saver)
    for name in ("mine", "yours"):
        await app.ainvoke({"log": [name]}, thread(name) | {"metadata": {"user_id": name}})
    before = await history(app, "yours")
    with pytest.raises(RefusedError, match="checkpoints of its own"):
        await saver.acopy_thread("mine", "yours")
    assert await history(app, "yours") == before
    assert (await store.history.session("yours")).labels == {"user_id": "yours"}

    await saver.adelete_thread("yours")
    for _ in range(2):
        await saver.acopy_thread("mine", "yours")
    assert await history(app, "yours") == await history(app, "mine")
