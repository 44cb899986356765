"""Finds chat messages in a value, and reads each library's form of them.

A message may be plain data or a live object. Whatever is of no known form is not a message.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepstore._util.json_text import parsed_json, to_json
from stepstore._util.states import fields_of
from stepstore.conversations.provider_tools import ProviderResult, provider_events
from stepstore.conversations.records import Role, ToolCall
from stepstore.upstream.model_clients import PLACEHOLDER_ID

Path = tuple[Any, ...]
"""The keys and indexes that lead to a part of a value."""

_ROLES: dict[str, Role] = {
    **dict.fromkeys(["system", "developer", "systemmessagechunk", "system-prompt"], "system"),
    **dict.fromkeys(["user", "human", "humanmessagechunk", "user-prompt"], "user"),
    **dict.fromkeys(["assistant", "ai", "aimessagechunk", "model"], "assistant"),
    **dict.fromkeys(["tool", "function", "toolmessagechunk"], "tool"),
}
_TEXTS = (None, "text", "input_text", "output_text", "refusal")
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call", "tool-call")
_RESULTS = (
    *("tool_result", "function_call_output", "custom_tool_call_output"),
    *("tool-return", "retry-prompt"),
)
_WRAPPED_CALLS = ("toolUse", "function_call", "functionCall")
_WRAPPED_RESULTS = ("toolResult", "function_response", "functionResponse")
"""Bedrock's and Gemini's blocks have no type, and are named by their one key."""
_MEDIA = ("image", "image_url", "input_image", "audio", "video", "file", "input_file", "document")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_DEEPEST = 6
_MOST_VISITS = 2000
_FEW = 64


@dataclass(slots=True)
class Parsed:
    """One message. Its paths start at the value that it was read from."""

    role: Role
    id: str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    failed: bool = False
    texts: dict[Path, Any] = field(default_factory=dict)
    calls: dict[Path, ToolCall] = field(default_factory=dict)
    provider_events: list[ToolCall | ProviderResult] = field(default_factory=list)
    """The calls of tools that the provider ran itself, and their results."""
    other_blocks: list[Any] = field(default_factory=list)
    """The rest of its content, such as images."""

    @property
    def text(self) -> str:
        return "".join(
            text if isinstance(text, str) else to_json(text, ensure_ascii=False)
            for text in self.texts.values()
        )

    def gist(self) -> str:
        """What stays the same when a reducer converts the message and gives it an id."""
        calls = [(call.id, call.name, call.arguments) for call in self.calls.values()]
        if not (calls or self.texts):
            calls = [(each.id, each.name or "", None) for each in self.provider_events]
        about = to_json([self.tool_call_id, calls], sort_keys=True) if calls else self.tool_call_id
        return f"{self.role}\0{about}\0{self.text}"


@dataclass(frozen=True, slots=True)
class MessageList:
    """A list of messages within a value, or a message that stands alone."""

    path: Path
    items: Sequence[Any]
    alone: bool = False

    @property
    def key(self) -> str | None:
        return state_key(self.path)

    def path_of(self, index: int) -> Path:
        return self.path if self.alone else (*self.path, index)

    def read(self, index: int) -> list[Parsed]:
        return read(self.items[index], shorthand=takes_shorthand(self.path))

    def backwards(self, most: int | None = None) -> Iterator[tuple[int, Parsed]]:
        """The messages of its last `most` items, each with its item's index."""
        for index in range(len(self.items))[::-1][:most]:
            for message in reversed(self.read(index)):
                yield index, message


def state_key(path: Path) -> str | None:
    """The first key in a path. An update may be a list of updates."""
    return next((part for part in path if isinstance(part, str)), None)


def value_at(value: Any, path: Path) -> Any:
    for key in path:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, list | tuple) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return None
    return value


def takes_shorthand(path: Path) -> bool:
    """Only under `messages` is a bare string, or a pair of role and text, surely a message."""
    return "messages" in path[-2:] and (path[-1] == "messages" or isinstance(path[-1], int))


