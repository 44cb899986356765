"""`store.graphs(...)`: sets up a Worker or a Replayer to run graphs."""

import asyncio
import dataclasses
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import partial
from importlib import metadata
from typing import Any

from temporalio import client, worker
from temporalio.common import VersioningBehavior
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from stepstore.errors import ConfigurationError
from stepstore.graphs.runner.activities import unknown_activity
from stepstore.graphs.runner.catalog import Served
from stepstore.graphs.runner.heartbeats import HeartbeatInterceptor
from stepstore.graphs.runner.host import GraphHost
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.graphs.takeover.search import taking_over
from stepstore.graphs.workflow.interceptor import WorkflowInterceptor
from stepstore.graphs.workflow.remote_workflow import GraphWorkflow, UpgradingGraphWorkflow
from stepstore.upstream import temporal as upstream
from stepstore.upstream.observer import observe_graphs

# Temporal's own cancellation comes in the answer to a heartbeat, and the SDK would send few.
_SDK_THROTTLE, _THROTTLE = timedelta(seconds=60), timedelta(seconds=2)
# Below the 30 seconds after which Kubernetes and ECS kill a process that they have told to stop.
_TIME_TO_FINISH = timedelta(seconds=20)
_NO_TIME_TO_FINISH = (
    inspect.signature(worker.Worker).parameters["graceful_shutdown_timeout"].default
)
_THREADS = 256


class GraphsPlugin(worker.Plugin):
    """Gives a worker the activities of some graphs, and the workflow that `store.remote` starts."""

    def __init__(
        self,
        graphs: Mapping[str, Served],
        storage: GraphStorage,
        with_checkpoints: Callable[[Any], Any],
    ) -> None:
        observe_graphs()
        self._graphs = graphs
        self._storage = storage
        self._with_checkpoints = with_checkpoints

    @property
    def activities(self) -> bool:
        """Tells `store.plugin()` that the worker will poll for activities."""
        return True

    def name(self) -> str:
        return "stepstore.graphs"

    def version(self) -> str:
        return metadata.version("stepstore")

    def configure_worker(self, config: worker.WorkerConfig) -> worker.WorkerConfig:
        deployment = config.get("deployment_config")
        needs_behaviour = (
            deployment
            and deployment.use_worker_versioning
            and deployment.default_versioning_behavior == VersioningBehavior.UNSPECIFIED
        )
        own = self._add_graphs(config, UpgradingGraphWorkflow if needs_behaviour else GraphWorkflow)
        config["activities"] = [*config.get("activities", []), *own.host.activities]
        if not any(map(upstream.is_dynamic_activity, config["activities"])):
            config["activities"] = [*config["activities"], unknown_activity]
        if config.get("max_heartbeat_throttle_interval") == _SDK_THROTTLE:
            config["max_heartbeat_throttle_interval"] = _THROTTLE
        if config.get("graceful_shutdown_timeout") is _NO_TIME_TO_FINISH:
            config["graceful_shutdown_timeout"] = _TIME_TO_FINISH
        self._with_checkpoints(config)
        return config

    async def run_worker(
        self, worker: worker.Worker, next: Callable[[worker.Worker], Awaitable[None]]
    ) -> None:
        interceptors = worker.config(active_config=True)["interceptors"]
        (own,) = (each for each in interceptors if isinstance(each, _Interceptor))
        if own.plugin is not self:
            return await next(worker)
        # Synchronous nodes and tools run in the loop's executor, which has few threads.
        loop = asyncio.get_running_loop()
        if upstream.has_builtin_executor(loop):
            loop.set_default_executor(ThreadPoolExecutor(_THREADS, "stepstore"))
        upstream.let_workflows_compute(worker)
        old_runs = taking_over(worker.client, worker.task_queue, self._storage.queue.take_over)
        async with own.host.serving(worker.client), old_runs:
            with own.through_stalls(partial(upstream.heartbeat_from_thread, worker)):
                return await next(worker)

    def configure_replayer(self, config: worker.ReplayerConfig) -> worker.ReplayerConfig:
        self._add_graphs(config, GraphWorkflow)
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

    def _add_graphs(self, config: Any, workflow: type) -> "_Interceptor":
        """A worker has one host, so this takes in the graphs of any earlier plugin of this kind."""
        graphs, others = dict(self._graphs), []
        for each in config.get("interceptors", []):
            if not isinstance(each, _Interceptor):
                others.append(each)
            elif twice := sorted(each.host.graphs.keys() & graphs.keys()):
                raise ConfigurationError(f"This worker is given the graph {twice[0]!r} twice.")
            else:
                graphs |= each.host.graphs
                if "activities" in config:
                    earlier = each.host.activities
                    config["activities"] = [a for a in config["activities"] if a not in earlier]
        own = _Interceptor(self, GraphHost(graphs, self._storage))
        config["interceptors"] = [*others, own]
        config["workflows"] = list(dict.fromkeys([*config.get("workflows", []), workflow]))
        runner = config["workflow_runner"]
        if isinstance(runner, SandboxedWorkflowRunner):
            passing = runner.restrictions.with_passthrough_modules("langchain", "httpx", "requests")
            config["workflow_runner"] = dataclasses.replace(runner, restrictions=passing)
        return own


class _Interceptor(HeartbeatInterceptor, WorkflowInterceptor):
    def __init__(self, plugin: GraphsPlugin, host: GraphHost) -> None:
        HeartbeatInterceptor.__init__(self, host.names)
        WorkflowInterceptor.__init__(self, host)
        self.plugin = plugin
        self.host = host
