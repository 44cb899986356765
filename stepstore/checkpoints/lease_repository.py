"""SQL on the leases of the calls that `once` is making. Postgres's clock decides their expiry."""

from collections.abc import Collection
from datetime import timedelta
from uuid import UUID

from stepstore.database import Executor, UnitOfWork

_RELEASE = "DELETE FROM $_call_lease WHERE session = :scope AND name = :name AND owner = :owner"


async def take(db: Executor, scope: int, name: UUID, owner: UUID, length: timedelta) -> bool:
    """False if another owner's lease is live. It also deletes those that dead holders have left."""
    return await db.exists(
        """
        WITH swept AS (
            DELETE FROM $_call_lease WHERE (session, name) IN (
                SELECT session, name FROM $_call_lease
                WHERE expires_at < now() AND (session, name) <> (:scope, :name)
                FOR UPDATE SKIP LOCKED))
        INSERT INTO $_call_lease AS old (session, name, owner, expires_at)
        VALUES (:scope, :name, :owner, clock_timestamp() + :length)
        ON CONFLICT (session, name) DO UPDATE
        SET owner = excluded.owner, expires_at = excluded.expires_at
        WHERE old.owner = excluded.owner OR old.expires_at < clock_timestamp()
        RETURNING 1
        """,
        scope=scope,
        name=name,
        owner=owner,
        length=length,
    )


async def renew(db: Executor, owners: Collection[UUID], length: timedelta) -> None:
    await db.fetch(
        "UPDATE $_call_lease SET expires_at = clock_timestamp() + :length "
        "WHERE owner = ANY (:owners)",
        owners=list(owners),
        length=length,
    )


async def release(db: Executor, scope: int, name: UUID, owner: UUID) -> None:
    await db.fetch(_RELEASE, scope=scope, name=name, owner=owner)


def add_release(work: UnitOfWork, scope: int, name: UUID, owner: UUID) -> None:
    work.add("released", _RELEASE, scope=scope, name=name, owner=owner)
