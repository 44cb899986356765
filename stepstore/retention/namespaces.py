"""Shows and changes a namespace's settings, such as whether it needs a codec or has an export."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import asdict, dataclass
from shlex import quote

from stepstore._util.temporal import Namespace
from stepstore._util.text import sql_safe
from stepstore.database import Database
from stepstore.errors import ConfigurationError
from stepstore.retention.claim_holders import KINDS, WORDS
from stepstore.retention.log import logged
from stepstore.sessions import namespace_repository
from stepstore.sessions.records import StoredNamespace
from stepstore.storage_driver.codecs import CODEC_SETTING, Converters


@dataclass(frozen=True, slots=True)
class NamespaceInfo:
    """What the store knows of a namespace."""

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
class NamespaceChange:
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


async def list_all(database: Database) -> list[NamespaceInfo]:
    return list(map(_info, await namespace_repository.list_namespaces(database)))


async def update(
    database: Database,
    converters: Converters,
    lift_codec: Callable[[str, bool], Awaitable[int]],
    name: str,
    change: NamespaceChange,
) -> NamespaceInfo:
    if sql_safe(name) != name:
        raise ConfigurationError(f"{name!r} is not the name of a namespace.")
    known = await namespace_repository.get_namespace(database, name)
    if False in (change.codec, change.redact) and not known:
        raise ConfigurationError(
            f"This store has no namespace {name!r}. `stepstore namespace` lists those that it has."
        )
    if change.codec and not converters.codec(name):
        raise ConfigurationError(f"Set {CODEC_SETTING} to the codec that {name!r} is to need.")
    async with logged(database, "namespace") as details:
        details |= asdict(change) | {"namespace": name}
        details |= {"unused": list(change.unused), "used": list(change.used)}
        if change.codec is False:
            details["decoded"] = await lift_codec(name, change.decode)
        unused = {*(known.unused if known else ()), *map(KINDS.__getitem__, change.unused)}
        columns = {
            "has_codec": change.codec or None,
            "restricts_copy": change.redact,
            "has_export": change.export,
            "unused": list(unused.difference(map(KINDS.get, change.used))),
        }
        given = {column: value for column, value in columns.items() if value is not None}
        return _info(await namespace_repository.set_namespace(database, name, **given))


def export_obstacle(temporal: Namespace, known: StoredNamespace | None) -> str | None:
    """Why a History Export, whose claims cannot be seen, keeps gc from deleting, if it does."""
    has_export = known.has_export if known else None
    command = f"`stepstore namespace -n {quote(temporal.name)} --no-export`"
    if has_export:
        return (
            f"A History Export of {temporal.name!r} needs its blobs. When none does, run {command}."
        )
    if has_export is None and (temporal.on_cloud or (known and known.on_cloud)):
        return (
            f"Namespace {temporal.name!r} is on Temporal Cloud, where a History Export can hold "
            f"claims that cannot be seen. If no export needs the blobs, run {command} once. "
            "If one does, say so with --export, and leave them undeleted."
        )
    return None


def _info(known: StoredNamespace) -> NamespaceInfo:
    return NamespaceInfo(
        name=known.name,
        in_temporal=known.in_temporal,
        codec=known.has_codec,
        redact=known.restricts_copy,
        on_cloud=known.on_cloud,
        export=known.has_export,
        unused=sorted(WORDS[kind] for kind in known.unused),
        identities=sorted(known.identities),
    )
