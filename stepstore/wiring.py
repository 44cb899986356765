"""Builds the parts of a store, and connects them. `Stepstore` is the public face of these."""

import asyncio
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from sqlalchemy.ext.asyncio import AsyncEngine
from temporalio import activity
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.runtime import Runtime

from stepstore import migrations
from stepstore._util import settings, temporal
from stepstore._util.concurrency import Progress
from stepstore._util.metrics import Metrics
from stepstore.checkpoints.activity import CheckpointActivity
from stepstore.checkpoints.call_records import CallRecords
from stepstore.checkpoints.outside import refuse_in_workflow
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.clients import Clients
from stepstore.database import Database
from stepstore.graphs.client.watcher import RunWatcher
from stepstore.graphs.queue import RunQueue
from stepstore.history.reads import History
from stepstore.history_sink.attempt import RunningAttempt
from stepstore.history_sink.content import ActivityContent
from stepstore.history_sink.copy_policy import CopyPolicy
from stepstore.history_sink.delivery import Delivery
from stepstore.history_sink.rebuild import Rebuilder
from stepstore.history_sink.reconciler import Reconciler
from stepstore.history_sink.reconciler_loop import ReconcilerLoop
from stepstore.history_sink.recorder import Recorder
from stepstore.memories.sealing import Sealer
from stepstore.memories.writer import ItemWriter
from stepstore.plugin import ClientInterceptor, StepstorePlugin, with_storage
from stepstore.retention.survey import Survey
from stepstore.sessions.hints import SessionHints
from stepstore.sessions.labels import LabelKeys
from stepstore.sessions.namespaces import Namespaces
from stepstore.sessions.records import RunRef
from stepstore.sessions.registry import SessionRegistry
from stepstore.storage_driver.bases import BaseFinder
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.cache import BlobCache
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.driver import Driver
from stepstore.storage_driver.read_ahead import ReadAhead
from stepstore.storage_driver.reader import BlobReader
from stepstore.storage_driver.rewriter import Rewriter
from stepstore.storage_driver.s3 import S3Bodies
from stepstore.storage_driver.scopes import Scopes
from stepstore.storage_driver.writer import BlobWriter
from stepstore.streams.reader import StreamReader
from stepstore.usage.ledger import Ledger

if TYPE_CHECKING:
    from langgraph.store.base import IndexConfig, TTLConfig

    from stepstore.checkpoints.saver import Checkpointer
    from stepstore.graphs.client.runs import RemoteRuns
    from stepstore.graphs.runner.storage import GraphStorage
    from stepstore.memories.store import Memories


