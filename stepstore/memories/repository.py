"""SQL that writes items, their embeddings and their writers."""

from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import accumulate, chain, groupby
from uuid import UUID

from stepstore.database import Connection, Executor, Row, UnitOfWork
from stepstore.memories.records import (
    Content,
    NewItem,
    SharedItem,
    StoredContent,
    Vector,
    Writer,
    item_id,
    path_digest,
)
from stepstore.storage_driver.repository import exact_name

CONTENT_COLUMNS = """m.id, m.path, m.key, m.body, m.encoded_vectors, ARRAY(
    SELECT embedding FROM $_memory_vector WHERE memory = m.id AND position < m.vector_count
    ORDER BY position) AS vectors"""
IS_ENCODED = "get_byte(substr(body, 1, 1), 0) = 1"
"""True of an item whose body has passed through the codec, as its first byte says."""
_DELETE = "DELETE FROM $_memory WHERE id = ANY (CAST(:ids AS uuid[]))"
_EXPIRED = "expires_at <= now()"
# A hold also covers the threads of the remote graphs that its session has called.
_SWEPT = f"""{_EXPIRED} AND NOT EXISTS (
    SELECT FROM $_memory_writer WHERE memory = m.id AND session = ANY (ARRAY(
        WITH RECURSIVE held (id) AS (
            SELECT session FROM $_hold
            UNION SELECT c.session FROM held
            JOIN $_scope s USING (id) JOIN $_child_session c ON c.parent = s.digest
        ) SELECT id FROM held)))"""


def stored_content(row: Row) -> StoredContent:
    return StoredContent(*(row[name] for name in StoredContent.__slots__))


def put(work: UnitOfWork, namespace: str, items: Sequence[NewItem], writer: Writer | None) -> None:
    """An item that replaces an expired one is new: it takes over neither its age nor its writers."""
    # All statements lock items in the order of their ids, so that two cannot deadlock.
    by_id = dict(sorted((item_id(namespace, each.path, each.key), each) for each in items))
    items = list(by_id.values())
    work.add(
        "items",
        f"""
        INSERT INTO $_memory AS old (id, created_at, updated_at, expires_at, ttl, vector_count,
            path_digest, namespace, path, key, body, plain_copy, encoded_vectors)
        SELECT id, coalesce(created_at, now()), coalesce(updated_at, now()),
            coalesce(expires_at, now() + ttl), ttl, vector_count, path_digest, :namespace,
            string_to_array(path, '.'), key, body, CAST(plain_copy AS jsonb), encoded_vectors
        FROM unnest(
            CAST(:ids AS uuid[]), CAST(:created AS timestamptz[]), CAST(:updated AS timestamptz[]),
            CAST(:expiries AS timestamptz[]), CAST(:ttls AS interval[]), CAST(:counts AS int[]),
            CAST(:digests AS bytea[]), CAST(:paths AS text[]), CAST(:keys AS text[]),
            CAST(:bodies AS bytea[]), CAST(:copies AS text[]), CAST(:encoded AS bytea[])
        ) new (id, created_at, updated_at, expires_at, ttl, vector_count, path_digest, path, key,
            body, plain_copy, encoded_vectors)
        ON CONFLICT (id) DO UPDATE SET updated_at = excluded.updated_at,
            created_at = CASE WHEN old.{_EXPIRED} THEN excluded.created_at ELSE old.created_at END,
            expires_at = excluded.expires_at, ttl = excluded.ttl,
            vector_count = excluded.vector_count, body = excluded.body,
            plain_copy = excluded.plain_copy, encoded_vectors = excluded.encoded_vectors
        WHERE NOT :imported OR old.updated_at < excluded.updated_at
        RETURNING id, vector_count, created_at = now() AS is_new
        """,
        namespace=namespace,
        ids=list(by_id),
        imported=any(each.updated_at for each in items),
        created=[each.created_at for each in items],
        updated=[each.updated_at for each in items],
        expiries=[each.expires_at for each in items],
        ttls=[each.ttl for each in items],
        counts=[len(each.content.vectors) for each in items],
        digests=[path_digest(namespace, each.path) for each in items],
        paths=[".".join(each.path) for each in items],
        keys=[each.key for each in items],
        bodies=[each.content.body for each in items],
        copies=[each.content.plain_copy for each in items],
        encoded=[each.content.encoded_vectors for each in items],
    )
    _replace_vectors(work, {id: each.content.vectors for id, each in by_id.items()})
    work.add(
        "former_writers",
        "DELETE FROM $_memory_writer WHERE memory = ANY (ARRAY(SELECT id FROM items WHERE is_new)) "
        "AND writer IS DISTINCT FROM CAST(:writer AS uuid)",
        writer=writer and writer.digest,
    )
    if writer:
        work.add(
            "credited",
            "INSERT INTO $_memory_writer (memory, writer, session) "
            "SELECT id, :writer, :session FROM items ON CONFLICT DO NOTHING",
            writer=writer.digest,
            session=writer.session,
        )


