"""`store.plugin()`: sets up a Client, its Workers and a Replayer."""

import dataclasses
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from importlib import metadata
from typing import Any, cast

from temporalio import client, worker
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    StorageDriver,
    StorageDriverSelectContext,
)
from temporalio.plugin import SimplePlugin
from temporalio.service import ConnectConfig, ServiceClient
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from stepstore._util.temporal import Namespace
from stepstore.checkpoints.activity import CheckpointActivity
from stepstore.checkpoints.outside import running_loop
from stepstore.checkpoints.run_checkpoints import (
    CheckpointInterceptor,
    prepare_langgraph,
    saves_checkpoints,
)
from stepstore.errors import ConfigurationError
from stepstore.history_sink.interceptor import HistoryInterceptor
from stepstore.storage_driver.claims import DRIVER_NAME
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.driver import FITS_INLINE, Driver
from stepstore.storage_driver.handoff import note_arrival
from stepstore.upstream.langgraph import is_temporals_plugin
from stepstore.upstream.plugin_hooks import speed_up_cache_keys
from stepstore.upstream.temporal import let_workflows_compute, observed_storage

logger = logging.getLogger("stepstore")

_Storage = observed_storage(note_arrival)


def with_storage(converter: DataConverter, driver: Driver, threshold: int) -> DataConverter:
    """The converter with stepstore as its storage. Its other drivers stay, to read old claims."""
    existing = converter.external_storage.drivers if converter.external_storage else []

    def select(context: StorageDriverSelectContext, payload: Payload) -> StorageDriver | None:
        # Above this size a threshold turns offloading off. A run that loads a larger thread
        # cannot do without, and has workers that read claims.
        turned_off = threshold > FITS_INLINE and payload.ByteSize() < threshold
        if turned_off and not (context.target and saves_checkpoints(context.target.id)):
            return None
        return driver.select(context, payload)

    storage = _Storage(
        drivers=[driver, *(other for other in existing if other.name() != DRIVER_NAME)],
        driver_selector=select,
        payload_size_threshold=min(threshold, FITS_INLINE),
    )
    return dataclasses.replace(converter, external_storage=storage)


class ClientInterceptor(HistoryInterceptor, client.Interceptor):
    """Workers put their client's interceptors outermost, where results are as Temporal gets them."""


