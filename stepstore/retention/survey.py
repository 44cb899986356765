"""Marks every namespace of a store, and refuses to delete unless all of them can be seen."""

from stepstore.errors import RefusedError, StepstoreError
from stepstore.retention.job import Job
from stepstore.retention.marks import Marker
from stepstore.storage_driver import identity
from stepstore.temporal import Namespace

# A restored cluster writes other events under ids that were read already. Marks are only added.
_READ_AGAIN = """
UPDATE stepstore._holder SET read_event = 0 WHERE namespace = :name
"""


async def mark_all(job: Job, *, deleting: bool, adopt: bool = False) -> dict[str, Marker]:
    """Mark every namespace that uses the store. If `deleting`, refuse unless all can be seen."""
    markers = {}
    try:
        for row in await job.fetch("SELECT name FROM stepstore._namespace WHERE in_temporal"):
            temporal = await job.temporal(row["name"])
            marker = markers[temporal.name] = Marker(job, temporal)
            if adopt:
                await identity.record(job.database, temporal, replace=True)
                await job.fetch(_READ_AGAIN, name=temporal.name)
            is_recorded = await identity.confirm(job.database, temporal)
            if deleting and await temporal.archives():
                raise RefusedError(
                    f"Namespace {temporal.name!r} archives its histories, and the claims in an "
                    "archive cannot be seen. Turn archival off, or leave blobs undeleted."
                )
            await marker.mark_everything()
            if deleting and marker.unread_schedules:
                raise RefusedError(
                    f"Temporal dropped the last run of schedule {marker.unread_schedules[0]!r} "
                    "before its result was read, and that result may be a claim. Let the schedule "
                    "fire again or delete it, and run gc more often than the namespace's retention."
                )
            if deleting and not is_recorded:
                await _recognise(job, temporal)
    except StepstoreError as error:
        if not deleting:
            raise
        raise RefusedError(f"Nothing was deleted. {error}") from error
    return markers


async def _recognise(job: Job, temporal: Namespace) -> None:
    """A bare driver cannot record its cluster, so a claim found there has to vouch for it."""
    if not await job.fetch(
        "SELECT FROM stepstore._holder WHERE namespace = :name AND name IS NOT NULL LIMIT 1",
        name=temporal.name,
    ):
        raise RefusedError(
            f"Namespace {temporal.name!r} holds no claim of this store, and no client with "
            "store.plugin() has recorded its cluster. If TEMPORAL_ADDRESS is right, run "
            "`stepstore gc --adopt --apply` once."
        )
    await identity.record(job.database, temporal)
