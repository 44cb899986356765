"""List prices in US dollars, from the data that genai-prices ships. Nothing is downloaded."""

import asyncio
import re
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from stepstore.usage.records import UNREPORTED, ListPrice, Usage

# They serve models of any name on the user's own machines.
_SELF_HOSTED = ("ollama", "llamacpp")
# Their clients are also used to call other providers, and gateways.
_COMMON_CLIENTS = ("openai", "anthropic")
# The others are for APIs that are not watched, or for tokens that are not billed.
_FLAVORS = ("default", "chat", "responses", "images")
# genai-prices does not guess how much of the audio or the images came from a cache.
_NOT_CACHED = {"cache_audio_read_tokens": 0, "cache_image_read_tokens": 0}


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


@lru_cache(maxsize=256)
def provider_at(url: str) -> str | None:
    return next((p.id for p in _catalog().providers if re.match(p.api_pattern, url)), None)


@lru_cache(maxsize=256)
def extractors(*providers: str | None) -> list[Any]:
    """`genai_prices.extract_usage` runs one of these, but then refuses a model that it lacks."""
    known = {found.id: found for found in map(_provider, providers) if found}
    every = (each for provider in known.values() for each in provider.extractors or ())
    return [each for each in every if each.api_flavor in _FLAVORS and isinstance(each.root, str)]


def list_price(usage: Usage, at: datetime) -> ListPrice:
    found = usage.model and usage.counts and _find(usage.model, usage.provider)
    if not found:
        return ListPrice(usage.provider)
    (provider, model), tier, uses = found, usage.service_tier, usage.tool_uses
    standard = model.get_prices(at)
    # genai-prices takes a tool that it has no price for to be free.
    rates: dict[str, Any] = {name: getattr(standard, f"{name}_kcount", None) for name in uses}
    if not all(isinstance(rate, Decimal) for rate in rates.values()):
        return ListPrice(provider.id)
    tool_cost = sum((rates[name] * n for name, n in uses.items()), Decimal()) / 1000
    cost = None
    # Each provider has its own word for a tier.
    context = dict.fromkeys(("service_tier", "speed", "processing"), tier) if tier else None
    with suppress(ValueError):  # The counts contradict each other.
        price = model.calc_price(
            {**_NOT_CACHED, **usage.counts},
            provider,
            genai_request_timestamp=at,
            price_context=context,
        )
        # It also gives the standard price for a tier that it does not list.
        if not (tier and price.model_price == standard) and not _lacks_a_count(usage, standard):
            cost = price.total_price
    return ListPrice(provider.id, cost, tool_cost if uses else None)


def _lacks_a_count(usage: Usage, rates: Any) -> bool:
    """A count that was not told matters only where such tokens have a rate of their own."""
    for name in usage.counts:
        if name.startswith(UNREPORTED):
            rate = getattr(rates, name.removeprefix(UNREPORTED).replace("_tokens", "_mtok"), None)
            if rate is not None and not ("input" in name and rate == rates.input_mtok):
                return True
    return False


@lru_cache(maxsize=256)  # A model that is not listed takes a search of every provider.
def _find(model: str, provider: str | None) -> tuple[Any, Any] | None:
    """Where the provider that bills the call is not known, it is taken to be the model's maker."""
    if provider in _SELF_HOSTED:
        return None
    seller = _provider(provider)
    is_sure = seller and seller.id not in _COMMON_CLIENTS
    # The last finds Bedrock's ids, which no other provider has.
    for provider_id in [provider] if is_sure else [provider, None, "aws"]:
        with suppress(LookupError):
            return tuple(_catalog().find_provider_model(model, None, provider_id, None))
    return None


def _provider(name: str | None) -> Any:
    with suppress(LookupError):
        return _catalog().find_provider(None, name, None)
    return None
