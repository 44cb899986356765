"""SQL on assistants and their versions."""

from uuid import UUID

from stepstore.api_rows.records import AssistantRow, Terms
from stepstore.api_rows.repository import HAS_TERMS
from stepstore.database import Executor

_IS_IT = "(namespace, id) = (:namespace, :id)"
_SELECT = """SELECT id, a.created_at, updated_at, version, document
    FROM $_api_assistant a JOIN $_api_assistant_version USING (namespace, id, version)"""


async def get(db: Executor, namespace: str, id: UUID, terms: Terms) -> AssistantRow | None:
    row = await db.one(
        f"{_SELECT} WHERE {_IS_IT} AND terms @> CAST(:terms AS text[])",
        namespace=namespace,
        id=id,
        terms=terms,
    )
    return AssistantRow(*row) if row else None


async def matching(db: Executor, namespace: str, terms: Terms) -> list[AssistantRow]:
    rows = await db.fetch(
        f"{_SELECT} WHERE namespace = :namespace AND {HAS_TERMS if terms else 'true'}",
        namespace=namespace,
        terms=terms,
    )
    return [AssistantRow(*row) for row in rows]


async def versions(db: Executor, namespace: str, id: UUID) -> list[AssistantRow]:
    """The newest first."""
    rows = await db.fetch(
        "SELECT id, created_at, created_at, version, document FROM $_api_assistant_version "
        f"WHERE {_IS_IT} ORDER BY version DESC",
        namespace=namespace,
        id=id,
    )
    return [AssistantRow(*row) for row in rows]


async def made_by(db: Executor, user: UUID) -> list[UUID]:
    return await db.column(
        "SELECT id FROM $_api_assistant WHERE made_by = :user ORDER BY id", user=user
    )


async def add(
    db: Executor, namespace: str, id: UUID, user: UUID | None, document: bytes, terms: Terms
) -> bool:
    """False if an assistant has this id."""
    return await db.exists(
        """
        WITH added AS (
            INSERT INTO $_api_assistant (namespace, id, made_by, version, terms)
            VALUES (:namespace, :id, :user, 1, :terms) ON CONFLICT DO NOTHING RETURNING *
        )
        INSERT INTO $_api_assistant_version (namespace, id, version, document)
        SELECT namespace, id, version, :document FROM added RETURNING id
        """,
        namespace=namespace,
        id=id,
        user=user,
        document=document,
        terms=terms,
    )


async def add_version(
    db: Executor, namespace: str, old: AssistantRow, document: bytes, terms: Terms
) -> bool:
    """False if the assistant has changed since it was read."""
    return await db.exists(
        f"""
        WITH changed AS (
            UPDATE $_api_assistant SET terms = :terms, updated_at = clock_timestamp(),
                version = (SELECT max(version) + 1 FROM $_api_assistant_version WHERE {_IS_IT})
            WHERE {_IS_IT} AND updated_at = :updated_at RETURNING *
        )
        INSERT INTO $_api_assistant_version (namespace, id, version, document)
        SELECT namespace, id, version, :document FROM changed RETURNING id
        """,
        namespace=namespace,
        id=old.id,
        updated_at=old.updated_at,
        document=document,
        terms=terms,
    )


async def use_version(db: Executor, namespace: str, id: UUID, version: int, terms: Terms) -> None:
    await db.fetch(
        "UPDATE $_api_assistant SET version = :version, terms = :terms, "
        f"updated_at = clock_timestamp() WHERE {_IS_IT}",
        namespace=namespace,
        id=id,
        version=version,
        terms=terms,
    )


async def delete(db: Executor, namespace: str, id: UUID) -> None:
    """With its crons."""
    await db.fetch(
        "WITH crons AS (DELETE FROM $_api_cron WHERE (namespace, assistant) = (:namespace, :id)) "
        f"DELETE FROM $_api_assistant WHERE {_IS_IT}",
        namespace=namespace,
        id=id,
    )
