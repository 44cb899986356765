"""A call's config and context reach its nodes, and outlast the run nowhere."""

import re
from contextlib import suppress
from dataclasses import dataclass

import pytest
import zstandard
from langgraph.types import Command, interrupt
from pydantic import SecretStr

import stepstore
from stepstore.errors import RunCancelledError
from tests.graphs.patterns.parts import EMPTY, chain, says
from tests.graphs.production.support import (
    Gate,
    checkpoints_of,
    histories,
    per_node,
    soon,
    turn,
)
from tests.graphs.support import THREAD, collect
from tests.support.agents import prose
from tests.support.codecs import ENCRYPTING
from tests.support.payloads import payloads_in
from tests.support.servers import appears_in

SECRETS = [f"hunter2-{place}" for place in ("context", "wrapped", "config", "hidden", "bound")]
CONFIG = {
    "configurable": {"thread_id": "thread", "token": SECRETS[2], "key": SecretStr(SECRETS[3])}
}


@dataclass
class Context:
    token: str
    key: SecretStr
    padding: str = ""


CONTEXT = Context(SECRETS[0], SecretStr(SECRETS[1]))


def using_secrets(seen, then=None):
    async def use(state, config, runtime):
        given, context = config["configurable"], runtime.context
        found = [context.token, context.key, given["token"], given["key"], given["bound"]]
        seen.append([each if type(each) is str else each.get_secret_value() for each in found])
        if then:
            await then()
        return turn("used")

    options = {"context_schema": Context}
    inner = chain(options=options, use=use).compile()
    graph = chain(options=options, a=says("a"), inner=inner).compile()
    return graph.with_config(configurable={"bound": SECRETS[4]})


def leaked(data):
    return [secret for secret in SECRETS if appears_in(data, secret)]


async def in_temporal(backend, workflow_id="stepstore-thread/thread"):
    """Its history as it is, and with what was offloaded from it."""
    parts = []
    for history in await histories(backend.client, workflow_id):
        for event in history.events:
            parts.append(event.SerializeToString())
            for payload in payloads_in(event):
                with suppress(Exception):  # Not every payload is a value.
                    parts.append(
                        repr(await backend.store.data_converter.decode([payload])).encode()
                    )
    return b"".join(parts)


def in_postgres(sql):
    """The dump, and what its compressed values hold."""
    parts = [sql.dump()]
    for frame in re.findall(rb"28b52ffd(?:[0-9a-f]{2})+", parts[0]):
        with suppress(zstandard.ZstdError):  # A diff needs its base.
            reader = zstandard.ZstdDecompressor().decompressobj()
            parts.append(reader.decompress(bytes.fromhex(frame.decode())))
    return b"".join(parts)


async def assert_nowhere(backend, sql, workflow_id="stepstore-thread/thread"):
    assert not leaked(await in_temporal(backend, workflow_id))
    assert not leaked(repr(await checkpoints_of(backend.store)).encode())
    assert not leaked(in_postgres(sql))


async def test_nodes_get_secrets_and_no_record_or_stream_does(backend, sql):
    seen, modes = [], ["debug", "checkpoints", "tasks", "values"]
    large = Context(CONTEXT.token, CONTEXT.key, prose("padding", 20_000))
    text = prose("input", 20_000)
    async with backend.worker(using_secrets(seen)):
        app = backend.remote()
        chunks = app.astream(turn(text), CONFIG, context=large, stream_mode=modes, subgraphs=True)
        chunks = await soon(collect(chunks))
        await soon(app.aupdate_state(CONFIG, turn("edit")))
        states = await soon(collect(app.aget_state_history(CONFIG)))
    assert seen == [SECRETS]
    assert not leaked(repr(chunks).encode())
    assert not leaked(repr([state.metadata for state in states]).encode())
    assert text[:40].encode() in in_postgres(sql)  # So the search sees inside blobs.
    await assert_nowhere(backend, sql)
    async for each in backend.client.list_workflows():
        history = backend.client.get_workflow_handle(each.id, run_id=each.run_id).fetch_history()
        assert not leaked(b"".join(event.SerializeToString() for event in (await history).events))


