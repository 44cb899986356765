"""Importing threads that the real AsyncPostgresSaver wrote."""

import os
import sys
import zlib

import ormsgpack
import pytest
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from stepstore.errors import ConfigurationError
from tests.checkpoints import scenarios
from tests.checkpoints.scenarios import Log, ask_left, count, count_again, forget_oldest, reply
from tests.checkpoints.workflows import thread
from tests.support.agents import Job, chain, chat, chat_graph, run_agent
from tests.support.codecs import ENCRYPTING, AesCodec
from tests.support.commands import stepstore_command
from tests.support.servers import Sql, appears_in

T = thread("t")


@pytest.fixture
async def source_url(new_database):
    return await new_database("template0")


@pytest.fixture
async def source(source_url):
    async with AsyncPostgresSaver.from_conn_string(source_url) as saver:
        await saver.setup()
        yield saver


def asking():
    return chain(count, ask_left, state=Log)


async def test_every_thread_has_the_same_history(store, source, source_url):
    graphs = scenarios.plugin_options()["graphs"]
    graphs["messages"] = chain(reply, forget_oldest, state=MessagesState)
    graphs["subgraph"] = StateGraph(Log).add_node("child", graphs.pop("child").compile())
    graphs["subgraph"].add_edge(START, "child")
    for name, builder in graphs.items():
        await scenarios.SCRIPTS[name](builder.compile(checkpointer=source), thread(name))
    admin = Sql(source_url)
    database = source_url.rpartition("/")[2]
    await admin(f"ALTER DATABASE {database} SET default_transaction_read_only = on")

    report = await store.import_checkpoints(source_url)

    total = await admin.value("SELECT count(*) FROM checkpoints")
    assert (report.threads, report.checkpoints, report.skipped) == (len(graphs), total, {})
    for name, builder in graphs.items():
        found, expected = [
            (
                await scenarios.history_of(builder.compile(checkpointer=saver), thread(name)),
                await scenarios.checkpoints_of(saver, thread(name)),
            )
            for saver in (store.checkpointer(), source)
        ]
        assert found == expected, name
    assert [step.node for step in await store.history.steps("send")] == [*["square"] * 4, "count"]
    state = await graphs["messages"].compile(checkpointer=source).aget_state(thread("messages"))
    kept = [message.id for message in state.values["messages"]]
    listed = [message.message_id for message in await store.history.messages("messages")]
    assert listed[-len(kept) :] == kept
    assert len(set(listed)) == len(listed) > len(kept)


async def test_a_pending_interrupt_resumes(store, client, source, source_url):
    for name in ("plain", "workflow"):
        paused = await asking().compile(checkpointer=source).ainvoke({"log": []}, thread(name))
        if name == "plain":
            answer = Command(resume={paused["__interrupt__"][0].id: "yes"})
    await store.import_checkpoints(source_url)
    assert (await store.history.session("plain")).status == "waiting"
    app = asking().compile(checkpointer=store.checkpointer())
    job = Job(None, "workflow", "workflow", resumes=["yes"])
    assert await app.ainvoke(answer, thread("plain")) == {"log": ["count 0", "left yes"]}
    assert await run_agent(client, asking(), job) == {"log": ["count 0", "left yes"]}


async def test_it_can_be_stopped_and_run_again(store, open_store, source, source_url):
    app = chat_graph().compile(checkpointer=source)
    await app.ainvoke(chat(20, 20_000).input, T)
    lines = []

    def stop_soon(line):
        lines.append(line)
        if len(lines) == 5:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        await store.import_checkpoints(source_url, progress=stop_soon)
    assert lines[-1] == "0 threads, 5 checkpoints"
    report = await (await open_store()).import_checkpoints(source_url)
    assert (report.already_there, report.checkpoints) == (5, 17)
    assert 0 < report.bytes_after < report.bytes_before / 4
    assert (await store.import_checkpoints(source_url)).checkpoints == 0
    copy = await scenarios.checkpoints_of(store.checkpointer(), T)
    assert copy == await scenarios.checkpoints_of(source, T)
    assert len(await store.history.steps("t")) == 20


