"""Questions to a Temporal server, in raw form, so that no payload is fetched or decoded."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import temporalio.api.workflowservice.v1 as api
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import ArchivalState, EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.client import Client, Plugin
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode, ServiceClient, TLSConfig

from stepstore._util.pace import Pace
from stepstore._util.text import first_line
from stepstore.errors import ConfigurationError, UnavailableError

T = TypeVar("T")


class DeniedError(ConfigurationError):
    """Temporal knows this login, and does not allow it the call."""


_TIMEOUT = timedelta(seconds=20)
# Shown before they are final while a workflow task is retried; their ids may go to other events.
_PROVISIONAL = (
    EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED,
    EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED,
)
_MOST_REFUSALS = 20
_NEW_NAMESPACE_RETENTION = timedelta(days=1)
_NEW_NAMESPACE_SECONDS = 30
_TRANSIENT = (
    *(RPCStatusCode.UNAVAILABLE, RPCStatusCode.UNKNOWN, RPCStatusCode.INTERNAL),
    *(RPCStatusCode.ABORTED, RPCStatusCode.CANCELLED, RPCStatusCode.DATA_LOSS),
)
_REFUSALS = {
    RPCStatusCode.PERMISSION_DENIED: DeniedError,
    RPCStatusCode.UNAUTHENTICATED: ConfigurationError,
}
# A namespace's own endpoint, or a region's.
_CLOUD = re.compile(r"\.(tmprl\.cloud|api\.temporal\.io)\.?(:\d+)?/?$", re.IGNORECASE)


async def connect(plugins: Sequence[Plugin] = (), **settings: Any) -> Client:
    """A client for the server that the TEMPORAL_* variables or the SDK's config file name."""
    config: dict[str, Any] = {**ClientConfig.load_client_connect_config(), **settings}
    config["plugins"] = [*config.get("plugins", []), *plugins]
    address = config.pop("target_host", None) or "localhost:7233"
    try:
        return await Client.connect(address, **config)
    except (RuntimeError, ValueError) as error:
        raise UnavailableError(
            f"Cannot reach Temporal at {address}: {first_line(error)[:200]}. "
            "Check that it is running, and TEMPORAL_ADDRESS."
        ) from error


async def add_namespace(client: Client) -> None:
    """Give a development server the client's namespace, unless it has it."""
    request = api.RegisterNamespaceRequest(namespace=client.namespace)
    request.workflow_execution_retention_period.FromTimedelta(_NEW_NAMESPACE_RETENTION)
    try:
        await client.workflow_service.register_namespace(request)
    except RPCError as error:
        if error.status != RPCStatusCode.ALREADY_EXISTS:
            raise ConfigurationError(
                f"Temporal refuses the namespace {client.namespace!r}: {first_line(error)}."
            ) from error
    async with asyncio.timeout(_NEW_NAMESPACE_SECONDS):
        while True:  # Temporal's services learn of a new namespace one by one.
            with suppress(RPCError):
                await client.count_workflows()
                return
            await asyncio.sleep(0.05)


def attributes(event: HistoryEvent) -> Any:
    return getattr(event, event.WhichOneof("attributes") or "", None)


def quoted(value: str) -> str:
    """A string literal for a visibility query."""
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"


