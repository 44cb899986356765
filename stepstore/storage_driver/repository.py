"""SQL on scopes, blobs and their bodies."""

from collections.abc import AsyncIterator, Collection, Sequence
from uuid import UUID

from sqlalchemy import delete, func, or_, select, update
from sqlalchemy.dialects.postgresql import insert

from stepstore._util.text import from_bytes, name_digest, sql_safe, to_bytes
from stepstore.database import Connection, Executor, Row, UnitOfWork
from stepstore.database.statements import among
from stepstore.database.tables import blob, blob_part, body_object, piece, scope, store, trash
from stepstore.storage_driver import diff
from stepstore.storage_driver.chains import DiffChain
from stepstore.storage_driver.records import Body, StoredBlob, StoredScope

STORED_ENCODED = "EXISTS (SELECT FROM stored WHERE is_new AND encoded)"
"""In a unit of work with `add_blobs`: whether it stores a new body through the codec."""

_SCOPE_COLUMNS = "s.id AS scope, s.namespace, s.name, s.exact_name, s.key, s.key_encoded"
_BLOBS = f"""
SELECT b.id, b.base, b.size, b.version_number, b.format, b.encoded, b.body, b.object,
    {_SCOPE_COLUMNS}, ARRAY(SELECT part FROM $_blob_part WHERE blob = b.id ORDER BY position) AS parts
FROM $_blob b JOIN $_scope s ON s.id = b.scope
"""


def exact_name(row: Row, column: str = "name") -> str:
    """A scope's name, from a row that also has its `exact_name`."""
    return from_bytes(row["exact_name"]) if row["exact_name"] else str(row[column])


def _scope(row: Row) -> StoredScope:
    return StoredScope(
        row["scope"], row["namespace"], exact_name(row), row["key"], row["key_encoded"]
    )


def _blob(row: Row) -> StoredBlob:
    body = Body(row["encoded"], row["body"], row["object"], row["size"])
    return StoredBlob(
        row["id"],
        _scope(row),
        row["size"],
        row["version_number"],
        row["format"],
        row["base"],
        row["parts"],
        body,
    )


async def store_id(db: Executor) -> str:
    return str(await db.value(select(store.c.id)))


# Scopes


async def open_scope(db: Executor, new: StoredScope) -> StoredScope | None:
    """The scope of that name, or else `new`. None if another writer is creating it just now."""
    cleaned = sql_safe(new.name)
    row = await db.one(
        f"""
        WITH created AS (
            INSERT INTO $_scope AS s (id, digest, key_encoded, key, namespace, name, exact_name)
            VALUES (:id, :digest, :key_encoded, :key, :namespace, :name, :exact_name)
            ON CONFLICT DO NOTHING RETURNING {_SCOPE_COLUMNS}
        )
        SELECT * FROM created UNION ALL SELECT {_SCOPE_COLUMNS} FROM $_scope s WHERE digest = :digest
        """,
        id=new.id,
        digest=name_digest(new.namespace, new.name),
        key_encoded=new.key_encoded,
        key=new.key,
        namespace=new.namespace,
        name=cleaned,
        exact_name=None if cleaned == new.name else to_bytes(new.name),
    )
    return _scope(row) if row else None


async def find_scope(db: Executor, namespace: str, name: str) -> int | None:
    found: int | None = await db.value(
        "SELECT id FROM $_scope WHERE digest = :digest", digest=name_digest(namespace, name)
    )
    return found


async def get_scope(db: Executor, scope_id: int) -> StoredScope | None:
    row = await db.one(f"SELECT {_SCOPE_COLUMNS} FROM $_scope s WHERE id = :id", id=scope_id)
    return _scope(row) if row else None


async def scopes_in(db: Executor, namespaces: Sequence[str]) -> AsyncIterator[StoredScope]:
    async for page in db.pages(
        f"SELECT {_SCOPE_COLUMNS} FROM $_scope s "
        "WHERE id > :after AND namespace = ANY (:namespaces) ORDER BY id LIMIT 500",
        -1,
        namespaces=namespaces,
    ):
        for row in page:
            yield _scope(row)


