"""Checks the token, and lets a browser trade it for a cookie that expires and can be ended."""

import hashlib
import hmac
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import parse_qsl, quote, unquote, unquote_plus
from uuid import UUID, uuid4

from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stepstore._util.text import printable, to_bytes
from stepstore.database import Database
from stepstore.errors import StepstoreError
from stepstore.web import rendering, sign_out_repository
from stepstore.web.errors import status_and_message

SIGN_IN_SECONDS = 12 * 3600
_LARGEST_FORM = 64_000
_FORM = "application/x-www-form-urlencoded"


@dataclass(frozen=True, slots=True)
class _SignIn:
    id: UUID
    expires_at: int


class RequireToken:
    """Middleware. It serves the sign-in form itself, so every route behind it needs the token."""

    def __init__(self, app: ASGIApp, token: str, database: Database) -> None:
        self._app = app
        self._token = to_bytes(token)
        self._database = database
        # Cookies ignore ports, so two viewers on one machine need different names.
        self._cookie = f"stepstore_{self._signature('name')[:8]}"
        self._form = rendering.templates().get_template("sign_in.html")
        self._ended_here: set[UUID] = set()
        """Those that Postgres did not take, as from a viewer with a read-only role."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = None
        if scope["type"] == "http":
            try:
                answer = await self._answer(Request(scope, receive))
            except StepstoreError as error:
                status, message = status_and_message(error)
                answer = PlainTextResponse(printable(message), status)
        await (answer or self._app)(scope, receive, send)

    async def _answer(self, request: Request) -> Response | None:
        """None lets the request through."""
        method, page = request.method, request.scope["path"].rpartition("/")[2]
        if (method, page) == ("GET", "sign-in.css"):
            return rendering.static_file("style.css")
        if (method, page) == ("POST", "sign-out"):
            return await self._sign_out(request)

        fields = request.scope["query_string"].decode(errors="replace").split("&")
        tokens = [field.removeprefix("token=") for field in fields if field.startswith("token=")]
        query = "&".join(field for field in fields if not field.startswith("token="))
        own_page = "" if page in ("sign-in", "sign-out") else quote(page)
        # The leading ./ keeps the browser on this site.
        target = f"./{own_page}?{query}".removesuffix("?")
        # In an address + stands for a space, but people paste a token that has one as it is.
        readings = [read(token) for token in tokens[:1] for read in (unquote, unquote_plus)]
        if method == "GET" and self._any_is_token(readings):
            return self._sign_in(request, target)
        if self._has_token_header(request):
            return None
        # The form is sent to the page that showed it, since only then does a browser keep the
        # address's `#message-5`.
        is_form = page == "sign-in" or request.headers.get("content-type", "").startswith(_FORM)
        if method == "POST" and is_form:
            typed = (await _read_form(request)).get("token")
            if typed is not None and self._any_is_token([typed, typed.strip()]):
                return self._sign_in(request, target)
            if typed is not None:
                return self._ask(request, "That is not the token.")
        elif (sign_in := self._in_cookie(request)) and not await self._has_ended(sign_in):
            return None
        if method == "GET" and "text/html" in request.headers.get("accept", ""):
            ended = "Your sign-in has ended." if self._cookie in request.cookies else None
            return self._ask(request, "That is not the token." if tokens else ended)
        return PlainTextResponse(
            "This needs the token. Sign in with a browser, or send Authorization: Bearer TOKEN.",
            401,
            {"WWW-Authenticate": "Bearer"},
        )

    def _has_token_header(self, request: Request) -> bool:
        given = request.headers.get("authorization", "")
        scheme, _, rest = given.partition(" ")
        return self._any_is_token([rest if scheme.lower() == "bearer" else given])

    def _any_is_token(self, candidates: Iterable[str]) -> bool:
        # Digests have one length, so the time of a comparison tells nothing of the token's.
        digests = (hashlib.sha256(to_bytes(each)).digest() for each in candidates)
        wanted = hashlib.sha256(self._token).digest()
        return any(hmac.compare_digest(each, wanted) for each in digests)

    def _signature(self, text: str) -> str:
        return hmac.new(self._token, to_bytes(text), "sha256").hexdigest()

    def _in_cookie(self, request: Request) -> _SignIn | None:
        signed, _, signature = request.cookies.get(self._cookie, "").rpartition(".")
        if not hmac.compare_digest(to_bytes(signature), self._signature(signed).encode()):
            return None
        id, _, expires_at = signed.partition(".")
        return _SignIn(UUID(id), int(expires_at))

    async def _has_ended(self, sign_in: _SignIn) -> bool:
        if sign_in.expires_at <= time.time() or sign_in.id in self._ended_here:
            return True
        return await sign_out_repository.has_ended(self._database, sign_in.id)

    def _ask(self, request: Request, problem: str | None) -> Response:
        page = self._form.render(url=rendering.urls(request), problem=problem)
        return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})

    def _sign_in(self, request: Request, target: str) -> Response:
        signed = f"{uuid4().hex}.{int(time.time() + SIGN_IN_SECONDS)}"
        response, secure = RedirectResponse(target, 303), request.scope["scheme"] == "https"
        cookie = f"{signed}.{self._signature(signed)}"
        response.set_cookie(self._cookie, cookie, httponly=True, secure=secure)
        return response

    async def _sign_out(self, request: Request) -> Response:
        response: Response = RedirectResponse("./", 303)
        if sign_in := self._in_cookie(request):
            expires_at = datetime.fromtimestamp(sign_in.expires_at, UTC)
            try:
                await sign_out_repository.add(self._database, sign_in.id, expires_at)
            except StepstoreError as error:
                self._ended_here.add(sign_in.id)
                response = PlainTextResponse(
                    "You are signed out here, but other processes of the viewer would accept a copy "
                    f"of your cookie until it expires. {printable(str(error))}",
                    status_and_message(error)[0],
                )
        response.delete_cookie(self._cookie, httponly=True)
        return response


async def _read_form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_FORM:
            return {}
    return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
