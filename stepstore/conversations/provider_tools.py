"""Reads the tools that a model's provider runs itself, such as a web search or a remote MCP tool.

It reads plain data, because stored messages are never revived and need not be LangChain's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepstore._util.json_text import parsed_json
from stepstore._util.states import fields_of
from stepstore.conversations.records import ToolCall

_CALLS = ("server_tool_use", "mcp_tool_use", "server_tool_call", "builtin-tool-call")
_RESULT_ENDINGS = ("_tool_result", "_call_output", "tool_search_output", "builtin-tool-return")
_CLIENTS_OWN = ("function_call", "custom_tool_call", "tool_call", "invalid_tool_call")
_ARGUMENTS = ("args", "arguments", "input", "action", "operation")
_OUTPUTS = ("content", "output", "outputs", "results", "response", "tools", "error")
_CODE = ("executable_code", "executableCode")
_CODE_RESULT = ("code_execution_result", "codeExecutionResult")
_ENDED = ("completed", "success", "failed", "error", "incomplete")


@dataclass(frozen=True, slots=True)
class ProviderResult:
    id: str | None
    """That of its call."""
    name: str | None
    failed: bool
    output: Any


def provider_events(value: Any) -> list[ToolCall | ProviderResult]:
    """The call, the result or both that one block or item holds."""
    block = fields_of(value)
    if not isinstance(block, Mapping):
        return []
    kind = block.get("type") or block.get("part_kind") or ""
    if not isinstance(kind, str) or kind.removesuffix("_output") in _CLIENTS_OWN:
        return []
    extras = _fields(block.get("extras"))
    if kind in _CALLS:
        name = _text(extras, "tool_name") or _text(block, "name", "tool_name") or ""
        # A stream of Anthropic's leaves the input empty, and the arguments beside it.
        arguments = _first(block, "partial_json", *_ARGUMENTS) or extras.get("arguments") or {}
        return [ToolCall(_text(block, "tool_call_id", "id"), name, parsed_json(arguments))]
    if kind.endswith(_RESULT_ENDINGS):
        id = _text(block, "tool_use_id", "tool_call_id", "call_id")
        tool = None if id else "code_interpreter"  # LangChain gives Gemini's code no id.
        is_answer = (id or kind == "server_tool_result") and not _is_open(extras)
        return [_result(id, tool, {**extras, **block})] if is_answer else []
    if kind.endswith("_call") or kind == "mcp_list_tools":
        return _of_openai(kind, block)
    return _of_gemini(block)


def _of_openai(kind: str, item: Mapping[Any, Any]) -> list[ToolCall | ProviderResult]:
    """One item has both the call and its result, unless a `call_id` names a later one."""
    if not ((id := _text(item, "call_id", "id")) and ("status" in item or "mcp" in kind)):
        return []
    named = {key: item[key] for key in ("queries", "code", "revised_prompt") if item.get(key)}
    arguments = parsed_json(fields_of(_first(item, *_ARGUMENTS)) or named)
    call = ToolCall(id, _text(item, "name") or kind.removesuffix("_call"), arguments)
    return [call] if item.get("call_id") or _is_open(item) else [call, _result(id, None, item)]


def _of_gemini(part: Mapping[Any, Any]) -> list[ToolCall | ProviderResult]:
    if code := fields_of(_first(part, *_CODE)):
        code = _fields(code).get("code", code)
        return [ToolCall(None, "code_interpreter", {"code": code})]
    if result := fields_of(_first(part, *_CODE_RESULT)):
        fields = result if isinstance(result, Mapping) else {**part, "output": result}
        return [_result(None, "code_interpreter", fields)]
    if own := _fields(_first(part, "toolCall", "tool_call", "toolResponse", "tool_response")):
        tool = _first(own, "toolType", "tool_type")
        id, name = _text(own, "id"), str(getattr(tool, "value", tool)).lower()
        if _first(part, "toolCall", "tool_call"):
            return [ToolCall(id, name, own.get("args") or {})] if tool else []
        return [_result(id, name, own)] if tool else []
    return []


def _result(id: str | None, name: str | None, block: Mapping[Any, Any]) -> ProviderResult:
    output = _first(block, *_OUTPUTS)
    inner = _fields(output)
    outcome = block.get("outcome")
    failed = (
        block.get("status") in ("error", "failed", "incomplete")
        or getattr(outcome, "value", outcome) not in (None, 1, "OUTCOME_OK", "success")
        or bool(block.get("is_error") or block.get("error") or inner.get("error_code"))
    )
    return ProviderResult(id, name, failed, _readable(output, 6))


def _is_open(block: Mapping[Any, Any]) -> bool:
    # OpenAI leaves an image's item at "generating" even when it has the image.
    return block.get("status") not in (None, *_ENDED) and not block.get("result")


def _readable(value: Any, levels: int) -> Any:
    """Without what the provider has encrypted for its own use."""
    value = fields_of(value)
    if levels and isinstance(value, Mapping):
        return [_readable(v, levels - 1) for k, v in value.items() if "encrypted" not in str(k)]
    if levels and isinstance(value, list):
        return [_readable(item, levels - 1) for item in value]
    return value


def _fields(value: Any) -> Mapping[Any, Any]:
    fields = fields_of(value)
    return fields if isinstance(fields, Mapping) else {}


def _first(fields: Mapping[Any, Any], *keys: str) -> Any:
    return next(filter(None, map(fields.get, keys)), None)


def _text(fields: Mapping[Any, Any], *keys: str) -> str | None:
    found = _first(fields, *keys)
    return found if isinstance(found, str) else None