class Parts:
    """The arguments are those of `Stepstore`, which explains and checks them.

    Parts that need LangGraph are imported when they are asked for, since offload does without it.
    """

    def __init__(
        self,
        database_url: str | AsyncEngine,
        *,
        s3_url: str | None,
        schema: str,
        threshold: int,
        data_converter: DataConverter | None,
        plain_delta: bool | None,
        redact: Callable[[Any], Any] | None,
        record_activities: bool,
        labels: Iterable[str] | None,
        s3_threshold: int,
        max_payload_size: int,
        cache_size: int,
        pool_size: int,
        temporal_rate: float,
        watch_clients: bool,
    ) -> None:
        self._data_converter = data_converter
        self._threshold = threshold
        self.max_payload_size = max_payload_size
        self._record_activities = record_activities
        self.loop: asyncio.AbstractEventLoop | None = None
        self._reconcilers: dict[str, ReconcilerLoop] = {}

        # From the bottom up. Each part is given the parts that it calls, and no others.
        database = self.database = Database(database_url, schema, pool_size)
        metrics = self.metrics = Metrics()
        converters = self.converters = Converters(data_converter)
        rules = Namespaces(database, converters, redact is not None or plain_delta is False)
        self.namespaces, self.clients = rules, Clients(database, rules, temporal_rate)
        self.hints = SessionHints(database)

        self.s3 = S3Bodies(s3_url)
        bodies = self.bodies = Bodies(database, self.s3, converters, s3_threshold)
        scopes = self.scopes = Scopes(database, converters, rules)
        cache = database.cached(BlobCache(cache_size))
        reader = self.reader = BlobReader(database, scopes, bodies, cache, metrics)
        bases = BaseFinder(database, reader, cache, self.hints)
        writer = BlobWriter(database, scopes, bodies, bases, rules, metrics, max_payload_size)
        self.writer = writer
        ahead = ReadAhead(reader, cache, self.hints, cache_size)
        self.new_driver = partial(Driver, database, ahead, writer, bodies, converters, metrics)

        registry = SessionRegistry(database, scopes, self.hints, self._watch, record_activities)
        self.sessions = registry
        policy = self.policy = CopyPolicy(rules, converters, plain_delta, redact)
        self.label_keys = LabelKeys(labels)
        recorder = self.recorder = Recorder(database, policy, self.label_keys)
        self.new_content = partial(ActivityContent, writer, converters, recorder, threshold)
        self.ledger = Ledger(database, watch_clients)
        self.history = History(database, reader, converters, self.namespace_or_default)

        self.thread_reader = ThreadReader(database, reader)
        self.thread_writer = ThreadWriter(
            database, registry, writer, self.thread_reader, recorder, policy, self.ledger
        )
        self.streams = StreamReader(database, reader)
        self.queue = RunQueue(database, registry, scopes, reader, writer, converters, recorder)
        self.watcher = RunWatcher(database, self.queue)
        self.calls = CallRecords(database, reader, writer)
        self.item_sealer = Sealer(converters, policy.keeps_copies)
        self.item_writer = ItemWriter(database, rules, registry, recorder)

    async def open(self) -> None:
        self.database.check_loop()
        if self.loop:
            return
        try:
            await migrations.require_current(self.database)
            if self.s3.root:
                await self.s3.check_bucket()
        except BaseException:
            await self.close()
            raise
        self.loop = asyncio.get_running_loop()

    async def close(self) -> None:
        self.database.check_loop(closing=True)
        try:
            await self.clients.introduced()
            await self.ledger.close()
            for reconciler in self._reconcilers.values():
                await reconciler.drain(stop=True)
        finally:
            self.loop = None
            self.clients.close()
            await self.s3.close()
            await self.database.close()

    @property
    def namespace(self) -> str:
        if activity.in_activity():
            return activity.info().namespace
        return self.clients.default_namespace

    def plugin(self) -> StepstorePlugin:
        checkpoints = CheckpointActivity(
            self.database, self.sessions, self.thread_reader, self.thread_writer
        )
        return StepstorePlugin(
            self.open,
            self.database.check_loop,
            self._add_client,
            self.new_driver,
            self.converters,
            checkpoints,
            self._threshold,
            self._data_converter,
        )

    def checkpointer(
        self,
        *,
        namespace: str | None = None,
        graph: str | None = None,
        allowed_types: Iterable[type | tuple[str, str]] = (),
    ) -> "Checkpointer":
        refuse_in_workflow()
        from stepstore.checkpoints.saver import Checkpointer

        settings.named_namespace(namespace)
        return Checkpointer(
            self.database,
            self.sessions,
            self.thread_reader,
            self.thread_writer,
            self.calls,
            self.ledger,
            lambda: namespace or self.namespace,
            lambda: self.loop,
            graph,
            allowed_types,
        )

    def memories(
        self, namespace: str | None, index: "IndexConfig | None", ttl: "TTLConfig | None"
    ) -> "Memories":
        from stepstore.memories.store import Memories

        settings.named_namespace(namespace)
        return Memories(
            self.database,
            self.item_sealer,
            self.item_writer,
            lambda: namespace or self.namespace,
            lambda: self.loop,
            self.max_payload_size,
            index,
            ttl,
        )

    def graph_storage(self) -> "GraphStorage":
        from stepstore.graphs.runner.storage import GraphStorage

        return GraphStorage(
            self.database,
            self.sessions,
            self.bodies,
            self.reader,
            self.writer,
            self.thread_reader,
            self.thread_writer,
            self.streams,
            self.converters,
            self.policy,
            self.label_keys,
            self.queue,
            self.checkpointer,
        )

    def remote_runs(self, client: Client, task_queue: str, keep_chunks: timedelta) -> "RemoteRuns":
        from stepstore.graphs.client.runs import RemoteRuns

        return RemoteRuns(
            self.database,
            self.queue,
            self.watcher,
            self.reader,
            self.converters,
            client,
            task_queue,
            keep_chunks,
        )

    def survey(self, client: Client | None, progress: Progress) -> Survey:
        return Survey(self.database, self.converters, self.clients.finder(client), progress)

    def namespace_or_default(self, namespace: str | None) -> str:
        return settings.named_namespace(namespace) or self.namespace

    def converter_of(self, namespace: str) -> DataConverter:
        driver = self.new_driver(lambda: namespace)
        return with_storage(self.converters.of(namespace), driver, self._threshold)

    def new_rewriter(self) -> Rewriter:
        reader = self.reader.with_empty_cache()
        return Rewriter(self.database, self.scopes, self.bodies, reader, self.namespaces)

    def new_reconciler(self, namespace: temporal.Namespace) -> Reconciler:
        converter = partial(self.converter_of, namespace.name)
        rebuilder = Rebuilder(
            self.sessions,
            self.new_content,
            self.policy,
            self.reader,
            self.label_keys,
            namespace.name,
            converter,
        )
        return Reconciler(
            self.database, self.sessions, rebuilder, namespace, self._record_activities
        )

    async def sweep_queues(self, namespace: temporal.Namespace, everything: bool = False) -> None:
        converter = self.converter_of(namespace.name)
        client = Client(namespace.client, namespace=namespace.name, data_converter=converter)
        await self.queue.sweep(client, everything=everything)

    def _add_client(self, namespace: temporal.Namespace) -> ClientInterceptor:
        """All the clients and workers of a namespace share one reconciler."""
        database, name = self.database, namespace.name
        self.clients.add(namespace)
        self.metrics.send_to((namespace.client.config.runtime or Runtime.default()).metric_meter)
        if name not in self._reconcilers:
            reconciler = self.new_reconciler(namespace)
            sweep = partial(self.sweep_queues, namespace)
            loop = ReconcilerLoop(database, reconciler, sweep, name, self.metrics)
            self._reconcilers[name] = loop
        return ClientInterceptor(
            partial(
                RunningAttempt,
                database,
                self.sessions,
                self.new_content,
                self.metrics,
                self.calls,
                self.ledger,
            ),
            Delivery(database, self.writer, self.converters, namespace, self._threshold),
            self._reconcilers[name],
            self.hints,
            self.converters,
            self.label_keys,
            record_activities=self._record_activities,
            max_payload_size=self.max_payload_size,
        )

    def _watch(self, namespace: str, run: RunRef) -> None:
        if reconciler := self._reconcilers.get(namespace):
            reconciler.watch(run)
