"""Counts the uses of tools that a provider runs and bills, such as its web search.

genai-prices has prices for these, but reads only a response's usage, which often leaves them out.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from stepstore.usage.fields import first_at, is_count, items_at, values_at

# Where an answer's blocks are: in a whole response, a stream's event or a LangChain message.
_BLOCKS = """
    output content content_block additional_kwargs.tool_outputs
    output.message.content.toolUse contentBlockStart.start.toolUse"""
# By a block's type or its tool's name. The units have genai-prices' names, where it has one.
_UNITS = {
    "web_search": "web_searches",
    "nova_grounding": "web_searches",
    "file_search": "storage_searches",
    "code_interpreter": "code_executions",
    "nova_code_interpreter": "code_executions",
    "code_execution": "code_executions",
    "bash_code_execution": "code_executions",
    "text_editor_code_execution": "code_executions",
    "container_reference": "code_executions",
    "image_generation": "image_generations",
}
# A provider's own count is the one that it bills.
_STATED = {
    "web_searches": """
        tool_usage.web_search.num_requests usage.server_tool_use.web_search_requests
        response_metadata.usage.server_tool_use.web_search_requests
        usage.server_tool_use_details.web_search_requests
        response_metadata.token_usage.server_tool_use_details.web_search_requests
        usage.server_side_tool_usage_details.web_search_calls""",
    "social_searches": "usage.server_side_tool_usage_details.x_search_calls",
    "search_sources": "usage.num_sources_used response_metadata.token_usage.num_sources_used",
}
_GROUNDING = """
    candidates.groundingMetadata candidates.grounding_metadata
    response_metadata.grounding_metadata"""
_QUERIES = "webSearchQueries web_search_queries imageSearchQueries image_search_queries"


def blocks_of(response: Any) -> list[Any]:
    return [block for block in items_at(response, _BLOCKS) if _text(block, "type")]


def count_uses(response: Mapping[str, Any], model: str) -> Counter[str]:
    blocks = blocks_of(response)
    failed = {_text(block, "tool_call_id") for block in blocks if _failed(block)} - {""}
    tools = [_tool(each) for each in blocks if not (_failed(each) or _text(each, "id") in failed)]
    uses = Counter(_UNITS[tool] for tool in tools if tool in _UNITS)
    if "gemini" in model:  # Google bills only grounding, which is no block.
        uses.clear()
    if "claude" in model and {"web_search", "web_fetch"} & set(tools):  # They make it free.
        del uses["code_executions"]
    if grounding := list(values_at(response, _GROUNDING)):
        queries = {str(query) for each in grounding for query in items_at(each, _QUERIES) if query}
        # Before Gemini 3, a grounded prompt is billed once.
        uses["web_searches"] = min(len(queries), 1) if "gemini-2" in model else len(queries)
        maps = (first_at(each, "groundingChunks.maps grounding_chunks.maps") for each in grounding)
        uses["map_searches"] = int(any(maps))
    if re.search("gpt-.*-search-", model):  # These search on every call, and do not say so.
        uses["web_searches"] = 1
    for unit, paths in _STATED.items():
        if is_count(stated := first_at(response, paths)):
            uses[unit] = stated
    return +uses


def _tool(block: Any) -> str | None:
    kind, id = _text(block, "extras.block_type type"), _text(block, "id")
    # OpenAI lists the opening of a page as a web search, and does not bill it.
    if _text(block, "action.type args.type") in ("open_page", "find", "find_in_page"):
        return None
    # Anthropic bills a call with its result, which may be in the next response.
    if kind in ("server_tool_use", "server_tool_call") and not id.startswith("srvtoolu_"):
        return _text(block, "name")
    if kind == "shell_call":
        return _text(block, "environment.type")
    if kind == "image" and id.startswith("ig_"):  # LangChain's standard block for OpenAI's tool.
        return "image_generation"
    return found[1] if (found := re.fullmatch("(.+?)_(call|tool_result)", kind)) else None


def _failed(block: Any) -> bool:
    return _text(block, "status content.type").endswith(("failed", "error"))


def _text(block: Any, paths: str) -> str:
    return next((each for each in values_at(block, paths) if isinstance(each, str)), "")
