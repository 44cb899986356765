"""SQL on the sign-ins that have been ended. They are in Postgres, so that every process knows."""

from datetime import datetime
from uuid import UUID

from stepstore.database import Executor


async def add(db: Executor, sign_in: UUID, expires_at: datetime) -> None:
    await db.fetch(
        """
        WITH expired AS (DELETE FROM $_sign_out WHERE expires_at < now() - interval '1 day')
        INSERT INTO $_sign_out (id, expires_at) VALUES (:id, :expires_at) ON CONFLICT DO NOTHING
        """,
        id=sign_in,
        expires_at=expires_at,
    )


async def has_ended(db: Executor, sign_in: UUID) -> bool:
    return await db.exists("SELECT FROM $_sign_out WHERE id = :id", id=sign_in)
