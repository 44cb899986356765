"""Links each workflow run to its worker's graphs, and fails the run on their uncaught errors."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol
from uuid import UUID

from temporalio import worker, workflow
from temporalio.exceptions import ApplicationError, FailureError

from stepstore.checkpoints.run_checkpoints import current_checkpoints
from stepstore.errors import ConfigurationError
from stepstore.graph_runs.payloads import TaskInput
from stepstore.graphs.failures import as_failure
from stepstore.graphs.workflow.contract import LocalRequest, requests
from stepstore.storage_driver.claims import blobs_header

if TYPE_CHECKING:
    from stepstore.graphs.values import Values

_FROM_GRAPH = "_stepstore_from_graph"

_links: "weakref.WeakValueDictionary[int, WorkerLink]" = weakref.WeakValueDictionary()


class Host(Protocol):
    """The worker, as a workflow may use it outside its local activity. None of this is a command."""

    def new_values(self, graph: str) -> "Values":
        """A serializer for a graph's inputs and outputs."""

    def workflow_left(self, runs: Collection[UUID]) -> None:
        """A workflow has ended or was evicted, so these runs' loops may go."""

    def stream_dropped(self, run: UUID, workflow: workflow.Info) -> None:
        """Nothing refers to a run's stream any more, so the run is to give up its thread."""


class GraphUseError(ApplicationError, ConfigurationError):
    """Unlike other errors of configuration, it fails a workflow and not only its task."""

    def __init__(self, message: str) -> None:
        super().__init__(message, type=ConfigurationError.__name__, non_retryable=True)


class WorkerLink(worker.WorkflowOutboundInterceptor):
    """One for each workflow run."""

    def __init__(self, next: worker.WorkflowOutboundInterceptor, host: Host) -> None:
        super().__init__(next)
        self.host = host
        self.runs: set[UUID] = set()
        self.awaited: list[UUID] = []
        self.open_activities = 0
        self._info = next.info()
        self._number = 0
        self._values: dict[str, Values] = {}
        _links[id(self._info)] = self

    def values(self, graph: str) -> "Values":
        """A workflow needs its own, since its sandbox has its own copies of classes."""
        if graph not in self._values:
            self._values[graph] = self.host.new_values(graph)
        return self._values[graph]

    async def perform(self, request: LocalRequest) -> bytes:
        if run := current_checkpoints():
            run.calls_graphs = True
        self._number += 1
        return await requests.call(self._number, request)

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        given = TaskInput.read(input.args[0]) if len(input.args) == 1 else None
        if given and given.store:
            input.headers = {**input.headers, **blobs_header(given.store, given.blobs.values())}
        return super().start_activity(input)


def current_link(graph: object) -> WorkerLink:
    if not workflow.in_workflow():
        raise ConfigurationError(
            "stepstore.graph() works only inside a workflow. Elsewhere, use store.remote()."
        )
    if (link := _links.get(id(workflow.info()))) is None:
        raise GraphUseError(
            f"This worker has no graph {graph!r}. Give it the plugin: "
            f"Worker(..., plugins=[store.graphs({{{graph!r}: app}})])."
        )
    return link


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
    def __init__(self, host: Host) -> None:
        self._host = host

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        host = self._host

        class Inbound(worker.WorkflowInboundInterceptor):
            def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
                self._link = WorkerLink(outbound, host)
                super().init(self._link)

            async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
                try:
                    with _failing_the_workflow():
                        return await super().execute_workflow(input)
                finally:
                    # Also reached on eviction, where no workflow API may be called.
                    host.workflow_left(list(self._link.runs))

            async def handle_signal(self, input: worker.HandleSignalInput) -> None:
                with _failing_the_workflow():
                    await super().handle_signal(input)

            async def handle_update_handler(self, input: worker.HandleUpdateInput) -> Any:
                with _failing_the_workflow():
                    return await super().handle_update_handler(input)

        return Inbound
