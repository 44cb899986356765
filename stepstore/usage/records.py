"""Rows of the model call table."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from uuid import UUID

FROM_RESULT = 0
"""The nonce of a call that a worker found in a result. Further models of a call count down."""
REBUILT = -(2**20)
"""The same, where the reconciler found it."""


@dataclass(frozen=True, slots=True)
class ModelCallRow:
    """database/tables.py explains the fields."""

    mark: int
    nonce: int
    session: int | None
    namespace: str | None
    run: UUID | None
    key: str | None
    attempt: int | None
    graph: str | None
    node: str | None
    called_at: datetime
    failed: bool | None
    model: str | None
    provider: str | None
    service_tier: str | None
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    cache_write_1h_tokens: int | None
    output_reasoning_tokens: int | None
    list_cost: Decimal | None
    graph_run: UUID | None


@dataclass(frozen=True, slots=True)
class UnpricedCall:
    mark: int
    nonce: int
    at: datetime
    model: str
    provider: str | None
    service_tier: str | None
    counts: dict[str, int]


COUNTS = (
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("cache_write_1h_tokens", "output_reasoning_tokens"),
)
