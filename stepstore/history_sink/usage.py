"""Finds token counts in a node's update, in LangChain's and the providers' forms."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from uuid import UUID

from stepstore._util.text import sql_safe, to_bytes
from stepstore.history_sink.sql_copy import DEEPEST

# A message often has its counts in several of these; the first that is found counts.
_PLACES = (
    "usage_metadata",
    "usageMetadata",
    "usage",
    "token_usage",
    "response_metadata.token_usage",
    "response_metadata.usage",
)
_HOLDERS = frozenset(place.partition(".")[0] for place in _PLACES)
_INPUT = ("input_tokens", "prompt_tokens", "inputTokens", "prompt_token_count", "promptTokenCount")
_OUTPUT = (
    "output_tokens",
    "completion_tokens",
    "outputTokens",
    "candidates_token_count",
    "candidatesTokenCount",
)
_CACHED_WITHIN_INPUT = (
    "input_token_details.cache_read",
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "cached_content_token_count",
    "cachedContentTokenCount",
)
# Anthropic and Bedrock count cache reads and writes beside the input, and Gemini counts thinking
# beside the output.
_CACHED_BESIDE_INPUT = ("cache_read_input_tokens", "cacheReadInputTokens")
_CACHE_WRITES = ("cache_creation_input_tokens", "cacheWriteInputTokens")
_THINKING = ("thoughts_token_count", "thoughtsTokenCount")
_CONTENT = ("content", "choices", "candidates", "output")
_ID = ("id", "response_id", "responseId")
_MODEL = (
    "response_metadata.model_name",
    "response_metadata.model",
    "response_metadata.model_id",
    "model",
    "model_name",
    "model_version",
    "modelVersion",
)


def find_usage(update: Any, digest: Callable[[bytes], UUID]) -> list[dict[str, Any]] | None:
    """One entry for each model response. Ids and content appear only as keyed digests."""
    entries: dict[Any, dict[str, Any]] = {}
    for message, usage in _responses(update, 0):
        beside = _count(usage, _CACHED_BESIDE_INPUT) if "prompt_tokens" not in usage else 0
        writes = _count(usage, _CACHE_WRITES) if "prompt_tokens" not in usage else 0
        tokens_in = _count(usage, _INPUT) + beside + writes
        tokens_out = _count(usage, _OUTPUT) + _count(usage, _THINKING)
        model = next((name for path in _MODEL if isinstance(name := _at(message, path), str)), None)
        # Only what survives a reducer turning a dict into a message.
        content = next((message[key] for key in _CONTENT if key in message), None) or None
        summary = json.dumps([content, tokens_in, tokens_out], default=str, skipkeys=True)
        message_id = next((message[key] for key in _ID if message.get(key)), None)
        entry = {
            "id": digest(to_bytes(str(message_id))).hex[:16] if message_id else None,
            "print": digest(summary.encode()).hex[:16],
            "model": model and sql_safe(model[:200]),
            "in": tokens_in,
            "out": tokens_out,
            "cached": min(tokens_in, _count(usage, _CACHED_WITHIN_INPUT) or beside),
        }
        entries[entry["id"] or entry["print"]] = entry
    return list(entries.values()) or None


def _responses(value: Any, depth: int) -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any]]]:
    if isinstance(value, dict):
        if not _HOLDERS.isdisjoint(value):
            for place in _PLACES:
                usage = _at(value, place)
                if isinstance(usage, dict) and (_count(usage, _INPUT) or _count(usage, _OUTPUT)):
                    # An update may carry a total beside the messages that it sums up.
                    others = [child for key, child in value.items() if key not in _HOLDERS]
                    inner = [] if "content" in value else list(_responses(others, depth + 1))
                    yield from inner or [(value, usage)]
                    return
        value = list(value.values())
    if isinstance(value, list) and depth < DEEPEST:
        for child in value:
            if isinstance(child, dict | list):
                yield from _responses(child, depth + 1)


def _at(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _count(usage: Mapping[str, Any], paths: tuple[str, ...]) -> int:
    counts = (_at(usage, path) for path in paths)
    return next((count for count in counts if type(count) is int and 0 < count < 2**40), 0)
