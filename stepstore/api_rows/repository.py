"""SQL on a namespace's key, and on every stored document at once."""

from collections.abc import AsyncIterator
from datetime import datetime
from uuid import UUID

from stepstore.api_rows.records import Page, StoredDocument
from stepstore.database import Executor

# The index has only a few bits of each term, so the row is checked too.
HAS_TERMS = "$_buckets(terms) @> $_buckets(CAST(:terms AS text[])) AND terms @> :terms"
PAGE = "LIMIT :limit OFFSET :offset"

_OF_RUNS = "FROM $_api_run own JOIN $_api_thread t USING (session)"
_DOCUMENTS = {
    ("_api_thread", "document"): "SELECT id, id AS thread, document AS data, namespace "
    "FROM $_api_thread",
    (
        "_api_run",
        "document",
    ): f"SELECT own.id, t.id thread, own.document data, namespace {_OF_RUNS}",
    ("_api_run", "call"): f"SELECT own.id, t.id AS thread, call AS data, namespace {_OF_RUNS}",
    ("_api_cron", "document"): "SELECT id, thread, document AS data, namespace FROM $_api_cron",
    ("_api_assistant_version", "document"): "SELECT id, CAST(NULL AS uuid) AS thread, "
    "document AS data, namespace FROM $_api_assistant_version",
}


def order_of(page: Page, columns: dict[str, str]) -> str:
    """`columns` has the expression for each of the protocol's names."""
    way = "DESC" if page.descending else "ASC"
    return f"ORDER BY {columns[page.sort_by]} {way}, id {way}"


async def open_key(db: Executor, namespace: str, new: bytes) -> tuple[datetime, bytes]:
    (row,) = await db.fetch(
        "INSERT INTO $_api_key (namespace, document) VALUES (:namespace, :new) "
        "ON CONFLICT (namespace) DO UPDATE SET namespace = :namespace RETURNING created_at, document",
        namespace=namespace,
        new=new,
    )
    return row[0], row[1]


async def stored_documents(db: Executor, namespace: str) -> AsyncIterator[StoredDocument]:
    keys = "SELECT document FROM $_api_key WHERE namespace = :namespace"
    for key in await db.column(keys, namespace=namespace):
        yield StoredDocument("_api_key", "document", None, None, key)
    for (table, column), select in _DOCUMENTS.items():
        # An assistant's versions have one id, so a page takes all that tie.
        async for page in db.pages(
            f"SELECT * FROM ({select}) stored WHERE namespace = :namespace AND data IS NOT NULL "
            "AND id > :after ORDER BY id FETCH FIRST 200 ROWS WITH TIES",
            UUID(int=0),
            namespace=namespace,
        ):
            for row in page:
                yield StoredDocument(table, column, row["id"], row["thread"], row["data"])


async def replace_document(db: Executor, namespace: str, old: StoredDocument, new: bytes) -> None:
    """Unless it has changed since it was read."""
    where = [f"{old.column} = :old"]
    where += ["id = :id"] if old.id else []
    where += ["namespace = :namespace"] if old.table != "_api_run" else []
    await db.fetch(
        f"UPDATE ${old.table} SET {old.column} = :new WHERE {' AND '.join(where)}",
        namespace=namespace,
        id=old.id,
        old=old.data,
        new=new,
    )
