"""What search needs of a text that is too long for the SQL copy."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stepstore._util.text import sql_safe, to_bytes
from stepstore.history_sink.sql_copy import DEEPEST, PREVIEW

_MOST_CODES = 256
_SEARCHED_FOR_CODES = 1024 * 1024
_CODE = re.compile(rb"(?=\d*[a-zA-Z])(?=[a-zA-Z]*\d)\w{5,40}|\d{6,40}|[A-Z]{6,40}")
_WORDS_ONLY = bytes(byte if bytes([byte]).isalnum() else 32 for byte in range(256))

_SEARCHED_FOR_WORDS = 8 * 1024 * 1024
_ROOM_FOR_WORDS = 256 * 1024
_PUNCTUATION = ".,;:!?\"'()[]{}<>*`"


def codes_in(text: str) -> str:
    """For tools' results. An index of all their words would be larger than the rest of the store."""
    cut = text[PREVIEW - 40 : _SEARCHED_FOR_CODES]
    words = dict.fromkeys(to_bytes(cut).translate(_WORDS_ONLY).split())
    codes = [
        word for word in words if (word.isupper() or not word.isalpha()) and _CODE.fullmatch(word)
    ]
    return b" ".join(codes[:_MOST_CODES]).decode()


class Vocabulary:
    """The distinct words of one row. Each is a write to the index, so their room is limited."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._room = _ROOM_FOR_WORDS

    def add(self, value: Any) -> str:
        """The words in a value that this row does not have yet."""
        text = " ".join(_strings(value))[:_SEARCHED_FOR_WORDS]
        # Only spaces split them, since search looks for `a@b.org` as it was written.
        words = dict.fromkeys(word.strip(_PUNCTUATION) for word in dict.fromkeys(text.split()))
        new = [word for word in words if word and word not in self._known]
        self._known.update(new)
        # The shortest come first, so that encoded data cannot crowd out the words around it.
        listed = " ".join(sorted(new, key=len))
        if len(listed) > self._room:
            listed = f"{listed[: self._room]} {codes_in(text)}"
        self._room = max(0, self._room - len(listed))
        return sql_safe(listed.strip())


def _strings(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str | int | float):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple) and depth < DEEPEST:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item, depth + 1)
