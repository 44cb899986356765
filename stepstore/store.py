"""`Stepstore`: owns the connections and hands out everything else."""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from sqlalchemy.ext.asyncio import AsyncEngine
from temporalio import activity
from temporalio.client import Client
from temporalio.converter import DataConverter, StorageDriver
from temporalio.runtime import Runtime

from stepstore import migrations
from stepstore._util import settings, temporal
from stepstore._util.concurrency import Progress, silent
from stepstore._util.metrics import Metrics
from stepstore._util.times import parse_duration
from stepstore.checkpoints import time_travel
from stepstore.checkpoints.activity import CheckpointActivity
from stepstore.checkpoints.backfill import Backfill, BackfillReport
from stepstore.checkpoints.call_records import CallRecords
from stepstore.checkpoints.outside import refuse_in_workflow
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.clients import Clients
from stepstore.database import Database
from stepstore.doctor import Check, Doctor
from stepstore.errors import ConfigurationError
from stepstore.graph_runs.repository import descendants
from stepstore.graphs.client.watcher import RunWatcher
from stepstore.graphs.queue import RunQueue
from stepstore.graphs.takeover import own_workflows
from stepstore.history_sink.attempt import RunningAttempt
from stepstore.history_sink.content import ActivityContent
from stepstore.history_sink.copy_policy import CopyPolicy
from stepstore.history_sink.delivery import Delivery
from stepstore.history_sink.reads import History
from stepstore.history_sink.rebuild import Rebuilder
from stepstore.history_sink.reconciler import Reconciler, ReconcileReport
from stepstore.history_sink.reconciler_loop import ReconcilerLoop
from stepstore.history_sink.recorder import Recorder
from stepstore.history_sink.records import Step
from stepstore.plugin import ClientInterceptor, StepstorePlugin, has_plugin, with_storage
from stepstore.retention import holds, namespaces
from stepstore.retention.copies import Copies
from stepstore.retention.erase import ErasePlan, Erasure
from stepstore.retention.gc import Collector, GcPlan
from stepstore.retention.lift_codec import lift_codec
from stepstore.retention.namespaces import NamespaceInfo
from stepstore.retention.prune import Policy, PrunePlan, prune
from stepstore.retention.rekey import RekeyReport, rekey
from stepstore.retention.selection import selected, to_erase
from stepstore.retention.survey import Survey
from stepstore.retention.verify import VerifyReport, verify
from stepstore.sessions import repository as sessions
from stepstore.sessions.hints import SessionHints
from stepstore.sessions.labels import LabelKeys, selector
from stepstore.sessions.namespaces import Namespaces
from stepstore.sessions.records import Hold, RunRef
from stepstore.sessions.registry import SessionRegistry, set_labels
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
from stepstore.usage import repricing
from stepstore.usage.ledger import Ledger

if TYPE_CHECKING:
    from langgraph.checkpoint.serde.base import SerializerProtocol

    from stepstore.checkpoints.importer import ImportReport
    from stepstore.checkpoints.saver import Checkpointer
    from stepstore.graphs.client.remote import RemoteGraph
    from stepstore.graphs.plugin import GraphsPlugin

MIB = 1024 * 1024
# Postgres holds at most 1 GB in a value, and zstd's window must cover a payload and its bases.
_LARGEST_LIMIT = 900 * MIB


