"""What the Store does where LangGraph's own Stores are no guide."""

import asyncio
import os
import re
import subprocess
import sys
from datetime import date, timedelta
from math import nan
from uuid import UUID

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.store.base import GetOp, InvalidNamespaceError, PutOp, SearchOp

from stepstore.errors import ConfigurationError, InvalidItemError, TooLargeError
from tests.memories.support import DIMS, INDEX, all_keys, embed, expire, keys
from tests.support.commands import ROOT
from tests.support.servers import eventually


async def test_a_value_comes_back_exactly_and_objects_as_their_json(store):
    memories, long = store.memories(), "".join(map(chr, range(0x4E00, 0x6000)))
    value = {"z": 1e20, "a": [1.0, 2**70, None], "text": "nul \x00, half \ud83d, \\u0000 🙂"}
    await memories.aput((long,), long, value)
    assert repr((await memories.aget((long,), long)).value) == repr(value)
    await memories.aput(("a",), "k", {"on": date(2026, 1, 2), "id": UUID(int=1), "pair": (1, 2)})
    (found,) = await memories.asearch(("a",), filter={"on": {"$gt": date(2026, 1, 1)}})
    assert found.value == {"on": "2026-01-02", "id": str(UUID(int=1)), "pair": [1, 2]}
    assert await all_keys(store.memories(namespace="another")) == []


async def test_a_batch_reads_before_it_writes_and_its_last_put_stands(store):
    memories = store.memories(index=INDEX)
    await memories.aput(("a",), "k", {"text": "old"})
    old = await memories.aget(("a",), "k")
    puts = [PutOp(("a",), key, {"text": text}) for key, text in ("kx", "ky", "ly", "mz")]
    *_, got, found = await memories.abatch(
        [*puts, PutOp(("a",), "m", None), GetOp(("a",), "k"), SearchOp(("a",))]
    )
    assert got == old and keys(found) == ["k"]
    new = await memories.aget(("a",), "k")
    assert (new.value, new.created_at) == ({"text": "y"}, old.created_at)
    assert new.updated_at > old.updated_at
    found = await memories.asearch(("a",), query="y")
    assert {item.key: round(item.score, 4) for item in found} == {"k": 1, "l": 1}


async def test_synchronous_calls_work_from_a_thread_and_never_block_the_loop(store):
    memories = store.memories(index=INDEX)

    def use(_):
        memories.put(("a",), "k", {"text": "tea"})
        return keys(memories.search(("a",), query="tea")), memories.list_namespaces()

    # A LangChain runnable has a config, but none of a graph's runtime.
    assert await RunnableLambda(use).ainvoke(None) == (["k"], [("a",)])
    with pytest.raises(ConfigurationError, match="would block"):
        memories.get(("a",), "k")


async def test_an_item_is_ranked_only_by_its_present_text(store):
    memories = store.memories(index=INDEX)
    await memories.aput(("a",), "many", {"notes": [f"tea tea tea {n}" for n in range(50)]})
    await memories.aput(("a",), "one", {"text": "coffee"})
    assert keys(await memories.asearch(("a",), query="tea", limit=2)) == ["many", "one"]
    await memories.aput(("a",), "many", {"text": "tea"}, index=False)
    await memories.aput(("a",), "one", {"text": "coffee", "title": "tea"}, index=["title"])
    (found,) = await memories.asearch(("a",), query="tea")
    assert (found.key, found.score) == ("one", pytest.approx(1))
    shorter = {"embed": lambda texts: [each[:3] for each in embed(texts)], "dims": 3}
    assert await store.memories(index=shorter).asearch(("a",), query="tea") == []


async def test_an_expired_item_is_never_returned_and_a_read_renews_a_live_one(store, sql):
    memories = store.memories(index=INDEX, ttl={"default_ttl": 60})
    for key in ("expired", "read", "found", "peeked"):
        await memories.aput((key,), key, {"text": "tea"})
    await memories.aput(("lasting",), "lasting", {"text": "tea"}, ttl=None)
    await sql("UPDATE stepstore._memory SET expires_at = expires_at - interval '50 minutes'")
    await expire(sql, "expired")
    assert await memories.aget(("expired",), "expired") is None
    assert await memories.asearch(("expired",)) == await memories.asearch(("expired",), query="a")
    assert await memories.asearch(("expired",)) == []
    assert ("expired",) not in await memories.alist_namespaces()
    await memories.aget(("read",), "read")
    await memories.asearch(("found",))
    await memories.aget(("peeked",), "peeked", refresh_ttl=False)
    renewed = "SELECT key FROM stepstore._memory WHERE expires_at > now() + $1::interval ORDER BY 1"
    assert await sql.column(renewed, timedelta(minutes=55)) == ["found", "read"]

    assert await store.memories(namespace="another").sweep() == 0
    assert (await store.gc()).memories == 1
    assert await memories.sweep() == 1
    await expire(sql, "read")
    assert (await store.gc(apply=True)).memories == 1
    assert await sql.value("SELECT count(*) FROM stepstore._memory_vector") == 3


