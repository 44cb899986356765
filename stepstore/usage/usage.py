"""Reads what one model response is billed for. genai-prices reads the providers' own forms."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stepstore._util.text import sql_safe
from stepstore.upstream.model_clients import PLACEHOLDER_ID
from stepstore.usage import hosted_tools, prices
from stepstore.usage.fields import count_at, dict_of, first_at, is_count, items_at, values_at
from stepstore.usage.records import UNREPORTED, Usage

_PLACES = """
    usage_metadata usageMetadata usage token_usage
    response_metadata.token_usage response_metadata.usage"""
HOLDERS = frozenset(place.partition(".")[0] for place in _PLACES.split())
"""The fields under which a response may have its counts."""

# A form is known by its names for input and output. Each has a provider whose extractors read it.
_FORMS = {
    "prompt_tokens completion_tokens": ["openai"],
    "input_tokens output_tokens": ["openai", "anthropic"],
    "inputTokens outputTokens": ["aws"],
    "promptTokenCount candidatesTokenCount": ["google"],
}
_ANY_FORM = " ".join([*_FORMS, "prompt_token_count candidates_token_count"])
_LANGCHAIN_FIELDS = {
    *("input_tokens", "output_tokens", "total_tokens"),
    *("input_token_details", "output_token_details"),
}
# What genai-prices does not read: LangChain's names, Pydantic AI's, and those of some gateways.
_OTHER_NAMES = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": """
        input_token_details.cache_read input_token_details.priority_cache_read
        input_token_details.flex_cache_read cache_read_tokens cache_read_input_tokens
        prompt_cache_hit_tokens num_cached_tokens""",
    "cache_write_tokens": """
        input_token_details.cache_creation input_token_details.priority_cache_creation
        input_token_details.flex_cache_creation cache_write_tokens cache_creation_input_tokens""",
    "cache_write_5m_tokens": "input_token_details.ephemeral_5m_input_tokens",
    "cache_write_1h_tokens": "input_token_details.ephemeral_1h_input_tokens cache_write_1h_tokens",
    "output_reasoning_tokens": """
        output_token_details.reasoning output_token_details.priority_reasoning
        output_token_details.flex_reasoning output_reasoning_tokens""",
    "input_audio_tokens": "input_token_details.audio input_audio_tokens",
    "cache_audio_read_tokens": "cache_audio_read_tokens",
    "output_audio_tokens": "output_token_details.audio output_audio_tokens",
}
_ID = "id response_id responseId provider_response_id ResponseMetadata.RequestId"
# `request` is added by whoever watched the call. What the response says comes first.
_MODEL = """
    response_metadata.model_name response_metadata.model response_metadata.model_id
    model model_name model_version modelVersion modelId model_id request.model"""
_PROVIDER = "response_metadata.model_provider provider_name request.provider"
_TIER = """
    service_tier serviceTier.type usage.service_tier provider_details.service_tier
    usageMetadata.serviceTier usageMetadata.trafficType
    usage_metadata.service_tier usage_metadata.traffic_type
    response_metadata.service_tier response_metadata.serviceTier.type
    response_metadata.usage.service_tier request.service_tier"""
_PASSES = "usage.iterations response_metadata.usage.iterations"
_SPEED = "usage.speed response_metadata.usage.speed request.speed"
# OpenRouter passes on `provisioned` from its own suppliers, and bills its usual price.
_STANDARD = re.compile("|auto|default|standard|standard_only|on_demand|provisioned|.*unspecified")


def has_counts(response: Mapping[str, Any]) -> bool:
    return any(count_at(holder, _ANY_FORM) for holder in values_at(response, _PLACES))


def response_id(response: Mapping[str, Any]) -> str | None:
    found = next(filter(None, values_at(response, _ID)), None)
    return str(found) if found and found != PLACEHOLDER_ID else None


def is_from_cache(response: Mapping[str, Any]) -> bool:
    """LangChain's cache answers with the counts of the call that it remembers."""
    return bool(first_at(response, "usage_metadata.total_cost") == 0)


def read_usage(response: Mapping[str, Any]) -> list[Usage]:
    """The answer's own usage, and then that of any other passes that the request was billed for."""
    model, url = _name(response, _MODEL), _name(response, "request.url")
    provider = (url and prices.provider_at(url)) or _name(response, _PROVIDER)
    if not provider and count_at(response, "usage.inputTokens"):
        provider = "aws"
    own = Usage(model, provider, _tier(response))
    # A LangChain message may have the provider's counts beside its own, which leave some out.
    tokens = Counter[str]()
    for holder in values_at(response, _PLACES):
        tokens |= _tokens(holder, provider)
    if not (tokens["input_tokens"] or tokens["output_tokens"]):
        return [own]
    first, *others = _passes(response, replace(own, counts=_in_bounds(tokens)))
    parts = hosted_tools.count_uses(response, model or "")
    parts.update(UNREPORTED + name for name in _unreported(response, tokens))
    return [replace(first, counts={**first.counts, **parts}), *others]


