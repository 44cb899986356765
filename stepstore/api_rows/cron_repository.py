"""SQL on crons."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from uuid import UUID

from stepstore.api_rows.records import CronRow, Page, Terms
from stepstore.api_rows.repository import PAGE, order_of
from stepstore.database import Executor

_COLUMNS = ", ".join(field.name for field in fields(CronRow))
_SORTED_BY = {
    "cron_id": "id",
    "assistant_id": "assistant",
    "thread_id": "thread",
    "created_at": "created_at",
    "updated_at": "updated_at",
    "next_run_date": "next_at",
    "end_time": "end_time",
}
_MATCHING = """FROM $_api_cron WHERE namespace = :namespace AND terms @> CAST(:terms AS text[])
    AND (CAST(:id AS uuid) IS NULL OR id = :id) AND coalesce(assistant = :assistant, true)
    AND (CAST(:thread AS uuid) IS NULL OR thread = :thread)
    AND coalesce(is_enabled = :is_enabled, true)"""


@dataclass(frozen=True, slots=True)
class CronFilter:
    namespace: str
    terms: Terms
    id: UUID | None = None
    assistant: UUID | None = None
    thread: UUID | None = None
    is_enabled: bool | None = None


async def search(db: Executor, wanted: CronFilter, page: Page) -> list[CronRow]:
    rows = await db.fetch(
        f"SELECT {_COLUMNS} {_MATCHING} {order_of(page, _SORTED_BY)} {PAGE}",
        **asdict(wanted),
        limit=page.limit,
        offset=page.offset,
    )
    return [CronRow(*row) for row in rows]


async def count(db: Executor, wanted: CronFilter) -> int:
    return int(await db.value(f"SELECT count(*) {_MATCHING}", **asdict(wanted)))


async def add(db: Executor, namespace: str, cron: CronRow, terms: Terms) -> None:
    values = ", ".join(f":{field.name}" for field in fields(CronRow))
    await db.fetch(
        f"INSERT INTO $_api_cron (namespace, terms, {_COLUMNS}) "
        f"VALUES (:namespace, :terms, {values}) ON CONFLICT DO NOTHING",
        **asdict(cron),
        namespace=namespace,
        terms=terms,
    )


async def replace(db: Executor, old: CronRow, new: CronRow, terms: Terms) -> bool:
    """False if it has been changed since it was read."""
    return await db.exists(
        """
        UPDATE $_api_cron SET updated_at = :updated_at, next_at = :next_at, end_time = :end_time,
            is_enabled = :is_enabled, document = :document, terms = :terms, runs_as = :runs_as
        WHERE id = :id AND updated_at = :before RETURNING id
        """,
        **asdict(new),
        before=old.updated_at,
        terms=terms,
    )


async def delete(db: Executor, id: UUID) -> None:
    await db.fetch("DELETE FROM $_api_cron WHERE id = :id", id=id)


async def count_of_user(db: Executor, user: UUID | None) -> int:
    return int(await db.value("SELECT count(*) FROM $_api_cron WHERE runs_as = :user", user=user))


async def delete_of_user(db: Executor, user: UUID | None) -> None:
    await db.fetch("DELETE FROM $_api_cron WHERE runs_as = :user", user=user)


async def due(db: Executor, namespace: str, graphs: Sequence[str], limit: int) -> list[CronRow]:
    rows = await db.fetch(
        f"SELECT {_COLUMNS} FROM $_api_cron WHERE is_enabled AND next_at <= now() "
        "AND namespace = :namespace AND graph = ANY (:graphs) ORDER BY next_at LIMIT :limit",
        namespace=namespace,
        graphs=graphs,
        limit=limit,
    )
    return [CronRow(*row) for row in rows]


async def move_on(db: Executor, cron: CronRow, next_at: datetime | None) -> None:
    """Unless another process has, or the cron has been changed since it was read."""
    await db.fetch(
        "UPDATE $_api_cron SET next_at = :next_at WHERE id = :id AND next_at = :fired",
        id=cron.id,
        fired=cron.next_at,
        next_at=next_at,
    )
