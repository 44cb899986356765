"""Writes stored checkpoints again, in another thread."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import ormsgpack

from stepstore._util.text import escape_id
from stepstore.checkpoints import repository, statuses
from stepstore.checkpoints.base import ancestors_needed
from stepstore.checkpoints.inputs import stored_state_notes
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Address, Put, RunStatuses, Saved, Writes, ref_of
from stepstore.checkpoints.time_travel import unreduced_in
from stepstore.checkpoints.writer import ThreadWriter
from stepstore.conversations import removals
from stepstore.database import Database
from stepstore.errors import RefusedError
from stepstore.sessions.label_repository import copy_labels
from stepstore.values.plain import Typed, typed_value

# A group is in memory at once, and holds the event loop while it is encoded.
_GROUP_BYTES = 4 * 1024 * 1024
_GROUP_CHECKPOINTS = 32


@dataclass(frozen=True)
class ThreadCopier:
    database: Database
    reader: ThreadReader
    writer: ThreadWriter
    namespace: str

    async def copy(self, source: str, target: str, begun: datetime) -> None:
        database, namespace = self.database, self.namespace
        sizes = await repository.sizes(database, namespace, source)
        # An earlier try at this copy may have left some of the source's own.
        existing = await self.reader.addresses(namespace, target)
        if {replace(each, thread=source) for each in existing}.difference(sizes):
            raise RefusedError(
                f"Thread {escape_id(target)} has checkpoints of its own, which a copy would be "
                "mixed with. Copy to a new thread, or delete that one first."
            )
        if not sizes:
            return
        head = max((each for each in sizes if not each.ns), key=lambda a: a.id, default=None)
        for group in _groups(sizes):
            await database.with_retries(partial(self._copy_group, group, head, target, begun))
        for finish in (repository.copy_cut_offs, copy_labels):
            await database.with_retries(partial(finish, database, namespace, source, target))

    async def _copy_group(
        self, group: list[Address], head: Address | None, target: str, begun: datetime
    ) -> None:
        changes: list[Put | Writes] = []
        refs = [ref_of(self.namespace, address) for address in group]
        for saved in await self.reader.each(refs, only_whole=False):
            moved = replace(saved, address=replace(saved.address, thread=target))
            own = changes_of(moved, begun)
            if saved.address == head:
                values = saved.values | await self._messages_between_snapshots(saved)
                own[0].inputs = stored_state_notes(replace(moved, values=values), begun)
            changes += own
        if changes:
            await self.writer.write(self.namespace, changes, begun=begun)

    async def _messages_between_snapshots(self, saved: Saved) -> dict[str, Typed]:
        """Those of its DeltaChannels, which the copy's history is to list like any others."""
        lists = {
            name: removals.merged(name, [parts.get("snapshot"), *parts["updates"]])
            for name, parts in (await unreduced_in(self.reader, self.namespace, saved)).items()
        }
        return {
            name: ("msgpack", ormsgpack.packb(items, option=ormsgpack.OPT_NON_STR_KEYS))
            for name, items in lists.items()
        }


def _groups(sizes: Mapping[Address, int]) -> Iterator[list[Address]]:
    group: list[Address] = []
    total = 0
    for address, size in sizes.items():
        if group and (total + size > _GROUP_BYTES or len(group) == _GROUP_CHECKPOINTS):
            yield group
            group, total = [], 0
        group.append(address)
        total += size
    yield group


def changes_of(saved: Saved, written_at: datetime) -> list[Put | Writes]:
    """Values are compared by content, since another saver's versions need not tell them apart."""
    metadata = typed_value(saved.metadata)
    versions = typed_value(saved.head)["channel_versions"]
    put = Put(
        saved.address,
        saved.parent_id,
        saved.head,
        saved.metadata,
        versions=versions,
        changed={name: saved.values.get(name) for name in versions},
        unchanged=saved.values.get,
        written_at=written_at,
        ancestors_needed=ancestors_needed(metadata),
        metadata_run=str(metadata["run_id"]) if metadata.get("run_id") else None,
        config={"metadata": metadata},
    )
    changes: list[Put | Writes] = [put, *(Writes(saved.address, task) for task in saved.writes)]
    if not saved.address.ns:
        written = [(task, [name for name, _ in writes]) for task, _, writes in saved.writes]
        status = RunStatuses().change(statuses.of_stored(saved.head, saved.values, written))
        for change in changes:
            change.status = status
    return changes
