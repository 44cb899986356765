import pytest
from temporalio.converter import DataConverter

from stepstore.errors import ConfigurationError, StepstoreError
from tests.retention.support import save, saved
from tests.support.agents import prose
from tests.support.codecs import AesCodec

TEXTS = [prose("rekey", size) for size in (8000, 9000, 10_000)]


def keys(*names):
    return {"data_converter": DataConverter(payload_codec=AesCodec(*names))}


async def test_the_old_key_can_be_retired(open_store, sql, in_s3, objects):
    settings = in_s3 | {"s3_threshold": 1500}
    old, head = await open_store(**settings, **keys("old")), None
    for text in TEXTS:
        head = await save(old, "thread", text, head)
    before = objects()
    new = await open_store(**settings, **keys("new"))
    assert not (await new.verify(deep=True)).ok
    with pytest.raises(StepstoreError, match="has the key that wrote it"):
        await new.rekey()

    report = await (await open_store(**settings, **keys("new", "old"))).rekey()
    blobs = await sql.value("SELECT count(*) FROM stepstore._blob")
    assert (report.keys, report.bodies, report.failures) == (1, blobs, {})
    assert blobs > len(objects()) == len(before) > 0
    assert not set(before) & set(objects())
    assert await saved(new, "thread") == TEXTS
    assert (await new.verify(deep=True)).ok


async def test_needs_a_codec(store, open_store):
    await save(await open_store(**keys("old")), "thread", "text")
    with pytest.raises(ConfigurationError, match="STEPSTORE_DATA_CONVERTER"):
        await store.rekey()