async def test_a_second_run_takes_what_the_source_wrote_since(store, source, source_url):
    app = asking().compile(checkpointer=source)
    await app.ainvoke({"log": []}, T)
    await store.import_checkpoints(source_url)
    await app.ainvoke(Command(resume="yes"), T)
    await store.import_checkpoints(source_url)
    copy = asking().compile(checkpointer=store.checkpointer())
    assert await scenarios.history_of(copy, T) == await scenarios.history_of(app, T)
    assert (await store.history.session("t")).status == "completed"


class Opaque:
    pass


async def test_a_pickled_thread_is_skipped_with_its_reason(store, source, source_url):
    source.serde = JsonPlusSerializer(pickle_fallback=True)
    app = chain(count_again, state=Log).compile(checkpointer=source)
    await app.ainvoke({"log": ["fine"]}, thread("pickled"))
    await app.ainvoke({"log": [Opaque()]}, thread("pickled"))
    await app.ainvoke({"log": []}, T)
    report = await store.import_checkpoints(source_url)
    assert report.threads == 1
    assert list(report.skipped) == ["pickled"]
    assert "'pickle'" in report.skipped["pickled"]
    # A partly copied thread would look whole, and be continued from an old state.
    assert await store.checkpointer().aget_tuple(thread("pickled")) is None


async def test_a_thread_with_an_oversized_value_is_skipped_whole(open_store, source, source_url):
    store = await open_store(max_payload_size=50_000)
    app = chain(count_again, state=Log).compile(checkpointer=source)
    for text in ("fine", "x" * 60_000):
        await app.ainvoke({"log": [text]}, T)
    report = await store.import_checkpoints(source_url)
    assert "max_payload_size" in report.skipped["t"]
    assert await store.checkpointer().aget_tuple(T) is None


async def test_a_database_without_the_tables_names_the_fix(store, source_url):
    with pytest.raises(ConfigurationError, match="no AsyncPostgresSaver tables"):
        await store.import_checkpoints(source_url)


class Cipher:
    def __init__(self, key):
        self.aes = AesCodec().cipher(key)

    def encrypt(self, plaintext):
        nonce = os.urandom(12)
        return "aes", nonce + self.aes.encrypt(nonce, plaintext, None)

    def decrypt(self, ciphername, ciphertext):
        return self.aes.decrypt(ciphertext[:12], ciphertext[12:], None)


class Compressing(JsonPlusSerializer):
    def dumps_typed(self, obj):
        kind, data = super().dumps_typed(obj)
        return kind, zlib.compress(data)

    def loads_typed(self, data):
        return super().loads_typed((data[0], zlib.decompress(data[1])))


ENCRYPTED = EncryptedSerializer(Cipher("old"), JsonPlusSerializer(pickle_fallback=True))


@pytest.fixture
async def encoding_store(open_store):
    return await open_store(data_converter=ENCRYPTING)


async def write_turn(source, serde, name, entry="a private matter"):
    source.serde = serde
    app = chain(count_again, state=Log).compile(checkpointer=source)
    await app.ainvoke({"log": [entry]}, thread(name))


@pytest.mark.parametrize(
    "serde", [ENCRYPTED, Compressing(), EncryptedSerializer(Cipher("old"), Compressing())]
)
async def test_the_sources_serializer_is_used(encoding_store, source, source_url, sql, serde):
    source.serde = serde
    app = asking().compile(checkpointer=source)
    await app.ainvoke({"log": ["a private matter"]}, T)
    await chat_graph().compile(checkpointer=source).ainvoke(chat(20, 100).input, thread("long"))
    report = await encoding_store.import_checkpoints(source_url, serde=serde)
    assert (report.threads, report.skipped) == (2, {})
    copy = asking().compile(checkpointer=encoding_store.checkpointer())
    assert await scenarios.history_of(copy, T) == await scenarios.history_of(app, T)
    assert (await copy.ainvoke(Command(resume="yes"), T))["log"][-1] == "left yes"
    assert not appears_in(sql.dump(), "a private matter")


