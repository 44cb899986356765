"""What the storage tables hold."""

import hmac
from dataclasses import dataclass, field
from uuid import UUID


@dataclass(frozen=True, slots=True)
class Scope:
    """A workflow id or a thread id that owns blobs, with the key of their ids."""

    id: int
    namespace: str
    name: str
    key: bytes = field(repr=False)

    def digest(self, content: bytes) -> UUID:
        """Keyed, so that nobody can confirm a guess at the content or compute a collision."""
        return UUID(bytes=hmac.digest(self.key, content, "sha256")[:16])


@dataclass(frozen=True, slots=True)
class StoredScope:
    """A scope whose key may still need the codec."""

    id: int
    namespace: str
    name: str
    key: bytes = field(repr=False)
    key_encoded: bool


@dataclass(frozen=True, slots=True)
class Body:
    """A blob's diff as it is stored: `inline` in the blob's row, or as an object at `url`."""

    encoded: bool
    inline: bytes | None
    url: str | None
    size: int


@dataclass(slots=True)
class StoredBlob:
    id: UUID
    scope: StoredScope
    size: int
    version_number: int
    format: int
    base: UUID | None
    parts: list[UUID]
    body: Body

    @property
    def dependencies(self) -> list[UUID]:
        return [self.base, *self.parts] if self.base else self.parts