async def lock_scope(connection: Connection, scope_id: int) -> None:
    """Every write to a session, and every hold, takes a lock on its scope that this one excludes."""
    await connection.fetch(select(scope.c.id).where(scope.c.id == scope_id).with_for_update())


async def set_key(db: Executor, scope_id: int, key: bytes, *, encoded: bool) -> None:
    await db.fetch(update(scope).where(scope.c.id == scope_id).values(key=key, key_encoded=encoded))


async def renumber_empty_scope(connection: Connection, old: int, new: int, key: bytes) -> bool:
    """Give a scope without blobs a new id and a plain key. The rows that name it follow."""
    await lock_scope(connection, old)
    if await has_blobs(connection, old):
        return False
    renumbered = update(scope).where(scope.c.id == old).values(id=new, key=key, key_encoded=False)
    await connection.fetch(renumbered)
    await connection.fetch(update(body_object).where(body_object.c.scope == old).values(scope=new))
    return True


async def delete_scopes(db: Executor, ids: Collection[int]) -> None:
    """Delete scopes with all their blobs and objects."""
    deleted = delete(blob).where(among(blob.c.scope, ids)).returning(blob.c.object)
    await trash_objects(db, list(filter(None, await db.column(deleted))))
    orphans = await db.column(select(body_object.c.url).where(among(body_object.c.scope, ids)))
    await trash_objects(db, orphans, may_arrive_late=True)
    await delete_empty_scopes(db, ids)


async def delete_empty_scopes(db: Executor, ids: Collection[int]) -> None:
    await db.fetch(delete(scope).where(among(scope.c.id, ids)))


# Blobs


def add_blobs(work: UnitOfWork, blobs: Sequence[tuple[DiffChain, int, Body]]) -> None:
    """Each is a chain, the id of its scope and its body."""
    chains, scopes, bodies = zip(*blobs, strict=True)
    # The update waits for a sweep that holds the row, and then inserts afresh if it was deleted. A
    # sweep that comes second sees the new `stored_at` and leaves the blob alone.
    work.add(
        "stored",
        """
        INSERT INTO $_blob (id, base, scope, size, version_number, format, encoded, body, object)
        SELECT * FROM unnest(CAST(:ids AS uuid[]), CAST(:bases AS uuid[]), CAST(:scopes AS bigint[]),
            CAST(:sizes AS int[]), CAST(:versions AS int[]), CAST(:formats AS int[]),
            CAST(:encoded AS bool[]), CAST(:bodies AS bytea[]), CAST(:objects AS text[]))
        ON CONFLICT (id) DO UPDATE SET stored_at = clock_timestamp()
        RETURNING id, encoded, xmax = 0 AS is_new
        """,
        ids=[chain.id for chain in chains],
        bases=[chain.base and chain.base.id for chain in chains],
        scopes=scopes,
        sizes=[chain.size for chain in chains],
        versions=[chain.version_number for chain in chains],
        formats=[diff.FORMAT] * len(chains),
        encoded=[body.encoded for body in bodies],
        bodies=[body.inline for body in bodies],
        objects=[body.url for body in bodies],
    )
    if links := [(chain.id, part.id) for chain in chains for part in chain.parts]:
        work.add(
            "linked",
            """
            INSERT INTO $_blob_part (blob, part, position)
            SELECT link.* FROM unnest(CAST(:blobs AS uuid[]), CAST(:parts AS uuid[]))
                WITH ORDINALITY link (blob, part, position)
            JOIN stored ON stored.id = link.blob AND stored.is_new
            """,
            blobs=[owner for owner, _ in links],
            parts=[part for _, part in links],
        )


