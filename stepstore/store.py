"""`Stepstore`: owns the connections and hands out everything else."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from sqlalchemy.ext.asyncio import AsyncEngine
from temporalio import activity
from temporalio.client import Client
from temporalio.converter import DataConverter, StorageDriver
from temporalio.envconfig import ClientConfig
from temporalio.service import ServiceClient

from stepstore import migrations, settings, temporal
from stepstore.checkpoints.outside import refuse_in_workflow
from stepstore.database import Database
from stepstore.doctor import Check, Doctor
from stepstore.errors import ConfigurationError
from stepstore.history_sink.background import Background
from stepstore.history_sink.reads import History
from stepstore.history_sink.reconciler import Reconciler, ReconcileReport
from stepstore.history_sink.records import Step
from stepstore.history_sink.sink import Sink
from stepstore.plugin import StepstorePlugin, introduce, with_storage
from stepstore.retention import holds, namespaces
from stepstore.retention.erase import ErasePlan, erase
from stepstore.retention.gc import GcPlan, collect
from stepstore.retention.holds import Hold
from stepstore.retention.job import Job
from stepstore.retention.namespaces import NamespaceInfo
from stepstore.retention.prune import Policy, PrunePlan, prune
from stepstore.retention.rekey import RekeyReport, rekey
from stepstore.retention.verify import VerifyReport, verify
from stepstore.storage_driver.blobs import Blobs
from stepstore.storage_driver.driver import Driver
from stepstore.storage_driver.objects import Objects
from stepstore.storage_driver.sealing import Converters
from stepstore.times import parse_duration
from stepstore.work import Progress, silent

if TYPE_CHECKING:
    from stepstore.checkpoints.importer import ImportReport
    from stepstore.checkpoints.saver import Checkpointer

MIB = 1024 * 1024
# Postgres holds at most 1 GB in a value, and zstd's window must cover a payload and its bases.
_LARGEST_LIMIT = 900 * MIB


class Stepstore:
    """Use it as `async with Stepstore(url) as store`. docs/configuration.md lists the settings."""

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
        s3_threshold: int = 32 * 1024,
        max_payload_size: int = 128 * MIB,
        cache_size: int = 64 * MIB,
        pool_size: int = 10,
    ) -> None:
        if min(threshold, s3_threshold, cache_size) < 0 or pool_size < 1:
            raise ConfigurationError("Sizes cannot be negative, and `pool_size` is at least 1.")
        if not 0 < max_payload_size <= _LARGEST_LIMIT:
            raise ConfigurationError(f"`max_payload_size` is from 1 to {_LARGEST_LIMIT:,} bytes.")
        if not isinstance(data_converter, DataConverter | None):
            raise ConfigurationError(
                f"`data_converter` is a {type(data_converter).__name__}, not a DataConverter. "
                "Wrap a codec as DataConverter(payload_codec=codec)."
            )
        self._data_converter = data_converter
        self._database = Database(database_url, schema, pool_size)
        self.schema = schema
        self._restricts_copy = redact is not None or plain_delta is False
        self._blobs = Blobs(
            self._database,
            Objects(s3_url),
            Converters(data_converter),
            s3_threshold=s3_threshold,
            max_payload_size=max_payload_size,
            cache_size=cache_size,
            restricts_copy=self._restricts_copy,
        )
        self._sink = Sink(
            self._blobs,
            threshold=threshold,
            plain_delta=plain_delta,
            redact=redact,
            record_activities=record_activities,
        )
        self.history = History(self._blobs, lambda: self.namespace)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._clients: dict[str, ServiceClient] = {}
        self._backgrounds: dict[str, Background] = {}
        self._introductions: set[asyncio.Task[None]] = set()
        self._configured_namespace: str | None = None

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """A store with the settings of the STEPSTORE_* variables."""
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
        if self._loop:
            return
        try:
            await migrations.require_current(self._database)
            if self._blobs.objects.root:
                await self._blobs.objects.check_bucket()
        except BaseException:
            await self.close()
            raise
        self._loop = asyncio.get_running_loop()

    async def close(self) -> None:
        try:
            await self._introduced()
            for background in self._backgrounds.values():
                await background.drain(stop=True)
        finally:
            self._loop = None
            for task in self._introductions:
                task.cancel()
            await self._blobs.objects.close()
            await self._database.close()

    async def migrate(self) -> str | None:
        """Create or upgrade the schema, and return the revision that it was at."""
        try:
            return await migrations.migrate(self._database)
        finally:
            if not self._loop:
                await self._database.close()

    @property
    def namespace(self) -> str:
        """In an activity, its own. Elsewhere the plugin's first client's, or TEMPORAL_NAMESPACE."""
        if activity.in_activity():
            return activity.info().namespace
        if not (self._clients or self._configured_namespace):
            config = ClientConfig.load_client_connect_config()
            self._configured_namespace = config.get("namespace") or "default"
        return next(iter(self._clients), None) or str(self._configured_namespace)

    @property
    def data_converter(self) -> DataConverter:
        """The converter of the store's namespace, with its codec and with stepstore's driver."""
        return self._converter_of(self.namespace)

    @property
    def has_codec(self) -> bool:
        """Whether it has a payload codec, in any namespace."""
        return self._blobs.converters.any_codec()

    @property
    def hides_content(self) -> bool:
        """Whether a codec, `redact` or `plain_delta=False` keeps exact values from SQL's readers."""
        return self.has_codec or self._restricts_copy

    async def namespace_hides_content(self, namespace: str | None = None) -> bool:
        """The same for any process that has written to a namespace, whatever this one's settings."""
        return await self._blobs.scopes.hides_content(namespace or self.namespace)

    def plugin(self) -> StepstorePlugin:
        """Offload and step history. Give it to the Client; its workers inherit it."""
        return StepstorePlugin(self._sink, self.open, self._adopt_client, self._data_converter)

    def driver(self) -> StorageDriver:
        """The bare driver, for a hand-built DataConverter. It records no steps."""
        return Driver(self._blobs, lambda: self.namespace)

    def checkpointer(
        self,
        *,
        namespace: str | None = None,
        graph: str | None = None,
        allowed_types: Iterable[type | tuple[str, str]] = (),
    ) -> "Checkpointer":
        """A LangGraph checkpointer for use outside workflows. `graph` names its rows in `steps`."""
        refuse_in_workflow()
        from stepstore.checkpoints.saver import Checkpointer

        return Checkpointer(
            self._sink,
            lambda: namespace or self.namespace,
            lambda: self._loop,
            graph,
            allowed_types,
        )

    async def state_at(self, step: Step) -> dict[str, Any] | None:
        """The state once a step's superstep had ended, as plain data. None without checkpoints."""
        from stepstore.checkpoints.time_travel import state_after

        return await state_after(self._sink, step)

    async def config_at(self, step: Step) -> dict[str, Any]:
        """The LangGraph config of that state, for `aget_state` and `aupdate_state`."""
        from stepstore.checkpoints.time_travel import config_after

        return await config_after(self._sink, step)

    async def import_checkpoints(
        self,
        source_url: str,
        *,
        source_schema: str = "public",
        namespace: str | None = None,
        progress: Progress = silent,
    ) -> "ImportReport":
        """Copy the threads of an AsyncPostgresSaver database, which is only read."""
        from stepstore.checkpoints.importer import import_threads

        source = Database(source_url, source_schema, pool_size=1)
        try:
            return await import_threads(self._sink, source, namespace or self.namespace, progress)
        finally:
            await source.close()

    async def reconcile(
        self, client: Client | None = None, *, everything: bool = False, progress: Progress = silent
    ) -> ReconcileReport:
        """Bring every run of the client's namespace up to date with Temporal's history."""
        name = client.namespace if client else self.namespace
        if client:
            self._blobs.converters.adopt(name, client.data_converter)
        namespace = await self._job(client, progress).temporal(name)
        reconciler = Reconciler(self._sink, namespace, lambda: self._converter_of(name))
        return await reconciler.reconcile_all(everything=everything, progress=progress)

    async def gc(
        self,
        client: Client | None = None,
        *,
        grace: str | timedelta = "24h",
        apply: bool = False,
        adopt: bool = False,
        progress: Progress = silent,
    ) -> GcPlan:
        """Delete the blobs that nothing needs. Without `apply`, only plan it."""
        return await collect(self._job(client, progress), parse_duration(grace), apply, adopt)

    async def prune(
        self,
        *,
        older_than: str | timedelta,
        namespace: str | None = None,
        all_namespaces: bool = False,
        graph: str | None = None,
        keep_checkpoints: int | None = None,
        content_only: bool = False,
        include_waiting: bool = False,
        apply: bool = False,
        progress: Progress = silent,
    ) -> PrunePlan:
        """Expire the idle sessions of one namespace, by default the store's own."""
        if all_namespaces and namespace is not None:
            raise ConfigurationError("Name one namespace or ask for all of them, not both.")
        if namespace is None and not all_namespaces:
            namespace = self.namespace
        age = parse_duration(older_than)
        policy = Policy(age, namespace, graph, keep_checkpoints, content_only, include_waiting)
        return await prune(self._job(None, progress), policy, apply)

    async def erase(
        self,
        session_id: object,
        client: Client | None = None,
        *,
        also: Collection[object] = (),
        namespace: str | None = None,
        delete_workflows: bool = False,
        apply: bool = False,
        progress: Progress = silent,
    ) -> ErasePlan:
        """Remove a session entirely. Sessions that shared a workflow with it go in `also`."""
        namespace = namespace or (client.namespace if client else self.namespace)
        names = [str(name) for name in (session_id, *also)]
        job = self._job(client, progress)
        return await erase(job, namespace, names, delete_workflows, apply)

    async def hold(
        self, session_id: object, *, reason: str | None = None, namespace: str | None = None
    ) -> None:
        """Protect a session from prune and erase."""
        await holds.place(self._job(), namespace or self.namespace, str(session_id), reason)

    async def release(self, session_id: object, *, namespace: str | None = None) -> None:
        await holds.release(self._job(), namespace or self.namespace, str(session_id))

    async def holds(self) -> list[Hold]:
        return await holds.list_all(self._job())

    async def verify(
        self, client: Client | None = None, *, deep: bool = False, progress: Progress = silent
    ) -> VerifyReport:
        """Check that every claim, step and checkpoint resolves; with `deep`, read every body."""
        return await verify(self._job(client, progress), deep)

    async def rekey(self, *, progress: Progress = silent) -> RekeyReport:
        """Encode every key and body with the codec's current key, and clear plain copies."""
        return await rekey(self._job(None, progress), self.namespace, self._sink.policy)

    async def namespaces(self) -> list[NamespaceInfo]:
        """What the store knows of each namespace."""
        return await namespaces.list_all(self._job())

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
        """Set or lift a namespace's rules. docs/namespaces.md explains each."""
        change = namespaces.Change(codec, decode, redact, export, unused, used)
        name = self.namespace if namespace is None else namespace
        return await namespaces.update(self._job(None, progress), name, change)

    async def doctor(self, *, max_lag: str | timedelta = "10min") -> list[Check]:
        """Check Postgres, S3, Temporal, the codec and more. The store need not be open."""
        lag = parse_duration(max_lag)
        return await Doctor(self._job(), self.namespace, lag, self._sink.policy).examine()

    def _converter_of(self, namespace: str) -> DataConverter:
        driver = Driver(self._blobs, lambda: namespace)
        return with_storage(self._blobs.converters.of(namespace), driver, self._sink.threshold)

    def _job(self, client: Client | None = None, progress: Progress = silent) -> Job:
        connected = client.service_client if client else None

        async def namespace(name: str) -> temporal.Namespace:
            nonlocal connected
            await self._introduced()
            service = connected if client else self._clients.get(name)
            if not service:
                connected = connected or next(iter(self._clients.values()), None)
                service = connected = connected or (await temporal.connect()).service_client
            return temporal.Namespace(service, name)

        return Job(self._blobs, namespace, progress)

    def _adopt_client(self, namespace: temporal.Namespace) -> Background:
        """Returns the namespace's one reconciler, which all its clients and workers share."""
        name = namespace.name
        self._clients.setdefault(name, namespace.client)
        if name not in self._backgrounds:
            reconciler = Reconciler(self._sink, namespace, lambda: self._converter_of(name))
            self._backgrounds[name] = Background(reconciler)
        with suppress(RuntimeError):  # A client can be built outside any event loop.
            loop = asyncio.get_running_loop()
            task = loop.create_task(introduce(self._sink, namespace))
            self._introductions.add(task)
            task.add_done_callback(self._introductions.discard)
        return self._backgrounds[name]

    async def _introduced(self) -> None:
        if pending := [task for task in self._introductions if not task.done()]:
            await asyncio.wait(pending, timeout=5)
