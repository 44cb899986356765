"""A body too large for one row lives in several, and retention treats them as one."""

from random import Random

import pytest
from temporalio.converter import DataConverter

from stepstore.errors import BlobError
from stepstore.storage_driver.postgres import PIECE_SIZE
from tests.retention.support import get, put, save, saved, sweep
from tests.support.codecs import AesCodec

TEXT = Random(0).randbytes(PIECE_SIZE + 100_000).hex()
PIECES = "SELECT octet_length(data) FROM stepstore._piece"


async def test_it_reads_back_serves_as_a_base_and_is_collected(client, store, open_store, sql):
    claims = [await put(store, TEXT), await put(await open_store(), TEXT)]
    grown = await put(await open_store(), TEXT + "more")

    assert claims[0] == claims[1]
    assert await get(await open_store(), grown) == TEXT + "more"
    sizes = await sql.column(PIECES)
    assert len(sizes) == 2
    assert max(sizes) == PIECE_SIZE
    (usage,) = await sql("SELECT stored_bytes, s3_bytes FROM stepstore.storage_usage")
    assert 0 < usage["stored_bytes"] - sum(sizes) < 1000
    assert usage["s3_bytes"] == 0
    assert {check.status for check in await store.doctor()} == {"ok"}

    assert await sweep(store) == 2
    assert await sql(PIECES) == await sql("SELECT FROM stepstore._trash") == []


async def test_a_writer_whose_pieces_were_swept_writes_them_again(
    client, store, open_store, sql, barrier_before
):
    barrier = barrier_before("INSERT INTO stepstore._blob ")
    storing = await barrier.behind(put(store, TEXT))
    assert await sql(PIECES)
    await sweep(await open_store(), 1, client=client)
    assert await sql(PIECES) == []
    barrier.opened.set()
    assert await get(await open_store(), await storing) == TEXT


@pytest.mark.parametrize("lost", ["start = 0", "start > 0", "true"])
async def test_a_lost_piece_is_an_error_that_verify_finds(store, open_store, sql, lost):
    await save(store, "harmed", TEXT)
    await sql(f"DELETE FROM stepstore._piece WHERE {lost}")
    with pytest.raises(BlobError):
        await saved(await open_store(), "harmed")
    assert (await store.verify()).sessions == ["harmed"]


async def test_rekey_replaces_the_pieces_and_erase_removes_them(open_store, sql):
    def with_keys(*names):
        return open_store(data_converter=DataConverter(payload_codec=AesCodec(*names)))

    await save(await with_keys("old"), "thread", TEXT)
    assert not (await (await with_keys("new", "old")).rekey()).failures
    store = await with_keys("new")
    assert await saved(store, "thread") == [TEXT]
    assert len(await sql(PIECES)) == 2

    await store.erase("thread", apply=True)
    assert await sql(PIECES) == []
