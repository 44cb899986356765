"""What storage needs from a place for bodies, and from the packages above it."""

from collections.abc import Collection
from typing import Protocol
from uuid import UUID

from stepstore.database import UnitOfWork
from stepstore.storage_driver.records import Scope


class BodyBackend(Protocol):
    """Keeps the bodies that are too large for a blob's row. An object is written only once."""

    def new_url(self, store_id: str) -> str: ...

    async def put(self, url: str, body: bytes) -> None:
        """Returns once the body is durable."""

    async def get(self, url: str, size: int) -> bytes:
        """`size` only sets the time limit. Raises NotFoundError."""

    async def check_exists(self, url: str) -> None:
        """Raises NotFoundError."""


class NamespaceRules(Protocol):
    async def admit(self, namespace: str, *, in_temporal: bool) -> bool:
        """Refuse if this process may not write there. Returns whether it needs the codec."""

    async def has_codec(self, namespace: str) -> bool | None:
        """Whether it is stored through a codec. None if it has stored nothing."""

    def bind(self, work: UnitOfWork, namespaces: Collection[str], *, encoded: bool) -> None:
        """Have a write of blobs also record that later writers need a codec, or `redact`, as it has."""


class BlobHints(Protocol):
    """Knows where to look for the earlier versions of a scope's blobs."""

    async def related_scopes(self, scope: Scope) -> list[int]:
        """The session's scope, if it is known and another, and then the scope itself."""

    async def latest_blobs(self, scope: Scope, smallest: int, largest: int) -> list[UUID]:
        """The last few of such a size that any process has stored in or near the scope."""

    async def results_after(self, blob: UUID, most: int, most_bytes: int) -> list[UUID]:
        """If a blob is an activity's result, the results of the next activities of the same run."""
