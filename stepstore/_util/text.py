"""Users' text, made safe for Postgres and for terminals."""

import hashlib
import re
from collections.abc import Sequence
from uuid import UUID

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPE = re.compile(r"\\(?:[\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


def sql_safe(text: str) -> str:
    """Replace the two things that Postgres text cannot hold: NUL and lone surrogates."""
    text = text.replace("\x00", "\N{SYMBOL FOR NULL}")
    return text if text.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def from_bytes(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def name_digest(*parts: str) -> UUID:
    """A fixed-size key for names of any length and content."""
    digest = hashlib.sha256()
    for part in map(to_bytes, parts):
        digest.update(len(part).to_bytes(8) + part)
    return UUID(bytes=digest.digest()[:16])


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, so that a terminal or a page shows them and obeys none."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else char.encode("unicode_escape").decode()
        for char in text
    )


def escape_id(name: str) -> str:
    """The form in which an id is listed. `unescape_id` reverses it."""
    return printable(name.replace("\\", "\\\\"))


def unescape_id(listed: str) -> str:
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), listed)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def human_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def first_few(names: Sequence[str], most: int = 20) -> str:
    """As in "a, b and 3 more"."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