def _replace_vectors(work: UnitOfWork, vectors: Mapping[UUID, Sequence[Vector]]) -> None:
    """Of the items that the part `items` returns.

    A put cannot see, and so cannot delete, the embeddings of a put that it had to wait for. Readers
    ignore those, since their `position` is not below the item's `vector_count`.
    """
    work.add(
        "old_vectors",
        "DELETE FROM $_memory_vector USING items WHERE memory = items.id AND position >= vector_count "
        "AND memory = ANY (CAST(:ids AS uuid[]))",
        ids=list(vectors),
    )
    rows = [(id, n, each) for id, own in vectors.items() for n, each in enumerate(own)]
    if not rows:
        return
    # Postgres has no array of arrays that `unnest` keeps whole, so each embedding is a slice.
    work.add(
        "vectors",
        """
        INSERT INTO $_memory_vector (memory, position, dims, embedding)
        SELECT memory, position, dims, (CAST(:numbers AS real[]))[stop - dims + 1 : stop]
        FROM unnest(
            CAST(:ids AS uuid[]), CAST(:positions AS int[]), CAST(:dims AS int[]), CAST(:stops AS int[])
        ) new (memory, position, dims, stop) WHERE memory IN (SELECT id FROM items)
        ON CONFLICT (memory, position) DO UPDATE
            SET dims = excluded.dims, embedding = excluded.embedding
        """,
        ids=[id for id, _, _ in rows],
        positions=[position for _, position, _ in rows],
        dims=[len(vector) for _, _, vector in rows],
        stops=list(accumulate(len(vector) for _, _, vector in rows)),
        numbers=list(chain.from_iterable(vector for _, _, vector in rows)),
    )


def delete(work: UnitOfWork, ids: Sequence[UUID]) -> None:
    work.add("deleted", _DELETE, ids=ids)


async def delete_now(db: Executor, ids: Sequence[UUID]) -> None:
    await db.fetch(_DELETE, ids=ids)


async def refresh(db: Executor, ids: Sequence[UUID]) -> None:
    """Start their TTLs again. Whoever has locked one is refreshing, replacing or deleting it."""
    await db.fetch(
        """
        UPDATE $_memory SET expires_at = now() + ttl WHERE id = ANY (ARRAY(
            SELECT id FROM $_memory WHERE id = ANY (:ids) AND expires_at > now()
            FOR NO KEY UPDATE SKIP LOCKED))
        """,
        ids=ids,
    )


async def sweep(db: Executor, namespace: str | None = None) -> int:
    """Delete the expired items, except those that a held session wrote. Returns how many."""
    total = 0
    while deleted := await db.column(
        f"""
        DELETE FROM $_memory WHERE id = ANY (ARRAY(
            SELECT id FROM $_memory m WHERE {_SWEPT}
                AND (CAST(:namespace AS text) IS NULL OR namespace = :namespace)
            LIMIT 1000 FOR UPDATE SKIP LOCKED
        )) RETURNING id
        """,
        namespace=namespace,
    ):
        total += len(deleted)
    return total


