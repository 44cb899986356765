"""Who may ask: the Host header, the calling site, the caller's address and the token."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import quote, urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stepstore._util.text import printable, to_bytes
from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.web.statuses import explain

SET_A_TOKEN = "Set STEPSTORE_TOKEN or --token, or in Python `token`."
REVEALS = (
    "The viewer decrypts and shows what a payload codec, `redact` or `plain_delta=False` hides, "
    f"so it needs a token. {SET_A_TOKEN}"
)
_ALWAYS = {
    # The pages have no scripts, so stored text could not run even if it escaped its quoting.
    "Content-Security-Policy": "default-src 'none'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Vary": "Origin",
}
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": "Content-Type, X-Namespace, Authorization, Authorization-Extras",
    "Access-Control-Max-Age": "600",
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
class Rules:
    token: str | None
    hosts: frozenset[str]
    origins: frozenset[str]
    behind_login: bool
    reveals: Callable[[], Awaitable[bool]]
    """Whether it would now show what is hidden from SQL's readers."""

    def check(self) -> None:
        for host in self.hosts:
            if not host or _hostname(f"[{host}]" if ":" in host else host) != host or "*" in host:
                raise ConfigurationError(
                    f"{host!r} is not a host name. Write it like agents.example.com, with no port."
                )
        if self.token:
            return
        outside = sorted(host for host in self.hosts if not is_loopback(host))
        if outside and not self.behind_login:
            raise ConfigurationError(
                f"Others can reach {outside[0]}, so the viewer needs a token. {SET_A_TOKEN}"
            )

    def answers_to(self, host: str) -> bool:
        # DNS rebinding needs a name, so an address is safe once a token keeps strangers out.
        return is_loopback(host) or host in self.hosts or bool(self.token and _address(host))


def _hostname(host_header: str) -> str:
    try:
        parts = urlsplit(f"//{host_header}")
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == host_header and not parts.username else ""


class Guard:
    def __init__(self, app: ASGIApp, rules: Rules) -> None:
        self._app = app
        self._rules = rules
        self._proof = _digest(rules.token or "")
        # Cookies ignore ports, so two viewers on one machine need different names.
        self._cookie = f"stepstore_{_digest(self._proof)[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        added = dict(_ALWAYS)
        if (origin := request.headers.get("origin")) in self._rules.origins:
            added["Access-Control-Allow-Origin"] = str(origin)
            added["Access-Control-Allow-Credentials"] = "true"

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in added.items():
                    headers.setdefault(name, value)
            await send(message)

        answer = self._check_site(request) or self._check_caller(request)
        answer = answer or await self._check_content()
        return await (answer or self._app)(scope, receive, send_with_headers)

    def _check_site(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._rules.answers_to(_hostname(host)):
            return PlainTextResponse(
                "The viewer does not answer to this Host. Name it with --allow-host.", 400
            )
        if origin and origin not in {*self._rules.origins, f"http://{host}", f"https://{host}"}:
            return PlainTextResponse(
                "This site may not call the viewer. Name it with --allow-origin.", 403
            )
        if request.method == "OPTIONS":  # Browsers send no credentials with a preflight.
            return Response(status_code=204, headers=_PREFLIGHT)
        return None

    def _check_caller(self, request: Request) -> Response | None:
        if not self._rules.token:
            peer = _address(request.client.host) if request.client else None
            if peer and not peer.is_loopback and not self._rules.behind_login:
                return PlainTextResponse(f"Only this machine may ask. {SET_A_TOKEN}", 403)
            return None
        if request.method == "GET" and self._is_token(request.query_params.get("token", "")):
            return self._sign_in(request)
        given = request.headers.get("authorization", "")
        scheme, _, rest = given.partition(" ")
        cookie = to_bytes(request.cookies.get(self._cookie, ""))
        if self._is_token(rest if scheme.lower() == "bearer" else given) or hmac.compare_digest(
            cookie, self._proof.encode()
        ):
            return None
        return PlainTextResponse(
            "This needs the token. Open /?token=TOKEN once, or send Authorization: Bearer TOKEN.",
            401,
            {"WWW-Authenticate": "Bearer"},
        )

    async def _check_content(self) -> Response | None:
        """Asked for each request, since a worker that hides content can start at any time."""
        try:
            if not self._rules.token and await self._rules.reveals():
                return PlainTextResponse(REVEALS, 403)
        except StepstoreError as error:
            status, message = explain(error)
            return PlainTextResponse(printable(message), status)
        return None

    def _is_token(self, given: str) -> bool:
        return hmac.compare_digest(_digest(given), self._proof)

    def _sign_in(self, request: Request) -> Response:
        """Trade the token for a cookie, which takes it out of the address bar."""
        page = quote(request.scope["path"].rpartition("/")[2])
        query = urlencode(
            [item for item in request.query_params.multi_items() if item[0] != "token"]
        )
        response = RedirectResponse(f"./{page}?{query}".removesuffix("?"), 303)
        secure = request.scope["scheme"] == "https"
        response.set_cookie(self._cookie, self._proof, httponly=True, secure=secure)
        return response


def _digest(text: str) -> str:
    return hashlib.sha256(to_bytes(text)).hexdigest()
