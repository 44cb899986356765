"""What release 0.2's workflows have left in the store."""

from collections.abc import Collection
from datetime import datetime
from uuid import UUID

from stepstore._util.text import name_digest
from stepstore.database import Executor
from stepstore.graphs.takeover.old_workflow import WORKFLOW_TYPE
from stepstore.sessions.records import RunRef
from stepstore.storage_driver.repository import exact_name


async def writes_of_run(
    db: Executor, run: UUID, checkpoints: Collection[UUID]
) -> list[tuple[UUID, UUID]]:
    """The checkpoint and the blob of each."""
    rows = await db.fetch(
        "SELECT checkpoint, blob FROM $_checkpoint_write "
        "WHERE run = :run AND checkpoint = ANY (CAST(:checkpoints AS uuid[])) ORDER BY position",
        run=run,
        checkpoints=list(checkpoints),
    )
    return [(row[0], row[1]) for row in rows]


async def has_checkpoint_by(db: Executor, namespace: str, thread: str, at: datetime | None) -> bool:
    """Whether the thread still has one that was written by that time."""
    return await db.exists(
        "SELECT FROM $_checkpoint c JOIN $_scope s ON s.id = c.session "
        "WHERE s.digest = :thread AND c.written_at <= :at LIMIT 1",
        thread=name_digest(namespace, thread),
        at=at,
    )


async def with_predecessors(db: Executor, runs: Collection[str]) -> list[UUID]:
    """These runs, and those that continued as them."""
    return await db.column(
        """
        WITH RECURSIVE chain (run) AS (
            SELECT unnest(CAST(:runs AS uuid[]))
            UNION SELECT previous_run FROM $_fence JOIN chain USING (run) WHERE previous_run IS NOT NULL
        )
        SELECT run FROM chain
        """,
        runs=list(runs),
    )


async def open_runs_with_threads(db: Executor) -> list[tuple[str, RunRef]]:
    """The user's own, each with its namespace. This reads the tables of revision 0002."""
    rows = await db.fetch(
        """
        SELECT w.namespace, w.name, w.exact_name, r.id, r.workflow_type
        FROM $_run r JOIN $_scope w ON w.id = r.workflow
        WHERE r.due_at IS NOT NULL AND r.workflow_type IS DISTINCT FROM :remote AND (
            EXISTS (SELECT FROM $_fence WHERE run = r.id)
            OR EXISTS (SELECT FROM $_session_reader WHERE workflow = r.workflow)
            -- A call with no thread and durability="exit" has neither loaded nor written one.
            OR EXISTS (SELECT FROM $_attempt WHERE run = r.id AND checkpoint_ns LIKE 'call:%'))
        ORDER BY w.namespace, w.name
        """,
        remote=WORKFLOW_TYPE,
    )
    return [
        (row["namespace"], RunRef(exact_name(row), str(row["id"]), row["workflow_type"]))
        for row in rows
    ]
