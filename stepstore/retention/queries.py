"""SQL that looks across the other packages' tables, to plan what their owners are to delete."""

import json
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import asdict
from datetime import datetime
from uuid import UUID

from stepstore.database import Connection, Executor
from stepstore.history_sink.repository import HAS_COPY
from stepstore.memories.repository import IS_ENCODED
from stepstore.retention.records import (
    BlobToVerify,
    ClaimHolder,
    ErasedSize,
    EraseTargets,
    SessionUse,
    ThreadHead,
)
from stepstore.sessions.labels import Labels
from stepstore.sessions.records import INPUT_KINDS, SessionRef
from stepstore.sessions.repository import SESSION_REFS, session_ref
from stepstore.storage_driver.repository import exact_name

# gc


async def orphans(db: Executor, cutoff: datetime) -> AsyncIterator[dict[str, int]]:
    """Pages of the objects that have no blob, each with its size."""
    query = """
        SELECT url, size FROM $_object o
        WHERE url > :after AND noted_at <= :cutoff
            AND NOT EXISTS (SELECT FROM $_blob WHERE object = o.url OFFSET 0)
        ORDER BY url LIMIT 1000
        """
    async for page in db.pages(query, "", cutoff=cutoff):
        yield {row["url"]: row["size"] for row in page}


async def lock_unused_scopes(connection: Connection) -> list[int]:
    """A workflow's scope stays while Temporal has a run of it, and a pruned session's while
    it is the writer of a memory. Erase finds those through the scope.
    """
    return await connection.column(
        """
        SELECT id FROM $_scope s WHERE NOT EXISTS (SELECT FROM $_session WHERE id = s.id)
            AND NOT EXISTS (SELECT FROM $_blob WHERE scope = s.id)
            AND NOT EXISTS (SELECT FROM $_run WHERE workflow = s.id)
            AND NOT EXISTS (SELECT FROM $_run WHERE session = s.id)
            AND NOT EXISTS (SELECT FROM $_checkpoint_write WHERE session = s.id)
            AND NOT EXISTS (SELECT FROM $_hold WHERE session = s.id)
            AND NOT EXISTS (SELECT FROM $_memory_writer WHERE session = s.id)
            AND NOT EXISTS (SELECT FROM $_pruned_workflow WHERE session = s.id)
            AND NOT EXISTS (SELECT FROM $_holder WHERE name_digest = s.digest AND kind = 'run')
            AND NOT EXISTS (
                SELECT FROM $_session_reader reader JOIN $_scope w ON w.id = reader.workflow
                JOIN $_holder h ON h.name_digest = w.digest AND h.kind = 'run'
                WHERE reader.session = s.digest)
        FOR UPDATE SKIP LOCKED
        """
    )


# prune

_HAS_CONTENT = f"({HAS_COPY} OR num_nonnulls(input, result, details) > 0)"
_SESSION_HAS_CONTENT = f"""(
    EXISTS (SELECT FROM $_attempt WHERE session = s.id AND {_HAS_CONTENT} OFFSET 0)
    OR EXISTS (SELECT FROM $_run WHERE session = s.id AND error LIKE '%: %' OFFSET 0)
    OR EXISTS (SELECT FROM $_thread WHERE session = s.id AND error LIKE '%: %' OFFSET 0)
    OR EXISTS (SELECT FROM $_graph_run WHERE session = s.id AND NOT is_cleared OFFSET 0)
    OR EXISTS (SELECT FROM $_stream WHERE session = s.id OFFSET 0)
    OR EXISTS (SELECT FROM $_call WHERE session = s.id OFFSET 0))
"""
"""True of a session `s` that has content outside its checkpoints, even just an input or an error."""


async def last_uses(
    db: Executor,
    namespace: str | None,
    labels: Labels | None,
    *,
    whole: bool,
    content: bool,
    keep: int,
) -> AsyncIterator[tuple[int, datetime]]:
    """Each session that has something to prune, with a time no later than its last use.

    What there is to prune is the `whole` session, its `content`, or more checkpoints than `keep`.
    """
    labelled = "AND labels @> CAST(:labels AS jsonb)" if labels else ""
    async for page in db.pages(
        f"""
        SELECT id, greatest(active_at, loaded_at) FROM $_session s WHERE id > :after {labelled}
            AND (CAST(:namespace AS text) IS NULL OR namespace = :namespace)
            AND (:whole OR EXISTS (SELECT FROM $_checkpoint WHERE session = s.id OFFSET :keep)
                OR (:content AND {_SESSION_HAS_CONTENT}))
        ORDER BY id LIMIT 1000
        """,
        -1,
        namespace=namespace,
        labels=json.dumps(labels),
        whole=whole,
        content=content,
        keep=keep,
    ):
        for session, used_at in page:
            yield session, used_at


