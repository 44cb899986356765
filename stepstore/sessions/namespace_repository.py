"""SQL on namespaces: their rules, and who has written to them."""

from collections.abc import Collection, Sequence
from dataclasses import fields
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import func, or_, select, update
from sqlalchemy.dialects.postgresql import insert

from stepstore.database import Executor, Row, UnitOfWork
from stepstore.database.tables import namespace, scope
from stepstore.sessions.records import (
    StoredNamespace,
)
from stepstore.storage_driver.repository import STORED_ENCODED


def _namespace(row: Row) -> StoredNamespace:
    return StoredNamespace(*(row[field.name] for field in fields(StoredNamespace)))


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
