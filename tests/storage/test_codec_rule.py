"""Only stored content makes a namespace ask anything of other processes."""

import json
from contextlib import suppress

import pytest
from temporalio.converter import DataConverter

from stepstore.errors import ConfigurationError, RefusedError, StepstoreError, TooLargeError
from stepstore.storage_driver.writer import BlobBatch
from tests.retention.support import get, put, save, saved, talk
from tests.support.agents import chat, chat_graph, prose, run_agent
from tests.support.codecs import ENCRYPTING, ContextCodec
from tests.support.commands import stepstore_command

TEXT = prose("rule", 20_000)


@pytest.mark.parametrize(
    "setting",
    [{"data_converter": ENCRYPTING}, {"redact": lambda delta: None}, {"plain_delta": False}],
    ids=["codec", "redact", "no copies"],
)
async def test_a_process_that_stores_nothing_changes_nothing(
    connect, open_store, sql, monkeypatch, setting
):
    first = await open_store()
    await save(first, "old", TEXT)
    claim = await put(first, TEXT, "old flow")

    visitor = await open_store(max_payload_size=30_000, **setting)
    await connect(visitor)
    await visitor.doctor()
    assert (await saved(visitor, "old"), await get(visitor, claim)) == ([TEXT], TEXT)
    for thread in ("old", "new"):
        with pytest.raises(TooLargeError):
            await save(visitor, thread, TEXT * 2)
    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr(BlobBatch, "commit", lambda *_: 1 / 0)
        await put(visitor, TEXT, "run")
    await visitor.close()

    plain = await open_store()
    assert not await plain.namespace_hides_content()
    assert await saved(plain, "old") == [TEXT]
    await talk(plain, "new")
    await run_agent(await connect(plain), chat_graph(), chat(1, 10))
    assert await sql.column("SELECT delta IS NOT NULL FROM stepstore.steps") == [True, True]
    assert (await (await open_store()).verify(deep=True)).ok


async def test_a_writer_whose_unused_key_was_replaced_takes_the_new_one(open_store):
    encrypting = await open_store(data_converter=ENCRYPTING, max_payload_size=30_000)
    with pytest.raises(TooLargeError):
        await save(encrypting, "thread", TEXT * 2)
    head = await save(await open_store(), "thread", "plain")
    await save(encrypting, "thread", TEXT, head)
    assert await saved(await open_store(data_converter=ENCRYPTING), "thread") == ["plain", TEXT]


async def test_the_first_encoded_write_sets_the_rule_and_leaves_nothing_plain(open_store, sql):
    await talk(await open_store(data_converter=ENCRYPTING), "thread")
    assert await sql.value("SELECT bool_and(key_encoded) FROM stepstore._scope")
    assert await sql.column("SELECT delta FROM stepstore.steps") == [None]
    with pytest.raises(ConfigurationError, match="this process has none"):
        await save(await open_store(), "other", "text")


async def test_the_command_frees_a_namespace_that_has_no_encoded_content(
    store, open_store, sql, database_url
):
    await save(store, "old", TEXT)
    with pytest.raises(TooLargeError):
        await save(await open_store(data_converter=ENCRYPTING, max_payload_size=9), "new", TEXT)
    await sql("UPDATE stepstore._namespace SET has_codec = true, restricts_copy = true")
    locked_out = await open_store()
    with pytest.raises(ConfigurationError, match="this process has none"):
        await talk(locked_out, "new")
    (shown,) = json.loads((await stepstore_command(database_url, "namespace", "--json")).out)
    assert (shown["name"], shown["codec"], shown["redact"]) == ("default", True, True)

    lifted = await stepstore_command(database_url, "namespace", "--no-codec", "--no-redact")

    assert lifted.code == 0, lifted.err
    assert "default" in lifted.out
    assert not await sql.value("SELECT bool_or(key_encoded) FROM stepstore._scope")
    await talk(locked_out, "new")
    assert await saved(locked_out, "old") == [TEXT]
    assert await sql.value("SELECT delta IS NOT NULL FROM stepstore.steps")
    (log,) = await sql("SELECT action, outcome, details FROM stepstore.retention_log")
    assert (log["action"], log["outcome"], log["details"]["codec"]) == ("namespace", "done", False)


async def test_encoded_content_is_decoded_only_on_request(store, open_store, bucket):
    in_s3 = {"s3_url": f"s3://{bucket}", "s3_threshold": 1000}
    encrypting = await open_store(data_converter=ENCRYPTING, **in_s3)
    head = await save(encrypting, "thread", TEXT)
    for process, decode in ((store, False), (store, True), (encrypting, False)):
        with pytest.raises(RefusedError, match="only its codec can read"):
            await process.update_namespace(codec=False, decode=decode)

    assert not (await encrypting.update_namespace(codec=False, decode=True)).codec

    plain = await open_store(**in_s3)
    head = await save(plain, "thread", TEXT + "more", head)
    assert await saved(plain, "thread") == [TEXT, TEXT + "more"]
    assert (await plain.verify(deep=True)).ok
    await save(encrypting, "thread", "encoded again", head)
    assert (await store.namespaces())[0].codec


async def test_what_a_context_codec_encoded_cannot_be_decoded(open_store):
    encrypting = await open_store(data_converter=DataConverter(payload_codec=ContextCodec()))
    await put(encrypting, TEXT)
    with pytest.raises(RefusedError, match="serialization context"):
        await encrypting.update_namespace(codec=False, decode=True)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"namespace": "misspelt", "codec": False}, "no namespace 'misspelt'"),
        ({"namespace": "", "export": False}, "is empty"),
        ({"codec": True}, "STEPSTORE_DATA_CONVERTER"),
        ({"decode": True}, "goes with --no-codec"),
        ({"unused": ["workflows"]}, "not one of schedules"),
        ({"unused": "schedules"}, "are lists"),
        ({"unused": ["schedules"], "used": ["schedules"]}, "both"),
    ],
)
async def test_a_bad_change_is_refused(store, change, why):
    with pytest.raises(StepstoreError, match=why):
        await store.update_namespace(**change)
    assert await store.namespaces() == []
