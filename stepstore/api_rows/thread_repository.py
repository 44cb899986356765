"""SQL on the API's threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from uuid import UUID

from stepstore._util.text import name_digest
from stepstore.api_rows.records import Page, Terms, ThreadRow, ThreadStatus
from stepstore.api_rows.repository import HAS_TERMS, PAGE, order_of
from stepstore.database import Executor, UnitOfWork

# Subqueries, so that Postgres works them out only for the rows that it returns or filters by them.
_LAST_RUN = """FROM $_graph_run WHERE session = t.session AND status <> 'rolled_back'
    AND (started_at IS NOT NULL OR status = 'terminated') AND NOT is_cleared
    AND (method = 'run' OR status = 'completed') ORDER BY position DESC LIMIT 1"""
_HEAD = "FROM $_checkpoint c WHERE c.session = t.session AND ns = '' ORDER BY c.id DESC LIMIT 1"
_DELAYED = "FROM $_api_run WHERE session = t.session AND call IS NOT NULL"
# A copy is made without its graph, so it may be waiting with no next nodes named.
_STATUS = f"""CASE
    WHEN EXISTS (SELECT FROM $_graph_run WHERE session = t.session AND ended_at IS NULL OFFSET 0)
        OR EXISTS (SELECT {_DELAYED} OFFSET 0) THEN 'busy'
    ELSE coalesce((
        SELECT CASE WHEN method <> 'run' THEN NULL WHEN status = 'completed' THEN 'idle'
            WHEN status IN ('failed', 'terminated') THEN 'error' ELSE 'interrupted' END {_LAST_RUN}
    ), (
        SELECT 'interrupted' FROM $_thread
        WHERE session = t.session AND (next_nodes <> '{{}}' OR status = 'waiting')
    ), 'idle') END"""
_STATE_UPDATED_AT = f"coalesce((SELECT written_at {_HEAD}), created_at)"
_COLUMNS = f"""id, session, created_at, updated_at, {_STATE_UPDATED_AT} AS written_at,
    is_temporary, document, {_STATUS}, (SELECT count(*) {_DELAYED}),
    (SELECT graph {_LAST_RUN}),
    (SELECT assistant FROM $_api_run WHERE session = t.session ORDER BY created_at DESC LIMIT 1),
    (SELECT c.id {_HEAD}) AS head,
    (SELECT (SELECT max(position) FROM $_checkpoint_write w
        WHERE (w.session, w.checkpoint) = (c.session, c.ref)) {_HEAD})"""
_SORTED_BY = {
    "thread_id": "id",
    "status": f"({_STATUS})",
    "created_at": "created_at",
    "updated_at": "updated_at",
    "state_updated_at": _STATE_UPDATED_AT,
}


@dataclass(frozen=True, slots=True)
class ThreadFilter:
    namespace: str
    terms: Terms
    ids: Sequence[UUID] | None = None
    status: ThreadStatus | None = None

    @property
    def sql(self) -> str:
        conditions = {
            "namespace = :namespace AND document IS NOT NULL AND NOT is_temporary": True,
            HAS_TERMS: self.terms,
            "id = ANY (:ids)": self.ids is not None,
            f"{_STATUS} = :status": self.status,
        }
        where = " AND ".join(condition for condition, applies in conditions.items() if applies)
        return f"FROM $_api_thread t WHERE {where}"

    @property
    def params(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__slots__}


async def get(db: Executor, namespace: str, id: UUID, terms: Terms) -> ThreadRow | None:
    row = await db.one(
        f"SELECT {_COLUMNS} FROM $_api_thread t WHERE (namespace, id) = (:namespace, :id) "
        "AND document IS NOT NULL AND terms @> CAST(:terms AS text[])",
        namespace=namespace,
        id=id,
        terms=terms,
    )
    return ThreadRow(*row) if row else None


async def search(db: Executor, wanted: ThreadFilter, page: Page) -> list[ThreadRow]:
    order = order_of(page, _SORTED_BY)
    rows = await db.fetch(
        f"SELECT {_COLUMNS} FROM (SELECT * {wanted.sql} {order} {PAGE}) t {order}",
        **wanted.params,
        limit=page.limit,
        offset=page.offset,
    )
    return [ThreadRow(*row) for row in rows]


async def count(db: Executor, wanted: ThreadFilter) -> int:
    return int(await db.value(f"SELECT count(*) {wanted.sql}", **wanted.params))


async def made_elsewhere(db: Executor, namespace: str, id: UUID) -> tuple[bool, bool]:
    """Whether something other than the API has used this id, and whether that left checkpoints."""
    row = await db.one(
        """
        SELECT EXISTS (SELECT FROM $_blob WHERE scope = s.id)
                OR EXISTS (SELECT FROM $_run WHERE session = s.id AND workflow IS NOT NULL)
                OR EXISTS (SELECT FROM $_attempt WHERE session = s.id)
                OR EXISTS (SELECT FROM $_session WHERE id = s.id AND labels <> '{}'),
            EXISTS (SELECT FROM $_checkpoint WHERE session = s.id)
        FROM $_scope s WHERE digest = :digest AND NOT EXISTS (
            SELECT FROM $_api_thread WHERE session = s.id AND (document IS NOT NULL
                OR NOT EXISTS (SELECT FROM $_checkpoint WHERE session = s.id)))
        """,
        digest=name_digest(namespace, str(id)),
    )
    return (row[0], row[1]) if row else (False, False)


def add(
    work: UnitOfWork,
    namespace: str,
    id: UUID,
    session: int,
    document: bytes,
    terms: Terms,
    is_temporary: bool,
) -> None:
    """Not allowed if a thread has this id."""
    work.guard(
        """
        INSERT INTO $_api_thread AS old (session, id, namespace, is_temporary, terms, document)
        VALUES (:session, :id, :namespace, :is_temporary, :terms, :document)
        ON CONFLICT (session) DO UPDATE SET created_at = now(), updated_at = now(),
            is_temporary = :is_temporary, terms = :terms, document = :document
        WHERE old.document IS NULL RETURNING session
        """,
        session=session,
        id=id,
        namespace=namespace,
        is_temporary=is_temporary,
        terms=terms,
        document=document,
    )


async def replace(db: Executor, old: ThreadRow, document: bytes, terms: Terms) -> bool:
    """False if it has changed since it was read."""
    return await db.exists(
        "UPDATE $_api_thread SET document = :new, terms = :terms, updated_at = now() "
        "WHERE session = :session AND document = :old RETURNING session",
        session=old.session,
        old=old.document,
        new=document,
        terms=terms,
    )


_TOUCH = (
    "UPDATE $_api_thread SET updated_at = now() WHERE session = :session AND document IS NOT NULL "
    "RETURNING session"
)


def require(work: UnitOfWork, session: int) -> None:
    """The work needs the thread, and counts as an update of it."""
    work.require(_TOUCH, session=session)


async def touch(db: Executor, session: int) -> None:
    await db.fetch(_TOUCH, session=session)


async def delete(db: Executor, session: int) -> None:
    """With its runs and crons. The row stays, to show that the session is the API's."""
    await db.fetch(
        """
        WITH runs AS (DELETE FROM $_api_run WHERE session = :session),
            crons AS (DELETE FROM $_api_cron WHERE session = :session)
        UPDATE $_api_thread SET document = NULL, terms = '{}' WHERE session = :session
        """,
        session=session,
    )


async def has_uncleared_runs(db: Executor, session: int) -> bool:
    return await db.exists(
        "SELECT FROM $_graph_run WHERE session = :session AND NOT is_cleared LIMIT 1",
        session=session,
    )
