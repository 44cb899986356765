"""Cuts a value of any size down to an outline that a page can hold."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepstore._util.text import human_bytes
from stepstore.checkpoints.time_travel import Unreduced
from stepstore.conversations import forms
from stepstore.conversations.records import Message, ToolCall

LONGEST_TEXT = 20_000
_FOLDED_TEXT = 700
_FOLDED_LINES = 12
_FOLDED_NODES = 25
_PREVIEW = 240
_NODES_IN_A_FOLD = 4
_ITEMS = 100
_DEEPEST = 12
_LONGEST_JSON = 500_000
_LARGEST_INTEGER_BITS = 10_000  # Python refuses to print much more.
_SHOWN_FIELDS = ("role", "type", "content", "name", "tool_call_id", "tool_calls", "output")
_SHOWN_BLOCKS = (
    "text",
    "input_text",
    "output_text",
    "refusal",
    "tool_use",
    "tool_call",
    "tool_result",
)


@dataclass(slots=True)
class Node:
    kind: str
    """text, literal, object, list, conversation, message, call, unreduced or cut."""
    text: str = ""
    children: list[tuple[str, "Node"]] = field(default_factory=list)
    size: int = 0
    left_out: int = 0
    """How many of its characters or items are only in the download."""
    folded: bool = False
    message: forms.Parsed | Message | None = None
    nested: list[Any] = field(default_factory=list)
    """For a call in a session's conversation: the rows of its subagents and of its result."""
    # A search sets these three. In a list of pieces, every second one is a match.
    is_open: bool = False
    pieces: list[str] = field(default_factory=list)
    excerpt: list[str] = field(default_factory=list)

    @property
    def preview(self) -> str:
        return self.text[:_PREVIEW]


def outline(value: Any) -> Node:
    return Outliner().node(value, 0)


