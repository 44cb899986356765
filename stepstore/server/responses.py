"""The API's answers: JSON, errors, and bodies that take as long as a run."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stepstore._util.text import sql_safe
from stepstore.server.errors import answer_to
from stepstore.server.json_values import dumps, error_of

logger = logging.getLogger("stepstore")

EVENTS, JSON = "text/event-stream", "application/json"
_HEARTBEAT_SECONDS = 5
_HEARTBEATS = {EVENTS: b": heartbeat\n\n", JSON: b"\n"}

Callback = Callable[[], Awaitable[object]]


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dumps(value), status, headers, JSON)


def no_content() -> Response:
    return Response(status_code=204)


def error_response(error: Exception) -> Response:
    status, detail, headers = answer_to(error)
    if status >= 500:
        logger.error("A request has failed.", exc_info=error)
    return json_response(
        {"detail": sql_safe(detail) if isinstance(detail, str) else detail}, status, headers
    )


class LongResponse(Response):
    """Sends a body as it is made, with heartbeats that keep proxies and clients waiting."""

    def __init__(
        self,
        body: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str],
        closing: asyncio.Event,
        *,
        if_left: Callback | None = None,
        afterwards: Callback | None = None,
    ) -> None:
        """When the server is `closing`, the body is broken off, so that its client reconnects."""
        self.status_code, self.media_type = 200, media_type
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no", **headers})
        self._body = body
        self._closing = closing
        self._if_left = if_left
        self._afterwards = afterwards
        self._heartbeat = _HEARTBEATS[media_type]
        self._sending = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        waits = [self._send_all(send), _until_left(receive), self._closing.wait()]
        sent, left, closing = tasks = [asyncio.ensure_future(each) for each in waits]
        try:
            while not (
                await asyncio.wait(tasks, timeout=_HEARTBEAT_SECONDS, return_when="FIRST_COMPLETED")
            )[0]:
                if not self._sending.locked():
                    await self._send(send, self._heartbeat)
            has_left = left.done() and not closing.done()
            is_whole = sent.done()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if is_whole:
            sent.result()
            await send({"type": "http.response.body"})
        if callback := self._if_left if has_left else self._afterwards if is_whole else None:
            await callback()

    async def _send_all(self, send: Send) -> None:
        async with aclosing(self._body):
            while (data := await self._next()) is not None:
                await self._send(send, data)

    async def _next(self) -> bytes | None:
        """The status has been sent, so a failure becomes the end of the body."""
        try:
            return await anext(self._body, None)
        except Exception as error:
            status, detail, _ = answer_to(error)
            if status == 503:
                raise  # Broken off, its client reconnects, and may find the outage over.
            if status >= 500:
                logger.exception("A request has failed.")
            self._afterwards = None
            described = error_of(type(error).__name__, str(detail))
            if self.media_type == JSON:
                return dumps({"__error__": described})
            return b"event: error\ndata: %b\n\n" % dumps(described)

    async def _send(self, send: Send, data: bytes) -> None:
        async with self._sending:
            await send({"type": "http.response.body", "body": data, "more_body": True})


async def _until_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