def _tier(response: Mapping[str, Any]) -> str | None:
    if _name(response, _SPEED) == "fast":
        return "fast"
    details = dict_of(first_at(response, "usage_metadata.input_token_details"))
    tier = _name(response, _TIER) or next((t for t in ("priority", "flex") if t in details), "")
    tier = tier.lower().removeprefix("on_demand_")
    return None if _STANDARD.fullmatch(tier) else tier


def _passes(response: Mapping[str, Any], own: Usage) -> list[Usage]:
    """Anthropic's totals leave out compaction, and the passes of any other model."""
    listed = list(items_at(response, _PASSES))
    fell_back = any(first_at(each, "type") == "fallback_message" for each in listed)
    others = [
        replace(own, model=_name(each, "model") or own.model, counts=_in_bounds(_tokens(each)))
        for each in listed
        if fell_back or first_at(each, "type") != "message"
    ]
    return others[::-1] if fell_back else [own, *others]


def _unreported(response: Mapping[str, Any], tokens: Counter[str]) -> Iterator[str]:
    """The counts that the call shows signs of, but lacks. LangChain drops several of them."""
    blocks = hosted_tools.blocks_of(response)
    kinds = {
        str(kind)
        for block in blocks
        for kind in values_at(block, "type value.type extras.block_type")
    }
    signs = {
        "input_audio_tokens": first_at(response, "request.has_audio"),
        "output_audio_tokens": "audio" in kinds or first_at(response, "additional_kwargs.audio"),
        "output_image_tokens": kinds & {"image", "image_url"},
    }
    yield from (name for name, sign in signs.items() if sign and not tokens[name])
    lacks_passes = (
        kinds & {"compaction", "advisor_tool_result"}
        and first_at(response, _PROVIDER) == "anthropic"
        and not first_at(response, _PASSES)
    )
    if lacks_passes or first_at(response, "request.is_cut_off"):
        yield "output_tokens"


def _tokens(holder: Any, provider: str | None = None) -> Counter[str]:
    """Each count is the highest that any reader finds, since each knows only some of the fields."""
    is_gemini = count_at(holder, "prompt_token_count candidates_token_count")
    fields = _as_json(dict_of(holder), camel_case=bool(is_gemini))
    counts = Counter({name: count_at(fields, paths) for name, paths in _OTHER_NAMES.items()})
    form = next((form for form in _FORMS if count_at(fields, form)), None)
    if form is None:
        return Counter()
    if not fields.keys() <= _LANGCHAIN_FIELDS:
        fields = dict.fromkeys(form.split(), 0) | fields
        for extractor in prices.extractors(*_FORMS[form], provider):
            with suppress(ValueError):  # It is for another form.
                counts |= Counter(vars(extractor.extract({extractor.root: fields})[1]))
    # LangChain's sums over a Gemini stream do not always agree with their total.
    if provider not in ("google_genai", "google_vertexai"):
        _complete(counts, count_at(fields, "total_tokens"))
    return counts


def _complete(counts: Counter[str], total: int) -> None:
    """xAI, and Gemini in OpenAI's form, leave reasoning out of the output, but not of the total."""
    rest = total - counts["input_tokens"] - counts["output_tokens"]
    if rest > 0 and rest == counts["cache_read_tokens"] + counts["cache_write_tokens"]:
        counts["input_tokens"] += rest  # Some gateways leave the cache out of the input.
    elif rest > 0:
        counts["output_tokens"] += rest
        counts["output_reasoning_tokens"] = max(counts["output_reasoning_tokens"], rest)
    elif not total and counts["output_reasoning_tokens"] > counts["output_tokens"]:
        counts["output_tokens"] += counts["output_reasoning_tokens"]


def _in_bounds(tokens: Counter[str]) -> dict[str, int]:
    """No part of the input exceeds it. Text, and a cache of five minutes, are the default."""
    counts, tokens_in = tokens.copy(), tokens["input_tokens"]
    # LangChain gives the writes either in all or by their time to live.
    by_time_to_live = counts.pop("cache_write_5m_tokens", 0) + counts["cache_write_1h_tokens"]
    reads = counts["cache_read_tokens"] = min(tokens_in, counts["cache_read_tokens"])
    writes = min(tokens_in - reads, max(counts["cache_write_tokens"], by_time_to_live))
    counts["cache_write_tokens"] = writes
    counts["cache_write_1h_tokens"] = min(writes, counts["cache_write_1h_tokens"])
    given = {name: count for name, count in counts.items() if count and "_text_" not in name}
    return {"input_tokens": 0, "output_tokens": 0, **given}


def _as_json(value: Any, camel_case: bool, depth: int = 4) -> Any:
    """As the provider sent it, and with no number that cannot be a count."""
    if isinstance(value, list) and depth:
        return [_as_json(item, camel_case, depth - 1) for item in value]
    if isinstance(value, str) or is_count(value):
        return value
    return {
        re.sub("_(.)", lambda m: m[1].upper(), name) if camel_case else name: plain
        for name, field in (dict_of(value) if depth else {}).items()
        if isinstance(name, str) and (plain := _as_json(field, camel_case, depth - 1))
    }


def _name(response: Any, paths: str) -> str | None:
    names = (name for name in values_at(response, paths) if isinstance(name, str) and name)
    return next((sql_safe(name[:200]) for name in names), None)
