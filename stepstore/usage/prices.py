"""List prices in US dollars, from the data that genai-prices ships. Nothing is downloaded."""

import asyncio
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from stepstore.usage.usage import Usage

# They serve models of any name on the user's own machines.
_SELF_HOSTED = ("ollama", "llamacpp")


async def load_prices() -> None:
    """The import takes a quarter of a second, so it waits for a first call and has a thread."""
    if not prices_are_loaded():
        await asyncio.to_thread(_catalog)


def prices_are_loaded() -> bool:
    return bool(_catalog.cache_info().currsize)


@cache
def _catalog() -> Any:
    from genai_prices.data import providers
    from genai_prices.data_snapshot import DataSnapshot

    # Of our own, since the program may have the shared one updated from the network.
    return DataSnapshot(providers, from_auto_update=False)


def list_price(usage: Usage, at: datetime, url: str | None = None) -> tuple[str, Decimal] | None:
    """The provider and the cost, or None where no price is known."""
    if not (usage.model and usage.counts) or usage.provider in _SELF_HOSTED:
        return None
    tier = usage.service_tier
    # Each provider has its own word for this.
    context = dict.fromkeys(("service_tier", "speed", "processing"), tier) if tier else None
    counts = {"cache_audio_read_tokens": 0, **usage.counts}
    # A ValueError means counts that contradict each other.
    with suppress(LookupError, ValueError):
        if not (found := _find(usage.model, usage.provider, url)):
            return None
        provider, model = found
        price = model.calc_price(
            counts, provider, genai_request_timestamp=at, price_context=context
        )
        return provider.id, price.total_price
    return None


@lru_cache(maxsize=256)  # A model that is not listed takes a search of every provider.
def _find(model: str, provider: str | None, url: str | None) -> tuple[Any, Any] | None:
    """A client may talk to another provider than its own, or to a gateway in front of any."""
    catalog = _catalog()
    seller = None
    with suppress(LookupError):
        seller = url and catalog.find_provider(None, None, url.partition("?")[0])
    # The last finds Bedrock's ids, which no other provider has.
    for provider_id in [seller.id] if seller else [provider, None, "aws"]:
        with suppress(LookupError):
            return tuple(catalog.find_provider_model(model, None, provider_id, None))
    return None
