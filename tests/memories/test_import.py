import pytest
from langgraph.store.base import PutOp
from langgraph.store.postgres import AsyncPostgresStore

from tests.memories.support import INDEX
from tests.support.codecs import ENCRYPTING
from tests.support.commands import stepstore_command


def described(items):
    return {(item.namespace, item.key): item.dict() for item in items}


async def test_items_keep_their_times_ttls_and_embeddings(open_store, new_database, sql):
    url, store = await new_database("template0"), await open_store(data_converter=ENCRYPTING)
    async with AsyncPostgresStore.from_conn_string(url, index=INDEX) as source:
        await source.setup()
        await source.abatch(
            PutOp(
                ("users", f"{n % 7}"), f"{n}", {"text": f"w{n}", "notes": [f"x{n}"]}, ttl=n or None
            )
            for n in range(120)
        )
        await type(sql)(url)("UPDATE store SET expires_at = now() WHERE key = '119'")
        expected = described(await source.asearch((), limit=200, refresh_ttl=False))
        nearest = await source.asearch((), query="x5", limit=1, refresh_ttl=False)
    del expected[("users", "0"), "119"]

    memories = store.memories(index=INDEX)
    assert (await store.import_checkpoints(url)).memories == 119
    times = "SELECT key, expires_at FROM {} WHERE key <> '119' ORDER BY key"
    assert await sql(times.format("stepstore._memory")) == await type(sql)(url)(
        times.format("store")
    )
    assert described(await memories.asearch((), limit=200)) == expected
    (found,) = await memories.asearch((), query="x5", limit=1)
    assert (found.key, found.score) == ("5", pytest.approx(nearest[0].score))

    await memories.aput(("users", "1"), "1", {"text": "newer"})
    await store.import_checkpoints(url)
    assert (await memories.aget(("users", "1"), "1")).value == {"text": "newer"}


async def test_the_command_copies_a_store_without_embeddings(store, new_database, database_url):
    url = await new_database("template0")
    async with AsyncPostgresStore.from_conn_string(url) as source:
        await source.setup()
        await source.aput(("a",), "k", {"n": 1})
    done = await stepstore_command(database_url, "import-checkpoints", url)
    assert done.code == 0 and "Items of the Store: 1." in done.out
    assert (await store.memories().aget(("a",), "k")).value == {"n": 1}
