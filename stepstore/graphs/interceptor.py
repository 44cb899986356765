"""Gives each workflow run its worker's graphs, and fails the run on their uncaught errors."""

import asyncio
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from random import Random
from typing import Any

from temporalio import worker, workflow
from temporalio.exceptions import ApplicationError, FailureError

from stepstore.checkpoints.run_checkpoints import RunCheckpoints, current_run
from stepstore.errors import ConfigurationError
from stepstore.graphs import uuids
from stepstore.graphs.catalog import RegisteredGraph
from stepstore.graphs.failures import as_failure
from stepstore.graphs.storage import GraphStorage
from stepstore.graphs.values import Values
from stepstore.history_sink.graph_payloads import TaskInput
from stepstore.storage_driver.claims import blobs_header

# Temporal allows a run 2,000 open activities, and a workflow task 4 MB of new inputs.
_MOST_ACTIVITIES = 500
_FROM_GRAPH = "_stepstore_from_graph"

_runs: "weakref.WeakValueDictionary[int, RunGraphs]" = weakref.WeakValueDictionary()


class GraphUseError(ApplicationError, ConfigurationError):
    """Unlike other errors of configuration, it fails a workflow and not only its task."""

    def __init__(self, message: str) -> None:
        super().__init__(message, type=ConfigurationError.__name__, non_retryable=True)


class RunGraphs(worker.WorkflowOutboundInterceptor):
    def __init__(
        self,
        next: worker.WorkflowOutboundInterceptor,
        graphs: Mapping[str, RegisteredGraph],
        storage: GraphStorage,
    ) -> None:
        super().__init__(next)
        self.graphs = graphs
        self.storage = storage
        self.activity_slots = asyncio.Semaphore(_MOST_ACTIVITIES)
        self._values: dict[str, Values] = {}
        self._info = next.info()
        _runs[id(self._info)] = self

    @property
    def checkpoints(self) -> RunCheckpoints:
        run = current_run()
        if run is None:
            raise GraphUseError("A Replayer needs store.plugin() as well as store.graphs(...).")
        run.has_stable_ids = True
        return run

    @cached_property
    def uuid_source(self) -> Random:
        return workflow.new_random("stepstore uuids")

    def get(self, name: str) -> tuple[RegisteredGraph, Values]:
        if name not in self._values:
            self._values[name] = self.graphs[name].new_values()
        return self.graphs[name], self._values[name]

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        given = TaskInput.read(input.args[0]) if len(input.args) == 1 else None
        if given and given.store:
            input.headers = {**input.headers, **blobs_header(given.store, given.blobs.values())}
        return super().start_activity(input)


def current_graphs(name: object) -> RunGraphs:
    """Those of the workflow that is running, which must include this one."""
    if not workflow.in_workflow():
        raise ConfigurationError(
            "stepstore.graph() works only inside a workflow. Elsewhere, use store.remote()."
        )
    graphs = _runs.get(id(workflow.info()))
    if graphs is None:
        raise GraphUseError(
            f"This worker has no graph {name!r}. Give it the plugin: "
            f"Worker(..., plugins=[store.graphs({{{name!r}: app}})])."
        )
    if not isinstance(name, str) or name not in graphs.graphs:
        known = ", ".join(map(repr, graphs.graphs))
        raise GraphUseError(
            f"This worker has no graph {name!r}, only {known}. Add it to store.graphs({{...}})."
        )
    return graphs


@contextmanager
def from_graph() -> Iterator[None]:
    """Mark an exception as a graph's. No deploy would cure it, so it must not fail only the task."""
    try:
        yield
    except Exception as error:
        vars(error)[_FROM_GRAPH] = True
        raise


@contextmanager
def _failing_the_workflow() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, FailureError) or not _is_from_graph(error):
            raise
        failure = as_failure(error)
        raise failure from failure.__cause__


def _is_from_graph(error: BaseException) -> bool:
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return _FROM_GRAPH in vars(error) or any(map(_is_from_graph, members))


class WorkflowInterceptor(worker.Interceptor):
    def __init__(self, graphs: Mapping[str, RegisteredGraph], storage: GraphStorage) -> None:
        uuids.install()
        self.graphs = graphs
        self._storage = storage

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        graphs, storage = self.graphs, self._storage

        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
                super().init(RunGraphs(outbound, graphs, storage))

            async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
                with _failing_the_workflow():
                    return await super().execute_workflow(input)

            async def handle_signal(self, input: worker.HandleSignalInput) -> None:
                with _failing_the_workflow():
                    await super().handle_signal(input)

            async def handle_update_handler(self, input: worker.HandleUpdateInput) -> Any:
                with _failing_the_workflow():
                    return await super().handle_update_handler(input)

        return Inbound
