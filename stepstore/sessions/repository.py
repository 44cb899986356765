"""SQL on namespaces, sessions, labels, holds and tombstones."""

import json
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import fields
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from sqlalchemy import delete, func, or_, select, update
from sqlalchemy.dialects.postgresql import insert

from stepstore._util.text import name_digest, sql_safe
from stepstore.database import Connection, Executor, Row, UnitOfWork
from stepstore.database.statements import among
from stepstore.database.tables import hold, namespace, scope, session
from stepstore.sessions.labels import DEFAULT_KEYS, Labels, LabelSource, merged
from stepstore.sessions.records import (
    Hold,
    RunContext,
    RunRef,
    SessionRef,
    StoredNamespace,
)
from stepstore.storage_driver.repository import STORED_ENCODED, exact_name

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


def _namespace(row: Row) -> StoredNamespace:
    return StoredNamespace(*(row[field.name] for field in fields(StoredNamespace)))


# Namespaces

_NEW_NAMESPACE = {"in_temporal": False, "has_codec": False, "restricts_copy": False}


async def list_namespaces(db: Executor) -> list[StoredNamespace]:
    return list(map(_namespace, await db.fetch(select(namespace).order_by(namespace.c.name))))


async def get_namespace(db: Executor, name: str) -> StoredNamespace | None:
    row = await db.one("SELECT * FROM $_namespace WHERE name = :name", name=name)
    return _namespace(row) if row else None


async def has_stored_anything(db: Executor, name: str) -> bool:
    return await db.exists(
        "SELECT FROM $_scope s WHERE namespace = :name "
        "AND EXISTS (SELECT FROM $_blob WHERE scope = s.id OFFSET 0) "
        "UNION ALL SELECT FROM $_memory WHERE namespace = :name LIMIT 1",
        name=name,
    )


async def has_scopes(db: Executor, name: str) -> bool:
    return await db.exists(select(scope.c.id).where(scope.c.namespace == name).limit(1))


async def note_writer(
    db: Executor, name: str, in_temporal: bool, identities: Sequence[str], replace: bool = False
) -> StoredNamespace:
    """With `replace`, these are the namespace's only identities from now on."""
    (row,) = await db.fetch(
        """
        INSERT INTO $_namespace AS n (name, in_temporal, has_codec, restricts_copy, identities)
        VALUES (:name, :in_temporal, false, false, :identities)
        ON CONFLICT (name) DO UPDATE SET in_temporal = n.in_temporal OR excluded.in_temporal,
            identities = ARRAY(SELECT DISTINCT unnest(
                CASE WHEN :replace THEN '{}' ELSE n.identities END || excluded.identities))
        RETURNING *
        """,
        name=name,
        in_temporal=in_temporal,
        identities=identities,
        replace=replace,
    )
    return _namespace(row)


async def note_visitor(db: Executor, name: str, identity: str, on_cloud: bool) -> None:
    await db.fetch(
        """
        INSERT INTO $_namespace AS n (name, in_temporal, has_codec, restricts_copy, visitors, on_cloud)
        VALUES (:name, false, false, false, ARRAY[:identity], :on_cloud)
        ON CONFLICT (name) DO UPDATE SET on_cloud = n.on_cloud OR excluded.on_cloud,
            visitors = ARRAY(SELECT DISTINCT unnest(n.visitors || excluded.visitors))
        """,
        name=name,
        identity=identity,
        on_cloud=on_cloud,
    )


def bind_namespaces(work: UnitOfWork, names: Collection[str], restricts_copy: bool) -> None:
    """A namespace's rules are set by the very statement that stores such content."""
    work.add(
        "rules",
        f"""
        UPDATE $_namespace SET has_codec = has_codec OR {STORED_ENCODED},
            restricts_copy = restricts_copy OR :restricts
        WHERE name = ANY (:names) AND ({STORED_ENCODED} > has_codec OR :restricts > restricts_copy)
        """,
        names=list(names),
        restricts=restricts_copy,
    )


def require_codec(work: UnitOfWork, name: str) -> None:
    sql = "UPDATE $_namespace SET has_codec = true WHERE name = :name AND NOT has_codec"
    work.add("rules", sql, name=name)


async def set_namespace(db: Executor, name: str, **columns: Any) -> StoredNamespace:
    """Set these columns. The namespace is created if need be."""
    new = insert(namespace).values(_NEW_NAMESPACE | columns | {"name": name})
    upsert = new.on_conflict_do_update(index_elements=["name"], set_={"name": name, **columns})
    (row,) = await db.fetch(upsert.returning(namespace))
    return _namespace(row)


