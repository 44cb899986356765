"""Turns a delta into what a blob's row holds, and back: sealed or not, inline or an object."""

from dataclasses import dataclass

from stepstore.database import Database, Row
from stepstore.errors import BlobError, ConfigurationError, NotFoundError
from stepstore.storage_driver.objects import Objects, in_s3
from stepstore.storage_driver.pieces import PIECE_SIZE, Pieces
from stepstore.storage_driver.scopes import Scope
from stepstore.storage_driver.sealing import Converters

_NOTE_OBJECT = """
INSERT INTO stepstore._object (url, scope, size) VALUES (:url, :scope, :size) ON CONFLICT DO NOTHING
"""


@dataclass(frozen=True, slots=True)
class Body:
    scope: Scope
    size: int
    sealed: bool
    inline: bytes | None
    url: str | None


class Bodies:
    def __init__(
        self, database: Database, objects: Objects, converters: Converters, s3_threshold: int
    ) -> None:
        self._database = database
        self._objects = objects
        self._pieces = Pieces(database)
        self._converters = converters
        self._s3_threshold = s3_threshold
        self._store_id: str | None = None

    async def store_id(self) -> str:
        if self._store_id is None:
            self._store_id = (await self._database.one("SELECT id FROM stepstore._store"))["id"]
        return self._store_id

    def leaves_the_row(self, size: int) -> bool:
        return self._bound_for_s3(size) or size > PIECE_SIZE

    async def place(self, scope: Scope, data: bytes, sealed: bool | None = None) -> Body:
        if sealed is None:
            sealed = self._converters.codec(scope.namespace) is not None
        if sealed:
            data = await self._converters.seal(scope.namespace, scope.name, data)
        if not self.leaves_the_row(len(data)):
            return Body(scope, len(data), sealed, data, None)
        home = self._objects if self._bound_for_s3(len(data)) else self._pieces
        url = home.new_url(await self.store_id())
        body = Body(scope, len(data), sealed, None, url)
        await self.note(body)
        await home.put(url, data)
        return body

    async def note(self, body: Body) -> None:
        """Let gc find this body's object even if its writer dies."""
        if body.url:
            await self._database.fetch(
                _NOTE_OBJECT, {"url": body.url, "scope": body.scope.id, "size": body.size}
            )

    async def load(self, scope: Scope, row: Row) -> bytes:
        try:
            url = row["object"]
            data = await self._home_of(url).get(url, row["size"]) if url else row["body"]
            if row["sealed"]:
                data = await self._converters.unseal(scope.namespace, scope.name, data)
        except NotFoundError as error:
            raise BlobError(row["id"], f"has no readable body: {error}") from error
        except ConfigurationError as error:
            raise BlobError(row["id"], f"cannot be opened: {str(error).rstrip('.')}") from error
        return bytes(data)

    async def check_exists(self, url: str) -> None:
        await self._home_of(url).check_exists(url)

    def _bound_for_s3(self, size: int) -> bool:
        return self._objects.root is not None and size > self._s3_threshold

    def _home_of(self, url: str) -> Objects | Pieces:
        return self._objects if in_s3(url) else self._pieces
