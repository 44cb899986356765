"""A stored checkpoint as the changes that write it again, elsewhere."""

from datetime import datetime

from stepstore.checkpoints import statuses
from stepstore.checkpoints.base import ancestors_needed
from stepstore.checkpoints.records import Put, RunStatuses, Saved, Writes
from stepstore.values.plain import typed_value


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