async def note_backfill(db: Executor, name: str, at: datetime) -> None:
    await db.fetch(update(namespace).where(namespace.c.name == name).values(backfilled_at=at))


async def take_comparison(db: Executor, name: str, pause: timedelta) -> bool:
    """True for one caller in each `pause`."""
    last = namespace.c.compared_at
    due = or_(last.is_(None), last <= func.now() - pause)
    take = update(namespace).where(namespace.c.name == name, due).values(compared_at=func.now())
    return await db.exists(take.returning(namespace.c.name))


# Sessions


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


# Labels


def label_from_config(
    work: UnitOfWork, session_id: int, calls: Sequence[Labels], sources: Mapping[str, LabelSource]
) -> None:
    """Take the keys in `sources`, except those set from outside. The first user and tenant stand."""
    set_keys = "ARRAY(SELECT key FROM jsonb_each_text(label_sources) WHERE value = 'set')"
    # A copied thread has its source's user both as a label and as a participant, until its first call.
    owned = """ARRAY(
        SELECT key FROM unnest(CAST(:owning AS text[])) key WHERE labels ? key
            AND NOT participants @> jsonb_build_array(jsonb_build_object(key, labels -> key)))
    """
    given = f"(CAST(:labels AS jsonb) - {set_keys} - {owned})"
    origins = f"(CAST(:sources AS jsonb) - {set_keys})"
    others = f"""coalesce((
        SELECT jsonb_agg(each ORDER BY first) FROM (
            SELECT each, min(place) AS first FROM jsonb_array_elements(
                participants || CAST(:callers AS jsonb)) WITH ORDINALITY listed (each, place)
            GROUP BY each
        ) once WHERE (labels || {given}) ?| ARRAY(SELECT jsonb_object_keys(each))
            AND NOT {given} @> each AND (NOT labels @> each OR participants @> jsonb_build_array(each))
    ), '[]')"""
    callers = {(key, each[key]) for each in calls for key in DEFAULT_KEYS if key in each}
    work.add(
        "labelled",
        f"""
        UPDATE $_session SET labels = labels || {given}, label_sources = label_sources || {origins},
            participants = {others}
        WHERE id = :session
            AND NOT (labels @> {given} AND label_sources @> {origins} AND participants = {others})
        """,
        session=session_id,
        labels=json.dumps({key: text for key, text in merged(calls).items() if key in sources}),
        sources=json.dumps(sources),
        owning=DEFAULT_KEYS,
        callers=json.dumps([{key: text} for key, text in sorted(callers) if key in sources]),
    )


def _participants(condition: str) -> str:
    """The assignment that keeps `each` participant for whom a condition holds."""
    return f"""participants = coalesce(
        (SELECT jsonb_agg(each) FROM jsonb_array_elements(participants) each WHERE {condition}), '[]')
    """


async def set_labels(db: Executor, digest: UUID, labels: Labels, removed: Sequence[str]) -> bool:
    """False if there is no such session. A key that is removed loses its participants too."""
    others = _participants("NOT each ?| :removed AND NOT CAST(:labels AS jsonb) @> each")
    return await db.exists(
        f"""
        UPDATE $_session SET labels = (labels || CAST(:labels AS jsonb)) - CAST(:removed AS text[]),
            label_sources = label_sources || CAST(:sources AS jsonb), {others}
        WHERE id = (SELECT id FROM $_scope WHERE digest = :digest) RETURNING id
        """,
        digest=digest,
        labels=json.dumps(labels),
        removed=removed,
        sources=json.dumps(dict.fromkeys([*labels, *removed], "set")),
    )


async def copy_labels(db: Executor, namespace: str, source: str, target: str) -> None:
    """The target takes them until its own first call brings others. What it has `set` stays."""
    await db.fetch(
        """
        WITH taken AS (
            SELECT own.id, key, source.labels -> key AS value, replace(origin, 'set', 'named') origin
            FROM $_session source, $_session own,
                jsonb_each_text(source.label_sources) each (key, origin)
            WHERE source.id = (SELECT id FROM $_scope WHERE digest = :source)
                AND own.id = (SELECT id FROM $_scope WHERE digest = :target)
                AND own.label_sources ->> key IS DISTINCT FROM 'set'
        )
        UPDATE $_session SET
            labels = jsonb_strip_nulls(labels || (SELECT jsonb_object_agg(key, value) FROM taken)),
            label_sources = label_sources || (SELECT jsonb_object_agg(key, origin) FROM taken),
            participants = (
                SELECT participants FROM $_session JOIN $_scope USING (id) WHERE digest = :source
            ) || (
                SELECT coalesce(jsonb_agg(jsonb_build_object(key, value)), '[]') FROM taken
                WHERE key = ANY (:owning) AND value IS NOT NULL)
        WHERE id IN (SELECT id FROM taken)
        """,
        source=name_digest(namespace, source),
        target=name_digest(namespace, target),
        owning=DEFAULT_KEYS,
    )


