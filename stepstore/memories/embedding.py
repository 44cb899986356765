"""Turns items and queries into embeddings, as LangGraph's `IndexConfig` says."""

import math
from collections.abc import Sequence
from operator import mul
from typing import Any, Literal

from langgraph.store.base import IndexConfig, ensure_embeddings, get_text_at_path

from stepstore.errors import ConfigurationError
from stepstore.memories.records import Vector

_MOST_DIMS = 16_000  # pgvector's limit.
_LONGEST = 1e18  # Its square must fit in a 32-bit float.


class Embedder:
    def __init__(self, index: IndexConfig) -> None:
        dims, fields = index.get("dims"), index.get("fields") or ["$"]
        if not (type(dims) is int and 0 < dims <= _MOST_DIMS and index.get("embed") is not None):
            raise ConfigurationError(
                f"`index` needs `embed`, and `dims` from 1 to {_MOST_DIMS:,}, as in "
                '{"embed": "openai:text-embedding-3-small", "dims": 1536}.'
            )
        if index.get("distance_type", "cosine") != "cosine":
            raise ConfigurationError("Items are ranked by cosine. Leave `distance_type` out.")
        self._dims = dims
        self._fields = [fields] if isinstance(fields, str) else fields
        self.embeddings = ensure_embeddings(index["embed"])

    def texts(self, value: dict[str, Any], fields: Literal[False] | list[str] | None) -> list[str]:
        """`fields` is the argument `index` of a put."""
        paths = self._fields if fields is None else fields or ()
        paths = [paths] if isinstance(paths, str) else paths
        return list(dict.fromkeys(text for path in paths for text in get_text_at_path(value, path)))

    async def of_texts(self, texts: Sequence[str]) -> dict[str, Vector]:
        distinct = list(dict.fromkeys(texts))
        vectors = await self.embeddings.aembed_documents(distinct) if distinct else []
        if len(vectors) != len(distinct):
            raise ConfigurationError(
                f"`embed` gave {len(vectors)} embeddings for {len(distinct)} texts."
            )
        return dict(zip(distinct, map(self._checked, vectors), strict=True))

    async def of_query(self, query: str) -> Vector:
        return self._checked(await self.embeddings.aembed_query(query))

    def _checked(self, given: Sequence[float]) -> Vector:
        vector = list(map(float, given))
        if len(vector) != self._dims:
            raise ConfigurationError(
                f"`embed` gave {len(vector)} numbers for a text, but `dims` is {self._dims}."
            )
        if not math.hypot(*vector) < _LONGEST:  # One such item would make every search fail.
            raise ConfigurationError("`embed` gave an embedding with NaN or a huge number in it.")
        return vector


def cosine(one: Vector, other: Vector) -> float:
    lengths = math.hypot(*one) * math.hypot(*other)
    return sum(map(mul, one, other)) / lengths if lengths else 0.0