def message_lists(value: Any) -> list[MessageList]:
    """It judges a list by its ends, so the work does not grow with a conversation."""
    found: list[MessageList] = []
    visits = _MOST_VISITS

    def visit(item: Any, path: Path) -> None:
        nonlocal visits
        visits -= 1
        fields, named = fields_of(item), path[-1:] == ("messages",)
        if _form_of(fields) or (named and _is_shorthand(item)):
            found.append(MessageList(path, [item], alone=True))
            return
        children: Iterator[tuple[Any, Any]] = iter(())
        if isinstance(fields, list | tuple):
            if named or any(_form_of(fields_of(end)) for end in (*fields[:2], *fields[-2:])):
                found.append(MessageList(path, fields))
                return
            children = enumerate(fields)
            if fields and _is_last_event(fields[-1]):
                # A stream of the Responses API. Its earlier events hold drafts of the same items.
                children = iter([(len(fields) - 1, fields[-1])])
        elif isinstance(fields, Mapping):
            # However much else a state holds, the usual key is looked at.
            if "messages" in fields:
                visit(fields["messages"], (*path, "messages"))
            children = ((key, child) for key, child in fields.items() if key != "messages")
        for key, child in children if len(path) < _DEEPEST else ():
            # Near the top it goes on, so that a large value cannot hide the keys beside it.
            if (visits := visits - 1) < 0 and (len(path) > 1 or len(fields) > _FEW):
                return
            if not isinstance(child, str | int | float | None):
                visit(child, (*path, key))

    visit(value, ())
    return [each for each in found if each.items]


def read(value: Any, *, shorthand: bool = False) -> list[Parsed]:
    """Usually one. Anthropic puts several tools' results in one message, and each counts."""
    if shorthand and isinstance(value, str):
        return [Parsed("user", texts={(): value})]
    if shorthand and _is_shorthand(value):
        return _with_content(Parsed(_ROLES[value[0]]), value[1], (1,))
    fields = fields_of(value)
    form = _form_of(fields)
    if form is None:
        return []
    if form in _CALLS:
        return [Parsed("assistant", _id(fields), calls={(): _call(fields)})]
    if form in _RESULTS:
        return [_result(fields, ())]
    if form == "provider":
        events = provider_events(fields)
        role: Role = "assistant" if isinstance(events[0], ToolCall) else "tool"
        return [Parsed(role, _id(fields), provider_events=events)]
    start: Path = ()
    if form in ("kwargs", "data"):
        start, fields = (form,), fields[form]
    message = Parsed(_role(fields) or "user", _id(fields), _string(fields.get("name")))
    if message.role == "tool":
        message.tool_call_id = _string(fields.get("tool_call_id"))
        message.name = message.name or _string(fields.get("tool_name"))
        message.failed = fields.get("status") == "error"
    for key in ("tool_calls", "invalid_tool_calls"):
        for index, call in enumerate(fields[key] if isinstance(fields.get(key), list) else ()):
            if not isinstance(call := fields_of(call), Mapping):
                continue
            if isinstance(custom := fields_of(call.get("custom")), Mapping):
                message.calls[*start, key, index, "custom"] = _call({**call, **custom})
            else:
                message.calls[*start, key, index] = _call(call)
    if not message.calls and isinstance(call := fields_of(fields.get("function_call")), Mapping):
        message.calls[*start, "function_call"] = _call(call)
    # LangChain's first format for OpenAI's Responses API keeps these apart from the content.
    if isinstance(outputs := _member(fields.get("additional_kwargs"), "tool_outputs"), list):
        message.provider_events = [event for each in outputs for event in provider_events(each)]
    key = "content" if "content" in fields else "parts"
    if not fields.get(key):
        if fields.get("refusal"):
            key = "refusal"
        elif refusal := _string(_member(fields.get("additional_kwargs"), "refusal")):
            return _with_content(message, refusal, (*start, "additional_kwargs", "refusal"))
    return _with_content(message, fields.get(key), (*start, key))


def id_of(value: Any) -> str | None:
    """Quicker than `read`, and it gives an id wherever that does."""
    fields = fields_of(value)
    form = _form_of(fields)
    return form and _id(fields[form] if form in ("kwargs", "data") else fields)


def _form_of(fields: Any) -> str | None:
    if not isinstance(fields, Mapping):
        return None
    if _role(fields) and ("content" in fields or "tool_calls" in fields or "parts" in fields):
        return "message"
    kind = fields.get("type")
    if "call_id" in fields and isinstance(kind, str) and kind in (*_CALLS, *_RESULTS):
        return kind
    # An item of OpenAI's Responses API. Other providers have these only within a message.
    is_item = isinstance(kind, str) and kind.endswith(("_call", "_output", "mcp_list_tools"))
    if is_item and provider_events(fields):
        return "provider"
    for wrapper in ("kwargs", "data") if kind is not None else ():
        inner = fields.get(wrapper)
        if isinstance(inner, Mapping) and _role(inner) and "content" in inner:
            return wrapper
    return None


def _role(fields: Mapping[Any, Any]) -> Role | None:
    if "parts" in fields and (kind := _string(fields.get("kind"))) in ("request", "response"):
        return "user" if kind == "request" else "assistant"  # Pydantic AI.
    name = _string(fields.get("role")) or _string(fields.get("type")) or ""
    return _ROLES.get(name[:32].lower())


def _is_last_event(value: Any) -> bool:
    return _string(_member(value, "type")) in _LAST_EVENTS


