"""An item as it is stored, who wrote it, and the digests by which it is found."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

from stepstore._util.text import name_digest

Path = tuple[str, ...]
"""What LangGraph calls an item's namespace. Here, a namespace is always Temporal's."""
Vector = Sequence[float]


@dataclass(frozen=True, slots=True)
class Content:
    """The columns that hold an item's value and its embeddings."""

    body: bytes
    """The exact JSON, through the codec if there is one."""
    plain_copy: str | None
    """The JSON that SQL filters. None where it would bypass the codec."""
    vectors: Sequence[Vector]
    """The embeddings that SQL ranks. An item has them only beside a plain copy."""
    encoded_vectors: bytes | None
    """The embeddings of an item that has no plain copy."""


@dataclass(frozen=True, slots=True)
class NewItem:
    path: Path
    key: str
    content: Content
    ttl: timedelta | None
    created_at: datetime | None = None
    """Only an imported item brings its own times."""
    updated_at: datetime | None = None
    expires_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class StoredItem:
    id: UUID
    path: Sequence[str]
    key: str
    body: bytes
    created_at: datetime
    updated_at: datetime
    has_ttl: bool
    score: float | None = None


@dataclass(frozen=True, slots=True)
class StoredContent:
    id: UUID
    path: Sequence[str]
    key: str
    body: bytes
    vectors: Sequence[Vector]
    encoded_vectors: bytes | None


@dataclass(frozen=True, slots=True)
class Writer:
    """A session, or a user who wrote outside any session."""

    digest: UUID
    session: int | None = None


@dataclass(frozen=True, slots=True)
class SharedItem:
    """An item with the writers that an erasure does not cover."""

    path: Path
    key: str
    sessions: dict[int, str]
    """Their names, by id."""
    has_user: bool


def describe_item(path: Sequence[str], key: str) -> str:
    return f"memory {key!r} in {tuple(path)!r}"


def user_digest(namespace: str, user_id: str) -> UUID:
    """It has three parts, and so never equals the digest of a session."""
    return name_digest(namespace, "user_id", user_id)


def item_id(namespace: str, path: Path, key: str) -> UUID:
    return name_digest(namespace, *path, key)


def path_digest(namespace: str, path: Path) -> bytes:
    """It starts with the digest of each prefix of the path, so a prefix is a range of the index."""
    names = (namespace, *path)
    return b"".join(name_digest(*names[:end]).bytes for end in range(1, len(names) + 1))
