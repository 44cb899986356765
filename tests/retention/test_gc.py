import asyncio
import random

import pytest
import temporalio.api.workflowservice.v1 as api
from google.protobuf.duration_pb2 import Duration
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import ArchivalState
from temporalio.client import Client

from stepstore._util.temporal import Namespace
from stepstore.errors import ConfigurationError, RefusedError
from stepstore.local import LocalStack
from stepstore.storage_driver.writer import BlobBatch
from stepstore.upstream import temporal as upstream
from tests.retention.support import (
    blob_ids,
    get,
    put,
    reference,
    save,
    saved,
    start_holding,
    sweep,
)
from tests.support.agents import chat, chat_graph, prose, run_agent
from tests.support.servers import CLOSED_ADDRESS, delete_run, eventually

TEXT = prose("gc", 20_000)


async def test_all_of_a_sessions_bytes_go(open_store, connect, sql, in_s3, objects):
    store = await open_store(**in_s3 | {"s3_threshold": 500})
    client = await connect(store)
    await run_agent(client, chat_graph(), chat(4, 6000, thread="thread", saver="workflow"))
    everything = await sql("SELECT object IS NULL FROM stepstore._blob GROUP BY 1")
    assert len(everything) == 2, "There must be bodies in both places."

    await delete_run(client, "run", (await client.get_workflow_handle("run").describe()).run_id)
    await sweep(store)
    cold = await open_store(**in_s3)
    steps = await cold.history.steps("thread")
    assert [len((await cold.history.input(step))["messages"]) for step in steps] == [0, 1, 2, 3]
    assert (await cold.verify(deep=True)).ok

    assert (await store.prune(older_than="0s", apply=True)).sessions == 1
    await sweep(store)
    assert objects() == {}
    assert await sql("SELECT FROM stepstore._trash WHERE keep_until IS NULL") == []
    for table in ("blob", "object", "scope", "attempt", "checkpoint", "holder", "mark"):
        assert await sql.value(f"SELECT count(*) FROM stepstore._{table}") == 0, table


async def test_deleting_takes_two_applied_sweeps_a_grace_apart(client, store, sql):
    await put(store, TEXT)
    for _ in range(2):
        assert (await store.gc(grace="0s")).waiting.count == 1
    assert await sweep(store, 1) == 0
    assert (await store.gc(grace="1h", apply=True)).waiting.count == 1
    await sql("UPDATE stepstore._unneeded SET found_at = found_at - interval '2 hours'")

    plan = await store.gc(grace="1h")
    stored = await sql.value("SELECT stored_bytes FROM stepstore.storage_usage")
    assert (plan.deleted.count, plan.deleted.bytes) == (1, stored)
    assert (await store.gc(grace="1h", apply=True)).deleted == plan.deleted
    assert not await blob_ids(sql)


async def test_storing_again_starts_the_wait_afresh(client, store):
    await put(store, TEXT)
    await sweep(store, 1)
    await put(store, TEXT)
    assert [await sweep(store, 1), await sweep(store, 1)] == [0, 1]


async def test_a_closed_history_is_read_once(client, store):
    await start_holding(client, "one", reference(await put(store, TEXT, "one")))
    assert (await store.gc()).histories_read == 1
    plan = await store.gc()
    assert (plan.histories_read, plan.claimed.count) == (0, 1)


async def test_adopting_reads_every_history_again(client, store, sql):
    await start_holding(client, "one", reference(await put(store, TEXT, "one")))
    await store.gc()
    await sql("DELETE FROM stepstore._mark")  # As if a restored run had written other events.
    plan = await store.gc(adopt=True, apply=True)
    assert (plan.histories_read, plan.claimed.count) == (1, 1)


async def test_a_base_is_released_by_encoding_its_survivor_again(client, store, open_store, sql):
    base = await put(store, TEXT, "old")
    store._parts.hints.add(client.namespace, "new", "old")
    survivor = await put(store, TEXT + "more", "new")
    assert (await sql.value("SELECT base FROM stepstore._blob_dependency")).hex == base["blob"]
    await start_holding(client, "new", reference(survivor))
    await sweep(store)
    assert await blob_ids(sql) == {survivor["blob"]}
    assert await get(await open_store(), survivor) == TEXT + "more"


