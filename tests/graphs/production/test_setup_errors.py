"""A deployment that lacks something works all the same, or says what to do."""

import asyncio

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from temporalio.api.workflowservice.v1 import SetWorkerDeploymentCurrentVersionRequest
from temporalio.common import WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import Worker, WorkerDeploymentConfig

from stepstore import errors
from tests.graphs.patterns.parts import EMPTY, chain, says
from tests.graphs.production.support import graphs_plugin, per_node, soon, turn
from tests.graphs.support import THREAD, collect
from tests.support.servers import eventually

GRAPH = chain(a=says("a"))


class Reversing:
    """A cipher."""

    def encrypt(self, plaintext):
        return "reversed", plaintext[::-1]

    def decrypt(self, name, ciphertext):
        return ciphertext[::-1]


async def test_a_graph_with_a_saver_of_its_own_is_refused(store, database_url, activity_per):
    serde = EncryptedSerializer(Reversing())
    async with AsyncPostgresSaver.from_conn_string(database_url, serde=serde) as saver:
        with pytest.raises(errors.ConfigurationError, match="import-checkpoints") as raised:
            graphs_plugin(store, {"app": GRAPH.compile(checkpointer=saver)}, activity_per)
    assert "codec" in str(raised.value) and "app" in str(raised.value)


async def test_a_saver_that_holds_no_threads_of_its_own_is_fine(backend):
    savers = {"memory": InMemorySaver(), "ours": backend.store.checkpointer()}
    async with backend.worker(**{n: GRAPH.compile(checkpointer=savers[n]) for n in savers}):
        await soon(backend.call(EMPTY, THREAD, name="memory"))
        assert await soon(backend.call(EMPTY, THREAD, name="ours")) == {"log": ["a", "a"]}


async def test_worker_versioning_needs_no_default_behaviour(backend):
    client, version = backend.client, WorkerDeploymentVersion("agents", "1")

    async def make_current():
        request = SetWorkerDeploymentCurrentVersionRequest(
            namespace=client.namespace, deployment_name="agents", build_id="1"
        )
        try:
            await client.workflow_service.set_worker_deployment_current_version(request)
        except RPCError:  # The worker has not polled yet.
            return False
        return True

    async with Worker(
        client,
        task_queue="graphs",
        plugins=[graphs_plugin(backend.store, {"app": GRAPH}, backend.activity_per)],
        deployment_config=WorkerDeploymentConfig(version=version, use_worker_versioning=True),
    ):
        await eventually(make_current)
        assert await soon(backend.call(EMPTY, THREAD)) == turn("a")
        assert (await soon(backend.remote().aget_state(THREAD))).values == turn("a")


@per_node
async def test_reading_or_updating_with_no_worker_says_so(backend):
    app = backend.remote()
    async with backend.worker(GRAPH):
        await soon(app.ainvoke(EMPTY, THREAD))
    calls = [
        app.aget_state(THREAD),
        collect(app.aget_state_history(THREAD)),
        app.aupdate_state(THREAD, turn("lost")),
    ]
    for error in await soon(asyncio.gather(*calls, return_exceptions=True)):
        assert isinstance(error, errors.NoWorkerError)
        assert "graphs" in str(error) and "worker" in str(error)
    async with backend.worker(GRAPH):  # An update that was reported as failed never happens.
        assert await soon(app.ainvoke(EMPTY, THREAD)) == {"log": ["a", "a"]}


@per_node
async def test_too_large_an_input_names_the_limit_and_leaves_the_thread_free(backend):
    async with backend.worker(GRAPH):
        with pytest.raises(errors.TooLargeError, match="max_payload_size"):
            await soon(backend.call(turn("x" * 135_000_000), THREAD))
        assert await soon(backend.call(EMPTY, THREAD)) == turn("a")
