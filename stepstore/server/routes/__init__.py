"""The table of routes. Each only translates a request into calls of the services."""

from functools import cache
from importlib import metadata
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stepstore.server.config import HttpSection
from stepstore.server.responses import json_response
from stepstore.server.routes import assistants, crons, items, runs, threads
from stepstore.server.routes.asked import Table

OPEN_PATHS = ("/ok", "/info")
"""These say nothing of any user, and need no authentication."""
_FLAGS = {
    "assistants": True,
    "crons": True,
    "langsmith": False,
    "stream_lifecycle": True,
    "stream_namespaces": False,
    "strict_resume": True,
}


def table(http: HttpSection) -> Table:
    # A path that ends in `crons` comes before one that would take that for a run's id.
    groups = [
        (crons.ROUTES, http.disable_runs),
        (runs.ROUTES, http.disable_runs),
        (threads.ROUTES, http.disable_threads),
        (assistants.ROUTES, http.disable_assistants),
        (items.ROUTES, http.disable_store),
    ]
    return [route for group, is_disabled in groups if not is_disabled for route in group]


def open_table(http: HttpSection) -> list[tuple[str, Any]]:
    return list(zip(OPEN_PATHS, [ok] if http.disable_meta else [ok, info], strict=False))


async def ok(request: Request) -> Response:
    return json_response({"ok": True})


async def info(request: Request) -> Response:
    return json_response({**_versions(), "flags": _FLAGS, "host": {"kind": "self-hosted"}})


@cache
def _versions() -> dict[str, str]:
    return {
        "version": metadata.version("stepstore"),
        "langgraph_py_version": metadata.version("langgraph"),
    }
