import asyncio
import json

import pytest
from google.protobuf import json_format
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.converter import DataConverter

from stepstore.local import programs
from stepstore.web import codec
from tests.support.agents import chat, chat_graph, prose, run_agent
from tests.support.codecs import ENCRYPTING, AesCodec

LARGE = prose("large", 20_000)
SIGNED = {"Authorization": "Bearer secret"}


async def post(http, path, payloads):
    body = json_format.MessageToJson(Payloads(payloads=payloads))
    return await http.post(path, content=body, headers=SIGNED)


def payloads_of(response):
    assert response.status_code == 200, response.text
    return list(json_format.Parse(response.text, Payloads()).payloads)


def values_of(response):
    return [json.loads(payload.data) for payload in payloads_of(response)]


@pytest.mark.parametrize("encrypted", [False, True])
async def test_temporals_cli_prints_an_offloaded_result(open_store, connect, serve, encrypted):
    client = await connect(await open_store(data_converter=ENCRYPTING if encrypted else None))
    result = await run_agent(client, chat_graph(), chat(1, 20_000))
    text = result["messages"][0]["content"]
    settings = {"STEPSTORE_DATA_CONVERTER": "tests.support.codecs:ENCRYPTING"}
    url = await (serve("--token", "secret", **settings) if encrypted else serve())

    async def printed(*options):
        process = await asyncio.create_subprocess_exec(
            programs.install(programs.TEMPORAL) / "temporal",
            *("workflow", "result", "-w", "run", "--disable-config-file", *options),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        return (await process.communicate())[0].decode()

    assert text not in await printed()
    signed = ["--codec-auth", "Bearer secret"] if encrypted else []
    assert text in await printed("--codec-endpoint", url, *signed)


@pytest.mark.parametrize("converter", [None, ENCRYPTING], ids=["plain", "encrypted"])
async def test_the_calls_of_temporals_ui(open_store, ask, converter):
    store = await open_store(data_converter=converter)
    small, reference = await store.data_converter.encode(["small", LARGE])
    http = await ask(store, token="secret")

    assert values_of(await post(http, "/decode", [small, reference])) == ["small", LARGE]
    decoded, kept = payloads_of(
        await post(http, "/decode?preserveStorageRefs=true", [small, reference])
    )
    assert decoded.data == b'"small"'
    assert kept == reference
    assert kept.external_payloads[0].size_bytes > len(LARGE)
    assert values_of(await post(http, "/download", [kept])) == [LARGE]
    assert (await post(http, "/download", [small])).status_code == 400
    (encoded,) = payloads_of(await post(http, "/encode", [decoded]))
    assert (b"small" in encoded.data) is (converter is None)
    assert await store.data_converter.decode([encoded]) == ["small"]
    assert (await post(http, "/decode", [])).json() == {"payloads": []}


async def test_a_reference_that_passed_through_the_codec(open_store, ask, monkeypatch):
    monkeypatch.setattr("temporalio.converter._extstore._ENCODE_STORAGE_REFERENCES", True)
    store = await open_store(data_converter=ENCRYPTING)
    (encoded,) = await store.data_converter.encode([LARGE])
    assert encoded.metadata["encoding"] == b"binary/encrypted"
    http = await ask(store, token="secret")

    (kept,) = payloads_of(await post(http, "/decode?preserveStorageRefs=true", [encoded]))

    assert kept.external_payloads == encoded.external_payloads
    assert values_of(await post(http, "/download", [kept, encoded])) == [LARGE, LARGE]


async def test_what_cannot_be_decoded_names_the_setting(open_store, ask):
    writer = await open_store(data_converter=ENCRYPTING)
    payloads = await writer.data_converter.encode(["small", LARGE])
    for converter in (None, DataConverter(payload_codec=AesCodec("another"))):
        http = await ask(await open_store(data_converter=converter), token="secret")
        for payload in payloads:
            response = await post(http, "/decode", [payload])
            assert response.status_code == 400
            assert "STEPSTORE_DATA_CONVERTER" in response.text


async def test_malformed_and_oversized_requests(store, ask, sql, monkeypatch):
    http = await ask(store)
    malformed = [b"", b"{", b"\xff", b"[]", b"null", b'{"other": 1}', b"[" * 100_000]
    malformed += [b'{"payloads": %s}' % each for each in (b"3", b"[3]", b'[{"data": 3}]')]
    malformed += [b'{"payloads": [{"metadata": %s}]}' % each for each in (b"[]", b'{"a": "b"}')]
    for path in ("/encode", "/decode", "/download"):
        for body in malformed:
            assert (await http.post(path, content=body)).status_code == 400, body[:50]
        assert (await http.post(path, content=b" " * 16_000_001)).status_code == 413
    assert (await post(http, "/decode", [Payload()] * 10_001)).status_code == 413

    (reference,) = await store.data_converter.encode([LARGE])
    fields = json.loads(reference.data)
    for data, status in [
        (b"{", 400),
        (b"3", 400),
        (json.dumps(fields | {"driverName": "other"}).encode(), 400),
        (json.dumps(fields | {"claimData": {"v": "1", "blob": "?"}}).encode(), 400),
        (reference.data.replace(fields["claimData"]["blob"].encode(), b"0" * 32), 410),
    ]:
        damaged = Payload(metadata=reference.metadata, data=data)
        assert (await post(http, "/download", [damaged])).status_code == status, data
    monkeypatch.setattr(codec, "LARGEST_ANSWER", 30_000)
    assert (await post(http, "/download", [reference] * 3)).status_code == 413