@pytest.mark.parametrize("end", ["failed", "interrupted", "cancelled", "terminated"])
async def test_secrets_go_however_the_run_ends(backend, sql, end):
    seen, gate = [], Gate()

    async def then():
        await gate.wait()
        if end == "failed":
            raise ValueError("failed")
        interrupt("ok?")

    async with backend.worker(using_secrets(seen, then)):
        call = backend.call(EMPTY, CONFIG, context=CONTEXT)
        await gate.reached()
        if end == "cancelled":
            await soon(backend.remote().cancel(THREAD))
        elif end == "terminated":
            call.cancel()  # No reader is left to notice.
            await backend.client.get_workflow_handle("stepstore-thread/thread").terminate()
            await backend.store.reconcile(backend.client)
        else:
            gate.open()
        if end != "terminated":
            with suppress(ValueError, RunCancelledError):
                await soon(call)
        assert seen == [SECRETS]
        await assert_nowhere(backend, sql)
        assert await backend.statuses() == [end]


@per_node
async def test_secrets_go_with_a_run_that_is_cancelled_in_the_queue(backend, sql):
    app = backend.remote()
    await app.start(EMPTY, THREAD)
    queued = await app.start(EMPTY, CONFIG, context=CONTEXT, if_busy="enqueue")
    assert await soon(app.cancel(THREAD, run_id=queued.run_id))
    await assert_nowhere(backend, sql)


async def test_secrets_outlast_a_deploy_and_a_resume_brings_its_own(backend, sql):
    seen, gate = [], Gate()

    async def then():
        await gate.wait()
        interrupt("ok?")

    async with backend.worker(using_secrets(seen, then)):
        call = backend.call(EMPTY, CONFIG, context=CONTEXT)
        await gate.reached()
    assert not leaked(await in_temporal(backend))
    gate.open()
    async with backend.worker(using_secrets(seen, then)):
        await soon(call)
        renewed = Context("renewed", CONTEXT.key)
        await soon(backend.call(Command(resume="yes"), CONFIG, context=renewed))
    assert seen == [SECRETS, SECRETS, ["renewed", *SECRETS[1:]]]
    await assert_nowhere(backend, sql)


async def test_a_workflow_gives_secrets_to_its_graph_and_not_to_its_history(backend, sql):
    async def script():
        return await stepstore.graph("app").ainvoke(EMPTY, CONFIG, context=CONTEXT)

    seen = []
    async with backend.worker(using_secrets(seen)):
        await soon(backend.in_workflow(script, "job"))
    assert seen == [SECRETS]
    await assert_nowhere(backend, sql, "job")


@per_node
async def test_the_codec_covers_the_secrets_of_a_run_that_waits(backend, sql):
    caller = await backend.other_caller(data_converter=ENCRYPTING)
    await caller.remote().start(EMPTY, CONFIG, context=CONTEXT)
    assert await sql.column("SELECT status FROM stepstore.graph_runs") == ["queued"]
    assert not leaked(in_postgres(sql))


async def test_checkpoint_metadata_takes_the_calls_metadata_and_labels_only(backend):
    config = {
        "configurable": {"thread_id": "thread", "user_id": "ann", "model": "large"},
        "metadata": {"ticket": 7},
    }
    async with backend.worker(chain(inner=chain(a=says("a")).compile())):
        await soon(backend.call(EMPTY, config))
    stored = await checkpoints_of(backend.store)
    assert {(each.metadata["ticket"], each.metadata["user_id"]) for each in stored} == {(7, "ann")}
    assert not any("model" in each.metadata for each in stored)
    assert (await backend.store.history.session("thread")).labels == {"user_id": "ann"}


async def test_a_secret_in_the_state_is_kept_for_nodes_and_masked_for_readers(backend, sql):
    key = SecretStr("a secret of the state")
    graph = chain(a=lambda state: {"log": [key]}, b=lambda state: {"log": [state["log"] == [key]]})
    async with backend.worker(graph):
        assert await soon(backend.call(EMPTY, THREAD)) == {"log": [key, True]}
    step = await backend.store.history.step("thread", 1)
    assert step.delta == await backend.store.history.delta(step) == {"log": ["**********"]}