class Stepstore:
    """A store. Use it as `async with Stepstore(url) as store`.

    Args:
        database_url: A Postgres URL, or your own engine.
        s3_url: `s3://bucket/prefix`. Without it, all bytes go to Postgres.
        schema: The Postgres schema.
        threshold: Payloads of at least this many bytes leave Temporal's history.
        data_converter: Your converter and codec, for a process with no Temporal client.
        plain_delta: Whether SQL gets a readable copy of each delta and error. By default it does,
            unless there is a codec.
        redact: Takes a delta and returns the copy for SQL. The exact value is still stored.
        record_activities: Also record ordinary activities as steps.
        labels: Keys of a config or a context that become a session's labels, besides `user_id`
            and `tenant_id`. Under a codec or `redact`, only these do. With an empty list,
            none does.
        s3_threshold: Bodies above this many compressed bytes go to S3.
        max_payload_size: A larger payload is refused.
        cache_size: Bytes of memory for recent blobs.
        pool_size: The most Postgres connections.
        temporal_rate: The most calls a second that `gc`, `erase`, `verify` and `reconcile` make
            to Temporal, together.
        watch_clients: Whether to patch the model SDKs, so that every request is counted.

    Its methods share some arguments. `namespace` is by default `store.namespace`. `client` is a
    Temporal client; without one, the plugin's or a new one from the TEMPORAL_* variables is used.
    A job changes nothing unless `apply` is true, and calls `progress` with lines for a person.
    A method's `labels` select the sessions that have all of them.
    """

    def __init__(
        self,
        database_url: str | AsyncEngine,
        *,
        s3_url: str | None = None,
        schema: str = "stepstore",
        threshold: int = 4096,
        data_converter: DataConverter | None = None,
        plain_delta: bool | None = None,
        redact: Callable[[Any], Any] | None = None,
        record_activities: bool = False,
        labels: Iterable[str] | None = None,
        s3_threshold: int = 32 * 1024,
        max_payload_size: int = 128 * MIB,
        cache_size: int = 64 * MIB,
        pool_size: int = 10,
        temporal_rate: float = 15,
        watch_clients: bool = True,
    ) -> None:
        if min(threshold, s3_threshold, cache_size) < 0 or pool_size < 1:
            raise ConfigurationError("Sizes cannot be negative, and `pool_size` is at least 1.")
        if not 0 < temporal_rate < math.inf:
            raise ConfigurationError("`temporal_rate` is a number of calls a second, above 0.")
        if not 0 < max_payload_size <= _LARGEST_LIMIT:
            raise ConfigurationError(f"`max_payload_size` is from 1 to {_LARGEST_LIMIT:,} bytes.")
        if not isinstance(data_converter, DataConverter | None):
            raise ConfigurationError(
                f"`data_converter` is a {type(data_converter).__name__}, not a DataConverter. "
                "Wrap a codec as DataConverter(payload_codec=codec)."
            )
        self.schema = schema
        self._data_converter = data_converter
        self._threshold = threshold
        self._max_payload_size = max_payload_size
        self._record_activities = record_activities
        self._loop: asyncio.AbstractEventLoop | None = None
        self._reconcilers: dict[str, ReconcilerLoop] = {}

        # From the bottom up. Each part is given the parts that it calls, and no others.
        database = self._database = Database(database_url, schema, pool_size)
        metrics = self._metrics = Metrics()
        converters = self._converters = Converters(data_converter)
        rules = Namespaces(database, converters, redact is not None or plain_delta is False)
        self._namespaces, self._clients = rules, Clients(database, rules, temporal_rate)
        self._hints = SessionHints(database)

        self._s3 = S3Bodies(s3_url)
        bodies = self._bodies = Bodies(database, self._s3, converters, s3_threshold)
        scopes = self._scopes = Scopes(database, converters, rules)
        cache = database.cached(BlobCache(cache_size))
        reader = self._reader = BlobReader(database, scopes, bodies, cache, metrics)
        bases = BaseFinder(database, reader, cache, self._hints)
        writer = BlobWriter(database, scopes, bodies, bases, rules, metrics, max_payload_size)
        self._writer = writer
        ahead = ReadAhead(reader, cache, self._hints, cache_size)
        self._new_driver = partial(Driver, database, ahead, writer, bodies, converters, metrics)

        registry = SessionRegistry(database, scopes, self._hints, self._watch, record_activities)
        self._sessions = registry
        policy = self._policy = CopyPolicy(rules, converters, plain_delta, redact)
        self._label_keys = LabelKeys(labels)
        recorder = self._recorder = Recorder(database, policy, self._label_keys)
        self._new_content = partial(ActivityContent, writer, converters, recorder, threshold)
        self._ledger = Ledger(database, watch_clients)
        self.history = History(database, reader, converters, self._namespace_or_default)

        self._thread_reader = ThreadReader(database, reader)
        self._thread_writer = ThreadWriter(
            database, registry, writer, self._thread_reader, recorder, policy, self._ledger
        )
        self._streams = StreamReader(database, reader)
        self._queue = RunQueue(database, registry, scopes, reader, writer, converters, recorder)
        self._watcher = RunWatcher(database, self._queue)
        self._calls = CallRecords(database, reader, writer)

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """A store with the settings of the STEPSTORE_* variables, except for any `overrides`."""
        given = settings.from_environment() | overrides
        if "database_url" not in given:
            raise ConfigurationError(
                "No database is configured. Set STEPSTORE_DATABASE_URL; "
                "`stepstore local` starts one and prints its URL."
            )
        return cls(**given)

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self) -> None:
        """Check the database, its schema and the bucket."""
        self._database.check_loop()
        if self._loop:
            return
        try:
            await migrations.require_current(self._database)
            if self._s3.root:
                await self._s3.check_bucket()
        except BaseException:
            await self.close()
            raise
        self._loop = asyncio.get_running_loop()

    async def close(self) -> None:
        """Reconcile the runs that this process's workers have touched, and close the connections."""
        self._database.check_loop(closing=True)
        try:
            await self._clients.introduced()
            await self._ledger.close()
            for reconciler in self._reconcilers.values():
                await reconciler.drain(stop=True)
        finally:
            self._loop = None
            self._clients.close()
            await self._s3.close()
            await self._database.close()

    async def migrate(
        self, client: Client | None = None, *, force: bool = False, check_only: bool = False
    ) -> str | None:
        """Create or upgrade the schema, and return the revision that it was at.

        It refuses while a workflow of yours that called `stepstore.graph` under 0.2 is open.

        Args:
            client: To ask about such workflows. By default the TEMPORAL_* variables give one.
            force: Do not look for them.
            check_only: Only look for them, and change nothing.
        """
        try:
            before = await migrations.current_revision(self._database)
            if before == own_workflows.REVISION and not force:
                converter = client.data_converter if client else None
                await own_workflows.refuse_if_any(
                    self._database,
                    self._clients.finder(client),
                    lambda name: (
                        converter
                        if converter and converter.payload_codec
                        else self._converters.of(name)
                    ),
                )
            if check_only:
                return before
            before = await migrations.migrate(self._database)
            if before in migrations.REVISIONS[:-1]:
                await repricing.fill_in(self._database)
            return before
        finally:
            if not self._loop:
                await self._database.close()

    @property
    def namespace(self) -> str:
        """In an activity, its own. Elsewhere the plugin's first client's, or TEMPORAL_NAMESPACE."""
        if activity.in_activity():
            return activity.info().namespace
        return self._clients.default_namespace

    @property
    def data_converter(self) -> DataConverter:
        """The converter of the store's namespace, with its codec and with stepstore's driver."""
        return self._converter_of(self.namespace)

    @property
    def has_codec(self) -> bool:
        """Whether it has a payload codec, in any namespace."""
        return self._converters.any_codec()

    @property
    def hides_content(self) -> bool:
        """Whether a codec, `redact` or `plain_delta=False` keeps exact values from SQL's readers."""
        return self.has_codec or self._policy.restricts_copies

    async def namespace_hides_content(self, namespace: str | None = None) -> bool:
        """The same for any process that has written to a namespace, whatever this one's settings."""
        known = await sessions.get_namespace(self._database, self._namespace_or_default(namespace))
        return bool(known and (known.has_codec or known.restricts_copy))

    def plugin(self) -> StepstorePlugin:
        """Offload and step history. Give it to the Client; its workers inherit it."""
        checkpoints = CheckpointActivity(
            self._database, self._sessions, self._thread_reader, self._thread_writer
        )
        return StepstorePlugin(
            self.open,
            self._database.check_loop,
            self._add_client,
            self._new_driver,
            self._converters,
            checkpoints,
            self._threshold,
            self._data_converter,
        )

    def graphs(
        self,
        graphs: Mapping[str, Any],
        *,
        activity_per: Literal["node", "run"] = "node",
        activity_options: Mapping[str, Any] | None = None,
        allowed_types: Iterable[type | tuple[str, str]] = (),
    ) -> "GraphsPlugin":
        """A Worker plugin that runs some LangGraph graphs on Temporal.

        Args:
            graphs: Compiled graphs, builders, entrypoints and graph factories, by name.
            activity_per: Whether each node is an activity, or each whole run.
            activity_options: Temporal's activity options for all nodes, and under the name of a
                node, a dict of those for that one.
            allowed_types: Classes whose own constructor may be called on a stored value.
        """
        from stepstore.graphs.plugin import GraphsPlugin
        from stepstore.graphs.runner.catalog import register
        from stepstore.graphs.runner.storage import GraphStorage

        storage = GraphStorage(
            self._database,
            self._sessions,
            self._bodies,
            self._reader,
            self._writer,
            self._thread_reader,
            self._thread_writer,
            self._streams,
            self._converters,
            self._policy,
            self._label_keys,
            self._queue,
            self.checkpointer,
        )
        registered = register(graphs, activity_per, activity_options or {}, allowed_types)
        return GraphsPlugin(registered, storage, self.plugin().configure_worker)

    def remote(
        self,
        name: str,
        client: Client,
        *,
        task_queue: str,
        keep_chunks: str | timedelta = "24h",
        allowed_types: Iterable[type | tuple[str, str]] = (),
    ) -> "RemoteGraph":
        """A graph of a worker's `store.graphs`, to call from a backend.

        Args:
            name: The graph's name on the worker.
            task_queue: The worker's task queue.
            keep_chunks: How long after a run's end `join` can still read its stream.
            allowed_types: Classes whose own constructor may be called on a stored value.
        """
        from stepstore.graphs.client.remote import RemoteGraph
        from stepstore.graphs.client.runs import RemoteRuns

        if not has_plugin(client):
            raise ConfigurationError(
                "store.remote needs a client with stepstore's plugin: "
                "Client.connect(..., plugins=[store.plugin()])."
            )
        runs = RemoteRuns(
            self._database,
            self._queue,
            self._watcher,
            self._reader,
            self._converters,
            client,
            task_queue,
            parse_duration(keep_chunks),
        )
        return RemoteGraph(name, runs, self._streams, allowed_types)

    def driver(self) -> StorageDriver:
        """The bare driver, for a hand-built DataConverter. It records no steps."""
        return self._new_driver(lambda: self.namespace)

    def checkpointer(
        self,
        *,
        namespace: str | None = None,
        graph: str | None = None,
        allowed_types: Iterable[type | tuple[str, str]] = (),
    ) -> "Checkpointer":
        """A LangGraph checkpointer for use outside workflows.

        Args:
            graph: The name that its steps get in `steps.graph`.
            allowed_types: Classes whose own constructor may be called on a stored value.
        """
        refuse_in_workflow()
        from stepstore.checkpoints.saver import Checkpointer

        settings.named_namespace(namespace)
        return Checkpointer(
            self._database,
            self._sessions,
            self._thread_reader,
            self._thread_writer,
            self._calls,
            self._ledger,
            lambda: namespace or self.namespace,
            lambda: self._loop,
            graph,
            allowed_types,
        )

    async def state_at(self, step: Step) -> dict[str, Any] | None:
        """The state once a `step`'s superstep had ended, as plain data. None without checkpoints.

        It raises where a DeltaChannel has no snapshot, since only the graph has its reducer.
        """
        return await time_travel.state_after(self._database, self._thread_reader, step)

    async def config_at(self, step: Step) -> dict[str, Any]:
        """The LangGraph config of the state after a `step`, for `aget_state` and `aupdate_state`."""
        return await time_travel.config_after(self._database, step)

    async def import_checkpoints(
        self,
        source_url: str,
        *,
        source_schema: str = "public",
        serde: "SerializerProtocol | None" = None,
        namespace: str | None = None,
        progress: Progress = silent,
    ) -> "ImportReport":
        """Copy the threads of an AsyncPostgresSaver database, which is only read.

        Args:
            source_url: Its Postgres URL.
            source_schema: The schema of its tables.
            serde: The serializer that its saver was given, such as an EncryptedSerializer.
        """
        from stepstore.checkpoints.importer import Importer

        source = Database(source_url, source_schema, pool_size=1)
        try:
            return await Importer(
                self._database,
                self._thread_reader,
                self._thread_writer,
                source,
                self._namespace_or_default(namespace),
                self._max_payload_size,
                serde,
                self._converters.codec(self._namespace_or_default(namespace)) is not None,
            ).run(progress)
        finally:
            await source.close()

    async def backfill(
        self, *, namespace: str | None = None, progress: Progress = silent
    ) -> BackfillReport:
        """Index the sessions that an earlier release stored, and list what they lack."""
        name = self._namespace_or_default(namespace)
        await self._namespaces.refuse_foreign_codec(name)
        return await Backfill(
            self._database,
            self._scopes,
            self._writer,
            self._thread_reader,
            self.history,
            self._recorder,
        ).run(name, progress)

    async def label(
        self,
        session_id: object,
        labels: Mapping[str, Any] | None = None,
        *,
        namespace: str | None = None,
        **more: Any,
    ) -> None:
        """Set labels of a `session_id`, from a dict or as `more` keywords. None removes a label."""
        given = [labels or {}, more]
        await set_labels(
            self._database, self._namespace_or_default(namespace), str(session_id), given
        )

    async def reconcile(
        self, client: Client | None = None, *, everything: bool = False, progress: Progress = silent
    ) -> ReconcileReport:
        """Bring every run of the client's namespace up to date with Temporal's history.

        Args:
            everything: Also look again at runs that had no steps last time.
        """
        name = client.namespace if client else self.namespace
        if client:
            self._converters.register(name, client.data_converter)
        namespace = await self._clients.finder(client)(name)
        await self._namespaces.refuse_foreign_codec(name)
        reconciler = self._new_reconciler(namespace)
        report = await reconciler.reconcile_all(everything=everything, progress=progress)
        await self._sweep_queues(namespace, everything=True)
        return report

    async def gc(
        self,
        client: Client | None = None,
        *,
        grace: str | timedelta = "24h",
        apply: bool = False,
        adopt: bool = False,
        progress: Progress = silent,
    ) -> GcPlan:
        """Delete the blobs that nothing needs.

        Args:
            grace: How long a blob must have been unneeded.
            adopt: Accept this Temporal cluster as the store's only one.
        """
        find = self._clients.finder(client)
        survey = Survey(self._database, self._converters, find, progress)
        collector = Collector(
            self._database, survey, find, self._new_rewriter(), self._bodies, progress
        )
        return await collector.collect(parse_duration(grace), apply, adopt)

    async def prune(
        self,
        *,
        older_than: str | timedelta,
        namespace: str | None = None,
        all_namespaces: bool = False,
        graph: str | None = None,
        labels: Mapping[str, Any] | None = None,
        keep_checkpoints: int | None = None,
        content_only: bool = False,
        include_waiting: bool = False,
        apply: bool = False,
        progress: Progress = silent,
    ) -> PrunePlan:
        """Expire the idle sessions of one namespace, by default the store's own.

        Args:
            older_than: How long a session must have been idle.
            all_namespaces: Cover every namespace of the store.
            graph: Only sessions that used just this graph.
            keep_checkpoints: Keep the session, and only this many of its last checkpoints.
            content_only: Drop content, and keep timings and counts.
            include_waiting: Also prune sessions that wait for approval.
        """
        if all_namespaces and namespace is not None:
            raise ConfigurationError("Name one namespace or ask for all of them, not both.")
        if not all_namespaces:
            namespace = self._namespace_or_default(namespace)
        age = parse_duration(older_than)
        policy = Policy(
            age, namespace, graph, keep_checkpoints, content_only, include_waiting, selector(labels)
        )
        return await prune(self._database, self._reader.with_empty_cache(), policy, apply, progress)

    async def erase(
        self,
        session_id: object = None,
        client: Client | None = None,
        *,
        also: Collection[object] = (),
        labels: Mapping[str, Any] | None = None,
        namespace: str | None = None,
        delete_workflows: bool = False,
        apply: bool = False,
        progress: Progress = silent,
    ) -> ErasePlan:
        """Remove a session entirely, or all those with some `labels`.

        Args:
            session_id: The session.
            also: Sessions that shared a workflow with it, and go too.
            delete_workflows: First delete its closed workflows from Temporal.
        """
        namespace = self._namespace_or_default(
            client.namespace if client and namespace is None else namespace
        )
        settings.require_list(also, "also")
        names, obstacles = await to_erase(self._database, namespace, [session_id, *also], labels)
        names += await descendants(self._database, namespace, names)
        find, plan = self._clients.finder(client), ErasePlan(apply, namespace, obstacles=obstacles)
        survey = Survey(self._database, self._converters, find, progress)
        erasure = Erasure(
            self._database, survey, find, self._new_rewriter, self._bodies, progress, plan, names
        )
        return await erasure.run(delete_workflows)

    async def hold(
        self,
        session_id: object = None,
        *,
        labels: Mapping[str, Any] | None = None,
        reason: str | None = None,
        namespace: str | None = None,
    ) -> list[str]:
        """Protect a `session_id`, or those that now have some `labels`, from prune and erase.

        Returns their ids. `holds` shows the `reason`.
        """
        namespace = self._namespace_or_default(namespace)
        names = await selected(self._database, namespace, [session_id], labels)
        for name in names:
            await holds.place(self._database, namespace, name, reason)
        return names

    async def release(
        self,
        session_id: object = None,
        *,
        labels: Mapping[str, Any] | None = None,
        namespace: str | None = None,
    ) -> list[str]:
        """End the hold on a `session_id`, or on those with some `labels`. Returns their ids."""
        namespace = self._namespace_or_default(namespace)
        names = await selected(self._database, namespace, [session_id], labels)
        if labels:
            held = {each.session_id for each in await self.holds() if each.namespace == namespace}
            names = [name for name in names if name in held] or names
        for name in names:
            await holds.release(self._database, namespace, name)
        return names

    async def holds(self) -> list[Hold]:
        """Every hold, the oldest first."""
        return await sessions.holds(self._database)

    async def verify(
        self, client: Client | None = None, *, deep: bool = False, progress: Progress = silent
    ) -> VerifyReport:
        """Check that every claim, step and checkpoint resolves; with `deep`, read every body."""
        survey = Survey(self._database, self._converters, self._clients.finder(client), progress)
        reader = self._reader.with_empty_cache()
        return await verify(
            self._database, survey, reader, self._bodies, self._converters, deep, progress
        )

    async def rekey(self, *, progress: Progress = silent) -> RekeyReport:
        """Encode every key and body with the codec's current key, and clear plain copies."""
        copies = Copies(
            self._database, self.history, self._scopes, self._writer, self._converters, self._policy
        )
        return await rekey(
            self._database,
            self._namespaces,
            self._converters,
            self._policy,
            copies,
            self._new_rewriter(),
            self._bodies,
            self.namespace,
            self._label_keys.named,
            progress,
        )

    async def update_prices(self, *, currency: str | None = None) -> int:
        """Give a list price to each call that has none. Returns how many got one.

        Args:
            currency: First state that of `model_prices`. List prices are shown only beside USD.
        """
        if currency is not None:
            await repricing.set_currency(self._database, currency)
        return await repricing.fill_in(self._database)

    async def namespaces(self) -> list[NamespaceInfo]:
        """What the store knows of each namespace."""
        return await namespaces.list_all(self._database)

    async def update_namespace(
        self,
        namespace: str | None = None,
        *,
        codec: bool | None = None,
        decode: bool = False,
        redact: bool | None = None,
        export: bool | None = None,
        unused: Collection[str] = (),
        used: Collection[str] = (),
        progress: Progress = silent,
    ) -> NamespaceInfo:
        """Set or lift a namespace's rules. None leaves a rule as it is.

        Args:
            codec: Whether a process needs a codec to write.
            decode: With `codec=False`, store what is encoded again without the codec.
            redact: Whether copies for SQL need `redact`.
            export: Whether a History Export needs the blobs.
            unused: Of "schedules", "activities" and "nexus-operations", those that you do not use.
            used: Takes such a statement back.
        """
        change = namespaces.Change(codec, decode, redact, export, unused, used)
        name = self._namespace_or_default(namespace)
        lift = partial(
            lift_codec,
            self._database,
            self._converters,
            self._scopes,
            self._new_rewriter(),
            self._bodies,
            progress,
        )
        try:
            return await namespaces.update(self._database, self._converters, lift, name, change)
        finally:
            self._namespaces.forget(name)

    async def doctor(self, *, max_lag: str | timedelta = "10min") -> list[Check]:
        """Check Postgres, S3, Temporal, the codec and more. The store need not be open.

        Args:
            max_lag: The most reconcile lag that passes.
        """
        lag = parse_duration(max_lag)
        return await Doctor(
            self._database,
            self._s3,
            self._bodies,
            self._scopes,
            self._converters,
            self._policy,
            self._clients.finder(None),
            self.namespace,
            lag,
        ).examine()

    def _namespace_or_default(self, namespace: str | None) -> str:
        return settings.named_namespace(namespace) or self.namespace

    def _converter_of(self, namespace: str) -> DataConverter:
        driver = self._new_driver(lambda: namespace)
        return with_storage(self._converters.of(namespace), driver, self._threshold)

    def _new_rewriter(self) -> Rewriter:
        reader = self._reader.with_empty_cache()
        return Rewriter(self._database, self._scopes, self._bodies, reader, self._namespaces)

    def _new_reconciler(self, namespace: temporal.Namespace) -> Reconciler:
        converter = partial(self._converter_of, namespace.name)
        rebuilder = Rebuilder(
            self._sessions,
            self._new_content,
            self._policy,
            self.history,
            self._label_keys,
            namespace.name,
            converter,
        )
        return Reconciler(
            self._database, self._sessions, rebuilder, namespace, self._record_activities
        )

    async def _sweep_queues(self, namespace: temporal.Namespace, everything: bool = False) -> None:
        converter = self._converter_of(namespace.name)
        client = Client(namespace.client, namespace=namespace.name, data_converter=converter)
        await self._queue.sweep(client, everything=everything)

    def _add_client(self, namespace: temporal.Namespace) -> ClientInterceptor:
        """All the clients and workers of a namespace share one reconciler."""
        database, name = self._database, namespace.name
        self._clients.add(namespace)
        self._metrics.send_to((namespace.client.config.runtime or Runtime.default()).metric_meter)
        if name not in self._reconcilers:
            reconciler = self._new_reconciler(namespace)
            sweep = partial(self._sweep_queues, namespace)
            loop = ReconcilerLoop(database, reconciler, sweep, name, self._metrics)
            self._reconcilers[name] = loop
        return ClientInterceptor(
            partial(
                RunningAttempt,
                database,
                self._sessions,
                self._new_content,
                self._metrics,
                self._calls,
                self._ledger,
            ),
            Delivery(database, self._writer, self._converters, namespace, self._threshold),
            self._reconcilers[name],
            self._hints,
            self._converters,
            self._label_keys,
            record_activities=self._record_activities,
            max_payload_size=self._max_payload_size,
        )

    def _watch(self, namespace: str, run: RunRef) -> None:
        if reconciler := self._reconcilers.get(namespace):
            reconciler.watch(run)
