"""SQL on the labels and participants of sessions."""

import json
from collections.abc import Mapping, Sequence
from uuid import UUID

from stepstore._util.text import name_digest
from stepstore.database import Executor, UnitOfWork
from stepstore.sessions.labels import DEFAULT_KEYS, Labels, LabelSource, merged
from stepstore.sessions.records import (
    SessionRef,
)
from stepstore.sessions.repository import SESSION_REFS, session_ref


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