async def refresh_blob(db: Executor, blob_id: UUID) -> bool:
    """Count a blob as stored again, which keeps gc from it. False if it does not exist."""
    return await db.exists(
        "UPDATE $_blob SET stored_at = clock_timestamp() WHERE id = :id RETURNING id", id=blob_id
    )


async def get_blobs(db: Executor, ids: Sequence[UUID]) -> list[StoredBlob]:
    return list(map(_blob, await db.fetch(f"{_BLOBS} WHERE b.id = ANY (:ids)", ids=ids)))


async def get_blobs_and_dependencies(db: Executor, ids: Sequence[UUID]) -> list[StoredBlob]:
    # OFFSET 0 keeps each step a lookup by key, whatever the planner guesses about the recursion.
    rows = await db.fetch(
        f"""
        WITH RECURSIVE needed (id) AS (
            SELECT unnest(CAST(:ids AS uuid[]))
            UNION
            SELECT next.base FROM needed,
                LATERAL (SELECT base FROM $_blob_dependency WHERE blob = needed.id OFFSET 0) next
        )
        SELECT found.* FROM needed, LATERAL ({_BLOBS} WHERE b.id = needed.id OFFSET 0) found
        """,
        ids=ids,
    )
    return list(map(_blob, rows))


async def dependents(db: Executor, ids: Sequence[UUID]) -> dict[UUID, list[UUID]]:
    """The blobs that have each of these as their base or as a part."""
    found: dict[UUID, list[UUID]] = {}
    for dependent, base in await db.fetch(
        """
        SELECT link.* FROM unnest(CAST(:ids AS uuid[])) given (id),
            LATERAL (SELECT blob, base FROM $_blob_dependency WHERE base = given.id OFFSET 0) link
        """,
        ids=ids,
    ):
        found.setdefault(base, []).append(dependent)
    return found


async def blob_ids(db: Executor, scopes: Collection[int], only_encoded: bool = False) -> list[UUID]:
    query = select(blob.c.id).where(among(blob.c.scope, scopes))
    return await db.column(query.where(blob.c.encoded) if only_encoded else query)


async def count_blobs(db: Executor, scope_id: int) -> int:
    return int(await db.value(select(func.count()).where(blob.c.scope == scope_id)))


async def has_blobs(db: Executor, scope_id: int) -> bool:
    return await db.exists(select(blob.c.id).where(blob.c.scope == scope_id).limit(1))


async def stored_size(db: Executor, blob_id: UUID) -> tuple[StoredScope, int]:
    (row,) = await db.fetch(
        f"SELECT b.stored_size, {_SCOPE_COLUMNS} FROM $_sized_blob b "
        "JOIN $_scope s ON s.id = b.scope WHERE b.id = :id",
        id=blob_id,
    )
    return _scope(row), row["stored_size"]


async def replace_body(
    connection: Connection, blob_id: UUID, body: Body, chain: DiffChain | None
) -> None:
    """With a `chain`, the body has those dependencies in place of the old ones."""
    this = blob.c.id == blob_id
    old = await connection.column(select(blob.c.object).where(this).with_for_update(key_share=True))
    change = (
        update(blob).where(this).values(body=body.inline, object=body.url, encoded=body.encoded)
    )
    if old and chain:
        base = chain.base and chain.base.id
        change = change.values(base=base, version_number=chain.version_number, format=diff.FORMAT)
        await connection.fetch(delete(blob_part).where(blob_part.c.blob == blob_id))
        await connection.fetch(
            "INSERT INTO $_blob_part (blob, part, position) "
            "SELECT :id, * FROM unnest(CAST(:parts AS uuid[])) WITH ORDINALITY",
            id=blob_id,
            parts=[part.id for part in chain.parts],
        )
    await connection.fetch(change)
    await trash_objects(connection, [url for url in old if url != body.url])