async def count_expired(db: Executor) -> int:
    return int(await db.value(f"SELECT count(*) FROM $_memory m WHERE {_SWEPT}"))


async def all_contents(db: Executor, namespace: str) -> AsyncIterator[StoredContent]:
    async for page in db.pages(
        f"SELECT {CONTENT_COLUMNS} FROM $_memory m WHERE id > :after AND namespace = :namespace "
        "ORDER BY id LIMIT 100",
        UUID(int=0),
        namespace=namespace,
    ):
        for row in page:
            yield stored_content(row)


async def replace_content(db: Executor, old: StoredContent, new: Content) -> None:
    """An item that was put again meanwhile stays as it is."""
    work = UnitOfWork()
    work.add(
        "items",
        """
        UPDATE $_memory SET body = :body, plain_copy = CAST(:copy AS jsonb),
            encoded_vectors = :encoded, vector_count = :count
        WHERE id = :id AND body = :old RETURNING id, vector_count
        """,
        id=old.id,
        old=old.body,
        body=new.body,
        copy=new.plain_copy,
        encoded=new.encoded_vectors,
        count=len(new.vectors),
    )
    _replace_vectors(work, {old.id: new.vectors})
    await work.commit(db)


async def wait_for_writes(connection: Connection) -> None:
    """Waits for the writes under way, and holds up later ones until the transaction ends."""
    await connection.fetch("LOCK TABLE $_memory IN SHARE MODE")


# For erase, which covers some `sessions` and perhaps a `user`.

_WRITTEN = (
    "ARRAY(SELECT memory FROM $_memory_writer WHERE session = ANY (:sessions) OR writer = :user)"
)


async def has_written(db: Executor, user: UUID) -> bool:
    return await db.exists("SELECT FROM $_memory_writer WHERE writer = :user LIMIT 1", user=user)


async def has_items_without_writer(db: Executor, namespace: str) -> bool:
    return await db.exists(
        "SELECT FROM $_memory m WHERE namespace = :namespace "
        "AND NOT EXISTS (SELECT FROM $_memory_writer WHERE memory = m.id) LIMIT 1",
        namespace=namespace,
    )


async def written_by(
    db: Executor, sessions: Sequence[int], user: UUID | None, *, lock: bool = False
) -> list[UUID]:
    """A put locks its item, so with `lock` none of these can gain a writer."""
    query = f"SELECT id FROM $_memory WHERE id = ANY ({_WRITTEN}) ORDER BY id"
    return await db.column(f"{query} FOR UPDATE" if lock else query, sessions=sessions, user=user)


async def shared_items(
    db: Executor, sessions: Sequence[int], user: UUID | None
) -> list[SharedItem]:
    """Those of their items that others wrote too, except any that a sweep would delete."""
    rows = await db.fetch(
        f"""
        SELECT m.id, path, m.key, other.session, s.name, s.exact_name
        FROM $_memory m JOIN $_memory_writer other ON other.memory = m.id
        LEFT JOIN $_scope s ON s.id = other.session
        WHERE m.id = ANY ({_WRITTEN}) AND ({_SWEPT}) IS NOT TRUE
            AND (other.session = ANY (:sessions) OR other.writer = :user) IS NOT TRUE
        ORDER BY path, m.key, s.name
        """,
        sessions=sessions,
        user=user,
    )
    items = []
    for _, group in groupby(rows, lambda row: row["id"]):
        writers = list(group)
        names = {row["session"]: exact_name(row) for row in writers if row["session"] is not None}
        path, key = tuple(writers[0]["path"]), writers[0]["key"]
        items.append(SharedItem(path, key, names, has_user=len(names) < len(writers)))
    return items
