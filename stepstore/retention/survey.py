"""Marks every namespace of a store, and refuses to delete unless all of them can be seen."""

from contextlib import suppress

from stepstore.database import Row
from stepstore.errors import ConfigurationError, RefusedError, StepstoreError
from stepstore.retention import holders
from stepstore.retention.job import Job
from stepstore.retention.marks import Marker
from stepstore.storage_driver import identity
from stepstore.temporal import Namespace

# No claim exists anywhere until some namespace has stored a payload for Temporal.
_NAMESPACES = """
SELECT * FROM stepstore._namespace WHERE (in_temporal OR visitors <> '{}')
    AND EXISTS (SELECT FROM stepstore._namespace WHERE in_temporal)
ORDER BY name
"""
_READ_AGAIN = "UPDATE stepstore._holder SET read_event = 0 WHERE namespace = :name"
_HOLDS_CLAIMS = "SELECT FROM stepstore._holder WHERE namespace = :name AND name IS NOT NULL LIMIT 1"


async def mark_all(job: Job, *, deleting: bool, adopt: bool = False) -> dict[str, Marker]:
    """Mark every namespace that uses the store. If `deleting`, refuse unless all can be seen."""
    markers = {}
    try:
        for row in await job.fetch(_NAMESPACES):
            temporal = await job.temporal(row["name"])
            if row["in_temporal"] or await _has_received_claims(job, temporal):
                markers[temporal.name] = await _mark(job, temporal, row, deleting, adopt)
    except StepstoreError as error:
        if not deleting:
            raise
        raise RefusedError(f"Nothing was deleted. {error}") from error
    return markers


async def blind_spot(temporal: Namespace, known: Row) -> str | None:
    """Why some of a namespace's claims cannot be seen from here, if that is so."""
    if await temporal.archives():
        return (
            f"Namespace {temporal.name!r} archives its histories, and the claims in an "
            "archive cannot be seen. Turn archival off, or leave blobs undeleted."
        )
    return await _standby(temporal, known)


async def _standby(temporal: Namespace, known: Row) -> str | None:
    active = await temporal.active_elsewhere()
    if active is None:
        return None
    problem = f"Namespace {temporal.name!r} is active in cluster {active!r}, and a standby lags."
    if not await temporal.hides_cluster():
        return f"{problem} Point TEMPORAL_ADDRESS at the active cluster."
    # Temporal Cloud names its clusters to nobody, and routes a namespace to the active one.
    if temporal.on_cloud or (known and known["on_cloud"]):
        return None
    return f"{problem} Allow this login GetClusterInfo, which shows which cluster answers."


async def _mark(job: Job, temporal: Namespace, known: Row, deleting: bool, adopt: bool) -> Marker:
    if deleting and (problem := await blind_spot(temporal, known)):
        raise RefusedError(problem)
    if adopt:
        await identity.record(job.database, temporal, replace=True)
        await job.fetch(_READ_AGAIN, name=temporal.name)
    is_recorded = await identity.confirm(job.database, temporal)
    lags = not deleting and await _standby(temporal, known) is not None
    marker = Marker(job, temporal, known["unused"], lags)
    await marker.mark_everything()
    if not deleting:
        return marker
    if problem := await _standby(temporal, known):  # It failed over meanwhile.
        raise RefusedError(problem)
    if marker.unread_schedules:
        raise RefusedError(
            f"Temporal dropped the last run of schedule {marker.unread_schedules[0]!r} "
            "before its result was read, and that result may be a claim. Let the schedule "
            "fire again or delete it, and run gc more often than the namespace's retention."
        )
    if not is_recorded:
        await _require_a_claim(job, temporal)
    await identity.record(job.database, temporal)
    return marker


async def _has_received_claims(job: Job, temporal: Namespace) -> bool:
    """Look at a namespace that has stored nothing. It counts only once a claim turns up there."""
    with suppress(ConfigurationError):  # It is gone, or closed to this login.
        await temporal.describe()
        await Marker(job, temporal, holders.KINDS.values()).mark_everything()
    return bool(
        await job.fetch(
            "UPDATE stepstore._namespace SET in_temporal = true "
            f"WHERE name = :name AND EXISTS ({_HOLDS_CLAIMS}) RETURNING name",
            name=temporal.name,
        )
    )


async def _require_a_claim(job: Job, temporal: Namespace) -> None:
    """A bare driver cannot record its cluster, so a claim found there has to vouch for it."""
    if not await job.fetch(_HOLDS_CLAIMS, name=temporal.name):
        raise RefusedError(
            f"Namespace {temporal.name!r} holds no claim of this store, and no client with "
            "store.plugin() has recorded its cluster. If TEMPORAL_ADDRESS is right, run "
            "`stepstore gc --adopt --apply` once."
        )
