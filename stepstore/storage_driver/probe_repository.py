"""The write with which `doctor` finds out whether Postgres can still store anything."""

import secrets
from uuid import uuid4

from stepstore.database import Connection

# A small row fits in a page that is allocated already, even on a full disk.
_SIZE = 256 * 1024


async def write_and_delete_blob(connection: Connection) -> None:
    """It is one transaction, so nobody sees the rows. Random bytes cannot be compressed."""
    scope, id = secrets.randbits(63), uuid4()
    await connection.fetch(
        """
        WITH scope AS (
            INSERT INTO $_scope (id, digest, key_encoded, key, namespace, name)
            VALUES (:scope, :id, false, '', '', '') RETURNING id
        )
        INSERT INTO $_blob (id, scope, size, version_number, format, encoded, body)
        SELECT :id, id, 0, 0, 0, false, :body FROM scope
        """,
        scope=scope,
        id=id,
        body=secrets.token_bytes(_SIZE),
    )
    await connection.fetch("DELETE FROM $_blob WHERE id = :id", id=id)
    await connection.fetch("DELETE FROM $_scope WHERE id = :scope", scope=scope)
