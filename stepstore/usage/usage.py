"""Reads the token counts of one model response, in LangChain's and the providers' forms.

A response may be a client's object or the JSON that it becomes.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from stepstore._util.text import sql_safe
from stepstore.upstream.model_clients import PLACEHOLDER_ID

# A message often has its counts in several of these; the first that is found counts.
_PLACES = """
    usage_metadata usageMetadata usage token_usage
    response_metadata.token_usage response_metadata.usage"""
HOLDERS = frozenset(place.partition(".")[0] for place in _PLACES.split())
"""The fields under which a response may have its counts."""

# Each count has the name that genai-prices gives it, and is the first of its paths that is set. A
# step in a path through a list picks the item with that modality or time to live.
_INPUT = "input_tokens prompt_tokens inputTokens prompt_token_count promptTokenCount"
_OUTPUT = "output_tokens completion_tokens outputTokens candidates_token_count candidatesTokenCount"
_READS_BESIDE_INPUT = "cache_read_input_tokens cacheReadInputTokens"
_WRITES_BESIDE_INPUT = "cache_creation_input_tokens cacheWriteInputTokens"
_TOOL_USE_BESIDE_INPUT = "tool_use_prompt_token_count toolUsePromptTokenCount"
_THINKING_BESIDE_OUTPUT = "thoughts_token_count thoughtsTokenCount"
_DETAILS = {
    "cache_read_tokens": f"""
        input_token_details.cache_read input_token_details.priority_cache_read
        input_token_details.flex_cache_read prompt_tokens_details.cached_tokens
        input_tokens_details.cached_tokens cached_content_token_count cachedContentTokenCount
        cache_read_tokens prompt_cache_hit_tokens {_READS_BESIDE_INPUT}""",
    "cache_write_tokens": f"""
        input_token_details.cache_creation input_token_details.priority_cache_creation
        input_token_details.flex_cache_creation prompt_tokens_details.cache_write_tokens
        input_tokens_details.cache_write_tokens cache_write_tokens {_WRITES_BESIDE_INPUT}""",
    "cache_write_5m_tokens": """
        input_token_details.ephemeral_5m_input_tokens cache_creation.ephemeral_5m_input_tokens""",
    "cache_write_1h_tokens": """
        input_token_details.ephemeral_1h_input_tokens cache_creation.ephemeral_1h_input_tokens
        cacheDetails.1h.inputTokens cache_write_1h_tokens""",
    "output_reasoning_tokens": f"""
        output_token_details.reasoning output_token_details.priority_reasoning
        output_token_details.flex_reasoning completion_tokens_details.reasoning_tokens
        output_tokens_details.reasoning_tokens output_tokens_details.thinking_tokens
        output_reasoning_tokens {_THINKING_BESIDE_OUTPUT}""",
    "input_audio_tokens": """
        input_token_details.audio prompt_tokens_details.audio_tokens input_audio_tokens
        prompt_tokens_details.AUDIO.token_count promptTokensDetails.AUDIO.tokenCount""",
    "cache_audio_read_tokens": """
        cache_tokens_details.AUDIO.token_count cacheTokensDetails.AUDIO.tokenCount
        cache_audio_read_tokens""",
    "output_audio_tokens": """
        output_token_details.audio completion_tokens_details.audio_tokens output_audio_tokens
        candidates_tokens_details.AUDIO.token_count candidatesTokensDetails.AUDIO.tokenCount""",
    "output_image_tokens": """
        candidates_tokens_details.IMAGE.token_count candidatesTokensDetails.IMAGE.tokenCount""",
    "web_searches": "server_tool_use.web_search_requests",
}
_ID = "id response_id responseId provider_response_id ResponseMetadata.RequestId"
_MODEL = """
    response_metadata.model_name response_metadata.model response_metadata.model_id
    model model_name model_version modelVersion modelId model_id"""
_PROVIDER = "response_metadata.model_provider provider_name"
_TIER = """
    service_tier serviceTier.type usage.service_tier provider_details.service_tier
    response_metadata.service_tier response_metadata.serviceTier.type
    response_metadata.usage.service_tier"""
_SPEED = "usage.speed response_metadata.usage.speed"
_STANDARD = (None, "auto", "default", "standard", "on_demand")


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


def fields_of(value: Any) -> Mapping[str, Any]:
    """The fields of a dict, a Pydantic model or a dataclass. Anything else has none."""
    if isinstance(value, dict):
        return value
    if hasattr(type(value), "__pydantic_fields__"):
        return getattr(value, "__dict__", {})
    if hasattr(type(value), "__dataclass_fields__"):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return {}


def value_at(value: Any, path: str) -> Any:
    for name in path.split("."):
        if value is None:
            break
        if isinstance(value, list):
            kinds = ((item, fields_of(item)) for item in value)
            value = next((i for i, f in kinds if name in (f.get("modality"), f.get("ttl"))), None)
        else:
            value = fields_of(value).get(name)
    return value


def counts_holder(response: Mapping[str, Any]) -> Any:
    """The part of a response that has its counts, or None if this is no response."""
    for holder in _values(response, _PLACES):
        if _count(holder, _INPUT) or _count(holder, _OUTPUT):
            return holder
    return None


def response_id(response: Mapping[str, Any]) -> str | None:
    found = next(filter(None, _values(response, _ID)), None)
    return str(found) if found and found != PLACEHOLDER_ID else None


def is_from_cache(response: Mapping[str, Any]) -> bool:
    """LangChain's cache answers with the counts of the call that it remembers."""
    return bool(value_at(response, "usage_metadata.total_cost") == 0)