async def lock_idle_blobs(connection: Connection, ids: Sequence[UUID]) -> list[UUID]:
    """Lock these blobs, except those that a writer has locked."""
    query = select(blob.c.id).where(among(blob.c.id, ids)).with_for_update(skip_locked=True)
    return await connection.column(query)


async def wait_for_blob_writes(connection: Connection) -> None:
    """Waits for the writes under way, and holds up later ones until the transaction ends."""
    await connection.fetch("LOCK TABLE $_blob IN SHARE MODE")


async def delete_blobs(connection: Connection, ids: Collection[UUID]) -> list[UUID]:
    deleted = await connection.fetch(
        delete(blob).where(among(blob.c.id, ids)).returning(blob.c.id, blob.c.object)
    )
    await trash_objects(connection, [row["object"] for row in deleted])
    return [row["id"] for row in deleted]


# Objects


async def note_object(db: Executor, url: str, scope_id: int, size: int) -> None:
    await db.fetch(
        "INSERT INTO $_object (url, scope, size) VALUES (:url, :scope, :size) ON CONFLICT DO NOTHING",
        url=url,
        scope=scope_id,
        size=size,
    )


async def uses_s3(db: Executor) -> bool:
    return await db.exists(select(body_object.c.url).where(body_object.c.in_s3).limit(1))


async def bytes_in_s3(db: Executor) -> int:
    return await db.value(select(func.sum(body_object.c.size)).where(body_object.c.in_s3)) or 0


async def trash_objects(
    db: Executor, urls: Sequence[str | None], *, may_arrive_late: bool = False
) -> None:
    """Forget objects. Those in S3 wait in the trash, since pointers go before bytes.

    S3 may finish an upload after its writer has given up, and after its key was deleted. So an
    object that never got a blob stays for an hour from its start, and each sweep deletes it again.
    """
    await db.fetch(
        """
        WITH gone AS (DELETE FROM $_object WHERE url = ANY (:urls) RETURNING *)
        INSERT INTO $_trash (url, size, keep_until)
        SELECT url, size, CASE WHEN :may_arrive_late THEN noted_at + interval '1 hour' END
        FROM gone WHERE in_s3 ON CONFLICT DO NOTHING
        """,
        urls=urls,
        may_arrive_late=may_arrive_late,
    )


async def trash_orphans(urls: Sequence[str], connection: Connection) -> dict[str, int]:
    """Trash those of these objects that still have no blob. Returns their sizes."""
    listed = select(body_object.c.url, body_object.c.size).where(among(body_object.c.url, urls))
    await connection.fetch(listed.with_for_update())
    used = set(await connection.column(select(blob.c.object).where(among(blob.c.object, urls))))
    orphans = {url: size for url, size in await connection.fetch(listed) if url not in used}
    await trash_objects(connection, list(orphans), may_arrive_late=True)
    return orphans


async def trashed(db: Executor) -> AsyncIterator[list[str]]:
    query = "SELECT url FROM $_trash WHERE url > :after ORDER BY url LIMIT 1000"
    async for page in db.pages(query, ""):
        yield [url for (url,) in page]


async def forget_trashed(db: Executor, urls: Sequence[str]) -> None:
    is_over = or_(trash.c.keep_until.is_(None), trash.c.keep_until < func.now())
    await db.fetch(delete(trash).where(among(trash.c.url, urls), is_over))


async def put_piece(db: Executor, url: str, start: int, data: bytes) -> None:
    await db.fetch(
        insert(piece).values(object=url, start=start, data=data).on_conflict_do_nothing()
    )


async def get_pieces(db: Executor, url: str) -> list[bytes]:
    query = select(piece.c.data).where(piece.c.object == url).order_by(piece.c.start)
    return await db.column(query)


async def has_all_pieces(db: Executor, url: str) -> bool:
    total = select(func.sum(func.octet_length(piece.c.data))).where(piece.c.object == url)
    return await db.exists(
        select(body_object.c.url).where(
            body_object.c.url == url, body_object.c.size == total.scalar_subquery()
        )
    )
