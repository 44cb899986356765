"""The checkpoints that a workflow keeps in memory: only the head of each thread."""

from collections import defaultdict

from stepstore.checkpoints.reader import Query
from stepstore.checkpoints.records import Address, Put, Saved, TaskWrites, Writes


class ThreadMemory:
    def __init__(self) -> None:
        self._heads: dict[tuple[str | None, str | None], Saved | None] = {}
        self._early: dict[Address, list[TaskWrites]] = defaultdict(list)
        """Writes that came before their checkpoint, which waits for the one before it."""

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

    def apply(self, change: Put | Writes) -> None:
        address = change.address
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