class Outliner:
    """Makes outlines until it has used up its characters and nodes, and then cuts the rest short."""

    def __init__(self, characters: int = 200_000, nodes: int = 3000) -> None:
        self._characters = characters
        self._nodes = nodes

    def node(self, value: Any, depth: int, key: str = "") -> Node:
        self._nodes -= 1
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, bytes | bytearray):
            return Node("cut", f"{human_bytes(len(value))} of binary data")
        if isinstance(value, int) and value.bit_length() > _LARGEST_INTEGER_BITS:
            return Node("cut", "A very large number")
        if not isinstance(value, dict | list | tuple):
            plain = value is None or isinstance(value, int | float)
            return Node("literal", json.dumps(value)) if plain else self._text(str(value))
        if not value:
            return Node("literal", "{}" if isinstance(value, dict) else "[]")
        if depth >= _DEEPEST:
            return Node("cut", "Nested more deeply")
        if isinstance(value, Unreduced):
            return self._unreduced(value, depth, key)
        if isinstance(value, dict):
            if forms.read(value):
                return self._conversation([value], depth, shorthand=False)
            return self._group("object", value.items(), len(value), depth)
        # Only under `messages` is ("user", "Hello") surely a message.
        # A bare string reads best as it is.
        shorthand = key == "messages"
        ends = (end for end in (value[0], value[-1]) if not isinstance(end, str))
        if any(forms.read(end, shorthand=shorthand) for end in ends):
            return self._conversation(value, depth, shorthand)
        return self._group("list", enumerate(value), len(value), depth)

    def message(self, message: forms.Parsed | Message, value: Any, depth: int = 0) -> Node:
        """`value` is what the message was read from."""
        self._nodes -= 1
        text, inner = message.text, depth + 1
        calls: Sequence[ToolCall] = (
            message.tool_calls if isinstance(message, Message) else list(message.calls.values())
        )
        parts = []
        if text and message.role == "tool":
            parts.append(("result", self._tool_result(text, inner)))
        elif text:
            parts.append(("text", self._text(text, may_fold=message.role == "system")))
        arguments = self._children(enumerate(call.arguments for call in calls), inner)
        for call, (_, node) in zip(calls, arguments, strict=False):
            parts.append(("call", Node("call", call.name[:_PREVIEW], [(call.id or "", node)])))
        if others := _other_fields(value, only_content=isinstance(message, Message)):
            group = self._group("object", others.items(), len(others), inner)
            # Otherwise a message of one image would look empty.
            kinds = (str(block.get("type", ""))[:40] for block in others.get("content", ())[:10])
            group.text = ", ".join(filter(None, dict.fromkeys(kinds)))
            parts.append(("others", group))
        left_out = len(calls) - len(arguments)
        return Node("message", children=parts, left_out=left_out, message=message)

    def _unreduced(self, channel: Unreduced, depth: int, key: str) -> Node:
        updates = channel["updates"]
        items = [item for each in updates for item in (each if isinstance(each, list) else [each])]
        # Updates that are messages read best as one conversation.
        is_talk = any(forms.read(item, shorthand=key == "messages") for item in items[-1:])
        since = self.node(items if is_talk else updates, depth + 1, key)
        if "snapshot" not in channel:
            return Node("unreduced", children=[("Its updates, with no snapshot yet", since)])
        snapshot = self.node(channel["snapshot"], depth + 1, key)
        return Node("unreduced", children=[("Last snapshot", snapshot), ("Updates since", since)])

    def _tool_result(self, text: str, depth: int) -> Node:
        if len(text) > _LONGEST_JSON or not text.lstrip().startswith(("{", "[")):
            return self._text(text)
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return self._text(text)
        before = self._nodes
        node = self.node(value, depth)
        node.folded = node.kind in ("object", "list") and before - self._nodes > _FOLDED_NODES
        return node

    def _text(self, text: str, *, may_fold: bool = True) -> Node:
        shown = text[: max(min(LONGEST_TEXT, self._characters), _PREVIEW)]
        self._characters -= len(shown)
        left_out = len(text) - len(shown)
        self._nodes -= _NODES_IN_A_FOLD if left_out else 0
        is_long = len(text) > _FOLDED_TEXT or shown.count("\n") > _FOLDED_LINES
        folded = (may_fold and is_long) or len(text) > LONGEST_TEXT
        return Node("text", shown, size=len(text), left_out=left_out, folded=folded)

    def _group(self, kind: str, items: Iterable[tuple[Any, Any]], size: int, depth: int) -> Node:
        children = self._children(items, depth)
        folded = depth > 0 and (size > 12 or depth > 4)
        return Node(kind, "", children, size, size - len(children), folded)

    def _children(self, items: Iterable[tuple[Any, Any]], depth: int) -> list[tuple[str, Node]]:
        children: list[tuple[str, Node]] = []
        for key, item in items:
            # The top level always shows, so that one large field cannot hide the others.
            if len(children) == _ITEMS or (self._nodes < 0 and depth > 0):
                break
            label = str(key)[:_PREVIEW]
            children.append((label, self.node(item, depth + 1, label)))
        return children

    def _conversation(self, items: Sequence[Any], depth: int, shorthand: bool) -> Node:
        """The latest messages, since those are what the node acted on."""
        children: list[tuple[str, Node]] = []
        left_out = len(items)
        for item in items[: -_ITEMS - 1 : -1]:
            if self._nodes < 0:
                break
            left_out -= 1
            messages = forms.read(item, shorthand=shorthand)[-_ITEMS:]
            nodes = [self.message(each, item, depth) for each in messages]
            children += [("", node) for node in nodes[::-1] or [self.node(item, depth + 1)]]
        return Node("conversation", "", children[::-1], len(items), left_out)


def _other_fields(value: Any, *, only_content: bool) -> dict[Any, Any]:
    """What a message's text and calls leave out, such as images, reasoning and token counts."""
    if not isinstance(value, dict):
        return {}
    if isinstance(value.get("kwargs"), dict):
        value = value["kwargs"]
    content = value.get("content")
    is_tool = "tool" in (value.get("role"), value.get("type"))
    blocks = [
        block
        for block in (content if isinstance(content, list) else ())
        if isinstance(block, dict) and block.get("type") not in _SHOWN_BLOCKS
        # A block with no type is in the text, if it has some or is an item of a tool's own list.
        if "type" in block or not (is_tool or block.keys() & {"text", "toolUse", "toolResult"})
    ]
    rest = {} if only_content else {k: v for k, v in value.items() if k not in _SHOWN_FIELDS}
    return {k: v for k, v in {"content": blocks, **rest}.items() if v not in (None, [], {})}