async def test_an_object_whose_writer_died_goes(client, open_store, in_s3, objects, monkeypatch):
    async def die(self):
        raise ZeroDivisionError

    store = await open_store(**in_s3)
    monkeypatch.setattr(BlobBatch, "commit", die)
    with pytest.raises(ZeroDivisionError):
        await put(store, TEXT)
    assert (await store.gc(client, apply=True)).orphans.count == 0
    assert (await store.gc(client, grace="0s")).orphans.count == len(objects()) == 1
    await sweep(store, 1, client=client)
    assert objects() == {}


async def test_objects_outlast_a_sweep_without_s3_and_go_in_the_next(
    client, store, open_store, in_s3, objects
):
    with_s3 = await open_store(**in_s3)
    await put(with_s3, TEXT)
    await sweep(store, 1)
    (why,) = (await store.gc(grace="0s", apply=True)).failures.values()
    assert "STEPSTORE_S3_URL" in why
    await sweep(with_s3, 1)
    assert objects() == {}


@pytest.fixture
def no_temporal(monkeypatch):
    return lambda: monkeypatch.setenv("TEMPORAL_ADDRESS", CLOSED_ADDRESS)


async def test_a_store_of_plain_checkpoints_needs_no_temporal(store, sql, no_temporal):
    no_temporal()
    await save(store, "thread", TEXT)
    assert await sweep(store) == 0
    assert await saved(store, "thread") == [TEXT]
    await store.prune(older_than="0s", apply=True)
    await sweep(store)
    assert not await blob_ids(sql)


@pytest.fixture
async def refuses(client, store, open_store, sql):
    """With a blob due for deletion, checks that another process's gc leaves it and says why."""
    garbage = await put(store, TEXT)
    await sweep(store, 1)

    async def check(why, **options):
        with pytest.raises(RefusedError, match=why) as refusal:
            await sweep(await open_store(), **options)
        assert "nothing was deleted" in str(refusal.value).lower()
        assert garbage["blob"] in await blob_ids(sql)
        log = await sql.column("SELECT outcome FROM stepstore.retention_log ORDER BY started_at")
        assert log[-1] == "refused"

    return check


async def test_refuses_when_temporal_is_unreachable(refuses, no_temporal):
    no_temporal()
    await refuses("Cannot reach Temporal")


async def test_refuses_when_a_namespace_does_not_exist(refuses, store):
    await put(store, "text", namespace="misspelt")
    await refuses("Temporal has no namespace 'misspelt'")


async def test_a_wrong_namespace_setting_hides_no_claim(client, store, open_store, monkeypatch):
    await start_holding(client, "holder", reference(await put(store, TEXT)))
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "default")
    assert await sweep(await open_store()) == 0


async def test_refuses_another_cluster_until_it_is_adopted(refuses, store, namespace, tmp_path):
    with LocalStack(tmp_path, usual_ports=False) as second:
        second.start_temporal()
        other = await Client.connect(second.temporal_address, namespace=namespace)
        await refuses("Temporal has no namespace", client=other)
        await other.workflow_service.register_namespace(
            api.RegisterNamespaceRequest(
                namespace=namespace, workflow_execution_retention_period=Duration(seconds=86400)
            )
        )
        await refuses("this store has served", client=other)
        with pytest.raises(ConfigurationError, match="needs --apply"):
            await store.gc(other, adopt=True)
        assert await sweep(store, 1, client=other, adopt=True) == 1


async def test_refuses_a_cluster_that_nothing_vouches_for(namespace, store):
    await put(store, TEXT)
    with pytest.raises(RefusedError, match="holds no claim of this store"):
        await sweep(store)
    assert await sweep(store, adopt=True) == 1


async def test_refuses_when_archival_is_on(refuses, monkeypatch):
    describe = Namespace.describe

    async def archiving(self):  # The development server has no archive to turn on.
        described = await describe(self)
        described.config.history_archival_state = ArchivalState.ARCHIVAL_STATE_ENABLED
        return described

    monkeypatch.setattr(Namespace, "describe", archiving)
    await refuses("archives its histories")


