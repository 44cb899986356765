"""How search folds and splits a text: for the index, for a query and for the viewer's marks."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, filterfalse
from operator import invert
from typing import Any
from unicodedata import category, normalize
from zlib import crc32

from stepstore._util.sql_copy import DEEPEST
from stepstore._util.text import from_bytes, to_bytes

SEARCHED = 8 * 1024 * 1024
"""How many characters of a message, an error or a resume value search covers."""
_MOST_OF_A_STEP = 250_000
_MOST_TERMS = 32

_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{4}|\\[nrt]")
# Soft hyphens, joiners, direction marks and variation selectors change only how a word is drawn.
_INVISIBLE = re.compile("[\u00ad\u200c-\u200f\u2060\ufe00-\ufe0f]")
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean put no space around a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_PUNCTUATION = bytes(code for code in range(128) if not re.match(r"[\w.@-]", chr(code)))
_WITHOUT_PUNCTUATION = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))
_ASCII = re.compile("[a-z0-9]+"), re.compile(r"(?<![a-z0-9])([a-z0-9]++[-_.@])(?=([a-z0-9]+))")


def digests(values: Iterable[Any]) -> list[int]:
    """What a step's row keeps for search, of all the text in each value.

    Each word has a positive digest. Two words that touch, or that `-`, `_`, `.` or `@` joins, also
    have a negative one together. So `mia_li` does not find "Li and Mia".
    """
    return _digests(" ".join(_with_unescaped(_text_of(value)) for value in values))


def terms(search: str) -> list[list[int]]:
    """For each term of a search, the digests that one step must have."""
    return list(filter(None, map(_digests, dict.fromkeys(search.split()))))[:_MOST_TERMS]


def has_a_term(value: Any, search: str) -> bool:
    wanted = terms(search)
    found = set(digests([value])) if wanted else set()
    return any(map(found.issuperset, wanted))


def _digests(text: str) -> list[int]:
    # A long text repeats most of its words, and each needs only one look.
    distinct = set(to_bytes(text).translate(_WITHOUT_PUNCTUATION).split())
    runs = _folded(from_bytes(b" ".join(distinct))).split()
    words, pairs = set[str](), set[str]()
    plain, others = filter(str.isascii, runs), filterfalse(str.isascii, runs)
    for is_ascii, part in ((True, " ".join(plain)), (False, " ".join(others))):
        if part:
            word, pair = _ASCII if is_ascii else _unicode_patterns()
            words.update(word.findall(part))
            pairs.update(map("".join, pair.findall(part)))
    return sorted({*_digests_of(words), *map(invert, _digests_of(pairs))})


def _digests_of(found: set[str]) -> list[int]:
    return [each >> 1 for each in map(crc32, to_bytes(" ".join(_shortest(found))).split())]


def _shortest(found: set[str]) -> Iterable[str]:
    """Where there are too many, encoded data must not crowd out the words around it."""
    if len(found) <= _MOST_OF_A_STEP:
        return found
    return sorted(sorted(found), key=len)[:_MOST_OF_A_STEP]


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    folded = normalize("NFKC", normalize("NFKC", _INVISIBLE.sub("", text)).casefold())
    # Folding leaves the dot of a Turkish capital I as a mark of its own.
    return folded.replace("i\u0307", "i").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


@cache
def _unicode_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Python's `\\w` lacks the combining marks, in which Indic scripts write their vowels."""
    marks = "".join(char for char in map(chr, range(0x300, 0x20000)) if category(char)[0] == "M")
    letter = rf"(?![{_UNSPACED}])(?:[^\W_]|[{marks}])"
    word = rf"(?:(?<!{letter})(?:{letter})++|(?=\w|[{marks}])[{_UNSPACED}])"
    return re.compile(word), re.compile(f"({word}[-_.@]?)(?=({word}))")


def _with_unescaped(text: str) -> str:
    """Text is often JSON, where an escape would cling to the next word or hide a letter."""
    if "\\" not in text:
        return text
    plain = _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)) if found[0][2:] else " ", text)
    return f"{text} {plain}"


def _text_of(value: Any) -> str:
    return " ".join(_strings(value, 0))[:SEARCHED]


def _strings(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str | int | float):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple) and depth < DEEPEST:
        for item in chain(*value.items()) if isinstance(value, Mapping) else value:
            yield from _strings(item, depth + 1)