class Namespace:
    """One namespace of a Temporal server."""

    def __init__(self, client: ServiceClient, name: str, pace: Pace | None = None) -> None:
        self._pace = pace
        self.name = name
        self.client = client
        self.service = client.workflow_service

    async def call(self, method: Callable[..., Awaitable[T]], request: Any) -> T | None:
        """The response, or None for NOT_FOUND and for a method that this server lacks."""
        try:
            return await self._send(method, request)
        except RPCError as error:
            optional = isinstance(
                request, api.ListActivityExecutionsRequest | api.ListNexusOperationExecutionsRequest
            )
            if error.status == RPCStatusCode.NOT_FOUND or (
                optional and error.status == RPCStatusCode.UNIMPLEMENTED
            ):
                return None
            kind = _REFUSALS.get(error.status, UnavailableError)
            raise kind(
                f"Temporal did not answer {type(request).__name__.removesuffix('Request')} in "
                f"namespace {self.name!r}: {first_line(error)}. Check the TEMPORAL_* settings."
            ) from error

    async def _send(self, method: Callable[..., Awaitable[T]], request: Any) -> T:
        # The SDK's own retries would hide a refusal, which has to slow the other calls too.
        for _ in range(_MOST_REFUSALS if self._pace else 0):
            assert self._pace
            await self._pace.wait()
            try:
                return await method(request, retry=False, timeout=_TIMEOUT)
            except RPCError as error:
                if error.status in _TRANSIENT:
                    break
                if error.status != RPCStatusCode.RESOURCE_EXHAUSTED:
                    raise
                self._pace.slow_down()
        return await method(request, retry=True, timeout=_TIMEOUT)

    async def pages(
        self, method: Callable[..., Awaitable[Any]], request: Any
    ) -> AsyncIterator[Any]:
        while page := await self.call(method, request):
            yield page
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token
        if request.next_page_token:
            raise UnavailableError(f"What Temporal was listing in {self.name!r} went away midway.")

    async def describe(self) -> api.DescribeNamespaceResponse:
        request = api.DescribeNamespaceRequest(namespace=self.name)
        if response := await self.call(self.service.describe_namespace, request):
            return response
        raise ConfigurationError(
            f"Temporal has no namespace {self.name!r}. "
            "Check TEMPORAL_NAMESPACE and TEMPORAL_ADDRESS."
        )

    async def identity(self) -> str:
        """Tells this namespace from one of the same name elsewhere, or made again."""
        described = await self.describe()
        # A global namespace has the same UUID in each of its clusters.
        cluster = None if described.is_global_namespace else await self._cluster()
        return f"{cluster.cluster_id if cluster else ''}/{described.namespace_info.id}"

    async def active_elsewhere(self) -> str | None:
        """A global namespace's active cluster, unless that is known to be the one that answers."""
        described = await self.describe()
        if not described.is_global_namespace:
            return None
        replication = described.replication_config
        if cluster := await self._cluster():
            is_active = cluster.cluster_name == replication.active_cluster_name
        else:
            is_active = len(replication.clusters) < 2
        return None if is_active else replication.active_cluster_name

    async def hides_cluster(self) -> bool:
        return await self._cluster() is None

    @property
    def on_cloud(self) -> bool:
        """Over a private link, only the name in the certificate shows that it is Temporal Cloud."""
        config = self.client.config
        domain = config.tls.domain if isinstance(config.tls, TLSConfig) else None
        return any(_CLOUD.search(host.strip()) for host in (config.target_host, domain or ""))

    async def _cluster(self) -> api.GetClusterInfoResponse | None:
        try:
            return await self.call(self.service.get_cluster_info, api.GetClusterInfoRequest())
        except ConfigurationError:  # Hosted services keep cluster calls to their operators.
            return None

    async def archives(self) -> bool:
        config = (await self.describe()).config
        return config.history_archival_state == ArchivalState.ARCHIVAL_STATE_ENABLED

    async def runs(self, query: str = "") -> AsyncIterator[list[WorkflowExecutionInfo]]:
        request = api.ListWorkflowExecutionsRequest(namespace=self.name, query=query, page_size=500)
        async for page in self.pages(self.service.list_workflow_executions, request):
            yield list(page.executions)

    async def describe_run(
        self, workflow_id: str, run_id: str = ""
    ) -> api.DescribeWorkflowExecutionResponse | None:
        execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
        request = api.DescribeWorkflowExecutionRequest(namespace=self.name, execution=execution)
        return await self.call(self.service.describe_workflow_execution, request)

    async def delete_run(self, workflow_id: str, run_id: str) -> None:
        execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
        request = api.DeleteWorkflowExecutionRequest(
            namespace=self.name, workflow_execution=execution
        )
        await self.call(self.service.delete_workflow_execution, request)

    async def events(self, workflow_id: str, run_id: str, first: int) -> list[HistoryEvent] | None:
        """A run's events from the id `first` on, or None if Temporal does not have the run."""
        execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
        events: list[HistoryEvent] = []
        if first > 1:
            # A history cannot be opened in the middle, but it can be read backwards.
            backwards = api.GetWorkflowExecutionHistoryReverseRequest(
                namespace=self.name, execution=execution, maximum_page_size=100
            )
            method = self.service.get_workflow_execution_history_reverse
            async for page in self.pages(method, backwards):
                events += page.history.events
                if events and events[-1].event_id <= first:
                    break
            events.reverse()
        whole = events and events[-1].event_id - events[0].event_id + 1 == len(events)
        if not (whole and events[0].event_id <= first):
            request = api.GetWorkflowExecutionHistoryRequest(
                namespace=self.name, execution=execution, skip_archival=True
            )
            pages = self.pages(self.service.get_workflow_execution_history, request)
            events = [event async for page in pages for event in page.history.events]
            if not events:
                return None
        while events and events[-1].event_type in _PROVISIONAL:
            events.pop()
        return [event for event in events if event.event_id >= first]


FindNamespace = Callable[[str], Awaitable[Namespace]]
"""Gives the namespace of a name, and connects first if need be."""
