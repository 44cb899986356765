"""A conversation in the message format of OpenAI's Chat Completions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from stepstore._util.json_text import to_json
from stepstore.conversations.forms import read
from stepstore.conversations.records import Message, ToolCall


def to_openai(messages: Sequence[Message]) -> list[dict[str, Any]]:
    converted: list[dict[str, Any]] = []
    said = [
        each for each in _with_call_ids(messages) if not (_is_summary(each) or _is_providers(each))
    ]
    for message in _results_after_calls(said):
        each: dict[str, Any] = {"role": message.role, "content": _content(message)}
        if message.name:
            each["name"] = message.name
        if message.role == "tool":
            each["tool_call_id"] = message.tool_call_id
        if message.tool_calls:
            each["tool_calls"] = [_call(call, message.value) for call in message.tool_calls]
            # The Responses API lists parallel calls one by one. This format wants them together.
            if not message.text and converted and "tool_calls" in converted[-1]:
                converted[-1]["tool_calls"] += each["tool_calls"]
                continue
        converted.append(each)
    return converted


def _with_call_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """This format needs them. Where a call has none, its result comes in order and by name."""
    waiting: list[ToolCall] = []
    for message in messages:
        if message.tool_calls:
            calls = [
                call if call.id else replace(call, id=f"call_{message.position}_{number}")
                for number, call in enumerate(message.tool_calls)
            ]
            waiting = [call for call in calls if call not in message.tool_calls]
            message = replace(message, tool_calls=calls)
        elif message.role == "tool" and not message.tool_call_id:
            call = next((each for each in waiting if message.name in (None, each.name)), None)
            if call:
                waiting.remove(call)
                message = replace(message, tool_call_id=call.id)
        yield message


def _is_summary(message: Message) -> bool:
    """LangChain's middleware writes it as the user, and all that it sums up is listed anyway."""
    match message.value:
        case {"additional_kwargs": {"lc_source": "summarization"}}:
            return True
    return False


def _is_providers(message: Message) -> bool:
    """This format has no form for a tool that the provider runs."""
    is_empty = not (message.text or message.tool_calls or message.tool_call_id)
    return is_empty and any(each.provider_events for each in read(message.value))


def _results_after_calls(messages: Iterable[Message]) -> list[Message]:
    """A user may speak while a call waits for approval, which is then answered as cancelled."""
    turns: list[list[Message]] = []
    callers: dict[str | None, list[Message]] = {}
    for message in messages:
        if message.role == "tool" and turns:
            # Calls that are listed one by one stay together, with all their results after them.
            is_late = not turns[-1][0].tool_calls and message.tool_call_id in callers
            (callers[message.tool_call_id] if is_late else turns[-1]).append(message)
        else:
            turns.append([message])
            callers.update((call.id, turns[-1]) for call in message.tool_calls)
    return [message for turn in turns for message in turn]


def _content(message: Message) -> Any:
    given = message.value.get("content") if isinstance(message.value, dict) else None
    if isinstance(given, list) and message.role == "user":
        parts = list(filter(None, map(_part, given)))
        texts = [part["text"] for part in parts if part["type"] == "text"]
        if len(texts) < len(parts) or (texts and "".join(map(str, texts)) != message.text):
            return parts
    return message.text or (None if message.tool_calls else "")


def _part(block: Any) -> dict[str, Any] | None:
    """A block of OpenAI's, LangChain's or Anthropic's as a part of a user's message."""
    if not isinstance(block, dict):
        return {"type": "text", "text": block} if isinstance(block, str) else None
    kind = block.get("type", "text")
    if kind in ("text", "input_text", "text-plain") and "text" in block:
        return {"type": "text", "text": block.get("text")}
    if kind in ("image_url", "input_audio", "file") and kind in block:
        return block
    source = block["source"] if isinstance(block.get("source"), dict) else block
    media_type = source.get("mime_type") or source.get("media_type")
    data = media_type and (source.get("base64") or source.get("data"))
    inline = data and source.get("type") != "text" and f"data:{media_type};base64,{data}"
    if kind in ("image", "input_image") and (
        url := inline or source.get("url") or source.get("image_url")
    ):
        return {"type": "image_url", "image_url": {"url": url}}
    if kind in ("file", "document") and inline:
        return {"type": "file", "file": {"file_data": inline}}
    if kind in ("file", "input_file"):
        named = {key: block[key] for key in ("file_data", "file_id", "filename") if block.get(key)}
        return {"type": "file", "file": named} if named else None
    if kind == "audio" and data:
        encoding = "mp3" if media_type == "audio/mpeg" else str(media_type).rpartition("/")[2]
        return {"type": "input_audio", "input_audio": {"data": data, "format": encoding}}
    if kind == "document" and source.get("type") == "text":
        return {"type": "text", "text": data}
    return None


def _call(call: ToolCall, source: Any) -> dict[str, Any]:
    function = {"name": call.name, "arguments": _arguments(call, source)}
    return {"id": call.id, "type": "function", "function": function}


def _arguments(call: ToolCall, source: Any) -> str:
    """As the model wrote them, where the message still has that."""
    listed = source.get("tool_calls") if isinstance(source, dict) else None
    for each in listed if isinstance(listed, list) else ():
        function = each.get("function") if isinstance(each, dict) else None
        text = function.get("arguments") if isinstance(function, dict) else None
        if isinstance(text, str) and call.id and each.get("id") == call.id:
            return text
    if isinstance(call.arguments, str):
        return call.arguments
    return to_json(call.arguments or {}, ensure_ascii=False, separators=(",", ":"))