async def session_use(db: Executor, session: int) -> SessionUse | None:
    row = await db.one(
        f"""
        SELECT s.*,
            EXISTS (
                SELECT FROM $_run WHERE due_at IS NOT NULL
                    AND id = ANY (ARRAY(SELECT run FROM $_session_run WHERE session = :session))
            ) OR EXISTS (
                SELECT FROM $_session_reader reader JOIN $_run r USING (workflow)
                WHERE reader.session = s.digest AND r.due_at IS NOT NULL
            ) OR EXISTS (
                SELECT FROM $_graph_run WHERE session = :session AND ended_at IS NULL
                UNION ALL SELECT FROM $_api_run WHERE session = :session AND call IS NOT NULL
                UNION ALL SELECT FROM $_api_cron
                WHERE session = :session AND is_enabled AND next_at IS NOT NULL
            ) AS is_open,
            greatest(s.last_active_at, s.loaded_at) AS used_at,
            (SELECT count(*) FROM $_attempt_status WHERE session = :session AND is_final
                AND {_HAS_CONTENT}
            ) AS steps_with_content, {_SESSION_HAS_CONTENT} AS has_content,
            (SELECT coalesce(sum(pg_column_size(delta)), 0) FROM $_attempt WHERE session = :session)
                + (SELECT coalesce(sum(stored_size), 0) FROM $_sized_blob
                    WHERE id = ANY (ARRAY(SELECT blob FROM $_pin WHERE session = :session))) AS bytes
        FROM $_session_summary s WHERE id = :session
        """,
        session=session,
    )
    if row is None:
        return None
    ref = SessionRef(session, row["namespace"], exact_name(row, "session_id"), row["digest"], True)
    return SessionUse(ref, *(row[name] for name in SessionUse.__slots__[1:]))


async def thread_head(db: Executor, session: int) -> ThreadHead | None:
    # Only the root graph's checkpoint is read, since it also shows an interrupt in a subgraph.
    row = await db.one(
        """
        SELECT c.document, ARRAY(
            SELECT blob FROM $_checkpoint_write
            WHERE session = :session AND checkpoint = c.ref ORDER BY position
        ) AS writes, EXISTS (
            SELECT FROM $_attempt_status WHERE session = :session AND is_final
                AND CAST(checkpoint_id AS text) >= c.id
                AND status IN ('failed', 'timed_out', 'cancelled')
        ) AS cut_short, (SELECT status FROM $_thread WHERE session = :session)
        FROM (
            SELECT * FROM $_checkpoint WHERE session = :session AND ns = ''
            ORDER BY id DESC LIMIT 1
        ) c
        """,
        session=session,
    )
    return ThreadHead(*row) if row else None


# erase

_SERVED = "ARRAY(SELECT run FROM $_session_run WHERE session = ANY (:sessions))"
_OWNED = "ARRAY(SELECT id FROM $_blob WHERE scope = ANY (:scopes))"


async def hides_user_labels(db: Executor, namespace: str) -> bool:
    """Whether a namespace has a codec or `redact`, and sessions of which none has a `user_id`."""
    return await db.exists(
        """
        SELECT FROM $_namespace WHERE name = :name AND (has_codec OR restricts_copy)
            AND NOT (SELECT bool_or(labels ? 'user_id') FROM $_session WHERE namespace = :name)
        """,
        name=namespace,
    )


async def scopes_to_erase(db: Executor, erased: EraseTargets) -> list[SessionRef]:
    """Those of the sessions, and of each workflow that served or loaded one."""
    rows = await db.fetch(
        f"""
        {SESSION_REFS} WHERE id = ANY (
            :sessions || ARRAY(SELECT workflow FROM $_run WHERE id = ANY ({_SERVED}))
            || ARRAY(SELECT workflow FROM $_pruned_workflow WHERE session = ANY (:sessions))
            || ARRAY(SELECT workflow FROM $_session_reader WHERE session = ANY (:digests)))
        """,
        **asdict(erased),
    )
    return list(map(session_ref, rows))


async def runs_to_erase(db: Executor, erased: EraseTargets) -> set[ClaimHolder]:
    rows = await db.fetch(
        """
        SELECT r.id, w.name, w.exact_name FROM $_run r JOIN $_scope w ON w.id = r.workflow
        WHERE r.workflow = ANY (:scopes)
        """,
        **asdict(erased),
    )
    return {ClaimHolder("run", exact_name(row), str(row["id"])) for row in rows}


