"""Undoes what a workflow wrote in a past that Temporal's history does not have.

That is a failed workflow task, or all that came after the point to which Temporal was restored.
A run numbers its operations, and its fence holds the last number that was written. An operation
whose number is not above that is a repeat, so what was written from that number on must go.
"""

from uuid import UUID

from stepstore.checkpoints import repository
from stepstore.checkpoints.records import Fence
from stepstore.database import Connection, Database
from stepstore.errors import StepstoreError
from stepstore.history_sink import repository as steps
from stepstore.sessions import run_repository


class SupersededError(StepstoreError):
    """The workflow task that issued an operation has been given up on."""

    def __init__(self) -> None:
        super().__init__("A later attempt has superseded this workflow task.")


async def rewind(database: Database, fence: Fence, *, refused: bool) -> bool:
    """Undo this run's writes from this operation on, and those of runs that Temporal has lost.

    `refused` says that the fence has just refused the operation. Returns whether it undid any.
    """
    state = await repository.fence_state(database, fence)
    if state.is_lost:
        raise SupersededError
    repeated = refused or state.last_sequence >= fence.sequence

    async def undo(connection: Connection) -> None:
        if repeated:
            if not await repository.move_fence_back(connection, fence):
                raise SupersededError
            await _undo_from(connection, fence.run.run_id, fence.sequence)
        if fence.handover and await repository.cut_predecessor_short(connection, fence):
            await _undo_from(connection, fence.handover[0], fence.handover[1] + 1)
        if state.lost_runs:
            await run_repository.abandon_runs(connection, state.lost_runs)
            await steps.delete_steps_of_runs(connection, state.lost_runs)
            await repository.drop_lost_runs(connection, state.lost_runs)

    if undoes := bool(repeated or state.lost_runs or state.predecessor_cut_short):
        await database.transact(undo)
    return undoes


async def _undo_from(connection: Connection, run_id: str, sequence: int) -> None:
    await steps.undo_saver_steps(connection, UUID(run_id), sequence)
    await repository.undo_writes(connection, UUID(run_id), sequence)
