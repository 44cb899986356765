"""Stores a diff as a blob's body, and back: through the codec or not, inline or as an object."""

from stepstore._util.concurrency import Progress
from stepstore.database import LONG, Database
from stepstore.errors import BlobError, ConfigurationError, NotFoundError
from stepstore.storage_driver import repository
from stepstore.storage_driver.codecs import Converters
from stepstore.storage_driver.interfaces import BodyBackend
from stepstore.storage_driver.postgres import PIECE_SIZE, PostgresBodies
from stepstore.storage_driver.records import Body, Scope, StoredBlob
from stepstore.storage_driver.s3 import S3Bodies, in_s3


class Bodies:
    def __init__(
        self, database: Database, s3: S3Bodies, converters: Converters, s3_threshold: int
    ) -> None:
        self._database = database
        self._s3 = s3
        self._postgres = PostgresBodies(database)
        self._converters = converters
        self._s3_threshold = s3_threshold
        self._store_id: str | None = None

    async def store_id(self) -> str:
        if self._store_id is None:
            self._store_id = await repository.store_id(self._database)
        return self._store_id

    def backend_for(self, size: int) -> BodyBackend | None:
        """Where a new body of this size goes. None if it stays in its blob's row."""
        if self._s3.root is not None and size > self._s3_threshold:
            return self._s3
        return self._postgres if size > PIECE_SIZE else None

    async def save(self, scope: Scope, data: bytes, encoded: bool | None = None) -> Body:
        """By default it is `encoded` if this process has a codec for the namespace."""
        if encoded is None:
            encoded = self._converters.codec(scope.namespace) is not None
        if encoded:
            data = await self._converters.encode(scope.namespace, scope.name, data)
        if not (backend := self.backend_for(len(data))):
            return Body(encoded, data, None, len(data))
        url = backend.new_url(await self.store_id())
        # Noted first, so that gc finds the object even if its writer dies.
        await repository.note_object(self._database, url, scope.id, len(data))
        await backend.put(url, data)
        return Body(encoded, None, url, len(data))

    async def load(self, blob: StoredBlob) -> bytes:
        body, scope = blob.body, blob.scope
        try:
            data = body.inline or b""
            if body.url:
                data = await self._backend_of(body.url).get(body.url, body.size)
            if body.encoded:
                data = await self._converters.decode(scope.namespace, scope.name, data)
        except NotFoundError as error:
            raise BlobError(blob.id, f"has no readable body: {error}") from error
        except ConfigurationError as error:
            raise BlobError(blob.id, f"cannot be opened: {str(error).rstrip('.')}") from error
        return data

    async def check_exists(self, url: str) -> None:
        await self._backend_of(url).check_exists(url)

    async def require_s3_url(self) -> None:
        """Bodies in S3 can be read without it, but neither replaced nor deleted."""
        if not self._s3.root and await repository.uses_s3(self._database.with_timeout(LONG)):
            raise ConfigurationError("Some bodies are in S3. Set STEPSTORE_S3_URL.")

    async def empty_trash(self, progress: Progress) -> dict[str, str]:
        """Delete the S3 objects that nothing points at. Returns those that remain, each with why."""
        database = self._database.with_timeout(LONG)
        deleted = 0
        failures: dict[str, str] = {}
        async for urls in repository.trashed(database):
            failed = await self._s3.delete(urls)
            await repository.forget_trashed(database, [url for url in urls if url not in failed])
            deleted += len(urls) - len(failed)
            failures |= failed
            progress(f"Deleted {deleted:,} objects")
        return failures

    def _backend_of(self, url: str) -> BodyBackend:
        return self._s3 if in_s3(url) else self._postgres
