"""Turns a delta into what a blob's row holds, and back: sealed or not, inline or in S3."""

from dataclasses import dataclass

from stepstore.database import Database, Row
from stepstore.errors import BlobError, ConfigurationError, NotFoundError
from stepstore.storage_driver.objects import Objects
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
        self._converters = converters
        self._s3_threshold = s3_threshold
        self._store_id: str | None = None

    async def store_id(self) -> str:
        if self._store_id is None:
            self._store_id = (await self._database.one("SELECT id FROM stepstore._store"))["id"]
        return self._store_id

    def bound_for_s3(self, size: int) -> bool:
        return self._objects.root is not None and size > self._s3_threshold

    async def place(self, scope: Scope, data: bytes, sealed: bool | None = None) -> Body:
        if sealed is None:
            sealed = self._converters.codec(scope.namespace) is not None
        if sealed:
            data = await self._converters.seal(scope.namespace, scope.name, data)
        if not self.bound_for_s3(len(data)):
            return Body(scope, len(data), sealed, data, None)
        body = Body(scope, len(data), sealed, None, self._objects.new_url(await self.store_id()))
        assert body.url
        await self.note(body)
        await self._objects.put(body.url, data)
        return body

    async def note(self, body: Body) -> None:
        """Let gc find this body's object even if its writer dies."""
        if body.url:
            await self._database.fetch(
                _NOTE_OBJECT, {"url": body.url, "scope": body.scope.id, "size": body.size}
            )

    async def load(self, scope: Scope, row: Row) -> bytes:
        try:
            data = (
                await self._objects.get(row["object"], row["size"])
                if row["object"]
                else row["body"]
            )
            if row["sealed"]:
                data = await self._converters.unseal(scope.namespace, scope.name, data)
        except NotFoundError as error:
            raise BlobError(row["id"], f"has no readable body: {error}") from error
        except ConfigurationError as error:
            raise BlobError(row["id"], f"cannot be opened: {str(error).rstrip('.')}") from error
        return bytes(data)
