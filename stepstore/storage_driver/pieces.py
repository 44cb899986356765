"""Large bodies in Postgres, cut into rows.

asyncpg copies a value several times on the event loop, so none may be large. To its blob and to
retention such a body is an object like those in S3: noted first, written once, then pointed at.
"""

import asyncio
import secrets

from stepstore.database import Database
from stepstore.database.pool import seconds_for
from stepstore.errors import NotFoundError

PIECE_SIZE = 4 * 1024 * 1024

_PUT = "INSERT INTO stepstore._piece VALUES (:url, :start, :data) ON CONFLICT DO NOTHING"
_GET = "SELECT data FROM stepstore._piece WHERE object = :url ORDER BY start"
_COMPLETE = """
SELECT FROM stepstore._object WHERE url = :url
    AND size = (SELECT sum(octet_length(data)) FROM stepstore._piece WHERE object = :url)
"""


class Pieces:
    def __init__(self, database: Database) -> None:
        self._database = database

    def new_url(self, store_id: str) -> str:
        return f"postgres:{store_id}/{secrets.token_hex(16)}"

    async def put(self, url: str, body: bytes) -> None:
        for start in range(0, len(body), PIECE_SIZE):
            piece = {"url": url, "start": start, "data": body[start : start + PIECE_SIZE]}
            await self._database.fetch(_PUT, piece, seconds_for(PIECE_SIZE))

    async def get(self, url: str, size: int) -> bytes:
        rows = await self._database.fetch(_GET, {"url": url}, seconds_for(size))
        if not rows:
            raise NotFoundError(f"{url} does not exist")
        return await asyncio.to_thread(b"".join, [row["data"] for row in rows])

    async def check_exists(self, url: str) -> None:
        if not await self._database.fetch(_COMPLETE, {"url": url}):
            raise NotFoundError(f"{url} has lost some of its rows")