class StepstorePlugin(client.Plugin, worker.Plugin):
    """Offload and step history. Get it from `store.plugin()`."""

    def __init__(
        self,
        open_store: Callable[[], Awaitable[None]],
        check_loop: Callable[[], None],
        add_client: Callable[[Namespace], ClientInterceptor],
        new_driver: Callable[..., Driver],
        converters: Converters,
        checkpoints: CheckpointActivity,
        threshold: int,
        default_converter: DataConverter | None,
    ) -> None:
        self._open_store = open_store
        self._check_loop = check_loop
        self._add_client = add_client
        self._new_driver = new_driver
        self._converters = converters
        self._checkpoints = checkpoints
        self._threshold = threshold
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
        self._converters.register(namespace.name, converter)
        others = [
            each for each in config["interceptors"] if not isinstance(each, ClientInterceptor)
        ]
        config["interceptors"] = [self._add_client(namespace), *others]
        config["data_converter"] = converter
        return config

    def configure_worker(self, config: worker.WorkerConfig) -> worker.WorkerConfig:
        self._check_client(config["client"])
        if running_loop():
            self._check_loop()
        is_set_up = any(
            isinstance(i, CheckpointInterceptor) for i in config.get("interceptors", [])
        )
        if config.get("workflows") and not is_set_up:
            config["workflow_runner"] = _passing_through(config["workflow_runner"])
            plugins = _plugins_of(config)
            has_activity = _register_local_activity(config, plugins, self._checkpoints.serve)
            interceptor = _checkpoint_interceptor(plugins, has_activity)
            config["interceptors"] = [*config.get("interceptors", []), interceptor]
        return config

    async def run_worker(
        self, worker: worker.Worker, next: Callable[[worker.Worker], Awaitable[None]]
    ) -> None:
        # Nothing may fail before `next`: `async with Worker` would wait for ever for a worker
        # that never started. Connecting the client has checked the store already.
        if any(map(is_temporals_plugin, _plugins_of(worker.config()))):
            let_workflows_compute(worker)
        async with self._check_client(worker.client).reconciling():
            await next(worker)

    def configure_replayer(self, config: worker.ReplayerConfig) -> worker.ReplayerConfig:
        namespace = config["namespace"]
        converter = self._converter(config["data_converter"], namespace, read_only=True)
        self._converters.register_default(converter)
        self._converters.register(namespace, converter)
        config["data_converter"] = converter
        config["workflow_runner"] = _passing_through(config["workflow_runner"])
        interceptor = _checkpoint_interceptor(
            cast(Any, config).get("plugins", []), has_activity=True
        )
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
        driver = self._new_driver(lambda: namespace, read_only=read_only)
        return with_storage(given, driver, self._threshold)

    def _check_client(self, given: client.Client) -> ClientInterceptor:
        config = given.config(active_config=True)
        first = next(
            (each for each in config["interceptors"] if isinstance(each, ClientInterceptor)), None
        )
        if first is None:
            raise ConfigurationError(
                "This Worker's client lacks store.plugin(); given only to the Worker, it cannot add "
                "storage. Pass it to Client.connect(..., plugins=[store.plugin()]) instead; "
                "workers inherit it."
            )
        converter = config["data_converter"]
        drivers = converter.external_storage.drivers if converter.external_storage else []
        codec = converter.payload_codec
        if not any(isinstance(driver, Driver) for driver in drivers) or (
            codec and not self._converters.codec(given.namespace)
        ):
            raise ConfigurationError(
                "A plugin after store.plugin() replaced the data converter or its codec. "
                "Put store.plugin() last in the client's plugins."
            )
        return first


def has_plugin(given: client.Client) -> bool:
    interceptors = given.config(active_config=True)["interceptors"]
    return any(isinstance(each, ClientInterceptor) for each in interceptors)


def _plugins_of(config: worker.WorkerConfig) -> list[object]:
    return [*config["client"].config()["plugins"], *config.get("plugins", [])]


def _checkpoint_interceptor(plugins: Sequence[object], has_activity: bool) -> worker.Interceptor:
    """Under Temporal's LangGraph plugin, LangGraph is patched now. Elsewhere a saver does that."""
    is_patched = False
    if any(map(is_temporals_plugin, plugins)):
        speed_up_cache_keys()
        try:
            prepare_langgraph()
            is_patched = True
        except ConfigurationError as error:
            logger.warning("Offload and history work, but WorkflowSaver will not. %s", error)
    return CheckpointInterceptor(has_activity=has_activity, has_stable_ids=is_patched)


def _passing_through(runner: worker.WorkflowRunner) -> worker.WorkflowRunner:
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    # A second import of asyncpg, by a workflow's own module, would crash the process.
    modules = ("stepstore", "asyncpg", "langgraph", "langchain_core", "langsmith")
    return dataclasses.replace(
        runner, restrictions=runner.restrictions.with_passthrough_modules(*modules)
    )


def _register_local_activity(
    config: worker.WorkerConfig, plugins: Sequence[object], function: Callable[..., Any]
) -> bool:
    """Add an activity without making a workflow-only worker poll for other workers' activities."""
    polls = (getattr(p, "activities", None) for p in plugins)
    if not (config.get("activities") or any(polls)):
        predictable = (SimplePlugin.configure_worker, StepstorePlugin.configure_worker, None)
        if any(getattr(type(p), "configure_worker", None) not in predictable for p in plugins):
            return False
        config["no_remote_activities"] = True
    config["activities"] = [*config.get("activities", []), function]
    return True
