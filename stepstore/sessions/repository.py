"""SQL on sessions and their tombstones."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from uuid import UUID

from sqlalchemy import func, select, update

from stepstore._util.text import name_digest, sql_safe
from stepstore.database import Connection, Executor, Row, UnitOfWork
from stepstore.database.tables import scope, session
from stepstore.sessions.records import (
    RunContext,
    RunRef,
    SessionRef,
)
from stepstore.storage_driver.repository import exact_name

SESSION_REFS = """
SELECT s.id, s.namespace, s.name, s.exact_name, s.digest,
    EXISTS (SELECT FROM $_session WHERE id = s.id) AS is_session
FROM $_scope s
"""
"""The start of a query whose rows `session_ref` reads."""


def session_ref(row: Row) -> SessionRef:
    return SessionRef(
        row["id"], row["namespace"], exact_name(row), row["digest"], row["is_session"]
    )


async def find(db: Executor, namespace: str, name: str) -> SessionRef | None:
    row = await db.one(
        f"{SESSION_REFS} WHERE digest = :digest", digest=name_digest(namespace, name)
    )
    return session_ref(row) if row else None


async def sessions_in(db: Executor, namespace: str) -> AsyncIterator[SessionRef]:
    async for page in db.pages(
        f"{SESSION_REFS} JOIN $_session own USING (id) "
        "WHERE id > :after AND own.namespace = :namespace ORDER BY id LIMIT 500",
        -1,
        namespace=namespace,
    ):
        for row in page:
            yield session_ref(row)


async def sessions_with_steps(
    db: Executor, namespace: str, since: datetime | None, until: datetime | None
) -> list[SessionRef]:
    """Those that have a step which ran in that time."""
    # A row changes when its step ends. That time has an index, but is by another clock.
    rows = await db.fetch(
        f"""
        {SESSION_REFS} WHERE namespace = :namespace AND id = ANY (ARRAY(
            SELECT DISTINCT session FROM $_attempt
            WHERE (started_at >= coalesce(CAST(:since AS timestamptz), '-infinity')
                    OR (changed_at >= :since - interval '5 minutes' AND ended_at >= :since))
                AND started_at < coalesce(CAST(:until AS timestamptz), 'infinity')
        )) ORDER BY id
        """,
        namespace=namespace,
        since=since,
        until=until,
    )
    return list(map(session_ref, rows))


async def served_by(db: Executor, workflow: int) -> list[SessionRef]:
    """The sessions, pruned ones too, whose steps or checkpoints a workflow id has written."""
    rows = await db.fetch(
        f"""
        {SESSION_REFS} WHERE id = ANY (ARRAY(
            SELECT session FROM $_session_run
            WHERE run = ANY (ARRAY(SELECT id FROM $_run WHERE workflow = :workflow))
            UNION SELECT session FROM $_pruned_workflow WHERE workflow = :workflow
            UNION SELECT id FROM $_session WHERE id = :workflow
        )) ORDER BY name
        """,
        workflow=workflow,
    )
    return list(map(session_ref, rows))


async def first_and_last_encoded(db: Executor) -> list[int]:
    """The oldest and the newest session whose key has passed through a codec."""
    encoded = select(session.c.id).join(scope).where(scope.c.key_encoded).limit(1)
    orders = session.c.active_at.asc(), session.c.active_at.desc()
    return [found for order in orders for found in await db.column(encoded.order_by(order))]


async def register(
    db: Executor,
    context: RunContext,
    workflow_type: str | None,
    all_activities: bool,
    *,
    begun: datetime,
    at: datetime,
) -> bool:
    """Add the session and the run. False if the session was removed after the work had `begun`."""
    # The lock orders this against prune and erase, and is taken before any other.
    return await db.exists(
        """
        WITH allowed AS MATERIALIZED (
            SELECT (SELECT id FROM $_scope WHERE id = :session FOR KEY SHARE) WHERE NOT EXISTS (
                SELECT FROM $_tombstone WHERE digest = :digest AND removed_at > :begun)
        ), registered AS (
            INSERT INTO $_run AS old
                (id, session, workflow, workflow_type, started_at, all_activities, due_at)
            SELECT :run, :session, :workflow, :workflow_type, :at, :all_activities,
                CASE WHEN CAST(:workflow AS bigint) IS NOT NULL THEN now() + interval '5 seconds' END
            FROM allowed
            ON CONFLICT (id) DO UPDATE SET session = excluded.session, only_loaded = false
            WHERE old.only_loaded
        )
        INSERT INTO $_session AS old (id, namespace, active_at)
        SELECT :session, :namespace, :at FROM allowed
        ON CONFLICT (id) DO UPDATE SET active_at = greatest(old.active_at, excluded.active_at)
        RETURNING id
        """,
        session=context.session.id,
        namespace=context.session.namespace,
        digest=name_digest(context.session.namespace, context.session.name),
        run=context.run,
        workflow=context.workflow and context.workflow.id,
        workflow_type=workflow_type and sql_safe(workflow_type),
        all_activities=all_activities,
        begun=begun,
        at=at,
    )


def keep_listed(work: UnitOfWork, context: RunContext, at: datetime) -> None:
    """A write that another process's prune has overtaken must not leave rows without a session."""
    work.add(
        "listed",
        "INSERT INTO $_session (id, namespace, active_at) VALUES (:id, :namespace, :at) "
        "ON CONFLICT DO NOTHING",
        id=context.session.id,
        namespace=context.session.namespace,
        at=at,
    )


