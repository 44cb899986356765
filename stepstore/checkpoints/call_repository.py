"""SQL on the results that `once` has recorded."""

from uuid import UUID

from stepstore.database import Executor, UnitOfWork


async def find_call(
    db: Executor, session: int, in_task: UUID, run: UUID, in_activity: UUID
) -> UUID | None:
    found: UUID | None = await db.value(
        "SELECT blob FROM $_call WHERE session = :session AND name = :in_task "
        "UNION ALL SELECT blob FROM $_call WHERE run = :run AND name = :in_activity LIMIT 1",
        session=session,
        in_task=in_task,
        run=run,
        in_activity=in_activity,
    )
    return found


def add_call(
    work: UnitOfWork,
    run: UUID,
    name: UUID,
    blob: UUID,
    session: int | None,
    started_from: str | None,
) -> None:
    work.add(
        "recorded",
        "INSERT INTO $_call (run, name, blob, session, checkpoint) "
        "VALUES (:run, :name, :blob, :session, :checkpoint) ON CONFLICT DO NOTHING",
        run=run,
        name=name,
        blob=blob,
        session=session,
        checkpoint=started_from,
    )


async def delete_calls(db: Executor, session: int) -> None:
    """An ordinary activity's calls are in no thread, and its retry needs them while its run is open."""
    await db.fetch(
        """
        DELETE FROM $_call WHERE session = :session OR (session IS NULL AND run = ANY (ARRAY(
            SELECT id FROM $_run WHERE due_at IS NULL
                AND id = ANY (ARRAY(SELECT run FROM $_session_run WHERE session = :session)))))
        """,
        session=session,
    )


async def delete_finished_calls(db: Executor) -> None:
    # A retry reads a call while its run is open, and a resume until the thread has moved past its
    # checkpoint. Outside a workflow, that checkpoint may not have been written yet.
    await db.fetch(
        """
        DELETE FROM $_call c USING $_run r WHERE r.id = c.run AND r.due_at IS NULL AND CASE
            WHEN c.checkpoint IS NULL THEN true
            WHEN EXISTS (SELECT FROM $_checkpoint
                WHERE (session, ns, id) = (c.session, '', c.checkpoint))
            THEN EXISTS (SELECT FROM $_checkpoint
                WHERE (session, ns, parent_id) = (c.session, '', c.checkpoint))
            ELSE r.workflow IS NOT NULL OR EXISTS (SELECT FROM $_checkpoint
                WHERE (session, ns) = (c.session, '') AND id > c.checkpoint)
        END
        """
    )
