"""Undoes what a workflow wrote in a past that Temporal's history does not have.

That is a failed workflow task, or all that came after the point to which Temporal was restored.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from stepstore.database import Connection, Database
from stepstore.errors import StepstoreError, VanishedError
from stepstore.history_sink.places import RunRef

# After a restore, a later task has lower event ids. So Temporal's clock decides, and event order
# only breaks ties. The first release kept no task time, but its checkpoints bear workflow time.
_LAST_TASK_AT = """coalesce(mirror_task_at, (
    SELECT max(written_at) FROM stepstore._checkpoint WHERE run = :run AND mirror_number > 0))"""
_TAKE_OVER = f"""
UPDATE stepstore._run SET mirror_number = {{number}}, mirror_task = :task,
    mirror_task_at = :task_at, previous_run = :previous_run, original_run = :original_run
WHERE id = :run AND {{condition}} AND CASE
    WHEN {_LAST_TASK_AT} <> :task_at THEN {_LAST_TASK_AT} < :task_at ELSE mirror_task <= :task END
RETURNING id
"""
ADVANCE = _TAKE_OVER.format(number=":number", condition="mirror_number < :number")
"""Returns a row if the operation may write without undoing anything first."""
_STEP_BACK = _TAKE_OVER.format(number=":number - 1", condition="true")
_UNDO = [
    f"DELETE FROM stepstore.{table} WHERE run = :run AND mirror_number >= :number"
    for table in ("_attempt", "_checkpoint_write", "_checkpoint")
]

_CUT_SHORT = "id = :ended_run AND mirror_number > :ended_with AND mirror_task_at < :task_at"
_END_EARLIER = f"""
UPDATE stepstore._run SET mirror_number = :ended_with, mirror_task_at = :task_at
WHERE {_CUT_SHORT} RETURNING id AS run, mirror_number + 1 AS number
"""

# An open run has no successor, and a closed one has only one, with its resets. Any other is from
# before a restore. The times keep a stale worker from taking the real successor for a lost one.
_STATE = f"""
WITH RECURSIVE lost AS (
    SELECT id FROM stepstore._run WHERE mirror_task_at < :task_at AND (
        previous_run = :run OR (previous_run = :previous_run AND original_run <> :original_run))
    UNION SELECT later.id FROM stepstore._run later JOIN lost ON later.previous_run = lost.id
)
SELECT (SELECT mirror_number FROM stepstore._run WHERE id = :run),
    (SELECT mirror_task_at = 'infinity' FROM stepstore._run WHERE id = :run),
    ARRAY(SELECT id FROM lost), EXISTS (SELECT FROM stepstore._run WHERE {_CUT_SHORT})
"""
# A lost run keeps its row, which refuses any worker that is still running it.
_DROP_LOST = [
    "UPDATE stepstore._run SET mirror_task_at = 'infinity', status = 'unknown', due_at = NULL, "
    "closed_at = coalesce(closed_at, now()) WHERE id = ANY (:lost)",
    *(
        f"DELETE FROM stepstore.{table} WHERE run = ANY (:lost)"
        for table in ("_attempt", "_call", "_checkpoint_write", "_checkpoint")
    ),
]


class SupersededError(StepstoreError):
    """The workflow task that issued an operation has been given up on."""

    def __init__(self) -> None:
        super().__init__("A later attempt has superseded this workflow task.")


@dataclass(frozen=True, slots=True)
class Fence:
    """A workflow's operation: its number in the run, and the workflow task that issued it."""

    run: RunRef
    number: int
    task: int
    task_at: datetime | None
    previous_run: str | None
    original_run: str | None
    handover: tuple[str, int] | None
    """The run that continued as this one, and the number of its last operation."""

    def params(self) -> dict[str, Any]:
        return {
            "run": self.run.run_id,
            "number": self.number,
            "task": self.task,
            "task_at": self.task_at,
            "previous_run": self.previous_run,
            "original_run": self.original_run,
        }


async def rewind(database: Database, fence: Fence, *, must_exist: bool) -> None:
    """Undo this run's writes from this operation on, and those of runs that Temporal has lost."""
    ended_run, ended_with = fence.handover or (None, None)
    params = fence.params() | {"ended_run": ended_run, "ended_with": ended_with}
    last_number, is_lost, lost, cut_short = await database.one(_STATE, params)
    if is_lost:
        raise SupersededError
    if last_number is None and must_exist:
        raise VanishedError("The run was removed while its checkpoint was being written.")
    repeated = must_exist or (last_number or 0) >= fence.number

    async def undo(connection: Connection) -> None:
        if repeated and not await connection.fetch(_STEP_BACK, params):
            raise SupersededError
        tails = [params] if repeated else []
        if cut_short:
            tails += map(dict, await connection.fetch(_END_EARLIER, params))
        for tail in tails:
            for statement in _UNDO:
                await connection.fetch(statement, tail)
        for statement in _DROP_LOST if lost else ():
            await connection.fetch(statement, {"lost": lost})

    if repeated or lost or cut_short:
        await database.transact(undo)
