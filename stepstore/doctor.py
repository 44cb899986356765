"""Checks each thing that stepstore depends on."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta

from packaging.specifiers import SpecifierSet

from stepstore import migrations, upstream
from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.history_sink.content import CopyPolicy
from stepstore.retention import holders
from stepstore.retention.job import Job
from stepstore.retention.namespaces import export_in_the_way, known_of
from stepstore.retention.rekey import count_plain, encoded_namespaces
from stepstore.retention.survey import blind_spot
from stepstore.storage_driver import identity
from stepstore.storage_driver.scopes import SCOPE_COLUMNS
from stepstore.storage_driver.sealing import missing_codec
from stepstore.text import first_line
from stepstore.times import human_duration

_OLDEST_POSTGRES = 14
# The configured namespace is checked before its first use, unless it has only plain checkpoints.
_IN_TEMPORAL = """
SELECT name, in_temporal OR (name = :name AND (
    visitors <> '{}' OR NOT EXISTS (SELECT FROM stepstore._scope WHERE namespace = :name))) AS used
FROM stepstore._namespace
"""


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: str
    """ok, failed, or skipped because a check that it depends on failed."""
    detail: str
    """For a failure, the cause and the remedy."""


class Doctor:
    def __init__(self, job: Job, namespace: str, max_lag: timedelta, policy: CopyPolicy) -> None:
        self._policy = policy
        self._job = job
        self._blobs = job.blobs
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
            await _run("s3", self._s3),
            temporal := await _run("temporal", self._temporal),
            await _run(
                "retention",
                self._retention,
                possible=self._has_schema and temporal.status == "ok",
                needs="the database and Temporal",
            ),
            await _run("codec", self._codec, possible=self._has_schema),
            await _run("plain content", self._plain_content, possible=self._has_schema),
            await _run("versions", self._versions),
            await _run("reconcile lag", self._lag, possible=self._has_schema),
        ]

    async def _postgres(self) -> str:
        version, read_only, durable = await self._job.database.one(
            "SELECT CAST(current_setting('server_version_num') AS int) / 10000, "
            "current_setting('transaction_read_only') = 'on', "
            "current_setting('synchronous_commit') <> 'off'"
        )
        label = self._job.database.label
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
        database = self._job.database
        revision = await migrations.require_current(database)
        if await database.fetch(
            "SELECT FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege "
            "WHERE NOT has_table_privilege('stepstore._blob', privilege)"
        ):
            raise ConfigurationError(
                f"This role cannot write. Grant it ALL on the tables in schema {database.schema!r}."
            )
        return f"{database.schema} is at revision {revision}"

    async def _s3(self) -> str:
        objects = self._blobs.objects
        if not objects.root:
            if self._has_schema:
                await self._job.require_s3_url()
            return "not configured, so all bodies go to Postgres"
        url = objects.new_url("probe")
        await objects.put(url, b"probe")
        try:
            await objects.get(url)
        finally:
            failures = await objects.delete([url])
        if failures:
            raise ConfigurationError(f"Cannot delete {url}: {failures[url]}.")
        return f"can write, read and delete under {objects.root}"

    async def _in_temporal(self) -> list[str]:
        names = {self._namespace: True}
        if self._has_schema:
            for row in await self._job.fetch(_IN_TEMPORAL, name=self._namespace):
                names[row["name"]] = row["used"]
        return [name for name, used in names.items() if used]

    async def _temporal(self) -> str:
        used = await self._in_temporal()
        for name in used:
            namespace = await self._job.temporal(name)
            await namespace.describe()
            if self._has_schema:
                await identity.confirm(self._job.database, namespace)
        return f"reached {', '.join(used)}" if used else "not used by this store"

    async def _retention(self) -> str:
        faults, notes = [], []
        for name in await self._in_temporal():
            temporal, known = await self._job.temporal(name), await known_of(self._job, name)
            faults += await holders.denied_calls(temporal, known["unused"] if known else ())
            if problem := await blind_spot(temporal, known):
                notes.append(f"gc and erase refuse. {problem}")
            if problem := export_in_the_way(temporal, known):
                # Keeping the blobs for an export is a choice, and having made none is a fault.
                (notes if known and known["has_export"] else faults).append(
                    f"gc refuses. {problem}"
                )
        if faults:
            raise ConfigurationError(" ".join(faults))
        return " ".join(notes) or "may make every call that finds claims"

    async def _plain_content(self) -> str:
        namespaces = await encoded_namespaces(self._job, self._namespace)
        if not namespaces:
            return "no namespace has a codec"
        copies, bodies, keys = await count_plain(self._job, namespaces)
        if bodies or keys or (copies and not self._policy.keeps_copies):
            raise ConfigurationError(
                f"Not passed through the codec: {copies:,} copies of deltas and errors, "
                f"{bodies:,} bodies and {keys:,} keys. Run `stepstore rekey`. If the copies are "
                "meant to stay, set STEPSTORE_PLAIN_DELTA=true for both commands."
            )
        return f"{copies:,} copies, which `plain_delta` keeps" if copies else "none"

    async def _codec(self) -> str:
        converters = self._blobs.converters
        for name, _, has_codec in await self._namespaces():
            if has_codec and not converters.codec(name):
                raise missing_codec(name)
        if not converters.codec(self._namespace):
            return "none"
        # The oldest and the newest key show whether the codec still has all that it needs.
        for order in ("ASC", "DESC"):
            for row in await self._job.fetch(
                f"SELECT {SCOPE_COLUMNS} FROM stepstore._scope s "
                f"WHERE key_sealed AND active_at IS NOT NULL ORDER BY active_at {order} LIMIT 1"
            ):
                await self._blobs.scopes.from_row(row)
        try:
            sealed = await converters.seal(self._namespace, "", b"probe")
        except Exception as error:
            raise ConfigurationError(f"The codec cannot encode: {first_line(error)}.") from error
        await converters.unseal(self._namespace, "", sealed)
        return "encodes, and decodes what is stored"

    async def _versions(self) -> str:
        installed = {name: found for name, found in upstream.installed_versions().items() if found}
        for name, version in installed.items():
            wanted = upstream.SUPPORTED[name]
            if not SpecifierSet(wanted).contains(version, prereleases=True):
                raise ConfigurationError(f"{name} is {version}. Run: pip install '{name}{wanted}'")
        if upstream.has_langgraph():
            upstream.require()
        return ", ".join(f"{name} {version}" for name, version in installed.items())

    async def _lag(self) -> str:
        ((lag,),) = await self._job.fetch(
            "SELECT greatest(now() - min(due_at), interval '0') FROM stepstore._run"
        )
        if lag > self._max_lag:
            raise ConfigurationError(
                f"A run has waited {human_duration(lag)} to be reconciled. "
                "Start a worker, or run `stepstore reconcile`."
            )
        return human_duration(lag)

    async def _namespaces(self) -> list[tuple[str, bool, bool]]:
        return await self._job.fetch(
            "SELECT name, in_temporal, has_codec FROM stepstore._namespace"
        )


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
