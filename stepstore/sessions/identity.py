"""Checks that a client reaches the Temporal namespace that the store's data came from.

A namespace of the same name on another cluster would call every run NOT_FOUND, and so gone.
"""

from stepstore._util.temporal import Namespace
from stepstore.database import Database
from stepstore.errors import RefusedError
from stepstore.sessions import namespace_repository


def _same(one: str, other: str) -> bool:
    """The cluster id counts only if both callers were allowed to ask for it."""
    (cluster, uuid), (other_cluster, other_uuid) = one.split("/"), other.split("/")
    return uuid == other_uuid and (cluster == other_cluster or not cluster or not other_cluster)


async def note_visit(database: Database, namespace: Namespace) -> str:
    """Note that a client has connected, which binds the store to nothing. Returns its identity."""
    identity = await namespace.identity()
    await namespace_repository.note_visitor(database, namespace.name, identity, namespace.on_cloud)
    return identity


async def record(database: Database, namespace: Namespace, *, replace: bool = False) -> None:
    identities = [await namespace.identity()]
    await namespace_repository.note_writer(database, namespace.name, True, identities, replace)


async def confirm(database: Database, namespace: Namespace) -> bool:
    """Whether the store's clients have used this identity. Raises if a writer used another."""
    identity = await namespace.identity()
    stored = await namespace_repository.get_namespace(database, namespace.name)
    known, visitors = (stored.identities, stored.visitors) if stored else ([], [])
    if others := [other for other in known if not _same(other, identity)]:
        raise RefusedError(
            f"The namespace {namespace.name!r} here is cluster/UUID {identity}, but this store has "
            f"served {others[0]}. Check TEMPORAL_ADDRESS. If the other one is gone for good, "
            "run `stepstore gc --adopt --apply` once."
        )
    return bool(known or (visitors and all(_same(other, identity) for other in visitors)))
