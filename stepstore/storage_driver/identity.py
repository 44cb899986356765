"""Which Temporal namespace a name stands for. NOT_FOUND from any other one means nothing."""

from stepstore.database import Database
from stepstore.errors import RefusedError
from stepstore.temporal import Namespace


def _same(one: str, other: str) -> bool:
    """The cluster id counts only if both callers were allowed to ask for it."""
    (cluster, uuid), (other_cluster, other_uuid) = one.split("/"), other.split("/")
    return uuid == other_uuid and (cluster == other_cluster or not cluster or not other_cluster)


async def note_visit(database: Database, namespace: Namespace) -> str:
    """Note that a client has connected, which binds the store to nothing. Returns its identity."""
    identity = await namespace.identity()
    await database.fetch(
        """
        INSERT INTO stepstore._namespace AS n
            (name, in_temporal, has_codec, restricts_copy, visitors, on_cloud)
        VALUES (:name, false, false, false, ARRAY[:identity], :on_cloud)
        ON CONFLICT (name) DO UPDATE SET on_cloud = n.on_cloud OR excluded.on_cloud,
            visitors = ARRAY(SELECT DISTINCT unnest(n.visitors || excluded.visitors))
        """,
        {"name": namespace.name, "identity": identity, "on_cloud": namespace.on_cloud},
    )
    return identity


async def record(database: Database, namespace: Namespace, *, replace: bool = False) -> None:
    await database.fetch(
        """
        INSERT INTO stepstore._namespace AS n (name, in_temporal, has_codec, restricts_copy, identities)
        VALUES (:name, true, false, false, ARRAY[:identity])
        ON CONFLICT (name) DO UPDATE SET in_temporal = true,
            identities = CASE WHEN :replace THEN '{}' ELSE n.identities END || excluded.identities
        WHERE :replace OR NOT n.identities @> excluded.identities
        """,
        {"name": namespace.name, "identity": await namespace.identity(), "replace": replace},
    )


async def confirm(database: Database, namespace: Namespace) -> bool:
    """Whether the store's clients have used this identity. Raises if a writer used another."""
    identity = await namespace.identity()
    row = await database.one(
        "SELECT identities, visitors FROM stepstore._namespace WHERE name = :name",
        {"name": namespace.name},
    )
    known, visitors = row or ([], [])
    if others := [other for other in known if not _same(other, identity)]:
        raise RefusedError(
            f"The namespace {namespace.name!r} here is cluster/UUID {identity}, but this store has "
            f"served {others[0]}. Check TEMPORAL_ADDRESS. If the other one is gone for good, "
            "run `stepstore gc --adopt --apply` once."
        )
    return bool(known or (visitors and all(_same(other, identity) for other in visitors)))
