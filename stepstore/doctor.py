"""Checks each thing that stepstore depends on."""

from collections.abc import Awaitable, Callable
from dataclasses import astuple, dataclass
from datetime import timedelta
from importlib import metadata
from typing import Literal

from packaging.specifiers import SpecifierSet

from stepstore import migrations, upstream
from stepstore._util.temporal import FindNamespace
from stepstore._util.text import first_line
from stepstore._util.times import human_duration
from stepstore.database import LONG, Database
from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.history_sink.copy_policy import CopyPolicy
from stepstore.retention import claim_holders
from stepstore.retention.namespaces import export_obstacle
from stepstore.retention.queries import count_plain
from stepstore.retention.rekey import encoded_namespaces
from stepstore.retention.survey import why_claims_are_hidden
from stepstore.sessions import identity, namespace_repository, run_repository
from stepstore.sessions import repository as sessions
from stepstore.storage_driver.bodies import Bodies
from stepstore.storage_driver.codecs import Converters, missing_codec
from stepstore.storage_driver.probe_repository import write_and_delete_blob
from stepstore.storage_driver.repository import get_scope
from stepstore.storage_driver.s3 import S3Bodies
from stepstore.storage_driver.scopes import Scopes
from stepstore.upstream import table

_OLDEST_POSTGRES = 14


