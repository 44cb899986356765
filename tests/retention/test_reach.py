"""What retention does where it cannot see all of Temporal: standbys, denied calls and exports."""

import pytest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode, TLSConfig, WorkflowService

from stepstore.errors import RefusedError
from tests.retention.support import blob_ids, put, reference, save, start_holding, sweep, talk
from tests.retention.test_travel import TEXT, idle_schedule
from tests.support.commands import stepstore_command
from tests.support.servers import create_namespace, delete_run, eventually


@pytest.fixture
def answers(monkeypatch):
    """Lets a function change the server's answer to a call, or raise in its place."""

    def alter(method, change):
        real = getattr(WorkflowService, method)

        async def altered(self, request, **options):
            response = await real(self, request, **options)
            change(response)
            return response

        monkeypatch.setattr(WorkflowService, method, altered)

    return alter


@pytest.fixture
def deny(monkeypatch):
    def refuse(*methods, status=RPCStatusCode.PERMISSION_DENIED, namespace=None):
        for method in methods:

            async def denied(self, request, real=getattr(WorkflowService, method), **options):  # noqa: B008
                if namespace and request.namespace != namespace:
                    return await real(self, request, **options)
                raise RPCError("Request unauthorized.", status, b"")

            monkeypatch.setattr(WorkflowService, method, denied)

    return refuse


@pytest.fixture
def clusters(answers):
    """Makes every namespace global. The test sets which cluster answers, and which is active."""
    state = {"answering": "east", "active": "east"}

    def replicated(described):
        described.is_global_namespace = True
        described.replication_config.active_cluster_name = state["active"]
        described.replication_config.clusters.add(cluster_name="west")

    def named(cluster):
        cluster.cluster_id, cluster.cluster_name = f"id-{state['answering']}", state["answering"]

    answers("describe_namespace", replicated)
    answers("get_cluster_info", named)
    return state


async def retention_check(store):
    return next(check for check in await store.doctor() if check.name == "retention")


@pytest.mark.parametrize("released", [False, True], ids=["new", "released"])
async def test_a_global_namespace_is_the_same_in_each_cluster(
    clusters, connect, open_store, sql, released
):
    for clusters["answering"] in ("east", "west"):
        worker = await open_store()
        client = await connect(worker)
        await put(worker, f"garbage from {clusters['answering']}")
        await worker.close()
    if released:
        await sql(
            "UPDATE stepstore._namespace SET visitors = '{}', identities = ARRAY["
            "'id-east/' || split_part(identities[1], '/', 2), "
            "'id-west/' || split_part(identities[1], '/', 2)]"
        )
    store = await open_store()
    await start_holding(client, "flow", reference(await put(store, TEXT, "flow")))
    await talk(store, "thread")

    assert (await store.verify()).ok
    assert "active in cluster 'east'" in (await retention_check(store)).detail
    for job in (store.gc(), store.gc(adopt=True, apply=True), store.erase("thread", apply=True)):
        with pytest.raises(RefusedError, match="active in cluster 'east'"):
            await job

    clusters["active"] = "west"
    assert await sweep(store) == 2
    assert (await store.erase("thread", apply=True)).steps == 1


async def test_a_standby_that_lacks_a_run_does_not_drop_its_marks(clusters, client, store, sql):
    run = await start_holding(client, "flow", reference(await put(store, TEXT, "flow")))
    await store.gc()
    await delete_run(client, "flow", run)
    clusters["answering"] = "west"
    await store.verify()
    assert await sql.value("SELECT count(*) FROM stepstore._mark") == 1


async def test_a_cluster_that_does_not_name_itself_may_be_a_standby(clusters, client, store, deny):
    await put(store, TEXT)
    deny("get_cluster_info")
    with pytest.raises(RefusedError, match="GetClusterInfo"):
        await store.gc()


@pytest.mark.parametrize(
    ("kind", "listing", "describing"),
    [
        ("schedules", "list_schedules", "describe_schedule"),
        ("activities", "list_activity_executions", "describe_activity_execution"),
        (
            "nexus-operations",
            "list_nexus_operation_executions",
            "describe_nexus_operation_execution",
        ),
    ],
)
async def test_a_denied_kind_of_holder_can_be_stated_unused(
    client, store, open_store, deny, kind, listing, describing
):
    await put(store, TEXT)
    command = f"stepstore namespace -n {client.namespace} --unused {kind}"
    assert (await retention_check(store)).status == "ok"
    for method in (describing, listing):
        deny(method)
        check = await retention_check(store)
        assert check.status == "failed"
        assert command in check.detail
    with pytest.raises(RefusedError, match=command):
        await store.gc()

    assert (await (await open_store()).update_namespace(unused=[kind])).unused == [kind]
    assert (await retention_check(store)).status == "ok"
    assert (await store.verify()).ok
    assert await sweep(store) == 1

    await store.update_namespace(used=[kind])
    with pytest.raises(RefusedError, match=command):
        await store.gc()


