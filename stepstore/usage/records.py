"""What a call is billed for, and the rows of the model call table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from uuid import UUID

FROM_RESULT = 0
"""The nonce of a call that a worker found in a result. Further models of a call count down."""
REBUILT = -(2**20)
"""The same, where the reconciler found it."""
UNREPORTED = "unreported_"
"""Starts the name of a count that was billed but not told, as in `unreported_input_audio_tokens`."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What a provider bills for one pass of one model."""

    model: str | None = None
    provider: str | None = None
    service_tier: str | None = None
    """None for the standard one."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """By their names in genai-prices. Empty where the provider has not said."""

    @property
    def totals(self) -> tuple[int, int]:
        return self.counts.get("input_tokens", 0), self.counts.get("output_tokens", 0)

    @property
    def tool_uses(self) -> dict[str, int]:
        return {name: n for name, n in self.counts.items() if not name.endswith("_tokens")}


@dataclass(frozen=True, slots=True)
class ListPrice:
    """In US dollars. A cost is None if any part of it has no known price."""

    provider: str | None
    cost: Decimal | None = None
    tool_cost: Decimal | None = None
    """The hosted tools' share of `cost`. None also where none was used."""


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
    agent: str | None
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
    other_counts: dict[str, int] | None
    tool_uses: int | None
    tool_list_cost: Decimal | None


@dataclass(frozen=True, slots=True)
class UnpricedCall:
    mark: int
    nonce: int
    at: datetime
    usage: Usage


COUNTS = (
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("cache_write_1h_tokens", "output_reasoning_tokens"),
)
