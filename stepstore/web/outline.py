"""Cuts a value of any size down to an outline that a page can hold."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from stepstore._util.text import human_bytes
from stepstore.web.messages import Message, as_message

_FOLDED_TEXT = 700
_FOLDED_LINES = 12
_LONGEST_TEXT = 20_000
_PREVIEW = 240
_CHARACTERS = 200_000
_NODES = 3000
_NODES_IN_A_FOLD = 4
_ITEMS = 100
_DEEPEST = 12
_LARGEST_INTEGER_BITS = 10_000  # Python refuses to print much more.


@dataclass(slots=True)
class Node:
    kind: str
    """text, literal, object, list, conversation, message, call or cut."""
    text: str = ""
    children: list[tuple[str, "Node"]] = field(default_factory=list)
    size: int = 0
    left_out: int = 0
    """How many of its characters or items are only in the download."""
    folded: bool = False
    message: Message | None = None

    @property
    def preview(self) -> str:
        return self.text[:_PREVIEW]


def outline(value: Any) -> Node:
    return _Outliner().node(value, 0)


class _Outliner:
    def __init__(self) -> None:
        self._characters = _CHARACTERS
        self._nodes = _NODES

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
        if message := as_message(value):
            return self._message(message, depth)
        if isinstance(value, dict):
            return self._group("object", value.items(), len(value), depth)
        if any(as_message(each, pairs=key == "messages") for each in (value[0], value[-1])):
            return self._conversation(value, depth)
        return self._group("list", enumerate(value), len(value), depth)

    def _text(self, text: str) -> Node:
        shown = text[: max(min(_LONGEST_TEXT, self._characters), _PREVIEW)]
        self._characters -= len(shown)
        left_out = len(text) - len(shown)
        self._nodes -= _NODES_IN_A_FOLD if left_out else 0
        folded = len(text) > _FOLDED_TEXT or shown.count("\n") > _FOLDED_LINES or left_out > 0
        return Node("text", shown, size=len(text), left_out=left_out, folded=folded)

    def _group(self, kind: str, items: Iterable[tuple[Any, Any]], size: int, depth: int) -> Node:
        children = self._children(items, depth)
        folded = depth > 0 and (size > 12 or depth > 3)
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

    def _conversation(self, items: list[Any] | tuple[Any, ...], depth: int) -> Node:
        """The latest messages, since those are what the node acted on."""
        children = []
        for item in items[: -_ITEMS - 1 : -1]:
            if self._nodes < 0:
                break
            message = as_message(item, pairs=True)
            node = self._message(message, depth) if message else self.node(item, depth + 1)
            children.append(("", node))
        return Node("conversation", "", children[::-1], len(items), len(items) - len(children))

    def _message(self, message: Message, depth: int) -> Node:
        self._nodes -= 1
        inner = depth + 1
        parts = [("block", n) for _, n in self._children(enumerate(message.blocks), inner)]
        arguments = self._children(enumerate(call.arguments for call in message.calls), inner)
        for call, (_, node) in zip(message.calls, arguments, strict=False):
            parts.append(("call", Node("call", call.name, [(call.id, node)])))
        left_out = len(message.blocks) + len(message.calls) - len(parts)
        if message.others:
            others = self._group("object", message.others.items(), len(message.others), inner)
            parts.append(("others", others))
        return Node("message", children=parts, left_out=left_out, message=message)
