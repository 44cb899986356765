"""Who may ask: checks of the Host header, the calling site and the caller's address."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stepstore._util.text import printable
from stepstore.database import Database
from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.web.errors import status_and_message
from stepstore.web.sign_in import RequireToken

SET_A_TOKEN = "Set STEPSTORE_TOKEN or --token, or in Python `token`."
HIDDEN_CONTENT_NEEDS_TOKEN = (
    "The viewer decrypts and shows what a payload codec, `redact` or `plain_delta=False` hides, "
    f"so it needs a token. {SET_A_TOKEN}"
)
_SECURITY_HEADERS = {
    # No inline script runs, so stored text could not even if it escaped its quoting. Bars take
    # their lengths from style attributes.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self'; style-src-attr 'unsafe-inline'; img-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def is_outsider(request: HTTPConnection) -> bool:
    """Whether it has come from another machine."""
    peer = _address(request.client.host) if request.client else None
    return bool(peer and not peer.is_loopback)


def answers_to(host_header: str, hosts: Collection[str], *, any_address: bool) -> bool:
    """DNS rebinding needs a name, so `any_address` is safe once a token keeps strangers out."""
    name = _hostname(host_header)
    return is_loopback(name) or name in hosts or bool(any_address and _address(name))


def checked_hosts(given: Iterable[str]) -> frozenset[str]:
    names = [given] if isinstance(given, str) else given
    hosts = frozenset(host.lower().strip("[]") for host in names)
    for host in hosts:
        if not host or _hostname(f"[{host}]" if ":" in host else host) != host or "*" in host:
            raise ConfigurationError(
                f"{host!r} is not a host name. Write it like agents.example.com, with no port."
            )
    return hosts


def origin_of(url: str) -> str:
    """A site's address in the form in which browsers send it."""
    try:
        parts = urlsplit(url.strip().lower())
        if parts.scheme in ("http", "https") and parts.hostname and "*" not in parts.netloc:
            usual = 80 if parts.scheme == "http" else 443
            site = parts.netloc.removesuffix(f":{usual}") if parts.port else parts.netloc
            return f"{parts.scheme}://{site}"
    except ValueError:
        pass
    raise ConfigurationError(f"{url!r} is not a site. Write it like https://temporal.example.com.")


@dataclass(frozen=True, slots=True)
class AccessRules:
    token: str | None
    hosts: frozenset[str]
    origins: frozenset[str]
    behind_login: bool
    database: Database
    shows_hidden_content: Callable[[], Awaitable[bool]]
    """Whether the pages would now show what is hidden from SQL's readers."""

    def __post_init__(self) -> None:
        outside = sorted(host for host in self.hosts if not is_loopback(host))
        if outside and not (self.token or self.behind_login):
            raise ConfigurationError(
                f"Others can reach {outside[0]}, so the viewer needs a token. {SET_A_TOKEN}"
            )

    def middleware(self) -> Iterator[Middleware]:
        """From the outermost in. Browsers send no token with a preflight, so CORS comes before it."""
        yield Middleware(_AddSecurityHeaders)
        yield Middleware(_Check, self._check_site)
        yield Middleware(
            CORSMiddleware,
            allow_origins=self.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["X-Namespace", "Authorization", "Authorization-Extras"],
            allow_credentials=True,
        )
        if self.token:
            yield Middleware(RequireToken, self.token, self.database)
        else:
            yield Middleware(_Check, self._check_without_token)

    async def _check_site(self, request: Request) -> Response | None:
        """CORS only hides the answer from another site. This refuses the request itself."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not answers_to(host, self.hosts, any_address=bool(self.token)):
            return PlainTextResponse(
                "The viewer does not answer to this Host. Name it with --allow-host.", 400
            )
        # Behind a proxy that rewrites Host, only the browser knows that a form is the viewer's own.
        is_own = origin in (None, f"http://{host}", f"https://{host}") or (
            self.token and request.headers.get("sec-fetch-site") == "same-origin"
        )
        if not is_own and origin not in self.origins:
            return PlainTextResponse(
                "This site may not call the viewer. Name it with --allow-origin.", 403
            )
        return None

    async def _check_without_token(self, request: Request) -> Response | None:
        if is_outsider(request) and not self.behind_login:
            return PlainTextResponse(f"Only this machine may ask. {SET_A_TOKEN}", 403)
        try:
            # Asked for each request, since a worker that hides content can start at any time.
            if await self.shows_hidden_content():
                return PlainTextResponse(HIDDEN_CONTENT_NEEDS_TOKEN, 403)
        except StepstoreError as error:
            status, message = status_and_message(error)
            return PlainTextResponse(printable(message), status)
        return None


def _hostname(host_header: str) -> str:
    try:
        parts = urlsplit(f"//{host_header}")
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == host_header and not parts.username else ""


@dataclass(frozen=True, slots=True)
class _Check:
    app: ASGIApp
    refusal: Callable[[Request], Awaitable[Response | None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = await self.refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send)


@dataclass(frozen=True, slots=True)
class _AddSecurityHeaders:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self.app(scope, receive, send_with_headers)
