"""`Stepstore`: the class that users call. `wiring.py` builds the parts behind it."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from sqlalchemy.ext.asyncio import AsyncEngine
from temporalio.client import Client
from temporalio.converter import DataConverter, StorageDriver

from stepstore import migrations
from stepstore._util import settings
from stepstore._util.concurrency import Progress, silent
from stepstore._util.times import parse_duration
from stepstore.checkpoints import time_travel
from stepstore.database import Database
from stepstore.doctor import Check, Doctor
from stepstore.errors import ConfigurationError
from stepstore.graphs.takeover import own_workflows
from stepstore.history.records import Step
from stepstore.history_sink.reconciler import ReconcileReport
from stepstore.imports.backfill import Backfill, BackfillReport
from stepstore.plugin import StepstorePlugin, has_plugin
from stepstore.retention import holds, namespaces
from stepstore.retention.copies import CopyRenewer
from stepstore.retention.erase import ErasePlan, Erasure
from stepstore.retention.gc import GarbageCollector, GcPlan
from stepstore.retention.lift_codec import lift_codec
from stepstore.retention.namespaces import NamespaceInfo
from stepstore.retention.prune import PrunePlan, PrunePolicy, prune
from stepstore.retention.rekey import RekeyReport, rekey
from stepstore.retention.selection import selected, to_erase
from stepstore.retention.verify import VerifyReport, verify
from stepstore.sessions import hold_repository, namespace_repository
from stepstore.sessions.labels import selector
from stepstore.sessions.records import Hold
from stepstore.sessions.registry import set_labels
from stepstore.usage import repricing
from stepstore.wiring import Parts

if TYPE_CHECKING:
    from langgraph.checkpoint.serde.base import SerializerProtocol
    from langgraph.store.base import IndexConfig, TTLConfig

    from stepstore.checkpoints.saver import Checkpointer
    from stepstore.graphs.client.remote import RemoteGraph
    from stepstore.graphs.plugin import GraphsPlugin
    from stepstore.imports.report import ImportReport
    from stepstore.memories.store import Memories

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
        self._parts = Parts(
            database_url,
            s3_url=s3_url,
            schema=schema,
            threshold=threshold,
            data_converter=data_converter,
            plain_delta=plain_delta,
            redact=redact,
            record_activities=record_activities,
            labels=labels,
            s3_threshold=s3_threshold,
            max_payload_size=max_payload_size,
            cache_size=cache_size,
            pool_size=pool_size,
            temporal_rate=temporal_rate,
            watch_clients=watch_clients,
        )
        self.history = self._parts.history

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
        await self._parts.open()

    async def close(self) -> None:
        """Reconcile the runs that this process's workers have touched, and close the connections."""
        await self._parts.close()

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
        parts = self._parts
        try:
            before = await migrations.current_revision(parts.database)
            if before == own_workflows.REVISION and not force:
                converter = client.data_converter if client else None
                await own_workflows.refuse_if_any(
                    parts.database,
                    parts.clients.finder(client),
                    lambda name: (
                        converter
                        if converter and converter.payload_codec
                        else parts.converters.of(name)
                    ),
                )
            if check_only:
                return before
            before = await migrations.migrate(parts.database)
            if before in migrations.REVISIONS[:-1]:
                await repricing.fill_in(parts.database)
            return before
        finally:
            if not parts.loop:
                await parts.database.close()

    @property
    def namespace(self) -> str:
        """In an activity, its own. Elsewhere the plugin's first client's, or TEMPORAL_NAMESPACE."""
        return self._parts.namespace

    @property
    def data_converter(self) -> DataConverter:
        """The converter of the store's namespace, with its codec and with stepstore's driver."""
        return self._parts.converter_of(self.namespace)

    @property
    def has_codec(self) -> bool:
        """Whether it has a payload codec, in any namespace."""
        return self._parts.converters.any_codec()

    @property
    def hides_content(self) -> bool:
        """Whether a codec, `redact` or `plain_delta=False` keeps exact values from SQL's readers."""
        return self.has_codec or self._parts.policy.restricts_copies

    async def namespace_hides_content(self, namespace: str | None = None) -> bool:
        """The same for any process that has written to a namespace, whatever this one's settings."""
        known = await namespace_repository.get_namespace(
            self._parts.database, self._parts.namespace_or_default(namespace)
        )
        return bool(known and (known.has_codec or known.restricts_copy))

    def plugin(self) -> StepstorePlugin:
        """Offload and step history. Give it to the Client; its workers inherit it."""
        return self._parts.plugin()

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

        registered = register(graphs, activity_per, activity_options or {}, allowed_types)
        return GraphsPlugin(registered, self._parts.graph_storage(), self.plugin().configure_worker)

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

        if not has_plugin(client):
            raise ConfigurationError(
                "store.remote needs a client with stepstore's plugin: "
                "Client.connect(..., plugins=[store.plugin()])."
            )
        runs = self._parts.remote_runs(client, task_queue, parse_duration(keep_chunks))
        return RemoteGraph(name, runs, self._parts.streams, allowed_types)

    def driver(self) -> StorageDriver:
        """The bare driver, for a hand-built DataConverter. It records no steps."""
        return self._parts.new_driver(lambda: self.namespace)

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
        return self._parts.checkpointer(
            namespace=namespace, graph=graph, allowed_types=allowed_types
        )

    def memories(
        self,
        *,
        namespace: str | None = None,
        index: "IndexConfig | None" = None,
        ttl: "TTLConfig | None" = None,
    ) -> "Memories":
        """A LangGraph Store, for what a graph remembers across threads.

        Args:
            index: How to embed items, for a search by meaning: `embed`, `dims` and `fields`.
            ttl: When items expire: `default_ttl` in minutes, and `refresh_on_read`.
        """
        return self._parts.memories(namespace, index, ttl)

    async def state_at(self, step: Step, *, unreduced: bool = False) -> dict[str, Any] | None:
        """The state once a `step`'s superstep had ended, as plain data. None without checkpoints.

        It raises where a DeltaChannel has no snapshot, since only the graph has its reducer. With
        `unreduced`, such a channel is a dict of its last `snapshot` and the `updates` since.
        """
        parts = self._parts
        return await time_travel.state_after(
            parts.database, parts.thread_reader, step, unreduced=unreduced
        )

    async def input_at(self, step: Step) -> Any:
        """What a `step` was given, also if it was no activity. DeltaChannels may be unreduced."""
        if step.kind == "activity":
            return await self.history.input(step)
        return await time_travel.given_to(self._parts.thread_reader, step)

    async def config_at(self, step: Step) -> dict[str, Any]:
        """The LangGraph config of the state after a `step`, for `aget_state` and `aupdate_state`."""
        return await time_travel.config_after(self._parts.database, step)

    async def import_checkpoints(
        self,
        source_url: str,
        *,
        source_schema: str = "public",
        serde: "SerializerProtocol | None" = None,
        namespace: str | None = None,
        progress: Progress = silent,
    ) -> "ImportReport":
        """Copy the threads of an AsyncPostgresSaver and the items of an AsyncPostgresStore.

        Args:
            source_url: Their Postgres URL. That database is only read.
            source_schema: The schema of their tables.
            serde: The serializer that the saver was given, such as an EncryptedSerializer.
        """
        from stepstore.imports.postgres_saver import Importer
        from stepstore.imports.postgres_store import ItemImporter

        parts = self._parts
        name = parts.namespace_or_default(namespace)
        source = Database(source_url, source_schema, pool_size=1)
        try:
            return await Importer(
                parts.database,
                parts.thread_reader,
                parts.thread_writer,
                source,
                name,
                parts.max_payload_size,
                serde,
                parts.converters.codec(name) is not None,
                ItemImporter(parts.database, parts.item_sealer, parts.item_writer, source, name),
            ).run(progress)
        finally:
            await source.close()

    async def backfill(
        self, *, namespace: str | None = None, progress: Progress = silent
    ) -> BackfillReport:
        """Index the sessions that an earlier release stored, and list what they lack."""
        parts = self._parts
        name = parts.namespace_or_default(namespace)
        await parts.namespaces.refuse_foreign_codec(name)
        return await Backfill(
            parts.database,
            parts.scopes,
            parts.reader,
            parts.writer,
            parts.thread_reader,
            self.history,
            parts.recorder,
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
            self._parts.database,
            self._parts.namespace_or_default(namespace),
            str(session_id),
            given,
        )

    async def reconcile(
        self, client: Client | None = None, *, everything: bool = False, progress: Progress = silent
    ) -> ReconcileReport:
        """Bring every run of the client's namespace up to date with Temporal's history.

        Args:
            everything: Also look again at runs that had no steps last time.
        """
        parts = self._parts
        name = client.namespace if client else self.namespace
        if client:
            parts.converters.register(name, client.data_converter)
        namespace = await parts.clients.finder(client)(name)
        await parts.namespaces.refuse_foreign_codec(name)
        reconciler = parts.new_reconciler(namespace)
        report = await reconciler.reconcile_all(everything=everything, progress=progress)
        await parts.sweep_queues(namespace, everything=True)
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
        parts = self._parts
        find = parts.clients.finder(client)
        survey = parts.survey(client, progress)
        collector = GarbageCollector(
            parts.database, survey, find, parts.new_rewriter(), parts.bodies, progress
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
        parts = self._parts
        if all_namespaces and namespace is not None:
            raise ConfigurationError("Name one namespace or ask for all of them, not both.")
        if not all_namespaces:
            namespace = parts.namespace_or_default(namespace)
        age = parse_duration(older_than)
        policy = PrunePolicy(
            age, namespace, graph, keep_checkpoints, content_only, include_waiting, selector(labels)
        )
        return await prune(parts.database, parts.reader.with_empty_cache(), policy, apply, progress)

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
        parts = self._parts
        namespace = parts.namespace_or_default(
            client.namespace if client and namespace is None else namespace
        )
        settings.require_list(also, "also")
        selection = await to_erase(parts.database, namespace, [session_id, *also], labels)
        find, plan = parts.clients.finder(client), ErasePlan(apply, namespace)
        survey = parts.survey(client, progress)
        erasure = Erasure(
            parts.database,
            survey,
            find,
            parts.new_rewriter,
            parts.bodies,
            progress,
            plan,
            selection,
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
        parts = self._parts
        namespace = parts.namespace_or_default(namespace)
        names = await selected(parts.database, namespace, [session_id], labels)
        for name in names:
            await holds.place(parts.database, namespace, name, reason)
        return names

    async def release(
        self,
        session_id: object = None,
        *,
        labels: Mapping[str, Any] | None = None,
        namespace: str | None = None,
    ) -> list[str]:
        """End the hold on a `session_id`, or on those with some `labels`. Returns their ids."""
        parts = self._parts
        namespace = parts.namespace_or_default(namespace)
        names = await selected(parts.database, namespace, [session_id], labels)
        if labels:
            held = {each.session_id for each in await self.holds() if each.namespace == namespace}
            names = [name for name in names if name in held] or names
        for name in names:
            await holds.release(parts.database, namespace, name)
        return names

    async def holds(self) -> list[Hold]:
        """Every hold, the oldest first."""
        return await hold_repository.holds(self._parts.database)

    async def verify(
        self, client: Client | None = None, *, deep: bool = False, progress: Progress = silent
    ) -> VerifyReport:
        """Check that every claim, step and checkpoint resolves; with `deep`, read every body."""
        parts = self._parts
        survey = parts.survey(client, progress)
        reader = parts.reader.with_empty_cache()
        return await verify(
            parts.database,
            survey,
            reader,
            parts.bodies,
            parts.item_sealer,
            parts.converters,
            deep,
            progress,
        )

    async def rekey(self, *, progress: Progress = silent) -> RekeyReport:
        """Encode every key and body with the codec's current key, and clear plain copies."""
        parts = self._parts
        copies = CopyRenewer(
            parts.database, self.history, parts.scopes, parts.writer, parts.converters, parts.policy
        )
        return await rekey(
            parts.database,
            parts.namespaces,
            parts.converters,
            parts.policy,
            copies,
            parts.new_rewriter(),
            parts.bodies,
            parts.item_sealer,
            self.namespace,
            parts.label_keys.named,
            progress,
        )

    async def update_prices(self, *, currency: str | None = None) -> int:
        """Give a list price to each call that has none. Returns how many got one.

        Args:
            currency: First state that of `model_prices`. List prices are shown only beside USD.
        """
        if currency is not None:
            await repricing.set_currency(self._parts.database, currency)
        return await repricing.fill_in(self._parts.database)

    async def namespaces(self) -> list[NamespaceInfo]:
        """What the store knows of each namespace."""
        return await namespaces.list_all(self._parts.database)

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
        parts = self._parts
        change = namespaces.NamespaceChange(codec, decode, redact, export, unused, used)
        name = parts.namespace_or_default(namespace)
        lift = partial(
            lift_codec,
            parts.database,
            parts.converters,
            parts.scopes,
            parts.new_rewriter(),
            parts.bodies,
            parts.item_sealer,
            progress,
        )
        try:
            return await namespaces.update(parts.database, parts.converters, lift, name, change)
        finally:
            parts.namespaces.forget(name)

    async def doctor(self, *, max_lag: str | timedelta = "10min") -> list[Check]:
        """Check Postgres, S3, Temporal, the codec and more. The store need not be open.

        Args:
            max_lag: The most reconcile lag that passes.
        """
        parts = self._parts
        lag = parse_duration(max_lag)
        return await Doctor(
            parts.database,
            parts.s3,
            parts.bodies,
            parts.scopes,
            parts.converters,
            parts.policy,
            parts.clients.finder(None),
            self.namespace,
            lag,
        ).examine()