def _is_shorthand(value: Any) -> bool:
    if isinstance(value, list | tuple) and len(value) == 2:
        return _string(value[0]) in _ROLES and isinstance(value[1], str | list)
    return isinstance(value, str)


def _with_content(message: Parsed, content: Any, path: Path) -> list[Parsed]:
    others: list[Parsed] = []
    if not isinstance(content, list):
        if content is not None:
            message.texts[path] = content
        return [message]
    listed = {call.id for call in message.calls.values()}
    for index, block in enumerate(map(fields_of, content)):
        here = (*path, index)
        if isinstance(block, str):
            message.texts[here] = block
        if not isinstance(block, Mapping):
            continue
        kind = _string(block.get("type")) or _string(block.get("part_kind"))
        key = "content" if "part_kind" in block else "refusal" if kind == "refusal" else "text"
        if kind in _TEXTS and isinstance(block.get(key), str):
            if not block.get("thought"):
                message.texts[*here, key] = block[key]
        elif kind == "retry-prompt" and not block.get("tool_name", True):
            # It asks for another answer, and answers no call.
            others += _with_content(Parsed("user"), block.get(key), (*here, key))
        elif kind in _CALLS:
            # LangChain lists a call both in the content and beside it.
            if (call := _call(block)).id not in listed:
                message.calls[here] = call
        elif message.role == "assistant" and (events := provider_events(block)):
            message.provider_events += events
        elif kind in _RESULTS and message.role == "user":
            others.append(_result(block, here))
        elif kind in ("system-prompt", "user-prompt"):
            others += _with_content(Parsed(_ROLES[kind]), block.get(key), (*here, key))
        elif message.role == "assistant" and (wrapper := _wrapper(block, _WRAPPED_CALLS)):
            message.calls[*here, wrapper] = _call(fields_of(block[wrapper]))
        elif wrapper := _wrapper(block, _WRAPPED_RESULTS):
            others.append(result := _result(fields_of(block[wrapper]), (*here, wrapper)))
            if message.role == "assistant":  # Bedrock has run the tool, within the same message.
                event = ProviderResult(result.tool_call_id, result.name, result.failed, None)
                message.provider_events.append(event)
        else:
            message.other_blocks.append(block)
    is_empty = not (message.texts or message.calls or message.provider_events)
    if message.role == "tool" and is_empty and content and not any(map(_is_media, content)):
        message.texts[path] = content  # A tool's own list, and not blocks.
    return others if others and is_empty else [*others, message]


def _wrapper(block: Mapping[Any, Any], keys: Sequence[str]) -> str | None:
    wrapping = (key for key in keys if isinstance(fields_of(block.get(key)), Mapping))
    return None if "type" in block else next(wrapping, None)


def _is_media(block: Any) -> bool:
    """By its type or, for Bedrock, its one key."""
    fields = fields_of(block)
    if not isinstance(fields, Mapping):
        return False
    return _string(fields.get("type") if len(fields) != 1 else next(iter(fields))) in _MEDIA


def _call(call: Mapping[Any, Any]) -> ToolCall:
    function = fields_of(call.get("function"))
    function = function if isinstance(function, Mapping) else call
    arguments = next(
        (function[key] for key in ("args", "arguments", "input") if key in function), None
    )
    name = _string(function.get("name")) or _string(call.get("tool_name")) or ""
    return ToolCall(
        _first(call, "call_id", "tool_call_id", "toolUseId", "id"), name, parsed_json(arguments)
    )


def _result(block: Mapping[Any, Any], path: Path) -> Parsed:
    key = next((key for key in ("output", "response") if key in block), "content")
    if key == "response":  # Gemini's.
        result = Parsed("tool", name=_first(block, "name"), tool_call_id=_first(block, "id"))
    else:
        result = Parsed("tool", name=_first(block, "tool_name"))
        result.tool_call_id = _first(block, "tool_use_id", "toolUseId", "call_id", "tool_call_id")
    result.failed = (
        block.get("is_error") is True
        or block.get("status") == "error"
        or (key == "response" and bool(_member(block[key], "error")))
        or block.get("part_kind") == "retry-prompt"
        or _string(block.get("outcome")) not in (None, "success")
    )
    return _with_content(result, block.get(key), (*path, key))[-1]


def _id(fields: Mapping[Any, Any]) -> str | None:
    given = fields.get("id")
    text = str(given) if type(given) is int else _string(given)
    return None if text == PLACEHOLDER_ID else text


def _member(value: Any, key: str) -> Any:
    fields = fields_of(value)
    return fields.get(key) if isinstance(fields, Mapping) else None


def _first(fields: Mapping[Any, Any], *keys: str) -> str | None:
    return next(filter(None, (_string(fields.get(key)) for key in keys)), None)


def _string(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None