def read_usage(response: Mapping[str, Any]) -> list[Usage]:
    """The answer's own usage, and then that of any other passes that the request was billed for."""
    holder = counts_holder(response)
    details = fields_of(value_at(holder, "input_token_details"))
    tier = _name(response, _TIER) or next((t for t in ("priority", "flex") if t in details), None)
    if _name(response, _SPEED) == "fast":
        tier = "fast"
    own = Usage(
        model=_name(response, _MODEL),
        provider=_name(response, _PROVIDER) or ("aws" if _count(holder, "inputTokens") else None),
        service_tier=None if tier in _STANDARD else tier,
        counts=_counts(holder) if holder is not None else {},
    )
    passes = value_at(holder, "iterations")
    passes = passes or value_at(response, "response_metadata.usage.iterations")
    return _with_passes(own, passes) if isinstance(passes, list) else [own]


def _with_passes(own: Usage, passes: list[Any]) -> list[Usage]:
    """Anthropic's totals leave out compaction, and the passes of any other model."""
    listed = [
        (value_at(each, "type"), _name(each, "model") or own.model, _counts(each))
        for each in passes
    ]
    fell_back = any(kind == "fallback_message" for kind, _, _ in listed)
    others = [
        dataclasses.replace(own, model=model, counts=counts)
        for kind, model, counts in listed
        if fell_back or kind != "message"
    ]
    return others[::-1] if fell_back else [own, *others]


def _counts(holder: Any) -> dict[str, int]:
    tokens_in = _count(holder, _INPUT) + _count(holder, _TOOL_USE_BESIDE_INPUT)
    # A gateway that answers in OpenAI's form may add Anthropic's fields, but counts them within.
    if not _count(holder, "prompt_tokens"):
        tokens_in += _count(holder, _READS_BESIDE_INPUT) + _count(holder, _WRITES_BESIDE_INPUT)
    tokens_out = _count(holder, _OUTPUT) + _count(holder, _THINKING_BESIDE_OUTPUT)
    counts = {name: _count(holder, paths) for name, paths in _DETAILS.items()}
    # LangChain gives the writes either in all or by their time to live.
    by_time_to_live = counts.pop("cache_write_5m_tokens") + counts["cache_write_1h_tokens"]
    reads = counts["cache_read_tokens"] = min(tokens_in, counts["cache_read_tokens"])
    writes = min(tokens_in - reads, max(counts["cache_write_tokens"], by_time_to_live))
    counts["cache_write_tokens"] = writes
    counts["cache_write_1h_tokens"] = min(writes, counts["cache_write_1h_tokens"])
    given = {name: count for name, count in counts.items() if count}
    return {"input_tokens": tokens_in, "output_tokens": tokens_out, **given}


def _count(holder: Any, paths: str) -> int:
    for count in _values(holder, paths):
        if type(count) is int and 0 < count < 2**40:
            return count
    return 0


def _name(response: Any, paths: str) -> str | None:
    names = (name for name in _values(response, paths) if isinstance(name, str) and name)
    return next((sql_safe(name[:200]) for name in names), None)


def _values(value: Any, paths: str) -> Iterator[Any]:
    """Those that are set. Most paths end at their first name, so that is looked up first."""
    fields = fields_of(value)
    for first, rest in _split(paths):
        found = fields.get(first)
        if found is not None and rest:
            found = value_at(found, rest)
        if found is not None:
            yield found


@cache
def _split(paths: str) -> list[tuple[str, str]]:
    return [path.partition(".")[::2] for path in paths.split()]
