"""The checkpoints that a workflow keeps in memory: the head of each thread, and of a few subgraphs."""

from collections import defaultdict
from datetime import datetime

from stepstore.checkpoints.records import Address, Put, Query, Saved, TaskWrites, Writes

# Workflows replay the reads that follow from this number, so changing it takes a new load format.
_MOST_SUBGRAPHS = 16


class ThreadMemory:
    def __init__(self) -> None:
        self._heads: dict[tuple[str | None, str | None], Saved | None] = {}
        self._early: dict[Address, list[TaskWrites]] = defaultdict(list)
        """Writes that came before their checkpoint, which waits for the one before it."""
        self._subgraphs: dict[tuple[str | None, str | None], None] = {}
        """The subgraphs that have a head here, the least recently written first."""
        self.loaded_at: dict[str | None, datetime] = {}
        """When each thread was last read from the store, or found to be empty."""
        self.keeps_all = False
        self.missed = 0
        """Counts the changes to subgraphs that have no head here."""

    def forget(self, thread: str) -> None:
        """Something else may have written to the thread, so its heads must be loaded again."""
        for key in [key for key in self._heads if key[0] == thread]:
            del self._heads[key]
            self._subgraphs.pop(key, None)

    def holds(self, address: Address) -> bool:
        return bool(self.find(Query.at(address)))

    def find(self, query: Query) -> list[Saved] | None:
        """The answer to a query, or None if the store has to be asked."""
        key = query.thread, query.ns
        if key not in self._heads or query.with_ancestors:
            return None
        head = self._heads[key]
        if query.id is None:
            return [head] if head else []
        return [head] if head and head.address.id == query.id else None

    def loaded(self, query: Query, found: list[Saved]) -> None:
        if query.id is None:
            self._heads.setdefault((query.thread, query.ns), found[0] if found else None)
            self._note_use(query.thread, query.ns)

    def apply(self, change: Put | Writes) -> None:
        address = change.address
        if address.ns and not self.keeps_all and (address.thread, address.ns) not in self._heads:
            self._early.pop(address, None)
            self.missed += 1
            return
        self._note_use(address.thread, address.ns)
        head = self._heads.get((address.thread, address.ns))
        if isinstance(change, Writes):
            if head and head.address == address:
                head.writes.append(change.task)
            elif not head or head.address.id < address.id:
                self._early[address].append(change.task)
            return
        inherited = head.values if head and head.address.id == change.parent_id else {}
        values = {}
        for name in change.versions:
            if name in change.changed:
                value = change.changed[name]
            else:
                value = inherited.get(name) or change.unchanged(name)
            if value:
                values[name] = value
        change.unchanged = values.get  # The activity must not touch the workflow's live objects.
        writes = head.writes if head and head.address == address else self._early.pop(address, [])
        if not head or head.address.id <= address.id:
            self._heads[address.thread, address.ns] = Saved(
                address, change.parent_id, change.head, change.metadata, values, writes
            )

    def _note_use(self, thread: str | None, ns: str | None) -> None:
        if ns and not self.keeps_all:
            self._subgraphs[thread, ns] = self._subgraphs.pop((thread, ns), None)
            if len(self._subgraphs) > _MOST_SUBGRAPHS:
                oldest = next(iter(self._subgraphs))
                del self._subgraphs[oldest], self._heads[oldest]