@pytest.mark.parametrize(
    ("payload", "why"),
    [
        (reference({"v": "99", "blob": "later"}), "unknown version"),
        (reference({"v": "1", "blob": "short"}), "malformed"),
        (Payload(metadata=reference({}).metadata, data=b"{"), "cannot be read"),
        (Payload(metadata={upstream.REFERENCE_MARKER: b"true"}, data=b"secret"), "is encoded"),
    ],
    ids=["newer", "malformed", "broken", "encoded"],
)
async def test_refuses_a_reference_that_it_cannot_read(client, refuses, payload, why):
    await start_holding(client, "odd", payload)
    await refuses(f"workflow odd .*{why}")


async def test_refuses_beside_another_sweep(refuses, store, barrier_before):
    barrier = barrier_before("ORDER BY stepstore._namespace.name")
    first = await barrier.behind(sweep(store, 1))
    await refuses("Another gc, erase or rekey is running")
    barrier.opened.set()
    assert await first == 1


LOCKING = "::UUID[]) FOR UPDATE SKIP LOCKED"
DELETING = "DELETE FROM stepstore._blob WHERE"
EMPTYING = "SELECT url FROM stepstore._trash"


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
@pytest.mark.parametrize("suffix", ["", "and more"], ids=["same", "dependent"])
@pytest.mark.parametrize("moment", [LOCKING, DELETING, EMPTYING], ids=["lock", "delete", "trash"])
async def test_a_store_races_a_delete(
    client, store, open_store, sql, in_s3, barrier_before, moment, suffix, warm
):
    writer, sweeper = await open_store(**in_s3), await open_store(**in_s3, cache_size=0)
    await put(writer if warm else sweeper, TEXT)
    await sweep(sweeper, 1, client=client)

    barrier = barrier_before(moment)
    sweeping = await barrier.behind(sweep(sweeper, 1, client=client))
    storing = asyncio.create_task(put(writer, TEXT + suffix))
    if moment == DELETING:
        waiting = (
            "SELECT 1 FROM pg_stat_activity "
            "WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )
        await eventually(lambda: sql(waiting))
    else:
        await storing
    barrier.opened.set()

    assert await sweeping == (0 if moment == LOCKING else 1)
    claim = await storing
    assert await get(sweeper, claim) == TEXT + suffix


async def test_a_slow_writer_whose_upload_was_swept_uploads_again(
    client, open_store, in_s3, objects, barrier_before
):
    writer, text = await open_store(**in_s3), random.Random(1).randbytes(5000).hex()
    barrier = barrier_before("INSERT INTO stepstore._blob ")
    storing = await barrier.behind(put(writer, text))
    await sweep(await open_store(**in_s3), 1, client=client)
    assert objects() == {}
    barrier.opened.set()
    claim = await storing
    assert await get(await open_store(**in_s3), claim) == text


@pytest.mark.parametrize("length", [1, 2])
async def test_blobs_in_a_cycle_stop_no_sweep_and_go_with_the_rest(client, store, sql, length):
    await put(store, "garbage")
    cycle = [(await put(store, f"damaged {number}"))["blob"] for number in range(length)]
    for blob, base in zip(cycle, reversed(cycle), strict=True):
        await sql("UPDATE stepstore._blob SET base = $2 WHERE id = $1", blob, base)
    assert await sweep(store) == length + 1
    assert await blob_ids(sql) == set()


async def test_a_worker_stores_again_what_another_process_has_collected(store, open_store):
    text = prose("again", 20_000)
    await save(store, "thread", text)
    operator = await open_store()
    await operator.checkpointer().adelete_thread("thread")
    await sweep(operator)
    await save(store, "thread", text)
    assert await saved(await open_store(), "thread") == [text]
    assert (await operator.verify(deep=True)).ok


async def test_collected_blobs_that_are_stored_again_together_form_no_cycle(store, open_store, sql):
    texts = [prose("again", 20_000).encode() + end for end in (b"one", b"two")]
    scope = await store._parts.scopes.open(store.namespace, "scope")

    async def store_both(ids):
        batch = store._parts.writer.batch()
        pairs = zip(texts, ids[::-1], strict=True)
        ids = [await batch.add(scope, text, previous=other, near=()) for text, other in pairs]
        await batch.commit()
        return ids

    ids = await store_both([None, None])
    await sql("DELETE FROM stepstore._blob")
    assert await store_both(ids) == ids
    cold = await open_store()
    assert [await cold._parts.reader.read(each) for each in ids] == texts