async def labelled(
    db: Executor, namespace: str, labels: Labels, *, pruned: bool = False
) -> list[SessionRef]:
    """With `pruned`, also what remains of such sessions, unless one has since got other labels."""
    rows = await db.fetch(
        f"""
        {SESSION_REFS} WHERE namespace = :namespace AND id = ANY (ARRAY(
            SELECT id FROM $_session WHERE labels @> CAST(:labels AS jsonb)
            UNION SELECT session FROM $_pruned_label old WHERE :pruned AND labels @> :labels
                AND NOT EXISTS (
                    SELECT FROM $_session WHERE id = old.session
                        AND NOT (old.labels || labels) @> :labels)
        )) ORDER BY name
        """,
        namespace=namespace,
        labels=json.dumps(labels),
        pruned=pruned,
    )
    return list(map(session_ref, rows))


async def taken_part_in(db: Executor, namespace: str, labels: Labels) -> list[SessionRef]:
    """Those, pruned ones too, that match the labels only through one of their participants."""
    rows = await db.fetch(
        f"""
        {SESSION_REFS} WHERE namespace = :namespace AND id = ANY (ARRAY(
            SELECT id FROM (
                SELECT id, labels, participants FROM $_session
                UNION ALL SELECT session, labels, participants FROM $_pruned_label
            ) own WHERE participants <> '[]' AND NOT labels @> CAST(:labels AS jsonb) AND NOT EXISTS (
                SELECT FROM jsonb_each(:labels), jsonb_build_object(key, value) wanted
                WHERE NOT (labels @> wanted OR participants @> jsonb_build_array(wanted)))
        )) ORDER BY name
        """,
        namespace=namespace,
        labels=json.dumps(labels),
    )
    return list(map(session_ref, rows))


async def drop_default_labels(db: Executor, namespace: str, named: Sequence[str]) -> None:
    """Keep only those that a user has named or set, also of pruned sessions."""
    kept = """labels = labels - ARRAY(
        SELECT key FROM jsonb_each_text(label_sources) WHERE value = 'default' AND key <> ALL (:named))
    """
    kept += ", " + _participants(
        "each ?| CAST(:named AS text[]) OR each ?| ARRAY("
        "SELECT key FROM jsonb_each_text(label_sources) WHERE value = 'named')"
    )
    await db.fetch(
        f"""
        WITH pruned AS (
            UPDATE $_pruned_label SET {kept}
            WHERE session IN (SELECT id FROM $_scope WHERE namespace = :namespace))
        UPDATE $_session SET {kept} WHERE namespace = :namespace AND labels <> '{{}}'
        """,
        namespace=namespace,
        named=named,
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


# Holds


async def place_hold(db: Executor, session_id: int, reason: str | None) -> None:
    new = insert(hold).values(session=session_id, reason=reason and sql_safe(reason))
    kept_reason = func.coalesce(new.excluded.reason, hold.c.reason)
    await db.fetch(
        new.on_conflict_do_update(index_elements=["session"], set_={"reason": kept_reason})
    )


async def release_hold(db: Executor, session_id: int) -> None:
    await db.fetch(delete(hold).where(hold.c.session == session_id))


async def _with_callers(db: Executor, session_ids: Collection[int]) -> list[int]:
    """The thread of a remote graph that a node has called is part of that node's session."""
    return await db.column(
        """
        WITH RECURSIVE family (id) AS (
            SELECT unnest(CAST(:ids AS bigint[]))
            UNION SELECT s.id FROM family
            JOIN $_child_session c ON c.session = family.id JOIN $_scope s ON s.digest = c.parent
        ) SELECT id FROM family
        """,
        ids=list(session_ids),
    )


async def holds(db: Executor, session_ids: Collection[int] | None = None) -> list[Hold]:
    """Those that cover these sessions, or all, the oldest first."""
    query = select(hold, scope.c.namespace, scope.c.name, scope.c.exact_name).join(scope)
    if session_ids is not None:
        query = query.where(among(hold.c.session, await _with_callers(db, session_ids)))
    return [
        Hold(row["namespace"], exact_name(row), row["placed_at"], row["reason"])
        for row in await db.fetch(query.order_by(hold.c.placed_at))
    ]
