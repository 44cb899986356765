"""Finds the credentials of the HTTP requests that an exception holds, and masks them.

HTTP libraries share no base class, so their objects are known by their attributes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, unquote_plus

_SECRET_NAME = re.compile(
    "(auth|authorization|cookie|credential|key|password|secret|sig|signature|token)(?![a-z])",
    re.IGNORECASE,
)
_URL = re.compile(r"(?:(?P<scheme>[^/?#]*//)(?P<login>[^/?#]*@)?)?(?P<path>[^?#]*)(?P<query>[^#]*)")
# A placeholder key such as "x" also occurs in ordinary text.
_SHORTEST_SECRET = 8
_MOST_OBJECTS = 10_000


class Credentials:
    """Those of an exception, and of the exceptions that led to it."""

    def __init__(self, error: BaseException) -> None:
        found = {secret for each in _reachable(error) for secret in _secrets_of(each)}
        self._secrets = sorted((s.encode(errors="replace") for s in found), key=len, reverse=True)

    def mask(self, data: bytes) -> bytes:
        """The length stays the same, so a serialized value stays readable."""
        for secret in self._secrets:
            data = data.replace(secret, re.sub(rb"[^?@]", b"*", secret))
        return data

    def mask_text(self, text: str) -> str:
        return self.mask(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")


def attribute(value: Any, *names: str) -> Any:
    """The first of these that is set. A property may raise, as httpx's `request` does."""
    for name in names:
        with suppress(Exception):
            if (found := getattr(value, name)) is not None:
                return found
    return None


def header_pairs(headers: Any) -> list[tuple[str, str]]:
    with suppress(Exception):
        pairs = attribute(headers, "multi_items", "items")()
        return [(_text(name), _text(value)) for name, value in pairs]
    return []


def is_request(value: Any) -> bool:
    return isinstance(attribute(value, "method"), str) and _has_headers(value)


def is_response(value: Any) -> bool:
    return isinstance(attribute(value, "status_code", "status"), int) and _has_headers(value)


def bare_url(value: Any) -> str:
    """That of a request or a response, without its userinfo and its query."""
    parts = _url_parts(value)
    return parts["scheme"] + parts["path"]


def _has_headers(value: Any) -> bool:
    return attribute(attribute(value, "headers"), "items") is not None


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _url_parts(value: Any) -> dict[str, str]:
    match = _URL.match(_text(attribute(value, "real_url", "url") or ""))
    assert match  # Each part is optional.
    return match.groupdict("")


def _reachable(error: BaseException) -> list[Any]:
    found: list[Any] = [error]
    seen = {id(error)}
    for value in found:
        for part in _parts_of(value):
            is_plain = isinstance(part, str | bytes | int | float | None)
            if not is_plain and id(part) not in seen and len(found) < _MOST_OBJECTS:
                seen.add(id(part))
                found.append(part)
    return found


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, BaseException):
        own = [*value.args, *vars(value).values(), attribute(value, "response")]
        return [value.__cause__, value.__context__, *own]
    if is_response(value):
        return [attribute(value, name) for name in ("request", "request_info", "history")]
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def _secrets_of(value: Any) -> Iterator[str]:
    if not (is_request(value) or is_response(value)):
        return
    url = _url_parts(value)
    # An error's text often quotes the URL, and any parameter may be the key.
    yield from (part for part in (url["login"], url["query"]) if len(part) > 1)
    named = [parameter.partition("=")[::2] for parameter in url["query"][1:].split("&")]
    named += [("password", part) for part in url["login"][:-1].split(":")[-1:]]
    if not is_response(value):
        named += header_pairs(value.headers)
    for name, text in named:
        if _SECRET_NAME.search(name):
            # A server may echo only the token of "Bearer token", or the value of one cookie.
            cookies = [cookie.partition("=")[2] for cookie in text.split(";")]
            for word in (text, text.rpartition(" ")[2], *cookies):
                forms = word, unquote(word), unquote_plus(word)
                yield from (form for form in forms if len(form) >= _SHORTEST_SECRET)
