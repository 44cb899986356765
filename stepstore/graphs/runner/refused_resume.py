"""Leaves a thread as it was, where a resume got nowhere because the graph has changed.

A subgraph finds that out only once it is called, and the run has stored its `Command` by then.
"""

from dataclasses import replace

from stepstore.checkpoints import repository
from stepstore.checkpoints.records import Change, TaskWrites, Writes
from stepstore.graph_runs.records import RunRow
from stepstore.graphs.runner.storage import GraphStorage
from stepstore.upstream.channels import ERROR, NULL_TASK_ID
from stepstore.values.plain import unpack_writes


async def take_back(storage: GraphStorage, row: RunRow, last: list[Change]) -> list[Change]:
    """Returns what is still to be stored of the run's `last` changes."""
    writes = [each for each in last if isinstance(each, Writes)]
    stored = await storage.query(repository.writes_without_checkpoint, row.session, row.id)
    if stored is None or len(writes) < len(last):
        return last
    blobs = await storage.patiently(storage.reader.read_many, stored)
    earlier = [unpack_writes(blob.content) for blob in blobs.values()]
    if any(map(_is_progress, [*earlier, *(each.task for each in writes)])):
        return last
    await storage.query(repository.undo_graph_run, row.session, row.id)
    return [replace(each, is_only_a_step=True, status=None) for each in writes if each.step]


def _is_progress(task: TaskWrites) -> bool:
    task_id, _, writes = task
    return task_id != NULL_TASK_ID and any(name != ERROR for name, _ in writes)
