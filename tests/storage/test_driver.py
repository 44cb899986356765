import os
from uuid import UUID

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.converter import StorageDriverClaim, StorageDriverStoreContext

from stepstore.errors import BlobError, ClaimError, ConfigurationError, TooLargeError
from tests.support.agents import prose
from tests.support.codecs import ENCRYPTING, AesCodec
from tests.support.payloads import get, put, text_payload
from tests.support.servers import appears_in, bucket_contents

STORED = "SELECT sum(stored_bytes) FROM stepstore.storage_usage"


def versions(count, size=3000):
    pieces = [prose(number, size) for number in range(count)]
    return [text_payload("".join(pieces[: number + 1])) for number in range(count)]


@pytest.mark.parametrize("in_s3", [False, True])
async def test_every_version_reads_back_in_another_process(open_store, bucket, stack, in_s3):
    options = {"s3_url": f"s3://{bucket}/prefix/", "s3_threshold": 0} if in_s3 else {}
    writer, payloads = await open_store(**options), versions(20)
    claims = [await put(writer, payload) for payload in payloads]

    for claim, payload in list(zip(claims, payloads, strict=True))[::-1]:
        assert await get(await open_store(pool_size=1, **options), claim) == payload
    assert len(bucket_contents(stack.s3_client(), bucket)) == (20 if in_s3 else 0)


async def test_a_cold_writer_depends_on_what_another_stored(open_store, sql):
    first, second = versions(2, 100_000)
    await put(await open_store(), first)
    alone = await sql.value(STORED)

    await put(await open_store(), text_payload(first.data.decode() + "one more line"))

    assert await sql.value(STORED) - alone < 200
    assert await get(await open_store(), await put(await open_store(), second)) == second


async def test_a_leap_in_size_is_stored_once(store, sql):
    state = prose(0, 100_000)
    await put(store, text_payload(state[:30_000]))
    await put(store, text_payload(state))
    before = await sql.value(STORED)

    for number in range(20):
        await put(store, text_payload(f"{state} {number}"))

    assert await sql.value(STORED) - before < before / 10


@pytest.mark.parametrize("count", [3, 8, 40])
async def test_a_state_depends_on_the_results_that_it_gathered(store, sql, count):
    results = [prose(number, 30_000) for number in range(count)]
    for result in results:
        await put(store, text_payload(result))
    before = await sql.value(STORED)

    await put(store, text_payload(",".join(results)))

    assert await sql.value(STORED) - before < before / 50


async def test_a_repeated_store_writes_no_body_but_refreshes_the_blob(
    open_store, bucket, stack, sql
):
    payload = Payload(data=os.urandom(100_000))
    first = await put(await open_store(s3_url=f"s3://{bucket}"), payload)
    stored_at = await sql.value("SELECT stored_at FROM stepstore._blob")

    assert await put(await open_store(s3_url=f"s3://{bucket}"), payload) == first

    assert await sql.value("SELECT stored_at FROM stepstore._blob") > stored_at
    assert len(bucket_contents(stack.s3_client(), bucket)) == 1


async def test_a_writer_whose_cached_base_has_gone_does_without_it(store, open_store, sql):
    old, new = versions(2)
    await put(store, old)
    await sql("DELETE FROM stepstore._blob")
    await sql("DELETE FROM stepstore._scope")

    for payload in (new, old):
        assert await get(await open_store(), await put(store, payload)) == payload


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("SET body = set_byte(body, 40, get_byte(body, 40) # 1)", "damaged"),
        ("SET body = substring(body FOR 30)", "damaged"),
        ("SET body = (SELECT body FROM stepstore._blob WHERE size < 100)", "damaged"),
        ("SET size = size - 1", "damaged"),
        ("SET format = 2", "unknown format 2"),
    ],
)
async def test_damage_to_a_base_names_that_base(store, open_store, sql, damage, problem):
    await put(store, text_payload("another"))
    base, leaner = [await put(store, payload) for payload in versions(2)]
    await sql(f"UPDATE stepstore._blob {damage} WHERE id = $1", UUID(base.claim_data["blob"]))

    for claim in (base, leaner):
        with pytest.raises(BlobError, match=f"{base.claim_data['blob']}.*{problem}"):
            await get(await open_store(), claim)


@pytest.mark.parametrize(
    ("change", "error", "problem"),
    [
        ({"blob": "ab" * 16}, BlobError, "is missing"),
        ({"v": "2"}, ClaimError, "unknown version"),
        ({"store": "00000000"}, ClaimError, "belongs to the store 00000000"),
        ({"blob": "nonsense"}, ClaimError, "malformed"),
    ],
)
async def test_a_bad_claim_names_its_blob(store, change, error, problem):
    data = {**(await put(store, text_payload("x"))).claim_data, **change}
    with pytest.raises(error, match=f"{data['blob']}.*{problem}"):
        await get(store, StorageDriverClaim(data))


async def test_one_payload_over_the_limit_stores_none_of_the_call(open_store, sql):
    store = await open_store(max_payload_size=10_000)
    payloads = [text_payload("small"), text_payload("x" * 10_001)]
    with pytest.raises(TooLargeError, match=r"limit of 10,000.*max_payload_size"):
        await store.driver().store(StorageDriverStoreContext(), payloads)
    assert await sql("SELECT FROM stepstore._blob") == []


async def test_the_default_limit_is_128_mib(store):
    with pytest.raises(TooLargeError, match="134,217,728"):
        await put(store, Payload(data=bytes(128 * 2**20 + 1)))


async def test_a_payload_comes_back_in_the_form_that_it_came_in(open_store, sql):
    codec, plain = AesCodec(), text_payload("a secret header " + prose(1, 5000))
    (encrypted,) = await codec.encode([plain])
    writer, reader = [await open_store(data_converter=ENCRYPTING) for _ in range(2)]

    assert await get(reader, await put(writer, plain)) == plain
    returned = await get(reader, await put(writer, encrypted))

    assert returned != plain
    assert await codec.decode([returned]) == [plain]
    assert len(await sql("SELECT FROM stepstore._blob")) == 1
    assert not appears_in(sql.dump(), "secret header")


async def test_a_process_without_the_codec_can_neither_write_nor_read(open_store):
    claim = await put(await open_store(data_converter=ENCRYPTING), text_payload("secret"))
    without = await open_store()

    with pytest.raises(ConfigurationError, match="STEPSTORE_DATA_CONVERTER"):
        await put(without, text_payload("plain"), "another")
    with pytest.raises(BlobError, match="STEPSTORE_DATA_CONVERTER"):
        await get(without, claim)


async def test_blobs_from_before_a_codec_stay_readable(open_store):
    old, new = versions(2)
    claims = [await put(await open_store(), old)]
    claims.append(await put(await open_store(data_converter=ENCRYPTING), new))

    reader = await open_store(data_converter=ENCRYPTING)
    assert [await get(reader, claim) for claim in claims] == [old, new]
