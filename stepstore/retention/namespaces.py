"""Shows and changes what the store knows of a namespace: its rules, and the user's statements."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from shlex import quote

from stepstore.database import Row
from stepstore.errors import ConfigurationError
from stepstore.retention.holders import KINDS, WORDS
from stepstore.retention.job import Job
from stepstore.retention.lift_codec import lift_codec
from stepstore.storage_driver.sealing import CODEC_SETTING
from stepstore.temporal import Namespace
from stepstore.text import sql_safe

_UPDATE = """
INSERT INTO stepstore._namespace AS n
    (name, in_temporal, has_codec, restricts_copy, has_export, unused)
VALUES (:name, false, :needs_codec, coalesce(:redact, false), :export, :unused)
ON CONFLICT (name) DO UPDATE SET has_codec = n.has_codec OR excluded.has_codec,
    restricts_copy = coalesce(:redact, n.restricts_copy),
    has_export = coalesce(excluded.has_export, n.has_export),
    unused = ARRAY(SELECT unnest(n.unused || excluded.unused)
        EXCEPT SELECT unnest(CAST(:used AS text[])))
RETURNING *
"""


@dataclass(frozen=True, slots=True)
class NamespaceInfo:
    name: str
    in_temporal: bool
    """Temporal may hold claims there, so gc has to see it."""
    codec: bool
    """Only a process with a codec may write."""
    redact: bool
    """A process without `redact` or `plain_delta` writes no copies for SQL."""
    on_cloud: bool
    export: bool | None
    """Whether a History Export needs the blobs. None until that has been stated."""
    unused: list[str]
    identities: list[str]
    """The cluster id and namespace UUID of its writers."""


@dataclass(frozen=True, slots=True)
class Change:
    codec: bool | None
    decode: bool
    redact: bool | None
    export: bool | None
    unused: Collection[str]
    used: Collection[str]

    def __post_init__(self) -> None:
        if isinstance(self.unused, str) or isinstance(self.used, str):
            raise ConfigurationError("`unused` and `used` are lists, such as ['schedules'].")
        for word in (*self.unused, *self.used):
            if word not in KINDS:
                raise ConfigurationError(f"{word!r} is not one of {', '.join(KINDS)}.")
            if word in self.unused and word in self.used:
                raise ConfigurationError(f"{word!r} cannot be both used and unused.")
        if self.decode and self.codec is not False:
            raise ConfigurationError("--decode goes with --no-codec.")


async def list_all(job: Job) -> list[NamespaceInfo]:
    return [_info(row) for row in await job.fetch("SELECT * FROM stepstore._namespace ORDER BY 1")]


async def known_of(job: Job, name: str) -> Row:
    """A namespace's row, or None."""
    return await job.database.one(
        "SELECT * FROM stepstore._namespace WHERE name = :name", {"name": name}
    )


async def update(job: Job, name: str, change: Change) -> NamespaceInfo:
    if not name or sql_safe(name) != name:
        raise ConfigurationError(f"{name!r} is not the name of a namespace.")
    if False in (change.codec, change.redact) and not await known_of(job, name):
        raise ConfigurationError(
            f"This store has no namespace {name!r}. `stepstore namespace` lists those that it has."
        )
    if change.codec and not job.blobs.converters.codec(name):
        raise ConfigurationError(f"Set {CODEC_SETTING} to the codec that {name!r} is to need.")
    async with job.logged("namespace") as details:
        details |= asdict(change) | {"namespace": name}
        details |= {"unused": list(change.unused), "used": list(change.used)}
        if change.codec is False:
            details["decoded"] = await lift_codec(job, name, change.decode)
        (row,) = await job.fetch(
            _UPDATE,
            name=name,
            needs_codec=bool(change.codec),
            redact=change.redact,
            export=change.export,
            unused=[KINDS[word] for word in set(change.unused)],
            used=[KINDS[word] for word in change.used],
        )
    job.blobs.scopes.forget_rules(name)
    return _info(row)


def export_in_the_way(temporal: Namespace, known: Row) -> str | None:
    """Why a History Export, whose claims cannot be seen, keeps gc from deleting, if it does."""
    has_export = known["has_export"] if known else None
    command = f"`stepstore namespace -n {quote(temporal.name)} --no-export`"
    if has_export:
        return (
            f"A History Export of {temporal.name!r} needs its blobs. When none does, run {command}."
        )
    if has_export is None and (temporal.on_cloud or (known and known["on_cloud"])):
        return (
            f"Namespace {temporal.name!r} is on Temporal Cloud, where a History Export can hold "
            f"claims that cannot be seen. If no export needs the blobs, run {command} once. "
            "If one does, say so with --export, and leave them undeleted."
        )
    return None


def _info(row: Row) -> NamespaceInfo:
    return NamespaceInfo(
        name=row["name"],
        in_temporal=row["in_temporal"],
        codec=row["has_codec"],
        redact=row["restricts_copy"],
        on_cloud=row["on_cloud"],
        export=row["has_export"],
        unused=sorted(WORDS[kind] for kind in row["unused"]),
        identities=sorted(row["identities"]),
    )