async def test_bad_input_names_its_cause_and_stores_nothing(open_store):
    store = await open_store(max_payload_size=1000)
    memories, deep = store.memories(), {}
    for _ in range(100_000):
        deep = {"a": deep}
    good = PutOp(("a",), "good", {})
    for op, error, cause in [
        (PutOp(("a",), "k", {"x": nan}), InvalidItemError, "cannot be written as JSON"),
        (PutOp(("a",), "k", {"x": object()}), InvalidItemError, "cannot be written as JSON"),
        (PutOp(("a",), "k", deep), InvalidItemError, "cannot be written as JSON"),
        (PutOp(("a",), "k", ["x"]), InvalidItemError, "is a dict, and not a list"),
        (PutOp(("a",), "k", {"x": "x" * 1000}), TooLargeError, "max_payload_size"),
        (PutOp(("a",), "k\0", {}), InvalidItemError, "NUL"),
        (PutOp(("a",), "k", {}, ttl=-1), InvalidItemError, "number of minutes"),
        (PutOp(("a.b",), "k", {}), InvalidNamespaceError, "periods"),
        (PutOp("users", "k", {}), InvalidNamespaceError, "tuple of labels"),
        (PutOp(("a",) * 101, "k", {}), InvalidNamespaceError, "at most 100"),
        (SearchOp(("a",), limit=-1), InvalidItemError, "`limit`"),
        (SearchOp(("a",), {"x": {"$in": [1]}}), InvalidItemError, "Unsupported operator"),
    ]:
        with pytest.raises(error, match=cause):
            await memories.abatch([good, op])
    with pytest.raises(ConfigurationError, match="gave 8 numbers for a text, but `dims` is 9"):
        await store.memories(index=INDEX | {"dims": 9}).aput(("a",), "k", {"text": "tea"})
    with pytest.raises(ConfigurationError, match="NaN"):
        await store.memories(index={"embed": lambda _: [[nan]], "dims": 1}).aput(("a",), "k", {})
    assert await all_keys(memories) == []
    with pytest.raises(ConfigurationError, match="needs `embed`, and `dims`"):
        store.memories(index={"embed": embed})
    with pytest.raises(ConfigurationError, match="no key 'default'"):
        store.memories(ttl={"default": 5})


async def test_only_a_search_by_meaning_needs_pgvector(open_store, database_url, sql):
    role = f"role_{database_url.rpartition('/')[2]}"
    await sql(f"CREATE ROLE {role} LOGIN PASSWORD 'p' IN ROLE pg_read_all_data, pg_write_all_data")
    store = await open_store(f"postgresql://{role}:p@{database_url.rpartition('@')[2]}")
    memories = store.memories(index=INDEX)
    await memories.aput(("a",), "k", {"text": "tea"})
    assert keys(await memories.asearch(("a",), filter={"text": "tea"})) == ["k"]
    with pytest.raises(ConfigurationError, match=r"permission denied.*CREATE EXTENSION vector"):
        await memories.asearch(("a",), query="tea")
    await sql('CREATE SCHEMA "Add ons"')
    await sql('CREATE EXTENSION vector SCHEMA "Add ons"')
    assert keys(await memories.asearch(("a",), query="tea")) == ["k"]


async def test_the_guides_hnsw_index_is_used_and_makes_no_page_short(open_store, sql):
    exact = (await open_store()).memories(index=INDEX)
    await exact.abatch(PutOp(("many",), f"{n}", {"text": f"w{n}"}) for n in range(2000))
    await exact.abatch(PutOp(("few",), f"{n}", {"text": f"x{n}"}) for n in range(5))
    searches = [SearchOp(prefix, query="w7", limit=3) for prefix in (("many",), ("few",))]
    expected = list(map(keys, await exact.abatch(searches)))
    guide = (ROOT / "docs/guides/memories.md").read_text()
    await sql(re.search("CREATE INDEX[^;]*", guide)[0].replace("1536", str(DIMS)))
    await sql("ANALYZE stepstore._memory_vector")

    store = await open_store()
    assert list(map(keys, await store.memories(index=INDEX).abatch(searches))) == expected
    await store.close()  # A backend reports its counts when it ends.
    scans = "SELECT sum(idx_scan) FROM pg_stat_user_indexes WHERE indexrelname LIKE '%hnsw%'"
    await eventually(lambda: sql.value(scans), 10)


async def test_the_guides_first_example_prints_what_it_says(database_url):
    program = (ROOT / "docs/guides/memories.md").read_text().split("```")[1].removeprefix("python")
    environment = os.environ | {"STEPSTORE_DATABASE_URL": database_url}
    command = [sys.executable, "-c", program]
    printed = await asyncio.to_thread(subprocess.check_output, command, env=environment, text=True)
    assert printed == "I remember: ['I like tea.']\n" and printed.strip() in program
