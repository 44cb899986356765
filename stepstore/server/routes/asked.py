"""What a route is given."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import UUID

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from stepstore.server import bodies, reading
from stepstore.server.auth import Caller
from stepstore.server.responses import json_response
from stepstore.server.services import Services

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class Asked:
    request: Request
    services: Services
    caller: Caller
    closing: asyncio.Event

    async def body(self, model: type[M]) -> M:
        return await reading.body_of(self.request, model)

    def query(self, model: type[M]) -> M:
        return reading.query_of(self.request, model)

    def id(self, name: str) -> UUID:
        return reading.id_in(self.request, name)

    @property
    def thread_if_any(self) -> UUID | None:
        return self.id("thread_id") if "thread_id" in self.request.path_params else None

    @property
    def last_event_id(self) -> str:
        return self.request.headers.get("last-event-id", "").strip()


Handler = Callable[[Asked], Awaitable[Any]]
"""It returns a Response, or a value for one of JSON."""
Table = list[tuple[str, str, Handler]]


def page_response(shown: Sequence[Any], page: bodies.Paged, found: int) -> Response:
    """A search looks for one more than it shows, and so knows whether another page follows."""
    more = {"X-Pagination-Next": str(page.offset + page.limit)} if found > page.limit else None
    return json_response(shown, headers=more)
