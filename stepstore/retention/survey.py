"""Finds the claims in every namespace of a store. Deleting is refused unless all can be seen."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

from stepstore._util.concurrency import Progress
from stepstore._util.temporal import FindNamespace, Namespace
from stepstore.database import LONG, Database
from stepstore.errors import ConfigurationError, RefusedError, StepstoreError
from stepstore.retention import claim_holders, repository
from stepstore.retention.marks import Marker
from stepstore.retention.scan import claims_in
from stepstore.sessions import identity
from stepstore.sessions.namespace_repository import list_namespaces, set_namespace
from stepstore.sessions.records import StoredNamespace
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.repository import store_id


class Survey:
    def __init__(
        self,
        database: Database,
        converters: Converters,
        temporal: FindNamespace,
        progress: Progress,
    ) -> None:
        self._database = database.with_timeout(LONG)
        self._converters = converters
        self._temporal = temporal
        self._progress = progress

    async def mark_all(self, *, deleting: bool, adopt: bool = False) -> dict[str, Marker]:
        """Mark every namespace that uses the store. If `deleting`, refuse unless all can be seen."""
        markers = {}
        try:
            namespaces = await list_namespaces(self._database)
            # No claim exists anywhere until some namespace has stored a payload for Temporal.
            if not any(known.in_temporal for known in namespaces):
                return {}
            for known in namespaces:
                if known.in_temporal or (known.visitors and await self._has_received_claims(known)):
                    markers[known.name] = await self._mark_namespace(known, deleting, adopt)
        except StepstoreError as error:
            if not deleting:
                raise
            raise RefusedError(f"Nothing was deleted. {error}") from error
        return markers

    async def _mark_namespace(self, known: StoredNamespace, deleting: bool, adopt: bool) -> Marker:
        temporal = await self._temporal(known.name)
        if deleting and (problem := await why_claims_are_hidden(temporal, known)):
            raise RefusedError(problem)
        if adopt:
            await identity.record(self._database, temporal, replace=True)
            await repository.read_holders_again(self._database, known.name)
        is_recorded = await identity.confirm(self._database, temporal)
        is_standby = not deleting and await _standby_problem(temporal, known) is not None
        marker = await self._run_marker(temporal, known.unused, is_standby)
        if not deleting:
            return marker
        if problem := await _standby_problem(temporal, known):  # It failed over meanwhile.
            raise RefusedError(problem)
        if marker.unread_schedules:
            raise RefusedError(
                f"Temporal dropped the last run of schedule {marker.unread_schedules[0]!r} "
                "before its result was read, and that result may be a claim. Let the schedule "
                "fire again or delete it, and run gc more often than the namespace's retention."
            )
        # `store.driver()` alone cannot record its cluster. Finding one of our claims there then shows
        # that it is the right one.
        if not (is_recorded or await repository.holds_claims(self._database, known.name)):
            raise RefusedError(
                f"Namespace {known.name!r} holds no claim of this store, and no client with "
                "store.plugin() has recorded its cluster. If TEMPORAL_ADDRESS is right, run "
                "`stepstore gc --adopt --apply` once."
            )
        await identity.record(self._database, temporal)
        return marker

    async def _has_received_claims(self, known: StoredNamespace) -> bool:
        """Whether a namespace that has stored nothing has been sent a claim by another one."""
        temporal = await self._temporal(known.name)
        with suppress(ConfigurationError):  # It is gone, or closed to this login.
            await temporal.describe()
            await self._run_marker(temporal, claim_holders.KINDS.values(), is_standby=False)
        if found := await repository.holds_claims(self._database, known.name):
            await set_namespace(self._database, known.name, in_temporal=True)
        return found

    async def _run_marker(
        self, temporal: Namespace, unused: Collection[str], is_standby: bool
    ) -> Marker:
        codec = self._converters.codec(temporal.name)
        scan = partial(claims_in, store_id=await store_id(self._database), codec=codec)
        marker = Marker(self._database, temporal, scan, self._progress, unused, is_standby)
        await marker.mark_everything()
        return marker


async def why_claims_are_hidden(temporal: Namespace, known: StoredNamespace | None) -> str | None:
    """Why some of a namespace's claims cannot be seen from here, if that is so."""
    if await temporal.archives():
        return (
            f"Namespace {temporal.name!r} archives its histories, and the claims in an "
            "archive cannot be seen. Deleting a blob could make an archived history unreadable, "
            "also after archival is turned off. Leave blobs undeleted while you need the archive."
        )
    return await _standby_problem(temporal, known)


async def _standby_problem(temporal: Namespace, known: StoredNamespace | None) -> str | None:
    active = await temporal.active_elsewhere()
    if active is None:
        return None
    problem = (
        f"Namespace {temporal.name!r} is active in cluster {active!r}, and a standby is_standby."
    )
    if not await temporal.hides_cluster():
        return f"{problem} Point TEMPORAL_ADDRESS at the active cluster."
    # Temporal Cloud never says which cluster answers, but always routes to the active one.
    if temporal.on_cloud or (known and known.on_cloud):
        return None
    return f"{problem} Allow this login GetClusterInfo, which shows which cluster answers."