@dataclass(frozen=True, slots=True)
class Check:
    """One finding of `store.doctor`."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    """It is skipped if a check that it depends on failed."""
    detail: str
    """For a failure, the cause and the remedy."""


class Doctor:
    def __init__(
        self,
        database: Database,
        s3: S3Bodies,
        bodies: Bodies,
        scopes: Scopes,
        converters: Converters,
        policy: CopyPolicy,
        find_namespace: FindNamespace,
        namespace: str,
        max_lag: timedelta,
    ) -> None:
        self._database = database
        self._objects = s3
        self._bodies = bodies
        self._scopes = scopes
        self._converters = converters
        self._policy = policy
        self._find_namespace = find_namespace
        self._namespace = namespace
        self._max_lag = max_lag
        self._has_schema = False

    async def examine(self) -> list[Check]:
        postgres = await _run("postgres", self._postgres)
        schema = await _run("schema", self._schema, possible=postgres.status == "ok")
        self._has_schema = schema.status == "ok"
        return [
            postgres,
            schema,
            await _run("write", self._write, possible=self._has_schema),
            await _run("s3", self._s3),
            reached := await _run("temporal", self._temporal),
            await _run(
                "retention",
                self._retention,
                possible=self._has_schema and reached.status == "ok",
                needs="the database and Temporal",
            ),
            await _run("codec", self._codec, possible=self._has_schema),
            await _run("plain content", self._plain_content, possible=self._has_schema),
            await _run("versions", self._versions),
            await _run("reconcile lag", self._lag, possible=self._has_schema),
        ]

    async def _postgres(self) -> str:
        version, read_only, durable = astuple(await self._database.server_info())
        label = self._database.label
        if version < _OLDEST_POSTGRES:
            raise ConfigurationError(
                f"{label} is Postgres {version}. Use {_OLDEST_POSTGRES} or later."
            )
        if read_only:
            raise ConfigurationError(f"{label} is read-only. Point the URL at the primary.")
        if not durable:
            raise ConfigurationError(
                f"{label} has synchronous_commit off, so a crash can lose payloads that Temporal "
                "holds claims on. Turn it on, at least for this role."
            )
        return f"Postgres {version} at {label}"

    async def _schema(self) -> str:
        database = self._database
        revision = await migrations.require_current(database)
        if not await database.may_write():
            raise ConfigurationError(
                f"This role cannot write. Grant it ALL on the tables in schema {database.schema!r}."
            )
        return f"{database.schema} is at revision {revision}"

    async def _write(self) -> str:
        await self._database.transact(write_and_delete_blob)
        return "can store a blob and delete it"

    async def _s3(self) -> str:
        objects = self._objects
        if not objects.root:
            if self._has_schema:
                await self._bodies.require_s3_url()
            return "not configured, so all bodies go to Postgres"
        url = objects.new_url("probe")
        await objects.put(url, b"probe")
        try:
            await objects.get(url)
        finally:
            failures = await objects.delete([url])
        if failures:
            raise ConfigurationError(f"Cannot delete {url}: {failures[url]}.")
        if rules := await objects.harmful_rules():
            raise ConfigurationError(
                f"The bucket's lifecycle rules {rules} expire or archive objects under "
                f"{objects.root}, which breaks the runs and sessions that need them. Remove those "
                "rules or use another prefix, and let `stepstore gc` delete."
            )
        return f"can write, read and delete under {objects.root}"

    async def _in_temporal(self) -> list[str]:
        names = {self._namespace: True}
        for known in (
            await namespace_repository.list_namespaces(self._database) if self._has_schema else ()
        ):
            # The configured one is checked before its first use, unless it has only plain checkpoints.
            names[known.name] = known.in_temporal or (
                known.name == self._namespace
                and bool(
                    known.visitors
                    or not await namespace_repository.has_scopes(self._database, known.name)
                )
            )
        return [name for name, used in names.items() if used]

    async def _temporal(self) -> str:
        used = await self._in_temporal()
        for name in used:
            namespace = await self._find_namespace(name)
            await namespace.describe()
            if self._has_schema:
                await identity.confirm(self._database, namespace)
        return f"reached {', '.join(used)}" if used else "not used by this store"

    async def _retention(self) -> str:
        faults, notes = [], []
        for name in await self._in_temporal():
            temporal, known = (
                await self._find_namespace(name),
                await namespace_repository.get_namespace(self._database, name),
            )
            faults += await claim_holders.denied_calls(temporal, known.unused if known else ())
            if problem := await why_claims_are_hidden(temporal, known):
                notes.append(f"gc and erase refuse. {problem}")
            if problem := export_obstacle(temporal, known):
                # Keeping the blobs for an export is a choice, and having made none is a fault.
                (notes if known and known.has_export else faults).append(f"gc refuses. {problem}")
        if faults:
            raise ConfigurationError(" ".join(faults))
        return " ".join(notes) or "may make every call that finds claims"

    async def _plain_content(self) -> str:
        namespaces = await encoded_namespaces(self._database, self._converters, self._namespace)
        if not namespaces:
            return "no namespace has a codec"
        copies, bodies, keys = await count_plain(self._database.with_timeout(LONG), namespaces)
        if bodies or keys or (copies and not self._policy.keeps_copies):
            raise ConfigurationError(
                f"Not passed through the codec: {copies:,} copies of deltas and errors, "
                f"{bodies:,} bodies and {keys:,} keys. Run `stepstore rekey`. If the copies are "
                "meant to stay, set STEPSTORE_PLAIN_DELTA=true for both commands."
            )
        return f"{copies:,} copies, which `plain_delta` keeps" if copies else "none"

    async def _codec(self) -> str:
        converters = self._converters
        for known in await namespace_repository.list_namespaces(self._database):
            if known.has_codec and not converters.codec(known.name):
                raise missing_codec(known.name)
        if not converters.codec(self._namespace):
            return "none"
        # The oldest and the newest key show whether the codec still has all that it needs.
        for session in await sessions.first_and_last_encoded(self._database.with_timeout(LONG)):
            if scope := await get_scope(self._database, session):
                await self._scopes.unlock(scope)
        try:
            encoded = await converters.encode(self._namespace, "", b"probe")
        except Exception as error:
            raise ConfigurationError(f"The codec cannot encode: {first_line(error)}.") from error
        await converters.decode(self._namespace, "", encoded)
        return "encodes, and decodes what is stored"

    async def _versions(self) -> str:
        installed = {name: metadata.version(name) for name in table.SUPPORTED}
        for name, wanted in table.SUPPORTED.items():
            if not SpecifierSet(wanted).contains(version := installed[name], prereleases=True):
                raise ConfigurationError(f"{name} is {version}. Run: pip install '{name}{wanted}'")
        for feature in table.FEATURES:
            if not feature.is_optional:
                upstream.require(feature)
        return ", ".join(f"{name} {version}" for name, version in installed.items())

    async def _lag(self) -> str:
        lag = await run_repository.reconcile_lag(self._database)
        if lag > self._max_lag:
            raise ConfigurationError(
                f"A run has waited {human_duration(lag)} to be reconciled. "
                "Start a worker, or run `stepstore reconcile`."
            )
        return human_duration(lag)


async def _run(
    name: str,
    check: Callable[[], Awaitable[str]],
    possible: bool = True,
    needs: str = "the database",
) -> Check:
    if not possible:
        return Check(name, "skipped", f"needs {needs}")
    try:
        return Check(name, "ok", await check())
    except StepstoreError as error:
        return Check(name, "failed", str(error))
