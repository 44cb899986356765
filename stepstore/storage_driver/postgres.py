"""Large bodies in Postgres, cut into rows.

asyncpg copies a value several times on the event loop, so none may be large. To its blob and to
retention such a body is an object like those in S3: noted first, written once, then pointed at.
"""

import asyncio
import secrets

from stepstore.database import Database
from stepstore.database.pool import seconds_for
from stepstore.errors import NotFoundError
from stepstore.storage_driver import repository

PIECE_SIZE = 4 * 1024 * 1024


class PostgresBodies:
    def __init__(self, database: Database) -> None:
        self._database = database

    def new_url(self, store_id: str) -> str:
        return f"postgres:{store_id}/{secrets.token_hex(16)}"

    async def put(self, url: str, body: bytes) -> None:
        database = self._database.with_timeout(seconds_for(PIECE_SIZE))
        for start in range(0, len(body), PIECE_SIZE):
            await repository.put_piece(database, url, start, body[start : start + PIECE_SIZE])

    async def get(self, url: str, size: int) -> bytes:
        pieces = await repository.get_pieces(self._database.with_timeout(seconds_for(size)), url)
        if not pieces:
            raise NotFoundError(f"{url} does not exist")
        return await asyncio.to_thread(b"".join, pieces)

    async def check_exists(self, url: str) -> None:
        if not await repository.has_all_pieces(self._database, url):
            raise NotFoundError(f"{url} has lost some of its rows")