async def others_served(db: Executor, erased: EraseTargets) -> list[tuple[ClaimHolder, str]]:
    """Each other session that one of the workflows has served, with the run that did."""
    rows = await db.fetch(
        """
        SELECT s.name, s.exact_name, w.name AS workflow, r.id AS run
        FROM $_run r JOIN $_scope w ON w.id = r.workflow,
            LATERAL (SELECT session FROM $_session_run WHERE run = r.id OFFSET 0) served
            JOIN $_scope s ON s.id = served.session
        WHERE r.workflow = ANY (:scopes) AND s.id <> ALL (:sessions)
        UNION SELECT name, exact_name, name, NULL FROM $_scope
        WHERE id = ANY (:scopes) AND id <> ALL (:sessions) AND id IN (SELECT id FROM $_session)
        UNION SELECT s.name, s.exact_name, w.name, NULL FROM $_pruned_workflow pruned
            JOIN $_scope s ON s.id = pruned.session JOIN $_scope w ON w.id = pruned.workflow
        WHERE w.id = ANY (:scopes) AND s.id <> ALL (:sessions)
        """,
        **asdict(erased),
    )
    return [
        (ClaimHolder("run", r["workflow"], str(r["run"] or "any")), exact_name(r)) for r in rows
    ]


async def others_loaded(db: Executor, erased: EraseTargets) -> list[tuple[str, str]]:
    """Pairs of an erased workflow's id, and a session that it has loaded and that is not erased."""
    # A workflow that served an erased session goes with it, whatever else it has loaded. One that
    # only loaded threads belongs to all of those.
    rows = await db.fetch(
        f"""
        SELECT s.name, s.exact_name, w.name AS workflow FROM $_session_reader reader
        JOIN $_scope s ON s.digest = reader.session JOIN $_scope w ON w.id = reader.workflow
        WHERE w.id = ANY (:scopes) AND s.id <> ALL (:sessions) AND s.id IN (SELECT id FROM $_session)
            AND w.id <> ALL (:sessions)
            AND w.id NOT IN (SELECT workflow FROM $_pruned_workflow WHERE session = ANY (:sessions))
            AND NOT EXISTS (SELECT FROM $_run WHERE workflow = w.id AND id = ANY ({_SERVED}))
        """,
        **asdict(erased),
    )
    return [(row["workflow"], exact_name(row)) for row in rows]


async def surviving_dependents(db: Executor, erased: EraseTargets) -> list[UUID]:
    """The blobs of other scopes that depend on the erased ones."""
    return await db.column(
        f"""
        SELECT DISTINCT b.id FROM $_blob_dependency link JOIN $_blob b ON b.id = link.blob
        WHERE link.base = ANY ({_OWNED}) AND b.scope <> ALL (:scopes)
        """,
        **asdict(erased),
    )


async def others_pinning(db: Executor, erased: EraseTargets) -> list[str]:
    """Other sessions that pin the erased blobs."""
    rows = await db.fetch(
        f"""
        SELECT name, exact_name FROM $_scope WHERE id <> ALL (:scopes)
            AND id IN (SELECT session FROM $_pin WHERE blob = ANY ({_OWNED}))
        """,
        **asdict(erased),
    )
    return list(map(exact_name, rows))


async def is_unfinished(db: Executor, erased: EraseTargets) -> bool:
    """Whether an earlier erase deleted the rows, and may have left S3 objects in the trash."""
    return await db.exists(
        """
        SELECT FROM $_trash
        WHERE CAST(:digests AS uuid[]) <@ ARRAY(
                SELECT digest FROM $_tombstone WHERE digest = ANY (:digests))
            AND NOT EXISTS (SELECT FROM $_scope WHERE digest = ANY (:digests))
        LIMIT 1
        """,
        **asdict(erased),
    )


async def measure(db: Executor, erased: EraseTargets) -> ErasedSize:
    (row,) = await db.fetch(
        """
        SELECT count(*) AS blobs, coalesce(sum(stored_size), 0) AS bytes,
            (SELECT count(*) FROM $_attempt_status WHERE session = ANY (:sessions) AND is_final)
                AS steps,
            (SELECT count(*) FROM $_checkpoint WHERE session = ANY (:sessions)) AS checkpoints
        FROM $_sized_blob WHERE scope = ANY (:scopes)
        """,
        **asdict(erased),
    )
    return ErasedSize(*row)


# verify and rekey


async def missing_blobs(db: Executor) -> list[UUID]:
    return await db.column("""
        SELECT DISTINCT wanted.id FROM (
            SELECT blob FROM $_mark UNION ALL SELECT blob FROM $_pin
            UNION ALL SELECT base FROM $_blob_dependency
        ) wanted (id) WHERE NOT EXISTS (SELECT FROM $_blob WHERE id = wanted.id)
        """)