@pytest.mark.parametrize(
    ("serde", "problem"),
    [
        (None, "encrypted.*--serde module:object"),
        (JsonPlusSerializer(), "encrypted.*--serde module:object"),
        (EncryptedSerializer(Cipher("wrong")), "--serde.*key"),
        (EncryptedSerializer, "--serde.*not a class"),
    ],
)
async def test_an_encrypted_source_needs_its_serializer(
    encoding_store, source, source_url, serde, problem
):
    await write_turn(source, ENCRYPTED, "t")
    with pytest.raises(ConfigurationError, match=problem):
        await encoding_store.import_checkpoints(source_url, serde=serde)
    assert await encoding_store.checkpointer().aget_tuple(T) is None


async def test_encrypted_threads_are_not_stored_in_the_clear(store, source, source_url, sql):
    await write_turn(source, JsonPlusSerializer(), "earlier")
    await write_turn(source, ENCRYPTED, "t")
    with pytest.raises(ConfigurationError, match=r"in the clear.*STEPSTORE_DATA_CONVERTER"):
        await store.import_checkpoints(source_url, serde=ENCRYPTED)
    assert await sql("SELECT * FROM stepstore.sessions") == []


async def test_an_unknown_serializer_without_a_codec_warns(store, source, source_url, caplog):
    await write_turn(source, Compressing(), "t")
    assert (await store.import_checkpoints(source_url, serde=Compressing())).threads == 1
    assert "stored unencrypted" in caplog.text


async def test_decrypting_loads_nothing_and_skips_whole_threads(encoding_store, source, source_url):
    await write_turn(source, JsonPlusSerializer(), "plain")
    for name in ("pickled", "other key", "names a module"):
        await write_turn(source, ENCRYPTED, name)
    await write_turn(source, ENCRYPTED, "pickled", Opaque())
    await write_turn(source, EncryptedSerializer(Cipher("other")), "spare")
    admin = Sql(source_url)
    replace = (
        "UPDATE checkpoint_blobs SET blob = $1 WHERE thread_id = $2 AND channel = 'log' AND version "
        "= (SELECT max(version) FROM checkpoint_blobs WHERE thread_id = $2 AND channel = 'log')"
    )
    await admin(replace, Cipher("other").encrypt(b"\x90")[1], "other key")
    named = ormsgpack.packb([ormsgpack.Ext(0, ormsgpack.packb(["this", "Absent", 1]))])
    await admin(replace, Cipher("old").encrypt(named)[1], "names a module")

    report = await encoding_store.import_checkpoints(source_url, serde=ENCRYPTED)

    assert (report.threads, sorted(report.skipped)) == (2, ["other key", "pickled", "spare"])
    assert "never reads" in report.skipped["pickled"]
    assert "this" not in sys.modules
    for name in report.skipped:
        assert await encoding_store.checkpointer().aget_tuple(thread(name)) is None


async def test_the_command_takes_a_serializer(encoding_store, database_url, source, source_url):
    await write_turn(source, ENCRYPTED, "t")

    async def run(*options):
        codec = {"STEPSTORE_DATA_CONVERTER": "tests.support.codecs:ENCRYPTING"}
        arguments = "import-checkpoints", source_url, *options
        return await stepstore_command(database_url, *arguments, **codec)

    for options in ((), ("--serde", "absent:serde")):
        refused = await run(*options)
        assert refused.code and "--serde" in refused.err and "Traceback" not in refused.err
    assert (await run("--serde", f"{__name__}:ENCRYPTED")).code == 0
    assert await encoding_store.checkpointer().aget_tuple(T)
