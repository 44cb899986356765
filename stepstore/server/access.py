"""Who may ask at all: the Host header, the calling site, and without an `auth` the token."""

import hmac
import re
import time
from collections.abc import Iterable

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from stepstore._util.text import to_bytes
from stepstore.errors import ConfigurationError, StepstoreError
from stepstore.server.config import mistake
from stepstore.server.errors import ForbiddenError
from stepstore.server.loading import App
from stepstore.server.responses import error_response
from stepstore.store import Stepstore
from stepstore.web.access import answers_to, checked_hosts, is_loopback, is_outsider, origin_of

_SET_A_TOKEN = "Give the app an `auth`, or set STEPSTORE_TOKEN or --token, or in Python `token`."
HIDDEN_CONTENT = (
    "The API shows what a payload codec, `redact` or `plain_delta=False` hides, so it needs a "
    f"token. {_SET_A_TOKEN}"
)
_LOOPBACK_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
_EXPOSED = ("Location", "Content-Location", "X-Pagination-Next")
_RULE_SECONDS = 1.0


def needs_token(host: str) -> ConfigurationError:
    return ConfigurationError(f"Others can reach {host}, so the API needs a token. {_SET_A_TOKEN}")


class Access:
    """Middleware. Browsers send no token with a preflight, so CORS comes before the token."""

    def __init__(
        self,
        inner: ASGIApp,
        store: Stepstore,
        app: App,
        namespace: str | None,
        token: str | None,
        hosts: Iterable[str],
        origins: Iterable[str],
    ) -> None:
        self._inner, self._store, self._namespace = inner, store, namespace
        self._token = None if app.auth else token
        self._is_guarded = bool(token or app.auth)
        self._hosts = checked_hosts(hosts)
        self._health = f"{app.config.http.mount_prefix.rstrip('/')}/ok"
        self._is_plain_until = 0.0
        if not self._is_guarded:
            if store.hides_content:
                raise ConfigurationError(HIDDEN_CONTENT)
            if outside := sorted(host for host in self._hosts if not is_loopback(host)):
                raise needs_token(outside[0])
        cors = app.config.http.cors
        try:
            listed = [each if each == "*" else origin_of(each) for each in cors.allow_origins]
            pattern = "|".join(filter(None, [cors.allow_origin_regex, _LOOPBACK_ORIGIN]))
            re.compile(pattern)
        except (ConfigurationError, re.error) as error:
            raise mistake(app.file, "http.cors", f"is wrong: {error}") from None
        self._cors = CORSMiddleware(
            self._with_token,
            allow_origins=[
                *listed,
                *map(origin_of, [origins] if isinstance(origins, str) else origins),
            ],
            allow_origin_regex=pattern,
            allow_methods=cors.allow_methods,
            allow_headers=cors.allow_headers,
            # With these, any site could act as whoever has a cookie of this one.
            allow_credentials=cors.allow_credentials and "*" not in listed,
            expose_headers=[*_EXPOSED, *cors.expose_headers],
            max_age=cors.max_age,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_site(HTTPConnection(scope))
        except ForbiddenError as error:
            await error_response(error)(scope, receive, send)
            return
        await self._cors(scope, receive, send)

    def _check_site(self, request: HTTPConnection) -> None:
        """CORS only hides the answer from another site. This refuses the request itself."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not answers_to(host, self._hosts, any_address=self._is_guarded):
            raise ForbiddenError("The API does not answer to this Host. Name it with --allow-host.")
        is_own = origin is None or origin in (f"http://{host}", f"https://{host}")
        if not (is_own or self._cors.is_allowed_origin(origin or "")):
            raise ForbiddenError(
                "This site may not call the API. Name it in `http.cors.allow_origins`, or with "
                "--allow-origin."
            )

    async def _with_token(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        try:
            if scope["path"].removeprefix(scope.get("root_path", "")) == self._health:
                pass
            elif self._token:
                self._check_token(request, self._token)
            elif not self._is_guarded:
                await self._check_without_token(request)
        except (HTTPException, StepstoreError) as error:
            await error_response(error)(scope, receive, send)
            return
        await self._inner(scope, receive, send)

    def _check_token(self, request: HTTPConnection, token: str) -> None:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""
        if not any(hmac.compare_digest(each.encode("latin-1"), to_bytes(token)) for each in given):
            detail = "This needs the token. Send it as x-api-key, or as Authorization: Bearer."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    async def _check_without_token(self, request: HTTPConnection) -> None:
        if is_outsider(request):
            raise ForbiddenError(f"Only this machine may ask. {_SET_A_TOKEN}")
        # Asked again and again, since a worker that hides content can start at any time.
        if time.monotonic() > self._is_plain_until:
            store = self._store
            if store.hides_content or await store.namespace_hides_content(self._namespace):
                raise ForbiddenError(HIDDEN_CONTENT)
            self._is_plain_until = time.monotonic() + _RULE_SECONDS