async def with_dependents(db: Executor, blobs: Sequence[UUID]) -> list[UUID]:
    return await db.column(
        """
        WITH RECURSIVE lost (id) AS (
            SELECT unnest(CAST(:ids AS uuid[]))
            UNION SELECT link.blob FROM lost,
                LATERAL (SELECT blob FROM $_blob_dependency WHERE base = lost.id OFFSET 0) link
        ) SELECT id FROM lost
        """,
        ids=blobs,
    )


async def runs_pinning(db: Executor, blobs: Sequence[UUID]) -> set[ClaimHolder]:
    rows = await db.fetch(
        """
        SELECT DISTINCT r.id, w.name, w.exact_name FROM $_attempt a
        JOIN $_run r ON r.id = a.run JOIN $_scope w ON w.id = r.workflow
        WHERE a.input = ANY (:ids) OR a.result = ANY (:ids)
        """,
        ids=blobs,
    )
    return {ClaimHolder("run", exact_name(row), str(row["id"])) for row in rows}


async def sessions_pinning(db: Executor, blobs: Sequence[UUID]) -> list[str]:
    rows = await db.fetch(
        """
        SELECT name, exact_name FROM $_scope
        WHERE id IN (SELECT session FROM $_pin WHERE blob = ANY (:ids))
        """,
        ids=blobs,
    )
    return list(map(exact_name, rows))


async def scope_ids(db: Executor) -> AsyncIterator[list[int]]:
    async for page in db.pages(
        "SELECT id FROM $_scope WHERE id > :after ORDER BY id LIMIT 1000", -1
    ):
        yield [scope for (scope,) in page]


async def blobs_to_verify(db: Executor, scope: int, deep: bool) -> list[BlobToVerify]:
    """In the order of their writing, so that each finds its base in the reader's cache."""
    rows = await db.fetch(
        """
        SELECT id, object, (
            SELECT CAST(codec_context AS text) FROM $_attempt
            WHERE :deep AND (input = b.id OR result = b.id) AND codec_context IS NOT NULL LIMIT 1
        ) AS context
        FROM $_blob b WHERE scope = :id ORDER BY stored_at
        """,
        id=scope,
        deep=deep,
    )
    return [BlobToVerify(blob, url, context and json.loads(context)) for blob, url, context in rows]


async def is_unchanged(db: Executor, blob: BlobToVerify) -> bool:
    query = "SELECT FROM $_blob WHERE id = :id AND object IS NOT DISTINCT FROM :url"
    return await db.exists(query, id=blob.id, url=blob.url)


async def count_plain(db: Executor, namespaces: Collection[str]) -> tuple[int, int, int]:
    """How many copies, bodies and keys have not passed through a codec.

    Copies are those of steps and memories, and the errors of runs and threads. Inputs count as one,
    if no step has any. Bodies are those of blobs and memories.
    """
    ((copies, bodies, keys),) = await db.fetch(
        f"""
        WITH scopes AS (SELECT id, key_encoded FROM $_scope WHERE namespace = ANY (:namespaces))
        SELECT
            (SELECT greatest(count(*) FILTER (WHERE kind <> ALL (:inputs)), least(count(*), 1))
                FROM $_attempt WHERE session IN (SELECT id FROM scopes) AND {HAS_COPY})
            + (SELECT count(*) FROM (
                SELECT session, error FROM $_run UNION ALL SELECT session, error FROM $_thread
            ) ended WHERE session IN (SELECT id FROM scopes) AND error LIKE '%: %')
            + (SELECT count(plain_copy) FROM $_memory WHERE namespace = ANY (:namespaces)),
            (SELECT count(*) FROM $_blob WHERE scope IN (SELECT id FROM scopes) AND NOT encoded)
            + (SELECT count(*) FROM $_memory WHERE namespace = ANY (:namespaces) AND NOT {IS_ENCODED}),
            (SELECT count(*) FROM scopes WHERE NOT key_encoded)
        """,
        namespaces=namespaces,
        inputs=INPUT_KINDS,
    )
    return copies, bodies, keys


async def count_encoded(db: Executor, namespace: str) -> int:
    """How many blobs and memories only the codec can read."""
    count: int = await db.value(
        f"""
        SELECT count(*) + (SELECT count(*) FROM $_memory WHERE namespace = :name AND {IS_ENCODED})
        FROM $_blob b JOIN $_scope s ON s.id = b.scope
        WHERE s.namespace = :name AND (b.encoded OR s.key_encoded)
        """,
        name=namespace,
    )
    return count
