"""What a namespace asks of the processes that write to it."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial

from cachetools import TTLCache

from stepstore.database import Database, UnitOfWork
from stepstore.errors import ConfigurationError
from stepstore.sessions import namespace_repository
from stepstore.sessions.records import StoredNamespace
from stepstore.storage_driver.codecs import CODEC_SETTING, Converters, missing_codec


class Namespaces:
    def __init__(self, database: Database, converters: Converters, restricts_copy: bool) -> None:
        """A process that `restricts_copy` has `redact` or `plain_delta=False`."""
        self._database = database
        self._converters = converters
        self._restricts_copy = restricts_copy
        self._known: TTLCache[tuple[str, bool], StoredNamespace] = TTLCache(1000, ttl=30)
        self._unrecorded_identities: dict[str, set[str]] = defaultdict(set)
        self._written_in_temporal: set[str] = set()

    async def admit(self, namespace: str, *, in_temporal: bool) -> bool:
        return (await self.rules_for_writing(namespace, in_temporal=in_temporal)).has_codec

    async def rules_for_writing(self, namespace: str, *, in_temporal: bool) -> StoredNamespace:
        """Note that this process writes to a namespace, and refuse if it lacks the codec."""
        if in_temporal:
            self._written_in_temporal.add(namespace)
        known = self._known.get((namespace, in_temporal))
        known = known or await self._note_writer(namespace, in_temporal)
        if known.has_codec and not self._converters.codec(namespace):
            # A refusal is not remembered, so that lifting the rule takes effect at once.
            self.forget(namespace)
            raise missing_codec(namespace)
        return known

    async def has_codec(self, namespace: str) -> bool | None:
        known = await namespace_repository.get_namespace(self._database, namespace)
        if known and known.has_codec:
            return True
        return (
            False
            if await namespace_repository.has_stored_anything(self._database, namespace)
            else None
        )

    async def refuse_foreign_codec(self, namespace: str) -> None:
        """For a job that writes on the workers' behalf. Its codec would lock them out."""
        if self._converters.codec(namespace) and await self.has_codec(namespace) is False:
            raise ConfigurationError(
                f"The workers of namespace {namespace!r} have no payload codec, but this "
                f"process has. Take it out of {CODEC_SETTING}, or give it to the workers first."
            )

    def bind(self, work: UnitOfWork, namespaces: Collection[str], *, encoded: bool) -> None:
        if encoded or self._restricts_copy:
            namespace_repository.bind_namespaces(work, namespaces, self._restricts_copy)
        if encoded:
            work.on_commit(partial(self._note_encoded, namespaces))

    def require_codec_if_any(self, work: UnitOfWork, namespace: str) -> None:
        """For a write that passes through this process's codec, and stores no blob."""
        if self._converters.codec(namespace):
            namespace_repository.require_codec(work, namespace)
            work.on_commit(partial(self._note_encoded, [namespace]))

    async def add_identity(self, namespace: str, identity: str) -> None:
        """Say which Temporal namespace this process's writes under that name belong to."""
        self._unrecorded_identities[namespace].add(identity)
        self.forget(namespace)
        if namespace in self._written_in_temporal:
            await self._note_writer(namespace, True)

    def forget(self, namespace: str) -> None:
        for in_temporal in (False, True):
            self._known.pop((namespace, in_temporal), None)

    async def _note_writer(self, namespace: str, in_temporal: bool) -> StoredNamespace:
        unrecorded = self._unrecorded_identities[namespace]
        identities = list(unrecorded) if in_temporal else []
        known = await namespace_repository.note_writer(
            self._database, namespace, in_temporal, identities
        )
        self._known[namespace, in_temporal] = known
        # Each is recorded once, so that a process which outlives its cluster cannot undo `--adopt`.
        unrecorded.difference_update(identities)
        return known

    def _note_encoded(self, namespaces: Collection[str]) -> None:
        for known in list(self._known.values()):
            if known.name in namespaces and not known.has_codec:
                self.forget(known.name)
