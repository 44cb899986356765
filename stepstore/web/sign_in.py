"""Checks the token, and lets a browser trade it for a cookie."""

import hashlib
import hmac
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote, unquote, unquote_plus

from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stepstore._util.text import to_bytes
from stepstore.web import rendering

_LARGEST_FORM = 64_000


class RequireToken:
    """Middleware. It serves the sign-in form itself, so every route behind it needs the token."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._digest = _digest(token)
        # Cookies ignore ports, so two viewers on one machine need different names.
        self._cookie = f"stepstore_{_digest(self._digest)[:8]}"
        self._form = rendering.templates().get_template("sign_in.html")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = await self._answer(Request(scope, receive)) if scope["type"] == "http" else None
        await (answer or self._app)(scope, receive, send)

    async def _answer(self, request: Request) -> Response | None:
        """None lets the request through."""
        page = request.scope["path"].rpartition("/")[2]
        if (request.method, page) == ("GET", "sign-in.css"):
            return rendering.static_file("style.css")
        if (request.method, page) == ("POST", "sign-in"):
            form = await _read_form(request)
            typed, target = form.get("token", ""), form.get("next", "")
            if self._any_is_token([typed, typed.strip()]):
                return self._sign_in(request, target)
            return self._ask(request, target, refused=True)
        if (request.method, page) == ("POST", "sign-out"):
            response = RedirectResponse("./", 303)
            response.delete_cookie(self._cookie, httponly=True)
            return response
        if page == "sign-in" and request.method == "GET":
            return RedirectResponse("./", 303)

        fields = request.scope["query_string"].decode(errors="replace").split("&")
        tokens = [field.removeprefix("token=") for field in fields if field.startswith("token=")]
        query = "&".join(field for field in fields if not field.startswith("token="))
        target = f"{quote(page)}?{query}".removesuffix("?")
        # In an address + stands for a space, but people paste a token that has one as it is.
        readings = [read(token) for token in tokens[:1] for read in (unquote, unquote_plus)]
        if request.method == "GET" and self._any_is_token(readings):
            return self._sign_in(request, target)
        if self._is_signed_in(request):
            return None
        if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
            return self._ask(request, target, refused=bool(tokens))
        return PlainTextResponse(
            "This needs the token. Sign in with a browser, or send Authorization: Bearer TOKEN.",
            401,
            {"WWW-Authenticate": "Bearer"},
        )

    def _is_signed_in(self, request: Request) -> bool:
        given = request.headers.get("authorization", "")
        scheme, _, rest = given.partition(" ")
        cookie = to_bytes(request.cookies.get(self._cookie, ""))
        has_cookie = hmac.compare_digest(cookie, self._digest.encode())
        return has_cookie or self._any_is_token([rest if scheme.lower() == "bearer" else given])

    def _any_is_token(self, candidates: Iterable[str]) -> bool:
        return any(hmac.compare_digest(_digest(each), self._digest) for each in candidates)

    def _ask(self, request: Request, target: str, *, refused: bool) -> Response:
        page = self._form.render(url=rendering.urls(request), next=target, refused=refused)
        return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})

    def _sign_in(self, request: Request, target: str) -> Response:
        # The leading ./ keeps the browser on this site, whatever the form has sent.
        response = RedirectResponse(f"./{to_bytes(target).decode(errors='replace')}", 303)
        secure = request.scope["scheme"] == "https"
        response.set_cookie(self._cookie, self._digest, httponly=True, secure=secure)
        return response


async def _read_form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_FORM:
            return {}
    return dict(parse_qsl(body.decode(errors="replace")))


def _digest(text: str) -> str:
    return hashlib.sha256(to_bytes(text)).hexdigest()
