"""Marks the words of a search in an outline, and unfolds it."""

import re
from typing import Any

from stepstore._util.json_text import to_json
from stepstore.conversations import words
from stepstore.web.outline import Node

_CONTEXT = 200
_MOST_TERMS = 32
_MOST_MARKS = 50


class Search:
    def __init__(self, typed: str) -> None:
        self._typed = typed
        self._terms = list(dict.fromkeys(typed.split()))[:_MOST_TERMS]
        pieces = (re.findall(r"[^\W_]+", term) for term in self._terms)
        wanted = "|".join(r"[\W_]?".join(map(re.escape, each)) for each in pieces if each)
        # Only Latin letters and digits end a word here, since some scripts put no space around one.
        self._pattern = re.compile(f"(?<![a-z0-9])({wanted or '(?!)'})(?![a-z0-9])", re.IGNORECASE)

    def __bool__(self) -> bool:
        return bool(self._terms)

    def terms_in(self, searched: Any) -> int:
        """How many terms a value has, decided as the search of sessions decides it."""
        if not (self._terms and words.has_a_term(searched, self._typed)):
            return 0
        if len(self._terms) == 1:
            return 1
        return sum(words.has_a_term(searched, term) for term in self._terms)

    def mark(self, node: Node, searched: Any) -> None:
        """`searched` is all the text behind the `node`."""
        if not self._mark_within(node):
            node.excerpt = self._excerpt(searched)

    def _mark_within(self, node: Node) -> bool:
        node.is_open = True
        node.pieces = self._pattern.split(node.text, _MOST_MARKS)
        return any(
            [len(node.pieces) > 1, *(self._mark_within(child) for _, child in node.children)]
        )

    def _excerpt(self, searched: Any) -> list[str]:
        """For a match in a part that is too long for the page."""
        text = re.sub(r"\\[nrt]", " ", to_json(searched, ensure_ascii=False))
        if not (found := self._pattern.search(text)):
            return []
        start, end = found.span()
        return [text[max(start - _CONTEXT, 0) : start], found[0], text[end : end + _CONTEXT]]
