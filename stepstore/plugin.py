"""`store.plugin()`: sets up a Client, its Workers and a Replayer."""

import dataclasses
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from importlib import metadata
from typing import Any

from temporalio import client, worker
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    StorageDriver,
    StorageDriverSelectContext,
)
from temporalio.plugin import SimplePlugin
from temporalio.runtime import Runtime
from temporalio.service import ConnectConfig, ServiceClient
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from stepstore import upstream
from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.history_sink.background import Background
from stepstore.history_sink.interceptor import HistoryInterceptor
from stepstore.history_sink.sink import Sink
from stepstore.storage_driver import identity
from stepstore.storage_driver.claims import DRIVER_NAME
from stepstore.storage_driver.driver import FITS_INLINE, Driver
from stepstore.temporal import Namespace

logger = logging.getLogger("stepstore")


def with_storage(converter: DataConverter, driver: Driver, threshold: int) -> DataConverter:
    """The converter with stepstore as its storage. Its other drivers stay, to read old claims."""
    existing = converter.external_storage.drivers if converter.external_storage else []

    def select(context: StorageDriverSelectContext, payload: Payload) -> StorageDriver | None:
        # Above this size a threshold turns offloading off. A run that loads a larger thread
        # cannot do without, and has workers that read claims.
        if threshold > FITS_INLINE and payload.ByteSize() < threshold:
            if not upstream.has_langgraph():
                return None
            from stepstore.checkpoints.mirror import saves_checkpoints

            if not (context.target and saves_checkpoints(context.target.id)):
                return None
        return driver.select(context, payload)

    storage = ExternalStorage(
        drivers=[driver, *(other for other in existing if other.name() != DRIVER_NAME)],
        driver_selector=select,
        payload_size_threshold=min(threshold, FITS_INLINE),
    )
    return dataclasses.replace(converter, external_storage=storage)


class _First(HistoryInterceptor, client.Interceptor):
    """Workers put their client's interceptors outermost, where results are as Temporal gets them."""


class StepstorePlugin(client.Plugin, worker.Plugin):
    def __init__(
        self,
        sink: Sink,
        open_store: Callable[[], Awaitable[None]],
        on_client: Callable[[Namespace], Background],
        default_converter: DataConverter | None,
    ) -> None:
        self._sink = sink
        self._blobs = sink.blobs
        self._open_store = open_store
        self._on_client = on_client
        self._default_converter = default_converter

    def name(self) -> str:
        return "stepstore"

    def version(self) -> str:
        return metadata.version("stepstore")

    async def connect_service_client(
        self, config: ConnectConfig, next: Callable[[ConnectConfig], Awaitable[ServiceClient]]
    ) -> ServiceClient:
        await self._open_store()
        return await next(config)

    def configure_client(self, config: client.ClientConfig) -> client.ClientConfig:
        namespace = Namespace(config["service_client"], config["namespace"])
        converter = self._converter(config["data_converter"], namespace.name, read_only=False)
        self._blobs.converters.adopt(namespace.name, converter)
        runtime = config["service_client"].config.runtime or Runtime.default()
        self._blobs.metrics.send_to(runtime.metric_meter)
        background = self._on_client(namespace)
        others = [other for other in config["interceptors"] if not isinstance(other, _First)]
        config["interceptors"] = [_First(self._sink, background), *others]
        config["data_converter"] = converter
        return config

    def configure_worker(self, config: worker.WorkerConfig) -> worker.WorkerConfig:
        self._check_client(config["client"])
        if config.get("workflows"):
            config["workflow_runner"] = _passing_through(config["workflow_runner"])
            if upstream.has_langgraph():
                from stepstore.checkpoints.mirror import Mirror

                mirror = Mirror(self._sink)
                available = _register_local_activity(config, mirror.serve)
                interceptors = [*config.get("interceptors", []), mirror.interceptor(available)]
                config["interceptors"] = interceptors
        return config

    async def run_worker(
        self, worker: worker.Worker, next: Callable[[worker.Worker], Awaitable[None]]
    ) -> None:
        # Nothing may fail before `next`: `async with Worker` would wait for ever for a worker
        # that never started. Connecting the client has checked the store already.
        async with self._check_client(worker.client).running():
            await next(worker)

    def configure_replayer(self, config: worker.ReplayerConfig) -> worker.ReplayerConfig:
        namespace = config["namespace"]
        converter = self._converter(config["data_converter"], namespace, read_only=True)
        self._blobs.converters.adopt_as_default(converter)
        self._blobs.converters.adopt(namespace, converter)
        config["data_converter"] = converter
        config["workflow_runner"] = _passing_through(config["workflow_runner"])
        if upstream.has_langgraph():
            from stepstore.checkpoints.mirror import Mirror

            interceptor = Mirror(self._sink).interceptor(available=True)
            config["interceptors"] = [*config.get("interceptors", []), interceptor]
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

    def _converter(self, given: DataConverter, namespace: str, read_only: bool) -> DataConverter:
        if given is DataConverter.default and self._default_converter:
            given = self._default_converter
        driver = Driver(self._blobs, lambda: namespace, read_only=read_only)
        return with_storage(given, driver, self._sink.threshold)

    def _check_client(self, given: client.Client) -> Background:
        config = given.config(active_config=True)
        first = next((each for each in config["interceptors"] if isinstance(each, _First)), None)
        if first is None:
            raise ConfigurationError(
                "store.plugin() was given only to the Worker, where it cannot add storage. Pass it "
                "to Client.connect(..., plugins=[store.plugin()]) instead; workers inherit it."
            )
        converter = config["data_converter"]
        drivers = converter.external_storage.drivers if converter.external_storage else []
        codec = converter.payload_codec
        if not any(isinstance(driver, Driver) for driver in drivers) or (
            codec and not self._blobs.converters.codec(given.namespace)
        ):
            raise ConfigurationError(
                "A plugin after store.plugin() replaced the data converter or its codec. "
                "Put store.plugin() last in the client's plugins."
            )
        return first.background


async def introduce(sink: Sink, namespace: Namespace) -> None:
    """Note which namespace a client's name stands for. It binds the store once the client writes."""

    async def record() -> None:
        visited = await identity.note_visit(sink.blobs.database, namespace)
        await sink.blobs.scopes.add_identity(namespace.name, visited)

    try:
        await sink.blobs.persist(record)
    except StepstoreError as error:
        logger.warning("%s", error)


def _passing_through(runner: worker.WorkflowRunner) -> worker.WorkflowRunner:
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    modules = ("stepstore", "langgraph", "langchain_core", "langsmith")
    return dataclasses.replace(
        runner, restrictions=runner.restrictions.with_passthrough_modules(*modules)
    )


def _register_local_activity(config: worker.WorkerConfig, function: Callable[..., Any]) -> bool:
    """Add an activity without making a workflow-only worker poll for other workers' activities."""
    plugins = [*config["client"].config()["plugins"], *config.get("plugins", [])]
    if not (config.get("activities") or any(getattr(p, "activities", None) for p in plugins)):
        predictable = (SimplePlugin.configure_worker, StepstorePlugin.configure_worker, None)
        if any(getattr(type(p), "configure_worker", None) not in predictable for p in plugins):
            return False
        config["no_remote_activities"] = True
    config["activities"] = [*config.get("activities", []), function]
    return True