async def note_load(
    db: Executor, digest: UUID, reader: RunRef | None, workflow: int | None, all_activities: bool
) -> bool:
    """Returns whether the session has never been pruned or erased."""
    return await db.exists(
        """
        WITH loaded AS (
            UPDATE $_session SET loaded_at = now()
            WHERE id = (SELECT id FROM $_scope WHERE digest = :digest)
                AND (loaded_at IS NULL OR loaded_at < now() - interval '1 second')
        ), reader AS (
            INSERT INTO $_session_reader (session, workflow) SELECT :digest, :workflow
            WHERE CAST(:workflow AS bigint) IS NOT NULL ON CONFLICT DO NOTHING
        ), registered AS (
            INSERT INTO $_run
                (id, session, workflow, workflow_type, started_at, all_activities, due_at, only_loaded)
            SELECT :run, :workflow, :workflow, :workflow_type, now(), :all_activities,
                now() + interval '5 seconds', true
            WHERE :workflow IS NOT NULL ON CONFLICT DO NOTHING
        )
        SELECT WHERE NOT EXISTS (SELECT FROM $_tombstone WHERE digest = :digest)
        """,
        digest=digest,
        run=reader and reader.run_id,
        workflow=workflow,
        workflow_type=reader and reader.workflow_type and sql_safe(reader.workflow_type),
        all_activities=all_activities,
    )


async def add_readers(db: Executor, digests: Sequence[UUID], workflows: Sequence[int]) -> None:
    await db.fetch(
        """
        INSERT INTO $_session_reader (session, workflow)
        SELECT digest, workflow FROM unnest(CAST(:digests AS uuid[])) digest,
            unnest(CAST(:workflows AS bigint[])) workflow
        ON CONFLICT DO NOTHING
        """,
        digests=digests,
        workflows=workflows,
    )


async def has_readers(db: Executor, digest: UUID) -> bool:
    return await db.exists("SELECT FROM $_session_reader WHERE session = :id LIMIT 1", id=digest)


async def was_removed(db: Executor, digest: UUID, since: datetime | None = None) -> bool:
    return await db.exists(
        "SELECT FROM $_tombstone WHERE digest = :digest "
        "AND removed_at > coalesce(CAST(:since AS timestamptz), '-infinity')",
        digest=digest,
        since=since,
    )


async def note_cleared(db: Executor, session_id: int) -> None:
    """A trigger then keeps the content out of activity rows that are written late or again."""
    cleared = update(session).where(session.c.id == session_id)
    await db.fetch(cleared.values(cleared_at=func.clock_timestamp()))


def note_other_store(work: UnitOfWork, session_id: int, class_name: str) -> None:
    work.add(
        "other_store",
        "INSERT INTO $_other_store (session, class_name) VALUES (:id, :name) ON CONFLICT DO NOTHING",
        id=session_id,
        name=class_name,
    )


async def other_stores(db: Executor, session_ids: Sequence[int]) -> list[str]:
    return await db.column(
        "SELECT DISTINCT class_name FROM $_other_store WHERE session = ANY (:ids) ORDER BY 1",
        ids=session_ids,
    )


