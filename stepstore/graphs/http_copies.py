"""Copies of the HTTP requests, responses and headers that an exception holds.

The originals hold sockets and credentials. Stored errors name the classes here, so those must
keep their module, names and fields.
"""

import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stepstore._util.credentials import attribute, bare_url, header_pairs, is_request, is_response
from stepstore.values.classes import find_class

# Only these libraries' classes are ever called. A fork of httpx has a name such as httpx2.
_LIBRARIES = re.compile(r"httpx\w*|requests")
_HEADER_CLASSES = re.compile("Headers|HeaderDict|CaseInsensitiveDict|CIMultiDict|HTTPMessage")
_CREDENTIAL_HEADERS = re.compile("authorization|cookie|api[-_]?key|[-_]token$", re.IGNORECASE)
_DEEPEST = 4


@dataclass(eq=False)
class Headers(Mapping[str, str]):
    """Looks a name up in any case."""

    library: str | None
    pairs: list[tuple[str, str]]

    def __getitem__(self, name: str) -> str:
        if found := [value for key, value in self.pairs if key.lower() == name.lower()]:
            return ", ".join(found)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter({name.lower(): name for name, _ in self.pairs}.values())

    def __len__(self) -> int:
        return len(list(iter(self)))


@dataclass
class Request:
    """It has no headers, body, query or userinfo, since any of them may hold a key."""

    library: str | None
    method: str
    url: str

    @property
    def headers(self) -> Headers:
        return Headers(None, [])

    @property
    def real_url(self) -> str:
        """aiohttp's errors make their text from this."""
        return self.url


@dataclass
class Response:
    library: str | None
    status_code: int
    reason: str
    headers: Headers
    content: bytes
    url: str
    request: Request | None

    @property
    def status(self) -> int:
        return self.status_code

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.content)


def with_copies(value: Any) -> Any:
    """The value, with a copy in the place of each request, response and set of headers."""
    return _replace(value, _copy, _DEEPEST)


def with_originals(value: Any) -> Any:
    """A copy from httpx or requests becomes that library's own object, if it is imported."""
    return _replace(value, _original, _DEEPEST)


def _replace(value: Any, replace: Callable[[Any], Any], depth: int) -> Any:
    if depth and type(value) in (list, tuple):
        return type(value)(_replace(item, replace, depth - 1) for item in value)
    if depth and type(value) is dict:
        return {key: _replace(item, replace, depth - 1) for key, item in value.items()}
    return replace(value)


def _copy(value: Any) -> Any:
    if isinstance(value, BaseException | Headers | Request | Response):
        return value
    if is_response(value):
        request = attribute(value, "request", "request_info")
        # The public `content` of requests would wait for a body that has not been read yet.
        body = attribute(value, "_content", "_body", "content")
        return Response(
            _library_of(value),
            int(attribute(value, "status_code", "status")),
            str(attribute(value, "reason_phrase", "reason") or ""),
            _copy_headers(value.headers),
            body if isinstance(body, bytes) else b"",
            bare_url(value),
            _copy(request) if is_request(request) else None,
        )
    if is_request(value):
        return Request(_library_of(value), value.method, bare_url(value))
    return _copy_headers(value) if _HEADER_CLASSES.search(type(value).__name__) else value


def _copy_headers(headers: Any) -> Headers:
    pairs = [pair for pair in header_pairs(headers) if not _CREDENTIAL_HEADERS.search(pair[0])]
    return Headers(_library_of(headers), pairs)


def _library_of(value: Any) -> str | None:
    packages = (cls.__module__.partition(".")[0] for cls in type(value).__mro__)
    return next(filter(_LIBRARIES.fullmatch, packages), None)


def _original(copy: Any) -> Any:
    if isinstance(copy, Headers | Request | Response):
        with suppress(Exception):  # The library is not imported, or refuses. The copy will do.
            if copy.library and _LIBRARIES.fullmatch(copy.library):
                return _of_requests(copy) if copy.library == "requests" else _of_httpx(copy)
    return copy


def _of_httpx(copy: Headers | Request | Response) -> Any:
    cls = find_class(str(copy.library), type(copy).__name__)
    if isinstance(copy, Headers):
        return cls([(name.encode(), value.encode()) for name, value in copy.pairs])
    if isinstance(copy, Request):
        return cls(copy.method, copy.url)
    response = cls(
        copy.status_code,
        content=copy.content,
        request=_original(copy.request),
        extensions={"reason_phrase": copy.reason.encode()},
    )
    # Given a Content-Encoding, the constructor would decompress the body a second time.
    response.headers = _original(copy.headers)
    return response


def _of_requests(copy: Headers | Request | Response) -> Any:
    if isinstance(copy, Headers):
        return find_class("requests.structures", "CaseInsensitiveDict")(copy)
    if isinstance(copy, Request):
        request = find_class("requests", "PreparedRequest")()
        request.method, request.url = copy.method, copy.url
        request.prepare_headers({})
        return request
    response = find_class("requests", "Response")()
    response.status_code, response.reason, response.url = copy.status_code, copy.reason, copy.url
    response.headers, response.request = _original(copy.headers), _original(copy.request)
    response.raw = io.BytesIO(copy.content)
    _ = response.content  # Read now, as it was in the original.
    charset = re.search(r"charset=\"?([\w-]+)", copy.headers.get("content-type", ""))
    response.encoding = charset and charset[1]
    return response
