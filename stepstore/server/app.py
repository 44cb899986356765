"""Puts the routes, and the app's own, behind the access checks."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from temporalio.client import Client

from stepstore._util import temporal
from stepstore._util.settings import API_QUEUE
from stepstore.server import routes
from stepstore.server.access import Access
from stepstore.server.auth import Caller, authenticate
from stepstore.server.backend import Backend
from stepstore.server.loading import App, AppOrPath
from stepstore.server.reading import limited
from stepstore.server.responses import error_response, json_response
from stepstore.server.routes.asked import Asked, Handler
from stepstore.server.services import Services
from stepstore.store import Stepstore


def create_app(
    store: Stepstore,
    config: AppOrPath = "langgraph.json",
    *,
    client: Client | None = None,
    task_queue: str = API_QUEUE,
    token: str | None = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
) -> "AgentServer":
    """The API of an app, as an ASGI app to serve or to mount. `running_worker` runs its graphs.

    Args:
        store: It is opened with the first request if need be. The caller closes it.
        config: The app's `langgraph.json`.
        client: One with the store's plugin. By default the TEMPORAL_* variables give one.
        token: A secret that callers must give, unless the app has an `auth`.
        hosts: The names that it answers to, besides loopback.
        origins: The sites that may call it, besides loopback and those in `http.cors`.
    """
    return AgentServer(store, App.load(config), client, task_queue, token or None, hosts, origins)


class AgentServer(Starlette):
    """Get it from `create_app`. Its `routes` are those of the protocol."""

    def __init__(
        self,
        store: Stepstore,
        app: App,
        client: Client | None,
        task_queue: str,
        token: str | None,
        hosts: Iterable[str],
        origins: Iterable[str],
    ) -> None:
        http = app.config.http
        table = [
            Route(path, partial(self._answer, handler), methods=[method], name=handler.__name__)
            for method, path, handler in routes.table(http)
        ]
        table += [Route(path, endpoint) for path, endpoint in routes.open_table(http)]
        super().__init__(routes=table, exception_handlers={HTTPException: _refuse})
        self.router.redirect_slashes = False
        self._store, self._app, self._client, self._task_queue = store, app, client, task_queue
        self._services: Services | None = None
        self._opening = asyncio.Lock()
        self._closing = asyncio.Event()
        inner: ASGIApp = super().__call__
        if own := app.own_routes:
            # So the app's routes come first, and its middleware and lifespan cover the API's too.
            own.router.default, inner = inner, own
        self._lifespan = inner
        if (
            own
            and app.auth
            and (http.enable_custom_route_auth or http.middleware_order == "auth_first")
        ):
            inner = partial(self._authenticated_first, own)
        if prefix := http.mount_prefix.rstrip("/"):
            inner = Router([Mount(prefix, inner)])
        namespace = client.namespace if client else None
        self._access = Access(inner, store, app, namespace, token, hosts, origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._lifespan if scope["type"] == "lifespan" else self._access)(
            scope, receive, send
        )

    async def open(self) -> Services:
        """Connect now, and not with the first request."""
        if self._services is None:
            async with self._opening:
                if self._services is None:
                    store = self._store
                    client = self._client = self._client or await temporal.connect([store.plugin()])
                    backend = await Backend.open(store, self._app, client, self._task_queue)
                    self._services = Services(backend)
        return self._services

    def end_streams(self) -> None:
        """For a server that is stopping. Their clients reconnect, and their runs go on."""
        self._closing.set()

    async def _answer(self, handler: Handler, given: Request) -> Response:
        request, auth = Request(given.scope, limited(given.scope, given.receive)), self._app.auth
        try:
            user = await authenticate(auth, request) if auth else (None, None)
            services = await self.open()
            caller = Caller(services.backend.documents, auth, *user)
            answer = await handler(Asked(request, services, caller, self._closing))
            return answer if isinstance(answer, Response) else json_response(answer)
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return error_response(error)

    async def _authenticated_first(
        self, own: Starlette, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """For the app's own routes and middleware, which then find `request.user`."""
        assert self._app.auth
        is_own = any(route.matches(scope)[0].value for route in own.routes)
        is_open = scope["path"].removeprefix(scope.get("root_path", "")) in routes.OPEN_PATHS
        read: list[Message] = []
        within_limit = limited(scope, receive)

        async def noting() -> Message:
            read.append(await within_limit())
            return read[-1]

        async def again() -> Message:
            return read.pop(0) if read else await receive()

        if self._app.config.http.enable_custom_route_auth if is_own else not is_open:
            # A WebSocket's handshake has all that a GET request has.
            as_request = Request({"method": "GET", **scope, "type": "http"}, noting)
            try:
                await authenticate(self._app.auth, as_request)
            except Exception as error:
                await error_response(error)(scope, receive, send)
                return
            scope = {**as_request.scope, "type": scope["type"]}
        await own(scope, again, send)


async def _refuse(request: Request, error: Any) -> Response:
    if error.status_code in (404, 405):
        error.detail = f"This server has no route {request.method} {request.scope['path'][:200]}."
    return error_response(error)
