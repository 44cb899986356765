"""Which Temporal namespace a name stands for. NOT_FOUND from any other one means nothing."""

from stepstore.database import Database
from stepstore.errors import RefusedError
from stepstore.temporal import Namespace


def _same(one: str, other: str) -> bool:
    """The cluster id counts only if both callers were allowed to ask for it."""
    (cluster, uuid), (other_cluster, other_uuid) = one.split("/"), other.split("/")
    return uuid == other_uuid and (cluster == other_cluster or not cluster or not other_cluster)


async def recorded(database: Database, name: str) -> list[str]:
    row = await database.one(
        "SELECT identities FROM stepstore._namespace WHERE name = :name", {"name": name}
    )
    return row["identities"] if row else []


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
    """Whether the identity has been recorded. Raises if any other has."""
    identity = await namespace.identity()
    known = await recorded(database, namespace.name)
    if others := [other for other in known if not _same(other, identity)]:
        raise RefusedError(
            f"The namespace {namespace.name!r} here is cluster/UUID {identity}, but this store has "
            f"served {others[0]}. Check TEMPORAL_ADDRESS. If the other one is gone for good, "
            "run `stepstore gc --adopt --apply` once."
        )
    return bool(known)
