"""`store.graphs(...)`: sets up a Worker or a Replayer to run graphs."""

import asyncio
import dataclasses
import importlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from datetime import timedelta
from functools import partial
from importlib import metadata
from typing import Any

from temporalio import client, worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from stepstore.checkpoints.run_checkpoints import prepare_langgraph
from stepstore.errors import ConfigurationError
from stepstore.graphs.activities import NodeActivities
from stepstore.graphs.catalog import RegisteredGraph
from stepstore.graphs.heartbeats import HeartbeatInterceptor
from stepstore.graphs.interceptor import WorkflowInterceptor
from stepstore.graphs.storage import GraphStorage
from stepstore.graphs.workflow import GraphWorkflow
from stepstore.upstream import pregel
from stepstore.upstream import temporal as upstream

# A cancellation comes in the answer to a heartbeat, and the SDK would send few.
_SDK_THROTTLE, _THROTTLE = timedelta(seconds=60), timedelta(seconds=2)
_THREADS = 256
# Workflow tasks share the GIL. With the SDK's 100 at once, large states make all of them, and the
# activities' heartbeats, time out together. Beyond this number they wait in Temporal.
_WORKFLOW_TASKS = 8
_RETRY_IMPORTS = ("httpx", "requests")
"""LangGraph's default retry policy imports these when it is first asked."""


class GraphsPlugin(worker.Plugin):
    """Gives a worker the activities of some graphs, and the workflow that `store.remote` starts."""

    runs_graphs = True
    """Asks `store.plugin()` for its local activity, even if no graph has a node or a task."""

    def __init__(
        self,
        graphs: Mapping[str, RegisteredGraph],
        storage: GraphStorage,
        with_checkpoints: Callable[[Any], Any],
    ) -> None:
        prepare_langgraph()
        pregel.install()
        for module in _RETRY_IMPORTS:
            with suppress(ImportError):
                importlib.import_module(module)
        self._graphs = graphs
        self._storage = storage
        self._with_checkpoints = with_checkpoints
        nodes = NodeActivities(graphs, storage)
        self.activities = nodes.definitions()
        self._names = nodes.names

    def name(self) -> str:
        return "stepstore.graphs"

    def version(self) -> str:
        return metadata.version("stepstore")

    def configure_worker(self, config: worker.WorkerConfig) -> worker.WorkerConfig:
        self._add_workflow(config)
        config["activities"] = [*config.get("activities", []), *self.activities]
        config["interceptors"] = [*config["interceptors"], _Heartbeats(self, self._names)]
        if config.get("max_heartbeat_throttle_interval") == _SDK_THROTTLE:
            config["max_heartbeat_throttle_interval"] = _THROTTLE
        if not (config.get("tuner") or config.get("max_concurrent_workflow_tasks")):
            config["max_concurrent_workflow_tasks"] = _WORKFLOW_TASKS
        self._with_checkpoints(config)
        return config

    async def run_worker(
        self, worker: worker.Worker, next: Callable[[worker.Worker], Awaitable[None]]
    ) -> None:
        # Synchronous nodes and tools run in the loop's executor, which has few threads.
        loop = asyncio.get_running_loop()
        if upstream.has_builtin_executor(loop):
            loop.set_default_executor(ThreadPoolExecutor(_THREADS, "stepstore"))
        upstream.let_workflows_compute(worker)
        interceptors = worker.config(active_config=True)["interceptors"]
        own = (each for each in interceptors if isinstance(each, _Heartbeats))
        (heartbeats,) = (each for each in own if each.plugin is self)
        with heartbeats.through_stalls(partial(upstream.heartbeat_from_thread, worker)):
            await next(worker)

    def configure_replayer(self, config: worker.ReplayerConfig) -> worker.ReplayerConfig:
        self._add_workflow(config)
        return config

    def run_replayer(
        self,
        replayer: worker.Replayer,
        histories: AsyncIterator[client.WorkflowHistory],
        next: Callable[
            [worker.Replayer, AsyncIterator[client.WorkflowHistory]],
            AbstractAsyncContextManager[AsyncIterator[worker.WorkflowReplayResult]],
        ],
    ) -> AbstractAsyncContextManager[AsyncIterator[worker.WorkflowReplayResult]]:
        return next(replayer, histories)

    def _add_workflow(self, config: Any) -> None:
        graphs, others = dict(self._graphs), []
        for each in config.get("interceptors", []):
            if not isinstance(each, WorkflowInterceptor):
                others.append(each)
            elif twice := sorted(each.graphs.keys() & graphs.keys()):
                raise ConfigurationError(f"This worker is given the graph {twice[0]!r} twice.")
            else:
                graphs |= each.graphs
        config["interceptors"] = [*others, WorkflowInterceptor(graphs, self._storage)]
        config["workflows"] = list(dict.fromkeys([*config.get("workflows", []), GraphWorkflow]))
        runner = config["workflow_runner"]
        if isinstance(runner, SandboxedWorkflowRunner):
            passing = runner.restrictions.with_passthrough_modules("langchain", *_RETRY_IMPORTS)
            config["workflow_runner"] = dataclasses.replace(runner, restrictions=passing)


class _Heartbeats(HeartbeatInterceptor):
    def __init__(self, plugin: GraphsPlugin, names: set[str]) -> None:
        super().__init__(names)
        self.plugin = plugin
