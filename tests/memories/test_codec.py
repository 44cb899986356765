import pytest
from temporalio.converter import DataConverter

from stepstore.errors import ConfigurationError, RefusedError
from tests.memories.support import INDEX, keys
from tests.support.codecs import ENCRYPTING, AesCodec, ContextCodec
from tests.support.servers import appears_in


def with_keys(*names):
    return DataConverter(payload_codec=AesCodec(*names))


async def found_by(store):
    memories = store.memories(index=INDEX)
    by_filter = await memories.asearch(("a",), filter={"text": {"$gte": "diagnosis"}})
    return keys(by_filter), keys(await memories.asearch(("a",), query="diagnosis one"))


async def put(store, key):
    await store.memories(index=INDEX).aput(("a",), key, {"text": f"diagnosis {key}"})


async def is_readable(sql):
    vectors = await sql.value("SELECT count(*) FROM stepstore._memory_vector")
    return appears_in(sql.dump(), "diagnosis"), bool(vectors)


async def test_a_codec_is_added_changed_and_lifted(open_store, sql):
    expected = ["two", "one"], ["one", "two"]
    await put(await open_store(), "one")
    first = await open_store(data_converter=ENCRYPTING)
    await put(first, "two")
    assert await found_by(first) == expected
    plain = await open_store()
    for use in (found_by(plain), put(plain, "three"), plain.memories().aget(("a",), "two")):
        with pytest.raises(ConfigurationError, match="this process has none"):
            await use

    second = await open_store(data_converter=with_keys("second"))
    report = await second.verify(deep=True)
    assert not report.ok and report.memories == 2
    assert [each[:23] for each in report.unreadable_memories] == ["memory 'two' in ('a',):"]
    assert await is_readable(sql) == (True, True)
    both = await open_store(data_converter=with_keys("second", "first"))
    assert (await both.rekey()).memories == 2
    assert await is_readable(sql) == (False, False)
    assert (await second.verify(deep=True)).ok and await found_by(second) == expected

    with pytest.raises(RefusedError, match="2 blobs or memories"):
        await second.update_namespace(codec=False)
    await second.update_namespace(codec=False, decode=True)
    assert await found_by(plain) == expected


async def test_plain_delta_lets_postgres_search_and_misses_no_item_without_a_copy(open_store, sql):
    converter = DataConverter(payload_codec=ContextCodec())
    await put(await open_store(data_converter=converter), "one")
    assert await is_readable(sql) == (False, False)
    store = await open_store(data_converter=converter, plain_delta=True)
    await put(store, "two")
    assert await is_readable(sql) == (True, True)
    assert await found_by(store) == (["two", "one"], ["one", "two"])
