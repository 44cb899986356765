import asyncio

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore

from stepstore.errors import ErasedError, NotFoundError, RefusedError
from tests.memories.support import INDEX, Note, all_keys, expire, remembering, say
from tests.retention.conftest import barrier_before  # noqa: F401
from tests.retention.support import sweep
from tests.support.codecs import ENCRYPTING
from tests.support.commands import stepstore_command
from tests.support.servers import appears_in


@pytest.fixture
def memories(store):
    return store.memories(index=INDEX)


@pytest.fixture
def own(store, memories):
    """Each thread writes an item of its own."""
    return remembering(memories, checkpointer=store.checkpointer())


@pytest.fixture
def shared(store, memories):
    return remembering(memories, key="shared", checkpointer=store.checkpointer())


async def test_erase_takes_an_item_only_with_all_its_writers(store, memories, own, shared):
    for thread in ("one", "two", "three"):
        await say(own, thread)
        await say(shared, thread)
    plan = await store.erase("one", also=["three"])
    (obstacle,) = plan.obstacles
    assert obstacle.startswith("memory 'shared' in ('notes',) was also written by session two;")
    with pytest.raises(RefusedError, match="Nothing was erased: memory 'shared'"):
        await store.erase("one", apply=True)
    assert await all_keys(memories) == ["one", "shared", "three", "two"]

    await eval(obstacle.split("`")[1].removeprefix("await "), {"store": store})
    assert (await store.erase("one", apply=True)).memories == 1
    await say(shared, "two")
    await say(shared, "three")
    plan = await store.erase("two", also=["three"], apply=True)
    assert (plan.memories, plan.not_reached, await all_keys(memories)) == (3, [], [])


async def test_erase_by_user_reaches_every_way_of_writing_and_leaves_no_trace(
    store, memories, own, sql
):
    await say(own, "pruned", "diagnosis", user_id="patient-7")
    await store.prune(older_than="0s", apply=True)
    await sweep(store)
    await say(own, "deleted", "diagnosis", user_id="patient-7")
    await store.checkpointer().adelete_thread("deleted")
    await say(remembering(memories), None, "diagnosis", user_id="patient-7")
    elsewhere = remembering(memories, checkpointer=InMemorySaver())
    await say(elsewhere, "another saver", "diagnosis", user_id="patient-7")
    await memories.as_user("patient-7").aput(("patient-7",), "diagnosis", {"text": "diagnosis"})
    await memories.as_user("patient-7").aput(("notes",), "pruned", {"text": "diagnosis"})
    await memories.as_user("other").aput(("other",), "kept", {"text": "tea"})
    assert len(await all_keys(memories)) == 6
    assert "also written by a user of the API" in (await store.erase("pruned")).obstacles[0]

    # Before a vacuum, an index still has every key that it was ever given.
    await sql("CREATE EXTENSION pageinspect")
    await sql("ANALYZE")
    assert (await store.erase(labels={"user_id": "patient-7"}, apply=True)).memories == 5
    assert await all_keys(memories) == ["kept"]
    pages = await sql.column("""
        SELECT get_raw_page(oid::regclass::text, page) FROM pg_class,
            generate_series(0, pg_relation_size(oid) / 8192 - 1) page
        WHERE relkind = 'i' AND relname LIKE '\\_memory%'
        UNION ALL SELECT convert_to(s::text, 'UTF8') FROM pg_stats s WHERE tablename ~ '^_memory'
        """)
    for trace in ("patient-7", "diagnosis"):
        assert not appears_in(sql.dump() + b"".join(pages), trace)


async def test_erase_of_a_user_who_has_no_session(store, memories, database_url):
    await memories.as_user(42).aput(("a",), "k", {})
    await memories.aput(("a",), "nobody's", {})
    with pytest.raises(NotFoundError):
        await store.erase(labels={"user_id": 42, "tenant_id": "t"}, apply=True)
    done = await stepstore_command(database_url, "erase", "--label", "user_id=42", "--apply")
    assert done.code == 0 and "Erased 1 memory too." in done.out
    assert "No session has the label user_id=42" in done.out
    assert "it is not known whose they are" in done.out
    assert await all_keys(memories) == ["nobody's"]


async def test_erase_by_user_fails_loudly_where_a_codec_keeps_sessions_unlabelled(open_store):
    store = await open_store(data_converter=ENCRYPTING)
    await store.memories().as_user("ann").aput(("a",), "k", {})
    assert (await store.erase(labels={"user_id": "ann"})).memories == 1
    await say(remembering(store.memories(), checkpointer=store.checkpointer()), "t", user_id="ann")
    with pytest.raises(NotFoundError, match="only the labels that"):
        await store.erase(labels={"user_id": "ann"}, apply=True)


async def test_a_hold_keeps_an_expired_item(store, memories, shared, sql):
    await say(shared, "held")
    await say(shared, "other")
    await store.hold("held")
    await expire(sql, "shared")
    assert (await memories.sweep(), await all_keys(memories)) == (0, [])
    assert "session held, which is held" in (await store.erase("other")).obstacles[0]
    await store.release("held")
    assert (await store.erase("other", apply=True)).memories == 1


async def test_an_item_that_replaces_an_expired_one_has_only_its_own_writer(store, shared, sql):
    await say(shared, "before")
    await expire(sql, "shared")
    await say(shared, "after")
    assert (await store.erase("before", apply=True)).memories == 0
    assert (await store.erase("after", apply=True)).memories == 1


async def test_a_writer_who_comes_during_an_erase_keeps_the_item(
    store,
    memories,
    shared,
    barrier_before,  # noqa: F811
):
    await say(shared, "erased")
    barrier = barrier_before("INSERT INTO stepstore._lease")
    erasing = await barrier.behind(store.erase("erased", apply=True))
    await say(shared, "late")
    barrier.opened.set()
    with pytest.raises(RefusedError, match="meanwhile"):
        await erasing
    assert await all_keys(memories) == ["shared"]


async def test_a_node_that_outlasts_its_session_puts_nothing(store, open_store, memories):
    started, erased = asyncio.Event(), asyncio.Event()

    async def slow(state):
        await memories.aput(("a",), "before", {})
        started.set()
        await erased.wait()
        await memories.aput(("a",), "after", {})

    graph = StateGraph(Note).add_node(slow).add_edge(START, "slow").compile(InMemorySaver())
    running = asyncio.create_task(say(graph, "thread"))
    await started.wait()
    await (await open_store()).erase("thread", apply=True)
    erased.set()
    with pytest.raises(ErasedError):
        await running
    assert await all_keys(memories) == []


async def test_erase_names_a_store_that_it_cannot_reach(store, own):
    await say(remembering(InMemoryStore(), checkpointer=store.checkpointer()), "theirs")
    await say(own, "ours")
    await store.prune(older_than="0s", apply=True)
    assert (await store.erase("ours")).not_reached == []
    (note,) = (await store.erase("theirs", apply=True)).not_reached
    assert "InMemoryStore, which erase cannot reach" in note