@pytest.mark.parametrize(
    "method",
    [
        "list_workflow_executions",
        "describe_workflow_execution",
        "get_workflow_execution_history",
        "get_workflow_execution_history_reverse",
    ],
)
async def test_doctor_tries_each_call_about_workflows(namespace, store, deny, method):
    deny(method)
    check = await retention_check(store)
    assert check.status == "failed"
    assert method.title().replace("_", "") in check.detail


async def test_a_statement_drops_no_claim_that_is_visible_or_known(client, store, sql, deny):
    await idle_schedule(client, "stop", TEXT)
    await store.update_namespace(unused=["schedules"])
    assert await sweep(store) == 0

    deny("describe_schedule")
    with pytest.raises(RefusedError, match="Temporal shows schedule idle"):
        await store.gc()
    assert (await retention_check(store)).status == "failed"

    deny("list_schedules")
    assert await sweep(store) == 0
    assert len(await blob_ids(sql)) == 1


async def test_a_run_gives_away_the_schedule_that_started_it(client, store, sql, deny):
    await (await idle_schedule(client, "stop", TEXT)).trigger()
    await eventually(lambda: anext(client.list_workflows("WorkflowType = 'Carrier'"), None))
    await store.update_namespace(unused=["schedules"])
    deny("list_schedules", "describe_schedule")
    for _ in range(2):
        with pytest.raises(RefusedError, match="Temporal shows schedule idle"):
            await store.gc()


async def test_a_statement_does_not_excuse_a_failed_login(client, store, deny):
    await put(store, TEXT)
    await store.update_namespace(unused=["schedules"])
    deny("list_schedules", status=RPCStatusCode.UNAUTHENTICATED)
    with pytest.raises(RefusedError, match="ListSchedules"):
        await store.gc()


@pytest.fixture
def labelled(connect, namespace):
    """A client that is connected to the local server, and whose settings name another address."""

    async def make(address, plugins=(), tls=None):
        service = (await connect()).service_client
        service.config.target_host, service.config.tls = address, tls
        return Client(service, namespace=namespace, plugins=plugins)

    return make


async def test_which_addresses_are_temporal_clouds(client, store, labelled):
    await put(store, TEXT)
    for address, tls in (
        ("agents.a1b2c.tmprl.cloud:7233", None),
        ("Agents.A1B2C.TMPRL.Cloud", None),
        ("us-east-1.aws.api.temporal.io:7233", None),
        ("https://us-central1.gcp.API.temporal.io.:443", None),
        ("private-link.invalid:7233", TLSConfig(domain="agents.a1b2c.tmprl.cloud")),
    ):
        with pytest.raises(RefusedError, match="--no-export"):
            await store.gc(await labelled(address, tls=tls))
    for address in ("tmprl.cloud.invalid:7233", "a.tmprl.cloud.invalid", "temporal:7233"):
        assert (await store.gc(await labelled(address))).waiting.count == 1


async def test_gc_on_cloud_waits_for_a_statement_also_through_a_proxy(
    labelled, store, open_store, database_url
):
    worker = await open_store()
    await labelled("agents.a1b2c.tmprl.cloud:7233", [worker.plugin()])
    await put(worker, TEXT)
    await talk(worker, "thread")
    await worker.close()

    with pytest.raises(RefusedError, match=r"Nothing was deleted.*--no-export"):
        await sweep(store, adopt=True)
    assert (await retention_check(store)).status == "failed"
    assert (await store.erase("thread", apply=True)).steps == 1

    await store.update_namespace(export=True)
    assert (await retention_check(store)).status == "ok"
    with pytest.raises(RefusedError, match="needs its blobs"):
        await sweep(store)

    assert (await stepstore_command(database_url, "namespace", "--no-export")).code == 0
    assert await sweep(store) == 1


async def test_a_namespace_that_was_only_connected_to_blocks_nothing(
    stack, client, connect, store, open_store, deny
):
    visitor, gone = await open_store(), await create_namespace(stack.temporal_address)
    await connect(visitor, namespace=gone)
    await visitor.close()
    await put(store, TEXT)
    for status in (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.NOT_FOUND):
        deny("describe_namespace", status=status, namespace=gone)
        await store.gc()
    assert await sweep(store) == 1
    assert {check.status for check in await store.doctor()} == {"ok"}


async def test_a_cluster_that_was_only_connected_to_blocks_nothing(
    client, connect, store, open_store, answers
):
    await put(store, TEXT)
    await store.gc()
    elsewhere = ["another"]
    answers("get_cluster_info", lambda c: elsewhere and setattr(c, "cluster_id", elsewhere.pop()))
    visitor = await open_store()
    await connect(visitor)
    await visitor.close()
    assert not elsewhere
    assert await sweep(store) == 1


async def test_a_connection_does_not_make_plain_checkpoints_need_temporal(client, store, deny):
    await save(store, "thread", TEXT)
    deny("describe_namespace", status=RPCStatusCode.NOT_FOUND)
    assert (await store.gc()).pinned.count > 0