async def remember_workflows(db: Executor, session_id: int) -> None:
    """Note which workflows served a session, while its steps still show that."""
    await db.fetch(
        """
        INSERT INTO $_pruned_workflow (session, workflow)
        SELECT CAST(:session AS bigint), workflow FROM $_run WHERE workflow <> :session
            AND id = ANY (ARRAY(SELECT run FROM $_session_run WHERE session = :session))
        ON CONFLICT DO NOTHING
        """,
        session=session_id,
    )


async def delete_session(connection: Connection, removed: SessionRef) -> None:
    """Delete a session and its runs, and leave a tombstone. Its steps are gone already."""
    # A run that also served another session passes to that one.
    await connection.fetch(
        """
        UPDATE $_run r SET session = other.session FROM $_session_run other
        WHERE r.session = :session AND NOT r.only_loaded AND other.run = r.id
            AND other.session <> :session
            AND other.run = ANY (ARRAY(SELECT id FROM $_run WHERE session = :session))
        """,
        session=removed.id,
    )
    await connection.fetch(
        """
        WITH runs AS (DELETE FROM $_run WHERE session = :session AND NOT only_loaded),
            own AS (DELETE FROM $_session WHERE id = :session RETURNING *),
            labelled AS (
                INSERT INTO $_pruned_label AS old (session, labels, label_sources, participants)
                SELECT id, labels, label_sources, participants FROM own WHERE labels <> '{}'
                ON CONFLICT (session) DO UPDATE SET labels = old.labels || excluded.labels,
                    label_sources = old.label_sources || excluded.label_sources,
                    participants = old.participants || excluded.participants)
        INSERT INTO $_tombstone (digest, removed_at) VALUES (:digest, clock_timestamp())
        ON CONFLICT (digest) DO UPDATE SET removed_at = excluded.removed_at
        """,
        session=removed.id,
        digest=removed.digest,
    )


async def latest_blobs(
    db: Executor, scope_id: int, session_id: int, smallest: int, largest: int
) -> list[UUID]:
    """The last blobs of a scope, and of the workflows that served its session last."""
    return await db.column(
        """
        SELECT id FROM $_blob
        WHERE size BETWEEN :smallest AND :largest AND scope = ANY (CAST(:scope AS bigint) || ARRAY(
            SELECT workflow FROM $_run WHERE session = :session AND workflow <> :scope
            ORDER BY started_at DESC LIMIT 2
        ))
        ORDER BY stored_at DESC LIMIT 4
        """,
        scope=scope_id,
        session=session_id,
        smallest=smallest,
        largest=largest,
    )


async def results_after(db: Executor, blob: UUID, most: int, most_bytes: int) -> list[UUID]:
    return await db.column(
        """
        SELECT id FROM (
            SELECT b.id, sum(b.size) OVER (ORDER BY next.ended_at) AS total
            FROM (SELECT run, ended_at FROM $_attempt WHERE result = :blob LIMIT 1) this, LATERAL (
                SELECT result, ended_at FROM $_attempt
                WHERE run = this.run AND ended_at >= this.ended_at AND result <> :blob
                    AND kind = 'activity' AND NOT rejected
                ORDER BY ended_at LIMIT :most
            ) next JOIN $_blob b ON b.id = next.result
        ) sized WHERE total <= :most_bytes
        """,
        blob=blob,
        most=most,
        most_bytes=most_bytes,
    )


async def unread_sessions(
    db: Executor, namespace: str
) -> AsyncIterator[tuple[SessionRef, datetime | None]]:
    """Those that an earlier release stored, each with the time before which it lists no message."""
    async for page in db.pages(
        f"SELECT ref.*, unread_before FROM ({SESSION_REFS}) ref JOIN $_session own USING (id) "
        "WHERE id > :after AND own.namespace = :namespace AND needs_backfill "
        "ORDER BY id LIMIT 500",
        -1,
        namespace=namespace,
    ):
        for row in page:
            yield session_ref(row), row["unread_before"]


async def await_backfill(db: Executor, namespace: str) -> bool:
    query = "SELECT FROM $_session WHERE needs_backfill AND namespace = :namespace LIMIT 1"
    return await db.exists(query, namespace=namespace)


async def note_read(db: Executor, session_id: int) -> None:
    await db.fetch(
        update(session)
        .where(session.c.id == session_id)
        .values(unread_before=None, needs_backfill=False)
    )
